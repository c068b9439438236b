"""Encodes pcapng blocks with nanosecond times.

A file is `file_header` and then packet blocks in any order, so several processes can append to one.
"""

import struct
from collections.abc import Sequence
from functools import lru_cache

from wire.buffer import Buffer
from wire.capture import erf

LINKTYPE_ETHERNET, LINKTYPE_ERF = 1, erf.LINKTYPE_ERF

_SECTION, _INTERFACE, _ENHANCED_PACKET = 0x0A0D0D0A, 1, 6
_BYTE_ORDER_MAGIC = 0x1A2B3C4D
_COMMENT, _IF_NAME, _USER_APPLICATION, _IF_TSRESOL = 1, 2, 4, 9
_PACKET_HEAD = struct.Struct("<7I")


def _options(*options: tuple[int, bytes]) -> bytes:
    encoded = (
        struct.pack("<HH", code, len(value)) + value + bytes(-len(value) % 4)
        for code, value in options
    )
    return b"".join(encoded) + bytes(4)


def _block(kind: int, body: bytes) -> bytes:
    length = (len(body) + 12).to_bytes(4, "little")
    return kind.to_bytes(4, "little") + length + body + length


def file_header(linktype: int, interface: str, snaplen: int = 0) -> bytes:
    section = struct.pack("<IHHq", _BYTE_ORDER_MAGIC, 1, 0, -1)
    description = struct.pack("<HHI", linktype, 0, frame_snaplen(linktype, snaplen))
    return _block(_SECTION, section + _options((_USER_APPLICATION, b"rdmalab"))) + _block(
        _INTERFACE, description + _options((_IF_NAME, interface.encode()), (_IF_TSRESOL, b"\x09"))
    )


def frame_snaplen(linktype: int, snaplen: int) -> int:
    """Readers do not count an ERF header as part of its packet. 0 stands for no limit."""
    return snaplen + erf.HEADER_SIZE if snaplen and linktype == LINKTYPE_ERF else snaplen


@lru_cache(maxsize=4096)
def _tail(kept: int, options: bytes = b"") -> tuple[int, bytes]:
    """A packet block's size, and what follows its frame."""
    tail = bytes(-kept % 4) + options
    total = _PACKET_HEAD.size + kept + len(tail) + 4
    return total, tail + total.to_bytes(4, "little")


def _ends(time_ns: int, kept: int, length: int, options: bytes = b"") -> tuple[bytes, bytes]:
    total, tail = _tail(kept, options)
    high, low = time_ns >> 32, time_ns & 0xFFFFFFFF
    return _PACKET_HEAD.pack(_ENHANCED_PACKET, total, 0, high, low, kept, length), tail


def packet_block(time_ns: int, frame: Buffer, comment: str = "", length: int = 0) -> bytes:
    """`length` is the frame's true length, if it has been cut."""
    options = _options((_COMMENT, comment.encode()[:0xFFFF])) if comment else b""
    head, tail = _ends(time_ns, len(frame), length or len(frame), options)
    return b"".join((head, frame, tail))


def packet_blocks(
    time_ns: int, prefixes: Sequence[bytes], bodies: Sequence[Buffer], stride: int, last: int
) -> bytes:
    """Blocks for the frames `prefix + body`.

    The bodies may have been cut. Their true length is `stride`, or `last` for the last one.
    """
    prefix = len(prefixes[0])
    head, tail = _ends(time_ns, prefix + len(bodies[0]), prefix + stride)
    parts: list[Buffer] = [tail + head] * (3 * len(bodies) + 1)
    parts[1::3] = prefixes
    parts[2::3] = bodies
    parts[0], parts[-1] = head, tail
    if last != stride:
        head, parts[-1] = _ends(time_ns, prefix + len(bodies[-1]), prefix + last)
        parts[-4] = tail + head
    return b"".join(parts)


def cut_blocks(blocks: bytes, room: int, snaplen: int) -> bytes:
    """The same packet blocks, but those that start beyond `room` bytes have their frames cut."""
    if len(blocks) <= room:
        return blocks
    parts: list[bytes] = []
    at = 0
    while at < len(blocks):
        _, total, _, high, low, kept, length = _PACKET_HEAD.unpack_from(blocks, at)
        frame, end = at + _PACKET_HEAD.size, at + total
        # The block that crosses the line stays whole, so a file's size tells that it was reached.
        if at <= room or kept <= snaplen:
            parts.append(blocks[at:end])
        else:
            options = blocks[frame + kept + -kept % 4 : end - 4]
            head, tail = _ends(high << 32 | low, snaplen, length, options)
            parts += head, blocks[frame : frame + snaplen], tail
        at = end
    return b"".join(parts)
