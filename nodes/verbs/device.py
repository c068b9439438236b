"""The adapter as verbs see it: its tables of QPs and keys, and its asynchronous events."""

import errno
from collections import defaultdict
from collections.abc import Callable, Sized
from functools import partial
from itertools import count
from typing import Any, Literal

from msgspec.structs import asdict

from nodes.base.env import Env
from nodes.verbs.memory import Grant, MemoryRegion
from nodes.verbs.memory.window import TAG_BITS, MemoryWindow
from nodes.verbs.misuse.buffers import BufferWatch
from nodes.verbs.misuse.report import Misuses
from nodes.verbs.multicast import Attachments
from nodes.verbs.pd import ProtectionDomain
from nodes.verbs.placement import AnyOrder
from nodes.verbs.provider import NoFaults, Observer, Preemptor, Stack, VerbFaults
from nodes.verbs.qp import QueuePair
from nodes.verbs.queues.cq import CompletionQueue, Pollers
from nodes.verbs.queues.receive import FifoQueue, ReceiveQueue
from nodes.verbs.queues.srq import SharedReceiveQueue
from nodes.verbs.settings import AdapterSettings, DeviceAttr
from nodes.verbs.strict import Rule, Slots, Strictness
from nodes.verbs.types import (
    AsyncEvent,
    AsyncEventType,
    Number,
    RecvWR,
    Resource,
    VerbsError,
    WcStatus,
    WorkCompletion,
    check_range,
    invalid,
    malformed,
    size_within,
)
from wire.ib.opcodes import PSN_MASK

LOGGED_SUCCESSES = 1000
"""Later successful completions are only counted, since a log line costs as much as a message."""

_FIRST_QP_NUM = 0x11  # as on rxe
_FIRST_KEY = 0x100
_FIRST_ADDRESS = 0x7F00_0000_0000
_PAGE = 4096
_STATUSES = len(WcStatus)
_REPORTED_QPS = 1024

Count = Literal["max_pd", "max_mr", "max_mw", "max_cq", "max_qp", "max_srq"]


