"""Watches a command's signals and deaths in real time, with ptrace, from a thread of its own.

A signal can end a trapped call before the listener has received it, and the program would get an
EINTR that Linux never gives. The monitor has such a call made again. It stops at no system call,
except to finish one that an ignored signal has cut short.
"""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from nodes.base.timers import Callback
from nodes.kernel.deaths import Deaths
from nodes.kernel.linux import procfs, ptrace
from nodes.kernel.linux.copier import Copier
from nodes.kernel.linux.ptrace import Gone, Registers
from nodes.kernel.linux.syscalls import architecture
from nodes.kernel.realtime.resumption import Resumption
from nodes.kernel.stacks.endings import is_fatal
from nodes.verbs.memory import MemoryFault

Job = Callable[[int], object]
"""Is done to a thread while that is stopped."""
# Equal signals in a row, after which /proc is not read. A stop that outlasts a timer's period
# leaves the program no time to run.
_STORM = 8


def detach(tid: int) -> None:
    """The job that lets a thread go."""


def _is_void(tid: int) -> bool:
    """Whether Linux would have dropped the signal at which it has stopped."""
    number = ptrace.signal_of(tid).number
    return number != signal.SIGPIPE and procfs.ignores(tid, number)  # that one follows an error


class Monitor:
    def __init__(
        self,
        deaths: Deaths,
        post: Callable[[Callback], None],
        is_false: Callable[[int, Registers], bool],
        on_ending: Callable[[int, int, int, int], None],
    ) -> None:
        """`post` hands work to the node's thread. `is_false` judges an interrupted call.

        `on_ending` is given a thread, its process, and a bad exit status or a fatal signal.
        """
        self._on_ending = on_ending
        self._deaths, self._post, self._is_false = deaths, post, is_false
        self.copier = Copier()
        self.status: int | None = None  # of the first process, if we have reaped that
        self.first_gone = threading.Event()
        self.tids: set[int] = set()
        self._letting_go = threading.Lock()
        self._wanted: dict[int, Job] = {}
        self._due: dict[int, Job] = {}  # at the next stop, which has been asked for
        self._resumed: dict[int, Resumption] = {}
        self._thread: threading.Thread | None = None
        self._latest: tuple[int, ptrace.Signal] | None = None
        self._repeats = 0

    def start(self, pid: int) -> None:
        """Where ptrace is forbidden, it watches nothing."""
        seized = threading.Event()
        self._first = pid
        self._thread = threading.Thread(target=self._run, args=[seized], daemon=True)
        self._thread.start()
        seized.wait()

    def join(self) -> None:
        """Once all the processes have been killed."""
        if self._thread:
            self._thread.join(5)

    def is_tracing(self, tid: int) -> bool:
        with self._letting_go:  # or its next call could come before we have noted that
            return tid in self.tids

    def ask(self, tid: int, job: Job) -> None:
        self._wanted[tid] = job

    def has_interrupted(self, tid: int) -> bool:
        """Ask until it has, since its thread may miss a call."""
        if tid in self._wanted and tid in self.tids and self._thread:
            ptrace.end_wait(self._thread.native_id or 0)
            return False
        return True

    def _run(self, seized: threading.Event) -> None:
        with suppress(OSError, Gone):
            ptrace.request(ptrace.SEIZE, self._first, ptrace.FOLLOW)
            self.tids.add(self._first)
        seized.set()
        with suppress(Gone):
            while True:
                for tid in list(self._wanted):
                    with suppress(Gone):
                        ptrace.request(ptrace.INTERRUPT, tid)
                    self._due[tid] = self._wanted.pop(tid)
                tid, status = ptrace.wait_for_any()
                with suppress(Gone, OSError, MemoryFault):
                    if tid:
                        self._stopped(tid, status)
        self.tids.clear()
        self.first_gone.set()

    def _stopped(self, tid: int, status: int) -> None:
        rest = self._resumed.pop(tid, None)
        if not os.WIFSTOPPED(status):
            self.tids.discard(tid)
            if tid == self._first:
                self.status = status
                self.first_gone.set()
            return
        self.tids.add(tid)
        event, number = status >> 16, os.WSTOPSIG(status)
        is_halt = event == ptrace.STOP and status != ptrace.INTERRUPTED
        request = ptrace.LISTEN if is_halt else ptrace.CONT
        try:
            if rest and (status == ptrace.AT_CALL or (event == 0 and _is_void(tid))):
                number = 0
                if status != ptrace.AT_CALL or rest.step():
                    self._resumed[tid] = rest
                return
            if rest and event in (0, ptrace.STOP):
                rest.end()
            if event in (0, ptrace.STOP) and (job := self._due.pop(tid, None)):
                if job is detach:
                    request = ptrace.DETACH
                job(tid)
            if event == 0 and request != ptrace.DETACH:
                self._signalled(tid)
            elif event == ptrace.EXIT:
                self._exiting(tid)
            elif event in (ptrace.FORK, ptrace.VFORK, ptrace.CLONE):
                self._born(ptrace.event_message(tid))
        finally:
            if tid in self._resumed:
                request = ptrace.SYSCALL
            with self._letting_go:
                ptrace.request(request, tid, 0 if event else number)
                if request == ptrace.DETACH:
                    self.tids.discard(tid)

    def _born(self, tid: int) -> None:
        """Its own first stop may come later, and its parent may attach to it before that."""
        if (status := procfs.status(tid)) and status.tracer == threading.get_native_id():
            self.tids.add(tid)

    def _signalled(self, tid: int) -> None:
        descriptor, sent = -1, ptrace.signal_of(tid)
        if architecture().name == "x86_64":
            regs = ptrace.registers(tid)
            descriptor = regs.rdi
            if regs.rax == -ptrace.RESTART and self._is_false(tid, regs):
                regs.rax = -ptrace.RESTART_ALWAYS
                ptrace.set_registers(tid, regs)
            elif (rest := Resumption(tid, regs, self.copier)).is_unfinished() and _is_void(tid):
                rest.begin()
                self._resumed[tid] = rest
        self._repeats = self._repeats + 1 if (tid, sent) == self._latest else 0
        self._latest = tid, sent
        if self._repeats < _STORM and (status := procfs.status(tid)):
            self._deaths.signalled(tid, status.pid, sent, descriptor)
            if is_fatal(tid, sent.number):
                self._on_ending(tid, status.pid, 0, sent.number)

    def _exiting(self, tid: int) -> None:
        if not (ending := ptrace.event_message(tid)) or not (status := procfs.status(tid)):
            return
        if not os.WIFSIGNALED(ending):
            if ptrace.registers(tid).orig_rax == architecture().numbers["exit_group"]:
                self._on_ending(tid, status.pid, os.WEXITSTATUS(ending), 0)
        else:
            self._post(partial(self._deaths.ended, status.pid, ending, procfs.name(status.pid)))
