"""Protection domains."""

from __future__ import annotations

import errno
from collections.abc import Sequence
from operator import index
from typing import TYPE_CHECKING, Any

from nodes.verbs.attributes import QpCaps
from nodes.verbs.memory import AccessDenied, Denial, Grant, MemoryRegion, check_rights
from nodes.verbs.memory.backing import BufferMemory, Memory
from nodes.verbs.memory.scatter import NO_MEMORY, Scatter
from nodes.verbs.memory.window import TAG_BITS, Binding, MemoryWindow
from nodes.verbs.qp import QueuePair
from nodes.verbs.queues.cq import CompletionQueue
from nodes.verbs.queues.srq import SharedReceiveQueue
from nodes.verbs.types import (
    Access,
    MwType,
    Number,
    QpType,
    Resource,
    Sge,
    VerbsError,
    check_range,
    invalid,
    member,
    size_within,
)

if TYPE_CHECKING:
    from nodes.verbs.device import Device

_LOCAL_WRITE = int(Access.LOCAL_WRITE)
_WRITING = int(Access.LOCAL_WRITE | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC)
_ZERO_BASED = int(Access.ZERO_BASED)


def _buffer_memory(buffer: Any) -> BufferMemory:
    try:
        view = memoryview(bytearray(buffer) if isinstance(buffer, int) else buffer)
        return BufferMemory(view.cast("B") if view.nbytes else memoryview(bytearray()))
    except (TypeError, ValueError) as error:
        raise invalid(f"cannot register this {type(buffer).__name__}: {error}") from None
    except (MemoryError, OverflowError):
        raise VerbsError(errno.ENOMEM, f"there is no room for {buffer} bytes") from None


