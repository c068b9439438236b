"""Gives each TCP segment its kinds, following MPA's framing through each stream.

A direction is followed on its own: its start-up frame is known by the key, and markers by the zero
word that opens a marked stream. So a sender's port can name its segments without seeing the peer's.
"""

from bisect import bisect_right
from collections.abc import Hashable

from wire.buffer import Buffer
from wire.iwarp.fpdu import MARKER_INTERVAL, MARKER_SIZE, locate
from wire.iwarp.kinds import RDMAP_KINDS
from wire.iwarp.rdmap import CONTROL_SIZE, TAGGED_SIZE, read_control
from wire.iwarp.reassembly import SEQ_MASK, Reassembly, unwrap
from wire.iwarp.startup import parse_startup
from wire.iwarp.terminate import StreamError
from wire.layers.iwarp import REPLY_KEY, REQUEST_KEY
from wire.layers.overlay import ACK, FIN, RST, SYN

Kinds = tuple[str, ...]

_FPDU: Kinds = ("mpa.fpdu",)
_FPDU_KINDS = {opcode: (kind, *_FPDU) for opcode, kind in enumerate(RDMAP_KINDS)}
_REMEMBERED_FPDUS = 8192
_MAX_FLOWS = 4096
_MAX_EARLY_SEGMENTS = 512


class Classifier:
    """Show it every segment, retransmissions too, in the order in which they were seen."""

    def __init__(self) -> None:
        self._flows: dict[Hashable, FrameMap] = {}

    def kinds(self, flow: Hashable, seq: int, flags: int, payload: bytes | memoryview) -> Kinds:
        """The segment's kinds, the most telling first. `flow` names one direction.

        A segment has the kinds of every frame that it overlaps, as far as their headers have
        been seen. `tcp.ack` is a segment that does nothing but acknowledge.
        """
        if flags & RST:
            return ("tcp.rst",)
        if flags & SYN:
            known = self._flows.get(flow)
            if known is None or known.first != seq + 1:
                self._follow(flow, seq + 1)
            return ("tcp.syn-ack",) if flags & ACK else ("tcp.syn",)
        if not payload:
            return ("tcp.fin",) if flags & FIN else ("tcp.ack",)
        view = memoryview(payload)
        state = self._flows.get(flow)
        if state is None and view[: len(REQUEST_KEY)] in (REQUEST_KEY, REPLY_KEY):
            state = self._follow(flow, seq)
        found = state.kinds(seq, view) if state else guess_kinds(view, 0, False)
        return (*found, "tcp.fin", "tcp.data") if flags & FIN else (*found, "tcp.data")

    def frame_map(self, flow: Hashable) -> "FrameMap | None":
        return self._flows.get(flow)

    def _follow(self, flow: Hashable, first: int) -> "FrameMap":
        self._flows.pop(flow, None)
        if len(self._flows) >= _MAX_FLOWS:
            del self._flows[next(iter(self._flows))]
        state = self._flows[flow] = FrameMap(first)
        return state


