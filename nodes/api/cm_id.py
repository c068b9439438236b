"""rdma_cm's own model: ids, whose events go to a channel or to a callback."""

from __future__ import annotations

import errno
from functools import partial
from ipaddress import ip_address
from itertools import count
from typing import Any

from msgspec import ValidationError, convert, to_builtins
from msgspec.structs import replace

from nodes.api.conn_param import check_private, checked, lowered, unlowered
from nodes.api.events import CmEvent, Deadlock, EventChannel, Handler, IdEvents, IdState
from nodes.api.membership import Membership
from nodes.api.ports import Ports
from nodes.base.units import parse_duration
from nodes.host.node import Node
from nodes.verbs.cm_interface import (
    NO_PARAM,
    RDMA_UDP_QKEY,
    CmConnection,
    CmEventType,
    CmSettings,
    ConnParam,
    Endpoint,
    Route,
)
from nodes.verbs.pd import ProtectionDomain
from nodes.verbs.qp import QueuePair
from nodes.verbs.queues.cq import CompletionQueue
from nodes.verbs.types import (
    QpState,
    QpType,
    Resource,
    VerbsError,
    check_range,
    copy_of,
    invalid,
)
from wire.ib.flows import cm_flow_label
from wire.layers.cm import PortSpace

__all__ = ["CmEvent", "CmId", "Deadlock", "EventChannel", "IdState"]

_DEFAULTS = ConnParam()
_ENDED = IdState.DEVICE_REMOVAL, IdState.DESTROYED
_ADDRESSED = tuple(state for state in IdState if state not in (IdState.IDLE, *_ENDED))


class _Numbers:
    """Counts one node's ids."""

    def __init__(self, node: Node) -> None:
        self.take = count(1).__next__


