"""A region whose bytes are in a program's own address space."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from nodes.base.timers import Callback
from nodes.kernel.linux import procfs
from nodes.kernel.linux.memory import Copier
from nodes.kernel.linux.procfs import threads_of
from nodes.kernel.processes import Process
from nodes.verbs.memory import Memory, MemoryFault
from wire.buffer import Buffer

T = TypeVar("T")


def _has_memory(tid: int) -> bool:
    return procfs.read(f"/proc/{tid}/statm")[:2] not in (b"", b"0 ")


class ProcessMemory(Memory):
    """The pages are not pinned: a copy goes to whatever is mapped at the address by then."""

    __slots__ = ("_copier", "_on_write", "_process", "_start", "length")

    def __init__(
        self, process: Process, copier: Copier, start: int, length: int, on_write: Callback
    ) -> None:
        self._process = process
        self._copier = copier
        self._start = start
        self.length = length
        self._on_write = on_write

    def _copy(self, copy: Callable[[int, int, Any], T], offset: int, what: Buffer | int) -> T:
        process = self._process
        if not process.alive:  # its number may be another's by now
            raise MemoryFault("the process has ended")
        try:
            return copy(process.pid, self._start + offset, what)
        except MemoryFault:  # a main thread that has called pthread_exit has no memory
            for tid in threads_of(process.pid)[1:]:
                with suppress(MemoryFault):
                    return copy(tid, self._start + offset, what)
            raise

    def _store(
        self, copy: Callable[[int, int, Any], None], offset: int, what: Buffer | int
    ) -> None:
        """A write into a dying process draws no NAK, since pinned pages would outlast it."""
        try:
            self._copy(copy, offset, what)
        except MemoryFault:
            if self._process.alive and any(map(_has_memory, threads_of(self._process.pid))):
                raise
        self._on_write()

    def read(self, offset: int, length: int) -> Buffer:
        return self._copy(self._copier.read, offset, length) if length else b""

    def write(self, offset: int, data: Buffer) -> None:
        self._store(self._copier.write, offset, data)

    def write_strided(self, offset: int, data: memoryview, starts: range, size: int) -> None:
        view, end = self._copier.view, 0  # a burst is far smaller than the copier's buffer
        for start in starts:
            view[end : (end := end + size)] = data[start : start + size]
        self._store(self._copier.send, offset, end)

    def place(self, offset: int) -> tuple[object, int]:
        return self._process, self._start + offset
