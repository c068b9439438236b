"""Places each packet of one RC flow in its sequence, and hands it to the part that judges it."""

from wire.analysis import formatting as fmt
from wire.analysis.congestion import LONG_PAUSE_NS, PAUSE_REACTION_NS, Congestion
from wire.analysis.evidence import REORDER_NS, Holes, NumberedTally
from wire.analysis.ib.rc.fetches import Fetches, SeenMtu
from wire.analysis.ib.rc.recovery import Recovery, asks_for_one_response
from wire.analysis.ib.rc.requests import FETCHES, FULL, HEAD_SIZE, STARTS, Request, Requests
from wire.analysis.ib.rc.sightings import Sightings
from wire.analysis.ib.rc.violations import Clash, Violations
from wire.analysis.packets.mirror_duplicates import MirrorDuplicates
from wire.analysis.packets.packet import BTH_SIZE, Packet, Remark
from wire.analysis.traffic import Traffic
from wire.capture.encapsulation import Carrier
from wire.capture.frame import Frame
from wire.codec.compiler import FAST
from wire.codec.icrc import ICRC_SIZE
from wire.ib.mtu import MTUS
from wire.ib.opcodes import PSN_MASK, SYNDROME_ACK, SYNDROME_CLASS, Op, psn_difference
from wire.layers.transport import AETH

_LONGEST_PAUSE_NS = 10_000_000
_MOST_MISSED_AT_START = 4096
_ACK = int(Op.ACK)
_SHORTEST_RESET_NS = 100_000_000  # the silence between two lives of one QP number
_SHORTEST_TIMEOUT_NS = 1_000_000  # of those that programs use
_AETH_SIZE = AETH.size()
_read_aeth = FAST.unpacker(AETH, "syndrome", "msn")


