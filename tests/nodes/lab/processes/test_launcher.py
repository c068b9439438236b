"""However a run ends, the cause is named, the captures are readable and no process is left."""

import os
import select
import signal

import pytest

from nodes.kernel.linux.syscalls import syscall
from tests.support.runs import rdmalab, started, write
from wire.analysis.packets.packet import read_packets

PROGRAM = """
    import os, signal, time, trio
    from contextlib import suppress
    from nodes import api

    async def main(node, then: str):
        with suppress(api.CmError):
            await api.connect(node, node, 1)
        print("pid", os.getpid(), flush=True)
        if then == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if then == "spawn":
            if (child := os.fork()) == 0:
                os.setsid()
                time.sleep(100)
                os._exit(0)
            print("pid", child, flush=True)
        while then == "spin":
            with suppress(Exception):
                sum(range(1000))
        while True:
            await trio.sleep(1)
"""


def scenario(folder, then, hang_limit=60):
    write(folder / "a.py", PROGRAM)
    text = f"hang_limit = {hang_limit}\nnodes.a = {{ program = 'a.py', args.then = '{then}' }}"
    return "run", write(folder / "a.toml", text), "--out", "o"


def next_process(launcher):
    """A descriptor that becomes readable when the process has ended."""
    line = next(line for line in launcher.stdout if line.startswith("pid "))
    return syscall("pidfd_open", int(line.split()[1]), 0)


def has_ended(process):
    ended = select.select([process], [], [], 20)[0]
    os.close(process)
    return bool(ended)


def kinds(folder):
    return [packet.kinds[0] for packet in read_packets(folder / "o" / "trace.pcapng")]


def test_a_crash(tmp_path):
    done = rdmalab(*scenario(tmp_path, "crash"), cwd=tmp_path)
    assert done.returncode == 1
    assert done.stdout.endswith("a crashed: its process was ended by signal 9 (Killed)\n")
    assert kinds(tmp_path) == ["cm.req", "cm.rej"]


@pytest.mark.parametrize("clock", ["--real", "--virtual"])
def test_a_program_that_never_awaits(tmp_path, clock):
    done = rdmalab(*scenario(tmp_path, "spin", hang_limit=2), clock, cwd=tmp_path)
    assert done.returncode == 1
    assert "a hung: " in done.stdout and "2 s (hang_limit)" in done.stdout
    assert " at a.py:" in done.stdout
    assert kinds(tmp_path) == ["cm.req", "cm.rej"]


def test_ctrl_c_ends_the_nodes_and_what_they_started(tmp_path):
    with started(*scenario(tmp_path, "spawn"), cwd=tmp_path) as launcher:
        node, its_child = next_process(launcher), next_process(launcher)
        launcher.send_signal(signal.SIGINT)
        assert has_ended(node) and has_ended(its_child)
        assert "interrupted by SIGINT" in launcher.stdout.read()
        assert (launcher.wait(20), launcher.stderr.read()) == (1, "")
    assert kinds(tmp_path) == ["cm.req", "cm.rej"] and (tmp_path / "o" / "result.json").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_node_that_spins_does_not_outlive_the_launcher(tmp_path, number):
    with started(*scenario(tmp_path, "spin"), cwd=tmp_path) as launcher:
        node = next_process(launcher)
        launcher.send_signal(number)
        assert has_ended(node)
    assert kinds(tmp_path) == ["cm.req", "cm.rej"]


@pytest.mark.parametrize("clock", ["--real", "--virtual"])
@pytest.mark.parametrize("victim", ["node", "launcher"])
def test_a_nodes_child_does_not_outlive_a_kill(tmp_path, victim, clock):
    with started(
        *scenario(tmp_path, "spawn"), clock, "--set=time_limit=2000000", cwd=tmp_path
    ) as launcher:
        node, its_child = next_process(launcher), next_process(launcher)
        if victim == "node":
            syscall("pidfd_send_signal", node, signal.SIGKILL, 0, 0)
            assert "process was ended by signal 9" in launcher.stdout.read()
        else:
            launcher.kill()
        assert has_ended(node) and has_ended(its_child)
