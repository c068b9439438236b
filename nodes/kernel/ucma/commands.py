"""librdmacm's commands on an id, each as calls on the node's CmId."""

import errno
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from nodes.api.cm_id import CmId
from nodes.base.errors import InputError
from nodes.kernel import sockaddr
from nodes.kernel.call import Call
from nodes.kernel.linux.syscalls import signed
from nodes.kernel.ucma import abi, queries
from nodes.kernel.ucma.ids import BY_GID, Id, Join, is_own, read_address
from nodes.verbs.cm_interface import CmEventType, ConnParam
from nodes.verbs.types import AsyncEventType, QpType, VerbsError, invalid, member
from wire.layers.cm import PortSpace

if TYPE_CHECKING:
    from nodes.kernel.ucma.file import UcmaFile

_REJECT_REASONS = 28, 35  # the consumer's own, and "vendor option not supported"
_ID_OPTIONS, _IB_OPTIONS = 0, 1
_TOS, _REUSEADDR, _AFONLY, _ACK_TIMEOUT, _IB_PATH = 0, 1, 2, 3, 1
_OPTION_SIZES = {_TOS: 1, _REUSEADDR: 4, _AFONLY: 4, _ACK_TIMEOUT: 1}
_SEND_ONLY = 1
_XRC = 9, 10
WRITTEN_EVENTS = CmEventType.USER, CmEventType.INTERNAL


class Request:
    def __init__(self, file: "UcmaFile", call: Call, fields: Any) -> None:
        self.file, self.call, self.fields = file, call, fields

    @property
    def id(self) -> Id:
        return self.file.find(self.fields.id)


class Command(NamedTuple):
    name: str
    handle: Callable[[Request], Any]  # gives the response, if the request has a place for one
    request: Any
    least_room: int = 0


def create_id(request: Request) -> Any:
    file, fields = request.file, request.fields
    space = member(PortSpace, fields.ps)
    if space == PortSpace.IB and fields.qp_type in _XRC:
        raise file.services.unsupported("an rdma_cm id for XRC")
    qp_type = member(QpType, fields.qp_type) if space == PortSpace.IB else None
    made = file.table.add(CmId(file.node, file.channel, space, qp_type), file)
    made.uid = fields.uid
    return abi.Number(value=made.number)


def destroy_id(request: Request) -> Any:
    gone = request.id
    request.file.table.remove(gone)
    return _reported(request, "the id", gone)


def _reported(request: Request, name: str, owner: Id | Join) -> Any:
    """librdmacm waits until the program has acknowledged that many events."""
    history, misuses = request.file.services.scheduler.history, request.file.node.device.misuses
    history.destroying(request.call, name, owner.uid, misuses, owner.takes)
    return abi.Number(value=owner.takes.taken)


def _bind(request: Request, data: bytes, size: int) -> None:
    bound = request.id
    if sockaddr.family_of(data) == sockaddr.AF_IB and not any(data[8:24]):
        # librdmacm tries this once, and keeps to the commands of older kernels if it fails.
        bound.engine.bind()
        bound.family, bound.engine.wildcard = sockaddr.AF_IB, True
        return
    address = read_address(data, size)
    for adapter in request.file.node.adapters:
        if adapter.address == str(address.ip):
            bound.move_to(adapter)
    node = bound.engine.node
    if not is_own(node, address):
        raise VerbsError(errno.ENODEV, f"{node} is {node.address}, and not {address.ip}")
    wildcard = address.ip.is_unspecified
    if wildcard and bound.ipv6_only and address.ip.version == 6 and ":" not in node.address:
        bound.engine.bind()  # so that the same port stays free for IPv4
        bound.idle_port = address.port
    else:
        bound.engine.bind(address.port)
    bound.family, bound.engine.wildcard = address.family, wildcard


def bind(request: Request) -> None:
    _bind(request, bytes(request.fields.addr), request.fields.addr_size)


