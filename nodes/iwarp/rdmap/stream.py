"""A QP's RDMAP stream: joins its two sides, and ends it with a Terminate."""

import errno
from typing import Protocol

from nodes.base.events import CounterName, IwarpEvent
from nodes.iwarp.cm.negotiation import Agreement
from nodes.iwarp.mpa import MpaStream
from nodes.iwarp.rdmap.receiver import Inbound
from nodes.iwarp.rdmap.sender import Outbound, WorkFailed
from nodes.verbs.errors import Failure
from nodes.verbs.qp import QueuePair
from nodes.verbs.queues.send import SendWqe
from nodes.verbs.strict import ResponseTime, Rule, Strictness
from nodes.verbs.types import (
    Access,
    AsyncEventType,
    Opcode,
    QpState,
    SendWR,
    VerbsError,
    invalid,
)
from wire.iwarp.rdmap import (
    READ_QUEUE,
    TERMINATE_QUEUE,
    UNTAGGED_SIZE,
    Decoder,
    Tagged,
    Terminate,
    Untagged,
    parse_terminate,
    terminate_ulpdu,
)
from wire.iwarp.terminate import StreamError, describe
from wire.layers.iwarp import DDPUntagged

_LACKING = {
    Opcode.SEND_WITH_IMM: "immediate data; put it in the message",
    Opcode.RDMA_WRITE_WITH_IMM: "immediate data; follow the RDMA_WRITE with a SEND",
    Opcode.ATOMIC_CMP_AND_SWP: "atomics; use the roce or ib fabric",
    Opcode.ATOMIC_FETCH_AND_ADD: "atomics; use the roce or ib fabric",
    Opcode.ATOMIC_WRITE: "atomic write; use the roce or ib fabric",
    Opcode.FLUSH: "FLUSH; follow the RDMA_WRITE with an RDMA_READ",
}
CONNECTED_ACCESS = Access.REMOTE_WRITE | Access.REMOTE_READ
_PROTECTION = {(0, 1), (1, 1)}  # the layers and types of errors about an STag
_COUNTERS: dict[IwarpEvent, CounterName] = {
    "terminate-sent": "terminate_sent",
    "terminate-withheld": "terminate_withheld",
    "terminate-received": "terminate_received",
}


def lacks(what: str) -> VerbsError:
    return VerbsError(errno.EOPNOTSUPP, f"iWARP (RFC 5040) has no {what}")


class Owner(Protocol):
    """The connection that a QP is bound to."""

    def heard(self) -> None:
        """The peer's first message has come, and it is no Terminate."""

    def qp_stopped(self) -> None: ...


class IwarpTransport:
    def __init__(self, qp: QueuePair) -> None:
        self.owner: Owner | None = None
        self.stream: RdmapStream | None = None
        self._qp = qp

    @staticmethod
    def of(qp: QueuePair) -> "IwarpTransport":
        assert isinstance(qp.transport, IwarpTransport)
        return qp.transport

    @property
    def idle(self) -> bool:
        """Whether a connection may take the QP."""
        return self.owner is None and self._qp.state <= QpState.RTR

    def bind(self, owner: Owner) -> None:
        if self._qp.state is QpState.RESET:
            self._qp.enter(QpState.INIT, "the connection manager")
        self.owner = owner

    def open(self, mpa: MpaStream, agreement: Agreement) -> "RdmapStream":
        """Takes the QP to RTS with what MPA's start-up has settled."""
        qp = self._qp
        assert self.owner
        stream = self.stream = RdmapStream(qp, mpa, agreement, self.owner)
        qp.attr.max_dest_rd_atomic, qp.attr.max_rd_atomic = agreement.ird, agreement.ord
        qp.attr.access = qp.attr.access or CONNECTED_ACCESS.value  # librdmacm connects with none
        qp.enter(QpState.RTS, "MPA start-up")
        return stream

    def check(self, wr: SendWR) -> None:
        if wr.opcode in _LACKING:
            raise lacks(_LACKING[wr.opcode])
        if wr.opcode == Opcode.RDMA_READ:
            if len(wr.sg_list) > 1:
                raise lacks("RDMA_READ into several entries; post one for each")
            if self.stream and not self._qp.attr.max_rd_atomic:
                raise invalid(
                    f"{self._qp} cannot read, since its ORD is 0; raise initiator_depth here, "
                    "and responder_resources at the peer"
                )

    def post(self, wqe: SendWqe) -> None:
        if self.stream:
            self.stream.post(wqe)

    def reconfigure(self) -> None:
        """A stream keeps what its start-up agreed."""

    def on_state(self, old: QpState, new: QpState) -> None:
        if new in (QpState.RESET, QpState.ERR):
            owner, stream, self.owner, self.stream = self.owner, self.stream, None, None
            if stream:
                stream.stop()
            if owner:
                owner.qp_stopped()


