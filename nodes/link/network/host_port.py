"""An adapter's end of its link. The port outlives a restart, and each life has its own medium."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import lru_cache

from nodes.base.env import Env
from nodes.base.path import Path
from nodes.base.timers import Callback
from nodes.link import liveness
from nodes.link.congestion.control import ControlFactory
from nodes.link.directory import Host
from nodes.link.media import Deliver, Medium
from nodes.link.network.event_queue import PS, Call, wire_time
from nodes.link.network.line_rate import LineFlow, LineRateScheduler
from nodes.link.network.link_layer import CNP_DSCP, DATA_DSCP, DEST_QP
from nodes.link.network.ports import Cause, Frame, Lane, LinkPort, Route
from nodes.link.network.routing import NO_FLOW, Router
from wire.codec.inet import CE, ECT, PLAIN, Envelope
from wire.kinds import Summary
from wire.network_report import OutageReport

_LONGEST_PROBE = liveness.LONGEST
_MOST_SPELLS = 256
_SILENCE = 32  # frames' time, after which a flow's next frame begins a new spell


@lru_cache(maxsize=16384)
def _classified(path: Path, is_cnp: bool, ect: int) -> Path:
    """The adapter owns the ECN bits, and gives a flow that has no DSCP the usual one."""
    dscp = path.envelope.traffic_class >> 2 or DATA_DSCP
    return path.with_envelope(traffic_class=CNP_DSCP << 2 if is_cnp else dscp << 2 | ect)


@lru_cache(maxsize=16384)
def _marked(envelope: Envelope) -> Envelope:
    return envelope._replace(traffic_class=envelope.traffic_class | CE)


class HostPort(LinkPort):
    medium: NetworkMedium | None = None
    intake_rate: int | None = None  # of a slow receiver
    received: deque[Frame]  # those that the node has not taken in yet
    _draining = False

    def plug(self, medium: NetworkMedium | None) -> None:
        """What the last life had not yet sent or taken in is gone with it."""
        if self.medium:
            self.medium.line.unplugged = True
            while self.received:
                self._release(self.events.now(), self.received.popleft())
        for lane in self.lanes.values():
            lane.queue.clear()
            lane.senders.clear()
        self.medium, self.received = medium, deque()

    def set_outage(self, now: int, outage: OutageReport | None) -> None:
        before = self.outage
        LinkPort.set_outage(self, now, outage)
        if self.medium and (changed := outage or before) and not (outage and before):
            self.medium.on_carrier(changed.rule)

    # Sending

    def _runs(self) -> bool:
        medium = self.medium
        return medium is not None and (medium.timers.running or medium.runs())

    def _take(self, now: int, lane: Lane) -> Frame | None:
        queue, medium = lane.queue, self.medium
        if queue:
            return queue.popleft()
        runs = medium is not None and (medium.timers.running or medium.runs())
        if medium and runs and (flow := medium.line.next_turn(now, lane)):
            counters = medium.counters
            before = counters["tx_bytes"]
            try:
                flow.resume()
            except BaseException as error:
                medium.timers.fail(error)
            if size := counters["tx_bytes"] - before:
                size += self.layer.around + self._gap
                # A packet that a fault took has had its time on the wire.
                if not (queue or (flow.lane and flow.lane.queue)):
                    self.free_at = now + wire_time(size, self.rate)
            medium.line.end_turn(now, lane, flow, size)
        return queue.popleft() if queue else None

    def transmit(self, now: int, frame: Frame) -> None:
        LinkPort.transmit(self, now, frame)
        route, end = frame.route, self.free_at
        if not route.urgent:
            route.rates.add(now, frame.size + self._gap, end)
            if now > route.spell_ends and len(route.spells) < _MOST_SPELLS:
                route.spells.append([now, end])
            route.spells[-1][1] = end
            route.spell_ends = end + _SILENCE * (end - now)

    # Receiving

    def receive(self, now: int, frame: Frame) -> None:
        self.rx_packets += 1
        self.rx_bytes += frame.size
        if frame.marked or frame.note:
            self._witness.altered(frame)
        if (medium := self.medium) is None:
            return
        runs = medium.timers.running or medium.runs()
        if runs and (not (self.intake_rate or self.received) or frame.route.urgent):
            medium.deliver(now, frame)
        elif self.buffer.admit(now, lane := frame.route.lanes[-1].peer, frame.size):
            self.received.append(frame)
            self.queued += frame.size
            self.depths.note(now, self.queued)
            if lane.pausing and not lane.blames:
                lane.blames = Cause(lane.peer, frame.route)
            self.drain(now)
        else:
            self.drop(now, frame, "buffer_full", f"the receive buffer of {self.device} was full")

    def drain(self, now: int) -> None:
        """Goes on with the frames that wait for a slow or paused node."""
        if self.received and not self._draining and self.medium and self.medium.runs():
            self._draining = True
            size = self.received[0].size + self._gap
            done = now + wire_time(size, self.intake_rate or self.rate)
            self.events.at(done, Call(self._take_in))

    def _take_in(self, now: int, _: object) -> None:
        self._draining = False
        if self.received and self.medium and self.medium.runs():
            frame = self.received.popleft()
            self._release(now, frame)
            self.medium.deliver(now, frame)
            self.drain(now)

    def _release(self, now: int, frame: Frame) -> None:
        self.queued -= frame.size
        self.depths.note(now, self.queued)
        self.buffer.release(now, frame.route.lanes[-1].peer, frame.size)


class NetworkMedium(Medium):
    window: int = 1 << 20
    watch_network: Callable[[Callable[[LinkPort, Summary], None]], None]
    """The lab's way to tell an observer of each packet that comes to any port."""

    def __init__(
        self,
        env: Env,
        host: Host,
        port: HostPort,
        router: Router,
        control: ControlFactory | None,
        ecn: bool,
    ) -> None:
        self.env = env
        self.timers, self.counters = env.timers, env.counters
        self.line = LineRateScheduler(port, control)
        self._port = port
        self.layer = port.layer
        self._router = router
        self._host = host
        self._last_path = self._last_stamped = Path("")
        self._last_turn: LineFlow | None = None
        self._last_address, self._last_envelope = "", PLAIN
        self._last_route: Route | None = None
        self._routes: dict[tuple[str, bytes, Envelope, int, bool], Route] = {}
        self.on_carrier: Callable[[str], None] = lambda why: None
        self._ect = ECT if ecn else 0
        self._resumed = env.timer("the end of a pause", self._go_on)
        port.plug(self)

    def attach(self, deliver: Deliver, end_of_burst: Callback) -> None:
        self._arrive, self._acknowledge = deliver, end_of_burst

    def runs(self) -> bool:
        """A paused node's timers are held, so one of them tells when it goes on."""
        if self.timers.running:
            return True
        if not self._resumed.armed:
            self._resumed.start(0)
        return False

    def _go_on(self) -> None:
        now = self._port.events.now()
        self._port.wake(now)
        self._port.drain(now)

    def stamp(self, path: Path, header: bytes) -> Path:
        if not self.layer.ethernet:
            return path
        if self.line.turn is None:
            return _classified(path, self.layer.is_cnp(header), self._ect)
        if path is not self._last_path:
            self._last_path, self._last_stamped = path, _classified(path, False, self._ect)
        return self._last_stamped

    def forget_routes(self) -> None:
        self._routes.clear()
        self._last_turn = None

    def _route(self, address: str, batch: bytes, envelope: Envelope) -> Route | None:
        layer, turn = self.layer, self.line.turn
        qpn = turn.limiter.qpn if turn else NO_FLOW
        flow = address, layer.flow_label(batch, envelope), envelope, qpn, layer.is_cnp(batch)
        route = self._routes.get(flow) or self._router.route(self._host, *flow)
        if route and not self._router.sprays:
            self._routes[flow] = route
            if turn and layer.roce:  # where the envelope holds all that ECMP hashes
                self._last_turn, self._last_route = turn, route
                self._last_address, self._last_envelope = address, envelope
        if route and turn and route.lanes:
            turn.route, turn.lane = route, route.lanes[0]
        return route

    def transmit(self, address: str, batch: bytes, stride: int, envelope: Envelope) -> None:
        layer, port, route = self.layer, self._port, self._last_route
        turn = self.line.turn
        if not (
            turn is not None
            and turn is self._last_turn
            and envelope is self._last_envelope
            and address == self._last_address
        ):
            route = self._route(address, batch, envelope)
        if route is None:
            return
        size = len(batch) + layer.around
        if size < layer.smallest:
            size = layer.smallest
        frame = Frame(batch, size, route, self.timers.now())
        if not route.lanes or len(batch) <= _LONGEST_PROBE:
            self._bypass(frame)
            return
        lane = route.lanes[0]
        if lane.closed:
            port.drop(port.events.now(), frame, "closed", lane.closed)
            return
        lane.queue.append(frame)
        if not port.awake:
            port.wake(port.events.now())

    def _bypass(self, frame: Frame) -> None:
        """An adapter loops back what it sends to itself. A liveness probe is on no wire."""
        lanes, own = frame.route.lanes, self._port
        last = lanes[-1].peer.port if lanes else own
        delay = sum(lane.port.latency for lane in lanes)
        if isinstance(last, HostPort) and (medium := last.medium):
            medium.env.later(
                (delay + wire_time(frame.size, own.rate)) // PS + 1,
                "a packet's flight",
                lambda: medium.deliver(own.events.now(), frame),
            )

    def deliver(self, now: int, frame: Frame) -> None:
        datagram, envelope = frame.datagram, frame.route.envelope
        try:
            if frame.marked:
                envelope = _marked(envelope)
                self.env.counters["rx_marks"] += 1
                self.line.on_mark(now, int.from_bytes(datagram[DEST_QP : DEST_QP + 3]))
            self._arrive(frame.route.source, envelope, memoryview(datagram), len(datagram))
            self._acknowledge()
        except BaseException as error:
            self.timers.fail(error)

    def has_node(self, address: str) -> bool:
        port = self._router.port_of(address)
        return bool(isinstance(port, HostPort) and port.medium and not port.outage) and self.linked

    @property
    def linked(self) -> bool:
        return not self._port.outage

    def close(self) -> None:
        if self._port.medium is self:
            self._port.plug(None)
