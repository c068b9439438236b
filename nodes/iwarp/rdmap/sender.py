"""RDMAP's sending side: cuts work requests and Read Responses into DDP segments."""

from collections import deque
from dataclasses import dataclass

from nodes.iwarp.mpa import MpaStream
from nodes.verbs.memory import MemoryFault
from nodes.verbs.memory.scatter import NO_MEMORY, Scatter
from nodes.verbs.qp import QueuePair
from nodes.verbs.queues.send import SendWqe
from nodes.verbs.strict import ResponseTime
from nodes.verbs.types import Opcode, SendFlags
from wire.iwarp.rdmap import (
    READ_QUEUE,
    READ_REQUEST_FIELDS,
    SEND_QUEUE,
    TAGGED_SIZE,
    UNTAGGED_SIZE,
    ReadRequest,
)
from wire.iwarp.terminate import Cause, StreamError
from wire.layers.iwarp import DDPTagged, DDPUntagged, RdmapOpcode, RDMAPReadRequest

MSN_MASK = 0xFFFFFFFF
_TO_MASK = (1 << 64) - 1
_RTR_STAG = 1  # nobody checks the STag of an empty message, but 0 is reserved on some adapters
_FENCE, _SOLICITED = SendFlags.FENCE.value, SendFlags.SOLICITED.value
_WRITE, _READ_RESPONSE = RdmapOpcode.WRITE.value, RdmapOpcode.READ_RESPONSE.value
_SENDS = {
    (Opcode.SEND, False): RdmapOpcode.SEND.value,
    (Opcode.SEND, True): RdmapOpcode.SEND_SE.value,
    (Opcode.SEND_WITH_INV, False): RdmapOpcode.SEND_INV.value,
    (Opcode.SEND_WITH_INV, True): RdmapOpcode.SEND_SE_INV.value,
}


class WorkFailed(StreamError):
    """The oldest send request has failed, and completes with `status`."""

    def __init__(self, wqe: SendWqe) -> None:
        super().__init__(Cause.RDMAP_LOCAL_CATASTROPHIC, wqe.why)
        self.status = wqe.status


@dataclass(slots=True)
class Message:
    """A tagged message has a `to`, and an untagged one an `msn`."""

    opcode: int
    stag: int
    memory: Scatter
    wqe: SendWqe | None = None
    to: int | None = None
    msn: int = 0
    sent: int = 0


@dataclass(slots=True)
class PendingRead:
    """A Read that awaits its Response. An RTR has no work request."""

    request: ReadRequest
    msn: int
    wqe: SendWqe | None
    received: int = 0


