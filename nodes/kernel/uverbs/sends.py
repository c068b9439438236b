"""Send requests as the rxe provider lays them out in its ring."""

import errno
import struct
from collections import deque

from nodes.base.timers import Callback
from nodes.kernel.layout import swap
from nodes.kernel.uverbs.context import Context
from nodes.kernel.uverbs.memory_commands import Ah
from nodes.kernel.uverbs.receives import SGE
from nodes.kernel.uverbs.rings import Ring
from nodes.verbs.errors import Failure
from nodes.verbs.qp import QueuePair
from nodes.verbs.types import (
    Flush,
    InjectedError,
    MwBind,
    Opcode,
    QpType,
    SendFlags,
    SendWR,
    Sge,
    VerbsError,
    invalid,
)

# wr_id, a spare word, opcode, flags, immediate data, and 32 bytes that depend on the opcode
SEND_WR = struct.Struct("QIIII32s")
_DMA = struct.Struct("I8xI")  # the length and num_sge of rxe_send_wqe.dma
_DMA_AT, WQE_SIZE = 184, 208
_MARK_AT = 160  # rxe_send_wqe.mask, which an ibv_wr_* builder clears and ibv_post_send leaves alone
_RDMA, _ATOMIC, _BIND = struct.Struct("QI"), struct.Struct("QQQI"), struct.Struct("QQIIII")
_FLUSH = struct.Struct("QIIBB")
_RING_UD = struct.Struct("II4xI")
_OPCODES = {opcode.value: opcode for opcode in Opcode}
_ATOMICS = Opcode.ATOMIC_CMP_AND_SWP, Opcode.ATOMIC_FETCH_AND_ADD
_IMMEDIATES = Opcode.SEND_WITH_IMM, Opcode.RDMA_WRITE_WITH_IMM
_INVALIDATING = Opcode.LOCAL_INV, Opcode.SEND_WITH_INV
INLINE = SendFlags.INLINE.value
_KNOWN_FLAGS = 0xF
_SHALLOW = 8  # a shorter queue is full after a post or two, and that says nothing
_TAKE_INLINE = frozenset((0, 1, 2, 3, 9, Opcode.ATOMIC_WRITE.value))
_SCATTER = frozenset(opcode.value for opcode in (Opcode.RDMA_READ, *_ATOMICS))
_UD = QpType.UD
_WRITE, _READ, _SEND = Opcode.RDMA_WRITE, Opcode.RDMA_READ, Opcode.SEND


def work_request(
    context: Context, qp: QueuePair, head: tuple[int, int, int, int, int, bytes], sges: list[Sge]
) -> SendWR:
    wr_id, _, number, flags, extra, rest = head
    opcode = _OPCODES.get(number)
    if opcode is None:
        raise invalid(f"{number} is no opcode of a work request")
    wr = SendWR(wr_id, opcode, sges, flags & _KNOWN_FLAGS & ~INLINE)
    if qp.qp_type is _UD:
        qpn, wr.remote_qkey, handle = _RING_UD.unpack_from(rest)
        wr.ah, wr.remote_qpn = context.get(Ah, handle).engine, qpn & 0xFFFFFF
    elif opcode is _SEND:
        return wr
    elif opcode is _WRITE or opcode is _READ:
        wr.remote_addr, wr.rkey = _RDMA.unpack_from(rest)
        return wr
    elif opcode in _ATOMICS:
        wr.remote_addr, wr.compare_add, wr.swap, wr.rkey = _ATOMIC.unpack_from(rest)
    elif opcode is Opcode.BIND_MW:
        address, length, lkey, window, wr.rkey, access = _BIND.unpack_from(rest)
        wr.bind = MwBind(window, Sge(address, length, lkey), access)
    elif opcode is Opcode.FLUSH:
        wr.remote_addr, length, wr.rkey, kind, level = _FLUSH.unpack_from(rest)
        wr.flush, wr.sg_list = Flush(length, kind, level), ()
    elif opcode in (Opcode.RDMA_WRITE_WITH_IMM, Opcode.ATOMIC_WRITE):
        wr.remote_addr, wr.rkey = _RDMA.unpack_from(rest)
    if opcode in _IMMEDIATES:
        wr.imm_data = swap(extra, 4)
    elif opcode in _INVALIDATING:
        wr.invalidate_rkey = extra
    return wr


