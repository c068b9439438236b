"""The network's own events, in picoseconds, since a small frame takes under a nanosecond.

One timer of the lab drives them. A node sees each at the next whole nanosecond.
"""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import Any

from nodes.base.timers import SECOND, Timer, Timers

PS = 1000  # in a nanosecond
BYTE_PS = 8 * SECOND * PS
"""A byte's time at one bit a second."""
_SPRINT = 64  # moves of the clock in one firing, after which signals and limits get their turn


def wire_time(size: int, rate: int) -> int:
    return -(-size * BYTE_PS // rate)


class EventQueue:
    def __init__(self, timers: Timers) -> None:
        self._clock = timers.now
        self._advance = timers.heap.advance
        self._timer = Timer(timers, "the network", self._run)
        self._events: list[tuple[int, int, Callable[[int, Any], None], Any]] = []
        self._order = count()
        self._running: int | None = None  # the time of the event under way

    def now(self) -> int:
        return self._clock() * PS if self._running is None else self._running

    def at(self, time: int, action: Callable[[int, Any], None], subject: Any = None) -> None:
        """Calls `action(time, subject)`."""
        heappush(self._events, (time, next(self._order), action, subject))
        if self._running is None and (due := -(-time // PS)) < self._timer.deadline:
            self._timer.start(max(due - self._clock(), 0))

    def then(self, time: int, action: Callable[[int, Any], None], subject: Any = None) -> None:
        """`at`, from within an event."""
        heappush(self._events, (time, next(self._order), action, subject))

    def _run(self) -> None:
        events, now, steps = self._events, self._clock(), _SPRINT
        try:
            while events:
                if (time := events[0][0]) > now * PS:
                    steps -= 1
                    if not (steps and self._advance(due := -(-time // PS))):
                        break
                    now = due
                self._running, _, action, subject = heappop(events)
                action(time, subject)
        finally:
            self._running = None
            if events:
                self._timer.start(-(-events[0][0] // PS) - now)
