"""The standard streams, which may be closed, full or without a reader, and must lose no run."""

import errno
import io
import os
import select
import sys
import time
from collections.abc import Callable
from typing import Any, Self, TextIO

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


class Progress:
    """How far many runs have come: a line on standard error, rewritten if that is a terminal."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._interval = 0.2 if self._live else 10
        self._began = self._shown = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def show(self, ended: int, planned: int, text: Callable[[], str]) -> None:
        """With no run ended yet, the estimate starts afresh."""
        now = time.monotonic()
        if not ended:
            self._began = now
        elif now - self._shown >= self._interval:
            self._shown = now
            left = (now - self._began) / ended * (planned - ended)
            line = f"{text()}, about {left:,.0f} s left"
            print(f"\r\x1b[K{line}" if self._live else f"{line}\n", end="", file=sys.stderr)
            sys.stderr.flush()
