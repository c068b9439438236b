"""What /proc says about threads."""

import os
import re
import select
import signal
from contextlib import suppress
from functools import cache
from typing import NamedTuple

_STATUS = re.compile(rb"\nState:\s(.).*?\nTgid:\s(\d+).*?\nTracerPid:\s(\d+)", re.DOTALL)
_MASKS = re.compile(
    rb"\nSigPnd:\s(\w+)\nShdPnd:\s(\w+)\nSigBlk:\s(\w+)\nSigIgn:\s(\w+)\nSigCgt:\s(\w+)"
)
_SLOTS, _LEAST_SLOTS = re.compile(rb"\nFDSize:\s(\d+)"), 64
_HARMLESS = signal.SIGCHLD, signal.SIGURG, signal.SIGWINCH


class Status(NamedTuple):
    state: bytes  # R runs, S sleeps, D sleeps beyond the reach of signals, Z has ended
    pid: int
    tracer: int
    own_signals: int  # pending for this thread, as a mask
    shared_signals: int  # pending for any thread of the process
    blocked_signals: int
    ignored_signals: int
    caught_signals: int


def read(path: str) -> bytes:
    """Empty if the thread has gone."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        return os.read(descriptor, 1 << 16)
    except OSError:
        return b""
    finally:
        os.close(descriptor)


def status(tid: int) -> Status | None:
    text = read(f"/proc/{tid}/status")
    if not ((found := _STATUS.search(text)) and (masks := _MASKS.search(text))):
        return None
    return Status(found[1], int(found[2]), int(found[3]), *(int(one, 16) for one in masks.groups()))


def state(tid: int) -> bytes:
    """As in Status, but quicker. Empty if the thread has gone."""
    return read(f"/proc/{tid}/task/{tid}/stat").rpartition(b") ")[2][:1]


def code(tid: int) -> range:
    """The addresses of its executable's instructions."""
    fields = read(f"/proc/{tid}/stat").rpartition(b") ")[2].split()
    return range(int(fields[23]), int(fields[24])) if fields else range(0)


def catches(tid: int, number: int) -> bool:
    return bool((found := status(tid)) and found.caught_signals >> number - 1 & 1)


def ignores(tid: int, number: int) -> bool:
    """Linux drops such a signal as it is sent, unless the thread is traced."""
    if not (found := status(tid)) or found.caught_signals >> number - 1 & 1:
        return False
    return number in _HARMLESS or bool(found.ignored_signals >> number - 1 & 1)


def selected(tid: int, count: int) -> int:
    """How many bits of its sets a select uses: no more than the table of descriptors has slots."""
    if count <= _LEAST_SLOTS:
        return max(count, 0)
    found = _SLOTS.search(read(f"/proc/{tid}/status"))
    return min(count, int(found[1]) if found else 0)


def threads_of(pid: int) -> list[int]:
    with suppress(OSError):
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    return []


def name(tid: int) -> str:
    return read(f"/proc/{tid}/comm").decode(errors="replace").strip()


def current_call(tid: int) -> list[int] | None:
    """The number and arguments of the system call that a thread sleeps in. None if it runs."""
    words = read(f"/proc/{tid}/syscall").split()
    if words == [b"running"]:
        return None
    return [int(word, 0) for word in words[:7]] if len(words) > 7 else [-1]


def pointers(tid: int, patient: bool = False) -> tuple[int, int] | None:
    """The stack pointer and program counter of a thread that sleeps, or is just about to."""
    for _ in range(1000 if patient else 1):
        if (words := read(f"/proc/{tid}/syscall").split()) != [b"running"]:
            return (int(words[-2], 0), int(words[-1], 0)) if words else None
        os.sched_yield()
    return None


def descriptor_flags(tid: int, number: int) -> int:
    found = re.search(rb"flags:\s(\d+)", read(f"/proc/{tid}/fdinfo/{number}"))
    return int(found[1], 8) if found else 0


def descriptor_target(tid: int, number: int) -> str:
    with suppress(OSError):
        return os.readlink(f"/proc/{tid}/fd/{number}")
    return ""


def descriptor(tid: int, number: int) -> os.stat_result | None:
    try:
        return os.stat(f"/proc/{tid}/fd/{number}")
    except OSError:
        return None


def pidfd_target(tid: int, number: int) -> int:
    """An ID that nobody has, if the descriptor is no pidfd of a living process."""
    found = re.search(rb"\nPid:\s(\d+)", read(f"/proc/{tid}/fdinfo/{number}"))
    return int(found[1]) if found else 1 << 30


@cache
def anonymous_device() -> int:
    """The device number of eventfds, epolls and their kin."""
    with select.epoll() as epoll:
        return os.fstat(epoll.fileno()).st_dev
