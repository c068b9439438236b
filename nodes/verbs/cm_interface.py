"""rdma_cm's vocabulary, and what it needs of a fabric's connection manager."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated, NamedTuple, Protocol

from msgspec import Meta, Struct

from nodes.base.path import Path
from nodes.base.timers import Callback
from nodes.verbs.types import QpState, QpType
from wire.layers.cm import PortSpace, RejectReason

if TYPE_CHECKING:
    from nodes.verbs.qp import QueuePair

Exponent = Annotated[int, Meta(ge=0, le=31)]
RDMA_UDP_QKEY = 0x01234567


class CmEventType(IntEnum):
    ADDR_RESOLVED = 0
    ADDR_ERROR = 1
    ROUTE_RESOLVED = 2
    ROUTE_ERROR = 3
    CONNECT_REQUEST = 4
    CONNECT_RESPONSE = 5
    CONNECT_ERROR = 6
    UNREACHABLE = 7
    REJECTED = 8
    ESTABLISHED = 9
    DISCONNECTED = 10
    DEVICE_REMOVAL = 11
    MULTICAST_JOIN = 12
    MULTICAST_ERROR = 13
    ADDR_CHANGE = 14
    TIMEWAIT_EXIT = 15
    USER = 18  # a command's own, from rdma_write_cm_event
    INTERNAL = 19  # librdmacm's own, by the same way


BAD_NEWS = frozenset(
    {"ADDR_ERROR", "ROUTE_ERROR", "CONNECT_ERROR", "UNREACHABLE", "REJECTED", "DISCONNECTED"}
)
"""The names of the events that say that a connection will not come, or has gone."""


class CmSettings(Struct, kw_only=True):
    """An id's timers and policies on InfiniBand and RoCE. The defaults are Linux's."""

    response_timeout: Exponent = 20  # how long the peer may take to answer our REQ
    local_response_timeout: Exponent | None = None  # how long we may take; by default the same
    max_retries: Annotated[int, Meta(ge=0, le=15)] = 15
    mra_timeout: Exponent = 24
    mra: bool = True  # answer a repeated REQ or REP with an MRA
    packet_lifetime: Exponent = 16  # on RoCE; InfiniBand's comes from the path record
    ack_timeout: Exponent | None = None  # the QP's, in place of what the path implies
    min_rnr_timer: Exponent = 0
    tos: Annotated[int, Meta(ge=0, le=0xFF)] = 0  # the traffic class; on InfiniBand, the QoS class
    reject_reason: Annotated[int, Meta(ge=1, le=0xFFFF)] = RejectReason.CONSUMER_DEFINED.value
    reject_on_timeout: bool = False  # send REJ 4 when retries run out, as Windows does
    nominal_timers: bool = False  # 4.096 us x 2^t, rather than Linux's 2^(t-8) ms
    starting_psn: Annotated[int, Meta(ge=0, lt=1 << 24)] | None = None  # by default random


class Depth(IntEnum):
    USUAL = 16  # a depth that the program did not choose, which gives way to any limit


class ConnParam(Struct, frozen=True, kw_only=True):
    """rdma_conn_param and rdma_ud_param. In an event, the depths are from our point of view."""

    private_data: bytes = b""
    responder_resources: int = Depth.USUAL
    initiator_depth: int = Depth.USUAL
    retry_count: int = 7
    rnr_retry_count: int = 7
    srq: bool = False
    qp_num: int = 0
    qkey: int = 0
    ah: Path | None = None
    flow_control: bool = False


NO_PARAM = ConnParam(responder_resources=0, initiator_depth=0, retry_count=0, rnr_retry_count=0)
"""What an event starts from: Linux leaves zero in every field that the event does not carry."""


class Endpoint(NamedTuple):
    address: str
    port: int


class Route(Struct, frozen=True, kw_only=True):
    """What resolution has learnt about a peer."""

    address: str
    gid: bytes = b""
    path: Path | None = None
    mtu: int = 4096
    packet_lifetime: int | None = None  # None leaves it to the id's settings
    traffic_class: int = 0
    flow_label: int = 0  # that the id proposes; `path` has the one that counts
    local_gid: bytes = b""
    local_lid: int = 0  # the peer's is `path.lid`


Resolved = Callable[[int, Route | None], None]
"""Takes 0 and a route, or a negative errno and None."""


Joined = Callable[[int, Path | None], None]
"""Takes 0 and the way to a multicast group, or a negative errno and None."""


class Consumer(Protocol):
    """An rdma_cm id, as a connection manager sees it."""

    qp: QueuePair | None
    qp_type: QpType
    port_space: PortSpace
    settings: CmSettings
    starved: bool  # its request's callback returned -ENOMEM

    def report(self, event: CmEventType, status: int = 0, param: ConnParam | None = None) -> None:
        """Queues an event. It never calls back into the connection manager."""


class CmConnection(Protocol):
    """One connection, or one attempt. A call in the wrong state raises VerbsError."""

    local: Endpoint
    remote: Endpoint
    route: Route

    @property
    def unanswered(self) -> bool:
        """Whether it is a request that awaits an accept or a reject."""

    def accept(self, param: ConnParam) -> None:
        """Readies the consumer's QP and answers the request."""

    def reject(self, private_data: bytes, reason: int) -> None: ...

    def defer(self, timeout: int) -> None:
        """Asks the peer for patience: an MRA, where the fabric has one."""

    def establish(self) -> None:
        """Goes on after CONNECT_RESPONSE, which a consumer without a QP gets."""

    def notify(self) -> None:
        """rdma_notify with COMM_EST: data has arrived, so the RTU is not needed."""

    def qp_attributes(self) -> dict[str, object]:
        """What `QueuePair.connect` needs, for a consumer that manages its own QP."""

    def modify_attributes(self, state: QpState) -> dict[str, object]:
        """What `QueuePair.modify` needs for one step: INIT, RTR or RTS."""

    def disconnect(self) -> None:
        """Moves the QP to the error state and tells the peer. Harmless once disconnected."""

    def destroy(self) -> None:
        """Legal in every state. Nothing more is reported."""


