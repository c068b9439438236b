import asyncio
import signal
import socket
import time
from functools import partial
from random import Random

import pytest
import trio

from nodes.base.timers import MS, SECOND
from nodes.base.waiting import Waiters
from nodes.lab import open_lab, run_virtually
from nodes.lab.loop.step import virtual_clock


class Rounds(trio.abc.Instrument):
    count = 0

    def before_io_wait(self, timeout):
        self.count += 1


def on_a_clock(test, instruments=()):
    async def main():
        async with trio.open_nursery() as nursery:
            clock = virtual_clock(nursery)
            result = await test(clock, nursery)
            clock.stop()
        return result

    return run_virtually(main, 1, instruments)


@pytest.mark.parametrize("start", [0, 400 * 86400 * SECOND])
def test_a_chain_of_timers_fires_on_the_nanosecond_without_trio(start):
    times, rounds = [], Rounds()

    async def test(clock, nursery):
        def tick():
            times.append(clock.now())
            if len(times) < 10_000:
                clock.timers.later(1, "tick", tick)

        clock.timers.later(start + 1, "tick", tick)
        await trio.sleep(start / SECOND + 1)

    on_a_clock(test, [rounds])
    assert times == list(range(start + 1, start + 10_001))
    assert rounds.count < 200


def test_timers_and_sleeping_tasks_take_their_turns_by_time():
    seen, rng = [], Random(1)

    async def test(clock, nursery):
        def note(due):
            seen.append((due, clock.now(), round(trio.current_time() * SECOND)))

        async def sleeper(due):
            await trio.sleep_until(clock.trio_time(due))
            note(due)

        async def woken(due):
            waiters = Waiters("a timer")
            clock.timers.later(due, "wake", waiters.wake)
            await waiters.wait()
            for _ in range(rng.randrange(9)):
                await trio.lowlevel.checkpoint()
            note(due)

        for _ in range(200):
            nursery.start_soon(sleeper, rng.randrange(1, 500))
            nursery.start_soon(woken, rng.randrange(1, 500))
            clock.timers.later(due := rng.randrange(1, 500), "note", partial(note, due))
        await trio.sleep(1)

    on_a_clock(test)
    assert len(seen) == 600
    assert seen == sorted((due, due, due) for due, _, _ in seen)


def test_the_clock_stands_still_while_a_callback_blocks_and_wakes_a_task():
    times = []

    async def test(clock, nursery):
        woken = trio.Event()

        def block():
            time.sleep(0.002)
            times.append(clock.now())
            clock.timers.later(1, "next", lambda: times.append(clock.now()))
            woken.set()

        clock.timers.later(7, "block", block)
        await woken.wait()
        times.append(clock.now())
        await trio.sleep(1)

    on_a_clock(test)
    assert times == [7, 7, 8]


def test_a_task_that_a_socket_wakes_runs_before_time_moves():
    async def test(clock, nursery):
        ours, theirs = socket.socketpair()
        with ours, theirs:

            async def write():
                clock.timers.later(MS, "later", lambda: None)
                await trio.lowlevel.checkpoint()
                theirs.send(b"x")

            nursery.start_soon(write)
            await trio.lowlevel.wait_readable(ours)
        return clock.now()

    assert on_a_clock(test) == 0


async def test_two_labs_share_one_run(autojump_clock):
    fired = []
    async with open_lab() as first:
        await trio.sleep(1)
        async with open_lab() as second:
            for lab, delay in ((first, 3 * MS), (second, 2 * MS)):
                (node,) = lab.add_nodes("a")
                node.env.later(delay, "note", lambda node=node: fired.append(node.env.now()))
            await trio.sleep(1)
    assert fired == [2 * MS, SECOND + 3 * MS]


async def test_a_mock_clock_that_does_not_jump_is_left_to_its_owner(mock_clock):
    fired = []
    async with open_lab() as lab:
        (node,) = lab.add_nodes("a")
        node.env.later(MS, "note", lambda: fired.append(node.env.now()))
        await trio.testing.wait_all_tasks_blocked()
        assert fired == []
        mock_clock.jump(0.001)
        await trio.testing.wait_all_tasks_blocked()
    assert fired == [MS]


