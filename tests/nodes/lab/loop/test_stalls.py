"""A program that works is neither stalled nor hung, however little the lab sees of it."""

import math
import socket
import threading
import time

import attrs
import outcome
import pytest
import trio

from nodes.base.progress import note_progress
from nodes.base.waiting import ignored_wait, outside_wait
from nodes.lab import StallError, run_virtually
from nodes.lab.loop import stalls
from tests.support.runs import passing, run, write
from wire.analysis.formatting import count

PROGRAMS = """
    import trio

    async def poll(node):
        cq = node.create_cq()
        while node.time() < 1.5:  # past the head start of 1 s, in which nobody looks
            await cq.poll()

    async def tick(node):
        while True:
            await trio.sleep(0.5)
"""


def test_a_program_that_polls_in_real_time_has_not_stalled(tmp_path, monkeypatch):
    monkeypatch.setattr(stalls, "POLL", 0.01)
    write(tmp_path / "p.py", PROGRAMS)
    passing({"nodes": {"a": {"program": "p.py:poll"}}}, "processes", base=tmp_path)


@pytest.mark.parametrize(("pause", "stuck"), [(0, False), (math.inf, True)])
async def test_a_task_that_is_ready_to_run_is_never_stuck(nursery, pause, stuck):
    async def program(task_status):
        task_status.started(trio.lowlevel.current_task())
        while True:
            await trio.sleep(pause)

    task = await nursery.start(program)
    for _ in range(50):
        await trio.lowlevel.checkpoint()
        assert stalls.is_stuck(task) == stuck


@pytest.mark.parametrize("seed", range(4))
def test_a_program_that_wakes_just_at_the_time_limit_has_not_stalled(tmp_path, seed):
    write(tmp_path / "p.py", PROGRAMS)
    document = {"time_limit": 2, "seed": seed, "nodes": {"a": {"program": "p.py:tick"}}}
    assert run(document, base=tmp_path).result.problem_details[0].kind == "time-limit"


def test_noted_progress_keeps_the_watchdog_quiet(monkeypatch):
    def work(report):
        for _ in range(40):
            time.sleep(0.005)
            report()

    async def main():
        with stalls.watchdog(lambda: 0, 0.08):
            work(note_progress)
            with pytest.raises(stalls.Hung):
                work(lambda: None)

    monkeypatch.setattr(stalls, "TICK", 0.01)
    trio.run(main)


def test_a_wait_that_is_declared_not_to_count_is_a_stall():
    async def main():
        ours, theirs = socket.socketpair()
        with ours, theirs, ignored_wait():
            await trio.lowlevel.wait_readable(ours)

    with pytest.raises(StallError, match="in main waits for wait_readable"):
        run_virtually(main)


def test_a_function_is_not_judged_by_its_name():
    async def wait_readable():
        await trio.Event().wait()

    with pytest.raises(StallError):
        run_virtually(wait_readable)


def test_virtual_time_waits_with_a_task_that_waits_for_the_outside():
    async def main():
        ours, theirs = socket.socketpair()
        with ours, theirs, trio.fail_after(3600), outside_wait():
            threading.Timer(0.1, theirs.send, [b"x"]).start()
            await trio.lowlevel.wait_readable(ours)
        return trio.current_time()

    assert run_virtually(main) == 0


@pytest.mark.parametrize(
    "inner", [outcome.capture, outcome.Value.__init__, attrs.evolve, count, trio.sleep_until]
)
def test_a_hang_is_not_placed_in_a_library_that_works_for_the_program(inner):
    frames = [(inner.__code__.co_filename, 7), ("/home/kv.py", 31)]
    assert stalls.program_line(frames) == " at kv.py:31"
