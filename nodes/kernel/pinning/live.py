"""The pages that a process has now."""

from nodes.kernel.linux.copier import Copier
from nodes.kernel.pinning.pages import by_force, has_memory
from nodes.kernel.processes import Process
from nodes.verbs.memory import MemoryFault
from nodes.verbs.memory.backing import Memory
from wire.buffer import Buffer


class LivePages(Memory):
    """A process's address space. An offset is an address."""

    def __init__(self, process: Process, copier: Copier) -> None:
        self._process, self._copier = process, copier

    def read(self, offset: int, length: int) -> Buffer:
        if not self._process.alive:  # its number may be another's by now
            raise MemoryFault("the process has ended")
        try:
            return self._copier.read(self._process.pid, offset, length)
        except MemoryFault:
            return self._read_by_force(offset, length)

    def _read_by_force(self, address: int, length: int) -> Buffer:
        pid = self._process.pid
        data = by_force(pid, address, length, lambda pages, at: pages.read(at, length))
        if not has_memory(pid):  # then that has given only zeros
            raise MemoryFault(f"cannot read the program's {length} bytes at {address:#x}")
        return data

    def write(self, offset: int, data: Buffer) -> None:
        try:
            if self._process.alive:
                self._copier.write(self._process.pid, offset, data)
        except MemoryFault:
            self._write_by_force(offset, data)

    def write_strided(self, offset: int, data: memoryview, starts: range, size: int) -> None:
        view, end = self._copier.view, 0  # a burst is far smaller than the copier's buffer
        for start in starts:
            view[end : (end := end + size)] = data[start : start + size]
        try:
            if self._process.alive:
                self._copier.send(self._process.pid, offset, end)
        except MemoryFault:
            self._write_by_force(offset, view[:end])

    def _write_by_force(self, address: int, data: Buffer) -> None:
        """A write into a dying process draws no NAK, since pinned pages would outlast it."""
        try:
            by_force(self._process.pid, address, len(data), lambda pages, at: pages.write(at, data))
        except MemoryFault:
            if has_memory(self._process.pid):
                raise
