"""How much lab time passes for a thread whose calls keep finding nothing.

Such a thread is waiting, so the longer it has gone on, the longer it is held between two tries.
Whatever it may be looking for ends the hold at once. So the holds matter only to the program's own
timeouts, and to loops that end after a count, which is why they grow no faster than a square root.
"""

from collections.abc import Hashable
from math import isqrt

from nodes.base.env import Env
from nodes.base.timers import SECOND, US

GIVE_UP = 120 * SECOND
"""After so long with no look at a clock, a thread is held until something changes."""

_FREE_TRIES = 2  # a thread that only looks, or drains a queue, is never held
_FRACTION = 64  # of the time so far, so that a timeout is overshot by little
# A hold is at most the geometric mean of the time so far and one of these.
_ONLY_CLOCKS, _NO_CLOCKS, _TIMED, _ONLY_POLLS = 16, 250, 4 * US, 64 * US
_QUICKEST_POLL, _SLOWEST_POLL, _POLL_FRACTION = 250, 8 * US, 1 << 13
_UNHURRIED, _MOST_HASTE, _PACKETS_IN_A_STEP = 4096, 128, 8


class Idle:
    """A call that has achieved nothing."""

    def __init__(
        self, key: Hashable, what: str = "", reads_clock: bool = False, context: int = 0
    ) -> None:
        self.key = key  # the same for each round of a loop
        self.what, self.reads_clock = what, reads_clock  # what it looked for, if anything
        self.context = context  # for an empty poll, the address of its ibv_context


class Streak:
    """A thread's run of such calls."""

    def __init__(self, now: int) -> None:
        self.since = self.clock_read = now
        self.last: Idle | None = None
        self.what = ""
        self.reads_clock = False
        self.tries: dict[Hashable, int] = {}
        self.polls = 0  # empty polls in a row, with no other call between them
        self.free_polls = 0  # that the thread may make next without a stop
        self.context = 0  # the address of the ibv_context that counts them down

    def hold(self, idle: Idle, now: int) -> int | None:
        """None is for good."""
        spun = now - self.since
        self.what, self.last = idle.what or self.what, idle
        if idle.reads_clock:
            self.reads_clock, self.clock_read = True, now
        tries = self.tries[idle.key] = self.tries.get(idle.key, 0) + 1
        if tries <= _FREE_TRIES:
            return 0
        if idle.what and now - self.clock_read > GIVE_UP:
            return None
        self.tries.clear()  # so that one call of each round is held
        self.tries[idle.key] = _FREE_TRIES
        scale = _ONLY_CLOCKS if not self.what else _TIMED if self.reads_clock else _NO_CLOCKS
        return min(spun // _FRACTION, isqrt(spun * scale))

    def hold_for_polls(self, idle: Idle, now: int, made: int) -> int | None:
        """For a loop of nothing but polls, which makes many for each stop, and `made` this time."""
        spun = now - self.since
        self.what, self.last = idle.what, idle
        each = min(_QUICKEST_POLL + spun // _POLL_FRACTION, _SLOWEST_POLL)
        self.free_polls = min(spun + made * each, isqrt(spun * _ONLY_POLLS)) // each
        return None if now - self.clock_read > GIVE_UP else made * each


class Haste:
    """For a benchmark that works until its alarm rings, which would take millions of calls."""

    def __init__(self, env: Env, program: str) -> None:
        self._env, self._program = env, program
        self._steps, self._sent = 0, env.counters["tx_packets"]

    def factor(self) -> int:
        """For the cost of a call, by the work that has been done so far."""
        sent, self._sent = self._sent, self._env.counters["tx_packets"]
        steps = 1 + (self._sent - sent) // _PACKETS_IN_A_STEP
        self._steps += steps
        if self._steps < _UNHURRIED:
            return 1
        if self._steps - steps < _UNHURRIED:
            why = (
                f"{self._program} works until its alarm rings, so its calls take ever more lab "
                "time, and its own figures are too slow; a [network] table keeps them true"
            )
            self._env.log("kernel", "note", why=why)
        return min(steps, _MOST_HASTE) * min((self._steps // _UNHURRIED) ** 2, _MOST_HASTE)
