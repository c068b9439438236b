"""Seccomp: a filter chooses system calls, and a listener or a tracer answers them."""

import fcntl
import os
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Final, NamedTuple

from nodes.kernel.linux.syscalls import architecture

_LOAD, _AND, _EQUAL, _ABOVE, _AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x25, 0x35, 0x06
_SKIP, _FEW_CASES = 0x05, 12
_ALLOW, NOTIFY, TRACE, ERRNO = 0x7FFF0000, 0x7FC00000, 0x7FF00000, 0x00050000
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
_NO_NEW_PRIVS, _SET_MODE_FILTER = 38, 1
_SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE_RECV = 4, 8, 32
# A signal must not end a call that we have begun, or its restart would run it twice.
_FLAGS = _NEW_LISTENER | _SPEC_ALLOW | _WAIT_KILLABLE_RECV
_RECV, _SEND, _ID_VALID, _ADDFD = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103
_SET_FLAGS = 0x40082104
_SETFD = _SYNC_WAKE_UP = 1
_WORD = 0xFFFFFFFF

_instruction: Final = struct.Struct("HBBI").pack
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_EMPTY = bytes(_NOTIFICATION.size)
_response: Final = struct.Struct("QqiI").pack
_descriptor = struct.Struct("QIIII").pack

UNTRAPPED_SEND = 0x40000000
"""MSG_CMSG_CLOEXEC, which sendmsg ignores. It marks the call that hands the listener over."""


class Within(NamedTuple):
    """Holds if the low 32 bits of an argument, after `mask`, lie in a range."""

    argument: int
    lowest: int
    highest: int = _WORD
    mask: int = _WORD


class Trap(NamedTuple):
    """A call is trapped if all the conditions hold."""

    name: str
    conditions: tuple[Within, ...] = ()
    action: int = 0  # in place of the filter's usual one


def compile_filter(traps: Iterable[Trap], usual: int) -> bytes:
    """Linux tries it on every call number as it installs it, so short paths make a quick start."""
    machine = architecture()
    by_number: dict[int, list[Trap]] = {}
    for trap in dict.fromkeys(traps):
        others = by_number.setdefault(machine.numbers[trap.name], [])
        if not others or others[-1].conditions:
            while others and not trap.conditions and others[-1].action == trap.action:
                others.pop()
            others.append(trap)
    program = [
        _instruction(_LOAD, 0, 0, _ARCHITECTURE_AT),
        _instruction(_EQUAL, 1, 0, machine.audit),
        _instruction(_RETURN, 0, 0, usual),  # a 32-bit program, which the report must name
        _instruction(_LOAD, 0, 0, _NUMBER_AT),
    ]
    cases = [(number, _decide(by_number[number], usual)) for number in sorted(by_number)]
    return b"".join(program + _search(cases))


def _search(cases: list[tuple[int, list[bytes]]]) -> list[bytes]:
    if len(cases) > _FEW_CASES:
        half = len(cases) // 2
        lower = _search(cases[:half])
        fork = _instruction(_AT_LEAST, 0, 1, cases[half][0]), _instruction(_SKIP, 0, 0, len(lower))
        return [*fork, *lower, *_search(cases[half:])]
    program = []
    for number, decision in cases:
        program += [_instruction(_EQUAL, 0, len(decision), number), *decision]
    return [*program, _instruction(_RETURN, 0, 0, _ALLOW)]


def _decide(traps: list[Trap], usual: int) -> list[bytes]:
    """For one call. It is written from its end, so that each test knows how much to skip."""
    program = [_instruction(_RETURN, 0, 0, _ALLOW)] if traps[-1].conditions else []
    for trap in reversed(traps):
        rest = [_instruction(_RETURN, 0, 0, trap.action or usual)]
        for argument, lowest, highest, mask in trap.conditions:
            if lowest == highest:
                rest.insert(0, _instruction(_EQUAL, 0, len(rest), lowest))
            else:
                rest.insert(0, _instruction(_ABOVE, len(rest), 0, highest))
                rest.insert(0, _instruction(_AT_LEAST, 0, len(rest), lowest))
            if mask != _WORD:
                rest.insert(0, _instruction(_AND, 0, 0, mask))
            rest.insert(0, _instruction(_LOAD, 0, 0, _ARGUMENTS_AT + 8 * argument))
        program = rest + program
    return program


def header(program: bytes, address: int) -> bytes:
    return struct.pack("HP", len(program) // 8, address)


def install(call: Callable[..., int], header: object) -> int:
    """Filters a process and all its descendants, for good. Gives the listener's descriptor."""
    call("prctl", _NO_NEW_PRIVS, 1, 0, 0, 0)
    return call("seccomp", _SET_MODE_FILTER, _FLAGS, header)


def enable_sync_wakeup(listener: int) -> None:
    """Wakes program and listener on each other's core, since one waits while the other answers."""
    with suppress(OSError):  # before Linux 6.6
        fcntl.ioctl(listener, _SET_FLAGS, _SYNC_WAKE_UP)


def receive(listener: int) -> tuple[int, ...] | None:
    """The next call's ID, thread, flags, number, ABI, address and arguments.

    It waits for one. None if a signal came first, or if the thread has left meanwhile.
    """
    try:
        return _NOTIFICATION.unpack(fcntl.ioctl(listener, _RECV, _EMPTY))
    except (FileNotFoundError, InterruptedError):
        return None


def respond(listener: int, notice: int, value: int = 0, proceed: bool = False) -> None:
    """With `proceed`, the real kernel carries the call out."""
    try:  # noqa: SIM105 (suppress costs as much as the call)
        fcntl.ioctl(listener, _SEND, _response(notice, value, 0, proceed))
    except FileNotFoundError:
        pass  # the thread was killed


def is_waiting(listener: int, notice: int) -> bool:
    try:
        fcntl.ioctl(listener, _ID_VALID, struct.pack("Q", notice))
    except FileNotFoundError:
        return False
    return True


def add_descriptor(
    listener: int, notice: int, descriptor: int, cloexec: bool, number: int | None
) -> int:
    flags = 0 if number is None else _SETFD
    request = _descriptor(notice, flags, descriptor, number or 0, os.O_CLOEXEC if cloexec else 0)
    while True:
        with suppress(InterruptedError):  # by a signal of our own
            given: int = fcntl.ioctl(listener, _ADDFD, bytearray(request))
            return given
