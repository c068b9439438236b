"""Streams a trace to a pipe while it is being written."""

import os
import shlex
import shutil
import stat
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO

from nodes.base.errors import InputError, on_os_error, printable

_POLL = 0.05


def open_fifo(name: str) -> IO[bytes]:
    """Makes the FIFO if there is none, and waits for a reader."""
    path = Path(name)
    with on_os_error(f"--live: cannot open {path}"):
        if not path.exists():
            os.mkfifo(path)
        if not stat.S_ISFIFO(path.stat().st_mode):
            raise InputError(f"--live: {path} is not a FIFO; the trace is a file in --out anyway")
        reader = printable(f"wireshark -k -i {shlex.quote(str(path))}")
        print(f"waiting for a reader, such as: {reader}", file=sys.stderr, flush=True)
        return path.open("wb")


def find_wireshark() -> str:
    if program := shutil.which("wireshark"):
        return program
    raise InputError("--wireshark: no program called wireshark is on PATH")


def start_wireshark(program: str) -> IO[bytes]:
    """It stays open after the run."""
    viewer = subprocess.Popen(
        [program, "-k", "-i", "-"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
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
        with suppress(OSError), self._source, self._pipe:
            last = False
            while not last:
                last = self._finished.wait(_POLL)
                shutil.copyfileobj(self._source, self._pipe)
                self._pipe.flush()

    def finish(self) -> None:
        self._finished.set()
        self.join()
