"""Signals for traced threads. One that is parked notices nothing, so we take it to its signal."""

from __future__ import annotations

import os
import signal
from functools import partial
from typing import TYPE_CHECKING

from nodes.kernel.linux import procfs, ptrace
from nodes.kernel.linux.syscalls import signed
from nodes.kernel.stacks.endings import is_fatal
from nodes.kernel.tracer.calls.clocks import COUNTING, answer_rdtsc
from nodes.kernel.tracer.tracee import TracedCall, TracedProcess, Tracee

if TYPE_CHECKING:
    from nodes.kernel.tracer.tracer import Tracer

_STEP_CODES = 1, 2  # TRAP_BRKPT and TRAP_TRACE
_SIGNAL_AT = {"tgkill": 2, "rt_tgsigqueueinfo": 2}  # in the other calls it is the second argument


class Signals:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self.from_files = False
        """Whether Linux may send SIGIO or SIGURG, of which nothing tells us."""

    def send(self, call: TracedCall) -> None:
        """kill and its kin."""
        target, number = signed(call.args[0]), signed(call.args[_SIGNAL_AT.get(call.name, 1)])
        if call.name == "pidfd_send_signal":
            target = procfs.pidfd_target(call.tid, target)
        target = target or -os.getpgid(call.tid)
        for process in (process for c in self._tracer.commands for process in c.traced()):
            if number and (target in (-1, -os.getpgid(process.pid)) or target in process.threads):
                if number == signal.SIGKILL:
                    process.scheduler.deaths.excuse(process.pid)
                self.sent(process, number)
        call.answer(call.run())

    def ask_for_orphan_signal(self, call: TracedCall) -> None:
        """PR_SET_PDEATHSIG"""
        if (result := call.run()) == 0:
            call.thread.process.orphan_signal = call.args[1]
        call.answer(result)

    def ask_for_file_signals(self, call: TracedCall) -> None:
        """F_SETOWN and its kin."""
        self.from_files = True
        call.proceed()

    def look_for_pending(self) -> None:
        for thread in self._tracer.threads.values():
            if ptrace.has_signals(thread.tid):
                self.sent(thread.process)

    def sent(self, process: TracedProcess, number: int = 0) -> None:
        """Says that a process may have a new signal."""
        self._tracer.next.append(partial(self._deliver, process, number))

    def _deliver(self, process: TracedProcess, number: int) -> None:
        tracer, claimed = self._tracer, 0
        if number == signal.SIGKILL and process.alive:
            tracer.lifecycle.bury(process)
        if number:
            process.scheduler.rouse()
        for thread in list(process.threads.values()):  # the main thread first, as in Linux
            if number == signal.SIGCONT:
                self.release(thread)
            status, wait = procfs.status(thread.tid), thread.wait
            if not status or thread.halted or not process.alive:
                continue
            pending = status.own_signals | status.shared_signals & ~claimed
            claimed |= pending & ~status.blocked_signals
            # A blocked signal may be what sigtimedwait or a signalfd is waiting for.
            if wait and (pending & ~status.blocked_signals or wait.tried or process.stopping):
                tracer.guard(thread, self.retry, thread)
            elif pending & ~status.blocked_signals:
                thread.may_be_signalled = True
                process.scheduler.rouse()

    def retry(self, thread: Tracee) -> None:
        """Has a parked thread make its call again, unless a signal takes it out of that."""
        wait = thread.wait
        assert wait and isinstance(wait.call, TracedCall)
        call = wait.call
        if not wait.asleep:
            call.rewind(wait.restart)
            status = ptrace.INTERRUPTED
            while not thread.halted and (status == ptrace.INTERRUPTED or _is_void(thread, status)):
                ptrace.request(ptrace.CONT, thread.tid)
                status = thread.await_stop()
            if status != ptrace.AT_FILTER:
                thread.scheduler.unpark(thread)
                if wait.deadline is not None:
                    thread.interrupted = call.identity, wait.deadline
                if wait.on_signal:
                    wait.on_signal()
                self._tracer.stopped(thread, status)
                return
            call.entered = True
        if wait.tried or wait.asleep:
            call.attempt(wait.resume)

    def stopped(self, thread: Tracee, status: int) -> None:
        """On its way to a signal, or for good because of one."""
        tracer, number = self._tracer, os.WSTOPSIG(status)
        if status >> 16:
            self.halted(thread, status)
            tracer.ready(thread, 0)
            return
        if number == signal.SIGSEGV and answer_rdtsc(thread):
            thread.scheduler.hold(thread, COUNTING)
            return
        regs, sent = ptrace.registers(thread.tid), ptrace.signal_of(thread.tid)
        if number == signal.SIGTRAP and sent.code in _STEP_CODES:
            tracer.ready(thread, 0)  # left over from our stepping
            return
        thread.scheduler.deaths.signalled(thread.tid, thread.process.pid, sent, regs.rdi)
        if is_fatal(thread.tid, number):
            origin = thread.scheduler.whereabouts(thread)
            thread.scheduler.endings.record(thread.process.pid, 0, number, origin, thread)
        if (sent.code in (0, -1, -6) or number == signal.SIGCHLD) and sent.sender:
            ptrace.set_sender(thread.tid, tracer.ids.shown(sent.sender))
        if thread.interrupted and procfs.catches(thread.tid, number):
            thread.interrupted = None  # its next call is a new one, with a new timeout
        thread.signal = number
        thread.scheduler.hold(thread, None)

    def halted(self, thread: Tracee, status: int) -> None:
        """SIGSTOP is complete, and the parent told, once every thread has come by here."""
        process, thread.halted = thread.process, True
        if not process.stopping:
            process.stopping = True
            self.sent(process, os.WSTOPSIG(status))
        if process.parent:
            self.sent(process.parent)

    def release(self, thread: Tracee) -> None:
        process = thread.process
        if process.stopping and process.parent:
            self.sent(process.parent)
        thread.halted = process.stopping = False
        if thread.overdue:
            thread.overdue = False
            self._tracer.ready(thread, 1)

    def signal_now(self, process: TracedProcess, number: int) -> None:
        """From the lab, or from one of the program's timers."""
        process.signal(number)
        self.sent(process, number)
        self._tracer.settle()


def _is_void(thread: Tracee, status: int) -> bool:
    """Whether it has stopped for a signal that it ignores, which must not cut a transfer short."""
    is_signal = status != ptrace.AT_CALL and not status >> 16
    return is_signal and procfs.ignores(thread.tid, os.WSTOPSIG(status))
