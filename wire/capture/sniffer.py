"""Reads the uncompressed Ethernet files of the DOS Sniffer, in which old samples still go round."""

import struct
from collections.abc import Iterator
from datetime import UTC, datetime

from wire.capture.frame import CaptureError, CutOffError, DamagedCaptureError, Frame, Read, exactly
from wire.capture.writer import LINKTYPE_ETHERNET

MAGIC = b"TRSNIFF data    \x1a"

_RECORD = struct.Struct("<HH2x")  # kind and length
_VERSION = struct.Struct("<6xHxBBB")  # DOS date, network, format and time unit
_FRAME = struct.Struct("<IBBH2xH2x")  # ticks in two parts, days, length, and length before a cut
_VERSION_RECORD, _END_RECORD, _FRAME_RECORD = 1, 3, 4
_ETHERNET = _UNCOMPRESSED = 1
_TICK_PS = dict(enumerate((15_000_000, 838_096, 15_000_000, 500_000, 2_000_000, 10**6, 100_000)))
_DAY = 86_400


def _records(read: Read) -> Iterator[tuple[int, bytes]]:
    while head := read(_RECORD.size):
        if len(head) < _RECORD.size:
            raise CutOffError
        kind, length = _RECORD.unpack(head)
        if kind == _END_RECORD:
            return
        yield kind, exactly(read, length)


def read_sniffer(read: Read, name: str) -> Iterator[Frame]:
    """The file names no time zone, so its times are taken as UTC."""
    exactly(read, len(MAGIC))
    records = _records(read)
    try:
        kind, body = next(records, (0, b""))
        date, network, form, unit = _VERSION.unpack_from(body)
        if (kind, network, form) != (_VERSION_RECORD, _ETHERNET, _UNCOMPRESSED):
            why = "is a Sniffer file that is compressed or not of Ethernet"
            raise CaptureError(f"{name} {why}; convert it with editcap")
        year, month, day = 1980 + (date >> 9), date >> 5 & 15 or 1, date & 31 or 1
        start, tick_ps = int(datetime(year, month, day, tzinfo=UTC).timestamp()), _TICK_PS[unit]
        frames = (body for kind, body in records if kind == _FRAME_RECORD)
        for number, body in enumerate(frames, 1):
            low, high, days, length, original = _FRAME.unpack_from(body)
            time_ns = (start + days * _DAY) * 10**9 + (high << 32 | low) * tick_ps // 1000
            data = body[_FRAME.size :][:length]
            yield Frame(number, time_ns, LINKTYPE_ETHERNET, data, original or length)
    except CaptureError:
        raise
    except (struct.error, KeyError, ValueError):
        raise DamagedCaptureError("a record is too short, or has no such date or unit") from None
