"""Memory windows: keys that a work request points at part of a region, and takes back."""

from __future__ import annotations

from operator import index
from typing import TYPE_CHECKING

from nodes.verbs.memory import Grant, MemoryRegion
from nodes.verbs.types import KNOWN_ACCESS, WRITING_ACCESS, Access, MwBind, MwType, Resource

if TYPE_CHECKING:
    from nodes.verbs.pd import ProtectionDomain
    from nodes.verbs.qp import QueuePair

TAG_BITS = 8  # a window's key is a fixed index, and below it a tag that each bind chooses
_TAG = (1 << TAG_BITS) - 1


class BindError(Exception):
    """Why a bind completes with MW_BIND_ERR."""


class Binding(Grant):
    """What one bind grants. Through a type 2 window, it grants it to one QP's peer alone."""

    __slots__ = ("qp", "region")

    def __init__(self, region: MemoryRegion, bind: MwBind, rkey: int, qp: QueuePair | None) -> None:
        start, length = index(bind.range.addr), index(bind.range.length)
        addr = 0 if bind.access & Access.ZERO_BASED else start
        super().__init__(region.pd, region.memory, addr, length, rkey, int(bind.access))
        self.origin = addr - (start - region.addr)
        self.region, self.qp = region, qp
        region.windows += 1

    def invalidate(self) -> None:
        if self.valid:
            self.valid = False
            self.region.windows -= 1


class MemoryWindow(Resource):
    """`rkey` is the key of the last bind that has been carried out."""

    def __init__(self, pd: ProtectionDomain, mw_type: MwType, rkey: int) -> None:
        self.pd = pd
        self.type = mw_type
        self.invalidatable = mw_type == MwType.TYPE_2
        self.rkey = self._issued = rkey
        self.binding: Binding | None = None

    def __repr__(self) -> str:
        return f"MW {self.rkey:#x}"

    @property
    def bound(self) -> bool:
        return bool(self.binding and self.binding.valid)

    def new_rkey(self) -> int:
        """The last key that it gave, with the tag raised by 1, as ibv_inc_rkey does."""
        self._issued = self._with_tag(self._issued + 1)
        return self._issued

    def _with_tag(self, key: int) -> int:
        return self.rkey & ~_TAG | key & _TAG

    def invalidate(self) -> None:
        if self.binding:
            self.binding.invalidate()
        self.binding = None

    def destroy(self) -> None:
        if self in self.pd.children:
            self.invalidate()
            del self.pd.device.windows[self.rkey >> TAG_BITS]
            del self.pd.children[self]

    def bind(self, qp: QueuePair, bind: MwBind, rkey: int) -> None:
        """For QPs. Raises BindError, having changed nothing."""
        if self.pd is not qp.pd:
            raise BindError(f"{self} belongs to another PD than {qp}")
        if int(bind.access) & ~KNOWN_ACCESS:
            raise BindError(f"access {bind.access:#x} has unknown flags")
        if self.type == MwType.TYPE_1:
            if bind.access & Access.ZERO_BASED:
                raise BindError("a window of type 1 cannot be ZERO_BASED")
        elif self.bound:
            raise BindError(f"{self} is of type 2 and still bound; invalidate it first")
        elif not bind.range.length:
            raise BindError("a window of type 2 cannot be bound to no bytes")
        region = self._region(bind) if bind.range.length else None
        self.invalidate()
        self.rkey = self._with_tag(rkey)
        if region:
            only = qp if self.type == MwType.TYPE_2 else None
            self.binding = Binding(region, bind, self.rkey, only)

    def _region(self, bind: MwBind) -> MemoryRegion:
        region = self.pd.device.regions.get(bind.range.lkey)
        if not (region and region.valid and region.pd is self.pd):
            raise BindError(f"no region of the PD has the key {bind.range.lkey:#x}")
        if not region.access & Access.MW_BIND:
            raise BindError(f"{region} lacks MW_BIND")
        if region.access & Access.ZERO_BASED:
            raise BindError(f"{region} is ZERO_BASED")
        if bind.access & WRITING_ACCESS and not region.access & Access.LOCAL_WRITE:
            raise BindError(f"the window is writable, but {region} lacks LOCAL_WRITE")
        if not region.holds(bind.range.addr, bind.range.length):
            raise BindError(f"the range is outside {region}")
        return region


def bind_window(qp: QueuePair, bind: MwBind, rkey: int) -> None:
    """Carries out a BIND_MW request. Raises BindError."""
    key = bind.window if isinstance(bind.window, int) else bind.window.rkey
    # libibverbs leaves a type 2 window's old tag in `mw->rkey`, and adapters go by the index.
    window = qp.device.windows.get(key >> TAG_BITS)
    if not window:
        raise BindError(f"no window has the key {key:#x}")
    window.bind(qp, bind, rkey)
