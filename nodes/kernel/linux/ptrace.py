"""The requests of ptrace, and its stops as waitpid tells of them."""

import ctypes
import errno
import os
import signal
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from nodes.kernel.linux import cycle_counter, procfs
from nodes.kernel.linux.syscalls import checked, libc, number_of, raw, syscall

TRACEME, CONT, SINGLESTEP, GETREGS, SETREGS, GETFPREGS = 0, 7, 9, 12, 13, 14
ATTACH, DETACH, SYSCALL = 16, 17, 24
GETEVENTMSG, GETSIGINFO, SETSIGINFO, GETREGSET = 0x4201, 0x4202, 0x4203, 0x4204
SEIZE, INTERRUPT, LISTEN, GETSIGMASK, SETSIGMASK = 0x4206, 0x4207, 0x4208, 0x420A, 0x420B

FORK, VFORK, CLONE, EXEC, EXIT, SECCOMP, STOP = 1, 2, 3, 4, 6, 7, 128
"""The events, which are `status >> 16` of a stop."""
FOLLOW = 1 | 1 << FORK | 1 << VFORK | 1 << CLONE | 1 << EXEC | 1 << EXIT
CONTROL = FOLLOW | 1 << SECCOMP | 1 << 20  # the tracees die with their tracer
AT_CALL = (signal.SIGTRAP | 0x80) << 8 | 0x7F
AT_FILTER = SECCOMP << 16 | signal.SIGTRAP << 8 | 0x7F
INTERRUPTED = STOP << 16 | signal.SIGTRAP << 8 | 0x7F
STEPPED = signal.SIGTRAP << 8 | 0x7F

RESTART, RESTART_ALWAYS, RESTART_UNLESS_HANDLED, RESTART_BLOCK = 512, 513, 514, 516
"""ERESTARTSYS and its kin, on which the kernel acts as it delivers a signal."""

ENTRY = -errno.ENOSYS  # the result that a call has as it begins
COMPAT_CODE = 0x23  # the code segment of a 32-bit program
ARGUMENTS = "rdi", "rsi", "rdx", "r10", "r8", "r9"
ALL_CHILDREN, OWN_CHILDREN = 0x40000000, 0x20000000
_SIGINFO = struct.Struct("iii4xi108x")
_SIGEV_THREAD_ID, _PEEKSIGINFO = 4, 0x4209
_FIRST_SIGNALS = [(ctypes.c_int32 * 4)(0, 0, shared, 1) for shared in (0, 1)]  # of either queue
_UNREAD = ctypes.create_string_buffer(_SIGINFO.size)
_PTRACE, _WAIT, _SET_TIMER = number_of("ptrace"), number_of("wait4"), number_of("timer_settime")
_ADDRESS_OF, _INT = ctypes.addressof, ctypes.c_int
_TICK_SIGNAL = 61  # a real-time signal, near the end that programs take last


class Gone(Exception):
    """A traced thread has been killed, so it is no longer where it was stopped."""


class Registers(ctypes.Structure):
    """x86-64's."""

    _fields_ = [
        (name, ctypes.c_int64 if name.endswith("rax") else ctypes.c_uint64)
        for name in "r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs "  # noqa: SIM905
        "eflags rsp ss fs_base gs_base ds es fs gs".split()
    ]


class Signal(NamedTuple):
    number: int
    code: int  # 0 or less if a process has sent it
    sender: int


def request(what: int, tid: int, data: Any = 0, address: int = 0) -> None:
    """`data` is a number, or an object of ctypes."""
    result = raw(_PTRACE, what, tid, address, data if isinstance(data, int) else _ADDRESS_OF(data))
    if result and result == -errno.ESRCH:
        raise Gone(tid)
    checked(result)


def registers(tid: int) -> Registers:
    request(GETREGS, tid, found := Registers())
    return found


def set_registers(tid: int, new: Registers, args: Sequence[int] = ()) -> None:
    """`args` are the first arguments of a call, which are put into `new`."""
    for name, value in zip(ARGUMENTS, args, strict=False):
        setattr(new, name, value)
    request(SETREGS, tid, new)


