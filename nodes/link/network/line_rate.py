"""The transmit scheduler of an adapter on a timed network.

Whenever the line is free, the next sender in turn makes one packet. So nothing piles up in the
adapter, a packet is traced as it leaves, and a NAK takes effect with the very next packet.
"""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from nodes.base.path import Path
from nodes.base.timers import Callback
from nodes.link.network.event_queue import wire_time
from nodes.link.network.ports import LinkPort

_NO_CEILING = 1 << 20
_ACK_INTERVAL = 16


class CongestionControl(Protocol):
    """Governs the rates of one adapter's QPs. Times are picoseconds."""

    def on_send(self, now: int, qpn: int, wire_bytes: int) -> int | None:
        """A QP has had its turn. Returns its bits a second, or None if nothing holds it back."""

    def on_ack(self, now: int, qpn: int, packets: int) -> None: ...

    def on_mark(self, now: int, qpn: int) -> bool:
        """A marked packet has come for a QP. Returns whether to answer with a CNP."""

    def on_cnp(self, now: int, qpn: int) -> None: ...


class _Limiter:
    """What a QP's requests and READ responses share."""

    __slots__ = ("control", "next_at", "qpn")

    def __init__(self, qpn: int = 0, control: CongestionControl | None = None) -> None:
        self.qpn, self.control = qpn, control
        self.next_at = 0


class LineFlow:
    """Serves as either kind of flow, since the line does not care what is in flight."""

    __slots__ = ("_line", "ack_interval", "ceiling", "limiter", "resume", "room", "waiting")

    def __init__(self, line: "LineRateScheduler", resume: Callback, limiter: _Limiter) -> None:
        self._line = line
        self.resume = resume
        self.limiter = limiter
        self.room = 0  # 1 during its turn, until it has made its packet
        self.waiting = False
        self.ceiling = _NO_CEILING
        self.ack_interval = _ACK_INTERVAL

    def weight(self, size: int) -> int:
        return 1

    def take_burst(self, packets: int) -> int:
        room, self.room = self.room, 0
        if packets > room and not self.waiting:
            self._line.enlist(self)
        return room

    def take(self, most: int, least: int) -> int:
        return self.take_burst(most)

    def take_responses(self, packets: int) -> bool:
        return self.take_burst(1) > 0

    def begin(self) -> int:
        return self.take_burst(0)

    def end(self, more: bool) -> None:
        if more and not self.waiting:
            self._line.enlist(self)

    def acknowledged(self, packets: int) -> None:
        if control := self.limiter.control:
            control.on_ack(self._line.now(), self.limiter.qpn, packets)

    def _ignore(self, *args: object, **keywords: object) -> None:
        """Only a window needs to know. A sender that has stopped lets its turn pass."""

    release = rewind = back_off = serve = overran = stop = _ignore


class LineRateScheduler:
    def __init__(self, port: LinkPort, control: CongestionControl | None) -> None:
        self.rate: int | None = port.rate
        self.ready: deque[LineFlow] = deque()
        self.send_cnp: Callable[[int], None] = lambda qpn: None
        self._port = port
        self._events = port.events
        self.now = port.events.now
        self._control = control
        self._limiters: dict[int, _Limiter] = {}

    def acknowledged(self, path: Path, resume: Callback, qpn: int | None = None) -> LineFlow:
        if qpn is None:
            return LineFlow(self, resume, _Limiter())
        return self.unacknowledged(resume, qpn)

    def unacknowledged(self, resume: Callback, qpn: int) -> LineFlow:
        return LineFlow(self, resume, self._limiters.setdefault(qpn, _Limiter(qpn, self._control)))

    def enlist(self, flow: LineFlow) -> None:
        flow.waiting = True
        self.ready.append(flow)
        if not self._port.awake:
            self._port.wake(self.now())

    def next_turn(self, now: int) -> LineFlow | None:
        """Those that their rate holds back leave the round until their time."""
        while self.ready:
            flow = self.ready.popleft()
            if flow.limiter.next_at <= now:
                flow.waiting, flow.room = False, 1
                return flow
            self._events.at(flow.limiter.next_at, self._rejoin, flow)
        return None

    def _rejoin(self, now: int, flow: LineFlow) -> None:
        self.ready.append(flow)
        self._port.send_now(now)

    def end_turn(self, now: int, flow: LineFlow, wire_bytes: int) -> None:
        flow.room = 0
        limiter, ready = flow.limiter, self.ready
        if limiter.control and (rate := limiter.control.on_send(now, limiter.qpn, wire_bytes)):
            limiter.next_at = now + wire_time(wire_bytes, rate)
            if ready and ready[-1] is flow:
                self._events.then(limiter.next_at, self._rejoin, ready.pop())

    def congested(self, qpn: int) -> None:
        if self._control and qpn in self._limiters:
            self._control.on_cnp(self.now(), qpn)

    def on_mark(self, now: int, qpn: int) -> None:
        if self._control and self._control.on_mark(now, qpn):
            self.send_cnp(qpn)