async def test_a_pause_holds_and_a_kill_drops_only_that_nodes_timers(autojump_clock):
    fired = {}
    async with open_lab() as lab:
        for node in lab.add_nodes("paused", "killed", "well"):
            node.env.later(5 * MS, "note", lambda n=node: fired.update({n.name: n.env.now()}))
        lab.fault("pause paused at=1ms for=20ms")
        lab.fault("kill killed at=1ms")
        await trio.sleep(1)
    assert fired == {"well": 5 * MS, "paused": 21 * MS}


async def test_a_virtual_lab_on_the_walls_clock_says_so():
    with pytest.warns(RuntimeWarning, match="run_virtually") as caught:
        async with open_lab() as lab:
            (node,) = lab.add_nodes("a")
            fired = trio.Event()
            node.env.later(MS, "note", fired.set)
            await fired.wait()
    assert caught[0].filename == __file__


def test_a_task_that_a_timer_wakes_runs_in_the_same_round():
    rounds = Rounds()

    async def test(clock, nursery):
        waiters = Waiters("a timer")
        for _ in range(100):
            clock.timers.later(5, "wake", waiters.wake)
            await waiters.wait()
        return clock.now()

    assert on_a_clock(test, [rounds]) == 500
    assert rounds.count < 120


def test_an_error_in_a_timer_of_the_lab_itself_ends_the_run():
    async def test(clock, nursery):
        await trio.sleep(1)
        clock.timers.later(5, "divide", lambda: 1 / 0)
        await trio.sleep(1)

    with pytest.raises(ExceptionGroup) as caught:
        on_a_clock(test)
    assert caught.group_contains(ZeroDivisionError)


def test_a_signal_does_not_change_the_order_of_tasks():
    async def main(signalled):
        order = []

        async def take_turns(number):
            for _ in range(20):
                order.append(number)
                if signalled:
                    signal.raise_signal(signal.SIGUSR1)  # as the watchdog's tick is
                await trio.lowlevel.checkpoint()

        async with trio.open_nursery() as nursery:
            for number in range(3):
                nursery.start_soon(take_turns, number)
        return order

    before = signal.signal(signal.SIGUSR1, lambda *_: None)
    try:
        assert run_virtually(partial(main, True)) == run_virtually(partial(main, False))
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_program_can_add_an_instrument():
    async def main():
        trio.lowlevel.add_instrument(rounds := Rounds())
        for _ in range(5):
            await trio.lowlevel.checkpoint()
        return rounds.count

    assert run_virtually(main) >= 4


def test_a_run_finds_nothing_of_the_one_before():
    mark = trio.lowlevel.RunVar("mark", "fresh")

    async def main():
        found = mark.get(), trio.current_time(), trio.lowlevel.current_statistics().tasks_living
        mark.set("used")
        with trio.move_on_after(9):
            await trio.sleep(1)
        return found, trio.lowlevel.current_root_task()

    (first, root), (second, same_root) = run_virtually(main), run_virtually(main)
    assert first == second and first[:2] == ("fresh", 0) and root is same_root


def test_a_run_ends_its_system_tasks_and_generators_and_spoils_its_token():
    ended, kept = [], []

    async def system_task():
        try:
            await trio.sleep_forever()
        finally:
            ended.append("task")

    async def generator():
        try:
            yield
        finally:
            ended.append("generator")

    async def leave_a_task():
        trio.lowlevel.spawn_system_task(system_task)

    async def leave_a_generator():
        kept.append(generator())
        await anext(kept[0])

    async def give_the_token():
        return trio.lowlevel.current_trio_token()

    run_virtually(leave_a_task)
    run_virtually(leave_a_generator)
    assert ended == ["task", "generator"]
    with pytest.raises(trio.RunFinishedError):
        run_virtually(give_the_token).run_sync_soon(print)


def test_waiting_for_asyncio_is_named():
    with pytest.raises(TypeError, match="asyncio"):
        run_virtually(partial(asyncio.sleep, 0))
