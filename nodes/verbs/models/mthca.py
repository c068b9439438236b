"""The receive queue of Mellanox's Tavor and Arbel adapters: a ring of linked WQEs.

The library writes WQEs into a ring and rings a doorbell. The adapter follows the ring's links, and
reports each WQE's address in its CQE. From that address alone the library finds the wr_id.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from nodes.verbs.queues.cq import CompletionQueue
from nodes.verbs.types import RecvWR, Sge, WorkCompletion

_SEGMENT, _SMALLEST_STRIDE = 16, 64
_UNSIGNED = 0xFFFFFFFF


def _power_of_two(least: int) -> int:
    return 1 << (max(least, 1) - 1).bit_length()


def wqe_stride(max_sge: int) -> int:
    """A WQE is one link segment, and one segment for each scatter entry."""
    return max(_power_of_two(_SEGMENT * (1 + max_sge)), _SMALLEST_STRIDE)


@dataclass(slots=True)
class _Wqe:
    link: int = 0  # the next WQE's address (NDA)
    sg_list: Sequence[Sge] = ()


class FetchedWqe(RecvWR):
    """The adapter's own copy of a WQE. It holds no wr_id."""

    address: int = 0
    link: int = 0


class Ring:
    """With `prelink`, the library links the whole ring at creation, as libmthca 1.0.5 does."""

    def __init__(self, max_wr: int, max_sge: int, *, memfree: bool, prelink: bool) -> None:
        self.stride = wqe_stride(max_sge)
        self.slots = _power_of_two(max_wr) if memfree else max(max_wr, 1)
        self._linked = memfree or prelink  # mem-free rings have always been fixed
        self._wqes = [_Wqe() for _ in range(self.slots)]
        if self._linked:
            for index, wqe in enumerate(self._wqes):
                wqe.link = (index + 1) % self.slots * self.stride
        # The library's side
        self._wr_ids = [0] * self.slots
        self._head = self._tail = 0
        self._last_completed = self.slots - 1
        # The adapter's side
        self._owed = 0  # WQEs that doorbells have announced and no message has used
        self._doorbell_address = 0
        self._prefetched: FetchedWqe | None = None

    # The library

    def __len__(self) -> int:
        return (self._head - self._tail) & _UNSIGNED

    def post(self, wr: RecvWR) -> None:
        index = self._head % self.slots
        self._wqes[index].sg_list = wr.sg_list
        if not self._linked:
            self._wqes[index].link = 0  # until its successor is posted
            self._wqes[index - 1].link = index * self.stride
        self._wr_ids[index] = wr.wr_id
        self._head += 1
        self._ring_doorbell(index * self.stride)

    def complete(self, slot: RecvWR, wc: WorkCompletion, cq: CompletionQueue) -> bool:
        assert isinstance(slot, FetchedWqe)
        index = slot.address // self.stride

        def polled() -> None:
            # Nothing checks the order, so a repeated address counts as a whole lap.
            self._tail += (index - self._last_completed) % self.slots or self.slots
            self._last_completed = index
            wc.wr_id = self._wr_ids[index]

        wc.wr_id = self._wr_ids[index]  # as things stand, for the event log
        if pushed := cq.push(wc):
            cq.on_poll(polled)
        return pushed

    # The adapter

    def _ring_doorbell(self, address: int) -> None:
        """An adapter that still has work only adds to its count, and goes on following links."""
        if not self._owed:
            self._doorbell_address = address
        self._owed += 1

    def _fetch(self, address: int) -> FetchedWqe:
        wqe = self._wqes[address // self.stride]
        return FetchedWqe(0, wqe.sg_list, address, wqe.link)

    def take(self) -> RecvWR | None:
        if not self._owed:
            return None
        taken = self._prefetched or self._fetch(self._doorbell_address)
        self._owed -= 1
        self._prefetched = self._fetch(taken.link) if self._owed else None
        return taken
