"""Follows one direction of a TCP connection, and hands its bytes to MPA in order."""

import heapq
from collections import deque

from wire.analysis.congestion import Congestion
from wire.analysis.evidence import REORDER_NS, Holes, NumberedTally, Tally
from wire.analysis.iwarp.mpa import MpaReader
from wire.analysis.iwarp.tallies import Closes, Resends
from wire.analysis.packets.mirror_duplicates import MirrorDuplicates
from wire.analysis.packets.packet import Packet, Remark, Segment
from wire.analysis.report import Endpoint
from wire.analysis.traffic import Traffic
from wire.capture.frame import Frame
from wire.codec.checksum import checksum
from wire.codec.inet import PROTOCOL_TCP
from wire.iwarp.classify import FrameMap
from wire.iwarp.reassembly import SEQ_MASK, unwrap
from wire.layers.overlay import ACK, FIN, PSH, RST, SYN

_MAX_EARLY = 1024
_MAX_DOUBTFUL = 64
_SUMS_TO_JUDGE = 3
_MAX_IN_FLIGHT = 1024
_FAR = 1 << 30


class InFlight:
    """A segment that has not been acknowledged."""

    __slots__ = ("end", "frame", "kind")

    def __init__(self, end: int, frame: int, kind: str) -> None:
        self.end, self.frame, self.kind = end, frame, kind


