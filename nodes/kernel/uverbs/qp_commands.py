"""Creating, changing, asking about and destroying queue pairs."""

import errno
import os
from typing import Any, ClassVar

from nodes.base.timers import MS, US
from nodes.kernel.linux import provider_fixes
from nodes.kernel.uverbs import abi
from nodes.kernel.uverbs.context import Command, Context, Object, Request, busy
from nodes.kernel.uverbs.cq_commands import Cq, granted
from nodes.kernel.uverbs.device_commands import check_port
from nodes.kernel.uverbs.memory_commands import Pd, path_of
from nodes.kernel.uverbs.qp_masks import FIELDS, Mask, check_mask
from nodes.kernel.uverbs.receives import SGE, Refusal, RingReceives
from nodes.kernel.uverbs.rings import MMAP_INFO
from nodes.kernel.uverbs.sends import RingSends
from nodes.kernel.uverbs.srq_commands import Srq
from nodes.verbs.qp import QueuePair
from nodes.verbs.types import AsyncEventType, QpState, QpType, RecvWR, VerbsError, invalid, member
from wire.ib.mtu import mtu_bytes
from wire.ib.opcodes import PSN_MASK

_OTHER_TYPES = {8: "a raw packet QP", 9: "an XRC QP", 10: "an XRC QP", 0xFF: "a driver's own QP"}
_PRIVILEGED_QKEY = 1 << 31
_FIRST_LOOK, _LAST_LOOK = 100 * US, 2000 * MS
_CAPS = abi.CAPS.split(",")
# Linux takes larger values, and only so many bits of each reach the wire.
_BITS = {
    "rq_psn": PSN_MASK,
    "sq_psn": PSN_MASK,
    "dest_qp_num": PSN_MASK,
    "min_rnr_timer": 31,
    "retry_cnt": 7,
    "rnr_retry": 7,
}


class Qp(Object[QueuePair]):
    kind: ClassVar[str] = "QP"
    order = 1
    acknowledged_at = 152
    sends: RingSends
    receives: RingReceives | None = None  # with an SRQ it has none

    def __init__(self, qp: QueuePair, fields: Any, send_cq: Cq, recv_cq: Cq) -> None:
        super().__init__(qp, fields.user_handle)
        self.send_cq, self.recv_cq = send_cq, recv_cq
        self.attr = abi.QueryQpResp(sq_sig_all=fields.sq_sig_all)  # as the program has set them
        self._next_look = qp.device.env.timer("a receive for a QP in error", self._flush_receives)
        self._pause = _FIRST_LOOK

    def attach_rings(self, context: Context, depth: int) -> None:
        qp, self.services = self.engine, context.services

        def refused(error: VerbsError) -> None:
            context.services.refused("post_recv", error)
            why = f"a receive in the ring was refused: {error.strerror}"
            context.node.env.soon(lambda: qp.fail(why, AsyncEventType.QP_FATAL))

        self.sends = RingSends(context, qp, depth, self.send_cq.completions.catch_up)
        if qp.srq is None:
            sizes = qp.caps.max_recv_wr, qp.caps.max_recv_sge
            self.receives = RingReceives(context.shared, *sizes, self._post_recv, refused)
            qp.refill = self.refill

    def _post_recv(self, wr: RecvWR) -> None:
        if self.engine.device.strict:  # there a receive keeps its slot until it has been polled
            self.recv_cq.completions.catch_up()
        self.engine.post_recv(wr)

    def pull_receives(self) -> Refusal | None:
        if self.engine.state is QpState.ERR:
            self.refill()
        elif self.receives:
            return self.receives.pull_or_refuse()
        return None

    def room_for_receives(self) -> int:
        """At least so many would be taken."""
        if not self.receives or self.engine.state is QpState.ERR:
            return 0
        return self.receives.room - len(self.recv_cq.completions)

    def refill(self) -> None:
        if self.receives and self.engine.state is QpState.ERR:
            self._pause = _FIRST_LOOK
            self._flush_receives()
        elif self.receives:
            self.receives.take_one()

    def _flush_receives(self) -> None:
        """A program drains a QP in error by posting one more receive, and no call tells of that.

        Virtual time does see the call. There the looks come to an end, so that a run can stall.
        """
        if self.receives and self.engine.state is QpState.ERR:
            self.receives.flush()
            if self._pause < _LAST_LOOK:
                self._next_look.start(self._pause)
                self._pause *= 2
            elif not self.services.scheduler.virtual:
                self._next_look.start(_LAST_LOOK)

    def destroy(self) -> None:
        self._next_look.stop()
        self.engine.destroy()
        for ring in (self.sends, self.receives):
            if ring:
                ring.close()


