"""Unpacks a compressed capture as it is read. Each library is loaded only for its own format."""

import sys
from functools import partial
from io import BufferedIOBase, BufferedReader, RawIOBase
from pkgutil import resolve_name

from wire.capture.frame import CutOffError, DamagedCaptureError, Read

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
# By magic number: what opens the format, and the exceptions with which that reports bad data.
_FORMATS = {
    b"\x1f\x8b": ("gzip:open", "gzip:BadGzipFile", "zlib:error"),
    b"\x28\xb5\x2f\xfd": (f"{_ZSTD}:open", f"{_ZSTD}:ZstdError"),
    b"\x50\x2a\x4d\x18": (f"{_ZSTD}:open", f"{_ZSTD}:ZstdError"),  # pzstd's skippable first frame
    b"\x04\x22\x4d\x18": ("lz4.frame:open", "builtins:RuntimeError"),
    b"\xfd7zXZ": ("lzma:open", "lzma:LZMAError"),
    b"BZh": ("bz2:open", "builtins:OSError"),
}


def unpacked(head: bytes, stream: RawIOBase) -> Read | None:
    """Reads a raw stream that starts with these bytes, if it is compressed."""
    for magic, names in _FORMATS.items():
        if head.startswith(magic):
            open_format, *damage = map(resolve_name, names)
            return partial(_read, open_format(BufferedReader(stream)), tuple(damage))
    return None


def _read(file: BufferedIOBase, damage: tuple[type[Exception], ...], count: int) -> bytes:
    try:
        return file.read1(count)
    except EOFError:
        raise CutOffError from None
    except damage as error:
        if isinstance(error, OSError) and error.errno:
            raise  # the disk's fault, not the data's
        raise DamagedCaptureError(str(error)) from None