class Flow(Traffic):
    """Requests from `src` to `dst`, and their responses."""

    def __init__(
        self, src: str, dst: str, carrier: Carrier, congestion: Congestion, mirror: MirrorDuplicates
    ) -> None:
        self.src, self.dst, self.carrier = src, dst, carrier
        self.src_qp: int | None = None
        self.dst_qp: int | None = None
        self.guessed = False  # other QPs fitted the response that paired this one
        self.answers_hidden = False  # the snap length hides which are ACKs, and which NAKs
        self.requests = Requests()
        self.fetches = Fetches(self.requests)
        self.recovery = Recovery(self.requests, self.fetches, congestion)
        self.violations = Violations(self.requests, self.fetches)
        self._sightings = Sightings(self.requests, self.recovery, mirror)
        self.congestion, self._mirror = congestion, mirror
        super().__init__()

    def forget(self) -> None:
        super().forget()
        self.unseen, self.fetches.unseen = Holes(), Holes()
        self.reordered = NumberedTally()
        self.recovery.forget()
        self.violations.forget()

    @property
    def base(self) -> int:
        """The PSN from which a packet's `position` counts."""
        return self.requests.base

    def request(self, packet: Packet, wire_psn: int, damaged: bool) -> bool:
        """False if the packet is only a second sighting."""
        requests, start = self.requests, packet.transport + BTH_SIZE
        head = packet.data[start : min(start + HEAD_SIZE, packet.end - ICRC_SIZE)]
        request = Request(
            requests.next, packet.number, packet.time_ns, packet.opcode, packet.ackreq,
            packet.length, head, damaged,
        )  # fmt: skip
        if wire_psn != requests.next & PSN_MASK or not requests.started:
            self._place(packet, request, wire_psn)
        psn = request.psn
        packet.flow, packet.position = self, psn - requests.base
        if psn < requests.next:
            if not self._earlier(packet, request):
                return False
        else:
            if self.congestion.last_pause_ns >= requests.last_ns - PAUSE_REACTION_NS:
                self._after_pause(packet)
            self.fetches.unsized = self.violations.open_ack = None
            requests.next = psn + self._first_sighting(request)
            if self.recovery.cursor is not None:
                self.recovery.move_on()
        requests.last_ns = packet.time_ns
        self.count(packet)
        return True

    def take_request(self, request: Request) -> bool:
        """As `request`, if this is the next one and there is nothing to say of it."""
        requests = self.requests
        psn = requests.next
        if (
            request.psn != psn & PSN_MASK
            or self.recovery.cursor is not None
            or self.congestion.last_pause_ns >= requests.last_ns - PAUSE_REACTION_NS
        ):
            return False
        request.psn = psn
        self.fetches.unsized = self.violations.open_ack = None
        requests.next = psn + self._first_sighting(request)
        requests.last_ns, self.last_frame = request.time_ns, request.frame
        self.packets += 1
        return True

    def take_response(
        self, frame: Frame, wire_psn: int, opcode: int, length: int, body: bytes
    ) -> bool:
        """As `response`, if this is the one that is due. `body` is what follows its BTH."""
        requests, fetches = self.requests, self.fetches
        psn = requests.acked + (wire_psn - requests.acked & PSN_MASK)
        if psn >= requests.next or (self.guessed and not requests.at(psn)):
            return False
        awaited = fetches.awaited
        if opcode == _ACK:
            if len(body) < _AETH_SIZE or (awaited and awaited[0].start <= psn):
                return False
            syndrome, msn = _read_aeth(body)
            if syndrome & SYNDROME_CLASS != SYNDROME_ACK:
                return False
            self._note_msn(psn + 1, msn)
            self.recovery.answer_frame = frame.number
        else:
            sized = not fetches.unsized and (fetches.responder_mtu or opcode not in FULL)
            if not (sized and awaited and awaited[0].start == psn):
                return False
            fetches.arrive(psn, frame.number, frame.time_ns)
            self.bytes_read += length
        self._advance(psn + 1, frame.time_ns)
        self.recovery.progress_ns, self.last_frame = frame.time_ns, frame.number
        self.packets += 1
        return True

    def _place(self, packet: Packet, request: Request, wire_psn: int) -> None:
        """Gives a request its unwrapped PSN, which was not the expected one."""
        requests = self.requests
        if not requests.is_near(requests.unwrap(wire_psn)):
            self._restart(packet, wire_psn)
        psn = request.psn = requests.unwrap(wire_psn)
        self.fetches.size_from_request(request)
        if psn > requests.next:
            self.unseen.add(requests.next, psn, packet)
            skipped = fmt.count(psn - requests.next, "PSN")
            packet.offer_remark(Remark.AFTER_GAP, f"{skipped} missing")
            requests.next = psn
        elif psn < requests.next and (clash := self.violations.compare(request)):
            self._differs(packet, clash)

    def _differs(self, packet: Packet, clash: Clash) -> None:
        """Handles an earlier PSN that now carries a different request, which no resend would."""
        psn = clash.second.psn
        if self._was_reset(packet, psn):
            self._restart(packet, psn & PSN_MASK)
            clash.second.psn = self.requests.next
        elif clash.by_payload and self._had_reason(packet, clash):
            self.violations.changed_payload = self.violations.changed_payload or clash
        else:
            self.violations.clash(packet, clash)
            packet.set_remark(Remark.PSN_CLASH)
            self.requests.rewind(psn)
            self.fetches.rewind(psn)

    def _was_reset(self, packet: Packet, psn: int) -> bool:
        """With no CM, a program that runs again may get its old QP number and start as before."""
        requests, attempt = self.requests, self.recovery.attempt
        if requests.limits.first_psns or not requests.base + 1 < requests.next <= requests.acked:
            return False
        if attempt and self.recovery.cursor == psn:  # its first requests were those of last time
            return attempt.psn <= requests.base and attempt.interval_ns >= _SHORTEST_RESET_NS
        return psn == requests.base and packet.time_ns - requests.last_ns >= _SHORTEST_RESET_NS

    def _had_reason(self, packet: Packet, clash: Clash) -> bool:
        """Whether the requester may have been due to send this request again."""
        timeout = self.requests.limits.timeout_ns or _SHORTEST_TIMEOUT_NS
        return (
            packet.time_ns - clash.first.time_ns >= timeout // 2
            or clash.first.psn >= self.requests.acked
            or self.recovery.nak is not None
            or self.recovery.cursor is not None
        )

    def _restart(self, packet: Packet, wire_psn: int) -> None:
        first, advertised = wire_psn, self.requests.limits.first_psns
        if advertised and not self.requests.started and wire_psn not in advertised:
            skipped = psn_difference(wire_psn, advertised[0])
            first -= skipped if 0 < skipped < _MOST_MISSED_AT_START else 0
        self.unseen.close(self.requests.acked)
        self.fetches.restart()
        self.recovery.restart()
        self.violations.restart()
        self.requests.restart(first, packet.time_ns)

    def _first_sighting(self, request: Request) -> int:
        """Records a request. Gives the number of PSNs that it takes."""
        requests, fetches, length = self.requests, self.fetches, request.length
        span = fetches.add(request) if request.opcode in FETCHES else 1
        if request.opcode not in FULL:
            requests.messages += 1
        elif not fetches.requester_mtu and length in MTUS and not request.damaged:
            fetches.requester_mtu = SeenMtu(length, request.frame, request.psn)
        self.bytes_sent += length
        if request.psn >= requests.next:
            requests.sent.append(request)
        return span

    def _after_pause(self, packet: Packet) -> None:
        """Silence after a pause is a stall, unless the sender may just have had nothing to say."""
        requests = self.requests
        silence = packet.time_ns - requests.last_ns
        held = packet.time_ns - self.congestion.last_pause_ns < _LONGEST_PAUSE_NS
        busy = packet.opcode not in STARTS or (held and requests.acked < requests.next)
        if busy and (paused_ns := self.congestion.held_up(packet, silence)):
            self.stalls.add(packet.time_ns, paused_ns)
        elif busy and silence >= LONG_PAUSE_NS:
            self.stalls.add(packet.time_ns, silence)
            self.congestion.blame_pause(packet, silence)

    def _earlier(self, packet: Packet, request: Request) -> bool:
        """A PSN below the highest: sent again, overtaken, or seen twice."""
        psn, recovery, lag_ns = request.psn, self.recovery, self._mirror.since(packet)
        recovery.selective |= asks_for_one_response(packet)
        continues = recovery.continues(packet, psn, lag_ns is not None)
        doubtful = lag_ns is not None and not continues
        if doubtful and self._sightings.is_second_request(packet, psn, lag_ns or 0):
            return False
        if hole := self.unseen.find(psn):
            self.unseen.fill(psn, psn + self._first_sighting(request))
            self.violations.late_request(packet, psn, continues)
        if not continues:
            if hole and not recovery.nak:
                if psn < self.requests.acked:
                    return True  # only the file has them out of order
                now = packet.time_ns
                if now - hole.time_ns < REORDER_NS and not recovery.is_under_way(now):
                    self.reordered.add_at(packet, psn)
                    packet.set_remark(Remark.REORDERED)
                    return True
            self.stalls.add(packet.time_ns, recovery.go_back(packet, psn, hole))
        recovery.resend(packet, psn, continues)
        self.retransmissions += 1
        packet.offer_remark(Remark.RESENT)
        return True

    def response(self, packet: Packet, wire_psn: int) -> bool:
        """As `request`, for an ACK, NAK or response from the responder."""
        requests, syndrome, msn = self.requests, SYNDROME_ACK, 0
        if packet.opcode == _ACK:
            if len(packet.data) < packet.transport + BTH_SIZE + _AETH_SIZE:
                self.answers_hidden = True
                return True
            syndrome, msn = _read_aeth(packet.data, packet.transport + BTH_SIZE)
        psn = requests.unwrap(wire_psn)
        is_nak = syndrome & SYNDROME_CLASS != SYNDROME_ACK
        is_news = requests.started and psn >= requests.acked and not is_nak
        if not is_news and self._sightings.is_second_response(packet, is_nak):
            return False
        self.count(packet)
        requests.answered = True
        if requests.is_near(psn):
            packet.flow, packet.position = self, psn - requests.base
            self._acknowledge(packet, psn, is_nak, msn)
        elif not requests.started:
            self.bytes_read += packet.length
        elif not (is_nak or self.guessed):
            self.violations.early_ack(packet, psn, 0)
        if packet.opcode == _ACK:
            self.recovery.answer_frame = packet.number
        if is_nak:
            if packet.ackreq and psn < requests.unwrap(msn) < requests.next:
                self.recovery.selective = True  # it names a later packet that has arrived
            self.recovery.refused(packet, psn, syndrome, self.unseen.find(psn))
        return True

    def _acknowledge(self, packet: Packet, psn: int, is_nak: bool, msn: int) -> None:
        """Every response acknowledges the requests before it."""
        requests, carries_data = self.requests, packet.opcode != _ACK
        if carries_data:
            if self.fetches.learn_mtu(packet, psn, self.unseen):
                self.violations.check_reads(packet)
            self.fetches.size_from_response(packet, psn)
            if not self.guessed:
                self.violations.check_response(packet, psn)
        reached = psn if is_nak else psn + 1
        if reached > requests.next:
            if not (carries_data or is_nak or self.guessed):
                self.violations.early_ack(packet, psn, msn)
            self.unseen.add(requests.next, reached, packet)
            requests.next = reached
        else:
            self._note_msn(reached, msn)
        self.fetches.pass_over(packet, psn if carries_data else reached)
        if carries_data and self.fetches.arrive(psn, packet.number, packet.time_ns):
            self.bytes_read += packet.length
        elif carries_data:
            packet.offer_remark(Remark.RESENT)
            self.retransmissions += 1
        if reached > requests.acked:
            self._advance(reached, packet.time_ns)
            if not is_nak:
                self.recovery.progress_ns = packet.time_ns

    def _note_msn(self, reached: int, msn: int) -> None:
        if self.violations.msn_offset is None and msn and reached == self.requests.next:
            self.violations.msn_offset = msn - self.requests.messages

    def _advance(self, reached: int, time_ns: int) -> None:
        attempt = self.recovery.attempt
        if attempt and self.requests.acked <= attempt.psn < reached:
            attempt.answered_ns = time_ns
        self.requests.acknowledge(reached)
