"""A traced thread, and the call at which it has stopped."""

from __future__ import annotations

import ctypes
import os
import select
import struct
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Final, NamedTuple

from nodes.base.progress import note_progress
from nodes.base.timers import MS, Callback, Timer
from nodes.kernel.call import Call
from nodes.kernel.linux import ptrace, seccomp
from nodes.kernel.linux.ptrace import Gone, Registers
from nodes.kernel.linux.syscalls import address_of, architecture, raw
from nodes.kernel.processes import Process, Thread
from nodes.kernel.scheduler import Wait
from nodes.kernel.tracer.fairness import Fairness
from nodes.kernel.tracer.idling import Haste, Idle, Streak

if TYPE_CHECKING:
    from nodes.kernel.tracer.scheduler import LabScheduler
    from nodes.kernel.tracer.spinning import Loop

RECEIVING = seccomp.Within(5, 0x52444D47, 0x52444D47)
"""Marks a getppid that we make in a thread's name, since only a notification can give it a file."""
_WORD = (1 << 64) - 1
# Those of Registers, whose fields are slow to get one by one
_call_in: Final = struct.Struct("56x3Q16x3Qq8xQ").unpack_from


class TracedProcess(Process):
    threads: dict[int, Tracee]  # type: ignore[assignment]

    def __init__(self, pid: int, scheduler: LabScheduler, parent: TracedProcess | None) -> None:
        super().__init__(pid)
        self.scheduler = scheduler
        self.parent = parent
        self.on_leaving: Callback | None = None  # lets the parent go on from vfork
        self.on_end: list[Callback] = []
        self.on_change: list[Callback] = []  # a thread has begun or ceased to wait, or has ended
        self.cpu = self.cpu_step = 0  # the lab time that its calls have taken, and its last step
        self.spin_loops: frozenset[int] = frozenset()  # the code of loops that proved to be waits
        self.haste: Haste | None = None
        self.fairness = Fairness()
        self.zombies: list[int] = []
        self.stopping = False  # by SIGSTOP
        self.adopts = False  # the orphans among its descendants
        self.orphan_signal = 0  # that it has asked for at its parent's death
        self._has_device = False
        self.loader = range(0)  # the addresses of the dynamic loader's code
        self.program: str = parent.program if parent else ""  # the file that it runs
        self.code: range = parent.code if parent else range(0)  # the addresses of its own

    def changed(self) -> None:
        for callback in self.on_change:
            callback()

    def opens_device(self) -> None:
        self._has_device, self.is_launcher, above = True, False, self.parent
        while above:
            above.is_launcher, above = not above._has_device, above.parent


class FreePosts(NamedTuple):
    """Receives that a thread may post with no stop, the next time that it runs."""

    address: int
    allowance: bytes  # which its shim finds there
    take: Callback


class Parked(Wait):
    """`resume` tries the call again, and `restart` is what a signal makes of it."""

    def __init__(
        self,
        call: Call,
        what: str,
        resume: Callback,
        restart: int = ptrace.RESTART,
        deadline: int | None = None,
    ) -> None:
        super().__init__(call, what, resume)
        self.restart, self.deadline, self.since = restart, deadline, 0
        self.tried = False  # only the real kernel knows whether it would still block
        self.asleep = False  # in the real kernel, in a call that we do not play
        self.outside = False  # for something that is no part of the run
        self.on_signal: Callback | None = None
        self.on_end: list[Callback] = []
        self.files: dict[int, int] = {}  # our copy of each watched descriptor


