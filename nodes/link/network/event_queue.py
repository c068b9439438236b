"""The network's own events, in picoseconds, since a small frame takes under a nanosecond.

One timer of the lab drives them. A node sees each at the next whole nanosecond.
"""

import heapq
from collections.abc import Callable
from typing import Any, Final

from nodes.base.timers import SECOND, Timer, Timers

PS = 1000  # in a nanosecond
BYTE_PS = 8 * SECOND * PS
"""A byte's time at one bit a second."""
_IDLE = -1
# Moves of the clock in one firing, after which signals and limits get their turn.
_SPRINT = 64
# A key is an event's time above its place in a list. Numbers compare much faster than tuples.
_PLACE_BITS = 26  # more frames than a run could have in flight
_PLACE = (1 << _PLACE_BITS) - 1
_SPARE_PLACES = 4096
_push: Final = heapq.heappush
_pop: Final = heapq.heappop


def wire_time(size: int, rate: int) -> int:
    return -(-size * BYTE_PS // rate)


class Event:
    """Frames, ports and flows are their own events, so a packet's way makes no object for one."""

    __slots__ = ()

    def happen(self, now: int) -> None:
        raise NotImplementedError


_PAST = Event()


class Call(Event):
    """The event `action(now, subject)`."""

    def __init__(self, action: Callable[[int, Any], None], subject: Any = None) -> None:
        self._action, self._subject = action, subject

    def happen(self, now: int) -> None:
        self._action(now, self._subject)


class EventQueue:
    def __init__(self, timers: Timers) -> None:
        self._clock = timers.now
        self._heap = timers.heap
        self._timer = Timer(timers, "the network", self._run)
        self._keys: list[int] = []  # a heap
        self._events: list[Event] = []  # in the order they were asked for
        self._places = _SPARE_PLACES  # how long that list may grow
        self._running = _IDLE  # the time of the event under way

    def now(self) -> int:
        return self._clock() * PS if self._running == _IDLE else self._running

    def at(self, time: int, event: Event) -> None:
        if (place := len(self._events)) >= self._places:
            place = self._close_up()
        self._events.append(event)
        _push(self._keys, time << _PLACE_BITS | place)
        if self._running == _IDLE and (due := -(-time // PS)) < self._timer.deadline:
            self._timer.start(max(due - self._clock(), 0))

    def _close_up(self) -> int:
        """Frees the places of past events, and returns the first free one."""
        keys, events = self._keys, self._events
        keys.sort()
        events[:] = [events[key & _PLACE] for key in keys]
        keys[:] = [key & ~_PLACE | place for place, key in enumerate(keys)]
        self._places = min(4 * len(keys) + _SPARE_PLACES, _PLACE)
        return len(keys)

    def _run(self) -> None:
        keys, events, now, steps = self._keys, self._events, self._clock(), _SPRINT
        try:
            while keys:
                key = keys[0]
                time = key >> _PLACE_BITS
                if (due := -(-time // PS)) > now:
                    steps -= 1
                    if not (steps and self._heap.advance(due)):
                        break
                    now = due
                _pop(keys)
                self._running, place = time, key & _PLACE
                event, events[place] = events[place], _PAST
                event.happen(time)
        finally:
            self._running = _IDLE
            if keys:
                self._timer.start(-(-(keys[0] >> _PLACE_BITS) // PS) - now)
