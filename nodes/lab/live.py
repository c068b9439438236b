"""Streams a trace to a pipe while it is being written."""

import os
import shutil
import stat
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO

from nodes.base.errors import InputError

_POLL = 0.05


def open_fifo(path: Path) -> IO[bytes]:
    """Makes the FIFO if there is none, and waits for a reader."""
    try:
        if not path.exists():
            os.mkfifo(path)
        if not stat.S_ISFIFO(path.stat().st_mode):
            raise InputError(f"--live: {path} is not a FIFO; the trace is a file in --out anyway")
        print(f"waiting for a reader, such as: wireshark -k -i {path}", file=sys.stderr, flush=True)
        return path.open("wb")
    except OSError as error:
        raise InputError(f"--live: cannot open {path}: {error.strerror}") from None


def start_wireshark() -> IO[bytes]:
    program = shutil.which("wireshark")
    if program is None:
        raise InputError("--wireshark: no program called wireshark is on PATH")
    viewer = subprocess.Popen(
        [program, "-k", "-i", "-"], stdin=subprocess.PIPE, start_new_session=True
    )
    assert viewer.stdin
    return viewer.stdin


class Follower(threading.Thread):
    """Follows the file, so that a slow or absent reader never holds up a node."""

    def __init__(self, source: IO[bytes], pipe: IO[bytes]) -> None:
        super().__init__(daemon=True)
        self._source = source
        self._pipe = pipe
        self._finished = threading.Event()

    def run(self) -> None:
        with suppress(BrokenPipeError), self._source, self._pipe:
            last = False
            while not last:
                last = self._finished.wait(_POLL)
                shutil.copyfileobj(self._source, self._pipe)
                self._pipe.flush()

    def finish(self) -> None:
        self._finished.set()
        self.join()
