"""Tells a thread that spins on memory from one that computes, by stepping through its loop.

A spinning thread comes back to exactly the state that it had, or differs only in a count of its
spins. One that computes does neither.
"""

import ctypes
import re
import struct
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from nodes.base.progress import note_progress
from nodes.kernel.linux import procfs, ptrace
from nodes.kernel.tracer.tracee import Tracee
from nodes.verbs.memory import MemoryFault

_STACK = 512  # bytes around the stack pointer, where unoptimised code keeps its counters
_FLOATING, _PAUSE = 512, b"\xf3\x90"
_BRANCH = re.compile(rb"[\x70-\x7f]|\x0f[\x80-\x8f]")  # a conditional one
# An instruction's prefixes and opcode, and then its ModRM and SIB bytes. Not a jump or a nop.
_OPERAND = re.compile(rb"(?s)[\x66\xf2\xf3\x40-\x4f]*+(?![\xe9\xeb]|\x0f\x1f)\x0f?+.(..)")
_CHANGE = re.compile(
    rb"(?s)(\x64)?\xf0?([\x40-\x4f])?(?:[\x01\x29\x83\x89\xff]|\x0f\xc1)([\0-\xbf])(.{5})"
)
_BASES = "rax rcx rdx rbx rsp rbp rsi rdi r8 r9 r10 r11 r12 r13 r14 r15".split()  # noqa: SIM905
_LEAST_POINTER = 1 << 40
_MOST_COUNTERS, _LARGEST_STEP, _ROUNDS = 3, 16, 3


class Loop(NamedTuple):
    closed: bool  # it came back to the very same state, so only a change in memory ends it
    places: frozenset[int]  # the addresses of its instructions
    state: bytes  # in which the thread has been left
    length: int  # in instructions
    walks: bool = False  # through memory, by a pointer


class Stopped(Exception):
    """The thread has left its loop for a stop of another kind."""

    def __init__(self, status: int) -> None:
        self.status = status


def _state(thread: Tracee) -> tuple[int, bytes]:
    regs, stack = ptrace.registers(thread.tid), bytes(_STACK)
    ptrace.request(ptrace.GETFPREGS, thread.tid, floating := ctypes.create_string_buffer(_FLOATING))
    with suppress(MemoryFault):
        stack = thread.scheduler.copier.read(thread.tid, regs.rsp - _STACK // 4, _STACK)
    regs.orig_rax = regs.eflags = 0  # these also say how the thread came to stop
    return regs.rip, bytes(regs) + floating.raw + stack


def step(thread: Tracee) -> None:
    ptrace.request(ptrace.SINGLESTEP, thread.tid)
    # On a busy machine one step may outlast a tick.
    while (status := ptrace.wait(thread.tid)) is None and procfs.state(thread.tid) != b"S":
        note_progress()
    if status is None:
        ptrace.request(ptrace.INTERRUPT, thread.tid)  # it has gone to sleep in a call
        while (status := ptrace.wait(thread.tid)) is None:
            pass
        status = thread.use_up_interrupt(status)
    if status != ptrace.STEPPED:
        raise Stopped(status)


def follow(thread: Tracee, most: int) -> Loop | None:
    """Steps a stopped thread through at most `most` instructions. Raises Stopped."""
    path: list[tuple[int, bytes]] = []
    seen: dict[bytes, int] = {}
    step(thread)  # just after a call, the first step stops before any instruction
    for _ in range(most):
        place, state = _state(thread)
        if state in seen:
            cycle = path[seen[state] :]
            # Where it was interrupted is chance, so it is always left at the same place.
            for _ in range(cycle.index(first := min(cycle))):
                step(thread)
            return Loop(True, frozenset(at for at, _ in cycle), first[1], len(cycle))
        seen[state] = len(path)
        path.append((place, state))
        step(thread)
    return _counting(path)


def _code(thread: Tracee, loop: Loop) -> list[bytes]:
    with suppress(MemoryFault):
        return [thread.scheduler.copier.read(thread.tid, at, 8) for at in loop.places]
    return []


def pauses(thread: Tracee, loop: Loop) -> bool:
    """Whether it has the instruction that is made for spinning, which no computation has."""
    return any(code.startswith(_PAUSE) for code in _code(thread, loop))


def is_bounded_wait(thread: Tracee, loop: Loop) -> bool:
    """It has a way out beside its count, and stays at one place in memory."""
    code = _code(thread, loop)
    others = [instruction for instruction in code if not _BRANCH.match(instruction)]
    return len(code) - len(others) > 1 and not (loop.walks or any(map(_is_indexed, others)))


def counts_in_memory(thread: Tracee, loop: Loop) -> bool:
    """Steps a closed loop through a round to find the words it writes, and another to compare."""
    read, named = partial(thread.scheduler.copier.read_some, thread.tid), set()
    for _ in range(loop.length):
        regs = ptrace.registers(thread.tid)
        named.add(_operand(read(regs.rip, 16), regs))
        step(thread)
    before = {address: read(address, 8) for address in named - {0}}
    for _ in range(loop.length if before else 0):
        step(thread)
    return any(read(address, 8) != word for address, word in before.items())


def _operand(code: bytes, regs: ptrace.Registers) -> int:
    """The address that an addition, an increment or a store has as a register and an offset."""
    if not (found := _CHANGE.match(code)):
        return 0
    in_thread, rex, (modrm,), rest = found.groups(b"\0")
    mode, base = divmod(modrm & 0xC7, 64)
    if base == 4:  # a SIB byte follows
        base, rest = rest[0] & 7, rest[1:]
    size = 4 if (mode, base) == (0, 5) else (0, 1, 4)[mode]
    start = getattr(regs, _BASES[(rex[0] & 1) << 3 | base])
    if (mode, base) == (0, 5):  # from the instruction's end, give or take an immediate byte
        start = 0 if modrm & 7 == 4 else regs.rip + found.start(4) + size
    start += regs.fs_base if in_thread == b"\x64" else 0
    return int(start + int.from_bytes(rest[:size], "little", signed=True)) % (1 << 64)


def _is_indexed(instruction: bytes) -> bool:
    modrm, sib = found[1] if (found := _OPERAND.match(instruction)) else (0, 0)
    return modrm < 0xC0 and modrm & 7 == 4 and sib >> 3 & 7 != 4


def _counting(path: list[tuple[int, bytes]]) -> Loop | None:
    visits = [index for index, (place, _) in enumerate(path) if place == path[-1][0]]
    if len(visits) <= _ROUNDS:
        return None
    states = [struct.unpack(f"{len(path[0][1]) // 4}i", path[at][1]) for at in visits[-_ROUNDS:]]
    first, second = (
        [
            after - before
            for before, after in zip(*states[n : n + 2], strict=True)
            if after != before
        ]
        for n in (0, 1)
    )
    if first != second or len(first) > _MOST_COUNTERS or any(abs(n) > _LARGEST_STEP for n in first):
        return None
    cycle = path[visits[-2] : visits[-1]]
    walks = any(
        old != new and _LEAST_POINTER <= new < _LEAST_POINTER << 7
        for (_, before), (_, after) in zip(path[visits[-3] :], cycle, strict=False)
        for old, new in zip(memoryview(before).cast("Q"), memoryview(after).cast("Q"), strict=True)
    )
    return Loop(False, frozenset(place for place, _ in cycle), b"", len(cycle), walks)