class Device:
    stack: Stack

    def __init__(
        self,
        env: Env,
        mtu: int,
        pollers: Callable[[str], Pollers],
        adapter: AdapterSettings | None = None,
    ) -> None:
        self.env = env
        self._logged_successes = env.log_limit("completion", LOGGED_SUCCESSES)
        self.mtu = mtu
        self.adapter = adapter or AdapterSettings()
        self.pds: set[ProtectionDomain] = set()
        self.cqs: set[CompletionQueue] = set()
        self.srqs: set[SharedReceiveQueue] = set()
        self.qps: dict[int, QueuePair] = {}
        self.groups = Attachments()
        self.regions: dict[int, MemoryRegion] = {}
        self.windows: dict[int, MemoryWindow] = {}  # by the index in their keys
        self.resources: dict[Resource, None] = {}  # PDs, CQs and CM ids
        self.on_event: Callable[[AsyncEvent], object] = lambda event: None
        """Gets each asynchronous event that no QP's own handler takes."""
        self.event_observers: list[Callable[[AsyncEvent], object]] = []  # told of every one
        self.port_active = True
        self.receive_queue: Callable[[int, int], ReceiveQueue] = FifoQueue
        self.strict: Strictness | None = None
        self.faults: VerbFaults | None = None
        self.misuses = Misuses(env)
        self.preemptor: Preemptor | None = None
        self.buffers = BufferWatch(self)
        self.placement: AnyOrder | None = None
        self._locked: dict[int, int] = defaultdict(int)  # bytes, by address space
        self.removed = False
        self.observers: list[Observer] = []
        self.state_observers: list[Callable[[QueuePair], None]] = []  # told of each new state
        self.completions = [0] * _STATUSES
        self._pollers = pollers
        self._retired: list[dict[str, Any]] = []
        self._retired_totals: dict[str, int] = {}
        self._next_qp_num = _FIRST_QP_NUM
        self._next_address = _FIRST_ADDRESS
        self._cq_numbers = count(1)
        self._rng = env.stream("keys")

    def alloc_pd(self) -> ProtectionDomain:
        self.begin("alloc_pd")
        self.check_room("max_pd", len(self.pds))
        pd = ProtectionDomain(self)
        self.pds.add(pd)
        self.resources[pd] = None
        return pd

    def create_cq(self, cqe: Number | None = None) -> CompletionQueue:
        self.begin("create_cq")
        cqe = size_within("cqe", cqe, 256, self.adapter.max_cqe, least=1)
        self.check_room("max_cq", len(self.cqs))
        number = next(self._cq_numbers)
        cq = CompletionQueue(self, cqe, number, self._pollers(f"a completion on CQ {number}"))
        self.cqs.add(cq)
        self.resources[cq] = None
        return cq

    def query(self) -> DeviceAttr:
        settings = asdict(self.adapter)
        return DeviceAttr(**{name: settings[name] for name in DeviceAttr.__struct_fields__})

    def check_room(self, limit: Count, existing: int) -> None:
        if existing >= (most := getattr(self.adapter, limit)):
            raise VerbsError(
                errno.ENOMEM, f"adapter.{limit} of {most} is reached; destroy one first"
            )

    def lock(self, region: MemoryRegion) -> None:
        """As in Linux, each region counts with its whole pages, even if another has them too."""
        if (most := self.adapter.memlock) is not None:
            space, size = _locks(region)
            if (locked := self._locked[space]) + size > most:
                why = f"{size} more bytes, with {locked} registered, exceed adapter.memlock"
                raise VerbsError(errno.ENOMEM, f"{why} of {most}")
            self._locked[space] += size

    def unlock(self, region: MemoryRegion) -> None:
        if self.adapter.memlock is not None:
            space, size = _locks(region)
            self._locked[space] -= size

    def begin(self, verb: str) -> None:
        """Starts every verb that a fault rule can make fail."""
        self.check_present()
        if self.faults:
            self.faults.verb(verb)

    def check_present(self) -> None:
        if self.removed:
            raise VerbsError(errno.EIO, "the device has been removed")

    def remove(self, why: str) -> None:
        """Flushes every QP. From now on verbs fail, apart from polling and destroying."""
        for qp in self.qps.values():
            if qp.refill:  # while receives that wait in a ring can still be taken in, to be flushed
                qp.refill()
        self.removed = True
        self.faults = self.faults or NoFaults()  # a post calls `begin` only if this is set
        self.raise_event(AsyncEventType.DEVICE_FATAL, None, why)
        for qp in list(self.qps.values()):
            qp.fail(why)
        for cq in sorted(self.cqs, key=lambda cq: cq.number):
            cq.wake()

    def new_qp_num(self, chosen: Number | None) -> int:
        if chosen is not None:
            check_range("qp_num", chosen, 2, PSN_MASK - 1)
            if chosen in self.qps:
                raise VerbsError(errno.EEXIST, f"QP {chosen:#x} exists already")
            return chosen
        while True:
            number = self._next_qp_num
            self._next_qp_num = number + 1 if number < PSN_MASK - 1 else _FIRST_QP_NUM
            if number not in self.qps:
                return number

    def new_key(self, chosen: Number | None) -> int:
        if chosen is not None:
            check_range("rkey", chosen, 0, 0xFFFFFFFF)
            if self._is_taken(chosen):
                raise VerbsError(errno.EEXIST, f"the key {chosen:#x} exists already")
            return chosen
        while True:
            key = self._rng.getrandbits(32) + _FIRST_KEY
            if key <= 0xFFFFFFFF and not self._is_taken(key):
                return key

    def _is_taken(self, key: int) -> bool:
        return key in self.regions or key >> TAG_BITS in self.windows

    def new_window_key(self) -> int:
        """One whose index no region has either, since binds may give it every tag."""
        while True:
            key = self.new_key(None)
            first = key >> TAG_BITS << TAG_BITS
            if self.regions.keys().isdisjoint(range(first, first + (1 << TAG_BITS))):
                return key

    def window(self, key: int) -> MemoryWindow | None:
        window = self.windows.get(key >> TAG_BITS)
        return window if window and window.rkey == key else None

    def grant(self, rkey: int) -> Grant | None:
        """What a remote key stands for, before any check."""
        window = self.window(rkey)
        return window.binding if window else self.regions.get(rkey)

    def new_address(self, length: int) -> int:
        """Made up rather than real, so that a seed gives the same packets every time."""
        address = self._next_address
        self._next_address += (length // _PAGE + 2) * _PAGE
        return address

    def admit_recv(
        self, owner: object, queue: Sized, slots: Slots, wr: RecvWR, size: int, sges: int
    ) -> RecvWR:
        """Checks a receive for a QP or an SRQ, and copies it so that the program may reuse it."""
        if self.faults:
            self.begin("post_recv")
        if len(queue) + slots.held >= size:
            why = f"the receive queue of {owner} is full at {size}"
            if self.strict and len(queue) < size:
                why += ": a receive keeps its slot until its completion is polled"
                why = self.strict.punish(Rule.RECEIVE_SLOTS, why)
            raise VerbsError(errno.ENOMEM, why)
        try:  # now, since the entries are not looked at again until a message comes
            slot = RecvWR(wr.wr_id, tuple(wr.sg_list))
            for sge in slot.sg_list:
                if sge.addr >> 64 or (sge.length | sge.lkey) >> 32:
                    raise invalid(f"a field of {sge} is negative or too large")
        except (AttributeError, TypeError) as error:
            raise malformed(RecvWR, error) from error
        if len(slot.sg_list) > sges:
            raise invalid(f"{len(slot.sg_list)} entries exceed the {sges} that {owner} takes")
        for observer in self.observers:
            observer.posted_recv(owner, slot)
        return slot

    def raise_event(
        self,
        event: AsyncEventType,
        element: object,
        why: str,
        handler: Callable[[AsyncEventType], object] | None = None,
    ) -> None:
        fields = {"element": str(element) if element else "port", "why": why}
        self.env.record("async", event.name, fields)
        if handler:
            self.env.soon(partial(handler, event))
        else:
            for observer in (self.on_event, *self.event_observers):
                observer(AsyncEvent(event, element))

    def count_completion(self, wc: WorkCompletion) -> None:
        status = int(wc.status)
        self.completions[status] += 1
        if status or self.completions[0] <= self._logged_successes:
            event = {
                "time_ns": self.env.now(), "node": self.env.name,
                "layer": "completion", "event": "completion",
                "status": status, "name": wc.status._name_, "opcode": wc.opcode._name_,
                "qp": wc.qp_num, "wr_id": wc.wr_id if isinstance(wc.wr_id, int) else repr(wc.wr_id),
                "byte_len": wc.byte_len,
            }  # fmt: skip
            self.env.emit(event)

    def retire(self, qp: QueuePair) -> None:
        del self.qps[qp.qp_num]
        _add_counters(self._retired_totals, qp)
        if len(self._retired) < _REPORTED_QPS:
            self._retired.append(_qp_report(qp))

    def qp_totals(self) -> dict[str, int]:
        """The counters of all QPs that there have been."""
        totals = dict(self._retired_totals)
        for qp in self.qps.values():
            _add_counters(totals, qp)
        return totals

    def qp_reports(self) -> list[dict[str, Any]]:
        return [*self._retired, *map(_qp_report, self.qps.values())][:_REPORTED_QPS]

    def leaks(self) -> list[str]:
        """What has been created and not destroyed."""
        keys = *self.regions.values(), *self.windows.values()
        return list(map(str, [*self.resources, *self.qps.values(), *keys]))


def _locks(region: MemoryRegion) -> tuple[int, int]:
    size = region.addr % _PAGE + region.length if region.length else 0
    return region.memory.place(0) >> 64, size + -size % _PAGE


def _counted(qp: QueuePair) -> list[tuple[str, int]]:
    """Reading a counter leaves a zero behind."""
    return [(name, value) for name, value in qp.counters.items() if value]


def _add_counters(totals: dict[str, int], qp: QueuePair) -> None:
    for name, value in _counted(qp):
        totals[name] = totals.get(name, 0) + value


def _qp_report(qp: QueuePair) -> dict[str, Any]:
    return {
        "qp": qp.qp_num,
        "type": qp.qp_type._name_,
        "counters": dict(sorted(_counted(qp))),
    }
