"""What UC and UD share. A request completes once it has left, and nothing is answered."""

from abc import ABC, abstractmethod
from collections import deque

from nodes.base.events import DropReason
from nodes.base.timers import US, Timer
from nodes.ib.headers import Incoming
from nodes.ib.service import Adapter
from nodes.verbs.errors import Failure, Refusal
from nodes.verbs.memory import MemoryFault
from nodes.verbs.qp import QueuePair
from nodes.verbs.queues.send import SendWqe
from wire.buffer import Buffer

# Longer than the call that posts, and too short for the peer to have told of the packet's arrival.
_FETCH_TIME, _TIMED_FETCH_TIME = 4 * US, 600
_DROP_REASONS: dict[Failure, DropReason] = {
    Failure.OUT_OF_SEQUENCE: "incomplete",
    Failure.NO_RECEIVE: "no_receive",
    Failure.INVALID_REQUEST: "invalid_request",
    Failure.SEND_TOO_LONG: "invalid_request",
    Failure.REMOTE_ACCESS: "access",
    Failure.FAULTY_RECEIVE: "operational",
}


class Unreliable(ABC):
    def __init__(self, adapter: Adapter, qp: QueuePair) -> None:
        self.qp = qp
        self._adapter = adapter
        self._psn = 0
        self._gone: deque[Timer] = deque()  # each completes a request that has left
        self._flow = adapter.port.scheduler.unacknowledged(self._pump, qp.qp_num)

    def post(self, wqe: SendWqe) -> None:
        if not self._flow.waiting:
            self._pump()

    def _pump(self) -> None:
        sends, room = self.qp.sends, self._flow.begin()
        while len(sends) > len(self._gone) and room:
            room -= self._send(sends[len(self._gone)], room)
        self._flow.end(more=len(sends) > len(self._gone))

    def _has_left(self) -> None:
        """An adapter still owns the buffer as the post returns. Only virtual time can show that."""
        device = self.qp.device
        if device.strict and device.strict.virtual:
            delay = _TIMED_FETCH_TIME if self._adapter.port.scheduler.rate else _FETCH_TIME
            self._gone.append(device.env.later(delay, "a send's completion", self._complete))
        else:
            self.qp.complete_send()

    def _complete(self) -> None:
        self._gone.popleft().stop()
        self.qp.complete_send()

    def _complete_all(self) -> None:
        while self._gone:
            self._complete()

    def _stop(self) -> None:
        self._flow.stop()
        self._complete_all()

    @abstractmethod
    def _send(self, wqe: SendWqe, most: int) -> int:
        """Sends a request's next packets, and returns how many."""

    def on_packet(self, packet: Incoming) -> None:
        try:
            self._accept(packet)
        except Refusal as refusal:
            self._refuse(refusal.failure, str(refusal), packet)

    def _refuse(self, failure: Failure, why: str, packet: Incoming) -> None:
        self.qp.drop(_DROP_REASONS[failure], why, psn=packet.psn)
        self.qp.refuse(failure, why)

    @abstractmethod
    def _accept(self, packet: Incoming) -> None: ...

    def _read(self, wqe: SendWqe, index: int, count: int) -> list[Buffer]:
        """Payloads of a request. If it cannot be sent it is finished, and gives none."""
        if wqe.sends and wqe.memory.valid:
            mtu = self.qp.attr.path_mtu
            try:
                return wqe.memory.slices(index * mtu, count, mtu)
            except MemoryFault as fault:
                wqe.lose_memory(fault)
        self._complete_all()
        self.qp.finish_unsent()
        return []
