"""Keeps a stopped copy of a program that has started, so that later runs of a search fork it.

A start depends only on its key and on what it has looked at, so a fork is the process that an exec
would have given, but for its real ID. Two starts with different IDs show where that is stored.
"""

import os
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, NamedTuple

from nodes.host.node import Node
from nodes.kernel.linux import ptrace
from nodes.kernel.linux.copier import Copier
from nodes.kernel.linux.memory import mappings
from nodes.kernel.tracer.start.puppet import Puppet, kill
from nodes.verbs.memory import MemoryFault

_MOST_TEMPLATES, _MOST_SEEN, _MOST_MEMORY = 64, 1024, 256 << 20
Again = list[tuple[str, int, int]]
"""The calls whose effect a fork lacks."""


class Sighting(NamedTuple):
    pid: int
    where: tuple[int, int]  # the program counter and the stack pointer
    ids: frozenset[int]  # the addresses that held the process's ID
    is_in_register: bool  # like an address, it may be chance until it is seen twice
    again: Again | None = None  # once a start has been watched call by call


def sight(pid: int, copier: Copier) -> Sighting | None:
    """None if it cannot be forked."""
    regs, found, wanted = ptrace.registers(pid), set(), pid.to_bytes(4, "little")
    writable = [one for one in mappings(pid) if one.rights.startswith(b"rw")]
    if sorted(os.listdir(f"/proc/{pid}/fd")) != ["0", "1", "2"]:
        return None
    if sum(one.end - one.start for one in writable) > _MOST_MEMORY:
        return None
    try:
        for one in writable:
            memory, at = copier.read(pid, one.start, one.end - one.start), -1
            while (at := memory.find(wanted, at + 1)) >= 0:
                found.add(one.start + at)
    except MemoryFault:
        return None
    return Sighting(pid, (regs.rip, regs.rsp), frozenset(found), wanted in bytes(regs))


class Template(NamedTuple):
    puppet: Puppet
    listener: int  # of the filter that all its forks share
    sighting: Sighting
    inputs: dict[tuple[bytes, bool], Hashable]
    state: Any  # the lab's own, as the start left it

    def fork(self, streams: dict[int, int], copier: Copier) -> int:
        os.sched_setaffinity(self.puppet.pid, os.sched_getaffinity(0))
        child = self.puppet.fork()
        try:
            child.give(self.listener, streams)
            for name, first, second in self.sighting.again or ():
                child.call(name, first, second)
            for address in self.sighting.ids:
                copier.write(child.pid, address, child.pid.to_bytes(4, "little"))
            child.release()
        except BaseException:
            kill(child.pid)
            raise
        return child.pid


class Templates:
    """Those of one thread, since only a process's own tracer can move it."""

    def __init__(self) -> None:
        self.kept: dict[Hashable, Template] = {}
        self.seen: dict[Hashable, Sighting | None] = {}  # None if it is always to start afresh
        self.forks = 0
        self.trusted: set[str] = set()
        """The failures that a run with no fork has had too."""
        self.is_off = False

    @property
    def has_room(self) -> bool:
        return len(self.kept) < _MOST_TEMPLATES

    def note(self, key: Hashable, sighting: Sighting | None) -> None:
        self.seen[key] = sighting
        if len(self.seen) > _MOST_SEEN:
            del self.seen[next(iter(self.seen))]

    def drop(self, key: Hashable, for_good: bool) -> None:
        template = self.kept.pop(key)
        self.note(key, None if for_good else template.sighting)
        os.close(template.listener)
        with suppress(OSError, ptrace.Gone):
            kill(template.puppet.pid)

    def close(self) -> None:
        for key in list(self.kept):
            self.drop(key, for_good=False)

    def lend(self, node: Node) -> None:
        node.part(Lent).templates = None if self.is_off else self


class Lent:
    """A part of a node."""

    def __init__(self, node: Node) -> None:
        self.templates: Templates | None = None
