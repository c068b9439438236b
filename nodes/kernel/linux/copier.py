"""Copies to and from another process."""

import ctypes
import errno
import mmap
import struct
from collections.abc import Callable
from typing import Final

from nodes.kernel.linux.memory import PAGE
from nodes.kernel.linux.syscalls import libc
from nodes.verbs.memory import MemoryFault
from wire.buffer import Buffer

_CHUNK: Final = 1 << 20
_aim: Final = struct.Struct("3Q").pack_into


class Copier:
    """process_vm_readv and process_vm_writev, through a buffer whose address is known."""

    def __init__(self, on_forbidden: Callable[[int], None] = lambda pid: None) -> None:
        self._on_forbidden = on_forbidden
        self._memory = mmap.mmap(-1, _CHUNK, mmap.MAP_PRIVATE)  # which costs nothing until used
        self.view = memoryview(self._memory)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._vectors = (ctypes.c_size_t * 4)(start)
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
        return self._memory[:length]

    def read_some(self, pid: int, address: int, length: int) -> bytes:
        """As far as it is mapped."""
        self._aim(address, min(length, _CHUNK))
        return self._memory[: max(self._readv(pid, *self._arguments), 0)]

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
        address, length = self._vectors[2:]
        if copied < 0 and ctypes.get_errno() == errno.EPERM:
            self._on_forbidden(pid)
        return MemoryFault(f"cannot {verb} the program's {length} bytes at {address:#x}")

    def _aim(self, address: int, length: int) -> None:
        if address >> 64:
            raise MemoryFault(f"{address:#x} is no address")
        _aim(self._vectors, 8, length, address, length)

    def string(self, pid: int, address: int) -> bytes:
        """A path. It is read page by page, since the page after its end may not be mapped."""
        text = self.read(pid, address, PAGE - address % PAGE)
        if b"\0" not in text:
            text += self.read(pid, address + len(text), PAGE)
        return text.partition(b"\0")[0]
