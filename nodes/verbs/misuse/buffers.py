"""The check `buffer-in-use`: a program changes or unmaps a buffer that the adapter still owns.

A buffer's digest is taken at its post, and compared once, at the last moment at which a change can
only be the program's mistake. That is just before the adapter writes there, or before the program
can learn that the request is done. A request that fails or is discarded is never judged.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from operator import index
from typing import TYPE_CHECKING

from zlib_ng.zlib_ng import crc32

from nodes.verbs.memory import MemoryFault
from nodes.verbs.memory.backing import Memory
from nodes.verbs.misuse.callers import Caller
from nodes.verbs.misuse.intervals import Entry, Intervals
from nodes.verbs.misuse.report import Origin
from nodes.verbs.types import (
    GRH_SIZE,
    Opcode,
    QpType,
    RecvWR,
    SendWR,
    Sge,
    WcOpcode,
    WcStatus,
    WorkCompletion,
)

if TYPE_CHECKING:
    from nodes.verbs.device import Device
    from nodes.verbs.qp import QueuePair
    from nodes.verbs.queues.send import SendWqe

# Where speed matters, a device watches only so many requests and bytes.
_REQUESTS = 1000
_BYTES = 32 << 20
_TOO_FEW = 64 << 10  # to go on for, once a request has not fitted
_LARGEST = 16 << 20
_INLINE_KEPT = 16
_MOST_RECEIVES = 512  # that are watched at once; UCX posts thousands as it starts
# UCX's receives run on into the header of the next, which it changes. No message gets that far.
_SLACK, _LARGE = 256, 2048

_Request = SendWR | RecvWR
_Part = tuple[Memory, int, int]  # with an offset and a length


class _Loan:
    """The buffer of one request."""

    def __init__(
        self,
        watch: BufferWatch,
        owner: object,
        wr: _Request,
        parts: list[_Part],
        wqe: SendWqe | None,
    ) -> None:
        self.watch, self.parts = watch, parts
        self.owner = owner  # its QP or SRQ
        self.wr = wr
        self.address = wr.sg_list[0].addr  # a program may change its list
        self.wqe = wqe  # a receive has none
        self.origin: Origin | None = None
        self.digest: int | None = None
        self.entries: Sequence[Entry[_Loan]] = ()  # none once it is no longer watched
        self.unmapped: Origin | None = None
        self.skipped = 0  # bytes before its first part
        self.slack = b""  # the end of a large receive, which the digest leaves out
        self.spoilt_from: int | None = None  # a message that is longer meets a change there
        self.harmless_at: int | None = None  # it reached the peer, after so many retransmissions

    @property
    def name(self) -> str:
        return Opcode(self.wqe.wr.opcode).name if self.wqe else "receive"

    def contents(self) -> Iterator[bytes]:
        for memory, offset, length in self.parts:
            yield bytes(memory.read(offset, length))


def _end(parts: list[_Part]) -> bytes:
    memory, offset, length = parts[-1]
    with suppress(MemoryFault):
        return bytes(memory.read(offset + length - _SLACK, _SLACK))
    return b""


def _digest(parts: list[_Part], slack: int) -> int | None:
    digest, (last, start, size) = 0, parts[-1]
    try:
        for memory, offset, length in (*parts[:-1], (last, start, size - slack)):
            digest = crc32(memory.read(offset, length), digest)
    except MemoryFault:
        return None
    return digest


def _ranges(parts: list[_Part]) -> list[tuple[int, int]]:
    return [(start := memory.place(offset), start + length) for memory, offset, length in parts]


class _Posted:
    """The receives that have one and the same buffer."""

    def __init__(self, entries: list[Entry[None]], loan: _Loan) -> None:
        self.entries, self.loan, self.count = entries, loan, 1


class BufferWatch:
    """One device's, whose observer it is."""

    def __init__(self, device: Device) -> None:
        self.active = False
        self.thorough = False
        """Whether it watches every request."""
        self.locate: Callable[[], Origin] = Caller
        """Says who is posting. The kernel sets it while it posts for a command."""
        self.stale_regions = 0
        """While there are any, a post may have to be located even if nothing is watched."""
        self.neighbours: Mapping[str, Device] = {}
        """By address, the lab's devices that are in this process."""
        self._device = device
        self._requests, self._bytes, self._written = _REQUESTS, _BYTES, 0
        self._clear()

    def _clear(self) -> None:
        self._watched: Intervals[_Loan] = Intervals()
        self._sends: dict[SendWqe, _Loan] = {}
        self._receives: dict[tuple[object, Sequence[Sge]], _Posted] = {}
        self._surplus: dict[tuple[object, Sequence[Sge]], list[RecvWR]] = {}  # beyond the most
        self._receiving: Intervals[None] = Intervals()
        self._inline: deque[bytes] = deque(maxlen=_INLINE_KEPT)
        self._travelling: dict[QueuePair, deque[_Loan]] = {}  # the sends of ours
        self._coming: dict[QueuePair, deque[_Loan]] = {}  # and those of our peers
        self._hearing = False

    def start(self) -> None:
        if not self.active and self._device.misuses.wants("buffer-in-use"):
            self.active = True
            self._device.observers = [*self._device.observers, self]
            for region in self._device.regions.values():
                region.memory.tell_of_writes(self.writing)

    def _spend(self, requests: int = 1) -> None:
        self._requests -= requests
        if self._requests < 0 and not self.thorough:
            self.active, device = False, self._device
            device.observers = [other for other in device.observers if other is not self]
            for region in device.regions.values():
                region.memory.tell_of_writes(None)
            for loan in self._sends.values():
                loan.entries = ()
            self._clear()

    # Posts

    def _parts(self, wr: _Request) -> list[_Part]:
        """None, unless all can be watched."""
        parts = []
        for sge in wr.sg_list:
            if sge.length:
                region = self._device.regions.get(index(sge.lkey))
                if not (region and region.memory.watchable):
                    return []
                if not region.holds(addr := index(sge.addr), length := index(sge.length)):
                    return []
                parts.append((region.memory, addr - region.origin, length))
        return parts

    def _watch(self, loan: _Loan, ranges: list[tuple[int, int]]) -> None:
        size, loan.origin = sum([end - start for start, end in ranges]), self.locate()
        if size <= _LARGEST and (self.thorough or size <= self._bytes):
            self._bytes -= size
            if not loan.wqe and loan.parts[-1][2] >= _LARGE:
                loan.slack = _end(loan.parts)
            loan.digest = _digest(loan.parts, len(loan.slack))
            loan.entries = [self._watched.add(start, end, loan) for start, end in ranges]
        elif self._bytes < _TOO_FEW:
            self._requests = 0

    def _release(self, loan: _Loan) -> None:
        for entry in loan.entries:
            self._watched.remove(entry)
        loan.entries = ()

    def _share(self, ranges: list[tuple[int, int]]) -> None:
        """A receive's buffer that serves another request too is the program's to fill."""
        for start, end in ranges:
            for entry in self._watched.overlapping(start, end):
                if not entry[3].wqe:
                    self._release(entry[3])

    def posted_send(self, qp: QueuePair, wqe: SendWqe) -> None:
        if not wqe.memory.regions:  # inline data has been copied
            if wqe.memory.length and not (wqe.fetches or wqe.status):
                self._inline.append(bytes(wqe.memory.read(0, wqe.memory.length)))
        elif parts := self._parts(wqe.wr):
            loan = _Loan(self, qp, wqe.wr, parts, wqe)
            self._share(ranges := _ranges(parts))
            self._watch(loan, ranges)
            self._sends[wqe] = loan
            if not wqe.fetches:
                self._travelling.setdefault(qp, deque()).append(loan)
                if (peer := self._peer(qp)) and peer.device.buffers.active:
                    peer.device.buffers._coming.setdefault(qp, deque()).append(loan)
        self._spend()

    def posted_recv(self, owner: object, slot: RecvWR) -> None:
        has_room = len(self._receives) + len(self._surplus) < _MOST_RECEIVES
        if has_room and self._surplus:  # what is watched from now on must be checked against them
            surplus, self._surplus = self._surplus, {}
            for (other, _), slots in surplus.items():
                for earlier in slots:
                    self._enter(other, earlier, False)
        if has_room or (owner, slot.sg_list) in self._receives:
            self._enter(owner, slot, True)
        else:
            self._surplus.setdefault((owner, slot.sg_list), []).append(slot)
            if self._watched:
                self._share(_ranges(self._parts(slot)))

    def _enter(self, owner: object, slot: RecvWR, watch: bool) -> None:
        if posted := self._receives.get((owner, slot.sg_list)):
            posted.count += 1
            self._release(posted.loan)
        elif parts := self._parts(slot):
            loan = _Loan(self, owner, slot, parts, None)
            # Datagrams often share one place for their GRHs, and nothing else.
            if len(parts) > 1 and parts[0][2] == GRH_SIZE and self._takes_datagrams(owner):
                loan.skipped, loan.address = parts.pop(0)[2], slot.sg_list[1].addr
            ranges = _ranges(parts)
            if any(self._receiving.overlapping(*span) for span in ranges):
                self._share(ranges)
            elif watch:
                self._watch(loan, ranges)
            entries = [self._receiving.add(start, end, None) for start, end in ranges]
            self._receives[owner, slot.sg_list] = _Posted(entries, loan)

    def _takes_datagrams(self, owner: object) -> bool:
        qps = self._device.qps.values()
        return any(qp.qp_type is QpType.UD and owner in (qp, qp.srq) for qp in qps)

    # Ends

    def completed_send(self, qp: QueuePair, wqe: SendWqe, status: WcStatus) -> None:
        if loan := self._sends.pop(wqe, None):
            if not status:
                self._judge(loan)
            self._release(loan)
            peer = self._peer(qp)
            for queues in (self._travelling, peer.device.buffers._coming if peer else {}):
                if (queue := queues.get(qp)) and queue[0] is loan:
                    queue.popleft()

    def completed_recv(self, qp: QueuePair, slot: RecvWR, wc: WorkCompletion) -> None:
        if posted := self._receives.get(key := (qp.srq or qp, tuple(slot.sg_list))):
            posted.count -= 1
            filled = wc.byte_len if wc.opcode is WcOpcode.RECV and not wc.status else 0
            filled -= posted.loan.skipped
            if (spoilt := posted.loan.spoilt_from) is not None and filled > spoilt:
                self._report(posted.loan)
            if not posted.count:
                self._forget(key)
        elif slots := self._surplus.get(key):
            slots.pop()
            if not slots:
                del self._surplus[key]
        if not wc.status:
            self._hear()
            self._spend()

    def _forget(self, key: tuple[object, Sequence[Sge]]) -> None:
        posted = self._receives.pop(key)
        self._release(posted.loan)
        for entry in posted.entries:
            self._receiving.remove(entry)

    def reset(self, owner: object) -> None:
        for wqe in [wqe for wqe, loan in self._sends.items() if loan.owner is owner]:
            self._release(self._sends.pop(wqe))
        for key in [key for key in self._receives if key[0] is owner]:
            self._forget(key)
        for key in [key for key in self._surplus if key[0] is owner]:
            del self._surplus[key]

    # What happens to memory

    def writing(self, memory: Memory, offset: int, length: int, last: bool = True) -> None:
        """The adapter is about to write there. Only the `last` packet completes an arrival."""
        if self._watched:
            start = memory.place(offset)
            for *_, loan in self._watched.overlapping(start, start + length):
                self._judge(loan)
                self._release(loan)
        if last:
            self._hear()
        elif self._travelling:
            self._answered()
        self._written += length
        if self._written > _BYTES and self.active:  # the target of WRITEs may never post again
            self._spend(_REQUESTS)

    def unmapping(self, start: int, end: int, origin: Origin) -> None:
        for *_, loan in self._watched.overlapping(start, end):
            loan.unmapped = loan.unmapped or origin

    def poster_of(self, memory: Memory, offset: int) -> tuple[str, Origin] | None:
        """The name and the origin of a request that has those bytes as its buffer or its target."""
        for loan in (*self._sends.values(), *(posted.loan for posted in self._receives.values())):
            aimed_at = loan.wqe and self._device.grant(loan.wqe.wr.rkey)
            holds = (m is memory and at <= offset < at + length for m, at, length in loan.parts)
            if loan.origin and ((aimed_at and aimed_at.memory is memory) or any(holds)):
                return loan.name, loan.origin
        return None

    # An answer shows that a send is done, even while its ACK is missing

    def _peer(self, qp: QueuePair) -> QueuePair | None:
        device = self.neighbours.get(qp.attr.ah.address) if qp.has_peer and qp.attr.ah else None
        return device.qps.get(qp.attr.dest_qp_num) if device else None

    def _hear(self) -> None:
        if not self.neighbours:
            self._heard()
        elif not self._hearing and (self._travelling or self._coming):
            self._hearing = True
            self._device.env.soon(self.catch_up)  # once the responder has counted the packet

    def catch_up(self) -> None:
        """Must come before a thread that runs in the very nanosecond of an arrival."""
        if self._hearing:
            self._heard()

    def _heard(self) -> None:
        self._hearing = False
        self._answered()
        for qp, loan in self._arrivals(self._coming):  # which our program may tell of, as by TCP
            loan.watch._judge(loan)
            loan.harmless_at = qp.counters["retransmitted_psns"]

    def _answered(self) -> None:
        for _, loan in self._arrivals(self._travelling):
            self._judge(loan)
            self._release(loan)

    def _arrivals(self, queues: dict[QueuePair, deque[_Loan]]) -> Iterator[tuple[QueuePair, _Loan]]:
        """Takes out the sends that may have reached their peer."""
        for qp, queue in list(queues.items()):
            peer = self._peer(qp)
            awaits = getattr(peer.transport, "awaits", None) if peer else None
            while queue:
                if (loan := queue[0]).entries and awaits and loan.wqe and awaits(loan.wqe.end - 1):
                    break
                yield qp, queue.popleft()
            else:
                del queues[qp]

    # The verdict

    def _judge(self, loan: _Loan) -> None:
        if not loan.entries or loan.digest is None:
            return
        counters = getattr(loan.owner, "counters", None)
        if counters is not None and loan.harmless_at == counters["retransmitted_psns"]:
            return
        if not loan.unmapped:
            if _digest(loan.parts, len(loan.slack)) in (loan.digest, None):
                if loan.slack and (end := _end(loan.parts)) and end != loan.slack:
                    same = next(n for n, byte in enumerate(end) if byte != loan.slack[n])
                    loan.spoilt_from = sum(length for *_, length in loan.parts) - _SLACK + same
                return
            # Inline data does not say where it was taken from.
            if not loan.wqe and any(
                one in part for part in loan.contents() for one in self._inline
            ):
                return
        self._release(loan)
        if loan.wqe:
            self._report(loan)
        else:  # the write may be another request's, and the receive never be filled
            loan.spoilt_from = 0

    def _report(self, loan: _Loan) -> None:
        if self._device.misuses.wants("buffer-in-use"):
            size = sum(length for *_, length in loan.parts)
            stacks = [loan.origin.stack(f"posted the {loan.name}")] if loan.origin else []
            stacks += [loan.unmapped.stack("unmapped it")] if loan.unmapped else []
            self._device.misuses.report(
                "buffer-in-use",
                f"the buffer of the {loan.name} with wr_id {loan.wr.wr_id!r} on {loan.owner} "
                f"({size} bytes at {loan.address:#x}) "
                f"was {'unmapped' if loan.unmapped else 'changed'} before it completed",
                *stacks,
            )
