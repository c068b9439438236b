"""Checks WRITEs, READs and atomics by watching the memory that they aim at.

Engines are synchronous, so what changes while a node takes in packets is the engine's doing, and
what changes in between is the program's. An access that races with either is not judged.
"""

import sys
from collections.abc import Callable

from zlib_ng.zlib_ng import crc32

from nodes.host.node import Node
from nodes.verbs.device import Device
from nodes.verbs.memory import MemoryFault
from nodes.verbs.memory.scatter import Scatter
from nodes.verbs.misuse.callers import Caller
from nodes.verbs.queues.send import SendWqe
from nodes.verbs.types import Opcode

MOST_WATCHED = 256
OUT_OF_REACH = -1  # in place of a digest or a value
_WRITES = {Opcode.RDMA_WRITE, Opcode.RDMA_WRITE_WITH_IMM, Opcode.ATOMIC_WRITE}


def digest(memory: Scatter) -> int:
    try:
        return crc32(memory.read(0, memory.length))
    except MemoryFault:
        return OUT_OF_REACH


def _value(memory: Scatter) -> int:
    try:
        return int.from_bytes(memory.read(0, 8), sys.byteorder)
    except MemoryFault:
        return OUT_OF_REACH


class Access:
    def __init__(self, wqe: SendWqe, origin: Caller | None, target: Scatter) -> None:
        self.wqe, self.origin, self.target = wqe, origin, target
        self.writes, self.reads = wqe.wr.opcode in _WRITES, wqe.wr.opcode == Opcode.RDMA_READ
        self.source = digest(wqe.memory)  # of what a WRITE carries
        self.seen = self.look()  # the target when last looked at: an atomic's value, or a digest
        self.landed = self.writes and self.seen == self.source
        self.racy = False
        self.original: int | None = None  # the value that an atomic changed

    def look(self) -> int:
        return digest(self.target) if self.writes or self.reads else _value(self.target)

    def overlaps(self, other: "Access") -> bool:
        return (
            -self.target.length < self.target.place() - other.target.place() < other.target.length
        )


class MemoryWatch:
    """Looks before and after a node's stack takes in packets."""

    def __init__(self, node: Node, complain: Callable[[str, Caller | None], None]) -> None:
        self._device: Device = node.device
        self._name = node.name
        self._note = complain
        self._accesses: list[Access] = []
        self._swamped = bool(node.device.placement)  # whose bytes land between packets too
        node.port.observers.append(self)

    def before_receive(self) -> None:
        for access in self._accesses:
            self._note_program(access)

    def after_receive(self) -> None:
        for access in self._accesses:
            self._note_engine(access)

    def begin(self, wqe: SendWqe, origin: Caller | None) -> Access | None:
        """None for a request that moves no byte, or that the peer should refuse."""
        grant, addr, length = self._device.grant(wqe.wr.rkey), wqe.wr.remote_addr, wqe.memory.length
        if self._swamped or not (grant and length and grant.holds(addr, length)):
            return None
        target = Scatter(grant.memory, addr - grant.origin, length, ())
        access = Access(wqe, origin, target)
        self._swamped = len(self._accesses) >= MOST_WATCHED
        for other in self._accesses:
            if self._swamped or access.overlaps(other):
                access.racy |= self._swamped or not other.reads
                other.racy |= self._swamped or not access.reads
        self._accesses.append(access)
        return access

    def _note_program(self, access: Access) -> None:
        if not access.racy and (now := access.look()) != access.seen:
            access.seen = now
            access.racy = not access.landed

    def _note_engine(self, access: Access) -> None:
        if access.racy or (now := access.look()) == access.seen:
            return
        before, access.seen = access.seen, now
        if access.reads:
            access.racy = True
        elif access.landed and not (access.writes and now != access.source):
            self._complain(access, "was carried out twice")
        elif access.writes:
            access.landed = access.landed or now == access.source
        else:
            access.landed, access.original = True, before

    def confirm(self, access: Access) -> None:
        """Something has told a program that this access is done."""
        self._accesses.remove(access)
        memory = access.wqe.memory
        if access.writes:
            if not (access.racy or access.landed or access.look() == access.source):
                self._complain(access, "counts as done, but its data is not there")
            return
        self._note_program(access)
        if access.racy:
            return
        if access.reads:
            if digest(memory) != access.seen:
                self._complain(access, "brought back other data than is there")
            return
        original = access.seen if access.original is None else access.original
        if _value(memory) != original:
            self._complain(access, "brought back another value than it found")

    def abandon(self, access: Access) -> None:
        """It has failed, but its packets may still land, so it stays in the way of others."""
        access.racy = True

    def retire(self) -> None:
        """The node has restarted, so what its peers still send lands in other memory."""
        self._swamped = True
        for access in self._accesses:
            access.racy = True

    def _complain(self, access: Access, why: str) -> None:
        what = f"{Opcode(access.wqe.wr.opcode).name} of {access.target.length} bytes"
        self._note(f"{what} at {self._name} {why}", access.origin)