class Tracee(Thread):
    timer: Timer
    """Gives it its next turn."""

    def __init__(self, tid: int, process: TracedProcess, number: int) -> None:
        super().__init__(tid, process, number)
        self._traced, self.scheduler = process, process.scheduler
        self.call: TracedCall | None = None  # the latest
        self.wait: Parked | None = None
        self.delay: int | None = None  # during its turn: when it can go on, or None if it waits
        self.pending: Callback | None = None  # for its next turn, in place of running
        self.resume = ptrace.CONT  # the request that lets it run
        self.signal = 0  # that it takes when it goes on
        self.may_be_signalled = False  # so that its next wait must look for that
        self.halted = False  # by SIGSTOP, or by the tracer that a sanitizer starts
        self.overdue = False  # its turn came while it was halted
        self.progressed = True  # its last call did something, so it may now change memory
        self.has_woken = False  # another thread, with its last call
        self.unpaid = 0  # calls that it has been let through at no cost
        self.free_calls = 0  # in a row, of rows that are free
        self.calls = 0
        self.cores = self.scheduler.tracer.cores  # on which it believes that it may run
        self.posting = (0, 0, 0)  # the queue, first call and latest call of a run of receives
        self.free_posts: FreePosts | None = None
        self.found_ready: Hashable = None  # what its poll has found, if it has done nothing since
        self.streak: Streak | None = None
        self.loop: Loop | None = None  # in which it was left spinning on memory
        self.has_spun = self.had_last_chance = False
        self.spun_since = self.spin_until = 0
        self.first_look = 2 * MS  # of CPU time with no call, after which we see what it is doing
        self.computed = self.computing_since = 0  # CPU time since its last call, and from when
        self.interrupted: tuple[Hashable, int] | None = None  # a call that restarts, and its end

    @property
    def process(self) -> TracedProcess:
        return self._traced

    def await_stop(self) -> int:
        """For a thread that runs none of its own code meanwhile."""
        while (status := ptrace.wait(self.tid)) is None:
            note_progress()
        if not os.WIFSTOPPED(status) or status >> 16 == ptrace.EXIT:
            raise Gone(self.tid)
        return status

    def use_up_interrupt(self, status: int) -> int:
        """One that came just after a stop would disturb the call there, so that is begun anew."""
        if status != ptrace.AT_FILTER:
            return status
        regs = ptrace.registers(self.tid)
        ptrace.set_registers(self.tid, ptrace.before_call(regs, regs.orig_rax))
        status = ptrace.INTERRUPTED
        while status in (ptrace.INTERRUPTED, ptrace.STEPPED):
            ptrace.request(ptrace.CONT, self.tid)
            status = self.await_stop()
        return status


