"""What a node lends its engines: time, randomness, the event log and counters."""

import sys
from collections.abc import Callable
from random import Random
from typing import Any

from nodes.base.events import DROP_COUNTERS, DropReason, EventName, new_counters
from nodes.base.timers import Callback, Timer, TimerHeap, Timers
from wire.codec.compiler import FAST, Codec

Event = dict[str, Any]
"""A line of events.jsonl: time_ns, node, layer, event, and the event's own fields."""


class Env:
    def __init__(
        self,
        name: str,
        now: Callable[[], int],
        seed: object = 0,
        sink: Callable[[Event], object] = lambda event: None,
        codec: Codec = FAST,
        heap: TimerHeap | None = None,
    ) -> None:
        self.name = name
        self.now = now
        self.observers = [sink]
        """Each is told of every event, in this order."""
        self.codec = codec
        self.timers = Timers(now, heap)
        self.counters = new_counters()
        self.counted: frozenset[str] = frozenset()
        """The events that the verdict counts, of which the log must leave out none."""
        self._seed = seed
        self.rng = self.stream("engines")

    def stream(self, purpose: str) -> Random:
        """A random stream of its own, so that one user's draws do not shift another's."""
        return Random(f"{self._seed}/{self.name}/{purpose}")

    def timer(self, name: str, callback: Callback) -> Timer:
        return Timer(self.timers, name, callback)

    def later(self, delay_ns: int, name: str, callback: Callback) -> Timer:
        timer = Timer(self.timers, name, callback)
        timer.start(delay_ns)
        return timer

    def soon(self, callback: Callback) -> None:
        """Runs `callback` once the present call has returned, in the order asked."""
        self.later(0, "soon", callback)

    def log_limit(self, event: EventName, usual: int) -> int:
        """How many to log of an event that may come with every packet or call."""
        return sys.maxsize if event in self.counted else usual

    def log(self, layer: str, event: EventName, **fields: Any) -> None:
        self.record(layer, event, fields)

    def record(self, layer: str, name: str, fields: dict[str, Any]) -> None:
        """Logs an event whose name comes from an API's enum or from a program."""
        self.emit(
            {"time_ns": self.now(), "node": self.name, "layer": layer, "event": name, **fields}
        )

    def emit(self, event: Event) -> None:
        for observer in self.observers:
            observer(event)

    def drop(self, layer: str, reason: DropReason, why: str, **fields: Any) -> None:
        """Counts a discarded packet as `drop_REASON` and logs why."""
        self.counters[DROP_COUNTERS[reason]] += 1
        self.log(layer, "drop", reason=reason, why=why, **fields)
