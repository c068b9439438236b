"""Where a region's pages can be: in a process, in a file that it had mapped, or only with us."""

import mmap
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from glob import glob
from typing import Any, TypeVar

from nodes.kernel.linux import procfs
from nodes.kernel.linux.copier import Copier
from nodes.kernel.linux.memory import Mapping, mappings_within
from nodes.kernel.processes import Process
from nodes.verbs.memory import MemoryFault
from nodes.verbs.memory.backing import BufferMemory, Memory
from wire.buffer import Buffer

T = TypeVar("T")
_CHUNK = 1 << 18
_ZEROS = bytes(_CHUNK)


class FilePages(Memory):
    """A file, or a process's memory as /proc gives it."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    def read(self, offset: int, length: int) -> Buffer:
        try:
            return os.pread(self._descriptor, length, offset).ljust(length, b"\0")
        except (OSError, OverflowError) as error:
            raise MemoryFault(f"cannot read the program's {length} bytes: {error}") from None

    def write(self, offset: int, data: Buffer) -> None:
        try:
            if size := os.fstat(self._descriptor).st_size:  # a page may reach past the file's end
                data = data[: max(size - offset, 0)]
            os.pwrite(self._descriptor, data, offset)
        except (OSError, OverflowError) as error:
            raise MemoryFault(f"cannot write the program's {len(data)} bytes: {error}") from None

    def is_gone(self) -> bool:
        """For a process's memory, which exec replaces while this stays with the old."""
        with suppress(OSError):
            return not os.pread(self._descriptor, 1, 0)
        return False


def process_file(tid: int) -> FilePages:
    return FilePages(os.open(f"/proc/{tid}/mem", os.O_RDWR))


def mapped_file(tid: int, mapping: Mapping) -> FilePages | None:
    """The file behind a shared mapping, if we can reach it. Only root may follow map_files."""
    paths = [f"/proc/{tid}/map_files/{mapping.start:x}-{mapping.end:x}", os.fsdecode(mapping.name)]
    for path in (*paths, *glob(f"/proc/{tid}/fd/*")):
        with suppress(OSError):
            same_name = path == paths[1] or os.readlink(path) == paths[1]
            if same_name and os.path.isfile(path) and os.stat(path).st_ino == mapping.file[1]:
                return FilePages(os.open(path, os.O_RDWR if os.access(path, os.W_OK) else 0))
    return None


def copy_of(source: Memory, start: int, end: int) -> Memory:
    """Pages of zeros take no room."""
    view = memoryview(room := mmap.mmap(-1, end - start, flags=mmap.MAP_PRIVATE))
    with suppress(OSError):  # UCX unmaps 80 MB as it ends, and small pages double the cost
        room.madvise(mmap.MADV_HUGEPAGE)
    for at in range(0, end - start, _CHUNK):
        with suppress(MemoryFault):
            data = source.read(start + at, min(_CHUNK, end - start - at))
            if not _ZEROS.startswith(data):
                view[at : at + len(data)] = data
    return BufferMemory(view)


def _has_memory(tid: int) -> bool:
    return procfs.read(f"/proc/{tid}/statm")[:2] not in (b"", b"0 ")


class LivePages(Memory):
    """A process's address space. An offset is an address."""

    def __init__(self, process: Process, copier: Copier) -> None:
        self._process, self._copier = process, copier

    def _force(self, copy: Callable[[Memory, int, Any], T], address: int, what: Any) -> T:
        """mprotect does not stop an adapter, and a main thread that has ended has no memory."""
        length = what if isinstance(what, int) else len(what)
        for tid in filter(_has_memory, procfs.threads_of(self._process.pid)):
            with suppress(OSError):
                mapping = next(mappings_within(tid, address, address + length), None)
                if not mapping or mapping.start > address:
                    break
                if mapping.shared and address + length <= mapping.end:  # noqa: SIM102
                    if file := mapped_file(tid, mapping):
                        return copy(file, mapping.offset + address - mapping.start, what)
                return copy(process_file(tid), address, what)
        raise MemoryFault(f"cannot reach the program's {length} bytes at {address:#x}")

    def read(self, offset: int, length: int) -> Buffer:
        if not self._process.alive:  # its number may be another's by now
            raise MemoryFault("the process has ended")
        try:
            return self._copier.read(self._process.pid, offset, length)
        except MemoryFault:
            data = self._force(lambda pages, at, size: pages.read(at, size), offset, length)
            if self._is_dying():  # then that has given only zeros
                raise
            return data

    def _is_dying(self) -> bool:
        return not any(map(_has_memory, procfs.threads_of(self._process.pid)))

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
            self._force(lambda pages, at, what: pages.write(at, what), address, data)
        except MemoryFault:
            if not self._is_dying():
                raise
