"""MPA framing: ULPDUs to FPDUs and back, with padding, markers and CRC32c.

A position counts the bytes of one direction, markers included, from the end of its start-up frame.
"""

from collections.abc import Iterator

from crc32c import crc32c

from wire.buffer import Buffer
from wire.codec.compiler import FAST, Codec
from wire.iwarp.terminate import Cause, StreamError
from wire.layers.iwarp import MPAHeader, MPAMarker

LENGTH_SIZE = 2
CRC_SIZE = 4
MARKER_SIZE = 4
MARKER_INTERVAL = 512
MIN_MULPDU = 128
MAX_MULPDU = 64768

_BETWEEN_MARKERS = MARKER_INTERVAL - MARKER_SIZE
_PADS = (b"", b"\0", b"\0\0", b"\0\0\0")
_NO_CRC = bytes(CRC_SIZE)
# What CRC32c gives for any bytes followed by their own CRC.
_CRC_RESIDUE = 0x48674BC7


def mulpdu(mss: int, markers: bool) -> int:
    """The largest ULPDU whose FPDU always fits one TCP segment (RFC 5044, section 4.5)."""
    overhead = LENGTH_SIZE + CRC_SIZE + mss % 4
    if markers:
        overhead += MARKER_SIZE * -(-mss // MARKER_INTERVAL)
    return min(max(mss - overhead, MIN_MULPDU), MAX_MULPDU)


def length_offset(position: int, markers: bool) -> int:
    """Where the length field lies in an FPDU at `position`: a marker may come first."""
    return MARKER_SIZE if markers and position % MARKER_INTERVAL == 0 else 0


def fpdu_size(ulpdu_length: int, position: int, markers: bool) -> int:
    """The stream bytes that an FPDU at `position` takes."""
    size = (ulpdu_length + LENGTH_SIZE + CRC_SIZE + 3) & ~3
    if markers and (beyond_first_marker := size - -position % MARKER_INTERVAL) > 0:
        size += MARKER_SIZE * -(-beyond_first_marker // _BETWEEN_MARKERS)
    return size


def locate(data: Buffer, at: int, position: int, markers: bool) -> tuple[int, int, int]:
    """One step of a walk through a stream, for the FPDU at `data[at]` and at `position`.

    Gives the offset of its ULPDU, that ULPDU's length, and the offset of the next FPDU. If `data`
    ends before the length field does, the length is 0 and both offsets lie past the end.
    """
    start = at + LENGTH_SIZE + (length_offset(position, True) if markers else 0)
    if start > len(data):
        return start, 0, start
    length = data[start - 2] << 8 | data[start - 1]
    return start, length, at + fpdu_size(length, position, markers)


def crc_holds(fpdu: Buffer) -> bool:
    return crc32c(fpdu) == _CRC_RESIDUE


def _markers(position: int, size: int) -> Iterator[tuple[int, int]]:
    """The offset of each marker in an FPDU, and the pointer that it must hold."""
    length_at = length_offset(position, True)
    for offset in range(-position % MARKER_INTERVAL, size, MARKER_INTERVAL):
        yield offset, max(offset - length_at, 0) & 0xFFFF


class Framer:
    """Frames one direction of a connection."""

    def __init__(self, *, crc: bool, markers: bool, codec: Codec = FAST) -> None:
        self._crc = crc
        self._marked = markers
        self._position = 0
        self._pack_length = codec.packer(MPAHeader, "ulpdu_length")
        self._pack_marker = codec.packer(MPAMarker, "fpduptr")

    def frame(self, header: bytes, payload: Buffer = b"") -> bytes:
        """The next FPDU, whose ULPDU is the header and then the payload."""
        length = len(header) + len(payload)
        pad = _PADS[(-LENGTH_SIZE - length) & 3]
        body = b"".join((self._pack_length(length), header, payload, pad))
        if self._marked:
            body = self._mark(body, fpdu_size(length, self._position, True))
        return body + (crc32c(body).to_bytes(CRC_SIZE, "little") if self._crc else _NO_CRC)

    def _mark(self, body: bytes, size: int) -> bytes:
        marked = bytearray(body)
        for offset, pointer in _markers(self._position, size):
            marked[offset:offset] = self._pack_marker(pointer)
        self._position += size
        return bytes(marked)


class Deframer:
    """Recovers the ULPDUs of one direction, wherever TCP cut the stream.

    `position` is where the next FPDU starts. At most one FPDU is ever held.
    """

    def __init__(self, *, crc: bool, markers: bool, codec: Codec = FAST) -> None:
        self.position = 0
        self._crc = crc
        self._marked = markers
        self._held = bytearray()
        self._needed = 0
        self._unpack_marker = codec.unpacker(MPAMarker, "fpduptr")

    @property
    def held(self) -> int:
        """How many bytes of an unfinished FPDU have arrived."""
        return len(self._held)

    def feed(self, data: Buffer) -> Iterator[memoryview | StreamError]:
        """Each ULPDU that these bytes complete, or in its place what is wrong with its FPDU.

        A ULPDU may be a view of `data`. An endpoint must stop at the first error; an analyser
        may read on, trusting the damaged FPDU's length field.
        """
        if self._held:
            self._held += data
            if len(self._held) < self._needed:
                return
            data, self._held = self._held, bytearray()
        view, marked = memoryview(data), self._marked
        while view:
            position = self.position
            _, length, size = locate(view, 0, position, marked)
            if len(view) < size:
                self._held, self._needed = bytearray(view), size
                return
            fpdu, view = view[:size], view[size:]
            self.position += size
            if self._crc and crc32c(fpdu) != _CRC_RESIDUE:
                yield _bad_crc(fpdu, position)
            elif marked:
                yield self._unmark(fpdu, position, length)
            else:
                yield fpdu[LENGTH_SIZE : LENGTH_SIZE + length]

    def _unmark(self, fpdu: memoryview, position: int, length: int) -> memoryview | StreamError:
        pieces, start = [], 0
        for offset, pointer in _markers(position, len(fpdu)):
            (found,) = self._unpack_marker(fpdu, offset)
            if found & ~3 != pointer:  # receivers must read the two lowest bits as zero
                why = f"the marker at byte {position + offset} holds {found}, not {pointer}"
                return StreamError(Cause.MPA_MARKER_MISMATCH, why)
            pieces.append(fpdu[start:offset])
            start = offset + MARKER_SIZE
        pieces.append(fpdu[start:])
        return memoryview(b"".join(pieces))[LENGTH_SIZE : LENGTH_SIZE + length]


def _bad_crc(fpdu: memoryview, position: int) -> StreamError:
    found, computed = int.from_bytes(fpdu[-CRC_SIZE:], "little"), crc32c(fpdu[:-CRC_SIZE])
    why = f"the FPDU at byte {position} has CRC {found:#010x}, not {computed:#010x}"
    return StreamError(Cause.MPA_BAD_CRC, why)
