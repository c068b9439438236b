"""How often a rule has fired, and whether that is enough."""

from collections.abc import Iterable
from typing import NamedTuple

from nodes.lab.faults.rules import Fault
from nodes.link.faults.spec import PacketFault


class FaultCounts(NamedTuple):
    """How many chances a rule has had, and how often it has fired."""

    candidates: int = 0
    fired: int = 0


def total(parts: Iterable[FaultCounts]) -> FaultCounts:
    return FaultCounts(*map(sum, zip(FaultCounts(), *parts, strict=True)))


def took_effect(fault: Fault, counts: FaultCounts) -> bool:
    """A rule must fire, since a loss test that lost nothing proves nothing.

    A rule with a probability may be unlucky, so it only needs a packet that it could have hit.
    """
    by_chance = isinstance(fault, PacketFault) and fault.probability is not None
    return bool(counts.candidates if by_chance else counts.fired)
