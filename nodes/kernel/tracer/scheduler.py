"""One command in virtual time: what its calls cost, and where its threads wait."""

from __future__ import annotations

import os
import select
import signal
import stat
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import cast

from nodes.base.errors import InputError
from nodes.base.timers import US, Callback
from nodes.host.node import Node
from nodes.host.races import Races
from nodes.kernel.call import Call
from nodes.kernel.linux import procfs, ptrace
from nodes.kernel.linux.launch import Child, Launch
from nodes.kernel.linux.syscalls import architecture, call_name
from nodes.kernel.processes import Process, Thread
from nodes.kernel.scheduler import Scheduler, Wait
from nodes.kernel.stacks.origins import WHOLE, Origin
from nodes.kernel.tracer import preemption
from nodes.kernel.tracer.calls.clocks import STEADY_CLOCKS, UPTIME, WALL_CLOCKS
from nodes.kernel.tracer.idling import Idle, Streak
from nodes.kernel.tracer.tracee import Parked, TracedCall, TracedProcess, Tracee
from nodes.kernel.tracer.tracer import Tracer
from nodes.kernel.uverbs.shims import RETURNED

_LEAST_COST, _COST_BITS = 256, 8  # a call takes 256 to 511 ns
_LEAST_WAKING, _WAKING_BITS = US, 11  # and a thread that has waited, 1 to 3 µs
_POLLS_IN_A_ROW = 3  # that show a loop of nothing else
_UNBLOCKING = "ppoll", "pselect6", "epoll_pwait", "epoll_pwait2", "rt_sigsuspend"
_TERMINAL = os.makedev(5, 0)  # /dev/tty


