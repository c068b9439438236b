"""A few instructions that we put between a program and its provider, through function pointers.

Polls and posts of receives only touch a ring. In virtual time a shim ends each with a marked
system call, so that the lab sees it. In real time a loop of empty polls makes that call now and
then, and is held there, since the nodes need the core that it would spin on.
"""

import errno
import struct
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from nodes.kernel.call import Call
from nodes.kernel.linux.memory import mappings, mappings_within, overwrite_code
from nodes.kernel.linux.seccomp import Within
from nodes.kernel.linux.syscalls import architecture
from nodes.verbs.memory import MemoryFault


class Verb(NamedTuple):
    name: str
    slot: int  # the offset of its pointer
    nothing: int | None = None  # what it gives if the CQ is empty


VERBS = (
    Verb("poll_cq", 96, 0),
    Verb("post_srq_recv", 168),
    Verb("post_recv", 216),
    Verb("poll_cq", 144, errno.ENOENT),  # ibv_start_poll, in ibv_cq_ex; the others in ibv_context
)
FREE_POSTS, _FREE_QUEUE, FREE_POLLS, COMMAND_FD = 240, 248, 256, 264
"""The first three are slots of ibv_context that nothing has used since libibverbs 1.1."""
RETURNED = Within(5, 0x52444D56, 0x52444D56)

_POINTER = struct.Struct("Q")
_SHIM, _ROOM = 80, 4 * 80  # bytes for each, and for all
_NEAR = 1 << 20  # the provider's functions lie together


def _shim(number: int, original: int, virtual: bool) -> bytes:
    # push rdi, rsi, rdx; mov rax, original; call rax; pop rdx, rsi, rdi
    code = b"\x57\x56\x52\x48\xb8" + _POINTER.pack(original) + b"\xff\xd0\x5a\x5e\x5f"
    nothing, counter = VERBS[number].nothing, struct.pack("<I", FREE_POLLS)
    if not virtual:
        # cmp eax, nothing; jne back; mov rcx, [rdi]; dec byte [rcx + FREE_POLLS]; jz on; back: ret
        code += b"\x83\xf8%c\x75\x0b\x48\x8b\x0f\xfe\x89%b\x74\x01\xc3" % (nothing or 0, counter)
    elif nothing is not None:
        # cmp eax, nothing; jne on; mov rcx, [rdi]; dec qword [rcx + FREE_POLLS]; js on; ret
        code += b"\x83\xf8%c\x75\x0d\x48\x8b\x0f\x48\xff\x89" % nothing
        code += counter + b"\x78\x01\xc3"
    else:
        # test eax, eax; jnz on; cmp qword [rsi + next], 0; jne on; mov rcx, [rdi]
        code += b"\x85\xc0\x75\x1d\x48\x83\x7e\x08\x00\x75\x16\x48\x8b\x0f"
        # cmp [rcx + _FREE_QUEUE], rdi; jne on; dec qword [rcx + FREE_POSTS]; js on; ret
        code += b"\x48\x39\xb9" + struct.pack("<I", _FREE_QUEUE) + b"\x75\x0a"
        code += b"\x48\xff\x89" + struct.pack("<I", FREE_POSTS) + b"\x78\x01\xc3"
    # mov r10d, eax; mov r8d, number; mov r9d, mark; mov eax, getppid; syscall
    # mov eax, r10d; xor r9d, r9d; ret
    marks = b"\x41\xb8", number, b"\x41\xb9", RETURNED.lowest, b"\xb8"
    marked = struct.pack("<2sI2sIsI", *marks, architecture().numbers["getppid"])
    return code + b"\x41\x89\xc2" + marked + b"\x0f\x05\x44\x89\xd0\x45\x31\xc9\xc3"


def pushed_at(address: int, end: int) -> int:
    """The bytes that a shim has on the stack at that address. `end` is that of its mapping."""
    at = (address - (end - _ROOM - _POINTER.size)) % _SHIM
    return _POINTER.size * max(0, min(at, 3, 18 - at))


class Shims:
    """Those of one context."""

    def __init__(self, virtual: bool) -> None:
        self._virtual = virtual
        self.context = 0  # the address of its ibv_context, once that has been checked
        self._place = self._provider = 0

    def cover_context(self, call: Call, cq: int) -> None:
        """`cq` is the address of a CQ that the program is creating."""
        if self.context or architecture().name != "x86_64":
            return
        with suppress(MemoryFault, OSError):
            context = _pointer(call, cq)
            if call.read(context + COMMAND_FD, 4) != struct.pack("I", call.args[0] & 0xFFFFFFFF):
                return  # it makes its commands without libibverbs
            self.context, self._provider = context, _pointer(call, context + VERBS[0].slot)
            call.write(context + FREE_POSTS, bytes(COMMAND_FD - FREE_POSTS))
            for number, verb in enumerate(VERBS[:-1]):
                if self._virtual or verb.nothing is not None:
                    self._put(call, number, context + verb.slot)

    def cover_cq(self, call: Call, cq: int) -> None:
        """For a CQ whose creation has returned. Only an extended one has pointers of its own."""
        with suppress(MemoryFault, OSError):
            slot, number = cq + VERBS[-1].slot, len(VERBS) - 1
            start = _pointer(call, slot)
            if self.context and abs(start - self._provider) < _NEAR:
                self._put(call, number, slot)

    def _put(self, call: Call, number: int, slot: int) -> None:
        code = _shim(number, _pointer(call, slot), self._virtual)
        self._place = self._place or _find_room(call, self._provider)
        overwrite_code(call.tid, self._place + number * _SHIM, code)
        call.write(slot, _POINTER.pack(self._place + number * _SHIM))


def _pointer(call: Call, address: int) -> int:
    return int.from_bytes(call.read(address, _POINTER.size), "little")


def _find_room(call: Call, provider: int) -> int:
    """In the padding behind some library's code: the provider's own, if that has enough."""
    mark = b"rdmalab\0"
    for mapping in chain(mappings_within(call.tid, provider, provider + 1), mappings(call.tid)):
        if mapping.rights != b"r-xp" or not mapping.name:
            continue
        start = mapping.end - _ROOM - len(mark)
        tail = call.read(start - 16, _ROOM + len(mark) + 16)
        if tail.endswith(mark) or not any(tail):
            overwrite_code(call.tid, start + _ROOM, mark)
            return start
    raise OSError(errno.ENOSPC, "no library has room for the shims")
