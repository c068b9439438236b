"""iWARP's connection manager: listeners, address resolution, and the node's connections."""

import errno
from functools import partial

from nodes.base.path import Path
from nodes.base.timers import Callback
from nodes.iwarp.cm.connection import Connection
from nodes.iwarp.cm.negotiation import make_request
from nodes.iwarp.overlay import Overlay, gid_of_mac
from nodes.iwarp.rdmap.stream import IwarpTransport, lacks
from nodes.iwarp.settings import IwarpSettings
from nodes.tcp.connection import Connection as TcpConnection
from nodes.tcp.table import Tcp
from nodes.verbs.cm_interface import (
    CmListener,
    ConnParam,
    Consumer,
    Endpoint,
    Joined,
    Resolved,
    Route,
)
from nodes.verbs.device import Device
from nodes.verbs.qp import QueuePair
from nodes.verbs.types import QpType, VerbsError, invalid
from wire.iwarp.segment import Segment
from wire.iwarp.startup import MAX_PRIVATE_DATA
from wire.layers.cm import PortSpace


class IwarpCm:
    default_backlog = 1024
    private_room = MAX_PRIVATE_DATA

    def __init__(self, device: Device, overlay: Overlay, tcp: Tcp, settings: IwarpSettings) -> None:
        self.env = device.env
        self.settings = settings
        self._device, self._overlay, self._tcp = device, overlay, tcp
        self._listeners: dict[int, CmListener] = {}
        self._half_open: dict[Connection, None] = {}  # no program knows of these yet
        self._owned: dict[Connection, None] = {}

    @property
    def resolver(self) -> "IwarpCm":
        return self

    def resolve_addr(self, address: str, timeout_ns: int, done: Resolved) -> None:
        underlay = None if ":" in address else self._overlay.underlay(address)
        if underlay and self._overlay.port.reaches(underlay):
            route = Route(address=address, gid=gid_of_mac(address), path=Path(underlay))

            def found(there: bool) -> None:
                done(*((0, route) if there else (-errno.ETIMEDOUT, None)))

            self._overlay.find(self._overlay.neighbour(address, underlay), timeout_ns, found)
            return
        why = f"{address} is no IPv4 address that this node reaches"
        if not underlay and ":" not in address:
            why = f"nothing says where {address} is; give --peer {address}=UNDERLAY_IP"
        self.env.log("cm", "no-route", why=why)
        self.env.soon(partial(done, -errno.EHOSTUNREACH, None))

    def resolve_route(self, route: Route, timeout_ns: int, done: Resolved) -> None:
        self.env.soon(partial(done, 0, route))

    def join(self, group: str, port_space: PortSpace, send_only: bool, done: Joined) -> Callback:
        raise lacks("multicast; use the roce or ib fabric")

    def listen(self, port_space: PortSpace, port: int, listener: CmListener) -> None:
        _check_service(port_space, listener.qp_type)
        self._listeners[port] = listener
        self._tcp.listeners[port] = self._take_syn

    def unlisten(self, port_space: PortSpace, port: int) -> None:
        del self._listeners[port], self._tcp.listeners[port]
        for connection in [c for c in self._half_open if c.local.port == port]:
            connection.close("the listener has gone")

    def connect(
        self, consumer: Consumer, route: Route, local: Endpoint, remote: Endpoint, param: ConnParam
    ) -> Connection:
        _check_service(consumer.port_space, consumer.qp_type)
        qp, request = self.idle_qp(consumer, param), make_request(self.settings, param)
        old = self._tcp.connections.get((local.port, *remote))
        if old and old.user:
            raise VerbsError(errno.EADDRINUSE, f"{old.name} is connected already")
        tcp = self._tcp.create(local.port, *remote)
        tcp.flow.set_tos(route.traffic_class)
        connection = Connection(self, tcp, local, remote)
        connection.consumer = consumer
        self._owned[connection] = None
        connection.connect(qp, request, param)
        return connection

    def unconnected_attributes(self, qp_type: QpType) -> dict[str, object]:
        return {"access": 0}

    def leaks(self) -> list[str]:
        return list(map(repr, self._owned))

    # For connections

    def idle_qp(self, consumer: Consumer, param: ConnParam) -> QueuePair:
        """The QP that a connection is to carry: the id's own, or the one that `qp_num` names."""
        qp = consumer.qp or self._device.qps.get(param.qp_num)
        if qp is None or qp.destroyed:
            raise invalid("an iWARP connection needs a QP; create one on the id, or give qp_num")
        if not IwarpTransport.of(qp).idle:
            raise invalid(f"{qp} has been used for a connection; reset it, or create another")
        return qp

    def is_foreign(self, address: str) -> bool:
        return self._overlay.underlay(address) not in self._overlay.port.directory.own

    def offer(self, connection: Connection, param: ConnParam) -> None:
        listener = self._listeners[connection.local.port]
        if not listener.has_room():
            why = "the listener's backlog is full"
            self.env.drop("cm", "backlog", why, port=connection.local.port)
            connection.close(why, reset=True)
            return
        del self._half_open[connection]
        self._owned[connection] = None
        connection.consumer = listener.adopt(connection, param)

    def release(self, connection: Connection) -> None:
        self._half_open.pop(connection, None)
        self._owned.pop(connection, None)

    def _take_syn(self, tcp: TcpConnection, syn: Segment) -> None:
        if len(self._half_open) >= self.settings.max_half_open:
            self.env.counters["half_open_evicted"] += 1
            oldest = next(iter(self._half_open))
            oldest.close("too many half-open connections (iwarp.max_half_open)")
        tcp.flow.set_tos(self._listeners[syn.dport].settings.tos)
        ends = Endpoint(syn.destination, syn.dport), Endpoint(syn.source, syn.sport)
        self._half_open[Connection(self, tcp, *ends)] = None


def _check_service(port_space: PortSpace, qp_type: QpType) -> None:
    if qp_type != QpType.RC:
        raise lacks(f"{qp_type.name} QPs; use the roce or ib fabric")
    if port_space != PortSpace.TCP:
        raise lacks(f"port space {port_space.name}; use TCP")
