"""Linux's own RDMA stack, in a QEMU guest that scripts/linux-peer boots."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tools import ROOT, missing, need

RIG = str(ROOT / "scripts" / "linux-peer")
NOBODY = 65534
# The one capability lets it read the checkout wherever that is; it has none for the network.
UNPRIVILEGED = [
    *("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.interop)
            item.add_marker(pytest.mark.xdist_group("linux-peer"))


class Started:
    def __init__(self, command, **options):
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)

    def finish(self, timeout=120):
        """Its exit status and output."""
        output, _ = self.process.communicate(timeout=timeout)
        return self.process.returncode, output


class StartedNode(Started):
    def __init__(self, command, out):
        super().__init__(command, cwd=out.parent)
        self.out = out

    def result(self, timeout=120):
        status, output = self.finish(timeout)
        result = json.loads(output)
        assert (status == 0) == result["ok"]
        return result

    def events(self):
        log = self.out / "events.jsonl"
        lines = log.read_text().splitlines(keepends=True) if log.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]


class Linux:
    def __init__(self, folder):
        self.folder = folder
        self.started = []

    def guest(self, command, seconds=60):
        """Starts a command in the guest: 10.77.0.2 on RoCE, 10.78.0.2 on iWARP."""
        self.started.append(Started([RIG, "guest", "2", f"timeout {seconds} {command}"]))
        return self.started[-1]

    def put(self, file):
        subprocess.run([RIG, "put", "2", str(file)], check=True, timeout=60)

    def node(self, *arguments):
        """Starts `rdmalab node ARGUMENTS` beside the guest, as an ordinary user."""
        out = self.folder / f"node{len(self.started)}"
        out.mkdir()
        os.chown(out, NOBODY, NOBODY)
        rdmalab = [sys.executable, "-m", "nodes.cli.main", "node", "--json", "--out", str(out)]
        command = ["ip", "netns", "exec", "linux-peer", *UNPRIVILEGED, *rdmalab, *arguments]
        self.started.append(StartedNode(command, out))
        return self.started[-1]


@pytest.fixture(scope="session")
def guest_is_up():
    if os.geteuid() != 0:
        missing("the Linux peer needs root, for its network namespace")
    need("ip")
    if subprocess.run([RIG, "guest", "2", "true"], capture_output=True, timeout=60).returncode == 0:
        yield  # somebody else started it, and will stop it
        return
    subprocess.run([RIG, "up"], check=True, timeout=1200)
    yield
    subprocess.run([RIG, "down"], check=True, timeout=60)


@pytest.fixture
def linux(guest_is_up, tmp_path):
    rig = Linux(tmp_path)
    yield rig
    for started in rig.started:
        started.process.kill()
        started.process.wait()
