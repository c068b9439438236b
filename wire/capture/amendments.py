"""Adds to one of our own captures what was learnt of its packets after they were written.

A packet is traced before it leaves. Whoever loses it further on knows only its bytes and the time.
"""

import struct
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import BinaryIO, NamedTuple

from wire.buffer import Buffer
from wire.capture.writer import ENHANCED_PACKET, packet_block
from wire.codec.inet import with_mark

EXPIRED = "its hop limit ran out"
"""How the comment on such a packet goes on after "dropped: "."""

_HEAD = struct.Struct("<7I")
_OPTION = struct.Struct("<HH")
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


class _Packet(NamedTuple):
    time_ns: int
    frame: bytes
    length: int  # before any cut
    comment: str


class _Candidate(NamedTuple):
    number: int
    time_ns: int
    comment: str


def _blocks(capture: BinaryIO) -> Iterator[tuple[bytes, _Packet | None]]:
    capture.seek(0)
    while head := capture.read(8):
        block = head + capture.read(int.from_bytes(head[4:], "little") - 8)
        if int.from_bytes(head[:4], "little") != ENHANCED_PACKET:
            yield block, None
            continue
        _, _, _, high, low, length, true_length = _HEAD.unpack_from(block)
        options, comment = block[_HEAD.size + length + -length % 4 : -4], ""
        if options:
            comment = options[_OPTION.size :][: _OPTION.unpack_from(options)[1]].decode()
        yield block, _Packet(high << 32 | low, block[_HEAD.size :][:length], true_length, comment)


class _Index:
    """Finds the amendments that may concern a packet."""

    def __init__(self, amendments: Sequence[Amendment]) -> None:
        self._traits = {(one.length, one.start, one.end) for one in amendments}
        self._lengths = sorted({one.length for one in amendments})
        self._by_end: defaultdict[bytes, list[_Traits]] = defaultdict(list)
        for traits in self._traits:
            self._by_end[traits[2]].append(traits)
        self._by_start: dict[int, defaultdict[tuple[int, bytes], list[_Traits]]] = {}

    def fitting(self, packet: _Packet) -> Iterator[_Traits]:
        frame = packet.frame
        if len(frame) == packet.length:
            alike = self._by_end.get(frame[-_END:], ())
            yield from (one for one in alike if frame[-one[0] :].startswith(one[1]))
            return
        # A cut frame has lost its end, so its length and what is left of its start must do.
        shortest = bisect_left(self._lengths, packet.length - _LONGEST_PREFIX)
        for length in self._lengths[shortest : bisect_right(self._lengths, packet.length)]:
            if start := frame[packet.length - length :][:_START]:
                yield from self._starting(len(start)).get((length, start), ())

    def _starting(self, size: int) -> Mapping[tuple[int, bytes], list[_Traits]]:
        if size not in self._by_start:
            self._by_start[size] = defaultdict(list)
            for traits in self._traits:
                self._by_start[size][traits[0], traits[1][:size]].append(traits)
        return self._by_start[size]


def _place(capture: BinaryIO, amendments: Sequence[Amendment]) -> dict[int, Amendment]:
    """The amendments by the number of the block that each concerns."""
    index = _Index(amendments)
    found: defaultdict[_Traits, list[_Candidate]] = defaultdict(list)
    for number, (_, packet) in enumerate(_blocks(capture)):
        if packet and not packet.comment.startswith("dropped"):
            for traits in index.fitting(packet):
                found[traits].append(_Candidate(number, packet.time_ns, packet.comment))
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
    for number, (block, packet) in enumerate(_blocks(capture)):
        if packet and number in placed:
            comment = "; ".join(filter(None, (placed[number].comment, packet.comment)))
            frame = packet.frame
            if placed[number].marked:
                frame = with_mark(frame)
            yield packet_block(packet.time_ns, frame, comment, packet.length)
        else:
            yield block