class Direction(Traffic):
    """The bytes that one end sends. Sequence numbers are unwrapped."""

    def __init__(self, end: Endpoint, congestion: Congestion, mirror: MirrorDuplicates) -> None:
        self.end = end
        self.peer: Direction = self
        self.reader = MpaReader(self)
        super().__init__()
        self.first: int | None = None
        self.high = self.acked = 0
        self.syn, self.fin, self.reset = Tally(), Closes(), Closes()
        self.in_flight: deque[InFlight] = deque(maxlen=_MAX_IN_FLIGHT)
        self.attempt = NumberedTally()  # successive retransmissions of one segment
        self.heard = False
        self._congestion, self._mirror = congestion, mirror
        self._delivered = 0
        self._ack_frame = 0  # of the peer's latest ACK for something new
        self._early: list[tuple[int, int, Packet]] = []
        self._doubtful: dict[int, Packet] = {}  # bad checksums, until the peer's verdict is seen
        self.checks_sums: bool | None = None
        self._waiting_ns = 0  # since when the oldest unacknowledged byte has waited
        self._duplicate_acks = 0
        self._closed_window_ns: int | None = None
        self._mirrored = False

    def forget(self) -> None:
        super().forget()
        self.unseen, self.resends = Holes(), Resends()
        self.bad_checksums, self.closed_windows = Tally(), Tally()
        self.reader.forget()

    def segment(self, packet: Packet, segment: Segment) -> bool:
        """False if the packet is only a second sighting."""
        repeat = not self._is_news(packet, segment) and self._mirror.since(packet) is not None
        flags, self.heard = segment.flags, True
        if self.first is None:
            self.first = self.high = self.acked = self._delivered = segment.seq + bool(flags & SYN)
        seq = unwrap(segment.seq, self.high)
        once_only = flags & (SYN | FIN | RST) or packet.length
        if repeat and (
            self._mirror.certain or (once_only and not self._provoked(segment, seq, packet.time_ns))
        ):
            self._mirrored = self.peer._mirrored = True
            return False
        self.count(packet)
        sound = self._checksum_holds(packet)
        if not sound and (not packet.length or seq > self.high):
            self._discarded(packet, seq)
            return True
        if flags & RST:
            self._close(self.reset, packet, segment, seq)
            return True
        if flags & ACK and sound and not (repeat and self._mirrored):
            self.peer._acknowledged(packet, segment)
        if flags & SYN:
            self._synchronise(packet)
        elif packet.length and abs(seq - self.high) < _FAR:
            self._data(packet, seq, sound)
        if flags & FIN:
            self._close(self.fin, packet, segment, seq + packet.length)
        return True

    def _is_news(self, packet: Packet, segment: Segment) -> bool:
        """Whether it brings the next bytes or acknowledges more, which a copy never does."""
        if segment.flags | PSH != ACK | PSH or self._doubtful:
            return False
        if packet.length:
            return self.first is not None and segment.seq == self.high & SEQ_MASK
        peer = self.peer
        return 0 < segment.ack - peer.acked & SEQ_MASK <= peer.high - peer.acked

    def take(
        self,
        frame: Frame,
        seq: int,
        ack: int,
        window: int,
        start: int,
        end: int,
        frames: FrameMap | None,
    ) -> bool:
        """As `segment`, for a sound one that is news, if there is nothing more to say of it.

        Its payload lies from `start` to `end` in the frame.
        """
        peer = self.peer
        acked = peer.acked + (ack - peer.acked & SEQ_MASK)
        if (
            acked > peer.high
            or not window
            or peer._closed_window_ns is not None
            or peer.fin.count
            or peer._doubtful
            or self._doubtful
            or (self.checks_sums is None and end <= len(frame.data))
        ):
            return False
        if start < end:
            high = self.high
            if seq != high & SEQ_MASK or self._delivered != high or self._early:
                return False
            if not (kind := self.reader.take(frame, high, start, end, frames)):
                return False
            if self.acked >= high:
                self._waiting_ns = frame.time_ns
            self.high = self._delivered = high = high + end - start
            self.in_flight.append(InFlight(high, frame.number, kind))
        elif acked == peer.acked:
            return False
        if acked > peer.acked:
            peer._advance(acked, frame.number, frame.time_ns)
        self.packets += 1
        self.last_frame = frame.number
        return True

    def _close(self, closes: Closes, packet: Packet, segment: Segment, seq: int) -> None:
        if closes.add(packet):
            closes.seq = seq
            closes.ack = unwrap(segment.ack, self.peer.high) if segment.flags & ACK else None

    def _provoked(self, segment: Segment, seq: int, now: int) -> bool:
        """Whether the sender had reason to repeat a segment so soon."""
        if segment.flags & RST:  # every segment to a closed port draws one, and they are all alike
            return not self._mirrored and self.reset.count < self.peer.packets
        if self._mirrored:
            asked_for = self._duplicate_acks and seq == self.acked
            return bool(asked_for) and not self._is_resending(seq)
        # A mirror doubles packets from the start, not only once a recovery is under way.
        recent = (
            d.attempt.count and now - d.attempt.last_ns < REORDER_NS for d in (self, self.peer)
        )
        return bool(self._duplicate_acks) or any(recent)

    def _is_resending(self, seq: int) -> bool:
        return self.attempt.count > 0 and self.attempt.first == seq

    def _checksum_holds(self, packet: Packet) -> bool:
        """Offload leaves checksums unset, so they count only if one of the first is right."""
        data, ip = packet.data, packet.network
        if self.checks_sums is False or packet.end > len(data):
            return True
        addresses = data[ip + 12 : ip + 20] if data[ip] >> 4 == 4 else data[ip + 8 : ip + 40]
        rest = (PROTOCOL_TCP + packet.end - packet.transport).to_bytes(4)
        right = not checksum(addresses + rest + data[packet.transport : packet.end])
        if self.checks_sums is None:
            if right or self.packets >= _SUMS_TO_JUDGE:
                self.checks_sums = right
            return True
        return right

    def _discarded(self, packet: Packet, seq: int) -> None:
        packet.set_remark(Remark.DAMAGED, "bad checksum")
        if packet.length:
            self._doubtful[seq] = packet
        if len(self._doubtful) > _MAX_DOUBTFUL:
            self._trust_doubtful()

    def _synchronise(self, packet: Packet) -> None:
        if self.syn.count:
            self._resent(packet, self.high - 1, self.syn.last_ns, self.syn.frames[0])
        self.syn.add(packet)
        self.reader.from_syn = True

    def _data(self, packet: Packet, seq: int, sound: bool) -> None:
        assert self.first is not None
        end, now = seq + packet.length, packet.time_ns
        packet.flow, packet.position = self, seq - self.first
        if packet.length == 1 and end == self.high == self.acked:
            return  # a keep-alive
        if self.acked >= self.high:
            self._waiting_ns = now
        if seq > self.high:
            self.unseen.add(self.high, seq, packet)
            packet.set_remark(Remark.AFTER_GAP, "bytes missing")
        elif seq < self.high:
            hole = self.unseen.fill(seq, end)
            overtaken = hole and now - hole.time_ns < REORDER_NS and not self._duplicate_acks
            if not overtaken and not (hole and end <= self.acked):
                self._resent(packet, seq, self._waiting_ns, None if hole else self._lost(seq))
        if end > self.high:
            self.high = end
            self.in_flight.append(InFlight(end, packet.number, packet.kinds[0]))
        if (damaged := self._doubtful.pop(seq, None)) and sound:
            self.bad_checksums.add(damaged)
        if sound:
            self._deliver(seq, packet)
        else:
            self._discarded(packet, seq)

    def _lost(self, seq: int) -> int | None:
        """The frame whose loss made the sender repeat this byte: the byte's own, or its ACK's."""
        if seq < self.acked:
            return self._ack_frame or None
        return next((sent.frame for sent in self.in_flight if sent.end > seq), None)

    def _resent(self, packet: Packet, seq: int, since_ns: int, lost_frame: int | None) -> None:
        stall = max(packet.time_ns - since_ns, 0)
        self._waiting_ns, packet.lost_frame = packet.time_ns, lost_frame
        if not self._is_resending(seq):
            self.attempt = NumberedTally()
        self.attempt.add_at(packet, seq)
        self.retransmissions += 1
        self.stalls.add(packet.time_ns, stall)
        tally = self.resends
        if tally.add(packet):
            tally.what, tally.seq, tally.lost_frame = packet.summary, seq, lost_frame
        tally.stalled_ns += stall
        tally.beside |= self._congestion.beside(packet, stall)
        if lost_frame:
            tally.cite(lost_frame)
        packet.set_remark(Remark.RESENT)

    def _acknowledged(self, packet: Packet, segment: Segment) -> None:
        """The peer sent `packet`."""
        if self.first is None:
            return
        ack = unwrap(segment.ack, self.high)
        if self.fin.count:
            ack = min(ack, self.fin.seq)
        if self.acked < ack < self.high + _FAR:
            self._advance(ack, packet.number, packet.time_ns)
            if ack > self.high + 1:  # one more may be a FIN that the capture missed
                self.unseen.add(self.high, ack, packet)
                self.high = ack
            if any(seq < ack for seq in self._doubtful):
                self._trust_doubtful()
        elif ack == self.acked < self.high and not packet.length:
            self._duplicate_acks += 1
        if not packet.length and not segment.flags & SYN:
            packet.flow, packet.position = self, ack - self.first
        self._window(packet, segment.window)

    def _advance(self, ack: int, frame: int, time_ns: int) -> None:
        self.acked, self._duplicate_acks = ack, 0
        self._ack_frame, self._waiting_ns = frame, time_ns
        in_flight = self.in_flight
        while in_flight and in_flight[0].end <= ack:
            in_flight.popleft()

    def _window(self, packet: Packet, window: int) -> None:
        if not window and self._closed_window_ns is None:
            self._closed_window_ns = packet.time_ns
            self.closed_windows.add(packet)
        elif window and self._closed_window_ns is not None:
            stall = max(packet.time_ns - self._closed_window_ns, 0)
            self._closed_window_ns = None
            self.closed_windows.stalled_ns += stall
            self.stalls.add(packet.time_ns, stall)

    def _trust_doubtful(self) -> None:
        """The peer took segments whose checksums looked bad: that was offload, not damage."""
        self.checks_sums = False
        held, self._doubtful = self._doubtful, {}
        for seq, packet in sorted(held.items()):
            packet.set_remark(None)
            if self.high <= seq < self.high + _FAR:
                self._data(packet, seq, True)
            elif seq < self.high:
                self.unseen.fill(seq, seq + packet.length)
                self._deliver(seq, packet)

    def _deliver(self, seq: int, packet: Packet) -> None:
        heapq.heappush(self._early, (seq, packet.number, packet))
        self._drain(self.acked)

    def _drain(self, received: int) -> None:
        """Hands on what is in order, skipping what the peer `received` but the capture lacks."""
        early = self._early
        while early:
            seq, _, packet = early[0]
            if seq > self._delivered:
                if received < seq and len(early) <= _MAX_EARLY:
                    return
                self._delivered = seq
                self.reader.lose_track()
            heapq.heappop(early)
            known = self._delivered - seq
            if known < packet.length:
                assert packet.segment
                data = memoryview(packet.data)[packet.segment.start + known : packet.end]
                if packet.end <= len(packet.data):
                    self.reader.feed(packet, self._delivered, data)
                else:
                    self.reader.skim(packet, self._delivered, data, packet.length - known)
                self._delivered = seq + packet.length

    def finish(self) -> None:
        self._drain(self.high)
        if self._delivered < max(self.high, self.fin.seq if self.fin.count else 0):
            self.reader.lose_track()
