"""Registered memory: regions, and what their keys grant."""

from __future__ import annotations

import errno
from enum import Enum
from typing import TYPE_CHECKING

from nodes.verbs.memory.backing import BufferMemory, Memory
from nodes.verbs.types import (
    WRITING_ACCESS,
    Access,
    Resource,
    Sge,
    VerbsError,
    check_access,
    invalid,
)

if TYPE_CHECKING:
    from nodes.verbs.pd import ProtectionDomain

# Plain numbers, since each operation on a flag costs several calls.
_LOCAL_WRITE, _WRITING = int(Access.LOCAL_WRITE), int(WRITING_ACCESS)


class Denial(Enum):
    BAD_KEY = "no region has that key"
    OTHER_PD = "the region belongs to another protection domain"
    OTHER_QP = "the window is bound to another QP"
    BOUNDS = "the range is outside the region"
    RIGHTS = "the region's access rights forbid it"
    HAS_WINDOWS = "a window is bound to the region"


class AccessDenied(Exception):
    def __init__(self, denial: Denial, key: int, address: int = 0, length: int = 0) -> None:
        super().__init__(f"key {key:#x}, {length} bytes at {address:#x}: {denial.value}")
        self.denial = denial


class MemoryFault(Exception):
    """A copy has failed, perhaps midway, as when a program has unmapped its pages."""


class Grant:
    """What a key stands for: a range of addresses in some memory, and rights to it."""

    __slots__ = ("access", "addr", "length", "memory", "origin", "pd", "rkey", "valid")

    def __init__(
        self, pd: ProtectionDomain, memory: Memory, addr: int, length: int, rkey: int, access: int
    ) -> None:
        self.pd = pd
        self.memory = memory
        self.addr = self.origin = addr  # `origin` is the address of the memory's first byte
        self.length = length
        self.rkey = rkey
        self.access = access
        self.valid = True

    def holds(self, addr: int, length: int) -> bool:
        return self.addr <= addr <= addr + length <= self.addr + self.length

    def invalidate(self) -> None:
        self.valid = False


def check_rights(memory: Memory | None, access: int) -> None:
    check_access(access)
    if (access := int(access)) & _LOCAL_WRITE:
        if isinstance(memory, BufferMemory) and memory.view.readonly:
            raise VerbsError(errno.EFAULT, "the buffer is read-only; give a bytearray")
    elif access & _WRITING:
        raise invalid("REMOTE_WRITE and REMOTE_ATOMIC need LOCAL_WRITE as well")


class MemoryRegion(Grant, Resource):
    """Memory that is registered at a virtual address."""

    __slots__ = ("invalidatable", "lkey", "windows")

    def __init__(
        self,
        pd: ProtectionDomain,
        memory: Memory,
        addr: int,
        key: int,
        access: int,
        invalidatable: bool,
    ) -> None:
        Grant.__init__(self, pd, memory, addr, memory.length, key, access)
        self.lkey = key
        self.invalidatable = invalidatable
        self.windows = 0  # how many are bound to it

    def __repr__(self) -> str:
        return f"MR {self.rkey:#x}"

    @property
    def view(self) -> memoryview:
        """The bytes of the buffer that was registered."""
        if not isinstance(self.memory, BufferMemory):
            raise invalid(f"{self} is not a buffer of this process, so it has no view")
        return self.memory.view

    def sge(self, offset: int = 0, length: int | None = None) -> Sge:
        """A scatter/gather entry for part of the region; by default, for the rest of it."""
        if length is None:
            length = self.length - offset
        if offset < 0 or length < 0 or offset + length > self.length:
            raise invalid(f"{length} bytes at offset {offset} do not fit {self} of {self.length}")
        return Sge(self.addr + offset, length, self.lkey)

    def rereg(self, *, pd: ProtectionDomain | None = None, access: int | None = None) -> None:
        """ibv_rereg_mr, for the PD and the rights. The keys stay as they are."""
        device = self.pd.device
        device.begin("rereg_mr")
        if device.regions.get(self.rkey) is not self:
            raise invalid(f"{self} has been deregistered")
        self._check_unbound()
        if pd is not None and pd not in device.resources:
            raise invalid("the PD has been destroyed, or is another node's")
        if access is not None:
            check_rights(self.memory, access)
            if (access ^ self.access) & Access.ZERO_BASED:
                raise invalid("ZERO_BASED cannot be changed")
            self.access = int(access)
        if pd is not None:
            del self.pd.children[self]
            self.pd, pd.children[self] = pd, None

    def _check_unbound(self) -> None:
        if self.windows:
            why = f"a window is bound to {self}; invalidate or destroy the window first"
            raise VerbsError(errno.EBUSY, why)

    def destroy(self) -> None:
        self._check_unbound()
        self.valid = False
        self.pd.deregister(self)
