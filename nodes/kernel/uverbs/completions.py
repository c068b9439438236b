"""The shared ring in which a CQ's completions wait for the program."""

import struct
from itertools import compress

from nodes.base.timers import Callback
from nodes.kernel.descriptors import SharedFile
from nodes.kernel.layout import swap
from nodes.kernel.sysfs import PORT
from nodes.kernel.uverbs.rings import Ring
from nodes.verbs.queues.cq import CompletionQueue
from nodes.verbs.types import WorkCompletion

_WC = struct.Struct("Q8IHHBBBx")
_QP_NUM = 6  # its place among those fields
_GRH, _WITH_IMM, _WITH_INV = 1, 2, 8
# On RoCE, mlx5 gives a datagram's kind in place of its service level. UCX finds the GID by that.
_IN_UDP, _IPV6, _IPV4 = 8, 1, 2


def pack(wc: WorkCompletion) -> bytes:
    flags, extra, lid, sl = _GRH if wc.grh else 0, 0, 0, 0
    if wc.imm_data is not None:
        flags, extra = flags | _WITH_IMM, swap(wc.imm_data, 4)
    elif wc.invalidated_rkey is not None:
        flags, extra = flags | _WITH_INV, wc.invalidated_rkey
    if wc.ah:
        lid, sl = wc.ah.lid, wc.ah.sl
        if not lid:  # RoCE
            sl = _IN_UDP | (_IPV6 if wc.ah.ends or ":" in wc.ah.address else _IPV4)
    return _WC.pack(
        wc.wr_id, wc.status, wc.opcode, 0, wc.byte_len, extra, wc.qp_num, wc.src_qp, flags,
        0, lid, sl, 0, PORT,
    )  # fmt: skip


class RingCompletions:
    def __init__(self, cq: CompletionQueue, on_push: Callback, shared: SharedFile) -> None:
        self._cq = cq
        self._on_push = on_push
        self._shared = shared
        self._ring = Ring(shared, cq.cqe, _WC.size)
        self._next = self._count = 0  # `_count` is as of the last look at the ring

    @property
    def mmap_info(self) -> bytes:
        return self._ring.mmap_info

    def __len__(self) -> int:
        self.catch_up()
        return self._count

    def catch_up(self) -> None:
        """Tells the CQ what the program has polled since the last look."""
        left = (self._next - self._ring.consumer) & self._ring.mask
        if left < self._count:
            polled, self._count = self._count - left, left
            self._cq.note_polled(polled)

    def unpoll(self) -> None:
        """Puts back what the program has polled since the last look."""
        self._ring.consumer = (self._next - self._count) & self._ring.mask

    def push(self, wc: WorkCompletion) -> bool:
        self.catch_up()
        if self._count >= self._cq.cqe:
            return False
        self._append(pack(wc))
        if placement := self._cq.device.placement:
            placement.once_landed(self._show)
        else:
            self._show()
        return True

    def _show(self) -> None:
        if not self._cq.destroyed:
            self._ring.producer = self._next
            self._on_push()

    def _append(self, entry: bytes) -> None:
        ring = self._ring
        start = ring.at(self._next)
        ring.memory[start : start + _WC.size] = entry
        self._next = (self._next + 1) & ring.mask
        self._count += 1

    def _unpolled(self) -> list[bytes]:
        ring, first = self._ring, self._next - len(self)
        starts = (ring.at(index & ring.mask) for index in range(first, self._next))
        return [ring.memory[start : start + _WC.size] for start in starts]

    def sift(self, qp_num: int) -> list[bool]:
        entries = self._unpolled()
        stays = [_WC.unpack(entry)[_QP_NUM] != qp_num for entry in entries]
        if not all(stays):
            self._ring.producer = self._next = (self._next - len(entries)) & self._ring.mask
            self._count = 0
            for entry in compress(entries, stays):
                self._append(entry)
            self._ring.producer = self._next
        return stays

    def resized(self) -> None:
        old, entries = self._ring, self._unpolled()
        self._ring, self._next, self._count = Ring(self._shared, self._cq.cqe, _WC.size), 0, 0
        for entry in entries:
            self._append(entry)
        self._ring.producer = self._next
        old.close()

    def close(self) -> None:
        self._ring.close()
