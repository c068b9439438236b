"""Finishes a call that an ignored signal has cut short, since only a traced thread receives one."""

import errno
import stat
import struct
import time

from nodes.base.timers import MS, SECOND
from nodes.kernel.linux import procfs, ptrace
from nodes.kernel.linux.copier import Copier
from nodes.kernel.linux.ptrace import Registers
from nodes.kernel.linux.syscalls import MILLISECONDS_AT, TIMEOUT_AT, architecture, call_name, signed
from nodes.kernel.syscalls.sockets import FLAGS_AT, peeks_from_start, pieces, rest_of, waits_for_all

_TIME = struct.Struct("qq")
_WRITES = "write", "writev", "sendto", "sendmsg", "sendfile"
_INTERRUPTED = -errno.EINTR, -ptrace.RESTART


class Resumption:
    """The thread makes further calls in place of the one that it has left, and stops at each."""

    def __init__(self, tid: int, regs: Registers, copier: Copier) -> None:
        self.tid, self._regs, self._copier = tid, regs, copier
        self.name = call_name(regs.orig_rax)
        self.args = [getattr(regs, name) for name in ptrace.ARGUMENTS]
        self._began = time.monotonic_ns()  # nothing tells how long it had waited by then
        self._entered = False

    def read(self, address: int, length: int) -> bytes:
        return self._copier.read(self.tid, address, length)

    def is_unfinished(self) -> bool:
        regs = self._regs
        if regs.orig_rax < 0 or regs.cs == ptrace.COMPAT_CODE:
            return False
        if regs.rax <= 0 or not (self.name in _WRITES or self.name in FLAGS_AT):
            return bool(regs.rax == -errno.EINTR)
        length = self.args[3] if self.name == "sendfile" else sum(n for _, n in pieces(self))
        file = procfs.descriptor(self.tid, signed(self.args[0])) if regs.rax < length else None
        if file is None or stat.S_ISREG(file.st_mode):
            return False
        return self.name in _WRITES or waits_for_all(self)

    def begin(self) -> None:
        """Puts the thread in front of the next call."""
        regs, done = ptrace.before_call(self._regs, self._regs.orig_rax), self._regs.rax
        if done < 0 or self._peeks():
            args = self._with_time_left()
        elif self.name == "sendfile":
            args = [*self.args[:3], self.args[3] - done]
        else:
            name, args = rest_of(self, done)
            regs.rax = architecture().numbers[name]
        ptrace.set_registers(self.tid, regs, args)

    def _peeks(self) -> bool:
        return self.name not in _WRITES and peeks_from_start(self)

    def _with_time_left(self) -> list[int]:
        args, waited = list(self.args), time.monotonic_ns() - self._began
        if (at := MILLISECONDS_AT.get(self.name)) and signed(args[at]) > 0:
            args[at] = max(signed(args[at]) - waited // MS, 0)
        elif (at := TIMEOUT_AT.get(self.name)) and args[at]:
            seconds, fraction = _TIME.unpack(self.read(args[at], _TIME.size))
            left = divmod(max(seconds * SECOND + fraction - waited, 0), SECOND)
            args[at] = ptrace.below_stack(self._regs, _TIME.size)
            self._copier.write(self.tid, args[at], _TIME.pack(*left))
        return args

    def step(self) -> bool:
        """At the entry or exit of one of those calls. Returns whether more stops are to come."""
        self._entered = not self._entered
        if self._entered:
            return True
        result, regs = ptrace.registers(self.tid).rax, self._regs
        if result > 0 and self._peeks():  # another signal will begin another resumption
            regs.rax, result = result, 0
        if result not in _INTERRUPTED:
            regs.rax = result if regs.rax < 0 else regs.rax + max(result, 0)
        self.end()  # first, in case the program has taken its buffers away
        if goes_on := result in _INTERRUPTED or (result > 0 and self.is_unfinished()):
            self.begin()
        return goes_on

    def end(self) -> None:
        """The thread comes back from its own call, with the result so far."""
        ptrace.set_registers(self.tid, self._regs)
