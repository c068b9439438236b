"""Lets the clock hurry while nothing happens but the programs' own timeouts.

A hang beside a heartbeat never stalls, and would take millions of beats to reach the time limit.
Linux may end any timeout late, so those that have long led to nothing end ever later, and on time
again as soon as anything else happens.
"""

from collections import Counter
from collections.abc import Callable, Hashable

from nodes.base.env import Env
from nodes.base.timers import SECOND, Timer
from nodes.kernel.tracer.tracee import Tracee

_MOST_WAITS = 100_000  # on time, for a loop that may end after a count
_UNCOUNTED = 5  # the weight of any other wait
_FRACTION = 1024  # of the lull so far, by which a timeout is late
_LATEST = SECOND  # so that a longer time_limit lets any count run out
_STACK = 1024  # bytes, in which a loop's count is looked for


class Lull:
    def __init__(self, now: Callable[[], int]) -> None:
        self._now, self._since, self._noted = now, 0, False
        self._waits: Counter[Hashable] = Counter()  # by thread or timer
        self._states: dict[Hashable, int] = {}
        self._late: dict[Timer, tuple[int, int]] = {}  # when each was due, and when it is now

    def count(self, timer: Timer) -> None:
        self._waits[timer] += _UNCOUNTED

    def count_wait(self, thread: Tracee) -> None:
        waits, state = self._waits, 0
        if thread.call and waits[thread] and not _goes_by_clock(thread, thread.call.name):
            regs = thread.call.regs
            stack = thread.scheduler.copier.read_some(thread.tid, regs.rsp, _STACK)
            state = hash((stack, regs.rbx, regs.rbp, regs.r12, regs.r13, regs.r14, regs.r15))
        waits[thread] += _UNCOUNTED if state == self._states.get(thread) else 1
        self._states[thread] = state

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

    def progressed(self, thread: Tracee) -> None:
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
            self._states.clear()


def _goes_by_clock(thread: Tracee, call: str) -> bool:
    """Python reads it for every sleep, so a main thread that only sleeps may still be counting."""
    if not (streak := thread.streak) or not streak.reads_clock:
        return False
    return bool(streak.what) or "sleep" not in call or thread.tid != thread.process.pid
