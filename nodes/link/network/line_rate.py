"""The transmit scheduler of an adapter on a timed network.

Whenever the line is free, the next sender in turn makes one packet. So nothing piles up in the
adapter, a packet is traced as it leaves, and a NAK takes effect with the very next packet.
"""

from collections.abc import Callable

from nodes.base.path import Path
from nodes.base.timers import Callback
from nodes.link.congestion.control import USUAL_ACK_INTERVAL, CongestionControl, ControlFactory
from nodes.link.network.event_queue import PS, Event, wire_time
from nodes.link.network.link_layer import CNP_PRIORITY
from nodes.link.network.ports import Lane, LinkPort, Route
from nodes.link.scheduler.flow import AcknowledgedFlow

_NO_CEILING = 1 << 20


class _Limiter:
    """What a QP's requests and READ responses share."""

    __slots__ = ("control", "gap", "next_at", "qpn", "rate", "size")

    def __init__(self, qpn: int = 0, control: CongestionControl | None = None) -> None:
        self.qpn, self.control = qpn, control
        self.next_at = 0
        self.rate, self.size = 0.0, 0
        self.gap = 0  # the time of `size` bytes at `rate`, which seldom change


class LineFlow(Event, AcknowledgedFlow):
    """Serves as either kind of flow, since the line does not care what is in flight."""

    def __init__(
        self, line: "LineRateScheduler", resume: Callback, limiter: _Limiter, lane: Lane | None
    ) -> None:
        self._line = line
        self.resume = resume
        self.limiter = limiter
        self.lane = lane  # where it waits for its turns, which each packet sets anew
        self.route: Route | None = None
        self.room = 0  # 1 during its turn, until it has made its packet
        self.waiting = False
        self.ceiling = _NO_CEILING
        self.ack_interval = limiter.control.ack_interval if limiter.control else USUAL_ACK_INTERVAL

    def happen(self, now: int) -> None:
        """Its rate lets it send again."""
        self._line.rejoin(now, self)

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

    def back_off(self, severe: bool) -> None:
        if control := self.limiter.control:
            control.on_loss(self._line.now() // PS)

    def overran(self) -> None:
        """Only a window needs to know."""


class LineRateScheduler:
    def __init__(self, port: LinkPort, control: ControlFactory | None) -> None:
        self.rate: int | None = port.link.rate
        self.turn: LineFlow | None = None
        self.send_cnp: Callable[[int], None] = lambda qpn: None
        self._port = port
        self._events = port.events
        self.now = port.events.now
        self._control = control
        self._limiters: dict[int, _Limiter] = {}
        self.unplugged = False

    def _limiter(self, qpn: int) -> _Limiter:
        if qpn not in self._limiters:
            control = self._control(self._port.link.rate) if self._control else None
            self._limiters[qpn] = _Limiter(qpn, control)
        return self._limiters[qpn]

    def acknowledged(self, path: Path, resume: Callback, qpn: int | None = None) -> LineFlow:
        lane = self._port.lane(self._port.layer.priority(path.envelope))
        return LineFlow(self, resume, _Limiter() if qpn is None else self._limiter(qpn), lane)

    def unacknowledged(self, resume: Callback, qpn: int) -> LineFlow:
        return LineFlow(self, resume, self._limiter(qpn), None)

    def enlist(self, flow: LineFlow) -> None:
        flow.waiting = True
        if not self.unplugged:
            # Until a packet has shown its priority, it waits where no data's pause holds it.
            (flow.lane or self._port.lane(CNP_PRIORITY)).senders.append(flow)
            if not self._port.awake:
                self._port.wake(self.now())

    def next_turn(self, now: int, lane: Lane) -> LineFlow | None:
        """Those that their rate holds back leave the round until their time."""
        ready = lane.senders
        while ready:
            flow = ready.popleft()
            if flow.limiter.next_at <= now and (flow.lane or lane) is lane:
                flow.waiting, flow.room, self.turn = False, 1, flow
                return flow
            self._events.at(max(flow.limiter.next_at, now), flow)
        return None

    def rejoin(self, now: int, flow: LineFlow) -> None:
        if not self.unplugged:
            (flow.lane or self._port.lane(CNP_PRIORITY)).senders.append(flow)
            self._port.send_now(now)

    def end_turn(self, now: int, lane: Lane, flow: LineFlow, wire_bytes: int) -> None:
        flow.room, self.turn = 0, None
        limiter = flow.limiter
        if limiter.control and wire_bytes:
            rate = limiter.control.on_send(now // PS, wire_bytes)
            if rate and rate < self._port.rate:
                if rate != limiter.rate or wire_bytes != limiter.size:
                    limiter.rate, limiter.size = rate, wire_bytes
                    limiter.gap = wire_time(wire_bytes, int(rate))
                limiter.next_at = now + limiter.gap
                if lane.senders and lane.senders[-1] is flow:
                    self._events.at(limiter.next_at, lane.senders.pop())

    def _control_of(self, qpn: int) -> CongestionControl | None:
        limiter = self._limiters.get(qpn)
        return limiter.control if limiter else None

    def round_trip(self, qpn: int, rtt: int) -> None:
        if control := self._control_of(qpn):
            control.on_ack(self.now() // PS, rtt)

    def congested(self, qpn: int) -> None:
        if control := self._control_of(qpn):
            control.on_cnp(self.now() // PS)

    def on_mark(self, now: int, qpn: int) -> None:
        if (control := self._control_of(qpn)) and control.on_mark(now // PS):
            self.send_cnp(qpn)
