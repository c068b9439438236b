"""PFC pauses, ECN marks and CNPs, and the stalls that they go with."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from wire.analysis import formatting as fmt
from wire.analysis.evidence import Scope, Tally, between, timing
from wire.analysis.packets.packet import Packet
from wire.analysis.packets.pauses import pause_times
from wire.analysis.report import Finding, Severity
from wire.analysis.stalls import Stalls
from wire.capture.encapsulation import Carrier

# Packets already on their way still arrive for this long after a pause.
PAUSE_REACTION_NS = 100_000
_NEVER = -(1 << 80)
_LEAD_NS = 10_000_000  # how long before a stall a sign of congestion still goes with it
_STUCK_NS, _STUCK_PAUSES = 5_000_000, 3  # far longer than a buffer takes to drain
QUANTUM_BITS = 512  # so a quantum lasts as many nanoseconds at 1 Gbit/s, the slowest link with PFC
LONG_PAUSE_NS = 50_000  # enough to cost a sender time
_RECENT_RESUMES = 256


class Sign(Enum):
    """A sign of congestion, by its name in a finding."""

    CNPS = "CNPs"
    MARKS = "ECN marks"
    PAUSES = "PFC pauses"


@dataclass(slots=True)
class _Signs(Tally):
    """Signs of congestion, and the stalls that went with them."""

    stalls: int = 0
    waits: Stalls = field(default_factory=Stalls)
    first_stall: int = 0  # the frame that ended it
    hosts: dict[str, None] = field(default_factory=dict)  # that were stalled

    def add_stall(self, packet: Packet, stalled_ns: int) -> None:
        self.waits.add(packet.time_ns, stalled_ns)
        self.stalls += 1
        self.first_stall = self.first_stall or packet.number
        self.hosts |= dict.fromkeys((packet.src, packet.dst))

    @property
    def details(self) -> dict[str, int]:
        return timing(self) | {"stalls": self.stalls, "stalled_ns": self.waits.total_ns}

    @property
    def severity(self) -> Severity:
        return "warning" if self.stalls else "info"

    @property
    def stall_text(self) -> str:
        if not self.stalls:
            return "No stall went with it."
        return (
            f"It went with {fmt.count(self.stalls, 'stall')}, {fmt.duration(self.waits.total_ns)} "
            f"in all (the first ends at frame {self.first_stall})."
        )


@dataclass(slots=True)
class _Pauses(_Signs):
    priorities: set[str] = field(default_factory=set)
    quanta: int = 0  # of the longest
    hold: Tally = field(default_factory=Tally)  # the pauses since it last lifted one
    unlifted: dict[str, tuple[int, int]] = field(default_factory=dict)  # each start, and expiry
    held: Stalls = field(default_factory=Stalls)  # from each pause to its resume


class _Resume(NamedTuple):
    paused_ns: int
    time_ns: int
    port: _Pauses


@dataclass(slots=True)
class _Marks(_Signs):
    carrier: Carrier = Carrier.ROCE_V2
    marks: int = 0
    cnps: int = 0


class Congestion:
    def __init__(self) -> None:
        self.last_pause_ns = _NEVER
        self.forget()

    def forget(self) -> None:
        self._pauses: defaultdict[str, _Pauses] = defaultdict(_Pauses)
        self._marks: defaultdict[tuple[str, str], _Marks] = defaultdict(_Marks)
        self._resumes: deque[_Resume] = deque(maxlen=_RECENT_RESUMES)

    def pause(self, packet: Packet) -> None:
        paused, now = pause_times(packet.data, packet.network), packet.time_ns
        if not any(paused.values()) and packet.src not in self._pauses:
            return
        pauses = self._pauses[packet.src]
        for priority, quanta in paused.items():
            start, expiry = pauses.unlifted.pop(priority, (now, now))
            start = start if now <= expiry else now
            if quanta:
                pauses.unlifted[priority] = start, now + quanta * QUANTUM_BITS
            elif start < now:  # a time of zero lifts the pause
                pauses.held.add(now, now - start)
                self._resumes.append(_Resume(start, now, pauses))
        if not any(paused.values()):
            pauses.hold = Tally()
            return
        self.last_pause_ns = now
        pauses.add(packet)
        pauses.hold.add(packet)
        pauses.priorities.update(name for name, time in paused.items() if time)
        pauses.quanta = max(pauses.quanta, *paused.values())

    def mark(self, packet: Packet) -> None:
        """A switch marked this packet."""
        self._add(packet, (packet.src, packet.dst)).marks += 1

    def notification(self, packet: Packet) -> None:
        """The receiver of marked packets tells their sender to slow down."""
        self._add(packet, (packet.dst, packet.src)).cnps += 1

    def _add(self, packet: Packet, path: tuple[str, str]) -> _Marks:
        marks = self._marks[path]
        if marks.add(packet):
            marks.carrier = packet.carrier
        return marks

    def held_up(self, packet: Packet, silence_ns: int) -> int:
        """How long a pause held the sender of `packet`, if one fits the silence before it."""
        now, start = packet.time_ns, packet.time_ns - silence_ns
        best, misfit = None, silence_ns // 2
        for resume in reversed(self._resumes):
            if resume.time_ns <= start:
                break
            if (apart := abs(resume.paused_ns - start) + abs(now - resume.time_ns)) <= misfit:
                best, misfit = resume, apart
        if best is None:
            return 0
        stalled_ns = min(best.time_ns - best.paused_ns, silence_ns)
        best.port.add_stall(packet, stalled_ns)
        return stalled_ns

    def blame_pause(
        self, packet: Packet, stalled_ns: int, lead_ns: int = PAUSE_REACTION_NS
    ) -> None:
        """`packet` ends a stall, which goes with every port that paused since `lead_ns` before it.

        A capture does not show which of those ports is on the packet's path.
        """
        since_ns = packet.time_ns - stalled_ns - lead_ns
        for pauses in self._pauses.values():
            if pauses.last_ns >= since_ns:
                pauses.add_stall(packet, stalled_ns)

    def holds(self, since_ns: int, end_ns: int) -> dict[str, Tally]:
        """By port, the pauses renewed without a break from about one time to the other."""
        return {
            station: hold
            for station, pauses in self._pauses.items()
            if (hold := pauses.hold).count >= _STUCK_PAUSES
            and hold.first_ns <= since_ns + _STUCK_NS <= hold.last_ns
            and end_ns - hold.last_ns
            <= _STUCK_NS + 2 * (hold.last_ns - hold.first_ns) // hold.count
        }

    def beside(self, packet: Packet, stalled_ns: int) -> set[Sign]:
        """The signs of congestion that go with a stall which `packet` ends."""
        signs, since = set(), packet.time_ns - stalled_ns - _LEAD_NS
        if self.last_pause_ns >= since:
            signs.add(Sign.PAUSES)
            self.blame_pause(packet, stalled_ns, _LEAD_NS)
        marks = self._marks.get((packet.src, packet.dst))
        if marks and marks.last_ns >= since:
            signs.add(Sign.MARKS if marks.marks else Sign.CNPS)
            marks.add_stall(packet, stalled_ns)
        return signs

    def findings(self) -> Iterator[Finding]:
        for station, pauses in self._pauses.items():
            yield _pause_finding(station, pauses)
        for (src, dst), marks in self._marks.items():
            yield _mark_finding(src, dst, marks)


def _pause_finding(station: str, pauses: _Pauses) -> Finding:
    priorities = ", ".join(sorted(pauses.priorities))
    what = "the whole link" if priorities == "all" else f"priority {priorities}"
    held_ns = pauses.held.total_ns
    sentences = [
        f"{station} sent {fmt.count(pauses.count, 'pause')} for {what}, of up to "
        f"{pauses.quanta:,} quanta: its receive buffer was filling.",
        f"From pause to resume they lasted {fmt.duration(held_ns)} in all." if held_ns else "",
        f"A sender stood still meanwhile, first until frame {pauses.first_stall}."
        if pauses.stalls
        else "",
        "Look for a slow receiver or incast beyond that port.",
    ]
    selects = f"macc && eth.src == {station}" if ":" in station else ""
    scope = Scope(tuple(pauses.hosts), filter=selects)
    details = {"port": station, "paused": what, "quanta": pauses.quanta, "paused_ns": held_ns}
    severity = "warning" if held_ns >= LONG_PAUSE_NS else pauses.severity
    text = " ".join(filter(None, sentences))
    return scope.finding("pfc-pause", severity, pauses, text, details=pauses.details | details)


def _mark_finding(src: str, dst: str, marks: _Marks) -> Finding:
    seen = []
    if marks.marks:
        bit = "FECN" if marks.carrier is Carrier.INFINIBAND else "ECN"
        seen.append(fmt.count(marks.marks, f"{bit} mark"))
    if marks.cnps:
        seen.append(f"{fmt.count(marks.cnps, 'CNP')} telling {src} to slow down")
    text = f"The path from {src} to {dst} was congested: {' and '.join(seen)}. {marks.stall_text}"
    if not marks.cnps and marks.carrier is Carrier.ROCE_V2:
        text += f" No CNP is in the capture: check that DCQCN is enabled on {dst}."
    scope = Scope((src, dst), filter=between(marks.carrier, src, dst))
    details = marks.details | {"marks": marks.marks, "cnps": marks.cnps}
    return scope.finding("congestion", marks.severity, marks, text, details=details)


def is_marked(packet: Packet) -> bool:
    """Whether the ECN field of its IP header or GRH says "congestion experienced"."""
    data, ip = packet.data, packet.network
    return (data[ip + 1] if data[ip] >> 4 == 4 else data[ip + 1] >> 4) & 3 == 3


def signs_text(signs: set[Sign]) -> str:
    """A sentence for the finding of a stall, naming what `Congestion.beside` found."""
    if not signs:
        return ""
    names = " and ".join(sign.value for sign in Sign if sign in signs)
    return f" {names} came at the same time, so congestion is the likely cause."
