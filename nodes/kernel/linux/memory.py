"""Copies to and from another process."""

import ctypes
import errno
import fcntl
import mmap
import os
import struct
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import NamedTuple

from nodes.kernel.linux.syscalls import libc
from nodes.verbs.memory import MemoryFault
from wire.buffer import Buffer

PAGE = 4096
_CHUNK = 1 << 20
_PROCMAP_QUERY, _COVERING_OR_NEXT = 0xC0686611, 0x10
_QUERY = struct.Struct("9Q3I4xQ8x")


class Copier:
    """process_vm_readv and process_vm_writev, through a buffer whose address is known."""

    def __init__(self, on_forbidden: Callable[[int], None] = lambda pid: None) -> None:
        self._on_forbidden = on_forbidden
        memory = mmap.mmap(-1, _CHUNK, mmap.MAP_PRIVATE)  # whose pages cost nothing until used
        self._buffer = (ctypes.c_char * _CHUNK).from_buffer(memory)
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
    file: tuple[bytes, int]  # its device and inode
    offset: int

    @property
    def shared(self) -> bool:
        return self.rights.endswith(b"s")


def mappings(pid: int) -> Iterator[Mapping]:
    with open(f"/proc/{pid}/maps", "rb") as lines:
        for line in lines:
            span, rights, offset, device, inode, *name = line.rstrip().split(None, 5)
            start, _, end = span.partition(b"-")
            place = (device, int(inode)), int(offset, 16)
            yield Mapping(int(start, 16), int(end, 16), rights, b"".join(name), *place)


def mappings_within(pid: int, start: int, end: int) -> Iterator[Mapping]:
    """Those that overlap a range. Before Linux 6.11 that takes a scan of all that lie below."""
    descriptor = os.open(f"/proc/{pid}/maps", os.O_RDONLY)
    try:
        while start < end and (mapping := _query(descriptor, start)).start < end:
            yield mapping
            start = mapping.end
    except OSError as error:
        if error.errno != errno.ENOENT:
            below_end = takewhile(lambda mapping: mapping.start < end, mappings(pid))
            yield from (mapping for mapping in below_end if mapping.end > start)
    finally:
        os.close(descriptor)


def _query(descriptor: int, address: int) -> Mapping:
    name = ctypes.create_string_buffer(PAGE)
    asked = _QUERY.size, _COVERING_OR_NEXT, address, *[0] * 8, PAGE, ctypes.addressof(name)
    answer = _QUERY.unpack(fcntl.ioctl(descriptor, _PROCMAP_QUERY, _QUERY.pack(*asked)))
    start, end, flags, _, offset, inode, major, minor = answer[3:11]
    rights = bytes(b"rwxs"[bit] if flags >> bit & 1 else b"---p"[bit] for bit in range(4))
    return Mapping(start, end, rights, name.value, (b"%02x:%02x" % (major, minor), inode), offset)


def is_mapped(pid: int, address: int, length: int, writable: bool) -> bool:
    """Whether the kernel could pin these pages."""
    reached, wanted = address, b"rw" if writable else b"r"
    for mapping in mappings_within(pid, address, address + length):
        if mapping.start > reached or not mapping.rights.startswith(wanted):
            break
        reached = mapping.end
    return reached >= address + length


def overwrite_code(pid: int, address: int, code: bytes) -> None:
    """Unlike process_vm_writev, this reaches read-only pages. Only that process sees the change."""
    descriptor = os.open(f"/proc/{pid}/mem", os.O_WRONLY)
    try:
        os.pwrite(descriptor, code, address)
    finally:
        os.close(descriptor)
