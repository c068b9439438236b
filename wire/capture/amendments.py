"""Adds to one of our own captures what was learnt of its packets after they were written.

A packet is traced before it leaves. Whoever loses it further on knows only its bytes and the time.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import BinaryIO, NamedTuple

from wire.buffer import Buffer
from wire.capture.reader import Frame, read_frames
from wire.capture.writer import packet_block
from wire.codec.inet import with_mark

EXPIRED = "its hop limit ran out"
"""How the comment on such a packet goes on after "dropped: "."""

_START, _END = 96, 8  # every header and the checksums: enough to tell datagrams apart
_LONGEST_PREFIX = 62  # Ethernet, IPv6 and UDP

_Traits = tuple[int, bytes, bytes]  # an amendment's length, start and end


class Amendment(NamedTuple):
    """Concerns the last packet, up to `time_ns`, that ends in a datagram of these traits."""

    time_ns: int
    length: int
    start: bytes
    end: bytes
    comment: str
    marked: bool = False  # by a switch's ECN


def amendment(time_ns: int, datagram: Buffer, comment: str, marked: bool = False) -> Amendment:
    start, end = bytes(datagram[:_START]), bytes(datagram[-_END:])
    return Amendment(time_ns, len(datagram), start, end, comment, marked)


class _Candidate(NamedTuple):
    number: int
    time_ns: int
    comment: str


class _Index:
    """Finds the amendments that may concern a packet."""

    def __init__(self, amendments: Sequence[Amendment]) -> None:
        self._traits = {(one.length, one.start, one.end) for one in amendments}
        self._lengths = sorted({one.length for one in amendments})
        self._by_end: defaultdict[bytes, list[_Traits]] = defaultdict(list)
        for traits in self._traits:
            self._by_end[traits[2]].append(traits)
        self._by_start: dict[int, defaultdict[tuple[int, bytes], list[_Traits]]] = {}

    def fitting(self, packet: Frame) -> Iterator[_Traits]:
        frame, whole = packet.data, packet.original_length
        if len(frame) == whole:
            alike = self._by_end.get(frame[-_END:], ())
            yield from (one for one in alike if frame[-one[0] :].startswith(one[1]))
            return
        # A cut frame has lost its end, so its length and what is left of its start must do.
        shortest = bisect_left(self._lengths, whole - _LONGEST_PREFIX)
        for length in self._lengths[shortest : bisect_right(self._lengths, whole)]:
            if start := frame[whole - length :][:_START]:
                yield from self._starting(len(start)).get((length, start), ())

    def _starting(self, size: int) -> Mapping[tuple[int, bytes], list[_Traits]]:
        if size not in self._by_start:
            self._by_start[size] = defaultdict(list)
            for traits in self._traits:
                self._by_start[size][traits[0], traits[1][:size]].append(traits)
        return self._by_start[size]


def _place(capture: BinaryIO, amendments: Sequence[Amendment]) -> dict[int, Amendment]:
    """The amendments by the number of the frame that each concerns."""
    index = _Index(amendments)
    found: defaultdict[_Traits, list[_Candidate]] = defaultdict(list)
    for packet in read_frames(capture):
        if not packet.comment.startswith("dropped"):
            for traits in index.fitting(packet):
                found[traits].append(_Candidate(packet.number, packet.time_ns, packet.comment))
    placed: dict[int, Amendment] = {}
    for one in amendments:
        for candidate in reversed(found[one.length, one.start, one.end]):
            # A duplicated packet stands in the trace once for both of its copies.
            taken = candidate.number in placed and not candidate.comment.startswith("duplicated")
            if candidate.time_ns <= one.time_ns and not taken:
                placed[candidate.number] = one
                break
    return placed


def amended(capture: BinaryIO, amendments: Sequence[Amendment]) -> Iterator[bytes]:
    """The blocks of the capture, with the amendments made."""
    placed = _place(capture, amendments)
    capture.seek(0)
    for _ in ("section", "interface"):  # the blocks of `file_header`
        head = capture.read(8)
        yield head + capture.read(int.from_bytes(head[4:], "little") - 8)
    capture.seek(0)
    for packet in read_frames(capture):
        frame, comment = packet.data, packet.comment
        if one := placed.get(packet.number):
            comment = "; ".join(filter(None, (one.comment, comment)))
            frame = with_mark(frame) if one.marked else frame
        yield packet_block(packet.time_ns, frame, comment, packet.original_length)