class LabScheduler(Scheduler):
    virtual = True

    def __init__(
        self,
        tracer: Tracer,
        node: Node,
        hang_limit: int,
        on_exit: Callback,
        on_crash: Callable[[Exception], None],
    ) -> None:
        """`hang_limit` is the CPU time for which a thread may compute with no call."""
        if architecture().name != "x86_64":
            raise InputError("commands in virtual time need x86-64; run them in real time")
        super().__init__(env := node.env, on_exit, on_crash)
        self.races = node.part(Races)
        self.buffers = [adapter.device.buffers for adapter in node.adapters]
        tracer.join(self)
        self.tracer, self.poller, self.hang_limit = tracer, tracer.poller, hang_limit
        self.chance = env.stream(f"threads/{tracer.started}")
        self.entropy = env.stream(f"entropy/{tracer.started}")
        neighbours = (other.idlers for other in tracer.commands[:-1] if other.env is env)
        self.idlers: dict[Tracee, None] = next(neighbours, {})
        """The node's threads that are held because they keep finding nothing."""
        self.listener = -1
        self.is_starting = False
        self.ahead = 0  # the time on its clocks as it starts, which the lab has yet to reach
        self._inherited = tracer.inherited
        self._noted = False

    def traced(self) -> list[TracedProcess]:
        return cast(list[TracedProcess], list(self.processes.processes.values()))

    def now(self) -> int:
        return self.ahead if self.is_starting else self.tracer.now()

    def time(self, clock: int) -> int | None:
        """None for a clock that is not the lab's."""
        if clock in WALL_CLOCKS:
            return self.tracer.epoch_ns + self.now()
        return UPTIME + self.now() if clock in STEADY_CLOCKS else None

    def adopt(self, child: Child, how: Launch) -> Tracee:
        """Its first process, which is stopped."""
        self.listener = child.listener
        thread = self.tracer.lifecycle.add(child.pid, TracedProcess(child.pid, self, None))
        if not procfs.read(f"/proc/{child.pid}/personality").strip().endswith(b"40000"):
            self.env.log(
                "kernel",
                "note",
                why="the command's addresses differ from run to run, since personality() may not "
                "fix them here; in Docker, add --security-opt seccomp=unconfined",
            )
        if not how.streams:
            numbers = map(int, os.listdir(f"/proc/{child.pid}/fd"))
            files = (procfs.descriptor(child.pid, number) for number in numbers)
            self._inherited |= {(file.st_dev, file.st_ino) for file in files if file}
        self.ahead = thread.timer.deadline
        return thread

    def serve(self) -> Awaitable[None]:
        return self.tracer.outside.serve()

    # What a call costs

    def returned(self, thread: Tracee, idle: Idle | None) -> None:
        """Its call has been answered."""
        if thread.wait:
            self.unpark(thread)
            thread.streak, thread.progressed, thread.unpaid = None, True, 0
            thread.found_ready = None
            self.tracer.ready(thread, self.waking())
        else:
            self.hold(thread, idle)
        if self.races.on_return and (call := thread.call):
            self.may_preempt(thread, call.name, idle is not None, call.regs.rsp)

    def waking(self) -> int:
        return _LEAST_WAKING + self.chance.getrandbits(_WAKING_BITS)

    def may_preempt(self, thread: Tracee, name: str, empty: bool, stack: int) -> bool:
        if self.is_starting or not self.races.watches(name):
            return False
        if order := preemption.chance(thread, name, empty, stack):
            preemption.set_aside(thread, name, order)
        return order is not None

    def passed_on(self, call: TracedCall) -> None:
        """The real kernel makes it as the thread goes on, at no cost."""
        thread = call.thread
        thread.unpaid += 1
        self.tracer.ready(thread, 0)
        if self.races.on_return and self.may_preempt(thread, call.name, False, call.regs.rsp):
            call.run(may_block=True)

    def preempts_after_polls(self, thread: Tracee) -> bool:
        """Its last empty poll may have made no stop, so the call after it stands in for that."""
        streak, call = thread.streak, thread.call
        if not (self.races.on_return and streak and streak.free_polls and call):
            return False
        is_verb = call.args[5] == RETURNED.lowest
        return not is_verb and self.may_preempt(thread, "poll_cq", True, call.regs.rsp)

    def hold(self, thread: Tracee, idle: Idle | None) -> None:
        if self.is_starting:
            self.ahead += _LEAST_COST
            thread.process.cpu += _LEAST_COST
            thread.delay = 0
            return
        cost, thread.unpaid = _LEAST_COST + self.chance.getrandbits(_COST_BITS), 0
        if idle is None:
            if thread.process.haste:
                cost *= thread.process.haste.factor()
            if not self.tracer.has_rates:
                cost += self.tracer.drag.cost(self.env)
            thread.streak, thread.progressed, thread.found_ready = None, True, None
            if thread.has_woken:  # or it would always take a mutex again before its waiter could
                cost, thread.has_woken = max(cost, self.waking()), False
            thread.process.cpu += cost
            self.tracer.ready(thread, cost)
            return
        now = self.tracer.now()
        streak = thread.streak = thread.streak or Streak(now)
        streak.polls = streak.polls + 1 if idle.context else 0
        made, streak.free_polls, streak.context = streak.free_polls + 1, 0, idle.context
        if streak.polls > _POLLS_IN_A_ROW:
            hold = streak.hold_for_polls(idle, now, made)
        else:
            hold = streak.hold(idle, now)
        thread.process.cpu += max(cost, hold or 0)
        if hold is None or hold > cost:
            self.set_aside(thread, hold)
        else:
            self.tracer.ready(thread, cost)

    def set_aside(self, thread: Tracee, hold: int | None) -> None:
        """Until something changes, or at most for `hold`."""
        self.idlers[thread] = None
        thread.delay = None
        if hold is not None:
            self.tracer.ready(thread, hold)

    def stir(self) -> None:
        self.tracer.lull.end()
        self.rouse()

    def rouse(self) -> None:
        self.tracer.stirred = now = self.tracer.now()
        if self.idlers:
            for thread in self.idlers:
                if thread.streak:
                    thread.streak.tries.clear()
                if thread.timer.deadline > now + _LEAST_COST:
                    self.tracer.ready(thread, _LEAST_COST)
            self.idlers.clear()

    def found_nothing(self, call: Call, what: str, finish: Callback) -> None:
        cast(TracedCall, call).idle = Idle(what, what)
        finish()

    def note_unrepeatable(self, thread: Tracee) -> None:
        if not self._noted:
            self._noted = True
            why = (
                f"{procfs.name(thread.tid)} ran for so long with no call that it was set aside by "
                "its CPU time, so this run may not repeat exactly"
            )
            self.env.log("kernel", "note", why=why)

    # Waits

    def deadline(self, call: TracedCall, timeout: int | None) -> int | None:
        """A call that restarts, as after SIGSTOP, keeps the one that it had."""
        before, call.thread.interrupted = call.thread.interrupted, None
        if before and before[0] == call.identity:
            return before[1]
        return None if timeout is None else self.tracer.now() + timeout

    def park(
        self,
        thread: Tracee,
        wait: Parked,
        expire: Callback | None = None,
        watch: Iterable[tuple[int, int]] | None = (),
    ) -> Parked:
        """It is tried again if a descriptor of `watch` shows its events; with None, always."""
        tracer, thread.wait, wait.since = self.tracer, wait, self.tracer.now()
        thread.process.changed()
        tracer.lull.count(thread)
        if expire and wait.deadline is not None:
            work = partial(tracer.guard, thread, wait.call.attempt, expire)
            wait.timer = self.env.later(max(wait.deadline - tracer.now(), 0), wait.what, work)
            tracer.lull.delay(wait.timer, thread, self.env)
        if watch is None or not self._watch(wait, watch):
            tracer.unwatched[wait] = None
        if wait.outside:
            tracer.outside.count(1)
        if thread.may_be_signalled or wait.call.name in _UNBLOCKING:
            thread.may_be_signalled = False
            tracer.signals.sent(thread.process)
        return wait

    def _watch(self, wait: Parked, wanted: Iterable[tuple[int, int]]) -> bool:
        def hopeful(events: int) -> None:
            self.tracer.hopeful[wait] = None

        for number, events in wanted:
            try:
                descriptor = self.processes.borrow(wait.call.tid, number)
            except OSError:
                return False
            wait.files[number] = descriptor
            wait.on_end.append(partial(os.close, descriptor))
            with suppress(PermissionError):  # a plain file, whose state never changes
                self.poller.watch(descriptor, events | select.EPOLLET, hopeful)
                wait.on_end.append(partial(self.poller.unwatch, descriptor))
        return True

    def unpark(self, thread: Tracee) -> None:
        if wait := thread.wait:
            thread.wait = None
            thread.process.changed()
            self.tracer.unwatched.pop(wait, None)
            if wait.timer:
                wait.timer.stop()
            for cleanup in reversed(wait.on_end):
                cleanup()
            if wait.outside:
                self.tracer.outside.count(-1)

    @property
    def has_outside(self) -> bool:
        return bool(self._inherited)

    def is_outside(self, tid: int, number: int) -> bool:
        """Whether a descriptor leads to our own caller, as standard input does."""
        file = procfs.descriptor(tid, number) if self._inherited else None
        return file is not None and self.leads_outside(file)

    def leads_outside(self, file: os.stat_result) -> bool:
        is_terminal = stat.S_ISCHR(file.st_mode) and file.st_rdev == _TERMINAL
        return is_terminal or (file.st_dev, file.st_ino) in self._inherited

    def block(self, call: Call, what: str, retry: Callback) -> Wait:
        thread = cast(TracedCall, call).thread
        return thread.wait or self.park(thread, Parked(call, what, retry))

    def wake(self, wait: Wait) -> None:
        if (thread := cast(TracedCall, wait.call).thread).wait is wait:
            self.tracer.guard(thread, wait.call.attempt, wait.resume)

    def notify_runnable(self) -> None:
        self.tracer.notify_runnable()

    # For the kernel

    def real_path(self, path: bytes) -> bytes:
        return self.tracer.ids.in_path(path)

    def signal(self, number: int) -> None:
        if (first := cast(TracedProcess | None, self.processes.first)) and first.alive:
            self.deaths.excuse(first.pid)
            self.tracer.signals.signal_now(first, number)

    def is_over(self) -> bool:
        return not self.processes.processes

    def is_running(self, process: Process) -> bool:
        return False

    def doings(self, names: dict[int, str]) -> Iterator[tuple[Thread, str]]:
        for process in self.traced():
            for thread in process.threads.values():
                yield thread, _doing(thread)

    def whereabouts(self, thread: Thread) -> Origin:
        try:
            regs = ptrace.registers(thread.tid)
        except ptrace.Gone:  # it sleeps in a call that we do not play
            return self.origins.at(thread, procfs.pointers(thread.tid) or (0, 0), WHOLE)
        return self.origins.at(thread, regs, WHOLE)

    def blocked_in(self, thread: Thread) -> list[int] | None:
        tracee = cast(Tracee, thread)
        call = tracee.wait.call if tracee.wait else _endless_read(tracee)
        return [call.number, *call.args] if call else None

    def kill(self) -> None:
        self.deaths.closing = True
        for process in (processes := self.traced()):
            process.signal(signal.SIGKILL)
        for process in processes:
            self.tracer.lifecycle.bury(process)

    def close(self) -> None:
        self.closed = True
        if self.listener >= 0:
            os.close(self.listener)
        self.tracer.leave(self)


def _endless_read(thread: Tracee) -> Call | None:
    """A thread that is held for good in a loop of non-blocking reads is as good as blocked."""
    is_held = thread.streak and thread in thread.scheduler.idlers and not thread.timer.armed
    call = thread.call
    return call if is_held and call and call_name(call.number) == "read" else None


def _doing(thread: Tracee) -> str:
    if thread.halted:
        return "has been stopped by a signal"
    if thread.wait:
        return f"waits for {thread.wait.what}"
    if thread.loop:
        return "spins on memory"
    if thread.streak and (thread.streak.what or thread.streak.reads_clock):
        return f"waits for {thread.streak.what or 'the clock, which it reads in a loop'}"
    return "runs"
