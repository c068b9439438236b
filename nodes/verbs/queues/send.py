"""Send requests: what each opcode needs, and the checks that are made as one is posted."""

from __future__ import annotations

from operator import index
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from nodes.verbs.errors import Failure
from nodes.verbs.memory import AccessDenied, MemoryFault
from nodes.verbs.memory.scatter import NO_MEMORY, Scatter
from nodes.verbs.memory.window import MemoryWindow
from nodes.verbs.types import (
    MAX_MESSAGE,
    Flush,
    MwBind,
    Opcode,
    SendFlags,
    SendWR,
    WcOpcode,
    WcStatus,
    check_range,
    copy_of,
    invalid,
)
from wire.buffer import Buffer

if TYPE_CHECKING:
    from nodes.verbs.qp import QueuePair

WC_OPCODES = {
    Opcode.RDMA_WRITE: WcOpcode.RDMA_WRITE,
    Opcode.RDMA_WRITE_WITH_IMM: WcOpcode.RDMA_WRITE,
    Opcode.SEND: WcOpcode.SEND,
    Opcode.SEND_WITH_IMM: WcOpcode.SEND,
    Opcode.SEND_WITH_INV: WcOpcode.SEND,
    Opcode.RDMA_READ: WcOpcode.RDMA_READ,
    Opcode.ATOMIC_CMP_AND_SWP: WcOpcode.COMP_SWAP,
    Opcode.ATOMIC_FETCH_AND_ADD: WcOpcode.FETCH_ADD,
    Opcode.LOCAL_INV: WcOpcode.LOCAL_INV,
    Opcode.BIND_MW: WcOpcode.BIND_MW,
    Opcode.FLUSH: WcOpcode.FLUSH,
    Opcode.ATOMIC_WRITE: WcOpcode.ATOMIC_WRITE,
}
_ATOMICS = frozenset({Opcode.ATOMIC_CMP_AND_SWP, Opcode.ATOMIC_FETCH_AND_ADD})
BRINGS_DATA = _ATOMICS | {Opcode.RDMA_READ}
_FETCHES = BRINGS_DATA | {Opcode.FLUSH, Opcode.ATOMIC_WRITE}
_LOCAL = frozenset({Opcode.LOCAL_INV, Opcode.BIND_MW})
_PARTICULAR = frozenset({Opcode.FLUSH, Opcode.ATOMIC_WRITE, Opcode.BIND_MW})
_NUMBERS = (
    "rkey", "imm_data", "invalidate_rkey", "remote_qkey", "remote_qpn",
    "remote_addr", "compare_add", "swap",
)  # fmt: skip
# Plain names for the data path, where looking up an enum member costs as much as a call.
_INLINE = SendFlags.INLINE.value
_READ = Opcode.RDMA_READ
_ATOMIC_WRITE = Opcode.ATOMIC_WRITE
_SUCCESS = WcStatus.SUCCESS


class SendWqe:
    """A posted send request. A status other than SUCCESS means that it fails, unsent, in its turn.

    `start`, `end` and `finished` are the transport's: where the request lies in its sequence space,
    and whether it only waits for those before it to complete.
    """

    def __init__(self, wr: SendWR, flags: int) -> None:
        self.wr = wr
        self.flags = flags
        self.fetches = wr.opcode in _FETCHES  # it awaits a response of its own, not just an ACK
        self.sends = wr.opcode not in _LOCAL  # if not, `QueuePair.settle` decides it in its turn
        self.memory = NO_MEMORY
        self.status: WcStatus = _SUCCESS
        self.why = ""
        self.start = self.end = 0
        self.finished = False

    def spoil(self, status: WcStatus, why: str) -> None:
        self.status, self.why, self.sends = status, why, False

    def lose_memory(self, fault: MemoryFault | None = None) -> None:
        why = f"its memory is out of reach: {fault}" if fault else "its region went away"
        self.spoil(Failure.LOCAL_PROTECTION.send, why)


