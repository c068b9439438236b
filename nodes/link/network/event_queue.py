"""The network's own events, in picoseconds, since a small frame takes under a nanosecond.

One timer of the lab drives them. A node sees each at the next whole nanosecond.
"""

from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any, Final

from nodes.base.timers import SECOND, Timer, Timers

PS: Final = 1000  # in a nanosecond
BYTE_PS: Final = 8 * SECOND * PS
"""A byte's time at one bit a second."""
_IDLE: Final = -1
# Moves of the clock in one firing, after which signals and limits get their turn.
_SPRINT: Final = 64


def wire_time(size: int, rate: int) -> int:
    return -(-size * BYTE_PS // rate)


class EventQueue:
    def __init__(self, timers: Timers) -> None:
        self._clock = timers.now
        self._advance = timers.heap.advance
        self._timer = Timer(timers, "the network", self._run)
        self._events: list[tuple[Any, ...]] = []  # time, order, action and subject
        self._order = 0
        self._running = _IDLE  # the time of the event under way

    def now(self) -> int:
        return self._clock() * PS if self._running == _IDLE else self._running

    def at(self, time: int, action: Callable[[int, Any], None], subject: Any = None) -> None:
        """Calls `action(time, subject)`."""
        self.then(time, action, subject)
        if self._running == _IDLE and (due := -(-time // PS)) < self._timer.deadline:
            self._timer.start(max(due - self._clock(), 0))

    def then(self, time: int, action: Callable[[int, Any], None], subject: Any = None) -> None:
        """`at`, from within an event."""
        self._order += 1
        heappush(self._events, (time, self._order, action, subject))

    def _run(self) -> None:
        events, now, steps = self._events, self._clock(), _SPRINT
        try:
            while events:
                time: int = events[0][0]
                if (due := -(-time // PS)) > now:
                    steps -= 1
                    if not (steps and self._advance(due)):
                        break
                    now = due
                self._running, event = time, heappop(events)
                event[2](event[0], event[3])
        finally:
            self._running = _IDLE
            if events:
                self._timer.start(-(-events[0][0] // PS) - now)
