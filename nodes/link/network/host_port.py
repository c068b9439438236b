"""A node's end of its link. The port outlives a restart, and each life has a medium of its own."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

from nodes.base.env import Env
from nodes.base.path import Path
from nodes.link import liveness
from nodes.link.media import Medium
from nodes.link.network.event_queue import PS, wire_time
from nodes.link.network.line_rate import CongestionControl, LineRateScheduler
from nodes.link.network.link_layer import CNP_DSCP, DATA_DSCP, DEST_QP
from nodes.link.network.ports import Frame, LinkPort, Route
from wire.codec.inet import CE, ECT, PLAIN, Envelope

Router = Callable[[str, bytes, Envelope], Route | None]
"""The route to an address, for a flow label and an envelope."""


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
    _intake_free_at = 0
    _draining = False

    def plug(self, medium: NetworkMedium | None) -> None:
        """What the last life had not yet sent or taken in is gone with it."""
        self.queue.clear()
        self.urgent.clear()
        while self.received:
            self._release(self.events.now(), self.received.popleft())
        self.medium = medium

    # Sending

    def _has_data(self) -> bool:
        medium = self.medium
        return bool(self.queue or (medium and medium.line.ready and medium.runs()))

    def _take(self, now: int) -> Frame | None:
        queue, medium = self.queue, self.medium
        if not queue and medium and medium.runs() and (flow := medium.line.next_turn(now)):
            counters, timers = medium.env.counters, medium.env.timers
            before = counters["tx_bytes"]
            try:
                flow.resume()
            except BaseException as error:
                timers.fail(error)
            if size := counters["tx_bytes"] - before:
                size += self.layer.around + self._gap
                if not queue:  # a fault took the packet, which has had its time on the wire
                    self.free_at = now + wire_time(size, self.rate)
            medium.line.end_turn(now, flow, size)
        return queue.popleft() if queue else None

    def transmit(self, now: int, frame: Frame) -> None:
        LinkPort.transmit(self, now, frame)
        if not frame.urgent:
            frame.route.rates.add(now, frame.size + self._gap, self.free_at)

    # Receiving

    def receive(self, now: int, frame: Frame) -> None:
        self.rx_packets += 1
        self.rx_bytes += frame.size
        if frame.marked:
            self._witness.marked(frame)
        if (medium := self.medium) is None:
            return
        if medium.runs() and (frame.urgent or not (self.intake_rate or self.received)):
            medium.deliver(now, frame)
        elif self.buffer.admit(now, self, frame.size):
            self.received.append(frame)
            self.queued += frame.size
            self.depths.note(now, self.queued)
            self.drain(now)
        else:
            self.drop(now, frame, f"the receive buffer of {self.device} was full")

    def drain(self, now: int) -> None:
        """Goes on with the frames that wait for a slow or paused node."""
        if self.received and not self._draining and self.medium and self.medium.runs():
            self._draining = True
            size = self.received[0].size + self._gap
            self.events.at(now + wire_time(size, self.intake_rate or self.rate), self._take_in)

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
        self.buffer.release(now, self, frame.size)


class NetworkMedium(Medium):
    window = 1 << 20

    def __init__(
        self, env: Env, port: HostPort, router: Router, control: CongestionControl | None, ecn: bool
    ) -> None:
        self.env = env
        self._timers = env.timers
        self.line = LineRateScheduler(port, control)
        self._port = port
        self.layer = port.layer
        self._router = router
        self._routes: dict[tuple[str, bytes, Envelope], Route] = {}
        self._ect = ECT if ecn else 0
        self._resumed = env.timer("the end of a pause", self._go_on)
        port.plug(self)

    def runs(self) -> bool:
        """A paused node's timers are held, so one of them tells when it goes on."""
        if self._timers.running:
            return True
        if not self._resumed.armed:
            self._resumed.start(0)
        return False

    def _go_on(self) -> None:
        now = self._port.events.now()
        self._port.wake(now)
        self._port.drain(now)

    def stamp(self, path: Path, header: bytes) -> Path:
        layer = self.layer
        return _classified(path, layer.is_cnp(header), self._ect) if layer.ethernet else path

    def transmit(self, address: str, batch: bytes, stride: int, envelope: Envelope) -> None:
        layer, port = self.layer, self._port
        flow = address, layer.flow_label(batch, envelope), envelope
        if (route := self._routes.get(flow)) is None:
            if (route := self._router(*flow)) is None:
                return
            self._routes[flow] = route
        size, urgent = len(batch) + layer.around, layer.is_cnp(batch)
        if size < layer.smallest:
            size = layer.smallest
        frame = Frame(batch, size, route, urgent, self.env.now(), port)
        if not route.ports or len(batch) <= liveness.LONGEST:
            self._bypass(frame)
            return
        (port.urgent if urgent else port.queue).append(frame)
        if not port.awake:
            port.wake(port.events.now())

    def _bypass(self, frame: Frame) -> None:
        """An adapter loops back what it sends to its own node. A liveness probe is on no wire."""
        ports, own = frame.route.ports, self._port
        last = ports[-1].peer if ports else own
        delay = sum(port.latency for port in (own, *ports)) if ports else 0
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
                self.line.on_mark(now, int.from_bytes(datagram[DEST_QP : DEST_QP + 3]))
            self._deliver(frame.route.source, envelope, memoryview(datagram), len(datagram))
            self._end_of_burst()
        except BaseException as error:
            self.env.timers.fail(error)

    def has_node(self, address: str) -> bool:
        route = self._router(address, b"", PLAIN)
        last = route.ports[-1].peer if route and route.ports else self._port
        return bool(route and isinstance(last, HostPort) and last.medium)

    def close(self) -> None:
        if self._port.medium is self:
            self._port.plug(None)