class CmListener(Protocol):
    """A listening rdma_cm id, as a connection manager sees it."""

    qp_type: QpType
    settings: CmSettings

    def has_room(self) -> bool:
        """False when the backlog is full."""

    def adopt(self, connection: CmConnection, param: ConnParam) -> Consumer:
        """Makes the id for a new request, and reports CONNECT_REQUEST."""


class Resolver(Protocol):
    """Each method calls `done` once, and never before it has returned."""

    def resolve_addr(self, address: str, timeout_ns: int, done: Resolved) -> None: ...

    def resolve_route(self, route: Route, timeout_ns: int, done: Resolved) -> None:
        """`route.traffic_class` is the type of service that the id asks for."""

    def join(self, group: str, port_space: PortSpace, send_only: bool, done: Joined) -> Callback:
        """Joins a multicast group, and returns the way to leave it. Raises VerbsError."""


class ConnectionManager(Protocol):
    @property
    def resolver(self) -> Resolver: ...

    default_backlog: int
    private_room: int
    """More private data is the caller's mistake, which leaves a request open for another try."""

    def unconnected_attributes(self, qp_type: QpType) -> dict[str, object]:
        """What takes a QP to INIT before its id has a connection."""

    def listen(self, port_space: PortSpace, port: int, listener: CmListener) -> None: ...

    def unlisten(self, port_space: PortSpace, port: int) -> None: ...

    def connect(
        self, consumer: Consumer, route: Route, local: Endpoint, remote: Endpoint, param: ConnParam
    ) -> CmConnection: ...

    def leaks(self) -> list[str]:
        """Connections that it still holds, other than those in timewait."""
