"""The reliable connection service: a responder from RTR on, and a requester from RTS on."""

from nodes.ib.headers import Incoming
from nodes.ib.rc.requester import Requester
from nodes.ib.rc.responder import Responder
from nodes.ib.rc.selective import SelectiveRequester, SelectiveResponder
from nodes.ib.segmentation import Outbound
from nodes.ib.service import Adapter
from nodes.verbs.qp import QueuePair
from nodes.verbs.queues.send import SendWqe
from nodes.verbs.types import AsyncEventType, QpState, SendWR
from wire.ib.opcodes import RC, Operation


class ReliableConnection:
    def __init__(self, adapter: Adapter, qp: QueuePair) -> None:
        self.qp, self.bits = qp, RC
        self._adapter = adapter
        self._requester: Requester | None = None
        self._responder: Responder | None = None
        self._heard = False

    def check(self, wr: SendWR) -> None:
        """RC carries every opcode."""

    def post(self, wqe: SendWqe) -> None:
        assert self._requester
        self._requester.post(wqe)

    def awaits(self, psn: int) -> bool:
        """Whether the peer's packet with that PSN has yet to be taken in."""
        return bool(self._responder and self._responder.awaits(psn))

    def on_state(self, old: QpState, new: QpState) -> None:
        qp, env, port = self.qp, self._adapter.env, self._adapter.port
        if new in (QpState.RTR, QpState.RTS):
            out = Outbound(qp, port, self._adapter.headers, RC)
            recovery = self._adapter.recovery
            selective = recovery.method == "selective-repeat"
            if new == QpState.RTR:
                responder = SelectiveResponder if selective else Responder
                self._responder = responder(
                    qp, out, port.scheduler, self._adapter.due.append, recovery
                )
                self._heard = False
            else:
                requester = SelectiveRequester if selective else Requester
                self._requester = requester(env, qp, out, port.scheduler, recovery)
            return
        for half in (self._responder, self._requester):
            if half:
                half.stop()
        self._requester = self._responder = None

    def reconfigure(self) -> None:
        assert self._requester and self._responder
        out = Outbound(self.qp, self._adapter.port, self._adapter.headers, RC)
        self._requester.reconfigure(out)
        self._responder.reconfigure(out)

    def on_packet(self, packet: Incoming) -> None:
        if not packet.info.is_response:
            assert self._responder
            if not self._requester and not self._heard:
                self._heard = True
                self.qp.raise_event(AsyncEventType.COMM_EST, "a request arrived in RTR")
            self._responder.on_request(packet)
        elif not self._requester:
            self.qp.drop("stray_response", "a response arrived in RTR", psn=packet.psn)
        elif packet.payload and packet.info.operation is Operation.ACK:
            self.qp.drop("bad_length", "an ACK carries a payload", psn=packet.psn)
        else:
            self._requester.on_response(packet)

    def on_middles(
        self, operation: Operation, psn: int, data: memoryview, starts: range, size: int
    ) -> bool:
        if operation is Operation.READ_RESPONSE:
            return bool(self._requester and self._requester.on_middles(psn, data, starts, size))
        assert self._responder
        return self._responder.on_middles(operation, psn, data, starts, size)
