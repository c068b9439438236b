"""One command in real time: its calls are answered as they come, unless they have to wait."""

import os
import select
import signal
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import cast

from nodes.base.descendants import Descendants
from nodes.base.timers import MS, Callback
from nodes.host.node import Node
from nodes.kernel.call import Call, holds
from nodes.kernel.linux import launch, procfs, ptrace, seccomp
from nodes.kernel.linux.launch import Child, Launch
from nodes.kernel.linux.scheduling import ask_for_short_turns, give_way
from nodes.kernel.linux.syscalls import architecture, signed, syscall
from nodes.kernel.processes import Process, Thread
from nodes.kernel.realtime.call import NotifiedCall
from nodes.kernel.realtime.doorbells import Doorbells
from nodes.kernel.realtime.monitor import Job, Monitor, detach
from nodes.kernel.realtime.threads import doing, is_signalled
from nodes.kernel.realtime.turns import stay_awake
from nodes.kernel.scheduler import Poller, Scheduler, Wait
from nodes.kernel.stacks.origins import WHOLE, Origin, capture

_FREE_TRIES = 2  # a thread that only looks, or drains a queue, is never held
_LOOKS = 250  # at a thread that the monitor has been asked to stop
_SIGNAL_CHECK = 20 * MS


class LinuxScheduler(Scheduler):
    virtual = False

    def __init__(self, node: Node, on_exit: Callback, on_crash: Callable[[Exception], None]):
        super().__init__(node.env, on_exit, on_crash)
        self._node = node
        self.poller = Poller()
        self.listener = -1
        self.doorbells = Doorbells(self)
        self.monitor = Monitor(self.deaths, self._post, self._is_false_interrupt, self._ending)
        self._latest: dict[int, NotifiedCall] = {}  # by thread, as are the next two
        self._held: dict[int, Wait] = {}
        self._tries: dict[int, Counter[str]] = {}
        self._news = 0  # a count of the stirs
        self._heard: dict[int, int] = {}  # that count, as of each spinning thread's last answer
        self._resting: dict[Wait, None] = {}  # the spinning threads that are held
        self._rouse = self.env.timer("a spinning thread", self._wake_resting)
        self._posted: deque[Callback] = deque()
        self._signal_timer = self.env.timer("signals for held calls", self._check_signals)
        self._over = False
        self._cleanups = cleanups = ExitStack()
        cleanups.callback(self.poller.epoll.close)
        self._descendants = cleanups.enter_context(Descendants())
        self._bell = syscall("eventfd2", 0, os.O_CLOEXEC | os.O_NONBLOCK)
        cleanups.callback(os.close, self._bell)
        self.poller.watch(self._bell, select.EPOLLIN, self._do_posted)

    def start(self, how: Launch) -> Child:
        def forked(pid: int) -> None:
            self._descendants.add(pid)
            self.monitor.start(pid)
            self.thread(pid)

        child = launch.launch(how, forked)
        self.listener, node, cleanups = child.listener, self._node, self._cleanups
        cleanups.callback(os.close, self.listener)
        seccomp.enable_sync_wakeup(self.listener)
        self.doorbells.listen()
        for adapter in node.adapters:
            # The program may spin. To spin beside it would lose us the core for a tick.
            adapter.driver.lingers = False
        cleanups.callback(ask_for_short_turns())
        give_way(child.pid)
        self.poller.watch(self.listener, select.EPOLLIN, self._receive)
        return child

    def serve(self) -> Awaitable[None]:
        node, poller = self._node, self.poller
        turn = partial(stay_awake, node, poller, self.listener, self._receive)
        return node.driver.serve_command(poller.epoll.fileno(), poller.serve_ready, turn)

    # Calls

    def _receive(self, events: int) -> None:
        if not events & select.EPOLLIN:  # no process is left
            self.poller.unwatch(self.listener)
            self._over = True
            self.in_turn(self.on_exit)
        elif call := self.receive():
            self.dispatch(call)

    def receive(self) -> NotifiedCall | None:
        if not (fields := seccomp.receive(self.listener)):
            return None
        call = self._latest[fields[1]] = NotifiedCall(self, fields)
        call.begin(self.table)
        return call

    def dispatch(self, call: NotifiedCall) -> None:
        try:
            self.thread(call.tid)
            if call.abi != architecture().audit:
                self.obstacles.foreign(call.tid)
                call.carry_out()
            else:
                call.attempt(call.proceed)
        except ProcessLookupError:
            pass
        except Exception as error:
            self.on_crash(error)

    def _is_false_interrupt(self, tid: int, regs: ptrace.Registers) -> bool:
        """In the monitor's thread."""
        args = [getattr(regs, name) for name in ptrace.ARGUMENTS]
        if not any(holds(trap, args) for trap, _ in self.table.steps.get(regs.orig_rax, ())):
            return False
        call = self._latest.get(tid)
        if not call or (call.number, call.args) != (regs.orig_rax, args):
            return True
        del self._latest[tid]
        return not call.could_be_interrupted()

    # Processes

    def thread(self, tid: int) -> Thread:
        """Raises ProcessLookupError if it has gone."""
        if thread := self.processes.threads.get(tid):
            return thread
        if (status := procfs.status(tid)) is None:
            raise ProcessLookupError(3, f"thread {tid} has ended")
        if (process := self.processes.processes.get(status.pid)) is None:
            process = Process(status.pid)
            self.poller.watch(process.pidfd, select.EPOLLIN, partial(self._ended, process))
        self.processes.add(thread := Thread(tid, process, self.processes.next_number()))
        return thread

    def _ended(self, process: Process, events: int = 0) -> None:
        self.poller.unwatch(process.pidfd)
        for tid in process.threads:
            self._latest.pop(tid, None)
            self._heard.pop(tid, None)
            if wait := self._held.get(tid):
                self._release(wait)
        self.processes.end(process)
        status = None
        with suppress(ChildProcessError):  # the others are our children only if they were orphaned
            found, ending = os.waitpid(process.pid, os.WNOHANG)
            status = ending if found else None
        if process is self.processes.first:
            if status is None:
                self.monitor.first_gone.wait(5)
            self.status = (self.monitor.status or 0) if status is None else status
        self._do_posted()
        self.in_turn(self.on_exit)

    def _ending(self, tid: int, pid: int, code: int, number: int) -> None:
        """In the monitor's thread, for one that is stopped on its way to a bad end."""
        thread = self.processes.threads.get(tid)
        origin = capture(tid, thread.number if thread else 0, self.monitor.copier)
        self._post(partial(self.endings.record, pid, code, number, origin))

    def _post(self, work: Callback) -> None:
        self._posted.append(work)
        os.write(self._bell, (1).to_bytes(8, "little"))

    def _do_posted(self, events: int = 0) -> None:
        with suppress(BlockingIOError):
            os.read(self._bell, 8)
        while self._posted:
            self._posted.popleft()()

    def make_way(self, call: Call) -> None:
        """A thread has one tracer, so the monitor leaves one that a debugger asks for."""
        tid = call.tid if call.args[0] == ptrace.TRACEME else signed(call.args[1])
        if self.monitor.is_tracing(tid):
            self.visit(call, tid, detach)
        else:
            call.proceed()

    def visit(self, call: Call, tid: int, job: Job) -> None:
        """Has the monitor do a job, and then the call is made again."""

        def look() -> None:
            if not self.monitor.has_interrupted(tid):
                self._hold(Wait(call, "rdmalab's monitor", look), MS)
            elif tid == call.tid:
                call.fail(ptrace.RESTART_ALWAYS)
            elif self.monitor.is_tracing(tid):
                if wait := self._held.get(tid):  # it cannot stop inside a call that we hold
                    spins = wait in self._resting
                    self._release(wait)
                    wait.resume() if spins else wait.call.fail(ptrace.RESTART_ALWAYS)
                self._hold(Wait(call, "rdmalab's monitor", look), MS)
            else:
                call.proceed()

        self.monitor.ask(tid, job)
        look()

    # Waits

    def _hold(self, wait: Wait, delay: int | None = None) -> Wait:
        self._held[wait.call.tid] = wait
        if delay is not None:
            wait.timer = self.env.later(delay, wait.what, partial(self.wake, wait))
        elif not self._signal_timer.armed:
            self._signal_timer.start(_SIGNAL_CHECK)
        return wait

    def _release(self, wait: Wait) -> bool:
        if self._held.get(wait.call.tid) is not wait:
            return False
        del self._held[wait.call.tid]
        self._resting.pop(wait, None)
        if wait.timer:
            wait.timer.stop()
        return True

    def block(self, call: Call, what: str, retry: Callback) -> Wait:
        return self._hold(Wait(call, what, retry))

    def wake(self, wait: Wait) -> None:
        """An event must not be used up for a thread that is no longer there to take it."""
        if self._release(wait) and cast(NotifiedCall, wait.call).is_waiting():
            self.in_turn(partial(wait.call.attempt, wait.resume))

    def found_nothing(self, call: Call, what: str, finish: Callback) -> None:
        tries = self._tries.setdefault(call.tid, Counter())
        tries[what] += 1
        if tries[what] <= _FREE_TRIES:
            finish()
        else:
            self._rest(Wait(call, what, partial(call.attempt, finish)))

    def spins(self, call: Call) -> None:
        """A thread has made 256 empty polls. If there has been news, it may have missed that."""
        if self._heard.get(call.tid) == self._news:
            self._rest(Wait(call, "a completion, polling", call.answer))
        else:
            self._heard[call.tid] = self._news
            call.answer()

    def _rest(self, wait: Wait) -> None:
        self._held[wait.call.tid] = wait
        self._resting[wait] = None
        if not self._rouse.armed:
            self._rouse.start(MS)

    def stir(self) -> None:
        """Threads are woken once the node has done its present work, which may bring more news."""
        self._news += 1
        self._tries.clear()
        if self._resting:
            self._rouse.start(0)

    def _wake_resting(self) -> None:
        for wait in list(self._resting):
            self._release(wait)
            self._heard[wait.call.tid] = self._news
            self.in_turn(wait.resume)

    def _check_signals(self) -> None:
        """A signal waits for our answer, and nothing tells us of it."""
        for wait in [wait for wait in self._held.values() if not wait.timer]:
            if wait in self._resting:
                continue
            if is_signalled(wait.call.tid):
                self._release(wait)
                wait.call.fail(ptrace.RESTART)
            else:
                self._signal_timer.start(_SIGNAL_CHECK)

    # For the kernel

    def signal(self, number: int) -> None:
        if first := self.processes.first:
            first.signal(number)

    def is_over(self) -> bool:
        return self._over

    def is_running(self, process: Process) -> bool:
        calling = {tid for tid, call in list(self._latest.items()) if not call.answered}
        others = set(procfs.threads_of(process.pid)) - calling
        return any(procfs.state(tid) == b"R" for tid in others)

    def doings(self, names: dict[int, str]) -> Iterator[tuple[Thread, str]]:
        known = (tid for pid in list(self.processes.processes) for tid in procfs.threads_of(pid))
        for tid in sorted({*known, *self.monitor.tids.copy()}):
            wait = self._held.get(tid)
            with suppress(ProcessLookupError):
                if what := f"waits for {wait.what}" if wait else doing(tid, names):
                    yield self.thread(tid), what

    def whereabouts(self, thread: Thread) -> Origin:
        tid, monitor = thread.tid, self.monitor
        found: list[Origin] = []
        if not procfs.pointers(tid) and monitor.is_tracing(tid):  # it runs, so it must be stopped
            monitor.ask(tid, lambda _: found.append(capture(tid, thread.number, monitor.copier)))
            for _ in range(_LOOKS):
                monitor.has_interrupted(tid)
                time.sleep(0.002)
                if found and procfs.state(tid) != b"t":
                    return found[0]
        return self.origins.at(thread, procfs.pointers(tid) or (0, 0), WHOLE)

    def blocked_in(self, thread: Thread) -> list[int] | None:
        return procfs.current_call(thread.tid)

    def kill(self) -> None:
        self._do_posted()
        self.deaths.closing = True
        for process in (known := list(self.processes.processes.values())):
            process.signal(signal.SIGKILL)
        self._descendants.close()
        self.monitor.join()
        for process in known:
            with suppress(ChildProcessError):
                os.waitpid(process.pid, 0)
            self.poller.unwatch(process.pidfd)
            self.processes.end(process)

    def close(self) -> None:
        self.closed = True
        for wait in list(self._held.values()):
            self._release(wait)
        self._signal_timer.stop()
        self._rouse.stop()
        self._cleanups.close()
