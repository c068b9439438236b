"""Reads pcapng files."""

import struct
from collections.abc import Callable, Iterator

from wire.capture.frame import MAX_FRAME, CutOffError, DamagedCaptureError, Frame, Read, exactly

MAGIC = b"\x0a\x0d\x0d\x0a"
_SECTION = int.from_bytes(MAGIC)  # the same in either byte order
_ORDERS = {b"\x4d\x3c\x2b\x1a": "<", b"\x1a\x2b\x3c\x4d": ">"}
_INTERFACE, _OLD_PACKET, _SIMPLE_PACKET = 1, 2, 3
_PACKET = 6
# Journal entries, system calls and custom blocks hold no packet, yet Wireshark numbers them.
_NUMBERED = frozenset({9, 0x204, 0x216, 0x221, 0xBAD, 0x40000BAD})
_COMMENT, _RESOLUTION, _TIME_OFFSET = 1, 9, 14
_PACKET_HEAD_SIZE = 20
_MAX_BLOCK = 16 * MAX_FRAME
_MAX_INTERFACES = 1 << 16


_Interface = tuple[int, int, int, int]  # link type, snap length, ticks per second, offset in ns


class _Section:
    """The byte order and interfaces that a section's blocks refer to."""

    def __init__(self, order: str) -> None:
        self.order = order
        self.pair: Callable[[bytes], tuple[int, int]] = struct.Struct(order + "II").unpack_from
        self.packet_head: Callable[[bytes], tuple[int, int, int, int, int]] = struct.Struct(
            order + "IIIII"
        ).unpack_from
        self._old_packet = struct.Struct(order + "H2xIIII").unpack_from
        self._interfaces: list[_Interface] = []
        self.plain_link: int | None = None  # interface 0's, if `tick_ns` gives its times
        self.tick_ns = 1

    def options(self, body: bytes, at: int) -> Iterator[tuple[int, bytes]]:
        while at + 8 <= len(body):
            code, length = struct.unpack_from(self.order + "HH", body, at)
            if not code:
                return
            yield code, body[at + 4 : min(at + 4 + length, len(body) - 4)]
            at += 4 + length + -length % 4

    def add_interface(self, body: bytes) -> None:
        if len(self._interfaces) == _MAX_INTERFACES:
            raise DamagedCaptureError(f"it declares over {_MAX_INTERFACES:,} interfaces")
        linktype, snap_length = struct.unpack_from(self.order + "H2xI", body)
        ticks, offset = 10**6, 0
        for code, value in self.options(body, 8):
            if code == _RESOLUTION and value:
                ticks = (2 if value[0] & 0x80 else 10) ** (value[0] & 0x7F)
            elif code == _TIME_OFFSET and len(value) == 8:
                offset = struct.unpack(self.order + "q", value)[0] * 10**9
        if not self._interfaces and not offset and not 10**9 % ticks:
            self.plain_link, self.tick_ns = linktype, 10**9 // ticks
        self._interfaces.append((linktype, snap_length, ticks, offset))

    def packet(self, number: int, kind: int, body: bytes) -> Frame:
        unpack = self.packet_head if kind == _PACKET else self._old_packet
        index, high, low, length, original = unpack(body)
        end = _PACKET_HEAD_SIZE + length
        spare = len(body) - end  # padding, options and the block's closing length
        if spare < 4:
            raise DamagedCaptureError(f"frame {number} claims {length:,} bytes, beyond its block")
        linktype, _, ticks, offset = self._interfaces[index]
        time_ns = high << 32 | low
        if ticks != 1_000_000_000:
            time_ns = time_ns * 1_000_000_000 // ticks
        comment = ""
        if spare > 8:
            options = self.options(body, end + -end % 4)
            texts = (value for code, value in options if code == _COMMENT)
            comment = b"; ".join(texts).decode(errors="replace")
        data = body[_PACKET_HEAD_SIZE:end]
        return Frame(number, time_ns + offset, linktype, data, original, comment, index)

    def simple_packet(self, number: int, time_ns: int, body: bytes) -> Frame:
        linktype, snap_length, _, _ = self._interfaces[0]
        original = self.pair(body)[0]
        length = min(original, snap_length or original, len(body) - 8)
        return Frame(number, time_ns, linktype, body[4 : 4 + length], original)


def read_pcapng(read: Read) -> Iterator[Frame]:
    """The frames of a pcapng file, through all its sections and interfaces."""
    section = _Section("<")
    number = time_ns = 0
    while head := read(8):
        if len(head) < 8:
            raise CutOffError
        kind, length = section.pair(head)
        rest = length - 8
        if kind == _SECTION:
            order = _ORDERS.get(exactly(read, 4))
            if order is None:
                raise DamagedCaptureError("a section header has no byte-order mark")
            section = _Section(order)
            length = section.pair(head)[1]
            rest = length - 12
        if rest & 3 or not 4 <= rest <= _MAX_BLOCK:
            raise DamagedCaptureError(f"the block after frame {number} claims {length:,} bytes")
        body = read(rest)
        if len(body) < rest:
            raise CutOffError
        if body[-4:] != head[4:]:
            raise DamagedCaptureError(f"the block after frame {number} has two different lengths")
        try:
            if kind == _PACKET and section.plain_link is not None:
                # Nearly every block is a packet on the first interface, with no options.
                index, high, low, length, original = section.packet_head(body)
                if not index and 4 <= rest - _PACKET_HEAD_SIZE - length <= 8:
                    number, time_ns = number + 1, (high << 32 | low) * section.tick_ns
                    data = body[_PACKET_HEAD_SIZE : _PACKET_HEAD_SIZE + length]
                    yield Frame(number, time_ns, section.plain_link, data, original)
                    continue
            if kind in (_PACKET, _OLD_PACKET):
                frame = section.packet(number + 1, kind, body)
            elif kind == _SIMPLE_PACKET:
                frame = section.simple_packet(number + 1, time_ns, body)
            else:
                if kind == _INTERFACE:
                    section.add_interface(body)
                number += kind in _NUMBERED
                continue
        except struct.error:
            raise DamagedCaptureError(f"the block after frame {number} is too short") from None
        except IndexError:
            raise DamagedCaptureError(f"frame {number + 1} names an unknown interface") from None
        number, time_ns = frame.number, frame.time_ns
        yield frame
