"""The PSNs that a requester has used, and the requests that took them."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from wire.codec.compiler import FAST
from wire.ib.opcodes import OPCODES, Op, psn_difference
from wire.layers.transport import FETH, RETH, AtomicETH

READ = int(Op.READ_REQUEST)
ATOMICS = frozenset({int(Op.COMPARE_SWAP), int(Op.FETCH_ADD)})
FETCHES = ATOMICS | {READ, int(Op.ATOMIC_WRITE), int(Op.FLUSH)}
STARTS = frozenset(code for code, info in OPCODES.items() if info.first)
FULL = frozenset(code for code, info in OPCODES.items() if not info.last)  # one MTU long
REMEMBERED = 512
HEAD_SIZE = AtomicETH.size()  # the longest header that follows a request's BTH

_REMEMBERED_ACKED = 32
_FAR = 1 << 17  # a PSN this far from the rest means that the QP was reset
_RETH_AT = {
    code: FETH.size() if "FETH" in info.headers else 0
    for code, info in OPCODES.items()
    if "RETH" in info.headers
}
_RETH_SIZE = RETH.size()
_read_reth = FAST.unpacker(RETH, "va", "rkey", "length")
_read_atomic = FAST.unpacker(AtomicETH, "va")


@dataclass(frozen=True, slots=True)
class Limits:
    """What the CM told of a requester. An ack timeout of 0 means none."""

    retry_cnt: int | None = None
    rnr_retry: int | None = None
    timeout_ns: int | None = None
    mtu: int | None = None
    first_psns: tuple[int, ...] = ()  # the one that Linux would use comes first


class Reth(NamedTuple):
    va: int
    rkey: int
    length: int


class Request:
    """A request packet as first seen."""

    __slots__ = ("ackreq", "damaged", "frame", "head", "length", "opcode", "psn", "time_ns")

    def __init__(
        self,
        psn: int,
        frame: int,
        time_ns: int,
        opcode: int,
        ackreq: int,
        length: int,
        head: bytes,
        damaged: bool = False,
    ) -> None:
        self.psn, self.frame, self.time_ns = psn, frame, time_ns
        self.opcode, self.ackreq = opcode, ackreq
        self.length = length  # of its payload
        self.head = head  # the first bytes after its BTH
        self.damaged = damaged  # its ICRC was wrong

    @property
    def ends_message(self) -> bool:
        return self.opcode not in FULL

    @property
    def reth(self) -> Reth | None:
        at = _RETH_AT.get(self.opcode)
        if at is not None and len(self.head) >= at + _RETH_SIZE:
            return Reth(*_read_reth(self.head, at))
        return None

    @property
    def atomic_address(self) -> int | None:
        if self.opcode in ATOMICS and len(self.head) >= HEAD_SIZE:
            return int(_read_atomic(self.head)[0])
        return reth.va if self.opcode == Op.ATOMIC_WRITE and (reth := self.reth) else None


class Requests:
    """`next` is one past the highest PSN used, and `acked` one past the highest acknowledged."""

    def __init__(self) -> None:
        self.limits = Limits()
        self.started = self.answered = False
        self.base = self.next = self.acked = 0
        self.messages = 0  # that have ended, which is what a responder's MSN counts
        self.last_ns = 0  # when the latest request was seen
        self.sent: deque[Request] = deque(maxlen=REMEMBERED)

    def restart(self, first: int, time_ns: int) -> None:
        self.base = self.next = self.acked = first
        self.started, self.last_ns, self.messages = True, time_ns, 0
        self.sent.clear()

    def rewind(self, psn: int) -> None:
        """The requester takes this PSN for the next one, though it seemed used."""
        self.next, self.acked = psn, min(self.acked, psn)
        while self.sent and self.sent[-1].psn >= psn:
            self.sent.pop()

    def unwrap(self, wire_psn: int) -> int:
        return self.next + psn_difference(wire_psn, self.next)

    def is_near(self, psn: int) -> bool:
        return self.started and self.acked - _FAR < psn < self.next + _FAR

    def holding(self, psn: int) -> Request | None:
        """The request that holds this PSN, or else the nearest one before it."""
        return next((request for request in reversed(self.sent) if request.psn <= psn), None)

    def at(self, psn: int) -> Request | None:
        request = self.holding(psn)
        return request if request and request.psn == psn else None

    def message_start(self, psn: int) -> Request | None:
        """The first packet of the message that this PSN belongs to."""
        for request in reversed(self.sent):
            if request.psn < psn and request.ends_message:
                return None  # an earlier message: the capture lacks the start of this one
            if request.psn <= psn and request.opcode in STARTS:
                return request
        return None

    def oldest_unacknowledged(self) -> Request | None:
        return next((request for request in self.sent if request.psn >= self.acked), None)

    def acknowledge(self, reached: int) -> None:
        self.acked, sent = reached, self.sent
        while len(sent) > _REMEMBERED_ACKED and sent[_REMEMBERED_ACKED].psn < reached:
            sent.popleft()
