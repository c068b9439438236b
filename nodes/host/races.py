"""Where rules and searches meet a node's threads and their sockets."""

from collections.abc import Callable
from typing import NamedTuple

import trio

from nodes.base.timers import MS, SECOND, US
from nodes.host.node import Node

STEP = 20 * US  # between two looks at whether a preemption is over
QUIET, LONGEST = 50 * US, 10 * MS


Place = tuple[str, int, int]
"""Where in the code a call is made: a program, the depth of its stack, and a digest of callers."""


class Return(NamedTuple):
    """A thread's call is returning."""

    thread: int
    call: str
    empty: bool  # it has found nothing
    place: Callable[[], Place]
    alone: bool  # its process has no other thread
    could_differ: Callable[[], bool]  # whether anything could happen while it is set aside


class Preemption(NamedTuple):
    lasts: int | None
    why: str


class Wrote(NamedTuple):
    """A command writes to its own TCP."""

    to: str | None  # the receiving node, if that is known
    by_launcher: bool


class SocketHarm(NamedTuple):
    delay: int | None  # None resets the connection
    why: str


class Races:
    """One for each node, as `node.part(Races)`."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.on_return: list[Callable[[Return], Preemption | None]] = []
        self.on_write: list[Callable[[Wrote], SocketHarm | None]] = []
        self.on_output: list[Callable[[str], object]] = []
        """Each is given the end of what a command has printed."""
        self.named_calls: set[str] = set()  # that rules wait for, so they must be trapped
        self.has_commands = False
        self._watches_all = False

    def returned(self, call: Return) -> Preemption | None:
        orders = [order for watcher in self.on_return if (order := watcher(call))]
        return orders[0] if orders else None

    def wrote(self, write: Wrote) -> SocketHarm | None:
        harms = [harm for watcher in self.on_write if (harm := watcher(write))]
        return harms[0] if harms else None

    def watches(self, call: str) -> bool:
        return self._watches_all or call in self.named_calls

    def watch_returns(
        self, watcher: Callable[[Return], Preemption | None], call: str | None = None
    ) -> None:
        """If it needs only one `call`, it may not hear of others."""
        self.on_return.append(watcher)
        self._watches_all |= call is None
        self.named_calls.update(filter(None, [call]))
        for adapter in self._node.adapters:
            adapter.device.preemptor = self

    def expects_news(self) -> bool:
        return any(adapter.device.stack.busy() for adapter in self._node.adapters)

    # The verbs of Python programs, which have one thread between them

    def _begin(self, verb: str, empty: bool) -> Preemption | None:
        clock, env = self._node.clock, self._node.env
        if self.has_commands or clock.firing:
            return None

        def could_differ() -> bool:
            return env.timers.heap.next_deadline() < env.now() + LONGEST

        call = Return(1, verb, empty, lambda: (self._node.name, 0, 0), True, could_differ)
        if order := self.returned(call):
            env.log("fault", "preempted", thread=1, call=verb, why=order.why)
        return order

    def _next_step(self, order: Preemption) -> Callable[[], int]:
        """Each call of the result gives the time to wait next, and at last 0."""
        now, completions = self._node.env.now, self._node.device.completions
        start, changed, heap = now(), now(), self._node.env.timers.heap
        seen = sum(completions)

        def step() -> int:
            nonlocal changed, seen
            if order.lasts is not None:
                return max(start + order.lasts - now(), 0)
            is_near = heap.next_deadline() < start + LONGEST
            if sum(completions) != seen or is_near or self.expects_news():
                changed, seen = now(), sum(completions)
            return STEP if now() < min(changed + QUIET, start + LONGEST) else 0

        return step

    def verb_returned(self, verb: str, empty: bool) -> None:
        """No task can run in the middle of this one, but the network goes on."""
        if order := self._begin(verb, empty):
            step = self._next_step(order)
            while delay := step():
                self._node.clock.pass_time(delay)
            self._node.env.log("fault", "resumed", thread=1, why=order.why)

    async def awaited_verb_returned(self, verb: str, empty: bool) -> None:
        if order := self._begin(verb, empty):
            step = self._next_step(order)
            with trio.CancelScope(shield=True):  # the verb's result must not be lost
                while delay := step():
                    await trio.sleep(delay / SECOND)
            self._node.env.log("fault", "resumed", thread=1, why=order.why)