class ProtectionDomain(Resource):
    """At the end of a `with` block, its QPs, SRQs, windows and regions go with it."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.children: dict[Resource, None] = {}
        self._regions = device.regions

    def __repr__(self) -> str:
        return "PD"

    def _begin(self, verb: str) -> None:
        self.device.begin(verb)
        if self not in self.device.resources:
            raise invalid(f"cannot {verb} in a PD that has been destroyed")

    def reg_mr(
        self,
        buffer: Any,
        access: Number = Access.LOCAL_WRITE,
        *,
        addr: Number | None = None,
        rkey: Number | None = None,
        invalidatable: object = False,
    ) -> MemoryRegion:
        """Registers a contiguous buffer, a Memory, or that many new zero bytes, with no copy."""
        self._begin("reg_mr")
        is_memory = type(buffer) is BufferMemory or isinstance(buffer, Memory)  # the first is quick
        memory: Memory = buffer if is_memory else _buffer_memory(buffer)
        check_rights(memory, access)
        device = self.device
        if memory.length > device.adapter.max_mr_size:
            raise invalid(f"{memory.length} bytes exceed adapter.max_mr_size")
        device.check_room("max_mr", len(self._regions))
        rights = int(access)
        if rights & _ZERO_BASED:
            addr = 0
        elif addr is None:
            addr = device.new_address(memory.length)
        else:
            check_range("addr", addr, 0, (1 << 64) - memory.length)
        key = self.device.new_key(rkey)
        region = MemoryRegion(self, memory, addr, key, rights, bool(invalidatable))
        device.lock(region)
        if device.buffers.active:
            memory.tell_of_writes(device.buffers.writing)
        self._regions[key] = region
        self.children[region] = None
        return region

    def deregister(self, region: MemoryRegion) -> None:
        """For `MemoryRegion.destroy`."""
        if self._regions.get(key := region.rkey) is region:
            del self._regions[key], self.children[region]
            self.device.unlock(region)
            region.memory.release()

    def alloc_mw(self, mw_type: MwType = MwType.TYPE_2) -> MemoryWindow:
        """A window, which grants nothing until a BIND_MW request binds it."""
        self._begin("alloc_mw")
        device, mw_type = self.device, member(MwType, mw_type)
        device.check_room("max_mw", len(device.windows))
        window = MemoryWindow(self, mw_type, device.new_window_key())
        device.windows[window.rkey >> TAG_BITS] = window
        self.children[window] = None
        return window

    def create_qp(
        self,
        send_cq: CompletionQueue,
        recv_cq: CompletionQueue | None = None,
        qp_type: QpType = QpType.RC,
        *,
        max_send_wr: Number | None = None,
        max_recv_wr: Number | None = None,
        max_send_sge: Number | None = None,
        max_recv_sge: Number | None = None,
        max_inline_data: Number | None = None,
        sq_sig_all: object = False,
        srq: SharedReceiveQueue | None = None,
        qp_num: Number | None = None,
    ) -> QueuePair:
        """A size that is not given is 128 requests, 4 entries or 64 inline bytes, if that fits."""
        self._begin("create_qp")
        adapter = self.device.adapter
        caps = QpCaps(
            size_within("max_send_wr", max_send_wr, 128, adapter.max_qp_wr),
            size_within("max_recv_wr", max_recv_wr, 128, adapter.max_qp_wr),
            size_within("max_send_sge", max_send_sge, 4, adapter.max_sge),
            size_within("max_recv_sge", max_recv_sge, 4, adapter.max_sge),
            size_within("max_inline_data", max_inline_data, 64, adapter.max_inline_data),
        )
        cqs = send_cq, recv_cq or send_cq
        if not all(isinstance(cq, CompletionQueue) for cq in cqs):
            raise invalid("send_cq and recv_cq must be CQs, from node.create_cq")
        for used in (*cqs, srq):
            if used and (used.device is not self.device or used.destroyed):
                raise invalid(f"{used} has been destroyed, or is another node's")
        self.device.check_room("max_qp", len(self.device.qps))
        return QueuePair(self, member(QpType, qp_type), *cqs, caps, bool(sq_sig_all), srq, qp_num)

    def create_srq(
        self, max_wr: Number | None = None, max_sge: Number | None = None
    ) -> SharedReceiveQueue:
        self._begin("create_srq")
        adapter = self.device.adapter
        max_wr = size_within("max_wr", max_wr, 128, adapter.max_srq_wr, least=1)
        max_sge = size_within("max_sge", max_sge, 4, adapter.max_srq_sge)
        self.device.check_room("max_srq", len(self.device.srqs))
        return SharedReceiveQueue(self, max_wr, max_sge)

    def destroy(self) -> None:
        if self.children:
            names = ", ".join(map(str, list(self.children)[:4]))
            raise VerbsError(errno.EBUSY, f"the PD still holds {names}; destroy them first")
        self.device.resources.pop(self, None)
        self.device.pds.discard(self)

    def __exit__(self, *error: object) -> None:
        for window in [child for child in self.children if isinstance(child, MemoryWindow)]:
            window.destroy()
        for child in reversed(list(self.children)):
            child.destroy()
        self.destroy()

    # For transports

    def _check(self, region: Grant | None, key: int, addr: int, length: int, right: int) -> Scatter:
        if region is None or not region.valid:
            denial = Denial.BAD_KEY
        elif region.pd is not self:
            denial = Denial.OTHER_PD
        elif not region.addr <= addr <= addr + length <= region.addr + region.length:
            denial = Denial.BOUNDS
        elif region.access & right != right:
            denial = Denial.RIGHTS
        else:
            memory, placement = region.memory, self.device.placement
            if memory.stale and not right & _WRITING:
                memory.reading(addr - region.origin, length, not right)
            found = Scatter(memory, addr - region.origin, length, (region,))
            return placement.reach(found, bool(right & _WRITING)) if placement else found
        raise AccessDenied(denial, key, addr, length)

    def remote(self, qp: QueuePair, rkey: int, addr: int, length: int, right: int) -> Scatter:
        """The memory that a QP's peer names. Raises AccessDenied; no bytes need no key."""
        if not length:
            return NO_MEMORY
        grant = self._regions.get(rkey) or self.device.grant(rkey)
        if type(grant) is Binding and grant.qp not in (None, qp):
            raise AccessDenied(Denial.OTHER_QP, rkey, addr, length)
        return self._check(grant, rkey, addr, length, right)

    def local(self, sg_list: Sequence[Sge], writable: bool) -> Scatter:
        """The memory that a work request names. Raises AccessDenied."""
        right = _LOCAL_WRITE if writable else 0
        if len(sg_list) != 1:
            parts = [self.local((sge,), writable) for sge in sg_list]
            return Scatter.joining(parts) if parts else NO_MEMORY
        sge = sg_list[0]
        if length := index(sge.length):  # or a float would fail only when it is sent
            key = index(sge.lkey)
            return self._check(self._regions.get(key), key, index(sge.addr), length, right)
        return NO_MEMORY

    def to_invalidate(self, qp: QueuePair, rkey: int) -> MemoryRegion | MemoryWindow:
        """Raises AccessDenied, with RIGHTS for a key of a kind that cannot be invalidated."""
        owner = self._regions.get(rkey) or self.device.window(rkey)
        if owner is None:
            raise AccessDenied(Denial.BAD_KEY, rkey)
        if owner.pd is not self:
            raise AccessDenied(Denial.OTHER_PD, rkey)
        if not owner.invalidatable:
            raise AccessDenied(Denial.RIGHTS, rkey)
        if isinstance(owner, MemoryRegion) and owner.windows:
            raise AccessDenied(Denial.HAS_WINDOWS, rkey)
        grant = self.device.grant(rkey)
        if type(grant) is Binding and grant.qp and grant.qp is not qp and not grant.qp.destroyed:
            raise AccessDenied(Denial.OTHER_QP, rkey)
        return owner
