"""Finds the connection or the listener that each CM message is for."""

from functools import lru_cache
from ipaddress import ip_address
from typing import Any

from nodes.base.env import Env
from nodes.base.path import Path
from nodes.ib.cm.connection import TRANSPORT_TYPES, Connection
from nodes.ib.cm.exchange import IP_HEADER_SIZE, Exchange, check_private
from nodes.ib.cm.sidr import Resolution
from nodes.ib.cm.states import Input, State
from nodes.ib.cm.table import TABLE
from nodes.ib.gsi import Gsi
from nodes.link.directory import Host
from nodes.verbs.cm_interface import (
    RDMA_UDP_QKEY,
    CmListener,
    ConnParam,
    Consumer,
    Endpoint,
    Resolver,
    Route,
)
from nodes.verbs.types import QpType
from wire.codec.inet import gid_of, packed
from wire.ib.mtu import mtu_bytes, mtu_within
from wire.ib.opcodes import DEFAULT_PKEY
from wire.layers.cm import (
    DREP,
    DREQ,
    MRA,
    REJ,
    REP,
    REQ,
    RTU,
    SIDR_REP,
    SIDR_REQ,
    Answers,
    CmMessage,
    IpCmHeader,
    PortSpace,
    RejectReason,
    SidrStatus,
)
from wire.layers.mad import CLASS_CM, CM_CLASS_VERSION, MAD, METHOD_SEND

_PLAIN_INPUTS = {REP: Input.REP, RTU: Input.RTU, DREQ: Input.DREQ, DREP: Input.DREP}
_MRA_INPUTS = {Answers.REQ: Input.MRA_REQ, Answers.REP: Input.MRA_REP}


