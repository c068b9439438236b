"""Sorts transport packets into flows, and pairs their QPs where no CM did."""

from collections import defaultdict
from enum import IntEnum
from itertools import islice
from typing import NamedTuple

from wire.analysis.congestion import Congestion
from wire.analysis.evidence import NumberedTally
from wire.analysis.ib.rc import Flow, Limits
from wire.analysis.packets.mirror_duplicates import MirrorDuplicates
from wire.analysis.packets.packet import Packet
from wire.analysis.report import Endpoint
from wire.analysis.traffic import Traffic
from wire.capture.encapsulation import Carrier
from wire.ib.opcodes import PSN_MASK, SERVICE_MASK, UC, psn_difference

Key = tuple[str, str, int]  # a packet's source, destination and destination QP

_MAX_CANDIDATES = 1024


class _Match(IntEnum):
    """How a response's PSN fits a flow, the best first."""

    EXACT = 0
    OUTSTANDING = 1
    NEAR = 2
    NONE = 3


class _Fit(NamedTuple):
    match: _Match
    frame: int = 0  # of the request: of equal matches, the oldest wins


class Datagrams(Traffic):
    """UC or UD packets to one QP. Nothing answers them."""

    def __init__(self, packet: Packet, qp: int) -> None:
        super().__init__()
        self.src, self.dst, self.dst_qp, self.carrier = packet.src, packet.dst, qp, packet.carrier
        self.src_qp: int | None = None
        self.connected = packet.opcode & SERVICE_MASK == UC
        self._next: int | None = None

    def forget(self) -> None:
        super().forget()
        self.gaps = NumberedTally()

    def receive(self, packet: Packet, psn: int) -> None:
        self.count(packet)
        self.bytes_sent += packet.length
        if self.connected:
            if self._next is not None and psn_difference(psn, self._next) > 0:
                self.gaps.add_at(packet, self._next)
            self._next = (psn + 1) & PSN_MASK


