"""Takes a command through its start at once, while no other thread runs.

Until its first call that concerns anybody else, nobody could tell. Its clocks run ahead of the
lab's meanwhile, and it then waits for the lab to catch up. A search can so skip the start.
"""

import os
import signal
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, NamedTuple

from nodes.base.env import Event
from nodes.base.progress import is_stopping, note_progress
from nodes.base.timers import SECOND
from nodes.kernel.hosts.interfaces import interfaces
from nodes.kernel.kernel import Kernel
from nodes.kernel.linux import ptrace
from nodes.kernel.linux.launch import Child, Launch
from nodes.kernel.linux.syscalls import call_name
from nodes.kernel.tracer.calls.clocks import answer_rdtsc
from nodes.kernel.tracer.running import run
from nodes.kernel.tracer.scheduler import LabScheduler
from nodes.kernel.tracer.start.harmless import Looks, is_inherited
from nodes.kernel.tracer.start.puppet import Puppet
from nodes.kernel.tracer.start.spawn import spawn
from nodes.kernel.tracer.start.templates import Again, Lent, Sighting, Template, Templates, sight
from nodes.kernel.tracer.tracee import TracedCall, Tracee


class _State(NamedTuple):
    ahead: int
    entropy: tuple[Any, ...]
    cpu: int
    stack_top: int
    program: str
    code: range


def start(kernel: Kernel, scheduler: LabScheduler, how: Launch) -> Child:
    return _Start(kernel, scheduler, how).begin()


