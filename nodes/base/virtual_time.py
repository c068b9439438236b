"""A lab's virtual time: integer nanoseconds, and one heap for the timers of all its nodes."""

import math
from collections.abc import Callable, Sized
from typing import Any

from nodes.base.timers import NEVER, SECOND, TimerHeap
from nodes.base.trio_internals import MockClock, Rounds

_BURST = 128  # timers in a row, after which the loop sees to signals and limits


class VirtualTime(TimerHeap):
    """While no task can run, it moves from timer to timer and takes trio's clock along.

    It stands still during a callback, however long that takes, and a callback may start timers and
    wake tasks.
    """

    def __init__(self, mock: MockClock, rounds: Rounds | None) -> None:
        super().__init__()
        self.horizon = 0
        """How far it may move by itself. A callback may lower it."""
        self.firing = False
        self._mock, self._rounds = mock, rounds
        # Compiled code reads its own attributes much faster than those of `rounds`.
        self._runnable: Sized = rounds.runnable if rounds else ()
        self._awaiting_idle: Sized = rounds.awaiting_idle if rounds else ()
        self._deadlines: Callable[[], list[Any]] = rounds.deadlines if rounds else list
        self._start: float = mock.current_time()
        self._seen = self._start
        self.start_ns = round(self._start * SECOND)  # by trio's clock
        self._time = 0
        self._ahead = False  # of trio's clock
        self._first: object = None  # of trio's deadlines, when last looked at
        self._first_ns = 0

    def now(self) -> int:
        if not self.firing and (seen := self._mock.current_time()) != self._seen:
            self._seen = seen
            self._time = max(self._time, self.lab_time(seen))
        return self._time

    def trio_time(self, time_ns: int) -> float:
        return math.inf if time_ns == NEVER else self._start + time_ns / SECOND

    def lab_time(self, trio_time: float) -> int:
        return NEVER if trio_time == math.inf else round((trio_time - self._start) * SECOND)

    def catch_up(self, time_ns: int) -> None:
        """To a time that trio's clock has reached."""
        self._time = max(self.now(), time_ns)

    def move_to(self, time_ns: int) -> None:
        """Only for a caller who knows that nothing is due earlier."""
        self._time, mock = time_ns, self._mock
        if (ahead := self._start + time_ns / SECOND - self._seen) > 0:
            mock.jump(ahead)
            self._seen = mock.current_time()

    def pass_time(self, delay: int) -> None:
        end, self.firing = self.now() + delay, True
        horizon, self.horizon = self.horizon, 0  # so that no callback moves the clock past it
        try:
            while (due := self.next_deadline()) <= end:
                self.move_to(max(due, self._time))
                self.fire()
            self.move_to(end)
        finally:
            self.firing, self.horizon = False, horizon

    def _may_reach(self, time_ns: int) -> bool:
        rounds = self._rounds
        if rounds is None or time_ns > self.horizon or self._runnable or self._awaiting_idle:
            return False
        if not (deadlines := self._deadlines()):
            return time_ns < NEVER
        if (first := deadlines[0]) is not self._first:  # seldom, between packets
            self._first, self._first_ns = first, self.lab_time(first[0])
        return time_ns < self._first_ns or time_ns < self.lab_time(rounds.next_deadline())

    def advance(self, time_ns: int) -> bool:
        """trio's clock follows when the callback has returned."""
        if self.next_deadline() <= time_ns or not self._may_reach(time_ns):
            return False
        self._time, self._ahead = time_ns, True
        self.fired += 1
        return True

    def fire_timers(self) -> bool:
        """Those that are due, and later ones while nothing else comes first. False if none."""
        now = self.now()
        self.firing, self.after_burst = True, []
        try:
            for fired in range(_BURST):
                if (due := self.next_deadline()) > now:
                    if not self._may_reach(due):
                        return fired > 0
                    self.move_to(now := due)
                self.fire()
                if self._ahead:
                    self._ahead = False
                    self.move_to(now := self._time)
                if self.ends_burst:
                    self.ends_burst = False
                    break
        finally:
            due_now, self.firing, self.after_burst = self.after_burst, False, None
            for work in due_now or ():
                work()
        return True
