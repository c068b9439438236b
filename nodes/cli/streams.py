"""The standard streams, which may be closed, full or without a reader, and must lose no run."""

import errno
import io
import os
import select
import sys
from typing import Any, TextIO

_NOBODY_READS = (errno.EPIPE, errno.EIO, errno.ECONNRESET)  # `| head`, or a terminal that closed

failures: list[OSError] = []
"""Why output that somebody wanted could not be written."""


class _Outlet(io.FileIO):
    """A write that fails raises nothing, so that the command still writes its files."""

    wanted = False

    def write(self, data: Any) -> int:
        try:
            while (written := super().write(data)) is None:  # somebody made it non-blocking
                select.select([], [self], [])
            return written
        except OSError as error:
            if self.wanted and error.errno not in _NOBODY_READS:
                failures.append(error)
            return len(data)


def _outlet(descriptor: int, encoding: str | None, wanted: bool, eager: bool) -> TextIO:
    raw = _Outlet(descriptor, "w", closefd=descriptor > 2)
    raw.wanted = wanted
    buffer = io.BufferedWriter(raw)
    return io.TextIOWrapper(buffer, encoding, "backslashreplace", line_buffering=eager)


def protect() -> None:
    """A closed stream becomes /dev/null, or the next file that is opened would take its number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdin = sys.stdin or os.fdopen(0, closefd=False)
    for descriptor, name in enumerate(("stdout", "stderr"), 1):
        if (old := getattr(sys, name)) is getattr(sys, f"__{name}__"):
            eager = not old or old.line_buffering or old.write_through
            setattr(sys, name, _outlet(descriptor, old and old.encoding, descriptor == 1, eager))


def reserve_stdout() -> TextIO:
    """Takes standard output for ourselves. What programs print goes to standard error."""
    sys.stdout.flush()
    reserved = _outlet(os.dup(1), "utf-8", wanted=True, eager=False)
    os.dup2(2, 1)
    if isinstance(raw := getattr(sys.stdout.buffer, "raw", None), _Outlet):
        raw.wanted = False
    return reserved