class QueuePairs:
    def __init__(self, congestion: Congestion, mirror: MirrorDuplicates) -> None:
        self.flows: dict[Flow, None] = {}
        self.datagrams: list[Datagrams] = []
        self.pairings = 0  # how often responses have gone over from one flow to another
        self._congestion, self._mirror = congestion, mirror
        self._requests: dict[Key, Flow] = {}
        self._responses: dict[Key, Flow] = {}
        self._datagrams: dict[Key, Datagrams] = {}
        # By (src, dst): the flows whose requester's QP is unknown, or only guessed.
        self._open: defaultdict[tuple[str, str], dict[Flow, None]] = defaultdict(dict)
        self._strays: dict[Key, tuple[Flow, Packet]] = {}  # responses that fit no request yet

    def bind(self, src: Endpoint, dst: Endpoint, carrier: Carrier, limits: Limits) -> Flow:
        """The CM has connected these QPs: whatever used their numbers before is over."""
        assert src.qp is not None and dst.qp is not None
        flow = self._new_flow(src.host, dst.host, carrier)
        flow.src_qp, flow.dst_qp, flow.requests.limits = src.qp, dst.qp, limits
        self._requests[src.host, dst.host, dst.qp] = flow
        self._responses[dst.host, src.host, src.qp] = flow
        self._datagrams.pop((src.host, dst.host, dst.qp), None)
        return flow

    def _new_flow(self, src: str, dst: str, carrier: Carrier) -> Flow:
        flow = Flow(src, dst, carrier, self._congestion, self._mirror)
        self.flows[flow] = None
        return flow

    def expects(self, packet: Packet, qp: int, psn: int) -> bool:
        """Whether a request, though damaged, has a QP and PSN that fit a known flow."""
        flow = self._requests.get((packet.src, packet.dst, qp))
        if flow is None:
            return False
        if not flow.requests.started:
            return psn in flow.requests.limits.first_psns
        return flow.requests.acked <= flow.requests.unwrap(psn) <= flow.requests.next

    def request(self, packet: Packet, qp: int, psn: int, damaged: bool) -> bool:
        flow = self._requests.get((packet.src, packet.dst, qp))
        if flow is None:
            flow = self._adopt(packet, psn)
            if flow is None:
                flow = self._new_flow(packet.src, packet.dst, packet.carrier)
                self._open[packet.src, packet.dst][flow] = None
            flow.dst_qp = qp
            self._requests[packet.src, packet.dst, qp] = flow
        return flow.request(packet, psn, damaged)

    def _adopt(self, packet: Packet, psn: int) -> Flow | None:
        """A capture may start with the NAK that asks for this request."""
        for key, (stray, nak) in islice(reversed(self._strays.items()), _MAX_CANDIDATES):
            asks = nak.kinds[0].startswith("rc.nak") and nak.psn == psn
            if asks and key[:2] == (packet.dst, packet.src):
                del self._strays[key]
                self._responses[key] = stray
                return stray
        return None

    def response(self, packet: Packet, qp: int, psn: int) -> bool:
        key = packet.src, packet.dst, qp
        flow = self._responses.get(key)
        if flow is None:
            out_of_sequence = packet.kinds[0] == "rc.nak.sequence"
            flow = self._pair(key, psn, out_of_sequence) or self._stray(key, packet)
        elif flow.guessed and _fit(flow, psn).match != _Match.EXACT:
            flow = self._reconsider(flow, psn)
        return flow.response(packet, psn)

    def is_paired(self, response: Packet, flow: Flow) -> bool:
        """Whether further responses to this one's QP will go to `flow` too, if they fit it."""
        return self._responses.get((response.src, response.dst, response.qp or 0)) is flow

    def datagram(self, packet: Packet, qp: int, psn: int) -> None:
        key = packet.src, packet.dst, qp
        if key not in self._datagrams:
            self._datagrams[key] = Datagrams(packet, qp)
            self.datagrams.append(self._datagrams[key])
        self._datagrams[key].receive(packet, psn)

    def _candidates(self, src: str, dst: str) -> list[Flow]:
        return list(islice(reversed(self._open.get((src, dst), {})), _MAX_CANDIDATES))

    def _pair(self, key: Key, psn: int, out_of_sequence: bool = False) -> Flow | None:
        """Finds the flow that a response to an unknown QP answers, by its PSN."""
        responder, requester, qp = key
        unpaired = [flow for flow in self._candidates(requester, responder) if flow.src_qp is None]
        reverse = self._requests.get(key)
        opposite = next((f for f in unpaired if reverse and f.dst_qp == reverse.src_qp), None)
        fitting = [flow for flow in unpaired if _fit(flow, psn).match <= _Match.NEAR]
        if opposite and reverse and not reverse.guessed:
            fitting = [opposite]
        elif not fitting and len(unpaired) == 1:
            # QPs that disagree about the PSN fit nowhere, and their requester goes on resending.
            attempt = unpaired[0].recovery.attempt
            if out_of_sequence or (attempt and attempt.psn == unpaired[0].base):
                fitting = unpaired
        if not fitting:
            return None
        flow = min(
            fitting, key=lambda f: (_fit(f, psn).match, f is not opposite, _fit(f, psn).frame)
        )
        flow.src_qp, self._responses[key] = qp, flow
        # Programs often start all their QPs at one PSN, so only later packets can tell them apart.
        rivals = self._candidates(requester, responder)
        flow.guessed = any(
            other is not flow and abs(psn_difference(psn, other.requests.next)) < 4096
            for other in rivals
        )
        if not flow.guessed:
            del self._open[requester, responder][flow]
        stray, _ = self._strays.pop(key, (None, None))
        if stray:
            stray.dst_qp = flow.dst_qp
        return flow

    def _reconsider(self, flow: Flow, psn: int) -> Flow:
        """A response does not fit the flow it was guessed for: another may fit it exactly."""
        rivals = [
            f for f in self._candidates(flow.src, flow.dst) if _fit(f, psn).match == _Match.EXACT
        ]
        if not rivals or flow.base <= flow.requests.unwrap(psn) < flow.requests.next:
            return flow
        rival = min(rivals, key=lambda f: _fit(f, psn))
        flow.src_qp, rival.src_qp, rival.guessed = rival.src_qp, flow.src_qp, True
        self.pairings += 1
        for swapped in (flow, rival):
            if swapped.src_qp is not None:
                self._responses[swapped.dst, swapped.src, swapped.src_qp] = swapped
        return rival

    def _stray(self, key: Key, packet: Packet) -> Flow:
        if key in self._strays:
            flow = self._strays[key][0]
        else:
            flow = self._new_flow(packet.dst, packet.src, packet.carrier)
            flow.src_qp = key[2]
        self._strays[key] = flow, packet
        return flow

    def finish(self) -> None:
        """Pairs what only the whole capture can: late requests, and lone UC and UD flows."""
        for key, (stray, packet) in list(self._strays.items()):
            assert packet.psn is not None
            if flow := self._pair(key, packet.psn):
                requests = flow.requests
                reached = min(requests.unwrap(packet.psn) + 1, requests.next)
                requests.acked = max(requests.acked, reached)
                requests.answered = stray.requests.answered
        by_path: defaultdict[tuple[str, str, bool], list[Datagrams]] = defaultdict(list)
        for stream in self.datagrams:
            by_path[stream.src, stream.dst, stream.connected].append(stream)
        for (src, dst, connected), streams in by_path.items():
            back = by_path.get((dst, src, connected), [])
            if len(streams) == len(back) == 1 and src != dst:
                streams[0].src_qp = back[0].dst_qp


def _fit(flow: Flow, wire_psn: int) -> _Fit:
    requests = flow.requests
    psn = requests.unwrap(wire_psn)
    if not requests.acked <= psn < requests.next:
        return _Fit(_Match.NEAR if requests.base <= psn <= requests.next else _Match.NONE)
    if request := requests.holding(psn):
        return _Fit(_Match.EXACT if request.psn == psn else _Match.OUTSTANDING, request.frame)
    return _Fit(_Match.OUTSTANDING)
