"""Lets the clock hurry while nothing happens but the programs' own timeouts.

A hang beside a heartbeat never stalls, and would take millions of beats to reach the time limit.
Linux may end any timeout late, so those that have long led to nothing end ever later, and on time
again as soon as anything else happens.
"""

from collections.abc import Hashable

from nodes.base.env import Env
from nodes.base.timers import SECOND, Timer, Timers

_FEW_WAITS = 1000  # that make no lull yet
_MOST_WAITS = 100_000  # on time, since a loop may end after a count
_FRACTION = 1024  # of the lull so far, by which a timeout is late
_LATEST = SECOND  # so that a longer time_limit lets any count run out


class Lull:
    def __init__(self, timers: Timers) -> None:
        self._now, self._heap = timers.now, timers.heap
        self._since = self._fired = 0
        self._noted = False
        self._waits: dict[Hashable, int] = {}  # by thread or timer
        self._late: dict[Timer, tuple[int, int]] = {}  # when each was due, and when it is now

    def count(self, owner: Hashable) -> None:
        """It begins a wait."""
        waits = self._waits[owner] = self._waits.get(owner, 0) + 1
        if _FEW_WAITS < waits <= _MOST_WAITS:
            self._heap.fired_in_vain += self._heap.fired - self._fired
        self._fired = self._heap.fired

    def _is_drowsy(self, owner: Hashable) -> bool:
        return self._waits.get(owner, 0) > _MOST_WAITS

    def delay(self, timer: Timer, owner: Hashable, env: Env) -> None:
        """For a timer that has just been started."""
        if not self._is_drowsy(owner):
            return
        due, now = timer.deadline, self._now()
        timer.start(due - now + min((now - self._since) // _FRACTION, _LATEST))
        self._late[timer] = due, timer.deadline
        if not self._noted:
            self._noted = True
            why = (
                "a program kept waking while nothing else happened, so its sleeps and timeouts "
                "ended ever later; if it counts them, it may need a longer time_limit"
            )
            env.log("kernel", "note", why=why)

    def progressed(self, thread: Hashable) -> None:
        """It may have changed memory that a drowsy one looks at."""
        if self._late and not self._is_drowsy(thread):
            self._release()

    def _release(self) -> None:
        for timer, (due, deadline) in self._late.items():
            if timer.deadline == deadline:
                timer.start(max(due - self._now(), 0))
        self._late.clear()

    def end(self) -> None:
        self._since = self._now()
        if self._waits:
            self._release()
            self._waits.clear()
