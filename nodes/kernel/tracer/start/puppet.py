"""A stopped process that makes system calls for us."""

import os
import signal

from nodes.kernel.linux import ptrace, seccomp
from nodes.kernel.linux.ptrace import Registers
from nodes.kernel.linux.syscalls import architecture, checked
from nodes.kernel.tracer.tracee import RECEIVING

_CLONE_PARENT = 0x8000


class Puppet:
    def __init__(self, pid: int, regs: Registers) -> None:
        """`regs` point at a `syscall` instruction."""
        self.pid, self._regs = pid, regs

    def wait(self) -> int:
        return os.waitpid(self.pid, ptrace.ALL_CHILDREN)[1]

    def _load(self, name: str, args: tuple[int, ...]) -> None:
        regs = Registers.from_buffer_copy(self._regs)
        regs.rax, regs.orig_rax = architecture().numbers[name], -1
        ptrace.set_registers(self.pid, regs, (*args, *[0] * 6))

    def _pass(self, stops: int) -> bool:
        """A call has one at its entry and one at its exit. False after an exec."""
        while stops:
            ptrace.request(ptrace.SYSCALL, self.pid)
            if (status := self.wait()) >> 16 == ptrace.EXEC:
                return False
            stops -= status == ptrace.AT_CALL
        return True

    def call(self, name: str, *args: int) -> int:
        """After a successful exec, it is stopped at the program's first instruction."""
        self._load(name, args)
        return checked(ptrace.registers(self.pid).rax) if self._pass(2) else 0

    def fork(self) -> "Puppet":
        """The new one is our child too, and has a process group of its own."""
        child = Puppet(self.call("clone", _CLONE_PARENT | signal.SIGCHLD), self._regs)
        child.wait()
        os.setpgid(child.pid, child.pid)
        return child

    def give(self, listener: int, descriptors: dict[int, int]) -> None:
        """Ours, by the numbers that it gets them under."""
        self._load("getppid", (0, 0, 0, 0, 0, RECEIVING.lowest))
        self._pass(1)
        ptrace.request(ptrace.SYSCALL, self.pid)
        while not (notification := seccomp.receive(listener)):
            if ptrace.wait(self.pid, os.WNOHANG) is not None:
                raise ptrace.Gone(self.pid)
        for number, descriptor in descriptors.items():
            seccomp.add_descriptor(listener, notification[0], descriptor, False, number)
        seccomp.respond(listener, notification[0])
        self.wait()

    def release(self) -> None:
        """When it next runs, it does so with the registers that it came with."""
        ptrace.set_registers(self.pid, self._regs)


def kill(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    while os.WIFSTOPPED(os.waitpid(pid, ptrace.ALL_CHILDREN)[1]):
        ptrace.request(ptrace.CONT, pid)