def before_call(regs: Registers, number: int) -> Registers:
    """For a thread that has stopped at a call: those with which it makes this one from there."""
    new = Registers.from_buffer_copy(regs)
    new.rax, new.orig_rax, new.rip = number, -1, regs.rip - 2
    return new


def below_stack(regs: Registers, length: int) -> int:
    """A place that the program does not use, beyond the red zone."""
    return int(regs.rsp - 128 - length) & -16


def event_message(tid: int) -> int:
    request(GETEVENTMSG, tid, message := ctypes.c_ulong())
    return message.value


def signal_of(tid: int) -> Signal:
    """For a thread that has stopped on its way to a signal."""
    request(GETSIGINFO, tid, info := ctypes.create_string_buffer(_SIGINFO.size))
    number, _, code, sender = _SIGINFO.unpack(info)
    return Signal(number, code, sender)


def has_signals(tid: int) -> bool:
    """Whether any is pending for it, or for its process. For a thread that runs, /proc must say."""
    for asked in _FIRST_SIGNALS:
        if (found := raw(_PTRACE, _PEEKSIGINFO, tid, _ADDRESS_OF(asked), _ADDRESS_OF(_UNREAD))) < 0:
            status = procfs.status(tid)
            return bool(status and status.own_signals | status.shared_signals)
        if found:
            return True
    return False


def is_exiting(tid: int) -> bool:
    """Whether it has stopped on its way out, or has ended and waits to be reaped."""
    try:
        return signal_of(tid).code == EXIT << 8 | signal.SIGTRAP
    except Gone:
        return procfs.state(tid) == b"Z"


def set_sender(tid: int, sender: int) -> None:
    request(GETSIGINFO, tid, info := ctypes.create_string_buffer(_SIGINFO.size))
    struct.pack_into("i", info, 16, sender)
    request(SETSIGINFO, tid, info)


def wait(tid: int, options: int = 0) -> int | None:
    """A thread's next status. None if a signal came first, or with WNOHANG if there is none."""
    status = _INT()
    if (found := raw(_WAIT, tid, _ADDRESS_OF(status), ALL_CHILDREN | options)) > 0:
        return status.value
    if found == -errno.ECHILD:
        raise Gone(tid)
    return None


def wait_for_any() -> tuple[int, int]:
    """One of this thread's own tracees, and its status. 0 if `end_wait` came first."""
    status = _INT()
    if (tid := raw(_WAIT, -1, _ADDRESS_OF(status), ALL_CHILDREN | OWN_CHILDREN)) == -errno.ECHILD:
        raise Gone
    return max(tid, 0), status.value


def end_wait(waiter: int) -> None:
    """Of one of our own threads."""
    _catch_ticks()
    with suppress(ProcessLookupError):
        syscall("tgkill", os.getpid(), waiter, _TICK_SIGNAL)


@cache
def _catch_ticks() -> None:
    """The signal must only end a wait. Python cannot set a handler outside its main thread."""
    harmless = ctypes.cast(libc().getpid, ctypes.c_void_p).value
    libc().sigaction(_TICK_SIGNAL, struct.pack("P144x", harmless), None)


class Ticker:
    """Ends this thread's `wait` now and then, since waitpid has no timeout."""

    def __init__(self) -> None:
        _catch_ticks()
        event = struct.pack("8xiii44x", _TICK_SIGNAL, _SIGEV_THREAD_ID, threading.get_native_id())
        syscall("timer_create", 1, event, number := bytearray(4))
        self._number = int.from_bytes(number, "little")
        self.period, self._times = 0, (ctypes.c_int64 * 4)()

    def set(self, period: int) -> None:
        """In nanoseconds, below a second. 0 stops it, as the tracer returns to other work."""
        if not period:
            cycle_counter.release()
        self.period = self._times[1] = self._times[3] = period
        raw(_SET_TIMER, self._number, 0, _ADDRESS_OF(self._times))

    def close(self) -> None:
        self.set(0)
        syscall("timer_delete", self._number)