class RdmapStream:
    """It ends by putting the QP in error, from which the owner learns of it."""

    def __init__(self, qp: QueuePair, mpa: MpaStream, agreement: Agreement, owner: Owner) -> None:
        self.mpa = mpa
        self.stopped = False
        self._qp, self._agreement, self._owner = qp, agreement, owner
        self._env = qp.device.env
        self._decoder = Decoder(self._env.codec)
        self._outbound = Outbound(qp, mpa, agreement.ord, ResponseTime(qp, self.pump))
        self._inbound = Inbound(qp, self._decoder, self._outbound, agreement)
        self._heard = False

    def stop(self) -> None:
        self.stopped = True
        self._outbound.latency.stop()

    def send_rtr(self, kind: str) -> None:
        self._outbound.send_rtr(kind)

    def post(self, wqe: SendWqe) -> None:
        if wqe.fetches and (strict := self._qp.device.strict):
            self._check_sink(wqe, strict)
        self._outbound.posted.append(wqe)
        self.pump()

    def _check_sink(self, wqe: SendWqe, strict: Strictness) -> None:
        """A Read Response is placed by its STag, as a Write is."""
        for region in wqe.memory.regions:
            if not region.access & Access.REMOTE_WRITE:
                why = f"on iWARP the target of a Read needs REMOTE_WRITE, which {region} lacks"
                why = strict.punish(Rule.READ_SINK, why, qp=self._qp.qp_num)
                wqe.spoil(Failure.LOCAL_PROTECTION.send, why)

    def pump(self) -> None:
        try:
            self._outbound.pump()
        except StreamError as error:
            self.terminate(error)

    def receive(self, data: memoryview) -> None:
        for ulpdu in self.mpa.receive(data):
            if isinstance(ulpdu, StreamError):
                self.terminate(ulpdu)
                return
            try:
                segment = self._decoder.segment(ulpdu)
                if not self._heard and self._take_first(segment):
                    continue
                if isinstance(segment, Tagged):
                    self._inbound.tagged(segment)
                elif segment.qn == TERMINATE_QUEUE:
                    self._terminated(parse_terminate(segment.payload))
                else:
                    self._inbound.untagged(segment)
            except StreamError as error:
                self.terminate(error, ulpdu)
            if self.stopped:
                return

    def terminate(self, error: StreamError, offender: bytes | memoryview = b"") -> None:
        """A responder that has had no valid FPDU may not even send a Terminate; it only closes."""
        qp, cause, told = self._qp, error.cause.value, self.mpa.may_send
        if told:
            quoted = b"" if isinstance(error, WorkFailed) else offender
            self.mpa.send([self.mpa.frame(terminate_ulpdu(error.cause, quoted))])
        why = f"{describe(*cause)}: {error}"
        self._log("terminate-sent" if told else "terminate-withheld", why, *cause)
        if isinstance(error, WorkFailed):
            qp.fail_send(error.status, why)
        else:
            denied = cause[:2] in _PROTECTION
            qp.fail(why, AsyncEventType.QP_ACCESS_ERR if denied else AsyncEventType.QP_FATAL)

    def _take_first(self, segment: Tagged | Untagged) -> bool:
        """Returns whether that is all there is to do for this segment."""
        self._heard = True
        if isinstance(segment, Untagged) and segment.qn == TERMINATE_QUEUE:
            return False
        self._owner.heard()
        expects_send = self._agreement.rtr == "send" and not self._agreement.initiator
        return (
            expects_send and isinstance(segment, Untagged) and self._inbound.skip_rtr_send(segment)
        )

    def _terminated(self, terminate: Terminate) -> None:
        why = f"the peer sent a Terminate: {terminate}"
        self._log("terminate-received", why, *terminate[:3])
        if self._names_oldest_read(terminate):
            denied = terminate[:2] in _PROTECTION
            failure = Failure.REMOTE_ACCESS if denied else Failure.INVALID_REQUEST
            self._qp.fail_send(failure.send, why)
        else:
            self._qp.fail(why, AsyncEventType.QP_FATAL)

    def _names_oldest_read(self, terminate: Terminate) -> bool:
        """Sends and Writes have completed long before their Terminate comes; a Read has not."""
        reads = self._outbound.reads
        if not reads or not reads[0].wqe or len(terminate.ddp_header) != UNTAGGED_SIZE:
            return False
        quoted = DDPUntagged(terminate.ddp_header)
        return (quoted.qn, quoted.msn) == (READ_QUEUE, reads[0].msn)

    def _log(self, event: IwarpEvent, why: str, layer: int, etype: int, code: int) -> None:
        self._env.counters[_COUNTERS[event]] += 1
        self._env.log("rdmap", event, why=why, qp=self._qp.qp_num, cause=[layer, etype, code])