class TracedCall(Call):
    """Handlers may change `args`; the program gets its own registers back."""

    __slots__ = ("_hooks", "_notice", "_patches", "entered", "idle", "is_compat", "regs", "thread")

    def __init__(self, thread: Tracee, regs: Registers) -> None:
        self.thread, self.regs = thread, regs
        thread.calls += 1
        self.tid, self.copier = thread.tid, thread.scheduler.copier
        r10, r9, r8, rdx, rsi, rdi, self.number, segment = _call_in(regs)
        self.args = [rdi, rsi, rdx, r10, r8, r9]
        self.is_compat = segment == ptrace.COMPAT_CODE
        self.answered = False
        self.entered = True  # the thread stands before the call, and not behind it
        self.idle: Idle | None = None  # set before the answer, if the call has achieved nothing
        self._hooks: list[Callable[[int], int]] | None = None
        self._patches: dict[int, bytes] | None = None
        self._notice = 0

    @property
    def identity(self) -> Hashable:
        """The same for a call and its restart."""
        return self.number, self.regs.rsp, *self.args

    def then(self, hook: Callable[[int], int]) -> None:
        """Has the result go through `hook`, whoever gives it."""
        self._hooks = [hook, *(self._hooks or ())]

    def patch(self, address: int, data: bytes) -> None:
        """The real kernel finds `data` at that address, and the program never does."""
        self._patches = (self._patches or {}) | {address: data}

    def substitute(self, index: int, data: bytes) -> None:
        address = ptrace.below_stack(self.regs, len(data))
        if self.name == "execve":  # which does not come back, so there is nothing to restore
            self.write(address, data)
            self._load(self.number, [*self.args[:index], address])
        else:
            self.change(index, address)
            self.patch(address, data)
        self.proceed()

    def redirect(self, arguments: dict[int, bytes]) -> None:
        """As `substitute`, for a call that may wait or exec, so its registers stay changed."""
        room = 0
        for index, data in arguments.items():
            room += len(data) + 16
            self.args[index] = ptrace.below_stack(self.regs, room)
            self.write(self.args[index], data)
        self._load(self.number, self.args)

    def change(self, index: int, value: int) -> None:
        if value & _WORD != self.args[index]:
            self.args[index] = value & _WORD
            self._patches = self._patches or {}

    def run(self, may_block: bool = False) -> int:
        """Has the real kernel make the call now, and gives its result without answering.

        With `may_block` the kernel sees an interrupt pending, so a call that would have to wait
        comes back at once, as it would for a signal.
        """
        if self._patches is None:
            return self._run(may_block)
        saved = {at: self.read(at, len(data)) for at, data in self._patches.items()}
        self._load(self.number, self.args)
        for address, data in self._patches.items():
            self.write(address, data)
        result = self._run(may_block)
        for address, data in saved.items():
            self.write(address, data)
        return result

    def run_other(self, name: str, *args: int, may_block: bool = False) -> int:
        """As `run`, for another call in the place of this one."""
        self._load(architecture().numbers[name], list(args))
        return self._run(may_block)

    def make_restartable(self) -> None:
        """After a run without `may_block`, takes the thread to where one with it would stop."""
        self._run(may_block=True)

    def _load(self, number: int, args: list[int]) -> None:
        regs = Registers.from_buffer_copy(self.regs)
        regs.orig_rax = number
        ptrace.set_registers(self.tid, regs, args)

    def _run(self, may_block: bool) -> int:
        if may_block:
            ptrace.request(ptrace.INTERRUPT, self.tid)
        ptrace.request(ptrace.CONT if may_block else ptrace.SYSCALL, self.tid)
        return self._await_result()

    def _await_result(self) -> int:
        self.entered = False
        if (status := self.thread.await_stop()) not in (ptrace.AT_CALL, ptrace.INTERRUPTED):
            self.thread.scheduler.tracer.signals.halted(self.thread, status)
        result: int = ptrace.registers(self.tid).rax
        return result

    def rewind(self, restart: int) -> None:
        """Leaves the thread as a signal would that has interrupted the call."""
        if self.entered:
            self._load(-1, [])
            self._run(may_block=True)
        self.leave(-restart)

    def leave(self, value: int) -> None:
        regs = self.regs
        regs.rax, regs.orig_rax = value, -1 if self.entered else self.number
        ptrace.request(ptrace.SETREGS, self.tid, regs)

    def answer(self, value: int = 0) -> None:
        self._end_notice()
        hooks, self._hooks = self._hooks, None
        for hook in hooks or ():
            value = hook(value)
        self.answered = True
        self.leave(value)
        self.thread.scheduler.returned(self.thread, self.idle)

    def carry_out(self) -> None:
        if self._hooks or self._patches is not None:
            self.idle = self.idle or Idle(self.number)
            self.answer(self.run())
        else:
            self.answered = True
            self.thread.scheduler.passed_on(self)

    def carry_out_now(self) -> int:
        self.leave(result := self.run())
        self.answered = True
        self.thread.scheduler.tracer.ready(self.thread, 0)
        return result

    def give(self, descriptor: int, cloexec: bool, number: int | None = None) -> int:
        listener = self.thread.scheduler.listener
        if not self._notice:
            self._load(architecture().numbers["getppid"], [0] * 5 + [RECEIVING.lowest])
            ptrace.request(ptrace.SYSCALL, self.tid)
            self._notice = self._await_notice(listener)
        return seccomp.add_descriptor(listener, self._notice, descriptor, cloexec, number)

    def _end_notice(self) -> None:
        if notice := self._notice:
            self._notice = 0
            seccomp.respond(self.thread.scheduler.listener, notice)
            self._await_result()

    def on_file(self, descriptor: int, make: Callable[[], int]) -> int:
        """While `make` runs the call, its first argument is this file of ours."""
        own, lent, mask = self.args[0], self.give(descriptor, cloexec=True), ctypes.c_int64()
        self._end_notice()
        # A signal such as SIGPIPE must not come between these calls.
        ptrace.request(ptrace.GETSIGMASK, self.tid, mask, 8)
        ptrace.request(ptrace.SETSIGMASK, self.tid, ctypes.c_int64(-1), 8)
        self._enter_again()
        self.change(0, lent)
        try:
            return make()
        finally:
            self.args[0] = own
            self._enter_again()
            self.run_other("close", lent, may_block=True)
            ptrace.request(ptrace.SETSIGMASK, self.tid, mask, 8)

    def _enter_again(self) -> None:
        if not self.entered:
            ptrace.set_registers(self.tid, ptrace.before_call(self.regs, self.number))
        while not self.entered:
            ptrace.request(ptrace.CONT, self.tid)
            self.entered = self.thread.await_stop() == ptrace.AT_FILTER

    def _await_notice(self, listener: int) -> int:
        """A pending signal would take the thread out of its wait before we have seen it there."""
        while not (_is_readable(listener) and (notification := seccomp.receive(listener))):
            if ptrace.wait(self.tid, os.WNOHANG) is not None:
                self.entered = False
                raise OSError(ptrace.RESTART_ALWAYS, "a signal comes first")
        return notification[0]


def _is_readable(descriptor: int) -> bool:
    """Within 1 ms. Python's own poll would read the clock."""
    entry = bytearray(struct.pack("ihh", descriptor, select.POLLIN, 0))
    raw(architecture().numbers["poll"], address_of(entry), 1, 1)
    return bool(entry[6] & select.POLLIN)
