"""Has a trapped thread make calls of our choice, for what a listener cannot do in its place."""

import ctypes
import os
import signal
from contextlib import suppress

from nodes.kernel.linux.seccomp import Call
from nodes.kernel.linux.syscalls import architecture, syscall

_DETACH, _SYSCALL, _GETREGSET, _SETREGSET = 17, 24, 0x4204, 0x4205
_SEIZE, _INTERRUPT, _GETSIGMASK, _SETSIGMASK = 0x4206, 0x4207, 0x420A, 0x420B
_GENERAL, _ALL_CHILDREN = 1, 0x40000000
# Where the program counter, a call's number and its first argument are, and the call's length
_PLACES = {"x86_64": (16, 10, 14, 2), "aarch64": (32, 8, 0, 4)}


def change_directory(call: Call, folder: int) -> None:
    """Answers a chdir by moving its thread to our open `folder`. Fails under a debugger."""
    tid, stopped = call.tid, False
    pc, number, argument, length = _PLACES[architecture().name]
    registers = (ctypes.c_uint64 * 64)()
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(registers), ctypes.sizeof(registers))
    mask = bytearray(8)

    def await_stop() -> int:
        stop = os.waitid(os.P_PID, tid, os.WEXITED | os.WSTOPPED | os.WNOWAIT | _ALL_CHILDREN)
        if not stop or stop.si_code != os.CLD_TRAPPED:
            raise ProcessLookupError(3, f"thread {tid} has ended")
        return stop.si_status

    syscall("ptrace", _SEIZE, tid, 0, 0)
    try:
        syscall("ptrace", _INTERRUPT, tid, 0, 0)  # it stops on its way back from the call
        try:
            given = call.give(folder, True)
            call.answer()
        except OSError as error:
            call.fail(error.errno or 0)
            raise
        finally:
            await_stop()
        syscall("ptrace", _GETSIGMASK, tid, len(mask), mask)
        syscall("ptrace", _SETSIGMASK, tid, len(mask), b"\xff" * len(mask))
        syscall("ptrace", _GETREGSET, tid, _GENERAL, vector)
        saved = bytes(registers)
        for name in ("fchdir", "close"):
            registers[pc] -= length
            registers[number], registers[argument] = architecture().numbers[name], given
            syscall("ptrace", _SETREGSET, tid, _GENERAL, vector)
            stops = 2  # at its entry and at its exit
            while stops:
                syscall("ptrace", _SYSCALL, tid, 0, 0)
                why = await_stop()
                stops -= why == signal.SIGTRAP
                stopped |= why == signal.SIGSTOP  # which no mask holds back
            ctypes.memmove(registers, saved, len(saved))
        syscall("ptrace", _SETREGSET, tid, _GENERAL, vector)
        syscall("ptrace", _SETSIGMASK, tid, len(mask), mask)
    finally:
        with suppress(OSError):
            syscall("ptrace", _DETACH, tid, 0, 0)
            if stopped:
                os.kill(tid, signal.SIGSTOP)
