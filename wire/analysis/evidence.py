"""Bounded records of what was seen, from which findings are written at the end."""

from bisect import insort
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from wire.analysis.packets.packet import Packet
from wire.analysis.report import Finding, Severity
from wire.capture.encapsulation import Carrier

MAX_FRAMES = 64
# A packet this little behind its successor was overtaken; a later one was sent again.
REORDER_NS = 1_000_000
_MAX_HOLES = 256


@dataclass(slots=True)
class Tally:
    """Events of one kind: how many, their first frames and their last, and what they cost."""

    count: int = 0
    first_ns: int = 0
    last_ns: int = 0
    stalled_ns: int = 0
    frames: list[int] = field(default_factory=list)

    def add(self, packet: Packet) -> bool:
        """Counts an event. True for the first, which a finding gives as its example."""
        if not self.count:
            self.first_ns = packet.time_ns
        self.count += 1
        self.last_ns = packet.time_ns
        self.cite(packet.number)
        return self.count == 1

    def cite(self, frame: int) -> None:
        if len(self.frames) < MAX_FRAMES:
            self.frames.append(frame)
        else:
            self.frames[-1] = max(self.frames[-1], frame)


@dataclass(slots=True)
class NumberedTally(Tally):
    """`first` is the PSN or TCP sequence number of the first event."""

    first: int = 0

    def add_at(self, packet: Packet, number: int) -> None:
        if self.add(packet):
            self.first = number


@dataclass(slots=True)
class Hole:
    """Sequence numbers that the capture skipped, and the frame that showed it."""

    start: int
    end: int
    frame: int
    time_ns: int


class Holes:
    """What is missing from a sequence. The oldest holes are given up as the capture's own."""

    def __init__(self) -> None:
        self.open: list[Hole] = []
        self._given_up = NumberedTally()

    def add(self, start: int, end: int, packet: Packet) -> None:
        hole = Hole(start, end, packet.number, packet.time_ns)
        insort(self.open, hole, key=lambda hole: hole.start)
        if len(self.open) > _MAX_HOLES:
            self._give_up(self.open.pop(0))

    def find(self, number: int) -> Hole | None:
        for hole in reversed(self.open):
            if hole.start <= number:
                return hole if number < hole.end else None
        return None

    def fill(self, start: int, end: int) -> Hole | None:
        """Removes a range that has turned up after all. Gives the hole that it started in."""
        found = self.find(start)
        if found:
            rest = [
                Hole(low, high, hole.frame, hole.time_ns)
                for hole in self.open[self.open.index(found) :]
                for low, high in (
                    (hole.start, min(hole.end, start)),
                    (max(hole.start, end), hole.end),
                )
                if low < high
            ]
            self.open[self.open.index(found) :] = rest
            if len(self.open) > _MAX_HOLES:
                self._give_up(self.open.pop(0))
        return found

    def missed(self, below: int) -> NumberedTally:
        """What the capture missed, given that the peer received everything under `below`."""
        while self.open and self.open[0].end <= below:
            self._give_up(self.open.pop(0))
        return self._given_up

    def close(self, below: int) -> None:
        """The sequence ends here. What the peer never received is no gap in the capture."""
        self.missed(below)
        self.open.clear()

    def _give_up(self, hole: Hole) -> None:
        if not self._given_up.count:
            self._given_up.first = hole.start
        self._given_up.count += hole.end - hole.start
        self._given_up.cite(hole.frame)


@dataclass(frozen=True, slots=True)
class Scope:
    """Whom findings are about. Without a filter of its own, each selects its frames."""

    hosts: tuple[str, ...]
    qps: tuple[int, ...] = ()
    filter: str = ""

    def finding(
        self,
        code: str,
        severity: Severity,
        tally: Tally,
        text: str,
        *,
        likely: bool = False,
        details: dict[str, Any] | None = None,
    ) -> Finding:
        frames = sorted(set(tally.frames))
        selects = self.filter or f"frame.number in {one_of(frames)}"
        return Finding(
            code, severity, frames, text, selects, tally.count, likely, self.hosts, self.qps,
            details=details or {},
        )  # fmt: skip


def timing(tally: Tally) -> dict[str, int]:
    """A tally's times, for a finding's `details`."""
    times = {"first_ns": tally.first_ns, "last_ns": tally.last_ns, "stalled_ns": tally.stalled_ns}
    return {name: ns for name, ns in times.items() if ns}


def one_of(values: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, dict.fromkeys(values))) + "}"


def between(carrier: Carrier, a: str, b: str) -> str:
    """A display filter for the packets between two hosts."""
    if carrier is Carrier.INFINIBAND:
        lids = one_of(host.removeprefix("lid:") for host in (a, b))
        return f"infiniband.lrh.slid in {lids} && infiniband.lrh.dlid in {lids}"
    if carrier is Carrier.ROCE_V1:
        gids = one_of(host if ":" in host else f"::ffff:{host}" for host in (a, b))
        return f"infiniband.grh.sgid in {gids} && infiniband.grh.dgid in {gids}"
    family = "ipv6" if ":" in a else "ip"
    return f"{family}.addr == {a} && {family}.addr == {b}"
