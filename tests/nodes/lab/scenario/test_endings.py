"""Whatever a program does, its run ends with a verdict: in both clocks, and as a lone node."""

import gc
import json
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio

from nodes.lab.loop.stalls import TICK, Hung, watchdog
from nodes.lab.network import loopback_block
from tests.support.runs import rdmalab, run, started, write

PROGRAMS = """
    import os, threading, time, trio

    async def shielded(node):
        node.serving()
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep_forever()

    async def stubborn(node):
        while True:
            try:
                await trio.sleep(1)
            except BaseException:
                pass

    async def thread_call(node, seconds=100):
        await trio.to_thread.run_sync(time.sleep, seconds)

    async def saves(node, path):
        node.serving()
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(time.sleep, 0.05)
                open(path, "w").close()

    async def leftover(node):
        threading.Thread(target=time.sleep, args=[100]).start()

    async def crashes(node):
        os._exit(3)

    async def wanders(node):
        os.chdir("/")

    async def waits(node):
        print("going", flush=True)
        while True:
            await trio.sleep(0.01)
"""
C_CALL = """
    async def main(node):
        print("going", flush=True)
        __import__("re").match("(a+)+$", "a" * 99 + "b")  # through a frame of Python's library
"""
LIMITS = {"time_limit": "300ms", "hang_limit": "1500ms", "grace": "100ms"}
SLOW = pytest.mark.slow


@pytest.fixture
def words(tmp_path):
    """The command line that runs one program in one way."""

    def build(way, program, **limits):
        sets = [f"--set={key}={value}" for key, value in (LIMITS | limits).items()]
        if way == "node":
            return "node", "--address", f"{block}.1", "--out", "o", *sets, program
        write(tmp_path / "s.toml", f"nodes.a.program = '{program}'")
        return "run", "s.toml", f"--{way}", "--out", "o", *sets

    write(tmp_path / "p.py", PROGRAMS)
    write(tmp_path / "c.py", C_CALL)
    with loopback_block() as block:
        yield build


def problems(folder):
    return json.loads((folder / "o" / "result.json").read_text())["problem_details"]


@pytest.mark.parametrize(
    "way", ["virtual", *(pytest.param(w, marks=SLOW) for w in ("real", "node"))]
)
@pytest.mark.parametrize(
    ("program", "kinds"),
    [
        ("p.py:shielded", []),
        ("p.py:leftover", []),
        ("p.py:wanders", []),
        ("p.py:crashes", ["crashed"]),
        ("p.py:thread_call", ["time-limit"]),
        pytest.param("c.py", ["hung"], marks=SLOW),
    ],
)
def test_there_is_a_verdict(tmp_path, words, way, program, kinds):
    done = rdmalab(*words(way, program), cwd=tmp_path, timeout=60)
    assert (done.returncode, done.stderr) == (len(kinds), "")
    assert [problem["kind"] for problem in problems(tmp_path)[:1]] == kinds
    assert (" at c.py:3" in done.stdout) == (program == "c.py")


@SLOW
def test_waiting_for_a_cleanup_is_no_hang_under_a_short_hang_limit(tmp_path, words):
    done = rdmalab(*words("real", "p.py:shielded", hang_limit="1s"), cwd=tmp_path)
    assert (done.returncode, problems(tmp_path)) == (0, [])


@SLOW
def test_a_program_that_swallows_every_exception_hangs(tmp_path, words):
    done = rdmalab(*words("virtual", "p.py:stubborn", hang_limit="250ms"), cwd=tmp_path)
    assert done.returncode == 1 and problems(tmp_path)[0]["kind"] == "hung"


@pytest.mark.parametrize("way", ["real", "virtual", pytest.param("node", marks=SLOW)])
def test_a_second_ctrl_c_is_quick_and_quiet_and_frees_the_directory(tmp_path, words, way):
    with started(*words(way, "c.py", time_limit=99, hang_limit=99), cwd=tmp_path) as command:
        next(line for line in command.stdout if "going" in line)
        for _ in range(2):
            time.sleep(0.2)
            command.send_signal(signal.SIGINT)
        assert (command.communicate(timeout=30)[1], command.returncode) == ("", 1)
    (problem,) = problems(tmp_path)
    assert problem["kind"] == "hung" and "c.py:3" in problem["text"]
    assert in_python(tmp_path, "wanders", out=tmp_path / "o").ok


@pytest.mark.parametrize(
    "way", ["real", *(pytest.param(w, marks=SLOW) for w in ("virtual", "node"))]
)
def test_a_closed_terminal_ends_the_run_in_good_order(tmp_path, words, way):
    with started(*words(way, "p.py:waits", time_limit=99999), cwd=tmp_path) as command:
        next(line for line in command.stdout if "going" in line)
        command.stdout.close()
        for _ in range(2):
            command.send_signal(signal.SIGHUP)
        assert (command.wait(30), command.stderr.read()) == (1, "")
    assert problems(tmp_path)[0]["text"] == "interrupted by SIGHUP"


def in_python(folder, program, out=None, **args):
    write(folder / "p.py", PROGRAMS)
    nodes = {"a": {"program": f"p.py:{program}", "args": args}}
    return run({"nodes": nodes, "grace": "100ms"}, out=out, base=folder).result


def test_a_caller_in_python_gets_its_verdict_and_can_run_again(tmp_path, capfd):
    assert in_python(tmp_path, "shielded").ok
    late = in_python(tmp_path, "thread_call", seconds=0.3)
    assert late.problem_details[0].kind == "time-limit"
    gc.collect()
    time.sleep(0.3)  # the thread ends, and finds its run gone
    assert capfd.readouterr() == ("", "")


def test_a_cleanup_that_ends_is_waited_for(tmp_path):
    write(tmp_path / "p.py", PROGRAMS)
    nodes = {"a": {"program": "p.py:saves", "args": {"path": str(tmp_path / "saved")}}}
    assert run({"nodes": nodes}, base=tmp_path).result.ok and (tmp_path / "saved").exists()


def test_a_programs_chdir_does_not_move_its_caller(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert in_python(tmp_path, "wanders", out=Path("o")).ok
    assert os.path.samefile(".", tmp_path) and problems(tmp_path) == []


def test_the_watchdog_interrupts_only_a_program():
    @trio.lowlevel.disable_ki_protection
    def tick_in(code):
        frame = SimpleNamespace(f_code=code, f_lineno=1, f_back=None)
        signal.getsignal(signal.SIGALRM)(signal.SIGALRM, frame)

    with watchdog(lambda: 0, TICK):
        signal.setitimer(signal.ITIMER_REAL, 0)
        for _ in range(3):
            tick_in(watchdog.__wrapped__.__code__)
        with pytest.raises(Hung, match=r"test_endings\.py:1"):
            tick_in(tick_in.__code__)
