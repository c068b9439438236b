"""Takes in what a command prints."""

import os
import re
import select
from collections.abc import Callable
from functools import partial

from nodes.base.timers import Callback
from nodes.kernel.scheduler import Poller

Sink = Callable[[bytes], object]
_KEPT, _TAIL_LINES = 1 << 16, 12
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def _terminal() -> tuple[int, int]:
    """C holds its output back unless that goes to a terminal, and a kill would then lose it."""
    import tty

    try:
        ours, theirs = os.openpty()
    except OSError:
        return os.pipe()
    tty.setraw(theirs)
    return ours, theirs


def as_text(data: bytes) -> str:
    return _ESCAPES.sub("", data.decode(errors="replace")).replace("\r\n", "\n")


class Output:
    def __init__(self, poller: Poller, stdout: Sink, stderr: Sink, on_text: Callback) -> None:
        self._poller = poller
        self._on_text = on_text
        self._recent = b""
        (out, their_out), (err, their_err) = _terminal(), os.pipe()
        self.theirs = [os.open(os.devnull, os.O_RDONLY), their_out, their_err]
        self._sources = {out: stdout, err: stderr}
        files = zip(map(os.fstat, self.theirs[1:]), (stdout, stderr), strict=True)
        self.sinks = {(file.st_dev, file.st_ino): sink for file, sink in files}
        """By the file that a program writes to."""
        for ours in self._sources:
            os.set_blocking(ours, False)
            poller.watch(ours, select.EPOLLIN, partial(self._read, ours))

    def handed_over(self) -> None:
        while self.theirs:
            os.close(self.theirs.pop())

    @property
    def recent(self) -> str:
        """The end of both streams, as they came."""
        return as_text(self._recent)

    def tail(self) -> list[str]:
        return [line[:500] for line in self.recent.splitlines() if line.strip()][-_TAIL_LINES:]

    def drain(self) -> bool:
        """A terminal passes bytes on a moment later, unless it is read. True if any came."""
        return any([self._read(ours) for ours in list(self._sources)])  # noqa: C419 (all are read)

    def _read(self, ours: int, events: int = 0) -> bool:
        try:
            data = os.read(ours, _KEPT)
        except BlockingIOError:
            return False
        except OSError:  # a terminal's way to say that the other end has closed
            data = b""
        if not data:
            self._close(ours)
            return False
        self.take(self._sources[ours], data)
        return True

    def take(self, sink: Sink, data: bytes) -> None:
        self._recent = (self._recent + data)[-_KEPT:]
        sink(data)
        self._on_text()

    def _close(self, ours: int) -> None:
        self._poller.unwatch(ours)
        del self._sources[ours]
        os.close(ours)

    def close(self) -> None:
        self.handed_over()
        try:
            while self.drain():
                pass
        finally:
            for ours in list(self._sources):
                self._close(ours)