class _Start:
    def __init__(self, kernel: Kernel, scheduler: LabScheduler, how: Launch) -> None:
        self._kernel, self._scheduler, self._how = kernel, scheduler, how
        self._looks = Looks(
            kernel, os.fsencode(how.cwd or os.getcwd()), os.fsencode(how.executable)
        )
        self._again: Again = []
        self._is_plain = True  # so that a fork would be the same
        self._key: Hashable = None

    def begin(self) -> Child:
        scheduler, how, node = self._scheduler, self._how, self._kernel.node
        tracer, templates = scheduler.tracer, node.part(Lent).templates
        # A rule may count or fail the verbs that only read files.
        has_rules = any(adapter.device.faults for adapter in node.adapters)
        if has_rules or not how.streams or how.needs_session:
            templates = None
        if templates:
            self._key = (
                (how.executable, *how.argv, *how.environment.items()),
                (how.seccomp_filter, how.cwd or os.getcwd(), node.name, tracer.ids.next),
                (scheduler.time(0), hash(scheduler.entropy.getstate())),
            )
            if child := self._fork(templates):
                return child
        child = spawn(how, scheduler.copier)
        thread = scheduler.adopt(child, how)
        tracer.lifecycle.execed(thread)
        tracer.alone(thread, lambda: self._run(thread, templates))
        return child

    def _input(self, path: bytes, opened: bool) -> Hashable:
        if path:
            return self._kernel.files.stamp(path, opened)
        return tuple([one._replace(adapter=None) for one in interfaces(self._kernel.node)])

    def _fork(self, templates: Templates) -> Child | None:
        scheduler, pid = self._scheduler, 0
        if not (template := templates.kept.get(self._key)):
            return None
        if all(self._input(*look) == was for look, was in template.inputs.items()):
            with suppress(ptrace.Gone, OSError):
                pid = template.fork(dict(enumerate(self._how.streams or ())), scheduler.copier)
        if not pid:
            templates.drop(self._key, for_good=True)
            return None
        templates.forks += 1
        state: _State = template.state
        thread = scheduler.adopt(child := Child(pid, os.dup(template.listener)), self._how)
        scheduler.entropy.setstate(state.entropy)
        scheduler.ahead, thread.stack_top, process = state.ahead, state.stack_top, thread.process
        process.cpu, process.program, process.code = state.cpu, state.program, state.code
        scheduler.tracer.alone(thread, lambda: self._hand_over(thread))
        return child

    def _hand_over(self, thread: Tracee) -> None:
        """It stands before its first deed, and a preemption there delays its start."""
        scheduler = self._scheduler

        def first_turn() -> None:
            stack = thread.stack_top
            if not scheduler.may_preempt(thread, "set_robust_list", False, stack):
                thread.delay = 0

        thread.call, thread.unpaid, thread.process.cpu_step = None, 0, 0
        thread.pending, thread.delay = first_turn, 0

    def _run(self, thread: Tracee, templates: Templates | None) -> None:
        scheduler, observers = self._scheduler, self._kernel.node.env.observers
        before = templates.seen.get(self._key) if templates and templates.has_room else None
        if before and before.pid == thread.tid:  # the IDs have wrapped, so it would show nothing
            before = None
        usual = thread.first_look
        if before and before.again is None:  # it got through last time, so it will not spin
            thread.resume, thread.first_look = ptrace.SYSCALL, 60 * SECOND
        scheduler.is_starting = True
        observers.append(self._hear)
        try:
            status = self._to_first_deed(thread)
        finally:
            observers.remove(self._hear)
            scheduler.is_starting, thread.resume, thread.first_look = False, ptrace.CONT, usual
        if status == ptrace.AT_FILTER:
            regs = ptrace.registers(thread.tid)
            ptrace.set_registers(thread.tid, ptrace.before_call(regs, regs.orig_rax))
            if templates and (before or self._key not in templates.seen):
                self._remember(thread, templates, before)
            self._hand_over(thread)
        elif status is not None:
            scheduler.tracer.stopped(thread, status)

    def _hear(self, event: Event) -> None:
        self._is_plain = False

    def _to_first_deed(self, thread: Tracee) -> int | None:
        """Gives the stop that is no part of the start, or None if the thread has begun to wait."""
        scheduler, looks = self._scheduler, self._looks
        thread.delay = 0
        while thread.delay == 0 and not is_stopping():
            note_progress()
            thread.delay = None
            if (status := run(thread)) is None:
                continue
            if status == ptrace.AT_FILTER:
                call = thread.call = TracedCall(thread, ptrace.registers(thread.tid))
                row = call.begin(scheduler.table)
                if not row or call.is_compat or not looks.is_harmless(call, row):
                    return status
                call.attempt(call.proceed)
            elif status in (ptrace.AT_CALL, ptrace.INTERRUPTED):
                self._see_call(thread)
            elif status >> 8 == signal.SIGSEGV and looks.repeats_little("rdtsc"):
                if not answer_rdtsc(thread):
                    return status
                scheduler.hold(thread, None)
            else:
                return status
        return None

    def _see_call(self, thread: Tracee) -> None:
        call, thread.delay = TracedCall(thread, ptrace.registers(thread.tid)), 0
        if thread.resume == ptrace.SYSCALL and call.number >= 0 and call.regs.rax != ptrace.ENTRY:
            name = call_name(call.number)
            self._is_plain &= is_inherited(name, call.args)
            if name in ("set_tid_address", "set_robust_list"):
                self._again.append((name, call.args[0], call.args[1]))

    def _remember(self, thread: Tracee, templates: Templates, before: Sighting | None) -> None:
        scheduler, how, process = self._scheduler, self._how, thread.process
        now = sight(thread.tid, scheduler.copier) if self._is_plain else None
        templates.note(self._key, None if before else now)
        if not (before and now and before.where == now.where):
            return
        if before.is_in_register and now.is_in_register:
            return
        own = (b"", os.fsencode(how.executable), os.fsencode(how.cwd or os.getcwd()))
        looks = dict.fromkeys(own, False) | self._looks.paths
        inputs = {look: self._input(*look) for look in looks.items()}
        original = Puppet(thread.tid, ptrace.registers(thread.tid))
        ptrace.request(ptrace.INTERRUPT, thread.tid)  # to take it out of the call that it has left
        ptrace.request(ptrace.CONT, thread.tid)
        original.wait()
        entropy, code = scheduler.entropy.getstate(), process.code
        state = _State(
            scheduler.ahead, entropy, process.cpu, thread.stack_top, process.program, code
        )
        with suppress(OSError):  # as at the limit on processes
            copy = original.fork()
            both = now._replace(ids=before.ids & now.ids, again=before.again or self._again)
            listener = os.dup(scheduler.listener)
            templates.kept[self._key] = Template(copy, listener, both, inputs, state)
            copy.call("close_range", 0, 2)
        original.release()
