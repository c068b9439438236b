"""Infers loss: what the responder refused, and why the requester went back."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from wire.analysis.congestion import Congestion, Sign
from wire.analysis.evidence import REORDER_NS, Hole, Tally
from wire.analysis.ib.rc.fetches import Fetches
from wire.analysis.ib.rc.requests import FETCHES, FULL, READ, STARTS, Request, Requests
from wire.analysis.packets.packet import Packet
from wire.ib.opcodes import RNR_DELAY_US, SYNDROME_CLASS, SYNDROME_RNR, Nak

TIMER_SLACK = 0.9  # a capture may show a wait this much shorter than the timer behind it
_UNKNOWN_TIMEOUT_NS = 10**9
_SOLICITED = 0x80


class Cause(Enum):
    """Why a requester went back, by its name in a finding's details."""

    SEQUENCE_NAK = "sequence-nak"
    RNR_NAK = "rnr-nak"
    TIMEOUT = "timeout"
    ACK_LOST = "ack-lost"
    RESPONSE_LOST = "response-lost"
    UNSEEN_NAK = "unseen-nak"  # too soon for its timeout


class PendingNak(NamedTuple):
    """A NAK that no retransmission has followed yet."""

    psn: int
    time_ns: int
    wait_ns: int  # 0 for a sequence NAK
    in_a_row: int


@dataclass(slots=True)
class Attempt(Tally):
    """Successive retransmissions from one PSN. It counts those that spend retry_cnt."""

    psn: int = 0
    request: Request | None = None
    cause: Cause = Cause.TIMEOUT
    interval_ns: int = 0
    resent_ns: int = 0
    restarts: int = 0  # the times that a NAK sent it back to the message's start: go-back-0
    messages: int = 0  # that had ended when it began
    moved_on: bool = False  # new requests followed the last retransmission
    answered_ns: int = 0  # when the PSN was first acknowledged, if that came after a resend


@dataclass(slots=True)
class Resends(Tally):
    """The times that the requester went back, other than after an RNR NAK."""

    psn: int = 0
    lost_frame: int | None = None  # the packet whose loss caused the first, if it was captured
    packets: int = 0
    causes: Counter[Cause] = field(default_factory=Counter)
    beside: set[Sign] = field(default_factory=set)


@dataclass(slots=True)
class Naks(Tally):
    """NAKs of one class. The fields describe the first."""

    psn: int = 0
    syndrome: int = 0
    request: Request | None = None
    skipped: bool = False  # the capture lacks that PSN too


