"""Receive queues."""

from collections import deque
from typing import Protocol

from nodes.verbs.queues.cq import CompletionQueue
from nodes.verbs.types import RecvWR, WorkCompletion


class ReceiveQueue(Protocol):
    """The adapter takes slots and completes them; the queue knows each slot's wr_id."""

    def __len__(self) -> int:
        """How many receives count against the queue's size."""

    def post(self, wr: RecvWR) -> None: ...

    def take(self) -> RecvWR | None:
        """The slot that the next message fills."""

    def complete(self, slot: RecvWR, wc: WorkCompletion, cq: CompletionQueue) -> bool:
        """Gives `wc` its wr_id and pushes it."""


class FifoQueue:
    __slots__ = ("_posted",)

    def __init__(self, max_wr: int, max_sge: int) -> None:
        self._posted: deque[RecvWR] = deque()

    def __len__(self) -> int:
        return len(self._posted)

    def post(self, wr: RecvWR) -> None:
        self._posted.append(wr)

    def take(self) -> RecvWR | None:
        return self._posted.popleft() if self._posted else None

    def complete(self, slot: RecvWR, wc: WorkCompletion, cq: CompletionQueue) -> bool:
        wc.wr_id = slot.wr_id
        return cq.push(wc)
