"""The processes and threads of one command."""

import os
import select
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from nodes.base.descendants import Descendants
from nodes.base.env import Env
from nodes.base.timers import Callback
from nodes.kernel.linux import procfs
from nodes.kernel.linux.seccomp import Call
from nodes.kernel.linux.syscalls import syscall
from nodes.kernel.pace import Pace

_FEW = 1000  # new IDs, beyond which listing /proc is quicker than trying each


class Process:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.pidfd = syscall("pidfd_open", pid, 0)
        self.alive = True

    def borrow(self, number: int) -> int:
        """A descriptor of ours for one of its open files. The caller closes it."""
        return syscall("pidfd_getfd", self.pidfd, number, 0)

    def signal(self, number: int) -> None:
        if self.alive:
            with suppress(ProcessLookupError):
                syscall("pidfd_send_signal", self.pidfd, number, 0, 0)


class Thread:
    def __init__(self, tid: int, process: Process, number: int) -> None:
        self.tid = tid
        self.process = process
        self.number = number  # in the order that they were seen
        self.call: Call | None = None  # its latest trapped call

    @property
    def in_call(self) -> bool:
        return self.call is not None and not self.call.answered


class Family:
    def __init__(self, env: Env, pace: Pace, descendants: Descendants, on_exit: Callback) -> None:
        self.processes: dict[int, Process] = {}
        self.threads: dict[int, Thread] = {}
        self.first: Process | None = None  # the one that we started, which its owner reaps
        self._env = env
        self.can_borrow = True
        self._pace = pace
        self._descendants = descendants
        self._on_exit = on_exit
        self._seen = 0
        self._newest = procfs.newest_pid()

    def thread(self, tid: int) -> Thread:
        """Of a thread that is known to be ours. Raises ProcessLookupError if it has gone."""
        if thread := self.threads.get(tid):
            return thread
        status = procfs.status(tid)
        if status is None:
            raise ProcessLookupError(3, f"thread {tid} has ended")
        if (process := self.processes.get(status.pid)) is None:
            process = self.processes[status.pid] = Process(status.pid)
            self._pace.watch(process.pidfd, select.EPOLLIN, partial(self._ended, process))
        self._seen += 1
        thread = self.threads[tid] = Thread(tid, process, self._seen)
        return thread

    def borrow(self, tid: int, number: int) -> int:
        """As `Process.borrow`. Raises PermissionError where that is forbidden, and says so once."""
        try:
            return self.thread(tid).process.borrow(number)
        except PermissionError:
            if self.can_borrow and self._pace.virtual:
                why = (
                    "pidfd_getfd is forbidden here, so the timeouts of poll, select and epoll stay "
                    "real; in Docker, add --cap-add SYS_PTRACE"
                )
                self._env.log("kernel", "note", why=why)
            self.can_borrow = False
            raise

    def discover(self) -> bool:
        """Finds threads that have made no trapped call yet. Returns whether there were any.

        Trapping fork and clone would be simpler, but a signal could then make them fail.
        """
        newest = procfs.newest_pid()
        candidates: Iterable[int] = range(self._newest + 1, newest + 1)
        if not 0 <= newest - self._newest < _FEW:
            candidates = procfs.all_threads()
        known = len(self.threads)
        for tid in candidates:
            if tid not in self.threads and self._descendants.includes(tid):
                with suppress(ProcessLookupError):
                    if (status := procfs.status(tid)) and status.state != b"Z":
                        self.thread(tid)
        if len(self.threads) > known:
            return True  # and it may be starting another, whose ID does not show yet
        self._newest = newest
        return False

    def _ended(self, process: Process, events: int) -> None:
        self._release(process)
        del self.processes[process.pid]
        if process is not self.first:
            with suppress(ChildProcessError):  # it is our child only if it was orphaned
                os.waitpid(process.pid, os.WNOHANG)
        self.threads = {tid: t for tid, t in self.threads.items() if t.process is not process}
        self._on_exit()

    def _release(self, process: Process) -> None:
        process.alive = False
        self._pace.unwatch(process.pidfd)
        os.close(process.pidfd)

    def close(self) -> None:
        for process in self.processes.values():
            self._release(process)
        self.processes, self.threads = {}, {}
