"""A seed fixes every byte that a command prints or sends, in any language."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support.commands import PROGRAMS, commands, compiled, stock
from tests.support.runs import run
from tests.support.tools import missing, need

RUNS = int(os.environ.get("RDMALAB_REPEATS", 4))
_BUSY = "import time\nend = time.time() + 900\nwhile time.time() < end: pass"


def built(folder, *command):
    subprocess.run([need(command[0]), *command[1:], "-o", folder / "racy"], check=True, timeout=120)
    return commands(client=str(folder / "racy"))


def in_c(folder):
    roles = {role: f"{compiled('racy')} {role} {{server}}" for role in ("server", "client")}
    return commands(**roles)


def in_cpp(folder):
    return built(folder, "g++", "-std=c++17", PROGRAMS / "racy.cc")


def in_rust(folder):
    return built(folder, "rustc", "--edition=2021", PROGRAMS / "racy.rs")


def in_python(folder):
    if not os.path.exists("/usr/lib/python3/dist-packages/pyverbs"):
        missing("python3-pyverbs is not installed")
    return commands(client=["/usr/bin/python3", "-sP", str(PROGRAMS / "racy.py")])


def stock_under_loss(folder):
    line = stock("ibv_rc_pingpong -g 0 -n 40 -s 2000")
    return commands(server=line, client=f"{line} {{server}}") | {"faults": ["drop * 10%"]}


def everything(document, seed):
    done = run(document | {"seed": seed})
    return {name: bytes(data) for name, data in done.trace.recording.captures.items()}, done


@pytest.mark.slow
@pytest.mark.parametrize("case", [in_c, in_cpp, in_rust, in_python, stock_under_loss])
def test_a_seed_gives_the_same_bytes_beside_two_busy_loops(case, tmp_path):
    document = case(tmp_path)
    first, done = everything(document, 5)
    assert done.result.problems == [] and first["client.out"], done.trace.output("client")
    with ExitStack() as stack:
        for _ in range(2):
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-S", "-c", _BUSY]))
            stack.callback(busy.kill)
        for _ in range(RUNS - 1):
            assert everything(document, 5)[0] == first
    other = everything(document, 6)[0]
    if case is stock_under_loss:
        assert other["trace.pcapng"] != first["trace.pcapng"]
    else:
        assert other["client.out"].split()[0] != first["client.out"].split()[0]
