"""Restarting a node: how one life ends, and what the next takes over from it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import trio

from nodes.lab.faults.counts import FaultCounts
from nodes.lab.results.model import NodeReport


class Life(NamedTuple):
    number: int = 0  # a node that comes back draws new IDs and PSNs, and starts at once
    counts: Sequence[FaultCounts] = ()  # so that a rule which has fired does not fire again


class Stoppable(Protocol):
    async def stop(self) -> NodeReport: ...


class Lives:
    """The lives of a lab's nodes that have ended."""

    def __init__(self) -> None:
        self._ended: dict[str, tuple[Stoppable, NodeReport]] = {}

    async def end(self, name: str, handle: Stoppable) -> NodeReport:
        """Stops the node, and reports on all its lives. Ending one life twice counts once."""
        with trio.CancelScope(shield=True):
            report = await handle.stop()
        if earlier := self._ended.get(name):
            if earlier[0] is handle:
                return earlier[1]
            report.absorb(earlier[1])
        self._ended[name] = handle, report
        return report

    def next(self, name: str) -> Life:
        if name not in self._ended:
            return Life()
        _, report = self._ended[name]
        return Life(report.restarts + 1, report.faults)
