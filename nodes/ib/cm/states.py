"""The CM's states, and what moves it between them."""

from enum import Enum, auto


class State(Enum):
    __hash__ = object.__hash__  # Enum's own is written in Python

    IDLE = auto()
    REQ_SENT = auto()
    MRA_REQ_RCVD = auto()
    REQ_RCVD = auto()
    MRA_REQ_SENT = auto()
    REP_SENT = auto()
    MRA_REP_RCVD = auto()
    REP_RCVD = auto()
    MRA_REP_SENT = auto()
    ESTABLISHED = auto()
    DREQ_SENT = auto()
    DREQ_RCVD = auto()
    TIMEWAIT = auto()
    SIDR_REQ_SENT = auto()
    SIDR_REQ_RCVD = auto()


class Input(Enum):
    """The value says in the event log what caused a transition."""

    __hash__ = object.__hash__

    REQ = "a REQ arrived"
    REQ_AGAIN = "the REQ arrived again"
    MRA_REQ = "an MRA for the REQ arrived"
    MRA_REP = "an MRA for the REP arrived"
    REJ = "a REJ arrived"
    REJ_STALE = "a REJ for a stale connection arrived"
    REP = "a REP arrived"
    RTU = "an RTU arrived"
    DREQ = "a DREQ arrived"
    DREP = "a DREP arrived"
    SIDR_REQ = "a SIDR_REQ arrived"
    SIDR_REP = "a SIDR_REP arrived"
    SUPERSEDED = "the peer is using its QP number for a new connection"

    TIMEOUT = "the timer expired"
    RETRIES_SPENT = "the retries are spent"

    CONNECT = "connect"
    RESOLVE = "connect, on a UD id"
    ARM_MRA = "the program is being asked"
    DEFER = "defer"
    ACCEPT = "accept"
    REJECT = "reject"
    ESTABLISH = "establish"
    NOTIFY = "notify"
    DISCONNECT = "disconnect"
    DESTROY = "destroy"
    DISCARD = "the callback is out of memory"
