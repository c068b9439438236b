"""The processes and threads of one command."""

import os
from contextlib import suppress
from typing import TYPE_CHECKING

from nodes.kernel.linux import procfs
from nodes.kernel.linux.syscalls import checked, number_of, raw, syscall

if TYPE_CHECKING:
    from nodes.kernel.pinning.address_space import AddressSpace

_BORROW = number_of("pidfd_getfd")


class Process:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.pidfd = syscall("pidfd_open", pid, 0)
        self.alive = True
        self.address_space: AddressSpace | None = None  # from its first region on
        self.threads: dict[int, Thread] = {}  # in the order that they were seen
        self.devices: dict[int, int] = {}  # inodes, by numbers that it has not closed
        self.is_launcher = False
        """Only the processes that it has started use RDMA, as with a shell or mpirun."""

    @property
    def name(self) -> str:
        return procfs.name(self.pid)

    def opens_device(self) -> None:
        """It is about to."""

    def borrow(self, number: int) -> int:
        """A descriptor of ours for one of its open files. The caller closes it."""
        return checked(raw(_BORROW, self.pidfd, number))

    def signal(self, number: int) -> None:
        if self.alive:
            with suppress(ProcessLookupError):
                syscall("pidfd_send_signal", self.pidfd, number, 0, 0)


class Thread:
    def __init__(self, tid: int, process: Process, number: int) -> None:
        self.tid = tid
        self._process = process
        self.number = number  # among all the threads of its command, from 1
        self.stack_top = 0  # above its outermost frame, if that is known

    @property
    def process(self) -> Process:
        return self._process


class ProcessTable:
    """Its scheduler enters a thread before any handler sees a call of that thread."""

    def __init__(self) -> None:
        self.processes: dict[int, Process] = {}
        self.threads: dict[int, Thread] = {}
        self.first: Process | None = None
        self.can_borrow = True
        self._seen = 0

    def next_number(self) -> int:
        self._seen += 1
        return self._seen

    def add(self, thread: Thread) -> None:
        process = self.processes[thread.process.pid] = thread.process
        self.threads[thread.tid] = process.threads[thread.tid] = thread
        self.first = self.first or process

    def remove(self, thread: Thread) -> None:
        self.threads.pop(thread.tid, None)
        thread.process.threads.pop(thread.tid, None)

    def end(self, process: Process) -> None:
        for thread in list(process.threads.values()):
            self.remove(thread)
        del self.processes[process.pid]
        process.alive = False
        os.close(process.pidfd)

    def thread(self, tid: int) -> Thread:
        if thread := self.threads.get(tid):
            return thread
        raise ProcessLookupError(3, f"thread {tid} has ended")

    def borrow(self, tid: int, number: int) -> int:
        """As `Process.borrow`. Raises PermissionError where that is forbidden, as in Docker."""
        try:
            return self.thread(tid).process.borrow(number)
        except PermissionError:
            self.can_borrow = False
            raise
