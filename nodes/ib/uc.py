"""The unreliable connection service: a message that loses a packet is dropped whole."""

from nodes.ib.headers import Incoming
from nodes.ib.placement import Inbound
from nodes.ib.segmentation import Outbound, require
from nodes.ib.service import Adapter
from nodes.ib.unreliable import Unreliable
from nodes.verbs.errors import Failure, Refusal
from nodes.verbs.qp import QueuePair
from nodes.verbs.queues.send import SendWqe
from nodes.verbs.types import Opcode, QpState, SendWR
from wire.ib.opcodes import PSN_MASK, UC, Operation

_UC_OPCODES = frozenset(
    {Opcode.SEND, Opcode.SEND_WITH_IMM, Opcode.RDMA_WRITE, Opcode.RDMA_WRITE_WITH_IMM}
    | {Opcode.BIND_MW, Opcode.LOCAL_INV}
)


class UnreliableConnection(Unreliable):
    bits = UC

    def __init__(self, adapter: Adapter, qp: QueuePair) -> None:
        super().__init__(adapter, qp)
        self._index = 0  # of the next packet, in its request

    def check(self, wr: SendWR) -> None:
        require(self.qp, wr, _UC_OPCODES)

    def on_state(self, old: QpState, new: QpState) -> None:
        qp, adapter = self.qp, self._adapter
        self._index = 0
        self._stop()
        if new == QpState.RTR:
            self._out = Outbound(qp, adapter.port, adapter.headers, UC)
            self._inbound = Inbound(qp, adapter.headers)
            self._expected = qp.attr.rq_psn
        elif old == QpState.RTR:
            self._psn = qp.attr.sq_psn

    def reconfigure(self) -> None:
        self._out = Outbound(self.qp, self._adapter.port, self._adapter.headers, UC)

    def _send(self, wqe: SendWqe, most: int) -> int:
        out = self._out
        packets = out.packets(wqe.memory.length)
        count = min(packets - self._index, most)
        if not (payloads := self._read(wqe, self._index, count)):
            return 0
        out.send_request(wqe, self._index, payloads, self._psn, 0)
        self._psn += count
        self._index = (self._index + count) % packets
        if not self._index:
            self._has_left()
        return count

    def _accept(self, packet: Incoming) -> None:
        inbound, expected = self._inbound, self._expected
        self._expected = (packet.psn + 1) & PSN_MASK
        if inbound.operation and (packet.psn != expected or packet.info.first):
            why = f"PSN {expected} is missing, so its message is lost"
            self._refuse(Failure.OUT_OF_SEQUENCE, why, packet)
            inbound.abandon()
        if not (inbound.operation or packet.info.first):
            self.qp.drop("out_of_sequence", "waiting for a new message", psn=packet.psn)
            return
        try:
            inbound.accept(packet)
        except Refusal:
            inbound.abandon()
            raise

    def on_middles(
        self, operation: Operation, psn: int, data: memoryview, starts: range, size: int
    ) -> bool:
        taken = psn == self._expected and self._inbound.accept_middles(
            operation, data, starts, size
        )
        if taken:
            self._expected = (psn + len(starts)) & PSN_MASK
        return taken
