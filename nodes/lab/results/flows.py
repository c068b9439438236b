"""Times the work requests of each QP, for a timed network's results."""

from dataclasses import dataclass
from functools import partial

from nodes.base.timers import SECOND
from nodes.host.node import Node
from nodes.iwarp.cm.connection import Connection
from nodes.iwarp.rdmap.stream import IwarpTransport
from nodes.link.network.event_queue import PS, wire_time
from nodes.link.network.ports import Route
from nodes.link.network.timed import TimedNetwork
from nodes.verbs.qp import QueuePair
from nodes.verbs.queues.send import SendWqe
from nodes.verbs.types import QpType, RecvWR, WcStatus, WorkCompletion
from wire.network_report import FlowName, FlowReport


@dataclass(slots=True)
class _Flow:
    sender: str
    receiver: str
    qp: int
    start: int
    end: int  # of the last request, whatever became of it
    owed: int = 0  # requests that have not succeeded
    bytes: int = 0
    reliable: bool = True
    mtu: int = 0
    wire_bytes: int = 0
    spells: int = 0  # stretches of time with a request under way
    idle: int = 0  # the time between them

    def slowdown(self, route: Route) -> float | None:
        """Alone, each spell takes a round trip, beside its bytes' time on the slowest link."""
        if self.owed or not (self.reliable and route.lanes):
            return None
        ports = [lane.port for lane in route.lanes]
        slowest, *others = sorted(port.link.rate for port in ports)
        layer = ports[0].layer
        frame = layer.wire_bytes(
            min(self.bytes // self.spells, self.mtu - layer.within_mtu), self.mtu
        )
        ack = layer.wire_bytes(0, self.mtu)
        trip = sum(2 * port.latency + wire_time(ack, port.link.rate) for port in ports)
        trip += sum(wire_time(frame, rate) for rate in others)
        alone = wire_time(self.wire_bytes, slowest) + self.spells * trip
        return round((self.end - self.start - self.idle) * PS / alone, 3)

    def report(self, now: int, route: Route | None, sprayed: bool) -> FlowReport:
        end = self.end
        if self.owed and not self.start < end < now:
            end = max(now, self.start)
        took = end - self.start
        return FlowReport(
            sender=self.sender,
            receiver=self.receiver,
            qp=self.qp,
            bytes=self.bytes,
            start_ns=self.start,
            completion_ns=None if self.owed else took,
            goodput_bps=self.bytes * 8 * SECOND // max(took, 1),
            slowdown=self.slowdown(route) if route else None,
            priority=route.lanes[0].priority if route and route.lanes else None,
            path=[lane.port.device for lane in route.lanes[1:]] if route and not sprayed else [],
        )


class FlowMeter:
    """Observes the device of one node, in one of its lives."""

    def __init__(self, node: Node, network: TimedNetwork, mtu: int) -> None:
        self._network, self._mtu = network, mtu
        self._iwarp = node.fabric == "iwarp"
        self._name, self._directory, self._now = (
            node.port.host.name,
            node.port.directory,
            node.env.now,
        )
        self._flows: dict[tuple[QueuePair, str], _Flow] = {}
        self._posted: dict[int, _Flow] = {}  # by the id of each request under way
        node.device.observers.append(self)

    def reports(self, now: int) -> list[FlowReport]:
        router = self._network.router
        return [
            flow.report(now, router.latest.get(name), router.sprays)
            for flow in self._flows.values()
            for name in [FlowName(flow.sender, flow.receiver, None if self._iwarp else flow.qp)]
        ]

    def _receiver(self, qp: QueuePair, wqe: SendWqe) -> str:
        transport = qp.transport
        if isinstance(transport, IwarpTransport) and isinstance(transport.owner, Connection):
            host = self._directory.by_address.get(address := transport.owner.remote.address)
            return host.name if host else address
        path = qp.attr.ah or wqe.wr.ah
        return self._directory.name(path.address) if path else ""

    def posted_send(self, qp: QueuePair, wqe: SendWqe) -> None:
        if wqe.sends and (receiver := self._receiver(qp, wqe)):
            if (flow := self._flows.get((qp, receiver))) is None:
                now = self._now()
                flow = self._flows[qp, receiver] = _Flow(self._name, receiver, qp.qp_num, now, now)
                flow.reliable = qp.qp_type == QpType.RC
                flow.mtu = self._mtu if self._iwarp else qp.attr.path_mtu or self._mtu
            if not flow.owed:
                flow.spells += 1
                flow.idle += self._now() - flow.end
            flow.owed += 1
            self._posted[id(wqe)] = flow

    def completed_send(self, qp: QueuePair, wqe: SendWqe, status: WcStatus) -> None:
        if (flow := self._posted.pop(id(wqe), None)) is None:
            return
        stream = qp.transport.stream if isinstance(qp.transport, IwarpTransport) else None
        if status != WcStatus.SUCCESS:
            flow.end = self._now()
        elif stream and not wqe.fetches:  # its completion only means that TCP has the data
            stream.mpa.tcp.sender.when_acknowledged(partial(self._done, flow, wqe.memory.length))
        else:
            self._done(flow, wqe.memory.length)

    def _done(self, flow: _Flow, size: int) -> None:
        flow.owed -= 1
        flow.bytes += size
        flow.wire_bytes += self._network.layer.wire_bytes(size, flow.mtu)
        flow.end = self._now()

    def reset(self, qp: QueuePair) -> None:
        for wqe in qp.sends:
            if flow := self._posted.pop(id(wqe), None):
                flow.end = self._now()

    def posted_recv(self, owner: object, slot: RecvWR) -> None:
        """A flow is timed at its sender."""

    def completed_recv(self, qp: QueuePair, slot: RecvWR, wc: WorkCompletion) -> None:
        """A flow is timed at its sender."""
