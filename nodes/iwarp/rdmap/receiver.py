"""RDMAP's receiving side: checks each DDP segment in full, and only then places it."""

from nodes.iwarp.cm.negotiation import Agreement
from nodes.iwarp.rdmap.sender import MSN_MASK, Outbound, WorkFailed
from nodes.verbs.errors import Failure
from nodes.verbs.memory import AccessDenied, Denial, Grant, MemoryFault, MemoryRegion
from nodes.verbs.memory.scatter import Scatter
from nodes.verbs.memory.window import MemoryWindow
from nodes.verbs.qp import QueuePair
from nodes.verbs.queues.send import SendWqe
from nodes.verbs.types import Access, WcOpcode, WcStatus, WorkCompletion
from wire.buffer import Buffer
from wire.iwarp.rdmap import READ_QUEUE, SEND_QUEUE, Decoder, Tagged, Untagged
from wire.iwarp.terminate import Cause, StreamError
from wire.layers.iwarp import RdmapOpcode

_REMOTE_WRITE, _REMOTE_READ = Access.REMOTE_WRITE.value, Access.REMOTE_READ.value
_WRITE = RdmapOpcode.WRITE.value
_INVALIDATING = frozenset({RdmapOpcode.SEND_INV, RdmapOpcode.SEND_SE_INV})
_SOLICITING = frozenset({RdmapOpcode.SEND_SE, RdmapOpcode.SEND_SE_INV})

# DDP checks where a Write lands, but knows nothing of rights or of what a Read asks for.
_WRITE_CAUSES = {
    Denial.BAD_KEY: Cause.DDP_INVALID_STAG,
    Denial.OTHER_PD: Cause.DDP_STAG_OF_ANOTHER_STREAM,
    Denial.OTHER_QP: Cause.DDP_STAG_OF_ANOTHER_STREAM,
    Denial.BOUNDS: Cause.DDP_BOUNDS_VIOLATION,
    Denial.RIGHTS: Cause.RDMAP_ACCESS_RIGHTS_VIOLATION,
    None: Cause.DDP_OFFSET_WRAP,
}
_READ_CAUSES = {
    Denial.BAD_KEY: Cause.RDMAP_INVALID_STAG,
    Denial.OTHER_PD: Cause.RDMAP_STAG_OF_ANOTHER_STREAM,
    Denial.OTHER_QP: Cause.RDMAP_STAG_OF_ANOTHER_STREAM,
    Denial.BOUNDS: Cause.RDMAP_BOUNDS_VIOLATION,
    Denial.RIGHTS: Cause.RDMAP_ACCESS_RIGHTS_VIOLATION,
    None: Cause.RDMAP_OFFSET_WRAP,
}


def _fill(wqe: SendWqe, offset: int, payload: Buffer) -> None:
    """Places part of a Read Response."""
    try:
        if wqe.memory.valid:
            wqe.memory.write(offset, payload)
            return
        wqe.lose_memory()
    except MemoryFault as fault:
        wqe.lose_memory(fault)
    raise WorkFailed(wqe)