def resolve_addr(request: Request) -> None:
    active, fields = request.id, request.fields
    peer, adapters = read_address(bytes(fields.dst), fields.dst_size), request.file.node.adapters
    if fields.src_size and not active.family:
        _bind(request, bytes(fields.src), fields.src_size)
    if host := request.file.node.port.directory.by_address.get(str(peer.ip)):
        active.move_to(adapters[host.adapter % len(adapters)])  # as if each rail had a subnet
    engine = active.engine
    address = engine.node.address if is_own(engine.node, peer) else str(peer.ip)
    try:
        engine.resolve_addr(address, peer.port, _seconds(fields.timeout_ms))
    except InputError as error:
        raise VerbsError(errno.ENETUNREACH, str(error)) from None
    active.family, engine.wildcard = peer.family, False


def _seconds(timeout_ms: int) -> float:
    return min(max(timeout_ms, 1), 0x7FFFFFFF) / 1000


def resolve_route(request: Request) -> None:
    request.id.engine.resolve_route(_seconds(request.fields.value))


def listen(request: Request) -> None:
    listener = request.id
    if listener.family == sockaddr.AF_IB:
        raise VerbsError(errno.EAFNOSUPPORT, BY_GID)
    listener.engine.listen(signed(request.fields.value))
    if not listener.family:
        listener.family, listener.engine.wildcard = socket.AF_INET, True
    engine = listener.engine
    if engine.wildcard and not (listener.twins or listener.idle_port):
        for adapter in engine.node.adapters[1:]:
            if not adapter.device.removed:
                listener.twins.append(twin := engine.on_adapter(adapter))
                twin.bind(engine.local.port)
                twin.wildcard = True
                twin.listen(signed(request.fields.value))
    request.file.services.on_listen()


def _param(request: Request) -> ConnParam:
    given, engine = request.fields.conn_param, request.id.engine
    if request.file.services.adapter.is_iwarp:  # there the kernel moves the QP, not the library
        if (qp := engine.node.device.qps.get(given.qp_num)) is None:
            raise invalid(f"there is no QP {given.qp_num:#x}")
        engine.qp = qp
    return ConnParam(
        private_data=bytes(given.private_data)[: given.private_data_len],
        responder_resources=given.responder_resources,
        initiator_depth=given.initiator_depth,
        flow_control=bool(given.flow_control),
        retry_count=given.retry_count,
        rnr_retry_count=given.rnr_retry_count,
        srq=bool(given.srq),
        qp_num=given.qp_num & 0xFFFFFF,
    )


def connect(request: Request) -> None:
    if not request.fields.conn_param.valid:
        raise invalid("connect needs parameters")
    request.id.engine.connect(_param(request))


def accept(request: Request) -> None:
    if request.fields.conn_param.valid:
        request.id.engine.accept(_param(request))
        request.id.uid = request.fields.uid
    else:
        request.id.engine.establish()


def reject(request: Request) -> None:
    fields = request.fields
    if fields.reason and fields.reason not in _REJECT_REASONS:
        raise invalid(f"a program may not reject with reason {fields.reason}")
    private_data = bytes(fields.private_data)[: fields.private_data_len]
    request.id.engine.reject(private_data, fields.reason or None)


def disconnect(request: Request) -> None:
    request.id.engine.disconnect()


def notify(request: Request) -> None:
    if request.fields.value != AsyncEventType.COMM_EST:
        raise invalid("only IBV_EVENT_COMM_EST can be passed on to rdma_cm")
    request.id.engine.notify()