def _sizes(context: Context, fields: Any) -> dict[str, Any]:
    limits = context.device.adapter
    sizes = {name: getattr(fields, name) for name in _CAPS}
    if fields.is_srq:
        sizes.update(max_recv_wr=0, max_recv_sge=0)
    for name in ("max_send_wr", "max_recv_wr"):
        sizes[name] = granted(context, sizes[name], limits.max_qp_wr)
    entries, inline = fields.max_send_sge, fields.max_inline_data
    fits = entries <= limits.max_sge and inline <= limits.max_inline_data
    if fits and not limits.strict:  # they share one place in a slot, and programs rely on that
        room = max(entries * SGE.size, inline)
        sizes["max_send_sge"] = min(room // SGE.size, limits.max_sge)
        sizes["max_inline_data"] = min(room, limits.max_inline_data)
    return sizes


def create_qp(request: Request) -> tuple[Any, bytes]:
    context, fields = request.context, request.fields
    request.require_room(2 * MMAP_INFO.size)
    if fields.qp_type in _OTHER_TYPES:
        raise context.services.unsupported(_OTHER_TYPES[fields.qp_type])
    send_cq, sizes = context.get(Cq, fields.send_cq_handle), _sizes(context, fields)
    recv_cq = context.get(Cq, fields.recv_cq_handle)
    engine = context.get(Pd, fields.pd_handle).engine.create_qp(
        send_cq.engine,
        recv_cq.engine,
        member(QpType, fields.qp_type),
        sq_sig_all=bool(fields.sq_sig_all),
        srq=context.get(Srq, fields.srq_handle).engine if fields.is_srq else None,
        **sizes,
    )
    qp = Qp(engine, fields, send_cq, recv_cq)
    try:
        qp.attach_rings(context, fields.max_send_wr)
    except OSError:
        engine.destroy()
        raise
    context.place(request.call, qp)
    for cq in (send_cq, recv_cq):
        cq.fix_provider(request.call)
    handles = qp.user_handle, send_cq.user_handle
    if provider_fixes.fix_qp(context.services.note, request.call, *handles):
        qp.sends.expect_builders()
    rings = (qp.receives.mmap_info if qp.receives else bytes(MMAP_INFO.size)) + qp.sends.mmap_info
    return abi.CreateQpResp(qp_handle=context.add(qp), qpn=engine.qp_num, **sizes), rings


def create_qp_ex(request: Request) -> Any:
    if request.fields.comp_mask or request.fields.create_flags:
        raise request.context.services.unsupported("create_qp with flags or an indirection table")
    base, rings = create_qp(request)
    return abi.ExCreateQpResp(base=base), rings


def _attributes(context: Context, fields: Any, mask: int) -> dict[str, Any]:
    """The keywords for `QueuePair.modify`."""
    given = {name: getattr(fields, name) for bit, name in FIELDS.items() if mask & bit}
    attributes = {name: value & _BITS.get(name, -1) for name, value in given.items()}
    check_port(attributes.pop("port_num", 1))
    if attributes.pop("pkey_index", 0):
        raise invalid("the port has one P_Key, whose index is 0")
    if attributes.get("qkey", 0) & _PRIVILEGED_QKEY and os.geteuid():
        raise VerbsError(errno.EPERM, "only root may set a Q_Key whose top bit is 1")
    if mask & Mask.ACCESS_FLAGS:
        attributes["access"] = attributes.pop("qp_access_flags")
    if mask & Mask.PATH_MTU:
        if (mtu := mtu_bytes(fields.path_mtu)) is None:
            raise invalid(f"{fields.path_mtu} is not one of IBV_MTU_256 to IBV_MTU_4096")
        attributes["path_mtu"] = mtu
    if mask & Mask.AV:
        attributes["ah"] = path_of(context, fields.dest)
    if mask & Mask.ALT_PATH:
        if not context.adapter.is_infiniband:
            raise invalid("only InfiniBand has alternate paths")
        attributes["alt_ah"] = path_of(context, fields.alt_dest)
    if mask & Mask.EN_SQD_ASYNC_NOTIFY:
        attributes["en_sqd_async_notify"] = bool(fields.en_sqd_async_notify)
    return attributes


def modify_qp(request: Request) -> None:
    context, fields = request.context, request.fields
    qp, mask = context.get(Qp, fields.qp_handle), fields.attr_mask
    engine = qp.engine
    state = member(QpState, fields.qp_state) if mask & Mask.STATE else engine.state
    if context.adapter.is_iwarp:
        _modify_iwarp(engine, fields, state)
    else:
        assumed = member(QpState, fields.cur_qp_state) if mask & Mask.CUR_STATE else engine.state
        check_mask(engine, assumed, state, mask)
        engine.modify(state, **_attributes(context, fields, mask))
    if state is QpState.RESET:
        qp.attr = abi.QueryQpResp(sq_sig_all=qp.attr.sq_sig_all)
        for ring in (qp.sends, qp.receives):
            if ring:
                ring.discard()
    for bit, name in (*FIELDS.items(), (Mask.AV, "dest"), (Mask.ALT_PATH, "alt_dest")):
        if mask & bit:
            setattr(qp.attr, name, getattr(fields, name))


def _modify_iwarp(qp: QueuePair, fields: Any, state: QpState) -> None:
    """iWARP's drivers check no mask, and heed only the state and the access flags."""
    if state is QpState.SQD:
        return  # librdmacm's way to say "closing", which its disconnect then does
    if fields.attr_mask & Mask.STATE and (state != qp.state or state is QpState.INIT):
        going_up = state in (QpState.INIT, QpState.RTR)
        if going_up and qp.state is QpState.RESET and state is QpState.RTR:
            qp.modify(QpState.INIT)
        has_access = going_up and fields.attr_mask & Mask.ACCESS_FLAGS
        qp.modify(state, **({"access": fields.qp_access_flags} if has_access else {}))


def query_qp(request: Request) -> Any:
    qp = request.context.get(Qp, request.fields.handle)
    engine, attr = qp.engine, qp.attr
    attr.qp_state = attr.cur_qp_state = engine.state
    attr.sq_draining = engine.attr.sq_draining
    for name in _CAPS:
        setattr(attr, name, getattr(engine.caps, name))
    if request.context.adapter.is_iwarp:  # there the connection sets them
        attr.max_rd_atomic = engine.attr.max_rd_atomic
        attr.max_dest_rd_atomic = engine.attr.max_dest_rd_atomic
    return attr


def destroy_qp(request: Request) -> Any:
    context, handle = request.context, request.fields.handle
    if (engine := context.get(Qp, handle).engine).groups:
        raise busy(f"{engine} is still attached to a multicast group; detach it first")
    qp = context.destroy(Qp, handle)
    return abi.EventsReported(events_reported=context.withdraw_events(request.call, qp))


def attach_mcast(request: Request) -> None:
    fields = request.fields
    request.context.get(Qp, fields.qp_handle).engine.attach_mcast(bytes(fields.gid), fields.mlid)


def detach_mcast(request: Request) -> None:
    fields = request.fields
    request.context.get(Qp, fields.qp_handle).engine.detach_mcast(bytes(fields.gid), fields.mlid)


COMMANDS: dict[int, Command] = {
    24: Command("create_qp", create_qp, abi.CreateQp, abi.CreateQpResp),
    abi.EXTENDED | 24: Command("create_qp_ex", create_qp_ex, abi.ExCreateQp, abi.ExCreateQpResp),
    25: Command("query_qp", query_qp, abi.HandleWithResponse, abi.QueryQpResp, only_looks=True),
    26: Command("modify_qp", modify_qp, abi.ModifyQp),
    27: Command(
        "destroy_qp", destroy_qp, abi.HandleWithResponse, abi.EventsReported, destroys=True
    ),
    30: Command("attach_mcast", attach_mcast, abi.Mcast),
    31: Command("detach_mcast", detach_mcast, abi.Mcast, destroys=True),
}