def admit_send(qp: QueuePair, wr: SendWR | Any, flags: int, data: Buffer | None) -> SendWqe:
    """Raises VerbsError for what a provider refuses. What only an adapter finds spoils the WQE."""
    opcode, sg_list = wr.opcode, wr.sg_list
    flags |= int(wr.flags)
    if len(sg_list) > qp.caps.max_send_sge:
        raise invalid(f"{len(sg_list)} entries exceed max_send_sge of {qp.caps.max_send_sge}")
    if opcode not in WC_OPCODES:
        raise invalid(f"{opcode!r} is not an Opcode")
    narrow = wr.rkey | wr.imm_data | wr.invalidate_rkey | wr.remote_qkey | wr.remote_qpn << 8
    wide = wr.remote_addr | wr.compare_add | wr.swap
    if type(narrow) is not int or type(wide) is not int:  # numpy's, say
        wr = replace(wr, **{name: index(getattr(wr, name)) for name in _NUMBERS})
    if narrow >> 32 or wide >> 64:
        raise invalid(f"a field of {wr} is negative or too large for its header")
    payload = None if data is None else copy_of("payload", data)
    if payload is not None:
        flags |= _INLINE
    if flags & _INLINE:
        _check_inline(qp, opcode, _length(wr, payload))
    if opcode in _PARTICULAR:
        _check_particular(wr, payload)
    elif opcode == _READ and len(sg_list) > (most := qp.device.adapter.max_sge_rd):
        raise invalid(f"{len(sg_list)} entries exceed adapter.max_sge_rd of {most}")
    qp.transport.check(wr)
    # A copy, since a program may reuse its work request, as it may in C.
    wqe = SendWqe(replace(wr), flags)
    if payload is not None:
        wqe.memory = Scatter.holding(payload)
        return wqe
    try:
        memory = qp.pd.local(sg_list, opcode in BRINGS_DATA)
    except AccessDenied as denied:
        if opcode not in BRINGS_DATA:
            wqe.spoil(Failure.LOCAL_PROTECTION.send, str(denied))
            return wqe
        # An adapter looks at the target when the response comes, so the responder acts first.
        memory = Scatter.denied(_length(wr, None), str(denied))
    if not 0 <= memory.length <= MAX_MESSAGE:
        why = f"{memory.length} bytes do not fit a message, which holds up to 2 GiB"
        wqe.spoil(Failure.LOCAL_LENGTH.send, why)
    elif opcode in _ATOMICS and memory.length != 8:
        why = f"an atomic needs 8 bytes to put its result in, not {memory.length}"
        wqe.spoil(Failure.LOCAL_LENGTH.send, why)
    elif flags & _INLINE or opcode == _ATOMIC_WRITE:
        try:
            wqe.memory = Scatter.holding(bytes(memory.read(0, memory.length)))
        except MemoryFault as fault:
            wqe.lose_memory(fault)
    else:
        wqe.memory = memory
    return wqe


def _length(wr: SendWR, payload: bytes | None) -> int:
    return sum(index(sge.length) for sge in wr.sg_list) if payload is None else len(payload)


def _check_inline(qp: QueuePair, opcode: Opcode, length: int) -> None:
    if opcode in BRINGS_DATA:
        raise invalid("only SEND and RDMA_WRITE can be inline")
    if length > qp.caps.max_inline_data and opcode != _ATOMIC_WRITE:
        raise invalid(f"{length} bytes exceed max_inline_data of {qp.caps.max_inline_data}")


def _check_particular(wr: Any, payload: bytes | None) -> None:
    if wr.opcode == _ATOMIC_WRITE:
        if _length(wr, payload) != 8:
            raise invalid("an ATOMIC_WRITE carries 8 bytes")
    elif wr.opcode == Opcode.FLUSH:
        if not isinstance(wr.flush, Flush) or _length(wr, payload):
            raise invalid("a FLUSH needs flush=Flush(length), and carries no data")
        check_range("the length of a FLUSH", wr.flush.length, 0, 0xFFFFFFFF)
        check_range("the type of a FLUSH", wr.flush.type, 0, 0xF)
        check_range("the level of a FLUSH", wr.flush.level, 0, 3)
    else:
        _check_bind(wr.bind)


def _check_bind(bind: MwBind | None) -> None:
    if not (isinstance(bind, MwBind) and isinstance(bind.window, MemoryWindow | int)):
        raise invalid("a BIND_MW needs bind=MwBind(window, mr.sge(), access)")
    if (bind.range.addr | bind.range.length) >> 64 or (bind.range.lkey | bind.access) >> 32:
        raise invalid(f"a field of {bind} is negative or too large")
