"""Copies to and from another process."""

import ctypes
import errno
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nodes.kernel.linux.syscalls import libc
from nodes.verbs.memory import MemoryFault
from wire.buffer import Buffer

PAGE = 4096
_CHUNK = 1 << 20


class Copier:
    """process_vm_readv and process_vm_writev, through a buffer whose address is known."""

    def __init__(self, on_forbidden: Callable[[int], None] = lambda pid: None) -> None:
        self._on_forbidden = on_forbidden
        self._buffer = ctypes.create_string_buffer(_CHUNK)
        self.view = memoryview(self._buffer).cast("B")
        self._vectors = (ctypes.c_size_t * 4)(ctypes.addressof(self._buffer))
        self._fields = memoryview(self._vectors).cast("B").cast("Q")
        ours, theirs = (ctypes.byref(self._vectors, offset) for offset in (0, 16))
        one, none = ctypes.c_ulong(1), ctypes.c_ulong(0)
        self._arguments = ours, one, theirs, one, none
        self._readv, self._writev = libc().process_vm_readv, libc().process_vm_writev

    def read(self, pid: int, address: int, length: int) -> bytes:
        if length > _CHUNK:
            starts = range(0, length, _CHUNK)
            return b"".join(self.read(pid, address + at, min(_CHUNK, length - at)) for at in starts)
        self._aim(address, length)
        if (copied := self._readv(pid, *self._arguments)) != length:
            raise self._fault("read", pid, copied)
        return self.view[:length].tobytes()

    def read_some(self, pid: int, address: int, length: int) -> bytes:
        """As far as it is mapped."""
        self._aim(address, min(length, _CHUNK))
        return self.view[: max(self._readv(pid, *self._arguments), 0)].tobytes()

    def write(self, pid: int, address: int, data: Buffer) -> None:
        if len(data) > _CHUNK:
            for at in range(0, len(data), _CHUNK):
                self.write(pid, address + at, data[at : at + _CHUNK])
        else:
            self.view[: len(data)] = data
            self.send(pid, address, len(data))

    def send(self, pid: int, address: int, length: int) -> None:
        """Writes what the caller has put at the start of `view`."""
        self._aim(address, length)
        if (copied := self._writev(pid, *self._arguments)) != length:
            raise self._fault("write", pid, copied)

    def _fault(self, verb: str, pid: int, copied: int) -> MemoryFault:
        address, length = self._fields[2:]
        if copied < 0 and ctypes.get_errno() == errno.EPERM:
            self._on_forbidden(pid)
        return MemoryFault(f"cannot {verb} the program's {length} bytes at {address:#x}")

    def _aim(self, address: int, length: int) -> None:
        if address >> 64:
            raise MemoryFault(f"{address:#x} is no address")
        fields = self._fields
        fields[1] = fields[3] = length
        fields[2] = address

    def string(self, pid: int, address: int) -> bytes:
        """A path. It is read page by page, since the page after its end may not be mapped."""
        text = self.read(pid, address, PAGE - address % PAGE)
        if b"\0" not in text:
            text += self.read(pid, address + len(text), PAGE)
        return text.partition(b"\0")[0]


class Mapping(NamedTuple):
    start: int
    end: int
    rights: bytes
    name: bytes
    file: tuple[bytes, bytes]  # its device and inode
    offset: int


def mappings(pid: int) -> Iterator[Mapping]:
    with open(f"/proc/{pid}/maps", "rb") as lines:
        for line in lines:
            span, rights, offset, device, inode, *name = line.rstrip().split(None, 5)
            start, _, end = span.partition(b"-")
            place = (device, inode), int(offset, 16)
            yield Mapping(int(start, 16), int(end, 16), rights, b"".join(name), *place)


def is_mapped(pid: int, address: int, length: int, writable: bool) -> bool:
    """Whether the kernel could pin these pages."""
    reached, wanted = address, b"rw" if writable else b"r"
    for mapping in mappings(pid):
        if mapping.start <= reached < mapping.end and mapping.rights.startswith(wanted):
            reached = mapping.end
        if reached >= address + length or mapping.start > reached:
            break
    return reached >= address + length


def overwrite_code(pid: int, address: int, code: bytes) -> None:
    """Unlike process_vm_writev, this reaches read-only pages. Only that process sees the change."""
    descriptor = os.open(f"/proc/{pid}/mem", os.O_WRONLY)
    try:
        os.pwrite(descriptor, code, address)
    finally:
        os.close(descriptor)
