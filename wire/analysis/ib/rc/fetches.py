"""READs and atomics: how many PSNs each takes, and which of their responses have come."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from wire.analysis.evidence import Holes
from wire.analysis.ib.rc.requests import FULL, READ, REMEMBERED, Request, Requests
from wire.analysis.packets.packet import Packet, Remark
from wire.ib.mtu import MTUS

_MIN_MTU, _MAX_MTU = min(MTUS), max(MTUS)


@dataclass(slots=True)
class _Awaited:
    """The PSNs of the responses that one request has yet to get."""

    start: int
    end: int


class SeenMtu(NamedTuple):
    """A path MTU, and the First or Middle packet that showed it."""

    size: int
    frame: int
    psn: int


@dataclass(slots=True)
class _Response:
    psn: int
    frame: int
    time_ns: int


def packets_for(length: int, mtu: int) -> int:
    return max(-(-length // mtu), 1)


def resumes(first: Request, again: Request) -> bool:
    """Whether a request asks for a part of the READ `first`, at the PSN of that part."""
    if again.opcode != READ:
        return False
    old, new = first.reth, again.reth
    if not (old and new):
        return True
    if again.psn == first.psn:
        return (new.rkey, new.va) == (old.rkey, old.va)
    offsets = ((again.psn - first.psn) * mtu for mtu in MTUS)
    return new.rkey == old.rkey and any(
        0 < new.length <= old.length - offset
        and (new.va == old.va + offset or new.length == old.length - offset)
        for offset in offsets
    )


class Fetches:
    """Only the responder's packets settle how many PSNs a READ takes. Until then it is a guess."""

    def __init__(self, requests: Requests) -> None:
        self.requester_mtu: SeenMtu | None = None
        self.responder_mtu: SeenMtu | None = None
        self.unsized: Request | None = None  # the latest request, if it is a READ of guessed size
        self.awaited: deque[_Awaited] = deque(maxlen=REMEMBERED)
        self.unseen = Holes()  # responses that later ones passed
        self._requests = requests
        self._responses: deque[_Response] = deque(maxlen=REMEMBERED)

    def restart(self) -> None:
        self.unseen.close(self._requests.acked)
        self.awaited.clear()
        self._responses.clear()
        self.requester_mtu = self.responder_mtu = self.unsized = None

    def rewind(self, psn: int) -> None:
        """A new request has this PSN, so those before it took no more."""
        while self.awaited and self.awaited[-1].start >= psn:
            self.awaited.pop()
        if self.awaited:
            self.awaited[-1].end = min(self.awaited[-1].end, psn)

    def add(self, request: Request) -> int:
        """Gives the number of PSNs that a READ or atomic takes: one for each response."""
        is_new, span = request.psn >= self._requests.next, 1
        if request.opcode == READ:
            reth, seen = request.reth, self.responder_mtu or self.requester_mtu
            if is_new and (not reth or (reth.length > _MIN_MTU and not self.responder_mtu)):
                self.unsized = request
            mtu = seen.size if seen else self._requests.limits.mtu or _MAX_MTU
            span = packets_for(reth.length if reth else 0, mtu)
        if is_new:
            self.awaited.append(_Awaited(request.psn, request.psn + span))
        return span

    def answered_in(self, read: Request) -> int:
        """How many PSNs the responder surely takes for a READ."""
        reth, mtu = read.reth, self.responder_mtu
        return packets_for(reth.length, mtu.size) if reth and mtu else 1

    def seen_to_take(self, read: Request) -> int:
        """As `answered_in`, or more if the responses to this READ, the latest, went further."""
        latest = self._responses[-1].psn if self._responses else read.psn
        following = next((sent for sent in self._requests.sent if sent.psn > read.psn), None)
        seen = 0 if following else latest + 1 - read.psn
        return max(self.answered_in(read), seen)

    def size_from_request(self, request: Request) -> None:
        """The request after a READ of guessed size shows where its sender thinks that it ends."""
        read, psn = self.unsized, request.psn
        if not read or psn <= read.psn or psn < self._requests.acked or not (reth := read.reth):
            return
        fits = any(psn == read.psn + packets_for(reth.length, mtu) for mtu in MTUS)
        if fits if psn > self._requests.next else not resumes(read, request):
            self._end_read(psn)

    def learn_mtu(self, packet: Packet, psn: int, unseen_requests: Holes) -> bool:
        """True if this response is the first to show the responder's MTU."""
        if self.responder_mtu or packet.opcode not in FULL or packet.length not in MTUS:
            return False
        self.responder_mtu = SeenMtu(packet.length, packet.number, psn)
        for awaited in self.awaited:
            read = self._requests.holding(awaited.start)
            if read and read is not self.unsized and read.opcode == READ and read.reth:
                end = read.psn + self.answered_in(read)
                if awaited.start < end < awaited.end:  # the guess took in PSNs of other requests
                    unseen_requests.add(end, awaited.end, packet)
                    awaited.end = end
        return True

    def size_from_response(self, packet: Packet, psn: int) -> None:
        read = self.unsized
        if not read or psn < read.psn:
            return
        if read.reth and self.responder_mtu:
            self._end_read(read.psn + self.answered_in(read))
            self.unsized = None
        elif packet.opcode in FULL:
            self._end_read(max(psn + 2, self._requests.next))
        elif psn + 1 > self._requests.next or packet.length == (read.reth and read.reth.length):
            self._end_read(psn + 1)

    def _end_read(self, end: int) -> None:
        self._requests.next = end
        if self.awaited:
            self.awaited[-1].end = end

    def response_frame(self, psn: int) -> int | None:
        return next((seen.frame for seen in reversed(self._responses) if seen.psn == psn), None)

    def reached_ns(self, psn: int) -> int | None:
        """When the responses last got as far as this PSN, or to the one before it."""
        near = (seen.time_ns for seen in reversed(self._responses) if 0 <= psn - seen.psn <= 1)
        return next(near, None)

    def pass_over(self, packet: Packet, psn: int) -> None:
        """`packet` answers `psn`, so the responses before that should have come."""
        awaited = self.awaited
        while awaited and (oldest := awaited[0]).start < psn:
            self.unseen.add(oldest.start, min(oldest.end, psn), packet)
            packet.offer_remark(Remark.AFTER_GAP, "responses missing")
            oldest.start = psn
            if oldest.end <= psn:
                awaited.popleft()

    def arrive(self, psn: int, frame: int, time_ns: int) -> bool:
        """Takes a response that carries data. False if it has come before."""
        self._responses.append(_Response(psn, frame, time_ns))
        awaited = self.awaited
        if awaited and (oldest := awaited[0]).start == psn:
            oldest.start += 1
            if oldest.start >= oldest.end:
                awaited.popleft()
            return True
        return bool(self.unseen.fill(psn, psn + 1)) or psn >= self._requests.acked
