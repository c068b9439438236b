"""rdma_cm the way trio would have it: calls that wait, and errors that carry Linux's event."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import trio
from msgspec.structs import replace

from nodes.api.cm_id import CmEvent, CmId, EventChannel, IdState
from nodes.api.messaging import Messaging
from nodes.base.config import convert_arguments, struct_fields
from nodes.base.errors import ApiError, Cause, unknown
from nodes.base.waiting import Waiters
from nodes.host.node import Node
from nodes.verbs.cm_interface import CmEventType, CmSettings, ConnParam, Endpoint
from nodes.verbs.pd import ProtectionDomain
from nodes.verbs.qp import QueuePair
from nodes.verbs.queues.cq import CompletionQueue
from nodes.verbs.types import QpType, Resource, VerbsError, copy_of, invalid
from wire.layers.cm import PortSpace, RejectReason

_DEFAULT_RECEIVES = 128  # what `pd.create_qp` makes room for
_PARAMETERS = "responder_resources", "initiator_depth", "retry_count", "rnr_retry_count"
# If the RTU is lost, a brief client may be gone before it is repeated.
_ACCEPTED = CmEventType.ESTABLISHED, CmEventType.DISCONNECTED
_FAILURES = (
    CmEventType.ADDR_ERROR,
    CmEventType.ROUTE_ERROR,
    CmEventType.CONNECT_ERROR,
    CmEventType.UNREACHABLE,
    CmEventType.REJECTED,
    CmEventType.DEVICE_REMOVAL,
)
_ENDINGS = frozenset({*_FAILURES, CmEventType.DISCONNECTED})


def describe_status(event: str, status: int) -> str:
    """As in "status 8 (INVALID_SERVICE_ID)" or "status -110 (ETIMEDOUT)"."""
    reasons = {reason.value: reason.name for reason in RejectReason} if event == "REJECTED" else {}
    name = errno.errorcode.get(-status) if status < 0 else reasons.get(status)
    return f"status {status} ({name})" if name else f"status {status}"


class CmError(ApiError):
    def __init__(self, event: CmEventType, status: int, private_data: bytes = b"") -> None:
        super().__init__(event, status, private_data)
        self.event = event
        self.status = status
        self.private_data = private_data

    @property
    def cause(self) -> Cause:
        return Cause(self.event.name, self.status)

    def __str__(self) -> str:
        return f"RDMA_CM_EVENT_{self.event.name}, {describe_status(self.event.name, self.status)}"


class Connection(Messaging):
    """One end of a connection, from `resolve` or `Listener.get_request` until it is closed.

    Leaving `async with` disconnects in good order; after an error it lets go at once.
    """

    def __init__(self, cm_id: CmId, param: ConnParam) -> None:
        super().__init__()
        self.id = cm_id
        self.param = param
        """What the peer sent with its request or its reply."""
        self.on_change: Callable[[], None] | None = None
        """If set, is called after each rdma_cm event."""
        self._events: dict[CmEventType, CmEvent] = {}
        self._changed = Waiters(f"an rdma_cm event on {cm_id}")
        self._owned: list[Resource] = []
        cm_id.migrate(self._on_event)

    def __repr__(self) -> str:
        peer = f" with {remote.address} port {remote.port}" if (remote := self.id.remote) else ""
        state = "established" if self.connected else "not established"
        return f"<connection of {self.id.node.name}{peer}, {state}>"

    @property
    def private_data(self) -> bytes:
        """The peer's, padded as the fabric pads it."""
        return self.param.private_data

    @property
    def peer(self) -> Endpoint:
        assert self.id.remote
        return self.id.remote

    @property
    def connected(self) -> bool:
        return not self._ending() and CmEventType.ESTABLISHED in self._events

    @property
    def qp(self) -> QueuePair:
        """Made with the defaults on first use, unless `create_qp` came first."""
        return self.id.qp or self.create_qp()

    def create_qp(
        self,
        pd: ProtectionDomain | None = None,
        send_cq: CompletionQueue | None = None,
        recv_cq: CompletionQueue | None = None,
        **options: Any,
    ) -> QueuePair:
        """Takes `pd.create_qp`'s options. What is not given is made, and freed on close."""
        self._check_open()
        node = self.id.node
        if pd is None:
            self._owned.append(pd := node.alloc_pd())
        usual = min(256, node.settings.adapter.max_cqe)
        if send_cq is None:
            self._owned.append(send_cq := node.create_cq(max(options.get("max_send_wr", 0), usual)))
        if recv_cq is None:
            srq = options.get("srq")
            receives = srq.max_wr if srq else options.get("max_recv_wr", 0)
            self._owned.append(recv_cq := node.create_cq(max(receives, usual)))
        return self.id.create_qp(pd, send_cq, recv_cq, **options)

    def post_receives(self, number: int = 8, size: int = 4096) -> None:
        if self.id.qp is None and number > _DEFAULT_RECEIVES:
            self.create_qp(max_recv_wr=number)
        super().post_receives(number, size)

    async def connect(self, private_data: bytes = b"", **param: Any) -> None:
        """Takes ConnParam's fields. Raises CmError."""
        self.id.connect(self._own_param(private_data, param))
        self.param = (await self._until(CmEventType.ESTABLISHED)).param

    async def accept(self, private_data: bytes = b"", **param: Any) -> None:
        """Takes ConnParam's fields. Raises CmError."""
        self.answer(private_data, **param)
        if self.id.qp_type != QpType.UD:
            await self._until(*_ACCEPTED)

    def answer(self, private_data: bytes = b"", **param: Any) -> None:
        """`accept`, without the wait."""
        self._raise_failure()
        self.id.accept(self._own_param(private_data, param))

    def accepted(self) -> bool:
        """After `answer`, whether `accept` would have returned. Raises CmError."""
        return self.id.qp_type == QpType.UD or self._seen(_ACCEPTED) is not None

    def _own_param(self, private_data: bytes, param: dict[str, Any]) -> ConnParam:
        for name in param:
            if name not in _PARAMETERS:
                raise invalid(str(unknown("connection parameter", name, _PARAMETERS)))
        private_data = copy_of("private_data", private_data)
        return ConnParam(private_data=private_data, qp_num=self.qp.qp_num, **param)

    def reject(self, private_data: bytes = b"", reason: int | None = None) -> None:
        """Refuses the request, and closes."""
        if not self._ending():
            self.id.reject(private_data, reason)
        self.close()

    async def disconnect(self) -> int:
        """Returns the status of DISCONNECTED: 0, or -ETIMEDOUT if the peer never answered."""
        if not self._ending() and (self.id.qp_type == QpType.UD or not self.connected):
            raise invalid(f"cannot disconnect {self.id}, which has no connection; close it")
        self.id.disconnect()
        return await self.wait_disconnected()

    async def wait_disconnected(self) -> int:
        return (await self._until(CmEventType.DISCONNECTED)).status

    def close(self) -> None:
        """Frees everything without waiting. The peer is told once, as by rdma_destroy_id."""
        self.id.destroy()
        self.id.destroy_qp()
        self._deregister()
        while self._owned:
            self._owned.pop().__exit__()
        self._changed.wake()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *error: object) -> None:
        try:
            orderly = (
                kind is None and self.id.state == IdState.CONNECT and self.id.qp_type != QpType.UD
            )
            if orderly and self.connected:
                with suppress(CmError):
                    await self.disconnect()
        finally:
            self.close()

    def _on_event(self, event: CmEvent) -> None:
        self._events[event.type] = event
        if event.type == CmEventType.DISCONNECTED:
            with suppress(VerbsError):  # a fault rule's, which the program cannot catch here
                self.id.disconnect()  # answers the peer, and flushes what is still posted
        self._changed.wake()
        if self.on_change:
            self.on_change()

    def _ending(self) -> bool:
        self.id.deliver()
        return not _ENDINGS.isdisjoint(self._events)

    def _check_open(self) -> None:
        if self.id.state == IdState.DESTROYED:
            raise trio.ClosedResourceError("the connection has been closed")

    def _raise_failure(self) -> None:
        self.id.deliver()  # the peer may have given up, with the event still on its way
        for failure in _FAILURES:
            if event := self._events.get(failure):
                raise CmError(failure, event.status, event.param.private_data)

    def _seen(self, wanted: tuple[CmEventType, ...]) -> CmEvent | None:
        self.id.deliver()
        for kind in wanted:
            if kind in self._events:
                return self._events[kind]
        self._raise_failure()
        return None

    async def _until(self, *wanted: CmEventType) -> CmEvent:
        await trio.lowlevel.checkpoint_if_cancelled()
        while not (event := self._seen(wanted)):
            self._check_open()
            self._changed.what = f"{wanted[0]._name_} on {self.id}"
            await self._changed.wait()
        return event


