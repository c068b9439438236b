"""Pseudo-terminals between a run's own processes, as mpirun gives each rank.

Linux passes a terminal's bytes on a moment later, by the wall's clock. So a write waits for that.
"""

import fcntl
import os
import struct
import termios
import time
from contextlib import suppress

from nodes.kernel.linux import procfs
from nodes.kernel.tracer.tracee import TracedCall

_SLAVES = 136  # their major number
_HELD = 4095  # the most that a reader is shown at once
_PATIENCE, _OPEN_SLAVE = 1.0, 0x5441


def borrow_master(call: TracedCall, file: os.stat_result) -> int | None:
    """If the file is a terminal whose other end the caller or one of its ancestors holds."""
    process = call.thread.process if os.major(file.st_rdev) == _SLAVES else None
    wanted = b"tty-index:\t%d\n" % os.minor(file.st_rdev)
    while process:
        with suppress(OSError):
            for number in map(int, os.listdir(f"/proc/{process.pid}/fd") if process.alive else ()):
                is_master = procfs.descriptor_target(process.pid, number).endswith("/ptmx")
                if is_master and wanted in procfs.read(f"/proc/{process.pid}/fdinfo/{number}"):
                    return process.borrow(number)
        process = process.parent
    return None


def _unread(master: int) -> int:
    return int(struct.unpack("i", fcntl.ioctl(master, termios.FIONREAD, bytes(4)))[0])


def write(master: int, data: bytes) -> int:
    """As much as its reader can be shown at once. A line's end may grow on the way."""
    before, modes = _unread(master), termios.tcgetattr(master)[1]
    data = data[: (_HELD - before) // 2]
    slave = fcntl.ioctl(master, _OPEN_SLAVE, os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK)
    try:
        written = os.write(slave, data)
    except BlockingIOError:
        return 0
    finally:
        os.close(slave)
    wanted = before + written
    if modes & termios.OPOST and modes & termios.ONLCR:
        wanted += data[:written].count(b"\n")
    deadline = time.monotonic() + _PATIENCE
    while _unread(master) < wanted and time.monotonic() < deadline:
        os.sched_yield()
    return written