class CmId(Resource):
    def __init__(
        self,
        node: Node,
        target: EventChannel | Handler,
        port_space: PortSpace = PortSpace.TCP,
        qp_type: QpType | None = None,
        context: Any = None,
    ) -> None:
        datagram = port_space in (PortSpace.UDP, PortSpace.IPOIB)
        self.node = node
        self.port_space = port_space
        self.qp_type = qp_type or (QpType.UD if datagram else QpType.RC)
        self.context = context
        self.settings = replace(node.settings.cm)
        self.qp: QueuePair | None = None
        self.local = Endpoint(node.address, 0)
        self.remote: Endpoint | None = None
        self.route: Route | None = None
        self.state = IdState.IDLE
        self.starved = False
        self.wildcard = False
        """Bound to any address and so to no device, as only a command's id can be."""
        self._events = IdEvents(self, target)
        self._cm = node.device.stack.cm
        self._connection: CmConnection | None = None
        self._request = NO_PARAM  # what the peer asked for, on the passive side
        self._ports = node.part(Ports)
        self._bound = self._reuseaddr = self._listening = False
        self._memberships: list[Membership] = []
        self._backlog = 0
        self.number = node.part(_Numbers).take()
        node.device.resources[self] = None

    def __repr__(self) -> str:
        return f"cm_id {self.number}"

    def _begin(self, verb: str, *states: IdState) -> None:
        if self.state == IdState.DEVICE_REMOVAL:
            raise VerbsError(errno.ENXIO, f"cannot {verb} on {self}, whose device was removed")
        if self.node.device.removed:
            raise VerbsError(errno.ENODEV, f"cannot {verb}: the device has been removed")
        self.node.device.begin(verb)
        if self.state not in states:
            raise invalid(
                f"cannot {verb} on {self} in {self.state}; it must be in {' or '.join(states)}"
            )

    def _check_settings(self) -> None:
        """A program may have assigned anything, and a message's field would silently wrap."""
        try:
            convert(to_builtins(self.settings), CmSettings)
        except (TypeError, ValidationError) as error:
            raise invalid(f"a setting of {self} is wrong: {error}") from None

    def set_option(
        self,
        *,
        tos: int | None = None,
        reuseaddr: bool | None = None,
        ack_timeout: int | None = None,
    ) -> None:
        """rdma_set_option. `tos` counts from the next `resolve_route` on."""
        if tos is not None:
            check_range("tos", tos, 0, 0xFF)
        if ack_timeout is not None:
            check_range("ack_timeout", ack_timeout, 0, 31)
            if self.qp_type != QpType.RC:
                raise invalid(f"only RC has an ACK timeout, and {self} is {self.qp_type.name}")
        if reuseaddr is not None:
            if self.state == IdState.LISTEN or not (reuseaddr or self.state == IdState.IDLE):
                raise invalid(f"cannot set reuseaddr to {reuseaddr} on {self} in {self.state}")
            self._reuseaddr = bool(reuseaddr)
            if self._bound:
                self._ports.take(self.port_space, self.local.port, self, shared=True)
        if tos is not None:
            self.settings.tos = tos
        if ack_timeout is not None:
            self.settings.ack_timeout = ack_timeout

    def on_adapter(self, adapter: Node) -> CmId:
        """For the kernel: a new id with the same options, whose events go to the same place."""
        other = CmId(adapter, self._events.target, self.port_space, self.qp_type, self.context)
        other.settings, other._reuseaddr = replace(self.settings), self._reuseaddr
        return other

    # Addresses

    def bind(self, port: int = 0) -> None:
        """Port 0 takes a free one."""
        self._begin("bind_addr", IdState.IDLE)
        check_range("port", port, 0, 0xFFFF)
        port = self._ports.take(self.port_space, port, self, self._reuseaddr)
        self.local, self._bound = self.local._replace(port=port), True
        self.state = IdState.ADDR_BOUND

    def resolve_addr(self, peer: str | Node, port: int, timeout: float | str = 2) -> None:
        """Ends in ADDR_RESOLVED or ADDR_ERROR."""
        if self.node.device.removed and self.state == IdState.IDLE:
            self.report(CmEventType.ADDR_ERROR, -errno.ENODEV)
            return
        self._begin("resolve_addr", IdState.IDLE, IdState.ADDR_BOUND)
        check_range("port", port, 0, 0xFFFF)
        self.remote = Endpoint(self.node.address_of(peer), port)
        if not self._bound:
            self.bind()
        done = partial(
            self._resolved, CmEventType.ADDR_RESOLVED, CmEventType.ADDR_ERROR, self.state
        )
        self._cm.resolver.resolve_addr(self.remote.address, parse_duration(timeout), done)
        self.state = IdState.ADDR_QUERY

    def resolve_route(self, timeout: float | str = 2) -> None:
        """Ends in ROUTE_RESOLVED or ROUTE_ERROR."""
        self._begin("resolve_route", IdState.ADDR_RESOLVED)
        assert self.route
        done = partial(
            self._resolved, CmEventType.ROUTE_RESOLVED, CmEventType.ROUTE_ERROR, self.state
        )
        self._check_settings()
        assert self.local and self.remote
        label = cm_flow_label(self.local.port, self.remote.port)
        wanted = replace(self.route, traffic_class=self.settings.tos, flow_label=label)
        self._cm.resolver.resolve_route(wanted, parse_duration(timeout), done)
        self.state = IdState.ROUTE_QUERY

    def query_route(self) -> Route:
        """What is known of both ends and the way between them, on either side of a connection."""
        stack, route = self.node.device.stack, self.route or Route(address="")
        if route.packet_lifetime is None:
            route = replace(route, packet_lifetime=self.settings.packet_lifetime)
        return replace(route, local_gid=stack.gid, local_lid=stack.lid)

    def _resolved(
        self,
        success: CmEventType,
        failure: CmEventType,
        before: IdState,
        status: int,
        route: Route | None,
    ) -> None:
        if self.state not in _ENDED:
            self.route = route or self.route
            self.state = before if status else IdState[success._name_]
            self.report(failure if status else success, status)

    # Connections

    def create_qp(
        self,
        pd: ProtectionDomain,
        send_cq: CompletionQueue,
        recv_cq: CompletionQueue | None = None,
        **options: Any,
    ) -> QueuePair:
        """A QP that is ready for receives, and that the id takes through its states."""
        if self.qp is not None or self.state == IdState.DESTROYED:
            raise invalid(f"{self} has a QP already, or has been destroyed")
        qp = pd.create_qp(send_cq, recv_cq, self.qp_type, **options)
        try:
            if self.qp_type == QpType.UD:
                qp.connect(qkey=RDMA_UDP_QKEY)
            else:
                qp.modify(QpState.INIT)
        except VerbsError:
            qp.destroy()
            raise
        self.qp = qp
        return qp

    def destroy_qp(self) -> None:
        if self.qp:
            self.qp.destroy()
        self.qp = None

    def listen(self, backlog: int = 0) -> None:
        """The backlog counts requests not yet fetched from a channel. Callbacks have no limit."""
        self._begin("listen", IdState.IDLE, IdState.ADDR_BOUND, IdState.LISTEN)
        check_range("backlog", backlog, -(1 << 31), (1 << 31) - 1)
        self._check_settings()
        if not self._bound:
            self.bind()
        if self.state != IdState.LISTEN:
            self._ports.take(self.port_space, self.local.port, self, shared=False)
            self._cm.listen(self.port_space, self.local.port, self)
            self._listening = True
        most = self._cm.default_backlog
        self.state, self._backlog = IdState.LISTEN, backlog if 0 < backlog <= most else most

    def connect(self, param: ConnParam = _DEFAULTS) -> None:
        self._begin("connect", IdState.ROUTE_RESOLVED)
        assert self.route and self.remote
        param = checked(param, self._cm.private_room, self.node.device)
        self._check_settings()
        self._connection = self._cm.connect(self, self.route, self.local, self.remote, param)
        self.state = IdState.CONNECT

    def _connected(self, verb: str) -> CmConnection:
        self._begin(verb, IdState.CONNECT)
        assert self._connection
        return self._connection

    def accept(self, param: ConnParam = _DEFAULTS) -> None:
        """The read depths are lowered to what the request offered. A failure rejects it."""
        given, param = param, checked(param, self._cm.private_room, self.node.device)
        self._check_settings()
        qp = self.qp or self.node.device.qps.get(param.qp_num)
        param = lowered(param, self._request, qp)
        # On iWARP it is MPA that lowers them, whatever the adapter.
        if (strict := self.node.device.strict) and self.node.fabric != "iwarp":
            param = unlowered(param, given, strict)
        try:
            self._connected("accept").accept(param)
        except VerbsError as error:
            if self.state == IdState.CONNECT and self._connection and self._connection.unanswered:
                if self.qp:
                    self.qp.fail(f"accept failed: {error.strerror}")
                self._connection.reject(b"", self.settings.reject_reason)
            raise

    def reject(self, private_data: bytes = b"", reason: int | None = None) -> None:
        reason = self.settings.reject_reason if reason is None else reason
        check_range("reason", reason, 1, 0xFFFF)
        data = copy_of("private_data", private_data)
        check_private(data, self.node.device)
        self._connected("reject").reject(data, reason)

    def defer(self, timeout: int | None = None) -> None:
        """Sends an MRA now, with a timeout exponent."""
        timeout = self.settings.mra_timeout if timeout is None else timeout
        check_range("timeout", timeout, 0, 31)
        self._connected("defer").defer(timeout)

    def init_qp_attr(self, state: QpState | None = None) -> dict[str, Any]:
        """For a QP that was not made with `create_qp`: the keywords for `qp.connect`.

        Given INIT, RTR or RTS, those for `qp.modify` to that state, as rdma_init_qp_attr has them.
        INIT can be asked for as soon as the id has an address.
        """
        if state is None:
            return self._connected("init_qp_attr").qp_attributes()
        self._begin("init_qp_attr", *_ADDRESSED)
        if state not in (QpState.INIT, QpState.RTR, QpState.RTS):
            raise invalid(f"rdma_cm has attributes for INIT, RTR and RTS, not for {state!r}")
        if self._connection and self.qp_type != QpType.UD:
            return self._connection.modify_attributes(state)
        attributes = self._cm.unconnected_attributes(self.qp_type)
        if state == QpState.RTS:
            attributes.pop("pkey", None)
        return attributes

    def establish(self) -> None:
        """Completes the connection after CONNECT_RESPONSE."""
        self._connected("establish").establish()

    def notify(self) -> None:
        """Data has arrived, so establish without waiting for the RTU."""
        self._connected("notify").notify()

    def disconnect(self) -> None:
        self._connected("disconnect").disconnect()

    def destroy(self) -> None:
        """Destroys the id, but not its QP."""
        if self.state == IdState.DESTROYED:
            return
        self._events.check_outside_callback()
        self._let_go(IdState.DESTROYED)
        self._events.waiting.clear()
        del self.node.device.resources[self]

    def lose_device(self) -> None:
        """For `hotplug`. As in Linux the id is closed, and the program may only destroy it."""
        if self.wildcard:  # Linux tells it nothing, and keeps it for the next device
            self._unlisten()
        elif self.state not in _ENDED:
            self.report(CmEventType.DEVICE_REMOVAL)
            self._let_go(IdState.DEVICE_REMOVAL)

    def _unlisten(self) -> None:
        if self._listening:
            self._listening = False
            self._cm.unlisten(self.port_space, self.local.port)

    def _let_go(self, end: IdState) -> None:
        state, self.state = self.state, end
        if state == IdState.LISTEN:
            self._unlisten()
            for request in list(self._events.requests):
                request.id.destroy()
            self._events.requests.clear()
        while self._memberships:
            self._memberships.pop().end()
        if self._connection and state not in _ENDED:
            self._connection.destroy()
        if self._bound:
            self._ports.release(self.port_space, self.local.port, self)
            self._bound = False

    # Multicast

    def join_multicast(
        self, address: str, *, send_only: bool = False, context: Any = None
    ) -> Membership:
        """Ends in MULTICAST_JOIN, with the id's QP attached, or in MULTICAST_ERROR."""
        self._begin("join_multicast", IdState.ADDR_BOUND, IdState.ADDR_RESOLVED)
        if self.qp_type != QpType.UD:
            raise invalid(f"only a UD id can join a group, and {self} is {self.qp_type.name}")
        self._memberships.append(Membership(self, _spelt(address), send_only, context))
        return self._memberships[-1]

    def leave_multicast(self, group: str | Membership) -> None:
        """Also takes back that join's event, if it is still waiting."""
        wanted = group if isinstance(group, Membership) else _spelt(group)
        found = next((m for m in self._memberships if wanted in (m, m.address)), None)
        if found is None:
            raise VerbsError(errno.EADDRNOTAVAIL, f"{self} has not joined {group}")
        self._memberships.remove(found)
        self._events.take_back(found)
        found.end()

    # Events

    def migrate(self, target: EventChannel | Handler) -> None:
        """Sends this id's events elsewhere, those that are waiting included."""
        self._events.migrate(target)

    def deliver(self) -> None:
        """Runs the callback now for the events that are waiting, unless it is running already."""
        self._events.deliver()

    def report(
        self,
        event: CmEventType,
        status: int = 0,
        param: ConnParam | None = None,
        listen_id: CmId | None = None,
        membership: Membership | None = None,
    ) -> None:
        """For the connection manager."""
        if self.state in _ENDED:
            return
        fields: dict[str, Any] = {"id": self.number, "status": status}
        if self.remote:
            fields["peer"] = self.remote.address
        if membership:
            fields["group"] = membership.address
        elif param:
            fields["private_bytes"] = len(param.private_data)
        self.node.env.record("rdma_cm", event._name_, fields)
        self._events.put(CmEvent(event, self, status, param or NO_PARAM, listen_id, membership))

    def has_room(self) -> bool:
        """For the connection manager."""
        events = self._events
        return not isinstance(events.target, EventChannel) or len(events.requests) < self._backlog

    def adopt(self, connection: CmConnection, param: ConnParam) -> CmId:
        """For the connection manager."""
        request = CmId(self.node, self._events.target, self.port_space, self.qp_type, self.context)
        request.settings = replace(self.settings)
        request.local, request.remote = connection.local, connection.remote
        request.state, request._connection = IdState.CONNECT, connection
        request.route, request._request = connection.route, param
        self._events.add_request(request._events)
        request.report(CmEventType.CONNECT_REQUEST, 0, param, self)
        return request


def _spelt(address: str) -> str:
    try:
        return str(ip_address(str(address).strip()))
    except ValueError:
        raise invalid(f"a group is named by an IP address, not by {address!r}") from None
