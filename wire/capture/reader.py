"""Reads a capture of any format, one frame at a time."""

import io
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import IO, Any

from wire.capture import erf, pcap, pcapng, sniffer
from wire.capture.compression import unpacked
from wire.capture.frame import CaptureError, CutOffError, DamagedCaptureError, Frame, Read

__all__ = ["CaptureError", "DamagedCaptureError", "Frame", "read_frames", "source_name"]

_Stream = IO[bytes] | io.BufferedIOBase
Source = str | os.PathLike[str] | _Stream
Progress = Callable[[int], None]  # takes the bytes read since its last call

_OTHER_FORMATS = {
    b"PK\x03\x04": "it is a zip archive; unpack it first",
    b"snoop\0": "it is in snoop's format; convert it with editcap",
    b"XCP\0": "it is in NetXRay's format; convert it with editcap",
    b"GMBU": "it is in Network Monitor's format; convert it with editcap",
}


class _Rewound(io.RawIOBase):
    """A stream whose first bytes were inspected, from its start again: a pipe cannot seek."""

    def __init__(self, read: Read, progress: Progress | None = None) -> None:
        self._read, self._progress = read, progress
        self.head = b""
        while len(self.head) < erf.HEADER_SIZE and (more := read(1)):
            self.head += more
        self._unread = self.head

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread[: len(buffer)] or self._read(len(buffer))
        self._unread = self._unread[len(data) :]
        buffer[: len(data)] = data
        if self._progress:
            self._progress(len(data))
        return len(data)


def source_name(source: Source) -> str:
    """What to call a source in a message."""
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    if name == "<stdin>":
        return "standard input"
    return os.fspath(name) if isinstance(name, str | os.PathLike) else "the input"


def read_frames(
    source: Source,
    *,
    on_damage: Callable[[DamagedCaptureError], None] | None = None,
    progress: Progress | None = None,
) -> Generator[Frame, None, None]:
    """The frames of a capture file, compressed or not, from a path or a binary file.

    A last record that is cut off ends the frames quietly, and other damage raises
    DamagedCaptureError. With `on_damage`, both go to that function and end the frames.
    """
    name = source_name(source)
    try:
        with ExitStack() as stack:
            if isinstance(source, str | os.PathLike):
                source = stack.enter_context(open(source, "rb"))
            yield from _frames(source, name, progress)
    except DamagedCaptureError as error:
        if isinstance(error, CutOffError):
            damage: DamagedCaptureError = CutOffError()
        else:
            damage = DamagedCaptureError(f"{name} is damaged: {error}")
        if on_damage:
            on_damage(damage)
        elif not isinstance(damage, CutOffError):
            raise damage from None
    except OSError as error:
        raise CaptureError(f"cannot read {name}: {error.strerror or error}") from None


def _frames(stream: _Stream, name: str, progress: Progress | None) -> Iterator[Frame]:
    # read1 returns what a live pipe has now, where read would wait for a full buffer.
    raw = _Rewound(getattr(stream, "read1", stream.read), progress)
    if read_unpacked := unpacked(raw.head, raw):
        raw = _Rewound(read_unpacked)
    head, read = raw.head, io.BufferedReader(raw, 1 << 16).read
    if head[:4] in pcap.MAGICS:
        return pcap.read_pcap(read)
    if head.startswith(pcapng.MAGIC):
        return pcapng.read_pcapng(read)
    if head.startswith(sniffer.MAGIC[: erf.HEADER_SIZE]):
        return sniffer.read_sniffer(read, name)
    if erf.looks_like_erf(head):
        return erf.read_erf(read)
    reasons = (why for magic, why in _OTHER_FORMATS.items() if head.startswith(magic))
    reason = next(reasons, "it is not pcap, pcapng or ERF") if head else "it is empty"
    raise CaptureError(f"{name} is not a capture: {reason}")
