"""Atomics, ATOMIC WRITE and FLUSH: requests of one packet, whose answer is saved for duplicates."""

import sys

from nodes.ib.headers import BTH_SIZE, FETH_SIZE, Headers, Incoming
from nodes.ib.placement import out_of_reach, remote_memory
from nodes.verbs.errors import Failure, Refusal
from nodes.verbs.memory import MemoryFault
from nodes.verbs.memory.scatter import Scatter
from nodes.verbs.qp import QueuePair
from nodes.verbs.types import Access
from wire.ib.opcodes import Op, Operation

_WHOLE_REGION = 1  # a FLUSH's selectivity
_PLACEMENTS = {
    1: Access.FLUSH_GLOBAL,
    2: Access.FLUSH_PERSISTENT,
    3: Access.FLUSH_GLOBAL | Access.FLUSH_PERSISTENT,
}


def carry_out(qp: QueuePair, headers: Headers, packet: Incoming) -> tuple[Op, bytes]:
    """Gives the answer's opcode, and what follows its AETH. Raises Refusal."""
    try:
        if packet.info.operation is Operation.ATOMIC:
            return Op.ATOMIC_ACK, headers.atomic_ack(_atomic(qp, headers, packet))
        if packet.info.operation is Operation.ATOMIC_WRITE:
            _atomic_write(qp, headers, packet)
        else:
            _flush(qp, headers, packet)
    except MemoryFault as fault:
        raise out_of_reach(fault, remote=True) from None
    return Op.READ_RESPONSE_ONLY, b""


def _word(qp: QueuePair, rkey: int, va: int, right: int) -> Scatter:
    if va % 8:  # before the key, as on adapters
        raise Refusal(Failure.INVALID_REQUEST, f"an atomic at {va:#x} is not 8-byte aligned")
    return remote_memory(qp, rkey, va, 8, right)


def _atomic(qp: QueuePair, headers: Headers, packet: Incoming) -> int:
    va, rkey, swap_add, compare = headers.read_atomic(packet.data, BTH_SIZE)
    memory = _word(qp, rkey, va, Access.REMOTE_ATOMIC.value)
    original = int.from_bytes(memory.read(0, 8), sys.byteorder)
    if packet.data[0] == Op.FETCH_ADD:
        memory.write(0, ((original + swap_add) % (1 << 64)).to_bytes(8, sys.byteorder))
    elif original == compare:
        memory.write(0, swap_add.to_bytes(8, sys.byteorder))
    return original


def _atomic_write(qp: QueuePair, headers: Headers, packet: Incoming) -> None:
    va, rkey, length = headers.read_reth(packet.data, BTH_SIZE)
    if not length == len(packet.payload) == 8:
        why = f"an ATOMIC WRITE of {length} bytes carries {len(packet.payload)}, and both must be 8"
        raise Refusal(Failure.INVALID_REQUEST, why)
    _word(qp, rkey, va, Access.REMOTE_WRITE.value).write(0, packet.payload)


def _flush(qp: QueuePair, headers: Headers, packet: Incoming) -> None:
    """Earlier WRITEs are in memory already, so there are only the rights to check."""
    selectivity, placement = headers.read_feth(packet.data, BTH_SIZE)
    va, rkey, length = headers.read_reth(packet.data, BTH_SIZE + FETH_SIZE)
    if placement not in _PLACEMENTS or selectivity > _WHOLE_REGION:
        why = f"a FLUSH has the reserved placement {placement} or selectivity {selectivity}"
        raise Refusal(Failure.INVALID_REQUEST, why)
    if selectivity == _WHOLE_REGION:
        grant = qp.device.grant(rkey)
        va, length = grant.addr if grant else va, 1
    remote_memory(qp, rkey, va, length, _PLACEMENTS[placement].value)
