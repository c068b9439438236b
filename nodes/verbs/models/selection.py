"""Chooses a node's kind of receive queue, and can check the completions that it gives."""

from collections import deque
from collections.abc import Callable

from nodes.base.env import Env
from nodes.verbs.models.mthca import FetchedWqe, Ring, wqe_stride
from nodes.verbs.queues.cq import CompletionQueue
from nodes.verbs.queues.receive import FifoQueue, ReceiveQueue
from nodes.verbs.settings import AdapterSettings
from nodes.verbs.types import RecvWR, WorkCompletion


class CheckedQueue:
    """Receives must complete in the order of posting. Reports the first that does not."""

    def __init__(self, env: Env, queue: ReceiveQueue, slots: int, stride: int) -> None:
        self._env = env
        self._queue = queue
        self._slots, self._stride = slots, stride
        self._posted: deque[RecvWR] = deque()
        self._completed = 0
        self._reported = False

    def __len__(self) -> int:
        return len(self._queue)

    def post(self, wr: RecvWR) -> None:
        self._posted.append(wr)
        self._queue.post(wr)

    def take(self) -> RecvWR | None:
        return self._queue.take()

    def complete(self, slot: RecvWR, wc: WorkCompletion, cq: CompletionQueue) -> bool:
        pushed = self._queue.complete(slot, wc, cq)
        due = self._posted.popleft()
        expected = self._completed % self._slots * self._stride
        actual = slot.address if isinstance(slot, FetchedWqe) else expected
        self._completed += 1
        if (actual, wc.wr_id) != (expected, due.wr_id) and not self._reported:
            self._reported = True
            self._env.counters["bad_completions"] += 1
            self._env.log(
                "checker",
                "bad-completion",
                qp=wc.qp_num,
                expected_address=expected,
                actual_address=actual,
                why=(
                    f"receive completion {self._completed} names the WQE at {actual:#x} "
                    f"(wr_id {wc.wr_id}), where {expected:#x} (wr_id {due.wr_id}) was due"
                ),
                remedy="set adapter.prelink = true",
            )
        return pushed


def receive_queues(settings: AdapterSettings, env: Env) -> Callable[[int, int], ReceiveQueue]:
    def create(max_wr: int, max_sge: int) -> ReceiveQueue:
        queue: ReceiveQueue = FifoQueue(max_wr, max_sge)
        slots = max_wr
        if settings.model != "generic":
            memfree = settings.model == "memfree"
            queue = ring = Ring(max_wr, max_sge, memfree=memfree, prelink=settings.prelink)
            slots = ring.slots
        if settings.check_completions:
            return CheckedQueue(env, queue, slots, wqe_stride(max_sge))
        return queue

    return create
