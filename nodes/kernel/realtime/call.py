"""A call that the seccomp listener has received."""

import os
import select
import stat
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from nodes.kernel.call import Call
from nodes.kernel.linux import procfs, ptrace, seccomp
from nodes.kernel.linux.syscalls import architecture, signed
from nodes.verbs.memory import MemoryFault

if TYPE_CHECKING:
    from nodes.kernel.realtime.scheduler import LinuxScheduler

_WRITES = "write", "connect", "sendto", "sendmsg", "sendmmsg"
_MOMENT, _PATIENCE = 50e-6, 1.0  # seconds
_OPENS = {"open": 0, "openat": 1, "openat2": 1}


class NotifiedCall(Call):
    __slots__ = ("_notice", "_scheduler", "abi", "passed_on", "result")

    def __init__(self, scheduler: "LinuxScheduler", fields: tuple[int, ...]) -> None:
        self._scheduler, self.copier = scheduler, scheduler.copier
        self._notice, self.tid, _, self.number, self.abi, _, *self.args = fields
        self.answered = self.passed_on = False
        self.result = 0

    def answer(self, value: int = 0) -> None:
        self.answered, self.result = True, value
        seccomp.respond(self._scheduler.listener, self._notice, value)

    def carry_out(self) -> None:
        self.answered = self.passed_on = True
        seccomp.respond(self._scheduler.listener, self._notice, proceed=True)

    def carry_out_now(self) -> int | None:
        """A listener never sees a result, so the monitor stops the thread as the call returns."""
        monitor, results = self._scheduler.monitor, SimpleQueue[int]()
        if architecture().name != "x86_64" or not monitor.is_tracing(self.tid):
            self.carry_out()
            return None
        monitor.ask(self.tid, lambda tid: results.put(ptrace.registers(tid).rax))
        while not monitor.has_interrupted(self.tid):
            time.sleep(_MOMENT)
        self.carry_out()
        with suppress(Empty):  # it has been killed
            return results.get(timeout=_PATIENCE)
        return None

    def give(self, descriptor: int, cloexec: bool, number: int | None = None) -> int:
        listener = self._scheduler.listener
        return seccomp.add_descriptor(listener, self._notice, descriptor, cloexec, number)

    def is_waiting(self) -> bool:
        return seccomp.is_waiting(self._scheduler.listener, self._notice)

    def substitute(self, index: int, data: bytes) -> None:
        """A listener cannot change a register, so the monitor does, and the call is made again."""

        def change(tid: int) -> None:
            regs = ptrace.registers(tid)
            address = ptrace.below_stack(regs, len(data))
            self._scheduler.monitor.copier.write(tid, address, data)
            setattr(regs, ptrace.ARGUMENTS[index], address)
            ptrace.set_registers(tid, regs)

        if not self._scheduler.monitor.is_tracing(self.tid):
            raise PermissionError(1, "this needs ptrace")
        self._scheduler.visit(self, self.tid, change)

    def could_be_interrupted(self) -> bool:
        """Whether a signal that has just come would have ended it in Linux too."""
        if not self.passed_on:
            return self.result == -ptrace.RESTART
        with suppress(OSError, MemoryFault):
            if self.name in _OPENS:
                copier = self._scheduler.monitor.copier
                path = os.fsdecode(copier.string(self.tid, self.args[_OPENS[self.name]]))
                return stat.S_ISFIFO(os.stat(os.path.join(f"/proc/{self.tid}/cwd", path)).st_mode)
            return self.name in _WRITES and self._is_full(signed(self.args[0]))
        return False

    def _is_full(self, number: int) -> bool:
        file = procfs.descriptor(self.tid, number)
        if file is None or stat.S_ISREG(file.st_mode):
            return False
        try:
            descriptor = self._scheduler.processes.borrow(self.tid, number)
        except PermissionError:
            return True
        try:
            (poller := select.poll()).register(descriptor, select.POLLOUT)
            return not poller.poll(0)
        finally:
            os.close(descriptor)
