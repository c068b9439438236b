"""Finds out where a process hangs. faulthandler answers even from inside a call into C."""

import faulthandler
import os
import re
import signal
import tempfile
import time
from contextlib import suppress

from nodes.lab.loop.stalls import program_line

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in ', re.MULTILINE)
_LOOKS, _PAUSE = 50, 0.02


def answer_on(descriptor: int) -> None:
    """For the process that may be asked, with the `descriptor` that it has inherited."""
    faulthandler.register(signal.SIGUSR1, descriptor, all_threads=False)


class StackDump:
    def __init__(self) -> None:
        self.descriptor, path = tempfile.mkstemp(prefix="rdmalab-")
        os.unlink(path)

    def ask(self, pid: int) -> str:
        """Words such as " at kv.py:31" for the innermost line of a program, if there is one."""
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGUSR1)
        stack = b""
        for _ in range(_LOOKS):
            time.sleep(_PAUSE)
            before, stack = stack, os.pread(self.descriptor, 1 << 16, 0)
            if stack and stack == before:
                break
        frames = _FRAME.findall(stack.decode(errors="replace"))
        return program_line(frames)

    def close(self) -> None:
        os.close(self.descriptor)
