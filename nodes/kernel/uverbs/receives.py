"""Receives that a program puts in a shared ring, with no call to tell the node of them."""

import struct
from collections.abc import Callable

from nodes.kernel.descriptors import SharedFile
from nodes.kernel.uverbs.rings import Ring
from nodes.verbs.types import RecvWR, Sge, VerbsError, invalid

SGE = struct.Struct("QII")
_WQE = struct.Struct("Q20xI8x")  # wr_id and dma.num_sge, up to the entries
Refusal = tuple[int, VerbsError]
"""How many receives of a post were taken, and why the next was not."""


class RingReceives:
    def __init__(
        self,
        shared: SharedFile,
        capacity: int,
        max_sge: int,
        post: Callable[[RecvWR], None],
        on_error: Callable[[VerbsError], None],
    ) -> None:
        self._shared = shared
        self._capacity, self._max_sge = capacity, max_sge
        self._post = post
        self._on_error = on_error
        self._ring = Ring(shared, capacity, _WQE.size + max_sge * SGE.size)
        self._next = 0
        self._posted = 0  # of the ring's entries, those that the engine has and has not yet used
        self._free()

    @property
    def mmap_info(self) -> bytes:
        return self._ring.mmap_info

    @property
    def room(self) -> int:
        return self._capacity - self._posted

    def pull(self) -> None:
        """Posts what is new in the ring."""
        end = self._ring.producer
        while self._next != end and self._posted < self._capacity:
            try:
                self._post_next()
            except VerbsError as error:
                self._on_error(error)

    def pull_or_refuse(self) -> Refusal | None:
        """As `pull`, for a post that has yet to return. A refused one goes back, with the rest."""
        ring, taken = self._ring, 0
        while (slot := self._next) != ring.producer:
            try:
                self._post_next()
            except VerbsError as error:
                ring.producer = self._next = slot
                return taken, error
            taken += 1
        return None

    def _post_next(self) -> None:
        ring = self._ring
        start = ring.at(self._next)
        self._next = (self._next + 1) & ring.mask
        wr_id, count = _WQE.unpack_from(ring.memory, start)
        start += _WQE.size
        if count > self._max_sge:
            raise invalid(f"a receive in the ring has {count} entries")
        entries = SGE.iter_unpack(ring.memory[start : start + count * SGE.size])
        self._post(RecvWR(wr_id, [Sge(*entry) for entry in entries]))
        self._posted += 1

    def take_one(self) -> None:
        """The engine is about to use a receive, so its slot is free again."""
        self.pull()
        self._posted = max(self._posted - 1, 0)
        self._free()

    def _free(self) -> None:
        """Slots beyond the capacity seem taken, so that the provider refuses one too many."""
        ring = self._ring
        ring.consumer = (self._next - self._posted - (ring.mask - self._capacity)) & ring.mask

    def flush(self) -> None:
        """For a QP in the error state, which completes each receive as it is posted."""
        self._posted = 0
        self.pull()
        self.forget()

    def forget(self) -> None:
        self._posted = 0
        self._free()

    def discard(self) -> None:
        self._next = self._ring.producer
        self.forget()

    def resize(self, capacity: int) -> None:
        """Call `pull` first: the engine then has every receive, and the new slots only count."""
        old = self._ring
        self._ring, self._capacity = Ring(self._shared, capacity, old.stride), capacity
        self._ring.producer = self._next = self._posted
        self._free()
        old.close()

    def close(self) -> None:
        self._ring.close()
