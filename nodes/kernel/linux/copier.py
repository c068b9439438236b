"""Copies to and from another process."""

import errno
import mmap
import struct
from collections.abc import Callable
from typing import Final

from nodes.kernel.linux.memory import PAGE
from nodes.kernel.linux.syscalls import address_of, number_of, raw
from nodes.verbs.memory import MemoryFault
from wire.buffer import Buffer

_CHUNK = 1 << 20
_aim: Final = struct.Struct("3Q").pack_into
_READ, _WRITE = number_of("process_vm_readv"), number_of("process_vm_writev")
_HIGHEST = 1 << 56  # of a program's addresses


class Copier:
    """process_vm_readv and process_vm_writev, through a buffer whose address is known."""

    def __init__(self, on_forbidden: Callable[[int], None] = lambda pid: None) -> None:
        self._on_forbidden = on_forbidden
        self._memory = mmap.mmap(-1, _CHUNK, mmap.MAP_PRIVATE)  # which costs nothing until used
        self.view = memoryview(self._memory)
        self._vectors = bytearray(32)  # ours, and then theirs
        self._at = address_of(self._vectors)
        struct.pack_into("Q", self._vectors, 0, address_of(self._memory))

    def read(self, pid: int, address: int, length: int) -> bytes:
        if length > _CHUNK:
            starts = range(0, length, _CHUNK)
            return b"".join(self.read(pid, address + at, min(_CHUNK, length - at)) for at in starts)
        if (copied := self._copy(_READ, pid, address, length)) != length:
            raise self._fault("read", pid, copied)
        return self._memory[:length]

    def read_some(self, pid: int, address: int, length: int) -> bytes:
        """As far as it is mapped."""
        return self._memory[: max(self._copy(_READ, pid, address, min(length, _CHUNK)), 0)]

    def write(self, pid: int, address: int, data: Buffer) -> None:
        if len(data) > _CHUNK:
            for at in range(0, len(data), _CHUNK):
                self.write(pid, address + at, data[at : at + _CHUNK])
        else:
            self.view[: len(data)] = data
            self.send(pid, address, len(data))

    def send(self, pid: int, address: int, length: int) -> None:
        """Writes what the caller has put at the start of `view`."""
        if (copied := self._copy(_WRITE, pid, address, length)) != length:
            raise self._fault("write", pid, copied)

    def _fault(self, verb: str, pid: int, copied: int) -> MemoryFault:
        address, length = struct.unpack_from("2Q", self._vectors, 16)
        if copied == -errno.EPERM:
            self._on_forbidden(pid)
        return MemoryFault(f"cannot {verb} the program's {length} bytes at {address:#x}")

    def _copy(self, call: int, pid: int, address: int, length: int) -> int:
        if address < 0 or (address > _HIGHEST and address >> 64):
            raise MemoryFault(f"{address:#x} is no address")
        _aim(self._vectors, 8, length, address, length)
        return raw(call, pid, self._at, 1, self._at + 16, 1)

    def string(self, pid: int, address: int) -> bytes:
        """A path. It is read page by page, since the page after its end may not be mapped."""
        text = self.read(pid, address, PAGE - address % PAGE)
        if (end := text.find(b"\0")) >= 0:
            return text[:end]
        return text + self.read(pid, address + len(text), PAGE).partition(b"\0")[0]