@contextmanager
def closing_on_error(connection: Connection) -> Iterator[None]:
    try:
        yield
    except BaseException:
        connection.close()
        raise


def new_id(
    node: Node, channel: EventChannel, qp_type: QpType, settings: dict[str, Any] | None
) -> CmId:
    port_space = {QpType.RC: PortSpace.TCP, QpType.UD: PortSpace.UDP}.get(qp_type, PortSpace.IB)
    chosen = convert_arguments(settings, struct_fields(CmSettings), "settings") if settings else {}
    cm_id = CmId(node, channel, port_space, qp_type)
    cm_id.settings = replace(cm_id.settings, **chosen)
    return cm_id


async def resolve(
    node: Node,
    peer: str | Node,
    port: int,
    *,
    qp_type: QpType = QpType.RC,
    timeout: float | str = 2,
    settings: dict[str, Any] | None = None,
) -> Connection:
    """Finds the way to a peer. Post receives on what it returns, and then call its `connect`."""
    connection = Connection(new_id(node, EventChannel(), qp_type, settings), ConnParam())
    with closing_on_error(connection):
        connection.id.resolve_addr(peer, port, timeout)
        await connection._until(CmEventType.ADDR_RESOLVED)
        connection.id.resolve_route(timeout)
        await connection._until(CmEventType.ROUTE_RESOLVED)
    return connection


async def connect(
    node: Node,
    peer: str | Node,
    port: int,
    private_data: bytes = b"",
    *,
    receives: int = 8,
    receive_size: int = 4096,
    settings: dict[str, Any] | None = None,
    **param: Any,
) -> Connection:
    """An established RC connection, with receives posted for `recv`. Raises CmError."""
    connection = await resolve(node, peer, port, settings=settings)
    with closing_on_error(connection):
        connection.post_receives(receives, receive_size)
        await connection.connect(private_data, **param)
    return connection
