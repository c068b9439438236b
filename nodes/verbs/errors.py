"""What each transport error does to the two QPs: InfiniBand's fault classes, as one table.

A request that fails takes its own QP to ERR on RC, and to SQE on UC and UD (the requester's class
B). What becomes of the responder's QP depends on the responder's class.
"""

from enum import Enum

from nodes.verbs.types import AsyncEventType as Event
from nodes.verbs.types import QpState, QpType
from nodes.verbs.types import WcStatus as Wc
from wire.ib.opcodes import SYNDROME_RNR, Nak


class ResponderClass(Enum):
    A = "the responder's own fault, which fails its QP on every service"
    B = "the requester may try again, so the responder goes on"
    C = "the requester's fault, which fails an RC QP"
    D = "UC or UD drops the message, and its receive serves the next one"
    E = "UC or UD drops the message, and completes the receive that it took from an SRQ"
    G = "a completion is lost, which fails the QP on every service"
    J = "a key cannot be invalidated, which fails the QP without a NAK"


_A, _B, _C, _D, _E, _G, _J = ResponderClass


class Failure(Enum):
    """A row gives, in this order:

    - the status of the request, which in classes B and J comes once its retries are spent;
    - the responder's class on RC;
    - the syndrome of RC's NAK;
    - the status of the receive that the message had claimed;
    - the responder's event, if its QP fails and no receive was claimed.
    """

    # The requester finds these, and the responder's QP stays as it is.
    MALFORMED_REQUEST = (Wc.LOC_QP_OP_ERR,)
    LOCAL_PROTECTION = (Wc.LOC_PROT_ERR,)
    LOCAL_LENGTH = (Wc.LOC_LEN_ERR,)
    MEMORY_MANAGEMENT = (Wc.MW_BIND_ERR,)  # of a bind or a local invalidation
    BAD_RESPONSE = (Wc.BAD_RESP_ERR,)
    NO_ANSWER = (Wc.RETRY_EXC_ERR,)
    # The responder finds these.
    OUT_OF_SEQUENCE = Wc.RETRY_EXC_ERR, _B, Nak.SEQUENCE, Wc.REM_INV_REQ_ERR
    NO_RECEIVE = Wc.RNR_RETRY_EXC_ERR, _B, SYNDROME_RNR
    INVALID_REQUEST = (
        Wc.REM_INV_REQ_ERR, _C, Nak.INVALID_REQUEST, Wc.REM_INV_REQ_ERR, Event.QP_REQ_ERR
    )  # fmt: skip
    SEND_TOO_LONG = Wc.REM_INV_REQ_ERR, _C, Nak.INVALID_REQUEST, Wc.LOC_LEN_ERR
    REMOTE_ACCESS = Wc.REM_ACCESS_ERR, _C, Nak.ACCESS, Wc.LOC_ACCESS_ERR, Event.QP_ACCESS_ERR
    FAULTY_RECEIVE = Wc.REM_OP_ERR, _A, Nak.OPERATIONAL, Wc.LOC_PROT_ERR
    REMOTE_INVALIDATE = Wc.RETRY_EXC_ERR, _J, 0, Wc.MW_BIND_ERR
    # Either side finds this one. The request itself has been carried out.
    CQ_OVERRUN = Wc.SUCCESS, _G, 0, Wc.WR_FLUSH_ERR, Event.QP_FATAL

    def __init__(
        self,
        send: Wc,
        on_rc: ResponderClass | None = None,
        nak: int = 0,
        receive: Wc = Wc.WR_FLUSH_ERR,
        event: Event | None = None,
    ) -> None:
        self.send, self.on_rc, self.nak = send, on_rc, nak
        self.receive, self.event = receive, event

    def responder_class(self, service: QpType, has_srq: bool) -> ResponderClass | None:
        if service is QpType.RC or self.on_rc not in (_B, _C):
            return self.on_rc
        return _E if has_srq else _D


FAILS_THE_QP = frozenset({_A, _C, _G, _J})
ENDS_THE_RECEIVE = frozenset({_A, _C, _E, _J})
REQUESTER_STATE = {QpType.RC: QpState.ERR, QpType.UC: QpState.SQE, QpType.UD: QpState.SQE}
FATAL_NAKS = {row.nak: row.send for row in Failure if row.nak and row.on_rc in FAILS_THE_QP}
"""The status of a request that is answered with each."""


class Refusal(Exception):
    """A responder must not carry out this request."""

    def __init__(self, failure: Failure, why: str) -> None:
        super().__init__(why)
        self.failure = failure