class RingSends:
    def __init__(self, context: Context, qp: QueuePair, depth: int, see_polls: Callback) -> None:
        """`depth` is what the program asked for, before it was rounded up."""
        caps = qp.caps
        self._context = context
        self._qp, self._see_polls = qp, see_polls
        self._room = max(caps.max_send_sge * SGE.size, caps.max_inline_data, 8)
        self._ring = Ring(context.shared, caps.max_send_wr, WQE_SIZE + self._room)
        self._depth = max(depth, _SHALLOW)
        self._next = 0
        self._has_builders = False
        self._outstanding: deque[int] = deque()  # the slots of the requests that the QP holds
        qp.on_send_done = self._done

    @property
    def mmap_info(self) -> bytes:
        return self._ring.mmap_info

    def expect_builders(self) -> None:
        """For a QP that has the ibv_wr_* calls, before its first request."""
        self._has_builders = True
        for slot in range(self._ring.mask + 1):
            self._ring.memory[self._ring.at(slot) + _MARK_AT] = 1

    def _is_inline(self, start: int, flags: int, length: int, count: int) -> bool:
        """With ibv_post_send the flag decides, and with ibv_wr_* the setter does."""
        memory, built = self._ring.memory, False
        if self._has_builders:
            built, memory[start + _MARK_AT] = not memory[start + _MARK_AT], 1
        if not count:
            return length > 0
        if built and flags & INLINE:  # unless the mark went with a batch that was aborted
            lengths = [sge.length for sge in self._entries(start, count)]
            # Older providers add up the first entry's length for each.
            return length not in (sum(lengths), count * sum(lengths[:1]))
        return bool(flags & INLINE)

    def _entries(self, start: int, count: int) -> list[Sge]:
        start, size = start + WQE_SIZE, min(count * SGE.size, self._room & -SGE.size)
        return [Sge(*entry) for entry in SGE.iter_unpack(self._ring.memory[start : start + size])]

    def fits(self) -> bool:
        """Whether the QP would take all that is new in the ring."""
        return not self._excess(self._ring.producer)

    def _excess(self, end: int) -> int:
        """`end` must be read first, since the program may poll and then post at any moment."""
        if (new := end - self._next & self._ring.mask) > self._qp.free_send_slots:
            self._see_polls()
        return max(new - self._qp.free_send_slots, 0)

    def has_room(self) -> bool:
        """Whether the program has fewer requests outstanding than it said it would have."""
        ring = self._ring
        end = ring.producer
        under = len(self._outstanding) + (end - self._next & ring.mask) < self._depth
        return under and not self._excess(end)

    def is_streaming(self) -> bool:
        return len(self._outstanding) >= _SHALLOW

    def _done(self) -> None:
        self._outstanding.popleft()
        self._free()

    def _free(self) -> None:
        self._ring.consumer = self._outstanding[0] if self._outstanding else self._next

    def pull_what_fits(self) -> None:
        """For after a doorbell's answer. What is too much has a doorbell of its own to come."""
        end = self._ring.producer
        self._pull(end - self._excess(end) & self._ring.mask)

    def pull(self) -> None:
        """Posts what is new in the ring. If the QP refuses one, the rest are dropped with it."""
        self._excess(end := self._ring.producer)
        self._pull(end)

    def _pull(self, end: int) -> None:
        ring = self._ring
        while self._next != end:
            slot, self._next = self._next, (self._next + 1) & ring.mask
            self._outstanding.append(slot)
            try:
                self._post(ring.at(slot))
            except VerbsError:
                self._outstanding.pop()
                self.discard()
                raise

    def discard(self) -> None:
        self._next = self._ring.producer
        self._free()

    def _post(self, start: int) -> None:
        memory, qp = self._ring.memory, self._qp
        head = SEND_WR.unpack_from(memory, start)
        length, count = _DMA.unpack_from(memory, start + _DMA_AT)
        opcode, payload = head[2], None
        inline = self._is_inline(start, head[3], length, count)
        try:
            if inline and opcode in _SCATTER:
                raise invalid("a READ or an atomic needs a buffer, so it cannot be inline")
            if inline and opcode in _TAKE_INLINE:
                size, sges, start = length, [], start + WQE_SIZE
                payload = memory[start : start + min(size, self._room)]
            else:
                size, sges = count * SGE.size, self._entries(start, count)
            if size > self._room:
                raise invalid("the request does not fit its slot in the ring")
            qp.post_send(work_request(self._context, qp, head, sges), payload=payload)
        except VerbsError as error:
            if isinstance(error, InjectedError) or error.errno == errno.ENOMEM:
                raise
            # The program has been told that it was posted, so it hears through a completion.
            failed = SendWR(head[0], _OPCODES.get(opcode, _SEND))
            qp.post_failing(failed, Failure.MALFORMED_REQUEST.send, str(error.strerror))

    def close(self) -> None:
        self._ring.close()
