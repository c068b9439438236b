"""Starts a program under a seccomp filter."""

import ctypes
import errno
import gc
import os
import platform
import signal
import socket
import struct
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple, NoReturn

from nodes.base.errors import InputError
from nodes.kernel.linux import procfs, seccomp
from nodes.kernel.linux.syscalls import (
    ARCHITECTURES,
    architecture,
    as_argument,
    last_error,
    libc,
    syscall,
)

FILTER, EXEC = b"f", b"x"  # the step that failed
RESET_SIGNALS = (
    "SIGPIPE",
    "SIGXFSZ",
    "SIGINT",
    "SIGTERM",
)  # Python or a node process ignores these
OTHER_DESCRIPTORS = 3, 0xFFFFFFFF, 4
"""Has exec close all that we happen to have inherited, which would shift a program's numbers."""
_CHILD_SUBREAPER = 36
_adopters: list[None] = []


class Launch(NamedTuple):
    executable: str
    argv: Sequence[str]
    environment: Mapping[str, str]
    seccomp_filter: bytes
    cwd: Path | None
    streams: Sequence[int] | None
    """Its standard descriptors, which also put it out of the reach of Ctrl-C. None is for ours."""

    @property
    def needs_session(self) -> bool:
        """In ours, it would be stopped for reading the terminal that an ssh has lent it."""
        return bool(self.streams and os.isatty(self.streams[0]))


class Child(NamedTuple):
    pid: int
    listener: int
    errors: socket.socket | None = None  # closes with nothing sent once the program runs


@cache
def require_support() -> None:
    if sys.platform != "linux":
        raise InputError("commands need Linux; run rdmalab in a Linux container or virtual machine")
    if platform.machine() not in ARCHITECTURES or sys.maxsize < 1 << 32:
        raise InputError(
            f"commands need a 64-bit Python on x86-64 or arm64, and this is {platform.machine()}; "
            "Python programs run anywhere"
        )
    if int(procfs.read("/proc/sys/kernel/yama/ptrace_scope") or 0) > (1 if os.geteuid() else 2):
        raise InputError(
            "rdmalab has to read its commands' memory, which Yama forbids here; "
            "set the sysctl kernel.yama.ptrace_scope to 1"
        )


def launch(how: Launch, forked: Callable[[int], None]) -> Child:
    """In real time. The child waits until `forked` has been given its ID.

    subprocess cannot do this: it makes trapped calls in the child before anyone could answer them.
    """
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # the child takes no lock
        if (pid := os.fork()) == 0:
            ours.close()
            _become(how, theirs)
    try:
        forked(pid)
        ours.send(b"go")
        message, descriptors, _, _ = socket.recv_fds(ours, 64, 1)
        if not descriptors:
            raise _told(message, how.executable)
    except BaseException:
        ours.close()
        raise
    os.set_inheritable(descriptors[0], False)
    return Child(pid, descriptors[0], ours)


@contextmanager
def adopting_orphans() -> Iterator[None]:
    """Where Yama is on, as on Ubuntu, we may reach a process only while it descends from us."""
    _adopters.append(None)
    syscall("prctl", _CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        _adopters.pop()
        syscall("prctl", _CHILD_SUBREAPER, 1 if _adopters else 0, 0, 0, 0)


def check_started(child: Child, executable: str) -> None:
    """For a child that has ended. Raises InputError if it never became the program."""
    try:
        message = child.errors.recv(64, socket.MSG_DONTWAIT) if child.errors else b""
    except BlockingIOError:
        return
    if message:
        raise _told(message, executable)


def _told(message: bytes, executable: str) -> InputError:
    return refusal(message[:1], int(message[1:] or errno.EIO), executable)


def refusal(step: bytes, number: int, executable: str) -> InputError:
    if step == FILTER and number == errno.EBUSY:
        return InputError(
            "this process is under a seccomp listener already, and Linux allows only one; "
            "run rdmalab outside the other supervisor, such as rdmalab exec or WSL's mirrored mode"
        )
    if step == FILTER and number == errno.EINVAL:  # not by version, for backports' sake
        return InputError(
            f"commands need Linux 5.19 or newer, and this is {platform.release()}, whose seccomp "
            "lacks WAIT_KILLABLE_RECV, so that a signal could make a verb run twice; upgrade it"
        )
    if step == FILTER:
        return InputError(
            f"commands need seccomp user notification, which is refused here "
            f"({os.strerror(number)}); use a kernel or container runtime that has it"
        )
    hint = {
        errno.ENOENT: "; its interpreter is missing, or its #! line ends in a Windows newline",
        errno.ENOEXEC: "; a script needs a first line such as #!/bin/sh",
    }.get(number, "")
    return InputError(f"cannot run {executable}: {os.strerror(number)}{hint}")


def _filter_here(program: bytes, parent: socket.socket) -> None:
    """Installs the filter, and sends `parent` the listener.

    Until then nobody could answer a munmap of Python's. So nothing is collected meanwhile, and no
    Python function returns, which may free a block of frames.
    """

    def call(name: str, *arguments: object) -> int:
        number = architecture().numbers[name]
        if (result := libc().syscall(*map(as_argument, (number, *arguments)))) < 0:
            raise last_error()
        if name == "seccomp":
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", result)
            parent.sendmsg([b"ok"], [rights], seccomp.UNTRAPPED_SEND)
        return int(result)

    code = ctypes.create_string_buffer(program, len(program))
    gc.disable()
    seccomp.install(call, seccomp.header(program, ctypes.addressof(code)))


def _become(how: Launch, parent: socket.socket) -> NoReturn:
    step = EXEC
    try:
        for name in RESET_SIGNALS:
            signal.signal(getattr(signal, name), signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if not parent.recv(2):
            raise SystemExit
        if how.streams:
            os.setsid() if how.needs_session else os.setpgid(0, 0)
            for number, source in enumerate(how.streams):
                os.dup2(source, number)
            syscall("close_range", *OTHER_DESCRIPTORS)
        if how.cwd:
            os.chdir(how.cwd)
        step = FILTER
        _filter_here(how.seccomp_filter, parent)
        step = EXEC
        os.execve(how.executable, list(how.argv), how.environment)
    except OSError as error:
        parent.send(step + str(error.errno).encode())
    finally:
        os._exit(127)
