"""The births of traced threads and processes, their execs and their deaths."""

from __future__ import annotations

import os
import struct
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from nodes.base.errors import InputError
from nodes.base.progress import note_progress
from nodes.base.timers import US
from nodes.kernel.linux import procfs, ptrace
from nodes.kernel.linux.ptrace import Gone
from nodes.kernel.linux.syscalls import architecture
from nodes.kernel.tracer.tracee import TracedCall, TracedProcess, Tracee

if TYPE_CHECKING:
    from nodes.kernel.tracer.tracer import Tracer

_AT_IGNORE, _AT_BASE, _AT_RANDOM, _AT_SYSINFO_EHDR = 1, 7, 25, 33
_WORD = struct.Struct("Q")
_SLOWEST_START = 20 * US
_LOADER_SIZE = 192 << 10  # glibc's fits


class Lifecycle:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def add(self, tid: int, process: TracedProcess) -> Tracee:
        tracer, scheduler = self._tracer, process.scheduler
        thread = tracer.threads[tid] = Tracee(tid, process, scheduler.processes.next_number())
        thread.timer = scheduler.env.timer("a command's thread", partial(tracer.turn, thread))
        scheduler.processes.add(thread)
        tracer.ids.add(tid)
        tracer.ready(thread, 1 + scheduler.chance.randrange(_SLOWEST_START))
        return thread

    def event(self, thread: Tracee, event: int) -> None:
        if event == ptrace.EXEC:
            self.execed(thread)
            thread.scheduler.hold(thread, None)
        elif event == ptrace.EXIT:
            self._exiting(thread)
        else:
            self._cloned(thread, event)

    def cloning(self, call: TracedCall) -> None:
        """It stops here only so that a start can end before it. Its event comes next."""
        call.answered = True
        self._tracer.ready(call.thread, 0)

    def _cloned(self, thread: Tracee, event: int) -> None:
        tid, process = ptrace.event_message(thread.tid), thread.process
        while ptrace.wait(tid) is None:
            note_progress()
        if not os.path.exists(f"/proc/{process.pid}/task/{tid}"):
            process = TracedProcess(tid, thread.scheduler, thread.process)
            process.spin_loops = thread.process.spin_loops
        child = self.add(tid, process)
        child.stack_top = (
            ptrace.registers(tid).rsp if process is thread.process else thread.stack_top
        )
        child.cores = thread.cores
        if event == ptrace.VFORK:  # the kernel would hold the parent, out of our reach
            process.on_leaving = partial(self._tracer.guard, thread, self._finish_clone, thread)
        else:
            self._finish_clone(thread)

    def _finish_clone(self, thread: Tracee) -> None:
        if thread.process.alive:
            ptrace.request(ptrace.SYSCALL, thread.tid)
            thread.await_stop()
            regs = ptrace.registers(thread.tid)
            regs.rax = self._tracer.ids.shown(regs.rax)
            ptrace.set_registers(thread.tid, regs)
            thread.scheduler.hold(thread, None)
            thread.scheduler.may_preempt(thread, "clone", False, regs.rsp)

    def adopt(self, call: TracedCall) -> None:
        """PR_SET_CHILD_SUBREAPER"""
        call.thread.process.adopts = True
        call.proceed()

    def _left_parent(self, process: TracedProcess) -> None:
        if process.on_leaving:
            self._tracer.next.append(process.on_leaving)
            process.on_leaving = None

    def execed(self, thread: Tracee) -> None:
        """Hides the vDSO, whose clock reads could not be trapped, and seeds AT_RANDOM."""
        process, scheduler = thread.process, thread.scheduler
        for other in list(process.threads.values()):
            if other is not thread:
                self._forget(other)
        self._left_parent(process)
        self._tracer.futexes.wake_changed(process)
        thread.streak, process.spin_loops, thread.has_spun = None, frozenset(), False
        regs = ptrace.registers(thread.tid)
        process.program, process.code = process.name, procfs.code(thread.tid)
        thread.stack_top = regs.rsp
        if regs.cs == ptrace.COMPAT_CODE:
            scheduler.obstacles.foreign(thread.tid)
            return
        if not (vector := procfs.read(f"/proc/{thread.tid}/auxv")):
            raise InputError(
                f"{procfs.name(thread.tid)} is not dumpable, so rdmalab may not read its memory "
                "and it cannot run in virtual time; make its file readable"
            )
        entries, copier = dict(struct.iter_unpack("QQ", vector)), scheduler.copier
        base = entries.get(_AT_BASE, 0)
        process.loader = range(base, base + _LOADER_SIZE)
        stack = copier.read(thread.tid, regs.rsp, entries[_AT_RANDOM] - regs.rsp)
        if _AT_SYSINFO_EHDR in entries:
            at = stack.index(struct.pack("QQ", _AT_SYSINFO_EHDR, entries[_AT_SYSINFO_EHDR]))
            copier.write(thread.tid, regs.rsp + at, _WORD.pack(_AT_IGNORE))
        copier.write(thread.tid, entries[_AT_RANDOM], scheduler.entropy.randbytes(16))

    def becomes_leader(self, thread: Tracee) -> None:
        process, table = thread.process, thread.scheduler.processes
        if leader := process.threads.get(process.pid):
            self._forget(leader)
        table.remove(thread)
        del self._tracer.threads[thread.tid]
        thread.tid = process.pid
        table.add(thread)
        self._tracer.threads[thread.tid] = thread

    def _exiting(self, thread: Tracee) -> None:
        process, status = thread.process, ptrace.event_message(thread.tid)
        alone = ptrace.registers(thread.tid).orig_rax == architecture().numbers["exit"]
        if not alone or os.WIFSIGNALED(status) or len(process.threads) == 1:
            self.bury(process)
            return
        if thread.tid != process.pid:
            _reap(thread.tid)
        else:  # waitpid tells of a main thread only when all have ended
            ptrace.request(ptrace.CONT, thread.tid)
            while procfs.state(thread.tid) not in (b"Z", b""):
                os.sched_yield()
        self._forget(thread)
        self._tracer.futexes.wake_changed(process)
        thread.scheduler.stir()

    def reap_siblings(self, thread: Tracee) -> None:
        """exec, and on some kernels a core dump, waits until the other threads have gone."""
        for other in list(thread.process.threads.values()):
            with suppress(Gone):
                if other is not thread and ptrace.is_exiting(other.tid):
                    if other.tid == thread.process.pid:
                        ptrace.request(ptrace.CONT, other.tid)
                    else:
                        _reap(other.tid)
                        self._forget(other)

    def _forget(self, thread: Tracee) -> None:
        scheduler = thread.scheduler
        scheduler.unpark(thread)
        scheduler.idlers.pop(thread, None)
        thread.timer.stop()
        thread.delay = None
        scheduler.processes.remove(thread)
        self._tracer.threads.pop(thread.tid, None)
        thread.process.changed()

    def bury(self, process: TracedProcess, status: int | None = None) -> None:
        """For a process that is dying. `status` is its own, if waitpid has given that."""
        if not process.alive:
            return
        tracer, scheduler = self._tracer, process.scheduler
        with suppress(Gone):
            ptrace.request(ptrace.CONT, process.pid)
        for thread in list(process.threads.values()):
            self._forget(thread)
            if thread.tid != process.pid:
                _reap(thread.tid)
        name = procfs.name(process.pid)
        status = _reap(process.pid, status)
        scheduler.deaths.ended(process.pid, status or 0, name)
        for callback in process.on_end:
            callback()
        scheduler.processes.end(process)
        if process is scheduler.processes.first:
            scheduler.status = status or 0
        self._left_parent(process)
        if process.parent and process.parent.alive:
            process.parent.zombies.append(process.pid)
            tracer.signals.sent(process.parent)
        if process.zombies or not (process.parent and process.parent.alive):
            for above in filter(lambda other: other.adopts, scheduler.traced()):
                tracer.signals.sent(above)
        for child in scheduler.traced():
            if child.parent is process and child.orphan_signal:
                tracer.signals.sent(child, child.orphan_signal)
        for pid in process.zombies:  # they are ours now, unless it has waited for them
            with suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        tracer.futexes.wake_changed(process)
        for command in tracer.commands:
            command.stir()
        tracer.notify_runnable()
        scheduler.on_exit()


def _reap(tid: int, status: int | None = None) -> int | None:
    with suppress(Gone):
        while status is None or os.WIFSTOPPED(status):
            with suppress(Gone):
                ptrace.request(ptrace.CONT, tid)
            note_progress()
            status = ptrace.wait(tid)
    return status
