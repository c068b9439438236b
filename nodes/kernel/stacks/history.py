"""What a command's threads have done with the verbs, as far as a report may need it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from nodes.base.env import Env
from nodes.base.stacks import Refusal
from nodes.kernel.call import Call
from nodes.kernel.linux.copier import Copier
from nodes.kernel.processes import Thread
from nodes.kernel.stacks.origins import Origin, Origins
from nodes.verbs.misuse.report import Misuses

_KEPT_TAKES, _KEPT_REFUSALS = 32, 64


@dataclass
class Takes:
    """The events of one kind that a program has taken for one object."""

    kind: str  # as in "completion event"
    counter: int = 0  # the address at which its library counts those that were acknowledged
    taken: int = 0
    owed: list[tuple[Origin, str]] = field(default_factory=list)  # the oldest first

    def acknowledged(self, copier: Copier, tid: int) -> int:
        return int.from_bytes(copier.read_some(tid, self.counter, 4), "little")

    def add(self, call: Call, origin: Origin, what: str) -> None:
        """A count does not say which were acknowledged, so we take it to be the latest."""
        del self.owed[max(self.taken - self.acknowledged(call.copier, call.tid), 0) :]
        self.taken += 1
        if len(self.owed) < _KEPT_TAKES:
            self.owed.append((origin, what))


class Destroy(NamedTuple):
    """Its library now waits until all the events that the object has given are acknowledged."""

    verb: str
    name: str
    address: int
    origin: Origin
    time: int
    events: tuple[Takes, ...]
    misuses: Misuses


class History:
    def __init__(self, env: Env, origins: Origins) -> None:
        self._env, self._origins = env, origins
        self.destroys: dict[int, Destroy] = {}  # each thread's latest, by its number
        self.refusals: dict[Hashable, Refusal] = {}
        self.calls_left = 0
        """How many more verbs are logged."""
        self._found_nothing: set[int] = set()  # the threads whose last verb was an empty poll

    def destroying(
        self, call: Call, name: str, address: int, misuses: Misuses, *events: Takes
    ) -> None:
        origin = self._origins.of(call)
        self.destroys[origin.thread] = Destroy(
            call.name, name, address, origin, self._env.now(), events, misuses
        )

    def busy(self, call: Call, why: str) -> None:
        """A destroy call fails with EBUSY."""
        stack = self._origins.of(call).stack(f"called {call.name}")
        key = call.name, stack.location
        if key in self.refusals:
            self.refusals[key].count += 1
        elif len(self.refusals) < _KEPT_REFUSALS:
            self.refusals[key] = Refusal(call.name, stack.location, 1, why, stack)

    def called(self, thread: Thread, verb: str, empty: bool = False) -> None:
        """A run of empty polls is one event."""
        if not self.calls_left or (empty and thread.number in self._found_nothing):
            return
        (self._found_nothing.add if empty else self._found_nothing.discard)(thread.number)
        self.calls_left -= 1
        fields = {"why": "it finds nothing, once or more"} if empty else {}
        if not self.calls_left:
            fields = {"why": "later calls are not logged"}
        self._env.log("verbs", "call", call=verb, thread=thread.number, **fields)
