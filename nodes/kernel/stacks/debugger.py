"""Hands a process to gdb, at the point of a replay that a stack names.

Our own process becomes gdb, since Yama lets only an ancestor attach. The run's other processes stay
stopped under it, and die with it.
"""

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn, cast

from nodes.base.env import Event
from nodes.base.stacks import Stack, stacks_in
from nodes.host.node import Node
from nodes.kernel.linux import procfs, ptrace
from nodes.kernel.linux.syscalls import syscall
from nodes.kernel.processes import Thread
from nodes.kernel.scheduler import Scheduler
from nodes.kernel.tracer.tracee import Tracee
from nodes.kernel.uverbs.shims import RETURNED

# Selects the failing frame. A gdb without Python stays in the innermost.
_SELECT = """
frame = gdb.newest_frame()
while frame and not (frame.find_sal().symtab and frame.find_sal().line == {line}
        and frame.find_sal().symtab.filename.rpartition("/")[2] == {file!a}):
    frame = frame.older()
frame and frame.select()
"""


class Debugger:
    """A part of a node, which does nothing until it is aimed."""

    def __init__(self, node: Node) -> None:
        self._target: Stack | None = None
        self._gdb: Sequence[str] = ()
        self._schedulers: list[Scheduler] = []

    def aim(self, target: Stack, gdb: Sequence[str]) -> None:
        self._target, self._gdb = target, gdb

    def watch(self, scheduler: Scheduler) -> None:
        if self._target:
            self._schedulers.append(scheduler)
            scheduler.debugger = self._failing

    def hear(self, event: Event) -> None:
        """A misuse is found some time after the call that its stack shows."""
        for stack in stacks_in(event)[:1]:
            threads = [one for each in self._schedulers for one in each.processes.threads.values()]
            threads = [one for one in threads if one.process.name == stack.program]
            if threads:
                self._failing(min(threads, key=lambda one: one.number != stack.thread), stack)

    def _failing(self, thread: Thread, stack: Stack) -> None:
        target = self._target
        if (
            target
            and (target.program, target.thread) == (stack.program, stack.thread)
            and target.what.startswith(stack.what)
            and all(a.place == b.place for a, b in zip(target.frames, stack.frames, strict=False))
        ):
            self._become_gdb(cast(Tracee, thread), target)

    def _become_gdb(self, thread: Tracee, target: Stack) -> NoReturn:
        pid = thread.process.pid
        thread.scheduler.tracer.ticker.close()
        for each in thread.process.threads.values():
            with suppress(ptrace.Gone):
                _leave_stopped(each)
        with suppress(OSError):
            os.sched_setaffinity(0, thread.scheduler.tracer.cores)
        live = [tid for tid in procfs.threads_of(pid) if procfs.state(tid) != b"Z"]
        first = ["set debuginfod enabled off", "set print thread-events off", "set confirm off"]
        then = [f"thread {live.index(thread.tid) + 1}"]
        if own := next((frame for frame in target.frames if frame.place == target.location), None):
            script = _SELECT.format(line=own.line, file=os.path.basename(own.file))
            then += [f"python exec({script!a})", "frame"] if own.line else []
        program, *more = self._gdb
        words = [program, "-q", "-p", str(pid)]
        words += [word for command in first for word in ("-iex", command)]
        words += [word for command in then for word in ("-ex", command)]
        sys.stdout.flush()
        sys.stderr.flush()
        os.execvpe(program, [*words, *more], os.environ | {"DEBUGINFOD_URLS": ""})


def _leave_stopped(thread: Tracee) -> None:
    """It neither makes the call at which it stands, nor takes its signal."""
    if thread.wait and thread.wait.asleep:
        ptrace.request(ptrace.INTERRUPT, thread.tid)
        thread.await_stop()
    regs = ptrace.registers(thread.tid)
    regs.orig_rax = -1
    if thread.call and regs.rip == thread.call.regs.rip and regs.r9 == RETURNED.lowest:
        # gdb could not find its way out of a shim.
        regs.rip = int.from_bytes(thread.call.read(regs.rsp, 8), "little") - 1
        regs.rsp += 8
    ptrace.set_registers(thread.tid, regs)
    syscall("tgkill", thread.process.pid, thread.tid, signal.SIGSTOP)
    ptrace.request(ptrace.DETACH, thread.tid)
