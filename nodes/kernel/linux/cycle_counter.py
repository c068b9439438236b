"""Lets `rdtsc` trap for the tracer too, while it takes turns with threads for which it does.

Linux writes CR4 whenever it switches between a thread that may read the counter and one that may
not. In a virtual machine on an AMD processor, that can be a third of all the time of a run.

New threads and programs inherit the trap and die of it. An audit hook undoes it before Python
starts one, as a caller's signal handler may. Before C code does, call `release`.
"""

import ctypes
import mmap
import os
import signal
import struct
import sys
from functools import cache
from threading import current_thread, get_ident, main_thread

from nodes.kernel.linux import procfs
from nodes.kernel.linux.syscalls import address_of, number_of, raw

PR_SET_TSC, _ALLOWED, TRAPS = 26, 1, 2
_PRCTL, _SIGACTION, _SIGRETURN = number_of("prctl"), number_of("rt_sigaction"), 15
_SEGV, _MASK_SIZE, _ON_STACK_WITH_RESTORER = 11, 8, 0x0C000000
_STARTS = frozenset(
    "subprocess.Popen os.system os.posix_spawn os.exec os.fork os.forkpty import "  # noqa: SIM905
    "_posixsubprocess.fork_exec _thread.start_new_thread _thread.start_joinable_thread".split()
)

_ACTION = struct.Struct("4Q")  # the handler, flags, restorer and mask
_replaced = bytearray(_ACTION.size)
_trapped = ctypes.c_uint64()  # the thread, or 0
_REPLACED_AT = address_of(_replaced)


def _call(number: int) -> bytes:
    return struct.pack("<BI2s", 0xB8, number, b"\x0f\x05")  # mov eax, number; syscall


@cache
def _action() -> tuple[mmap.mmap, int]:
    """For SIGSEGV, with its address. The handler, which follows it, does what `release` does.

    So a look at the clock succeeds when it is tried again, and a true fault goes to the handler
    that was there before.
    """
    page = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    # mov edi, PR_SET_TSC; mov esi, _ALLOWED
    code = struct.pack("<BIBI", 0xBF, PR_SET_TSC, 0xBE, _ALLOWED) + _call(_PRCTL)
    # mov edi, SIGSEGV; mov rsi, _replaced; xor edx, edx; mov r10d, _MASK_SIZE
    code += struct.pack("<BI2sQ", 0xBF, _SEGV, b"\x48\xbe", _REPLACED_AT)
    code += struct.pack("<4sI", b"\x31\xd2\x41\xba", _MASK_SIZE) + _call(_SIGACTION)
    # xor eax, eax; mov [_trapped], rax; ret
    code += struct.pack("<4sQB", b"\x31\xc0\x48\xa3", ctypes.addressof(_trapped), 0xC3)
    handler = address_of(page) + _ACTION.size
    action = _ACTION.pack(handler, _ON_STACK_WITH_RESTORER, handler + len(code), 0)
    page.write(action + code + _call(_SIGRETURN))
    sys.addaudithook(_audit)
    return page, address_of(page)


def _audit(event: str, args: object) -> None:
    if event in _STARTS:
        release()


def can_trap() -> bool:
    """Only the main thread may, since a process has one handler. A debugger would stop."""
    if (status := procfs.status(os.getpid())) and status.tracer:
        return False
    try:
        _action()
    except PermissionError:  # as under SELinux
        return False
    is_blocked = signal.SIGSEGV in signal.pthread_sigmask(signal.SIG_BLOCK, ())
    return current_thread() is main_thread() and not is_blocked


def trap() -> None:
    """Until `release`, or until this thread reads the clock."""
    if not _trapped.value:
        raw(_SIGACTION, _SEGV, 0, _REPLACED_AT, _MASK_SIZE)
        _trapped.value = get_ident()  # in this order, since Ctrl-C may come between any two lines
        raw(_SIGACTION, _SEGV, _action()[1], 0, _MASK_SIZE)
        raw(_PRCTL, PR_SET_TSC, TRAPS)


def release() -> None:
    if _trapped.value == get_ident():
        raw(_PRCTL, PR_SET_TSC, _ALLOWED)
        raw(_SIGACTION, _SEGV, _REPLACED_AT, 0, _MASK_SIZE)
        _trapped.value = 0