class IbConnectionManager:
    default_backlog = 1024
    private_room = 255  # rdma_conn_param counts it in a byte

    def __init__(
        self, env: Env, gsi: Gsi, host: Host, resolver: Resolver, gid: bytes, lid: int, mtu: int
    ) -> None:
        self.table = TABLE
        self.env = env
        self.gsi = gsi
        self.host = host
        self.resolver = resolver
        self.gid, self.lid = gid, lid
        self.routed = gid == gid_of(host.address)  # RoCEv2, where every path may cross routers
        self._mtu = mtu
        self._listeners: dict[int, CmListener] = {}  # by service ID
        self._by_local_id: dict[int, Exchange] = {}
        # By the peer's CA GUID (or for SIDR, its address) and its ID or QP number.
        self._by_remote_id: dict[tuple[int | str, int], Exchange] = {}
        self._by_remote_qp: dict[tuple[int, int], Connection] = {}
        self._transactions = 0
        gsi.agents[CLASS_CM, CM_CLASS_VERSION] = self._on_mad

    # For rdma_cm

    def listen(self, port_space: PortSpace, port: int, listener: CmListener) -> None:
        self._listeners[port_space << 16 | port] = listener

    def unlisten(self, port_space: PortSpace, port: int) -> None:
        del self._listeners[port_space << 16 | port]

    def connect(
        self, consumer: Consumer, route: Route, local: Endpoint, remote: Endpoint, param: ConnParam
    ) -> Exchange:
        datagram = consumer.qp_type == QpType.UD
        check_private(param.private_data, SIDR_REQ if datagram else REQ, IP_HEADER_SIZE)
        exchange = (Resolution if datagram else Connection)(self, route, local, remote)
        exchange.consumer = consumer
        exchange.step(Input.RESOLVE if datagram else Input.CONNECT, param)
        return exchange

    def unconnected_attributes(self, qp_type: QpType) -> dict[str, object]:
        if qp_type == QpType.UD:
            return {"pkey": DEFAULT_PKEY, "qkey": RDMA_UDP_QKEY}
        return {"pkey": DEFAULT_PKEY, "access": 0}

    def leaks(self) -> list[str]:
        return [repr(held) for held in self._by_local_id.values() if held.state != State.TIMEWAIT]

    # For exchanges

    def register(self, exchange: Exchange) -> int:
        while (local_id := self.env.rng.randrange(1, 1 << 32)) in self._by_local_id:
            pass
        self._by_local_id[local_id] = exchange
        return local_id

    def transaction(self, local_id: int) -> int:
        self._transactions += 1
        return (self._transactions & 0xFFFFFFFF) << 32 | local_id

    def index(self, exchange: Exchange) -> None:
        self._by_remote_id[_remote_key(exchange)] = exchange
        if isinstance(exchange, Connection):
            self._by_remote_qp[exchange.remote_guid, exchange.remote_qpn] = exchange

    def forget(self, exchange: Exchange) -> None:
        """In timewait only our own ID still finds it, so a repeated REQ counts as a new one."""
        if self._by_remote_id.get(key := _remote_key(exchange)) is exchange:
            del self._by_remote_id[key]
        if isinstance(exchange, Connection):
            qp = exchange.remote_guid, exchange.remote_qpn
            if self._by_remote_qp.get(qp) is exchange:
                del self._by_remote_qp[qp]
        if exchange.state == State.IDLE and self._by_local_id.get(exchange.local_id) is exchange:
            del self._by_local_id[exchange.local_id]

    def send(self, path: Path, tid: int, kind: type[CmMessage], **fields: Any) -> bytes:
        mad = MAD.packed(tid=tid, attr_id=kind.attr_id) + kind.packed(**fields)
        self.gsi.send(path, mad)
        return mad

    # Arrivals

    def _on_mad(self, path: Path, mad: MAD) -> None:
        message = mad.payload
        if mad.method != METHOD_SEND or not isinstance(message, CmMessage):
            why = f"method {mad.method:#x} of attribute {mad.attr_id:#x}"
            self.env.drop("cm", "unknown_cm", why)
        elif isinstance(message, REQ):
            self._on_req(path, mad.tid, message)
        elif isinstance(message, SIDR_REQ):
            self._on_sidr_req(path, mad.tid, message)
        elif exchange := self._find(path, message):
            self._deliver(exchange, mad.tid, message)
        elif isinstance(message, DREQ):  # the connection is gone already, as the peer wants
            ids = {"local_comm_id": message.remote_comm_id, "remote_comm_id": message.local_comm_id}
            self.send(path, mad.tid, DREP, **ids)
        else:
            self.env.drop("cm", "stray_cm", f"a {type(message).__name__} for no known connection")

    def _find(self, path: Path, message: CmMessage) -> Exchange | None:
        if isinstance(message, SIDR_REP):
            found = self._by_local_id.get(message.request_id)
        elif isinstance(message, REJ) and not message.remote_comm_id:  # it never learnt our ID
            guid = int.from_bytes(message.info[:8])
            found = self._by_remote_id.get((guid, message.local_comm_id))
        else:
            found = self._by_local_id.get(message.remote_comm_id)
            # Only an answer to our REQ may come from an ID that we do not know yet.
            known = found and (found.remote_id or not isinstance(message, REP | MRA | REJ))
            if found and known and found.remote_id != message.local_comm_id:
                return None
        return found if found and found.path.address == path.address else None

    def _deliver(self, exchange: Exchange, tid: int, message: CmMessage) -> None:
        if isinstance(message, REJ):
            stale = message.reason == RejectReason.STALE_CONN
            exchange.step(Input.REJ_STALE if stale else Input.REJ, message)
        elif isinstance(message, SIDR_REP):
            exchange.step(Input.SIDR_REP, message)
        elif isinstance(message, MRA):
            if cause := _MRA_INPUTS.get(message.message):
                exchange.step(cause, message)
            else:
                self.env.drop("cm", "stray_cm", "an MRA for neither a REQ nor a REP")
        elif isinstance(message, DREQ) and not (
            isinstance(exchange, Connection) and message.remote_qpn == exchange.local_qpn
        ):
            self.env.drop("cm", "stray_cm", f"a DREQ names QP {message.remote_qpn:#x}, not ours")
        elif not (
            isinstance(message, REP)
            and exchange.state in (State.REQ_SENT, State.MRA_REQ_RCVD)
            and self._is_stale(exchange.path, tid, message)
        ):
            exchange.step(_PLAIN_INPUTS[type(message)], message)

    def _reject(
        self, path: Path, tid: int, message: REQ | REP, reason: RejectReason, why: str
    ) -> None:
        self.env.log("cm", "reject", reason=reason.value, why=why)
        self.send(
            path,
            tid,
            REJ,
            local_comm_id=message.remote_comm_id if isinstance(message, REP) else 0,
            remote_comm_id=message.local_comm_id,
            message=Answers.REP if isinstance(message, REP) else Answers.REQ,
            reason=reason,
        )

    def _is_stale(self, path: Path, tid: int, message: REQ | REP) -> bool:
        """A new ID for a QP that is still connected: the peer has restarted."""
        old = self._by_remote_qp.get((message.local_ca_guid, message.local_qpn))
        if old:
            why = f"the peer's QP {message.local_qpn:#x} is still in connection {old.local_id:#x}"
            self._reject(path, tid, message, RejectReason.STALE_CONN, why)
            old.step(Input.SUPERSEDED)
        return old is not None

    def _on_req(self, path: Path, tid: int, request: REQ) -> None:
        if known := self._by_remote_id.get((request.local_ca_guid, request.local_comm_id)):
            known.step(Input.REQ_AGAIN, request)
            return
        if self._is_stale(path, tid, request):
            return
        listener = self._listeners.get(request.service_id)
        remote = self._requester(request)
        mtu = mtu_within(request.path_mtu, self._mtu)
        if refusal := self._refusal(request, listener, remote, mtu):
            self._reject(path, tid, request, *refusal)
        elif listener and remote and mtu and self._has_room(listener):
            route = Route(
                address=remote.address,
                gid=request.primary_local_gid,
                path=path.with_envelope(
                    traffic_class=request.primary_traffic_class,
                    flow_label=request.primary_flow_label,
                ),
                mtu=mtu,
                packet_lifetime=max(request.primary_ack_timeout - 1, 0),
                traffic_class=request.primary_traffic_class,
            )
            connection = Connection(self, route, self._local(request), remote)
            connection.tid = tid
            connection.step(Input.REQ, request, listener)

    def _refusal(
        self, request: REQ, listener: CmListener | None, remote: Endpoint | None, mtu: int | None
    ) -> tuple[RejectReason, str] | None:
        if listener is None:
            why = f"nothing listens on service {request.service_id:#x}"
            return RejectReason.INVALID_SERVICE_ID, why
        if request.transport_type >= len(TRANSPORT_TYPES):
            return RejectReason.INVALID_TRANSPORT_TYPE, "the transport is neither RC nor UC"
        if request.primary_remote_gid != self.gid:
            return RejectReason.INVALID_GID, "the path ends at another GID"
        if mtu is None:
            asked = mtu_bytes(request.path_mtu) or f"the reserved code {request.path_mtu}"
            return RejectReason.INVALID_MTU, f"the path MTU is {asked}, and the port's {self._mtu}"
        if remote is None or TRANSPORT_TYPES[request.transport_type] != listener.qp_type:
            return RejectReason.CONSUMER_DEFINED, "the address or QP type is not the listener's"
        return None

    def _on_sidr_req(self, path: Path, tid: int, request: SIDR_REQ) -> None:
        listener = self._listeners.get(request.service_id)
        remote = self._requester(request)
        if known := self._by_remote_id.get((path.address, request.request_id)):
            known.step(Input.SIDR_REQ, request)
        elif listener and remote and listener.qp_type == QpType.UD and listener.has_room():
            gid = gid_of(path.address) if self.routed else path.gid
            route = Route(address=remote.address, gid=gid, path=path, mtu=self._mtu)
            resolution = Resolution(self, route, self._local(request), remote)
            resolution.tid = tid
            resolution.step(Input.SIDR_REQ, request, listener)
        else:  # Linux answers even when the backlog is full, unlike for a REQ
            status = SidrStatus.REJECT if listener else SidrStatus.UNSUPPORTED
            why = "no UD listener with room in its backlog fits the SIDR_REQ"
            self.env.log("cm", "reject", reason=status.value, why=why)
            ids = {"request_id": request.request_id, "service_id": request.service_id}
            self.send(path, tid, SIDR_REP, **ids, status=status)

    def _has_room(self, listener: CmListener) -> bool:
        if not (room := listener.has_room()):
            self.env.drop("cm", "backlog", "the listener's backlog is full; the peer may retry")
        return room

    def _local(self, request: REQ | SIDR_REQ) -> Endpoint:
        return Endpoint(self.host.address, request.service_id & 0xFFFF)

    def _requester(self, request: REQ | SIDR_REQ) -> Endpoint | None:
        return _requester(request.private_data[:IP_HEADER_SIZE], self.host.address)


@lru_cache(maxsize=64)
def _requester(ip_header: bytes, own_address: str) -> Endpoint | None:
    """Who is asking, if the header is sound and names our address."""
    header = IpCmHeader(ip_header)
    if header.version != 0 or header.ip_version not in (4, 6):
        return None
    start = 12 if header.ip_version == 4 else 0
    if header.destination[start:] != packed(own_address):
        return None
    return Endpoint(str(ip_address(header.source[start:])), header.source_port)


def _remote_key(exchange: Exchange) -> tuple[int | str, int]:
    peer = exchange.remote_guid if isinstance(exchange, Connection) else exchange.path.address
    return peer, exchange.remote_id
