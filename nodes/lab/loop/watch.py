"""Ends a test or a lab that would otherwise never end, and says what its tasks were doing."""

import math
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import trio

from nodes.base.errors import printable
from nodes.base.timers import SECOND
from nodes.base.units import format_duration
from nodes.lab.loop.stalls import SpinMeter, StallError, awaits_signal, describe_waits, is_stuck
from nodes.lab.loop.virtual_clock import run_seeded

T = TypeVar("T")

_IDLE_ROUNDS = 8  # a task in wait_all_tasks_blocked wakes well within so many
_TRIO_WORKER = "Trio thread"


class Watch(trio.abc.Instrument):
    """In virtual time it adds no task, so it changes no order.

    Only a `strict` one minds a spin, or a wait for what only a signal or a thread could bring.
    """

    def __init__(self, virtual: bool, subject: str = "the test", strict: bool = True) -> None:
        self._subject, self._strict = subject, strict
        self._began = trio.current_time()
        self.verdict = ""
        self.scope = trio.CancelScope()
        self.on_verdict: Callable[[str], None] = lambda verdict: None
        self._root = trio.lowlevel.current_task()
        self._virtual = virtual
        self._time_limit = self._idle_rounds = 0
        self._meter = SpinMeter()
        self._older_threads = set(threading.enumerate())
        if virtual:
            trio.lowlevel.add_instrument(self)

    def limit(self, time_ns: int) -> None:
        async def wait() -> None:
            await trio.sleep(time_ns / SECOND)
            self._out_of_time()

        self._time_limit = time_ns
        if not self._virtual:
            trio.lowlevel.spawn_system_task(wait)

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        self._idle_rounds = 0

    def before_io_wait(self, timeout: float) -> None:
        if self.verdict:
            return
        self._idle_rounds += 1
        if self._time_limit and (trio.current_time() - self._began) * SECOND > self._time_limit:
            self._out_of_time()
        elif self._strict and self._idle_rounds == 1 and self._meter.spinning():
            self._end("kept busy while virtual time stood still: a loop must wait or sleep")
        elif (
            self._idle_rounds == _IDLE_ROUNDS
            and trio.lowlevel.current_statistics().seconds_to_next_deadline == math.inf
            and is_stuck(self._root)
            and (self._strict or not self._may_be_woken())
        ):
            self._end("stalled: every task is waiting, and nothing is left to happen")

    def _may_be_woken(self) -> bool:
        """By a signal, or by a thread of the program's own. trio's idle workers wake nobody."""
        started = set(threading.enumerate()) - self._older_threads
        own = any(not thread.name.startswith(_TRIO_WORKER) for thread in started)
        return own or awaits_signal(self._root)

    def _out_of_time(self) -> None:
        self._end(f"reached its time_limit of {format_duration(self._time_limit)}")

    def _end(self, why: str) -> None:
        self.verdict = "\n  ".join([f"{self._subject} {why}", *describe_waits(self._root)])
        self.scope.cancel()
        self.on_verdict(self.verdict)


@contextmanager
def watched(virtual: bool, time_limit: int = 0) -> Iterator[None]:
    """Raises StallError at the time limit, and in virtual time once nothing is left to happen."""
    watch = Watch(virtual, "the lab", strict=False)
    if time_limit:
        watch.limit(time_limit)
    try:
        with watch.scope:
            yield
    finally:
        if virtual:
            trio.lowlevel.remove_instrument(watch)
    if watch.scope.cancelled_caught:
        raise StallError(printable(watch.verdict))


def run_virtually(
    main: Callable[[], Awaitable[T]],
    seed: object = 1,
    instruments: Sequence[trio.abc.Instrument] = (),
) -> T:
    """Runs `main` under trio in virtual time, where the seed fixes the order of everything."""

    async def watched_main() -> T:
        with watched(virtual=True):
            return await main()

    return run_seeded(watched_main, seed, instruments)