def set_option(request: Request) -> None:
    engine, fields = request.id.engine, request.fields
    if (fields.level, fields.optname) == (_IB_OPTIONS, _IB_PATH):
        engine.resolve_route()  # there is one path to a peer, so it is the one that was given
        return
    if fields.level != _ID_OPTIONS or fields.optname not in _OPTION_SIZES:
        raise VerbsError(errno.ENOSYS, f"no option {fields.optname} has level {fields.level}")
    if fields.optlen != _OPTION_SIZES[fields.optname]:
        raise invalid(f"the option takes {_OPTION_SIZES[fields.optname]} bytes")
    value = int.from_bytes(request.call.read(fields.optval, fields.optlen), "little")
    if fields.optname == _TOS:
        engine.set_option(tos=value)
    elif fields.optname == _REUSEADDR:
        engine.set_option(reuseaddr=bool(value))
    elif fields.optname == _AFONLY:
        request.id.ipv6_only = bool(value)
    elif fields.optname == _ACK_TIMEOUT:
        engine.set_option(ack_timeout=value)


def migrate_id(request: Request) -> Any:
    file, fields = request.file, request.fields
    old = file.services.descriptors.device(request.call.tid, fields.value)
    if not isinstance(old, type(file)):
        raise invalid(f"descriptor {fields.value} is no rdma_cm channel")
    moved = old.find(fields.id)
    moved.file = file
    for engine in (moved.engine, *moved.twins):
        engine.migrate(file.channel)
    old.show_readiness()
    return _reported(request, "the id", moved)


def join_mcast(request: Request) -> Any:
    owner, fields, table = request.id, request.fields, request.file.table
    if fields.join_flags > _SEND_ONLY or owner.engine.wildcard:
        raise invalid("a join needs known flags, and an id that is bound to a device")
    group = str(read_address(bytes(fields.addr), fields.addr_size).ip)
    membership = owner.engine.join_multicast(group, send_only=fields.join_flags == _SEND_ONLY)
    number = next(table.numbers)
    table.joins[number] = membership.context = Join(owner, fields.uid, membership)
    return abi.Number(value=number)


def leave_mcast(request: Request) -> Any:
    joins = request.file.table.joins
    join = joins.get(request.fields.id)
    if join is None or join.owner.file is not request.file:
        raise invalid(f"{request.fields.id} is no multicast join of this channel")
    join.owner.engine.leave_multicast(join.membership)
    del joins[request.fields.id]
    return _reported(request, "the multicast join", join)


def write_cm_event(request: Request) -> None:
    owner, fields = request.id, request.fields
    if fields.event not in WRITTEN_EVENTS or not owner.uid:
        raise invalid("only RDMA_CM_EVENT_USER can be written, and not before a request's accept")
    arg = ConnParam(private_data=bytes(fields.arg))
    owner.engine.report(CmEventType(fields.event), fields.status, arg)


def query(request: Request) -> Any:
    return queries.query(request.file.services.adapter, request.id, request.fields.value)


def init_qp_attr(request: Request) -> Any:
    return queries.qp_attributes(request.file.services.adapter, request.id, request.fields.value)


COMMANDS = {
    0: Command("create_id", create_id, abi.CreateId, 4),
    1: Command("destroy_id", destroy_id, abi.Query, 4),
    4: Command("resolve_route", resolve_route, abi.Id),
    6: Command("connect", connect, abi.Connect),
    7: Command("listen", listen, abi.Id),
    8: Command("accept", accept, abi.Accept),
    9: Command("reject", reject, abi.Reject),
    10: Command("disconnect", disconnect, abi.OnlyId),
    11: Command("init_qp_attr", init_qp_attr, abi.Query, 144),
    14: Command("set_option", set_option, abi.SetOption),
    15: Command("notify", notify, abi.Id),
    17: Command("leave_multicast", leave_mcast, abi.Query, 4),
    18: Command("migrate_id", migrate_id, abi.Query, 4),
    19: Command("query", query, abi.Query, 8),
    20: Command("bind_addr", bind, abi.Bind),
    21: Command("resolve_addr", resolve_addr, abi.ResolveAddr),
    22: Command("join_multicast", join_mcast, abi.JoinMcast, 4),
    24: Command("write_cm_event", write_cm_event, abi.WriteCmEvent),
}
