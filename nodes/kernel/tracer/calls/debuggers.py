"""A program's own ptrace. A thread has one tracer, and in virtual time that is the lab.

LeakSanitizer stops every thread at exit to read its registers. They all stand still already, so we
play that much. A debugger or strace needs far more, and is told to use real time.
"""

import ctypes
import errno
import signal
import struct

from nodes.base.errors import InputError
from nodes.kernel.linux import procfs, ptrace
from nodes.kernel.linux.syscalls import signed
from nodes.kernel.tracer.tracee import TracedCall, Tracee

UNTRACED = 0x800000
_VECTOR = struct.Struct("QQ")
_LARGEST_SET = 1 << 14


class Debuggers:
    def __init__(self) -> None:
        self._starters: set[int] = set()  # the processes that have cloned with CLONE_UNTRACED
        self._attached: dict[int, Tracee] = {}
        self._unreported: set[int] = set()

    def clone(self, call: TracedCall) -> None:
        """The flag stays cleared in its register, which the callers of clone do not read again."""
        self._starters.add(call.thread.process.pid)
        call.regs.rdi &= ~UNTRACED
        ptrace.set_registers(call.tid, call.regs)
        call.proceed()

    def ptrace(self, call: TracedCall) -> None:
        request, tid, address, data = call.args[:4]
        tracer, parent = call.thread.scheduler.tracer, call.thread.process.parent
        if not parent or parent.pid not in self._starters:
            raise InputError(
                f"{procfs.name(call.tid)} traces other programs, and in virtual time the lab is "
                "their tracer; run it in real time, or give a saved failure to rdmalab run --debug"
            )
        if request == ptrace.ATTACH and (thread := parent.threads.get(tid)):
            self._attached[tid], thread.halted = thread, True
            self._unreported.add(tid)
        elif tid not in self._attached:
            raise OSError(errno.ESRCH, "not attached")
        elif request == ptrace.DETACH:
            tracer.signals.release(self._attached.pop(tid))
        elif request == ptrace.GETREGS:
            call.write(data, bytes(ptrace.registers(tid)))
        elif request == ptrace.GETREGSET:
            start, room = _VECTOR.unpack(call.read(data, _VECTOR.size))
            buffer = ctypes.create_string_buffer(min(room, _LARGEST_SET))
            vector = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), len(buffer))
            ptrace.request(request, tid, vector, signed(address))
            call.write(start, buffer.raw[: vector[1]])
            call.write(data, _VECTOR.pack(start, vector[1]))
        else:
            raise OSError(errno.EIO, "no request of a sanitizer")
        call.answer()

    def wait(self, call: TracedCall) -> None:
        if (tid := signed(call.args[0])) not in self._unreported:
            call.proceed()
            return
        self._unreported.remove(tid)
        if call.args[1]:
            call.write(call.args[1], struct.pack("i", signal.SIGSTOP << 8 | 0x7F))
        call.answer(tid)
