"""Makes calls dearer while busy threads wait out a lost packet's retry.

A thread that tries a remote lock again and again, while its holder waits for an ACK timeout, would
make millions of calls. Linux may run any thread slowly, so we let few calls fill that wait.
"""

from collections import Counter

from nodes.base.env import Env
from nodes.base.timers import NEVER, Timer, TimerHeap

_BETWEEN_LOOKS = 2048  # calls. A retry that is due at the same time at two looks is awaited
_IN_THE_REST = 1024
_MOST_TRIES = 3  # of one timer, or a busy peer that is not yet ready would be given up on


class Drag:
    def __init__(self, heap: TimerHeap) -> None:
        self._heap = heap
        self._seen: dict[Timer, int] = {}  # with their deadlines
        self._awaited: Timer | None = None
        self._tries: Counter[Timer] = Counter()
        self._calls = self._cost = 0
        self._noted = False

    def cost(self, env: Env) -> int:
        """What to add to that of a call which has achieved something."""
        if self._awaited and self._awaited.deadline == self._seen[self._awaited]:
            return self._cost
        self._awaited = None
        self._calls += 1
        if not self._calls % _BETWEEN_LOOKS:
            self._look(env)
        return 0

    def _look(self, env: Env) -> None:
        before = self._seen
        self._seen = {one: one.deadline for one in self._heap.due_by(NEVER - 1) if one.is_retry}
        old = [timer for timer, deadline in self._seen.items() if before.get(timer) == deadline]
        if not (old := [timer for timer in old if self._tries[timer] < _MOST_TRIES]):
            return
        self._awaited = min(old, key=lambda timer: timer.deadline)
        self._tries[self._awaited] += 1
        self._cost = (self._awaited.deadline - env.now()) // _IN_THE_REST
        if not self._noted:
            self._noted = True
            why = (
                "threads kept busy while a lost packet's retry was due, so their calls took more "
                "lab time until it came; a [network] table keeps their own figures true"
            )
            env.log("kernel", "note", why=why)
