"""`adapter.placement = "any-order"`: some bytes of a message land after those behind them."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING

from nodes.base.timers import US, Callback
from nodes.verbs.memory import MemoryFault
from nodes.verbs.memory.backing import Memory
from nodes.verbs.memory.scatter import Scatter
from nodes.verbs.types import RecvWR, SendFlags, WcStatus, WorkCompletion
from wire.buffer import Buffer

if TYPE_CHECKING:
    from nodes.verbs.device import Device
    from nodes.verbs.qp import QueuePair
    from nodes.verbs.queues.send import SendWqe

_WORD, _CUTS = 8, 6  # an aligned word is never torn
_LATENESS = US  # enough for a thread that spins to get a turn, and too little for an ACK to return


class AnyOrder:
    """One device's. Late bytes land before a completion shows, and before any other access."""

    def __init__(self, device: Device, virtual: bool) -> None:
        self._virtual = virtual
        self._rng = device.env.stream("placement")
        self._timer = device.env.timer("bytes that land late", self.settle)
        self._target: Scatter | None = None
        self._address = 0
        self._late: list[tuple[int, bytes]] = []
        self._waiting: list[Callback] = []
        device.observers.append(self)
        device.state_observers.append(lambda qp: self.settle())

    def reach(self, target: Scatter, writes: bool) -> Scatter:
        """For a range that the adapter is about to use."""
        self.settle()
        if not writes or target.length <= _WORD:
            return target
        return Scatter(_Shuffled(self, target), 0, target.length, target.regions)

    def write(self, target: Scatter, offset: int, data: bytes) -> None:
        if target is not self._target:
            self.settle()
            self._target, self._address = target, target.place()
        rng = self._rng
        words = range(-(self._address + offset) % _WORD or _WORD, len(data), _WORD)
        cuts = sorted({0, *rng.sample(words, min(len(words), _CUTS)), *words[-1:], len(data)})
        *others, last = [(offset + start, data[start:end]) for start, end in pairwise(cuts)]
        rng.shuffle(others)
        late = rng.randint(1, len(others)) if others else 0
        self._late += others[:late]
        for piece in (last, *others[late:]):  # the end comes first, since programs spin on that
            target.write(*piece)
        if not self._virtual and offset + len(data) == target.length:
            self.settle()  # nothing bounds how soon the ACK returns
        elif not self._timer.armed:
            self._timer.start(_LATENESS)

    def settle(self) -> None:
        self._timer.stop()
        late, waiting, target = self._late, self._waiting, self._target
        self._late, self._waiting = [], []
        try:
            for piece in late if target and target.valid else ():
                assert target
                target.write(*piece)
        except MemoryFault:
            pass  # the bytes that came first have found the memory there
        for work in waiting:
            work()

    def once_landed(self, work: Callback) -> None:
        """For showing a command its completion, so that it can see a torn READ too."""
        self._waiting.append(work)
        if not (self._virtual and self._late):
            self.settle()

    # As the device's observer

    def completed_send(self, qp: QueuePair, wqe: SendWqe, status: WcStatus) -> None:
        fenced = self._late and any(later.flags & SendFlags.FENCE for later in qp.sends)
        if fenced or not qp.send_cq.sink:
            self.settle()

    def completed_recv(self, qp: QueuePair, slot: RecvWR, wc: WorkCompletion) -> None:
        self.settle()

    def posted_send(self, qp: QueuePair, wqe: SendWqe) -> None:
        pass

    def posted_recv(self, owner: object, slot: RecvWR) -> None:
        pass

    def reset(self, qp: QueuePair) -> None:
        pass


class _Shuffled(Memory):
    def __init__(self, order: AnyOrder, target: Scatter) -> None:
        self._order, self._target, self.length = order, target, target.length

    def read(self, offset: int, length: int) -> Buffer:
        return self._target.read(offset, length)

    def write(self, offset: int, data: Buffer) -> None:
        self._order.write(self._target, offset, bytes(data))