class Recovery:
    def __init__(self, requests: Requests, fetches: Fetches, congestion: Congestion) -> None:
        self.nak: PendingNak | None = None
        self.attempt: Attempt | None = None
        self.cursor: int | None = None  # the PSN that would continue a retransmission
        self.failed = self.has_resent = False
        self.selective = False  # the ends repeat single packets, and only timeouts spend retries
        self.progress_ns = 0  # when an ACK last covered something new
        self.answer_frame = 0  # of the latest ACK or NAK
        self._requests, self._fetches, self._congestion = requests, fetches, congestion
        self._last_rnr: PendingNak | None = None
        self._refused: Request | None = None  # what the latest sequence NAK asked for
        self.forget()

    def forget(self) -> None:
        self.resends = Resends()
        self.rnr_naks, self.sequence_naks, self.fatal_naks = Naks(), Naks(), Naks()

    def restart(self) -> None:
        self.attempt = self.nak = self.cursor = None
        self.failed = False

    @property
    def pending_rnr(self) -> PendingNak | None:
        """The RNR NAK of a request that has not got through since."""
        nak = self.nak
        return nak if nak and nak.wait_ns and nak.psn >= self._requests.acked else None

    def is_under_way(self, now_ns: int) -> bool:
        return self.attempt is not None and now_ns - self.attempt.resent_ns < REORDER_NS

    def continues(self, packet: Packet, psn: int, is_repeat: bool) -> bool:
        """Whether this earlier PSN belongs to the retransmission that is going on."""
        if self.cursor is None or (self.nak and self.nak.psn == psn):
            return False
        soon = packet.time_ns - self._requests.last_ns < REORDER_NS
        return psn == self.cursor or (psn > self.cursor and soon and not is_repeat)

    def go_back(self, packet: Packet, psn: int, hole: Hole | None) -> int:
        """A retransmission starts here. Gives how long the requester stood still before it."""
        now, original = packet.time_ns, self._requests.holding(psn)
        if original and original.psn != psn and original.opcode != READ:
            original = None
        known = hole or original
        sent_ns = known.time_ns if known else self._requests.last_ns
        attempt = self.attempt
        since_ns = max(sent_ns, attempt.resent_ns if attempt else 0)
        stall = interval = max(now - max(since_ns, self.progress_ns), 0)
        cause = self._cause(packet, psn, stall)
        wasted = cause is Cause.RESPONSE_LOST and not asks_for_one_response(packet)
        if wasted and (reached_ns := self._fetches.reached_ns(psn)) is not None:
            stall = max(now - max(since_ns, reached_ns), stall)  # later responses were no progress
        free = self.selective and cause in (Cause.SEQUENCE_NAK, Cause.RESPONSE_LOST)
        if attempt is None or attempt.psn != psn or free:
            attempt = self.attempt = Attempt(
                psn=psn, request=original, messages=self._requests.messages
            )
            attempt.cite(original.frame if original else packet.number)
        from_start = packet.opcode in STARTS and packet.opcode in FULL
        if from_start and self.nak and not self.nak.wait_ns and psn < self.nak.psn:
            attempt.restarts += 1
        attempt.cause, attempt.interval_ns, attempt.resent_ns = cause, interval, now
        attempt.moved_on, self.nak, self.has_resent = False, None, True
        tally = self.rnr_naks if cause is Cause.RNR_NAK else self.resends
        tally.stalled_ns += stall
        if original:
            tally.cite(original.frame)
        if cause is Cause.RNR_NAK:
            tally.cite(packet.number)
            return stall
        attempt.add(packet)
        packet.lost_frame = self._lost_frame(psn, cause)
        if self.resends.add(packet):
            self.resends.psn, self.resends.lost_frame = psn, packet.lost_frame
            self.resends.cite(self.resends.lost_frame or packet.number)
        self.resends.causes[cause] += 1
        self.resends.beside |= self._congestion.beside(packet, stall)
        return stall

    def _lost_frame(self, psn: int, cause: Cause) -> int | None:
        if cause is Cause.ACK_LOST:
            return self.answer_frame or None
        if cause is Cause.RESPONSE_LOST:
            return self._fetches.response_frame(psn)
        if cause is Cause.SEQUENCE_NAK:
            request = self._refused
        elif (request := self._requests.at(psn)) and cause is Cause.TIMEOUT:
            # Had the first packet that asks for an ACK arrived, an ACK or a NAK would have come.
            asking = (sent for sent in self._requests.sent if sent.psn >= psn and sent.ackreq)
            request = next(asking, request)
        return request.frame if request else None

    def resend(self, packet: Packet, psn: int, continues: bool) -> None:
        assert self.attempt
        if self.attempt.cause is not Cause.RNR_NAK:
            self.resends.packets += 1
            if continues:
                self.resends.cite(packet.number)
        self.cursor = psn + 1

    def move_on(self) -> None:
        """A new request ends the retransmission."""
        assert self.attempt
        self.cursor, self.attempt.moved_on = None, True

    def _cause(self, packet: Packet, psn: int, stall: int) -> Cause:
        requests, nak = self._requests, self.nak
        timeout = requests.limits.timeout_ns
        if asks_for_one_response(packet):
            return Cause.RESPONSE_LOST
        if self.selective and not nak and timeout and stall < timeout // 2:
            return Cause.SEQUENCE_NAK  # an earlier one has shown this gap too
        if nak:
            waited = packet.time_ns - nak.time_ns
            if nak.wait_ns:
                # After its own timeout, and sooner than the NAK asked: the NAK never arrived.
                unheard = timeout and timeout <= waited / TIMER_SLACK < nak.wait_ns
                return Cause.ACK_LOST if unheard else Cause.RNR_NAK
            if nak.psn < requests.base <= psn:
                return Cause.TIMEOUT  # it never sent that PSN, so it ignored the NAK
            heeded = waited < (timeout or _UNKNOWN_TIMEOUT_NS) * TIMER_SLACK
            return Cause.SEQUENCE_NAK if heeded else Cause.ACK_LOST
        if psn < requests.acked:
            return Cause.RESPONSE_LOST if packet.opcode in FETCHES else Cause.ACK_LOST
        if packet.opcode == READ and not requests.at(psn):  # resumed in mid-message
            return Cause.RESPONSE_LOST if requests.answered else Cause.TIMEOUT
        return Cause.UNSEEN_NAK if timeout and stall < timeout // 2 else Cause.TIMEOUT

    def refused(self, packet: Packet, psn: int, syndrome: int, hole: Hole | None) -> None:
        """A NAK. `hole` is where the capture lacks its PSN."""
        request = seen = self._requests.at(psn)
        if syndrome & SYNDROME_CLASS == SYNDROME_RNR:
            last, wait_ns = self._last_rnr, rnr_wait_ns(syndrome)
            in_a_row = last.in_a_row + 1 if last and last.psn == psn else 1
            self.nak = self._last_rnr = PendingNak(psn, packet.time_ns, wait_ns, in_a_row)
            naks = self.rnr_naks
        elif syndrome == Nak.SEQUENCE:
            self.nak, naks = PendingNak(psn, packet.time_ns, 0, 1), self.sequence_naks
            self._refused = request
        else:
            self.failed, naks = True, self.fatal_naks
            request = self._requests.message_start(psn) or seen
        if naks.add(packet):
            naks.psn, naks.syndrome, naks.request, naks.skipped = psn, syndrome, request, bool(hole)
        if evidence := hole or seen:
            naks.cite(evidence.frame)


def asks_for_one_response(packet: Packet) -> bool:
    """A repeated READ with the solicited bit, as rdmalab's selective repeat sends it."""
    return packet.opcode == READ and bool(packet.data[packet.transport + 1] & _SOLICITED)


def rnr_wait_ns(syndrome: int) -> int:
    return RNR_DELAY_US[syndrome & ~SYNDROME_CLASS] * 1000
