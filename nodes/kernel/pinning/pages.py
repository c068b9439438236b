"""Where a region's pages can be reached, other than by a plain copy from their process."""

import mmap
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from glob import glob
from typing import TypeVar

from nodes.kernel.linux import procfs
from nodes.kernel.linux.memory import Mapping, mappings_within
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


def has_memory(pid: int) -> bool:
    return any(map(_has_memory, procfs.threads_of(pid)))


def by_force(pid: int, address: int, length: int, copy: Callable[[Memory, int], T]) -> T:
    """mprotect does not stop an adapter, and a main thread that has ended has no memory."""
    for tid in filter(_has_memory, procfs.threads_of(pid)):
        with suppress(OSError):
            mapping = next(mappings_within(tid, address, address + length), None)
            if not mapping or mapping.start > address:
                break
            if mapping.shared and address + length <= mapping.end:  # noqa: SIM102
                if file := mapped_file(tid, mapping):
                    return copy(file, mapping.offset + address - mapping.start)
            return copy(process_file(tid), address)
    raise MemoryFault(f"cannot reach the program's {length} bytes at {address:#x}")