class FrameMap:
    """The frames of one direction: where each starts, and its kinds."""

    def __init__(self, first: int) -> None:
        self.first = first
        self._stream = Reassembly(first, _MAX_EARLY_SEGMENTS)
        self._starts: list[int] = []
        self._kinds: list[Kinds] = []
        self._frontier = first  # where the first frame with an unread header starts
        self._head = b""  # the bytes seen from there on
        self._origin: int | None = None  # where the FPDUs begin
        self._markers: bool | None = None
        self._is_mpa = True

    def kinds(self, seq: int, payload: memoryview) -> Kinds:
        start = unwrap(seq, self._stream.next)
        end = start + len(payload)
        at = self._stream.next
        for piece in self._stream.add(start, payload) if self._is_mpa else ():
            self._walk(at, piece)
            at += len(piece)
        if not self._is_mpa:
            return ()
        found: list[str] = []
        if start < self._frontier:
            first = max(bisect_right(self._starts, start) - 1, 0)
            for kinds in self._kinds[first : bisect_right(self._starts, end - 1)]:
                found += kinds
        if end > self._frontier:
            found += self._unread(start, payload)
        return tuple(sorted(dict.fromkeys(found), key="mpa.fpdu".__eq__))

    def fpdus(self, seq: int, size: int) -> list[tuple[int, int | None]]:
        """The known FPDUs that these bytes overlap.

        Gives how far from `seq` each starts, and how far from that start the next marker lies.
        """
        start, origin = unwrap(seq, self._stream.next), self._origin
        if origin is None or start >= self._frontier:
            return []
        first = max(bisect_right(self._starts, start) - 1, 0)
        return [
            (at - start, (origin - at) % MARKER_INTERVAL if self._markers else None)
            for at in self._starts[first : bisect_right(self._starts, start + size - 1)]
            if at >= origin
        ]

    def is_at(self, seq: int) -> bool:
        """Whether an FPDU without markers starts at `seq`, and all before it has been seen."""
        frontier, stream = self._frontier, self._stream
        in_step = frontier == stream.next and not stream.early and self._markers is False
        return in_step and seq == frontier & SEQ_MASK

    def step(self, size: int, opcode: int) -> None:
        """Where `is_at` holds, takes a whole FPDU that the caller has read itself."""
        self._starts.append(self._frontier)
        self._kinds.append(_FPDU_KINDS[opcode])
        self._frontier = self._stream.next = self._frontier + size
        if len(self._starts) > 2 * _REMEMBERED_FPDUS:
            self._forget_oldest()

    def _forget_oldest(self) -> None:
        del self._starts[:_REMEMBERED_FPDUS], self._kinds[:_REMEMBERED_FPDUS]

    def _unread(self, start: int, payload: memoryview) -> Kinds:
        """The kinds of bytes beyond the last header read: after a gap, or in a cut header."""
        if self._origin is None:
            if self._head.startswith(REQUEST_KEY[:10]):
                return ("mpa.request",)
            if self._head.startswith(REPLY_KEY[:10]):
                return ("mpa.reply",)
            return guess_kinds(payload, 0, False)
        if start < self._frontier:
            return _FPDU
        return guess_kinds(payload, start - self._origin, bool(self._markers)) or _FPDU

    def _walk(self, at: int, piece: memoryview) -> None:
        if self._head:
            at, piece = self._frontier, memoryview(self._head + piece)
        while self._is_mpa and (rest := piece[self._frontier - at :]):
            frame = self._read_startup(rest) if self._origin is None else self._read_fpdu(rest)
            if frame is None:
                self._head = bytes(rest) if self._is_mpa else b""
                return
            self._starts.append(self._frontier)
            self._kinds.append(frame[1])
            self._frontier += frame[0]
        self._head = b""
        if len(self._starts) > 2 * _REMEMBERED_FPDUS:
            self._forget_oldest()

    def _read_startup(self, rest: memoryview) -> tuple[int, Kinds] | None:
        try:
            parsed = parse_startup(bytes(rest))
        except StreamError:
            self._is_mpa = False
            return None
        if parsed is None:
            return None
        frame, size = parsed
        self._origin = self._frontier + size
        if frame.reject:
            return size, ("mpa.reject", "mpa.reply")
        return size, ("mpa.reply",) if frame.reply else ("mpa.request",)

    def _read_fpdu(self, rest: memoryview) -> tuple[int, Kinds] | None:
        assert self._origin is not None
        if self._markers is None:
            if len(rest) < MARKER_SIZE:
                return None
            self._markers = rest[:MARKER_SIZE] == bytes(MARKER_SIZE)
        start, _, size = locate(rest, 0, self._frontier - self._origin, self._markers)
        if len(rest) < start + CONTROL_SIZE:
            return None
        return size, _FPDU_KINDS.get(rest[start + 1] & 0x0F, _FPDU)


def guess_kinds(payload: Buffer, position: int, markers: bool, size: int | None = None) -> Kinds:
    """The kinds of a segment with no known history, if it holds whole FPDUs and nothing else.

    `size` is the segment's length, where a snap length left only the head of it.
    """
    found: list[str] = []
    at, size = 0, len(payload) if size is None else size
    while at < size:
        start, length, at = locate(payload, at, position + at, markers)
        control = read_control(payload[start : start + CONTROL_SIZE])
        if control is None or length < TAGGED_SIZE:
            return ()
        found.append(RDMAP_KINDS[control.opcode])
    return (*dict.fromkeys(found), *_FPDU) if at == size else ()
