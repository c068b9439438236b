"""Another process's timers from timer_create, as /proc shows them."""

import re
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nodes.kernel.linux import procfs
from nodes.kernel.linux.syscalls import syscall

_ENTRY = rb"^ID: %d\nsignal: (\d+)/([0-9a-f]+)\nnotify: (\w+)/([tp])id\.(\d+)\nClockID: (-?\d+)"
_SIGINFO = struct.Struct("iii4xiiQ96x")  # number, errno, code, the timer's ID, overruns, value
_SI_TIMER = -2


class PosixTimer(NamedTuple):
    pid: int
    number: int
    clock: int
    signal: int  # 0 if it sends none
    value: int
    thread: int | None  # if the signal is for that one alone

    def is_pending(self) -> bool:
        if not self.signal or not (status := procfs.status(self.thread or self.pid)):
            return False
        return bool((status.own_signals | status.shared_signals) >> self.signal - 1 & 1)

    def expire(self) -> bool:
        """Sends its signal, and returns whether anybody was there."""
        if not self.signal:
            return False
        info = _SIGINFO.pack(self.signal, 0, _SI_TIMER, self.number, 0, self.value)
        try:
            if self.thread:
                syscall("rt_tgsigqueueinfo", self.pid, self.thread, self.signal, info)
            else:
                syscall("rt_sigqueueinfo", self.pid, self.signal, info)
        except BlockingIOError:
            pass  # too many are pending, which a kernel would count as an overrun
        except OSError:
            return False
        return True


def posix_timer(pid: int, number: int) -> PosixTimer | None:
    """None also where the kernel does not list timers."""
    with suppress(OSError):
        listed = Path(f"/proc/{pid}/timers").read_bytes()
        if found := re.search(_ENTRY % number, listed, re.MULTILINE):
            signal = 0 if found[3] == b"none" else int(found[1])
            thread = int(found[5]) if found[4] == b"t" else None
            return PosixTimer(pid, number, int(found[6]), signal, int(found[2], 16), thread)
    return None
