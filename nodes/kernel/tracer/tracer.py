"""Runs the threads of all of a lab's commands, one at a time, each up to its next stop.

Each thread has a timer on the lab's heap, which gives it its turn. Every call takes a little lab
time, drawn from the seed, so the heap fixes the order. A thread that must wait has no timer armed.
"""

import os
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import TYPE_CHECKING

from nodes.base.progress import is_stopping
from nodes.base.timers import Callback, Timer, Timers
from nodes.kernel.linux import cycle_counter, ptrace
from nodes.kernel.linux.ptrace import Gone
from nodes.kernel.linux.syscalls import libc
from nodes.kernel.scheduler import Poller
from nodes.kernel.tracer.calls.futexes import Futexes
from nodes.kernel.tracer.calls.identity import Identities
from nodes.kernel.tracer.drag import Drag
from nodes.kernel.tracer.idling import Idle
from nodes.kernel.tracer.lifecycle import Lifecycle
from nodes.kernel.tracer.lull import Lull
from nodes.kernel.tracer.outside import Outside
from nodes.kernel.tracer.running import TICK, run
from nodes.kernel.tracer.signals import Signals
from nodes.kernel.tracer.tracee import Parked, TracedCall, Tracee

if TYPE_CHECKING:
    from nodes.kernel.tracer.scheduler import LabScheduler

_BURST = 256  # calls in a row, after which trio gets a chance to see to signals
_MOST_UNPAID, MOST_FREE = 8, 4096


