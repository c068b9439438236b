"""Seccomp user notification: a filter chooses system calls, and a listener answers them."""

import ctypes
import fcntl
import os
import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from nodes.kernel.linux.memory import Copier
from nodes.kernel.linux.syscalls import architecture, syscall
from wire.buffer import Buffer

_LOAD, _AND, _EQUAL, _ABOVE, _AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x25, 0x35, 0x06
_ALLOW, _NOTIFY, _ERRNO = 0x7FFF0000, 0x7FC00000, 0x00050000
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
_NO_NEW_PRIVS, _SET_MODE_FILTER = 38, 1
_SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE_RECV = 4, 8, 32
_RECV, _SEND, _ID_VALID, _ADDFD = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103
_SET_FLAGS = 0x40082104
_CONTINUE = _SETFD = _SYNC_WAKE_UP = 1
_WORD = 0xFFFFFFFF

_instruction = struct.Struct("HBBI").pack
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_EMPTY = bytes(_NOTIFICATION.size)
_response = struct.Struct("QqiI").pack
_descriptor = struct.Struct("QIIII").pack

UNTRAPPED_SEND = 0x40000000
"""MSG_CMSG_CLOEXEC, which sendmsg ignores. It marks the call that hands the listener over."""

RESTART, RESTART_UNLESS_HANDLED = 512, 514
"""ERESTARTSYS and ERESTARTNOHAND. For a thread with a signal pending, the kernel acts on them."""


class Within(NamedTuple):
    """Holds if the low 32 bits of an argument, after `mask`, lie in a range."""

    argument: int
    lowest: int
    highest: int = _WORD
    mask: int = _WORD
    high_half: bool = False  # looks at the other 32 bits


class Trap(NamedTuple):
    """A call is trapped if all the conditions hold. With `error`, it just fails."""

    name: str
    conditions: Sequence[Within] = ()
    error: int = 0


def compile_filter(traps: Iterable[Trap]) -> bytes:
    machine = architecture()
    program = [
        _instruction(_LOAD, 0, 0, _ARCHITECTURE_AT),
        _instruction(_EQUAL, 1, 0, machine.audit),
        _instruction(_RETURN, 0, 0, _NOTIFY),  # a 32-bit program, which the report must name
    ]
    for name, conditions, error in traps:
        if name not in machine.numbers:
            continue
        left = 4 * len(conditions) + 1  # instructions up to the next trap
        program += [
            _instruction(_LOAD, 0, 0, _NUMBER_AT),
            _instruction(_EQUAL, 0, left, machine.numbers[name]),
        ]
        for argument, lowest, highest, mask, high_half in conditions:
            left -= 4
            at = _ARGUMENTS_AT + 8 * argument + (4 if high_half else 0)
            program += [
                _instruction(_LOAD, 0, 0, at),
                _instruction(_AND, 0, 0, mask),
                _instruction(_AT_LEAST, 0, left + 1, lowest),
                _instruction(_ABOVE, left, 0, highest),
            ]
        program.append(_instruction(_RETURN, 0, 0, _ERRNO | error if error else _NOTIFY))
    return b"".join([*program, _instruction(_RETURN, 0, 0, _ALLOW)])


def install_filter(program: bytes) -> int:
    """Filters this process and all its descendants, for good. Gives the listener's descriptor."""
    code = ctypes.create_string_buffer(program, len(program))
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    syscall("prctl", _NO_NEW_PRIVS, 1, 0, 0, 0)
    # A signal must not end a call that we have begun, or its restart would run it twice.
    flags = _NEW_LISTENER | _SPEC_ALLOW | _WAIT_KILLABLE_RECV
    return syscall("seccomp", _SET_MODE_FILTER, flags, header)


def take_turns(listener: int) -> None:
    """Wakes program and listener on each other's core, since one waits while the other answers."""
    with suppress(OSError):  # before Linux 6.6
        fcntl.ioctl(listener, _SET_FLAGS, _SYNC_WAKE_UP)


class Call:
    """A trapped system call. Its thread waits until the call is answered, once."""

    __slots__ = ("_id", "_listener", "abi", "answered", "args", "copier", "number", "tid")

    def __init__(self, listener: int, copier: Copier, notification: Buffer) -> None:
        self._listener = listener
        self.copier = copier
        self.answered = False
        self._id: int
        self.tid: int
        self.number: int
        self.abi: int  # as in Architecture.audit
        self.args: list[int]
        fields = _NOTIFICATION.unpack(notification)
        self._id, self.tid, _, self.number, self.abi, _, *self.args = fields

    @classmethod
    def receive(cls, listener: int, copier: Copier) -> "Call | None":
        """Call this only when the listener is readable. None if the thread has left meanwhile."""
        try:
            return cls(listener, copier, fcntl.ioctl(listener, _RECV, _EMPTY))
        except (FileNotFoundError, InterruptedError):
            return None

    def read(self, address: int, length: int) -> bytes:
        return self.copier.read(self.tid, address, length)

    def write(self, address: int, data: Buffer) -> None:
        self.copier.write(self.tid, address, data)

    def answer(self, value: int = 0, error: int = 0, flags: int = 0) -> None:
        self.answered = True
        try:  # noqa: SIM105 (suppress costs as much as the call)
            fcntl.ioctl(self._listener, _SEND, _response(self._id, value, -error, flags))
        except FileNotFoundError:
            pass  # the thread was killed

    def fail(self, error: int) -> None:
        self.answer(0, error)

    def proceed(self) -> None:
        """Lets the real kernel carry the call out."""
        self.answer(0, 0, _CONTINUE)

    def is_waiting(self) -> bool:
        try:
            fcntl.ioctl(self._listener, _ID_VALID, struct.pack("Q", self._id))
        except FileNotFoundError:
            return False
        return True

    def give(self, descriptor: int, cloexec: bool, number: int | None = None) -> int:
        """Puts a copy of our descriptor into the caller, and gives its number there."""
        flags = 0 if number is None else _SETFD
        request = _descriptor(
            self._id, flags, descriptor, number or 0, os.O_CLOEXEC if cloexec else 0
        )
        given: int = fcntl.ioctl(self._listener, _ADDFD, bytearray(request))
        return given