class Inbound:
    """Every method raises StreamError, with the cause for a Terminate."""

    def __init__(
        self, qp: QueuePair, decoder: Decoder, outbound: Outbound, agreement: Agreement
    ) -> None:
        self._qp, self._decoder, self._outbound = qp, decoder, outbound
        self._ird = agreement.ird
        self._msns = {SEND_QUEUE: 1, READ_QUEUE: 1}
        self._target: Scatter | None = None
        self._received = 0
        self._written: Grant | None = None

    def tagged(self, segment: Tagged) -> None:
        if segment.opcode != _WRITE:
            self._read_response(segment)
            return
        _, last, stag, to, payload = segment
        try:
            # The later segments of a Write need no second look at the PD and the rights.
            region = self._written
            if region and region.rkey == stag and region.valid and region.holds(to, len(payload)):
                region.memory.write(to - region.origin, payload)
            else:
                memory = self._remote(stag, to, len(payload), _REMOTE_WRITE)
                memory.write(0, payload)
                region = memory.regions[0] if payload else None
            self._written = None if last else region
        except MemoryFault as fault:
            why = f"the target of a Write is out of reach: {fault}"
            raise StreamError(Cause.DDP_LOCAL_CATASTROPHIC, why) from None

    def untagged(self, segment: Untagged) -> None:
        queue, expected = segment.qn, self._msns[segment.qn]
        if segment.msn != expected:
            why = f"MSN {segment.msn} on queue {queue}, where {expected} is next"
            raise StreamError(Cause.DDP_MSN_OUT_OF_RANGE, why)
        offset = self._received if queue == SEND_QUEUE else 0
        if segment.mo != offset:
            why = f"message offset {segment.mo}, where {offset} is next"
            raise StreamError(Cause.DDP_INVALID_MESSAGE_OFFSET, why)
        if segment.last:
            self._msns[queue] = (expected + 1) & MSN_MASK
        if queue == SEND_QUEUE:
            self._send(segment)
        else:
            self._read_request(segment)

    def skip_rtr_send(self, segment: Untagged) -> bool:
        """An RTR of the Send type takes the first MSN, but no receive."""
        is_rtr = segment[:-1] == (RdmapOpcode.SEND, 1, 0, SEND_QUEUE, 1, 0) and not segment.payload
        self._msns[SEND_QUEUE] += is_rtr
        return is_rtr

    def _remote(self, stag: int, to: int, length: int, right: int) -> Scatter:
        causes = _WRITE_CAUSES if right == _REMOTE_WRITE else _READ_CAUSES
        try:
            memory = self._qp.pd.remote(self._qp, stag, to, length, right)
        except AccessDenied as denied:
            wraps = denied.denial is Denial.BOUNDS and to + length > 1 << 64
            raise StreamError(causes[None if wraps else denied.denial], str(denied)) from None
        if length and not self._qp.attr.access & right:
            raise StreamError(causes[Denial.RIGHTS], f"{self._qp} lacks {Access(right).name}")
        return memory

    def _send(self, segment: Untagged) -> None:
        qp, payload = self._qp, segment.payload
        target = self._target = self._target or self._claim_receive()
        end = self._received + len(payload)
        if end > target.length:
            qp.fail_recv(Failure.SEND_TOO_LONG.receive)
            why = f"a Send of at least {end} bytes for a receive of {target.length}"
            raise StreamError(Cause.DDP_MESSAGE_TOO_LONG, why)
        if not target.valid:
            raise self._faulty_receive("its region has been deregistered or invalidated")
        key = None
        if segment.last and segment.opcode in _INVALIDATING:
            key = self._to_invalidate(segment.invalidate_stag)
        try:
            target.write(self._received, payload)
        except MemoryFault as fault:
            raise self._faulty_receive(str(fault)) from None
        self._received = end
        if segment.last:
            self._target, self._received = None, 0
            wc = WorkCompletion(0, WcStatus.SUCCESS, WcOpcode.RECV, qp.qp_num, end)
            wc.solicited = segment.opcode in _SOLICITING
            if key:
                wc.invalidated_rkey = key.rkey
                key.invalidate()
            qp.complete_recv(wc)

    def _claim_receive(self) -> Scatter:
        slot = self._qp.take_recv()
        if slot is None:
            why = "a Send found no receive, and iWARP has no RNR: post receives ahead of the peer"
            raise StreamError(Cause.DDP_NO_RECEIVE_POSTED, why)
        try:
            return self._qp.recv_memory(slot)
        except AccessDenied as denied:
            raise self._faulty_receive(str(denied)) from None

    def _faulty_receive(self, why: str) -> StreamError:
        self._qp.fail_recv(Failure.FAULTY_RECEIVE.receive)
        return StreamError(Cause.DDP_LOCAL_CATASTROPHIC, f"a faulty receive: {why}")

    def _to_invalidate(self, stag: int) -> MemoryRegion | MemoryWindow:
        try:
            return self._qp.pd.to_invalidate(self._qp, stag)
        except AccessDenied as denied:
            unknown = denied.denial is Denial.BAD_KEY
            cause = Cause.RDMAP_INVALID_STAG if unknown else Cause.RDMAP_STAG_CANNOT_BE_INVALIDATED
            raise StreamError(
                cause, f"cannot invalidate {stag:#x}: {denied.denial.value}"
            ) from None

    def _read_request(self, segment: Untagged) -> None:
        if not segment.last:
            why = "a Read Request in more than one segment"
            raise StreamError(Cause.RDMAP_UNSPECIFIED_OPERATION_ERROR, why)
        request = self._decoder.read_request(segment.payload)
        if len(self._outbound.responses) >= self._ird:
            why = f"more Reads at once than our IRD of {self._ird} (responder_resources)"
            raise StreamError(Cause.RDMAP_STREAM_FAILURE, self._outbound.latency.blame(why))
        memory = self._remote(request.source_stag, request.source_to, request.size, _REMOTE_READ)
        self._outbound.respond(request, memory)
        self._outbound.pump()

    def _read_response(self, segment: Tagged) -> None:
        """Only the very bytes that the oldest Read still lacks may arrive this way."""
        reads = self._outbound.reads
        if not reads:
            raise StreamError(
                Cause.RDMAP_UNEXPECTED_OPCODE, "a Read Response that nobody asked for"
            )
        read, payload = reads[0], segment.payload
        request, end = read.request, read.received + len(payload)
        if payload and segment.stag != request.sink_stag:
            why = f"a Read Response for STag {segment.stag:#x}, not {request.sink_stag:#x}"
            raise StreamError(Cause.DDP_INVALID_STAG, why)
        misplaced = payload and segment.to != request.sink_to + read.received
        if misplaced or end > request.size or (segment.last and end < request.size):
            why = (
                f"a Read Response of {len(payload)} bytes at {segment.to:#x} does not continue "
                f"the Read of {request.size} bytes to {request.sink_to:#x}"
            )
            raise StreamError(Cause.DDP_BOUNDS_VIOLATION, why)
        if read.wqe:
            _fill(read.wqe, read.received, payload)
        read.received = end
        if segment.last:
            reads.popleft()
            if read.wqe:
                read.wqe.finished = True
                self._outbound.retire()
