"""Another process's mappings."""

import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

PAGE = 4096
_PROCMAP_QUERY, _COVERING_OR_NEXT = 0xC0686611, 0x10
_QUERY = struct.Struct("9Q3I4xQ8x")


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