class Outbound:
    """A Send or a Write completes once TCP has it."""

    def __init__(self, qp: QueuePair, mpa: MpaStream, ord_: int, latency: ResponseTime) -> None:
        self.posted: deque[SendWqe] = deque()
        self.responses: deque[Message] = deque()
        self.reads: deque[PendingRead] = deque()
        self._qp, self._mpa, self._ord = qp, mpa, ord_
        self.latency = latency
        self._message: Message | None = None
        self._responded_last = False
        self._send_msn = self._read_msn = 0
        self._fpdus: list[bytes] = []
        codec = qp.device.env.codec
        self._tagged = codec.packer(DDPTagged, "last", "opcode", "stag", "to")
        self._untagged = codec.packer(
            DDPUntagged, "last", "opcode", "invalidate_stag", "qn", "msn", "mo"
        )
        self._read_request = codec.packer(RDMAPReadRequest, *READ_REQUEST_FIELDS)

    def send_rtr(self, kind: str) -> None:
        if kind == "read":
            self._request_read(ReadRequest(_RTR_STAG, 0, 0, _RTR_STAG, 0), None)
        elif kind == "write":
            self._cut(Message(_WRITE, _RTR_STAG, NO_MEMORY, to=0), 1)
        else:
            self._cut(self._next_send(RdmapOpcode.SEND.value, 0, NO_MEMORY, None), 1)
        self._flush()

    def respond(self, request: ReadRequest, memory: Scatter) -> None:
        if not self.responses:
            self.latency.start()
        self.responses.append(
            Message(_READ_RESPONSE, request.sink_stag, memory, to=request.sink_to)
        )

    def pump(self) -> None:
        """Sends all that TCP has room for. Raises StreamError."""
        if not (self._message or self.posted or self.responses):
            return
        mpa = self._mpa
        if not (mpa.may_send or mpa.wants_to_send()):
            return
        while (room := mpa.tcp.room) > 0:
            try:
                while len(self._fpdus) < room and self._step(room - len(self._fpdus)):
                    pass
            finally:
                finished = len(self._fpdus) < room
                self._flush()
            if finished:
                return

    def retire(self) -> None:
        """Completes finished requests, in the order of posting."""
        qp = self._qp
        while qp.sends and qp.sends[0].finished:
            qp.complete_send()

    def _flush(self) -> None:
        if self._fpdus:
            fpdus, self._fpdus = self._fpdus, []
            self._mpa.send(fpdus)
        self.retire()

    def _step(self, room: int) -> bool:
        """Whole messages from the send queue and Read Responses take turns."""
        if self._message is None:
            ready = bool(self.posted) and self._may_start(self.posted[0])
            if self.responses and not (self.latency.armed or (ready and self._responded_last)):
                self._message, self._responded_last = self.responses[0], True
            elif ready:
                self._message, self._responded_last = self._start(self.posted.popleft()), False
            else:
                return False
        if (message := self._message) and self._cut(message, room):
            self._message = None
            if message.wqe:
                message.wqe.finished = True
            else:
                self.responses.popleft()
        return True

    def _may_start(self, wqe: SendWqe) -> bool:
        if not self.reads:
            return True
        if not wqe.sends or wqe.flags & _FENCE:
            return False
        return not wqe.fetches or len(self.reads) < self._ord

    def _start(self, wqe: SendWqe) -> Message | None:
        wr = wqe.wr
        if not wqe.sends:
            if self._qp.settle(wqe):
                raise WorkFailed(wqe)
            wqe.finished = True
            return None
        if wr.opcode == Opcode.RDMA_WRITE:
            return Message(_WRITE, wr.rkey, wqe.memory, wqe, wr.remote_addr)
        if wqe.fetches:
            sink = (wr.sg_list[0].lkey, wr.sg_list[0].addr) if wqe.memory.length else (_RTR_STAG, 0)
            self._request_read(ReadRequest(*sink, wqe.memory.length, wr.rkey, wr.remote_addr), wqe)
            return None
        stag = wr.invalidate_rkey if wr.opcode == Opcode.SEND_WITH_INV else 0
        opcode = _SENDS[wr.opcode, bool(wqe.flags & _SOLICITED)]
        return self._next_send(opcode, stag, wqe.memory, wqe)

    def _next_send(self, opcode: int, stag: int, memory: Scatter, wqe: SendWqe | None) -> Message:
        self._send_msn = (self._send_msn + 1) & MSN_MASK
        return Message(opcode, stag, memory, wqe, None, self._send_msn)

    def _request_read(self, request: ReadRequest, wqe: SendWqe | None) -> None:
        self._read_msn = msn = (self._read_msn + 1) & MSN_MASK
        self.reads.append(PendingRead(request, msn, wqe))
        header = self._untagged(1, RdmapOpcode.READ_REQUEST.value, 0, READ_QUEUE, msn, 0)
        self._fpdus.append(self._mpa.frame(header, self._read_request(*request)))

    def _cut(self, message: Message, room: int) -> bool:
        """Frames up to `room` more segments of a message. Returns whether that finished it."""
        memory, opcode, stag, to = message.memory, message.opcode, message.stag, message.to
        if not memory.valid:
            raise self._lost(message)
        size = self._mpa.mulpdu - (UNTAGGED_SIZE if to is None else TAGGED_SIZE)
        offset, length = message.sent, memory.length
        count = min(-(-(length - offset) // size) or 1, room)
        try:
            pieces = memory.slices(offset, count, size)
        except MemoryFault as fault:
            raise self._lost(message, fault) from None
        frame, fpdus = self._mpa.frame, self._fpdus
        for piece in pieces:
            last = int(offset + size >= length)
            if to is None:
                header = self._untagged(last, opcode, stag, SEND_QUEUE, message.msn, offset)
            else:
                header = self._tagged(last, opcode, stag, (to + offset) & _TO_MASK)
            fpdus.append(frame(header, piece))
            offset += size
        message.sent = offset
        return offset >= length

    def _lost(self, message: Message, fault: MemoryFault | None = None) -> StreamError:
        if not message.wqe:
            why = f"the source of a Read is out of reach: {fault or 'its region went away'}"
            return StreamError(Cause.RDMAP_INVALID_STAG, why)
        message.wqe.lose_memory(fault)
        if self.reads:  # they come first, so they and the request are flushed
            return StreamError(Cause.RDMAP_LOCAL_CATASTROPHIC, message.wqe.why)
        return WorkFailed(message.wqe)
