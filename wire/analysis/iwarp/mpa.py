"""Reads one direction of an iWARP stream: its start-up frame, then its FPDUs."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import NamedTuple

from wire.analysis.iwarp.tallies import StreamErrors, Terminates
from wire.analysis.iwarp.work import Work
from wire.analysis.packets.packet import Packet, Remark
from wire.analysis.traffic import Traffic
from wire.capture.frame import Frame
from wire.iwarp.classify import FrameMap, guess_kinds
from wire.iwarp.fpdu import MARKER_SIZE, Deframer, crc_holds, locate
from wire.iwarp.kinds import RDMAP_KINDS, STARTUP_KINDS
from wire.iwarp.rdmap import (
    CONTROL_SIZE,
    QUEUE_OF,
    TAGGED_OPCODES,
    TERMINATE_SIZE,
    UNTAGGED_SIZE,
    Decoder,
    header_size,
    parse_terminate,
    read_control,
)
from wire.iwarp.reassembly import SEQ_MASK
from wire.iwarp.startup import ENHANCED_SIZE, HEADER_SIZE, StartupFrame, parse_startup
from wire.iwarp.terminate import Cause, StreamError
from wire.layers.iwarp import DDPTagged, DDPUntagged, RdmapOpcode

_DECODER = Decoder()
_FAILURES = {  # the finding's code, and the packet's note
    Cause.MPA_BAD_CRC: ("mpa-bad-crc", "bad crc"),
    Cause.MPA_MARKER_MISMATCH: ("mpa-bad-marker", "bad marker"),
}
_LONGEST_STARTUP = 1024


class FirstFpdu(NamedTuple):
    """`end` is as far as it is known to reach, and `opcode` is None if its header was cut."""

    packet: Packet
    end: int
    opcode: int | None


class _Routine(NamedTuple):
    """A kind of DDP segment that needs no comment."""

    opcode: int
    last: int
    header_size: int
    queue: bytes  # its queue number as sent; empty if it is tagged
    carries_payload: bool


def _routines() -> Iterator[tuple[bytes, _Routine]]:
    for opcode, last in product(set(RdmapOpcode) - {RdmapOpcode.TERMINATE}, (0, 1)):
        if opcode in TAGGED_OPCODES:
            header, queue = bytes(DDPTagged(opcode=opcode, last=last)), b""
        else:
            header, queue = (
                bytes(DDPUntagged(opcode=opcode, last=last)),
                QUEUE_OF[opcode].to_bytes(4),
            )
        carries = opcode != RdmapOpcode.READ_REQUEST
        yield header[:CONTROL_SIZE], _Routine(int(opcode), last, len(header), queue, carries)


_ROUTINES = dict(_routines())  # by their control bytes
_QUEUE_AT = 6


class MpaReader:
    """Where bytes are missing or wrong, it waits for a segment of whole FPDUs and goes on there.

    Offsets are unwrapped TCP sequence numbers. Payload is counted in `traffic`.
    """

    def __init__(self, traffic: Traffic) -> None:
        self.peer: MpaReader = self
        self.work = Work()
        self.startup: StartupFrame | None = None
        self.startup_frame = self.startup_ns = 0
        self.from_syn = False  # whether the first bytes fed are the stream's first
        self.origin: int | None = None  # where the FPDUs begin
        self.first_fpdu: FirstFpdu | None = None
        self._traffic = traffic
        self._head: bytes | None = b""  # the start-up frame so far; None once past it
        self._deframer: Deframer | None = None
        self._boundary: int | None = None  # where the FPDU ends that a snap length cut
        self._crc: bool | None = None
        self._markers = False
        self.forget()

    def forget(self) -> None:
        self.errors: defaultdict[str, StreamErrors] = defaultdict(StreamErrors)  # by finding code
        self.terminates = Terminates()
        self.unread = 0  # bytes that passed for payload, since no FPDU could be found in them

    def lose_track(self) -> None:
        self._head = self._deframer = self._boundary = None
        self.work.lose_track()

    def feed(self, packet: Packet, offset: int, data: memoryview) -> None:
        used = 0
        if self._head is not None:
            used = self._read_startup(packet, offset, data)
        elif self._boundary is not None:
            used = min(self._boundary - offset, len(data))
        offset, data = offset + used, data[used:]
        if not data:
            return
        if offset == self.origin:
            self._note_first(packet, offset, data)
        if not self._deframer:
            position, known = self._position(offset), offset in (self.origin, self._boundary)
            if not known and not guess_kinds(data, position, self._markers):
                self._unread(len(data))
                return
            self._deframer, self._boundary = self._new_deframer(position), None
        self._read_fpdus(packet, offset, data, self._deframer)

    def take(self, frame: Frame, offset: int, at: int, end: int, frames: FrameMap | None) -> str:
        """As `feed` or `skim`, if `frame.data[at:end]` is whole FPDUs that need no comment.

        Gives the first one's kind, or "" if it took nothing.
        """
        data, deframer, size = frame.data, self._deframer, end - at
        cut = end > len(data)
        if cut:
            in_step = offset == self._boundary and offset != self.origin
        else:
            in_step = bool(
                deframer and frames and self._crc is not None and frames.is_at(offset & SEQ_MASK)
            )
        if not in_step or self._markers or (deframer and deframer.held):
            return ""
        found = []
        while at < end:
            start, length, following = locate(data, at, 0, False)
            routine = _ROUTINES.get(data[start : start + CONTROL_SIZE])
            if not routine or length < routine.header_size or following > end:
                return ""
            if not cut and (
                not data.startswith(routine.queue, start + _QUEUE_AT)
                or (self._crc and not crc_holds(data[at:following]))
            ):
                return ""
            found.append((routine, length, following - at))
            at = following
        for (opcode, last, header, _, carries_payload), length, fpdu_size in found:
            if carries_payload:
                self._traffic.bytes_sent += length - header
            self.work.segment(opcode, last, frame.number, frame.time_ns)
            if frames and not cut:
                frames.step(fpdu_size, opcode)
        if deframer:
            deframer.position += size
        else:
            self._boundary = offset + size
        return RDMAP_KINDS[found[0][0].opcode]

    def skim(self, packet: Packet, offset: int, data: memoryview, size: int) -> None:
        """`data` is what the snap length left of `size` bytes. It reads the headers there."""
        at = self._first_header(packet, offset, data, size)
        self._head = self._deframer = None
        while at is not None and at < size:
            if offset + at == self.origin:
                self._note_first(packet, offset + at, data[at:])
            start, length, following = locate(data, at, self._position(offset + at), self._markers)
            ulpdu = data[start : start + length]
            if not (control := read_control(ulpdu)):
                break
            if control.opcode == RdmapOpcode.TERMINATE:
                self._terminate(packet, ulpdu[UNTAGGED_SIZE:])
            elif control.opcode != RdmapOpcode.READ_REQUEST:
                self._traffic.bytes_sent += max(length - header_size(ulpdu), 0)
            self.work.segment(control.opcode, control.last, packet.number, packet.time_ns)
            at = following
        if at is None or at < size:
            self._unread(size - (at or 0))
        else:
            self._boundary = offset + at

    def _first_header(self, packet: Packet, offset: int, data: memoryview, size: int) -> int | None:
        """Where the first FPDU starts in a cut segment, if that is known: maybe past its end."""
        if self._head == b"" and packet.kinds[0] in STARTUP_KINDS:
            return self._skim_startup(packet, offset, data, size)
        if self._boundary is not None:
            return self._boundary - offset
        if self._deframer:
            return None if self._deframer.held else 0
        whole = guess_kinds(data, self._position(offset), self._markers, size)
        return 0 if offset == self.origin or whole else None

    def _skim_startup(self, packet: Packet, offset: int, data: memoryview, size: int) -> int:
        """Revision 0 stands for a frame whose parameters were cut off."""
        kind = packet.kinds[0]
        found = StartupFrame(kind != "mpa.request", revision=0, reject=kind == "mpa.reject"), size
        if len(data) >= HEADER_SIZE + ENHANCED_SIZE:
            with suppress(StreamError):
                found = parse_startup(bytes(data).ljust(_LONGEST_STARTUP, b"\0")) or found
        self._started(packet, found[0], offset + found[1])
        return found[1]

    def _started(self, packet: Packet, frame: StartupFrame, origin: int) -> None:
        self.startup, self.origin = frame, origin
        self.startup_frame, self.startup_ns = packet.number, packet.time_ns

    def _position(self, offset: int) -> int:
        return 0 if self.origin is None else offset - self.origin

    def _unread(self, size: int) -> None:
        self._traffic.bytes_sent += size
        self.unread += size
        self.lose_track()

    def _note_first(self, packet: Packet, offset: int, data: memoryview) -> None:
        wanted = self.peer.startup
        if wanted and wanted.revision:
            self._markers = wanted.markers
        else:
            self._markers = data[:MARKER_SIZE] == bytes(MARKER_SIZE)
        start, length, end = locate(data, 0, 0, self._markers)
        control = read_control(data[start : start + length])
        self.first_fpdu = FirstFpdu(packet, offset + end, control.opcode if control else None)

    def _read_startup(self, packet: Packet, offset: int, data: memoryview) -> int:
        """Gives how many of these bytes belong to the start-up frame."""
        before = self._head or b""
        try:
            parsed = parse_startup(before + data[:_LONGEST_STARTUP])
        except StreamError as error:
            if packet.kinds[0] in STARTUP_KINDS or (self.peer.startup and self.from_syn):
                self._fail("mpa-bad-startup", packet, error)
            self._head = None
            return 0
        if parsed is None:
            self._head = before + data
            return len(data)
        (frame, size), self._head = parsed, None
        self._started(packet, frame, offset - len(before) + size)
        return size - len(before)

    def _new_deframer(self, position: int) -> Deframer:
        frames = [frame for frame in (self.startup, self.peer.startup) if frame and frame.revision]
        if any(frame.crc for frame in frames):
            self._crc = True
        elif len(frames) == 2:
            self._crc = False
        deframer = Deframer(crc=self._crc is not False, markers=self._markers)
        deframer.position = position
        return deframer

    def _read_fpdus(
        self, packet: Packet, offset: int, data: memoryview, deframer: Deframer
    ) -> None:
        try:
            for ulpdu in deframer.feed(data):
                if isinstance(ulpdu, StreamError):
                    raise ulpdu
                self._crc = self._crc is not False
                self._read_segment(packet, ulpdu)
        except StreamError as error:
            self.lose_track()
            if error.cause is Cause.MPA_BAD_CRC and self._crc is None:
                self._crc = False  # the negotiation was not seen, but this shows no CRCs
                self.feed(packet, offset, data)
                return
            code, note = _FAILURES.get(error.cause, ("iwarp-malformed", "malformed"))
            self._fail(code, packet, error)
            packet.set_remark(Remark.DAMAGED, note)

    def _read_segment(self, packet: Packet, ulpdu: memoryview) -> None:
        segment = _DECODER.segment(ulpdu)
        if segment.opcode == RdmapOpcode.TERMINATE:
            parse_terminate(segment.payload)  # one that names no cause is malformed
            self._terminate(packet, segment.payload)
        elif segment.opcode != RdmapOpcode.READ_REQUEST:
            self._traffic.bytes_sent += len(segment.payload)
        self.work.segment(segment.opcode, segment.last, packet.number, packet.time_ns)

    def _terminate(self, packet: Packet, payload: memoryview) -> None:
        if self.terminates.add(packet) and len(payload) >= TERMINATE_SIZE:
            self.terminates.first = parse_terminate(payload)

    def _fail(self, code: str, packet: Packet, error: StreamError) -> None:
        if self.errors[code].add(packet):
            self.errors[code].why = str(error)
