"""The unreliable datagram service: one packet for each message, to and from any QP."""

from nodes.base.path import Path, way_back
from nodes.ib.headers import BTH_SIZE, Incoming
from nodes.ib.placement import immediate_data, out_of_reach, receive_memory
from nodes.ib.segmentation import require
from nodes.ib.service import Adapter
from nodes.ib.unreliable import Unreliable
from nodes.verbs.errors import Failure, Refusal
from nodes.verbs.memory import MemoryFault
from nodes.verbs.qp import QueuePair
from nodes.verbs.queues.send import SendWqe
from nodes.verbs.types import (
    GRH_SIZE,
    Opcode,
    QpState,
    SendFlags,
    SendWR,
    WcOpcode,
    WcStatus,
    WorkCompletion,
    invalid,
)
from wire.ib.opcodes import PSN_MASK, UD, Op, Operation

_UD_OPCODES = frozenset({Opcode.SEND, Opcode.SEND_WITH_IMM})
_OWN_QKEY = 1 << 31  # in a work request, this bit means the QP's own Q_Key


class UnreliableDatagram(Unreliable):
    bits = UD

    def __init__(self, adapter: Adapter, qp: QueuePair) -> None:
        super().__init__(adapter, qp)
        adapter.port.medium.show_envelopes()  # for the GRH of its receives

    def check(self, wr: SendWR) -> None:
        require(self.qp, wr, _UD_OPCODES)
        if not isinstance(wr.ah, Path):
            raise invalid("a UD send needs ah (from node.create_ah), remote_qpn and remote_qkey")

    def on_state(self, old: QpState, new: QpState) -> None:
        self._stop()
        if old == QpState.RTR:
            self._psn = self.qp.attr.sq_psn

    def reconfigure(self) -> None:
        """Each datagram reads the attributes afresh."""

    def _send(self, wqe: SendWqe, most: int) -> int:
        qp, wr, headers = self.qp, wqe.wr, self._adapter.headers
        if wqe.memory.length > qp.attr.path_mtu and wqe.sends:
            why = f"{wqe.memory.length} bytes exceed the MTU of {qp.attr.path_mtu}"
            wqe.spoil(Failure.LOCAL_LENGTH.send, why)
        if not (payloads := self._read(wqe, 0, 1)):
            return 0
        assert wr.ah
        opcode, pad = Op.SEND_ONLY, -wqe.memory.length % 4
        qkey = qp.attr.qkey if wr.remote_qkey & _OWN_QKEY else wr.remote_qkey
        after = headers.deth(qkey, qp.qp_num)
        if wr.opcode == Opcode.SEND_WITH_IMM:
            opcode, after = Op.SEND_ONLY_IMM, after + headers.immediate(wr.imm_data)
        solicited = int(bool(wqe.flags & SendFlags.SOLICITED))
        bth = headers.bth(UD | opcode, solicited, pad, qp.attr.pkey, wr.remote_qpn, 0, self._psn)
        payload = bytes(payloads[0]) + bytes(pad)
        self._psn = (self._psn + 1) & PSN_MASK
        qp.counters["tx_packets"] += 1
        port = self._adapter.port
        port.send(port.flow(wr.ah, qp.qp_num), [bth + after], [payload])
        self._has_left()
        return 1

    def _accept(self, packet: Incoming) -> None:
        qp, headers, size = self.qp, self._adapter.headers, len(packet.payload)
        qkey, sender = headers.read_deth(packet.data, BTH_SIZE)
        if qkey != qp.attr.qkey:
            qp.drop("bad_qkey", f"Q_Key {qkey:#x} is not the QP's {qp.attr.qkey:#x}")
            return
        if size > qp.attr.path_mtu:
            raise Refusal(Failure.INVALID_REQUEST, f"{size} bytes exceed the MTU")
        memory = receive_memory(qp)
        if GRH_SIZE + size > memory.length:
            why = f"{size} bytes after the 40 of the GRH exceed the receive's {memory.length}"
            raise Refusal(Failure.SEND_TOO_LONG, why)
        grh = self._adapter.global_route(packet.path, len(packet.data))
        try:
            memory.write(0 if grh else GRH_SIZE, grh + packet.payload if grh else packet.payload)
        except MemoryFault as fault:
            raise out_of_reach(fault, remote=False) from None
        wc = WorkCompletion(0, WcStatus.SUCCESS, WcOpcode.RECV, qp.qp_num, GRH_SIZE + size)
        wc.imm_data, wc.solicited = immediate_data(headers, packet), bool(packet.solicited)
        wc.src_qp, wc.ah, wc.grh = sender, way_back(packet.path), grh is not None
        qp.complete_recv(wc)

    def on_middles(
        self, operation: Operation, psn: int, data: memoryview, starts: range, size: int
    ) -> bool:
        return False
