"""Keeps the lab's clock still while any thread of any command runs.

A timer that fires "now" blocks until every thread waits. Only then does it serve one call, in a
fixed order, so the order of calls does not depend on how the machine schedules the threads.
"""

import time
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

import trio

from nodes.base.progress import note_progress
from nodes.base.timers import MS, NEVER, SECOND, US, Callback, Timer, TimerHeap, Timers
from nodes.base.waiting import ignored_wait
from nodes.kernel.pace import Pace
from nodes.kernel.virtual.activity import CREEP, Activity, Endless, Observer

_SLICE = 0.005  # seconds, after which trio gets a chance to see to signals
_SHORTEST_NAP, _LONGEST_NAP = 50 * US, 2 * MS
_CALLS_PER_MS = 5000  # so that a thread that never stops making calls cannot stop the clock
_SHORTEST_HOLD, _GIVE_UP = 10 * US, 60 * SECOND


class Member(NamedTuple):
    """One command."""

    observer: Observer
    checks: list[Callable[[], bool]]
    crash: Callable[[Exception], None]


class Lockstep(Pace):
    """One for each lab, since a program on one node can wake one on another, through TCP."""

    virtual = True
    _by_heap: dict[TimerHeap, "Lockstep"] = {}

    def __init__(self, timers: Timers) -> None:
        super().__init__()
        self.members: list[Member] = []
        self._users = 0
        self._heap, self._now = timers.heap, timers.now
        self._timer = Timer(Timers(timers.now, timers.heap), "the commands' threads", self._settle)
        self._settling = False
        self._pending: list[tuple[tuple[int, ...], int, Callback]] = []
        self._order = count()
        self._calls = self._calls_at = 0
        self._resting_until = 0
        self._changed = self._answered = False
        self._listening = trio.StrictFIFOLock()

    @classmethod
    def of(cls, timers: Timers) -> "Lockstep":
        """Each caller closes it."""
        if timers.heap not in cls._by_heap:
            cls._by_heap[timers.heap] = cls(timers)
        shared = cls._by_heap[timers.heap]
        shared._users += 1
        return shared

    def leave(self, member: Member) -> None:
        self.members = [other for other in self.members if other is not member]

    def close(self) -> None:
        self._users -= 1
        if self._users:
            self.nudge()  # the end of one command's sockets may wake another
        else:
            self._timer.stop()
            del self._by_heap[self._heap]
            super().close()

    async def serve(self) -> None:
        """For threads that something outside the lab wakes."""
        async with self._listening:
            while True:
                with ignored_wait():  # while a thread can run, a timer is due
                    await trio.lowlevel.wait_readable(self._epoll.fileno())
                self.nudge()

    def in_turn(self, rank: tuple[int, ...], work: Callback) -> None:
        heappush(self._pending, (rank, next(self._order), work))
        self._wake()

    def nudge(self) -> None:
        self._changed = True
        self._wake()

    def _wake(self) -> None:
        if not self._settling and self._timer.deadline > self._now():
            self._timer.start(0)

    def idle_time(self, spun: int, reads_clock: bool) -> int | None:
        """What it waits for wakes a thread at once, so this only sets how its own timeouts work."""
        if reads_clock:
            return max(_SHORTEST_HOLD, spun // 64)
        return max(MS, spun // 32) if spun < _GIVE_UP else None

    def _settle(self) -> None:
        self._settling = True
        note_progress()  # a thread that computes for too long is the observer's to report
        try:
            delay = self._serve_calls(time.monotonic() + _SLICE)
        finally:
            self._settling = False
        if delay is not None:
            self._timer.start(delay)

    def _serve_calls(self, until: float) -> int | None:
        """Gives the lab time after which it must go on, if it must."""
        now = self._now()
        if now != self._calls_at:
            self._calls, self._calls_at = 0, now
        while True:
            activity = self._await_quiet(until)
            if activity is Activity.RUNS:
                return 0
            if now < self._resting_until:
                return self._resting_until - now
            if self._pending:
                heappop(self._pending)[2]()
                self._changed = self._answered = True
                self._calls += 1
                if self._calls == _CALLS_PER_MS:
                    self._resting_until = now + MS
                if self._heap.next_deadline() <= now:
                    return 0
            elif not any(check() for member in self.members for check in member.checks):
                if activity is Activity.WAITS_FOR_INPUT and self._heap.next_deadline() == NEVER:
                    self.nap(_LONGEST_NAP)
                    return 0
                return CREEP if activity is Activity.CREEPS else None

    def _await_quiet(self, until: float) -> Activity:
        nap = _SHORTEST_NAP
        if self._answered:  # its next call is likely to come soon
            self._answered = False
            self.nap(nap)
        while time.monotonic() < until:
            if self.serve_ready():
                nap = _SHORTEST_NAP
            if self._changed:
                self._changed = False
                for member in self.members:
                    member.observer.doubt()
            activity = self._look()
            if activity is Activity.RUNS:
                self.nap(nap := min(2 * nap, _LONGEST_NAP))
            elif activity is not None and not self.serve_ready():
                return activity
        return Activity.RUNS

    def _look(self) -> Activity | None:
        highest, steady = Activity.WAITS, True
        for member in self.members:
            try:
                activity = member.observer.look()
            except Endless as error:
                self.leave(member)
                member.crash(error)
                continue
            if activity is Activity.RUNS:
                return activity
            steady = steady and activity is not None
            highest = max(highest, activity or highest)
        return highest if steady else None