class Tracer:
    """One for each lab, since a program on one node can wake one on another, through TCP."""

    def __init__(
        self,
        timers: Timers,
        epoch_ns: int,
        reserve: Callable[[], AbstractContextManager[str]],
        has_rates: bool,
        runs_python: bool,
    ) -> None:
        """`reserve` gives a block of loopback addresses that no other run uses."""
        self.now, self.heap, self.epoch_ns = timers.now, timers.heap, epoch_ns
        self._reserve, self._held = reserve, ExitStack()
        self.real_block = ""
        self.has_rates = has_rates  # so that what programs measure means something
        # A user's Python may call C code that starts threads.
        self._traps_counter = not runs_python and cycle_counter.can_trap()
        self.commands: list[LabScheduler] = []
        self.threads: dict[int, Tracee] = {}
        self.ids, self.futexes = Identities(), Futexes()
        self.signals, self.lifecycle = Signals(self), Lifecycle(self)
        self.next: deque[Callback] = deque()
        """Work on other threads, for when the present one has been dealt with."""
        self.hopeful: dict[Parked, None] = {}
        """Calls that may now go through."""
        self.unwatched: dict[Parked, None] = {}
        """Calls that are tried after every turn, since nothing would tell us of a change."""
        self.stirred = 0  # when a thread, a completion or an event last changed anything
        self.lull, self.drag = Lull(timers), Drag(timers.heap)
        self.inherited: set[tuple[int, int]] = set()
        """The files that we have passed on from our own caller, by device and inode."""
        self.started = 0  # commands so far
        self._current: Tracee | None = None
        self._busy = False
        self._soon = Timer(timers, "the commands' threads", self.settle)

    def join(self, command: "LabScheduler") -> None:
        if not self.commands:
            self.real_block = self._held.enter_context(self._reserve())
            self.poller, self.ticker = Poller(), ptrace.Ticker()
            self.outside = Outside(self.poller, self.settle, self._look_for_signals)
            self.cores = os.sched_getaffinity(0)
            with suppress(OSError):  # a stop is several times cheaper if all share one core
                os.sched_setaffinity(0, {libc().sched_getcpu()})
        self.commands.append(command)
        self.started += 1

    def leave(self, command: "LabScheduler") -> None:
        self.commands.remove(command)
        if self.commands:
            self.notify_runnable()  # the end of one command's sockets may wake another
            return
        self._soon.stop()
        self.next.clear()
        self._held.close()
        self.ticker.close()
        self.poller.epoll.close()
        self.outside.close()
        with suppress(OSError):
            os.sched_setaffinity(0, self.cores)

    # Turns

    def ready(self, thread: Tracee, delay: int) -> None:
        if thread is self._current:
            thread.delay = delay
        else:
            thread.timer.start(delay)

    def alone(self, thread: Tracee, work: Callback) -> None:
        """As a turn, but from a task, and with no work on other threads."""
        thread.timer.stop()
        self._current, self._busy = thread, True
        self._start_ticks()
        try:
            self.guard(thread, work)
        finally:
            self._current, self._busy = None, False
            self._stop_ticks()
        if thread.delay is not None:
            thread.timer.start(max(thread.delay, thread.scheduler.ahead - self.now()))
        self.notify_runnable()

    def turn(self, thread: Tracee) -> None:
        if (lead := thread.scheduler.ahead - self.now()) > 0:
            thread.timer.start(lead)
            return
        self._current, self._busy = thread, True
        thread.scheduler.idlers.pop(thread, None)
        for buffers in thread.scheduler.buffers:
            buffers.catch_up()
        self._start_ticks()
        try:
            self.guard(thread, self._go_on, thread)
        finally:
            self._current, self._busy = None, False
            self._stop_ticks()
            if self.next or not thread.process.alive:
                self.notify_runnable()

    def _start_ticks(self) -> None:
        if not self.ticker.period and self.heap.after_burst is not None:
            self.heap.after_burst.append(self._stop_ticks)
        if self.ticker.period != TICK:
            self.ticker.set(TICK)
        if self._traps_counter:
            cycle_counter.trap()

    def _stop_ticks(self) -> None:
        """They must not interrupt the calls of a user's task. Those of a hook they may."""
        if self.ticker.period and self.heap.after_burst is None:
            self.ticker.set(0)

    def guard(self, thread: Tracee, work: Callable[..., object], *args: object) -> None:
        try:
            try:
                work(*args)
            except Gone:
                self.lifecycle.bury(thread.process)
        except Exception as error:
            thread.scheduler.on_crash(error)

    def _go_on(self, thread: Tracee) -> None:
        calls, advance, idlers = 0, self.heap.advance, thread.scheduler.idlers
        while not thread.halted:
            self._step(thread)
            if (delay := thread.delay) is None or not thread.process.alive:
                return
            calls += 1
            self.heap.ends_burst = stopping = is_stopping()  # it may compute long between calls
            if stopping or (delay and (calls >= _BURST or not advance(self.now() + delay))):
                thread.timer.start(delay)
                return
            idlers.pop(thread, None)
        thread.overdue = True

    def _step(self, thread: Tracee) -> None:
        thread.delay = None
        if work := thread.pending:
            thread.pending = None
            work()
        else:
            self._to_next_stop(thread)
        self._settle()

    def _to_next_stop(self, thread: Tracee) -> None:
        progressed, thread.progressed = thread.progressed, False
        status = run(thread)
        if progressed:
            thread.scheduler.rouse()
            self.lull.progressed(thread)
        if status is not None:
            self.stopped(thread, status)

    def stopped(self, thread: Tracee, status: int) -> None:
        """Deals with a stop of any kind."""
        if status == ptrace.AT_FILTER:
            self._called(thread)
        elif not os.WIFSTOPPED(status):
            self.lifecycle.bury(thread.process, status)
        elif status in (ptrace.INTERRUPTED, ptrace.AT_CALL):
            self.ready(thread, 0)
        elif status >> 16 in (0, ptrace.STOP):
            self.signals.stopped(thread, status)
        else:
            self.lifecycle.event(thread, status >> 16)

    def _called(self, thread: Tracee) -> None:
        call = thread.call = TracedCall(thread, ptrace.registers(thread.tid))
        row = call.begin(thread.scheduler.table)
        # The first is for the program's own filter, which has asked for a tracer.
        if not row or call.is_compat:
            self.ready(thread, 0)
            return
        thread.free_calls = thread.free_calls + 1 if row.free else 0
        if 0 < thread.free_calls < MOST_FREE:
            unpaid = thread.unpaid
            call.attempt(call.proceed)
            thread.unpaid = unpaid
        elif thread.scheduler.preempts_after_polls(thread):
            thread.pending = lambda: call.attempt(call.proceed)
        elif thread.unpaid < _MOST_UNPAID:
            call.attempt(call.proceed)
        else:  # a loop of calls that we only pass on must let time move too
            thread.pending = lambda: call.attempt(call.proceed)
            thread.scheduler.hold(thread, Idle(None))

    # What a turn has changed for others

    def notify_runnable(self) -> None:
        if self.commands and not self._soon.armed and (not self._busy or self.unwatched):
            self._soon.start(0)

    def settle(self) -> None:
        if self._busy or not self.commands:
            return
        self._busy = True
        self._start_ticks()
        try:
            self._settle()
        finally:
            self._busy = False
            self._stop_ticks()

    def _settle(self) -> None:
        """Signals come first: our own look at a program's epoll would disarm a signalfd in it."""
        if self.unwatched:
            self.hopeful |= self.unwatched
        if self.signals.from_files:
            self.signals.look_for_pending()
        while self.next or self.poller.serve_ready() or self.hopeful:
            if self.next:
                self.next.popleft()()
                continue
            waits = sorted(self.hopeful, key=lambda wait: self.ids.shown(wait.call.tid))
            self.hopeful.clear()
            for wait in waits:
                if (thread := self.threads.get(wait.call.tid)) and thread.wait is wait:
                    self.guard(thread, self.signals.retry, thread)

    def _look_for_signals(self) -> None:
        for command in self.commands:
            for process in command.traced():
                self.signals.sent(process)
