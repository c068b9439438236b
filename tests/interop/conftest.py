"""Linux's own RDMA stack, in a QEMU guest that scripts/linux-peer boots."""

import json
import os
import subprocess
import sys
import time
import zlib
from contextlib import closing, contextmanager, suppress
from itertools import count
from pathlib import Path
from random import SystemRandom

import pytest

from tests.support.commands import NOBODY, UNPRIVILEGED
from tests.support.tools import ROOT, missing, need

RIG = str(ROOT / "scripts" / "linux-peer")
# The guest outlives a run of these tests, and its closed ports linger for a minute.
PORTS = count(SystemRandom().randrange(10_000, 30_000))


def until(condition, what):
    """Polls what another machine or process cannot signal, and gives the first true value."""
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline, f"no {what} within a minute"
        time.sleep(0.05)
    return value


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


class StartedInGuest(Started):
    def finish(self, timeout=120):
        """After a good run, Debian's rping may close the channel that its CM thread still reads.

        rdma-core has mended that since, in its pull request 1622.
        """
        status, output = super().finish(timeout)
        raced = "rping" in self.process.args[-1] and "cm_event: Bad file descriptor" in output
        return 0 if raced and status == 255 else status, output


class StartedNode(Started):
    def __init__(self, command, out):
        super().__init__(command, cwd=out.parent)
        self.out = out

    def result(self, timeout=120):
        status, output = self.finish(timeout)
        result = json.loads(output)
        assert (status == 0) == result["ok"]
        return result

    def saved_result(self):
        return json.loads((self.out / "result.json").read_text())

    def events(self):
        log = self.out / "events.jsonl"
        lines = log.read_text().splitlines(keepends=True) if log.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def logged(self, event):
        return [line for line in self.events() if line["event"] == event]

    def wait_for(self, event):
        until(lambda: self.process.poll() is not None or self.logged(event), event)
        assert self.logged(event), f"our node ended without {event}: {self.finish()}"
        return self


class Rig:
    def __init__(self, folder):
        self.folder = folder
        self.started = []

    def node(
        self, *arguments, namespace="linux-peer", command=("node", "--json"), user=UNPRIVILEGED
    ):
        """Starts `rdmalab node ARGUMENTS` as an ordinary user, by default beside the guest."""
        out = self.folder / f"node{len(self.started)}"
        out.mkdir()
        os.chown(out, NOBODY, NOBODY)
        rdmalab = [sys.executable, "-m", "nodes.cli.main", *command, "--out", str(out)]
        command = ["ip", "netns", "exec", namespace, *user, *rdmalab, *map(str, arguments)]
        self.started.append(StartedNode(command, out))
        return self.started[-1]

    def exec(self, *arguments):
        return self.node(*arguments, command=("exec",))

    def close(self):
        for started in self.started:
            started.process.kill()
            started.process.wait()


class Linux(Rig):
    def port(self):
        return next(PORTS)

    def guest(self, command, seconds=100):
        """Starts a command in the guest: 10.77.0.2 on RoCE, 10.78.0.2 on iWARP."""
        self.started.append(StartedInGuest([RIG, "guest", "2", f"timeout {seconds} {command}"]))
        return self.started[-1]

    def output(self, command):
        """Runs a command in the guest until it succeeds, and gives what it printed."""

        def attempt():
            status, output = self.guest(command).finish()
            return status == 0 and [output]

        return until(attempt, f"success of '{command}'")[0]

    def serves(self, command, port, tcp=False):
        """Starts a command in the guest, and returns once it listens on the port."""
        server = self.guest(command)
        listing = "netstat -ltn" if tcp else "rdma resource show cm_id"
        self.output(f"{listing} | grep LISTEN | grep -w {port}")
        return server

    def host(self, *command):
        subprocess.run([RIG, "host", *command], check=True, timeout=60)

    def put(self, file):
        subprocess.run([RIG, "put", "2", str(file)], check=True, timeout=60)

    def program(self, name):
        """The path in the guest of NAME.c from this folder, which is built on first use."""
        source = Path(__file__).with_name(f"{name}.c")
        built = self.folder / f"{name}-{zlib.crc32(source.read_bytes()):08x}"
        if self.guest(f"test -x /tmp/{built.name}").finish()[0]:
            compiler = [need("gcc"), "-Wall", "-Werror", "-s", "-o", built, source]
            subprocess.run([*compiler, "-lrdmacm", "-libverbs"], check=True, timeout=120)
            self.put(built)
        return f"/tmp/{built.name}"


@pytest.fixture(scope="session")
def root():
    if os.geteuid() != 0:
        missing("network namespaces need root")
    need("ip")


def emulator_runs():
    listed = subprocess.run(["ip", "netns", "pids", "linux-peer"], capture_output=True, text=True)
    for pid in listed.stdout.split():
        with suppress(OSError):
            if Path(f"/proc/{pid}/comm").read_text().startswith("qemu"):
                return True
    return False


@contextmanager
def booted(rig, running):
    """A guest that runs is somebody else's, however slowly it answers: `up` would end it."""

    def answers():
        with suppress(subprocess.TimeoutExpired):
            asked = subprocess.run([rig, "guest", "2", "true"], capture_output=True, timeout=30)
            return asked.returncode == 0

    if running:
        until(answers, "answer from the running guest (if it has hung, run `linux-peer down`)")
        yield
        return
    try:
        subprocess.run([rig, "up"], check=True, timeout=1200)
        yield
    finally:
        subprocess.run([rig, "down"], check=True, timeout=60)


@pytest.fixture(scope="session")
def guest_is_up(root):
    with booted(RIG, emulator_runs()):
        yield


@pytest.fixture
def rig(root, tmp_path):
    with closing(Rig(tmp_path)) as rig:
        yield rig


@pytest.fixture
def linux(guest_is_up, tmp_path):
    with closing(Linux(tmp_path)) as rig:
        yield rig
