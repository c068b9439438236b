"""Reads classic pcap files."""

import struct
from collections.abc import Iterator

from wire.capture.erf import LINKTYPE_ERF, record_time
from wire.capture.frame import MAX_FRAME, CutOffError, DamagedCaptureError, Frame, Read, exactly

# Magic number: nanoseconds per tick, and extra bytes in each record header (Kuznetzov's format).
_VARIANTS = {0xA1B2C3D4: (1000, 0), 0xA1B23C4D: (1, 0), 0xA1B2CD34: (1000, 8)}
MAGICS = {
    struct.pack(order + "I", magic): (order, *variant)
    for magic, variant in _VARIANTS.items()
    for order in "<>"
}


def read_pcap(read: Read) -> Iterator[Frame]:
    """The frames of a pcap file, in either byte order and resolution."""
    header = exactly(read, 24)
    order, tick, extra = MAGICS[header[:4]]
    # The upper bits tell of an FCS, which the packets' own lengths already exclude.
    linktype = struct.unpack_from(order + "I", header, 20)[0] & 0xFFFF
    record = struct.Struct(f"{order}IIII{extra}x")
    size, unpack = record.size, record.unpack
    number = 0
    while head := read(size):
        if len(head) < size:
            raise CutOffError
        seconds, ticks, length, original = unpack(head)
        number += 1
        if length > MAX_FRAME:
            raise DamagedCaptureError(f"record {number} claims a length of {length:,} bytes")
        data = read(length)
        if len(data) < length:
            raise CutOffError
        time_ns = seconds * 1_000_000_000 + ticks * tick
        if linktype == LINKTYPE_ERF:
            time_ns = record_time(data) or time_ns  # finer, and the one Wireshark shows
        yield Frame(number, time_ns, linktype, data, original)
