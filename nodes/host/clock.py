"""What a node needs of a clock, and the wall's. The lab's own is in lab/loop/virtual_clock.py."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import trio

from nodes.base.timers import SECOND, TimerHeap


class Clock:
    virtual = False
    heap: TimerHeap | None = None
    """The timers of all nodes, if the clock fires them. Otherwise each node fires its own."""

    def __init__(self, now: Callable[[], int], epoch_ns: int) -> None:
        self.now = now  # nanoseconds since the run began
        self.epoch_ns = epoch_ns  # when that was, for captures
        self.entered: Callable[[], AbstractContextManager[None]] = nullcontext
        """Makes trio callable, which between a workbench's calls it is not."""

    @property
    def firing(self) -> bool:
        """Whether a virtual clock is running a timer's callback."""
        return False

    def wall(self) -> int:
        return self.epoch_ns + self.now()

    def trio_time(self, time_ns: int) -> float:
        return trio.current_time() + (time_ns - self.now()) / SECOND

    def idle(self) -> bool:
        """Whether no passing of time can wake anything in this process."""
        return trio.lowlevel.current_statistics().seconds_to_next_deadline == float("inf")

    def pass_time(self, delay: int) -> None:
        """From inside a task: the timers fire, and all tasks stand still."""
        raise NotImplementedError("only a virtual clock can")

    def stop(self) -> None:
        """Ends the clock's own task, if it has one."""


def real_clock(start_ns: int | None = None, epoch_ns: int | None = None) -> Clock:
    """Processes that are given the same `start_ns`, a monotonic time, share one clock."""
    monotonic = time.monotonic_ns
    start = monotonic() if start_ns is None else start_ns
    return Clock(lambda: monotonic() - start, epoch_ns or time.time_ns())
