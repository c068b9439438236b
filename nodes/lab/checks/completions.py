"""Follows every work request of a run, and notes each promise of the verbs that is broken."""

from collections import deque
from dataclasses import dataclass, field
from functools import partial

from zlib_ng.zlib_ng import crc32

from nodes.base.env import Event
from nodes.base.giving_up import GAVE_UP, GiveUp
from nodes.host.node import Node
from nodes.iwarp.cm.connection import Connection as IwarpConnection
from nodes.lab.checks.memory import Access, MemoryWatch, digest
from nodes.lab.checks.misuse import (
    COMPLETION,
    DATA,
    NOWHERE,
    Locator,
    Misuse,
    Origin,
    python_origin,
)
from nodes.verbs.memory import MemoryFault
from nodes.verbs.qp import QueuePair
from nodes.verbs.queues.send import SendWqe
from nodes.verbs.types import (
    GRH_SIZE,
    Opcode,
    QpState,
    QpType,
    RecvWR,
    SendFlags,
    WcOpcode,
    WcStatus,
    WorkCompletion,
)

_SENDS = (Opcode.SEND, Opcode.SEND_WITH_IMM, Opcode.SEND_WITH_INV)
_WITH_IMMEDIATE = (Opcode.SEND_WITH_IMM, Opcode.RDMA_WRITE_WITH_IMM)
_CONNECTED = (QpState.RTR, QpState.RTS, QpState.SQD)
_NAMES, _SIGNALED = {opcode: opcode.name for opcode in Opcode}, SendFlags.SIGNALED.value


@dataclass(eq=False, slots=True)
class _Work:
    wqe: SendWqe
    origin: Origin
    digests: set[int]  # of its buffer while it was posted
    access: Access | None = None
    completed: bool = False
    arrived: bool = False

    @property
    def takes_receive(self) -> bool:
        return self.wqe.wr.opcode in _SENDS or self.wqe.wr.opcode in _WITH_IMMEDIATE

    def fits(self, wc: WorkCompletion, received: int) -> bool:
        wr, memory = self.wqe.wr, self.wqe.memory
        immediate = wr.imm_data if wr.opcode in _WITH_IMMEDIATE else None
        if wc.imm_data != immediate or (wc.opcode == WcOpcode.RECV) != (wr.opcode in _SENDS):
            return False
        if wc.opcode != WcOpcode.RECV:
            return wc.byte_len == memory.length
        return received in self.digests or (not self.completed and received == digest(memory))


@dataclass(eq=False)
class _Ledger:
    """One QP's send queue, from one reset to the next."""

    qp: QueuePair
    posted: deque[_Work] = field(default_factory=deque)
    travelling: deque[_Work] = field(default_factory=deque)  # not yet known to be at the peer
    ends: tuple[object, object] | None = None
    target: MemoryWatch | None = None
    failed: bool = False


class Checks:
    """For one run, whose observer is `attach`. `close` gives what it has found."""

    def __init__(self, locate: Locator = python_origin) -> None:
        self.locate = locate
        self.found: list[Misuse] = []
        self.deserted: list[Event] = []  # each gave-up of a QP whose peer had gone
        self.lost_track = False  # of which message is which
        self.senders: dict[tuple[object, object], _Ledger] = {}
        self.watches: dict[str, MemoryWatch] = {}
        self.datagrams: set[int] = set()
        self._books: list[_Books] = []
        self._nodes: list[Node] = []

    def attach(self, node: Node) -> None:
        self._nodes.append(node)
        self._books.append(_Books(self, node))
        if earlier := self.watches.get(node.name):
            earlier.retire()
        self.watches[node.name] = MemoryWatch(node, partial(self.note, DATA))

    def note(self, rule: str, node: str, text: str, origin: Origin = NOWHERE) -> None:
        # A hook may have rewritten packets, and then data need not arrive as it was sent.
        hooked = any(n.port.interceptor and n.port.interceptor.hooked for n in self._nodes)
        if rule != DATA or not (hooked or self.lost_track):
            self.found.append(Misuse(rule, node, *origin, text))

    def close(self) -> list[Misuse]:
        while self._books:
            self._books.pop(0).close()
        return self.found


class _Books:
    """One node's part of the checks, as its device's observer."""

    def __init__(self, checks: Checks, node: Node) -> None:
        self._checks, self._node = checks, node
        self._ledgers: dict[QueuePair, _Ledger] = {}
        self._receives: dict[object, deque[RecvWR]] = {}
        self._due = 0  # completions that should have reached a CQ
        self._overran = False
        self._streams = node.fabric == "iwarp"  # where a send completes before it arrives
        node.device.buffers.thorough = True
        node.device.observers.append(self)
        node.env.observers.append(self._on_event)

    def _note(self, rule: str, qp: QueuePair, text: str, origin: Origin = NOWHERE) -> None:
        name = qp.device.env.name
        self._checks.note(rule, name, f"{name}, {qp}: {text}", origin)

    def _ledger(self, qp: QueuePair) -> _Ledger:
        if qp not in self._ledgers:
            self._ledgers[qp] = _Ledger(qp)
        return self._ledgers[qp]

    def _peer(self, qp: QueuePair) -> _Ledger | None:
        ends = self._ledger(qp).ends
        return self._checks.senders.get((ends[1], ends[0])) if ends else None

    def _on_event(self, event: Event) -> None:
        if event["layer"] == "program":
            return
        if event["event"] == "CQ_ERR":
            self._overran = True
        elif event["event"] == GAVE_UP and event["cause"] == GiveUp.RC_RETRIES:
            peer = self._peer(self._node.device.qps[event["qp"]])
            if not peer or peer.qp.state not in _CONNECTED:
                self._checks.deserted.append(event)
        elif event["event"] == "qp-state" and (qp := self._node.device.qps.get(event["qp"])):
            if event["old"] == "ERR":
                self._check_flushed(qp)
            elif qp.state in _CONNECTED:
                self._pair(self._ledger(qp))

    def _pair(self, ledger: _Ledger) -> None:
        qp, port = ledger.qp, self._node.port
        ledger.failed = False
        if isinstance(owner := getattr(qp.transport, "owner", None), IwarpConnection):
            ledger.ends = owner.local, owner.remote
            hosts = [host for host in port.directory.hosts if host.address == owner.remote.address]
            peer = hosts[0].name if hosts else ""
        elif qp.attr.ah:
            peer = port.directory.name(qp.attr.ah.address)
            ledger.ends = (self._node.name, qp.qp_num), (peer, qp.attr.dest_qp_num)
        else:
            return
        ledger.target = self._checks.watches.get(peer)
        self._checks.senders[ledger.ends] = ledger

    def posted_send(self, qp: QueuePair, wqe: SendWqe) -> None:
        ledger, opcode = self._ledger(qp), wqe.wr.opcode
        origin = self._checks.locate(self._node)
        work = _Work(wqe, origin, {digest(wqe.memory)} if opcode in _SENDS else set())
        ledger.posted.append(work)
        if qp.state != QpState.RTS or not wqe.sends:
            work.arrived = True
        elif qp.qp_type == QpType.UD:
            self._checks.datagrams |= work.digests
        else:
            if ledger.target and opcode not in _SENDS and not qp.device.placement:
                work.access = ledger.target.begin(wqe, self._node.name, origin)
            ledger.travelling.append(work)

    def posted_recv(self, owner: object, slot: RecvWR) -> None:
        self._receives.setdefault(owner, deque()).append(slot)

    def completed_send(self, qp: QueuePair, wqe: SendWqe, status: WcStatus) -> None:
        ledger, name = self._ledger(qp), _NAMES[wqe.wr.opcode]
        self._due += bool(status or wqe.flags & _SIGNALED)
        work = next((work for work in ledger.posted if work.wqe is wqe), None)
        if work is None:
            self._note(COMPLETION, qp, f"{name} completed twice")
            return
        if work is not ledger.posted[0]:
            self._note(COMPLETION, qp, f"{name} completed before an earlier request", work.origin)
        ledger.posted.remove(work)
        work.completed = True
        if work.digests:
            work.digests.add(digest(wqe.memory))
        if status:
            self._failed(ledger, work)
            return
        if ledger.failed:
            self._note(
                COMPLETION, qp, f"{name} succeeded after an earlier request had failed", work.origin
            )
        if (access := work.access) and access.writes and digest(wqe.memory) != access.source:
            access.racy = True
        acknowledged = qp.qp_type == QpType.RC and (wqe.fetches or not self._streams)
        if acknowledged and not work.arrived:
            self._confirm(ledger, work)

    def _failed(self, ledger: _Ledger, work: _Work) -> None:
        ledger.failed = True
        if work.access and ledger.target:
            ledger.target.abandon(work.access)

    def _confirm(self, ledger: _Ledger, last: _Work) -> None:
        """`last` has reached the peer, and so on RC has all that was posted before it."""
        reliable = ledger.qp.qp_type == QpType.RC
        for work in list(ledger.travelling):
            if work.wqe.fetches and not work.completed:
                continue  # its answer may still be on the way back
            ledger.travelling.remove(work)
            if reliable and work.takes_receive and not work.arrived and self._peer(ledger.qp):
                name = Opcode(work.wqe.wr.opcode).name
                self._note(
                    DATA, ledger.qp, f"{name} counts as done, but never arrived", work.origin
                )
            if work.access and ledger.target:
                work.access.racy |= not reliable and work is not last
                ledger.target.confirm(work.access)
            work.arrived = True
            if work is last:
                break

    def completed_recv(self, qp: QueuePair, slot: RecvWR, wc: WorkCompletion) -> None:
        self._due += 1
        posted = self._receives.setdefault(qp.srq or qp, deque())
        # By its memory, since a receive ring makes its own slots.
        index = next((i for i, wr in enumerate(posted) if wr.sg_list == slot.sg_list), None)
        if index is None:
            self._note(COMPLETION, qp, "a receive completed twice")
            return
        if index and not qp.srq:
            self._note(COMPLETION, qp, "a receive completed before an earlier one")
        del posted[index]
        if not wc.status:
            self._check_message(qp, slot, wc)
        elif wc.status != WcStatus.WR_FLUSH_ERR and (sender := self._peer(qp)):
            # A receive that a fault rule fails is still acknowledged.
            for work in sender.travelling:
                work.arrived = work.arrived or work.takes_receive

    def _check_message(self, qp: QueuePair, slot: RecvWR, wc: WorkCompletion) -> None:
        start, received = GRH_SIZE if qp.qp_type == QpType.UD else 0, 0
        if wc.opcode == WcOpcode.RECV:
            try:
                received = crc32(qp.recv_memory(slot).read(start, wc.byte_len - start))
            except MemoryFault:
                self._checks.lost_track = (
                    True  # without this message, the later ones cannot be matched
                )
        what = f"a message of {wc.byte_len - start} bytes"
        if qp.qp_type == QpType.UD:
            if received not in self._checks.datagrams:
                self._note(DATA, qp, f"{what} arrived that nobody sent")
        elif sender := self._peer(qp):
            waiting = (work for work in sender.travelling if work.takes_receive)
            for work in waiting:
                if work.fits(wc, received):
                    work.arrived = True
                    self._confirm(sender, work)
                    return
                if qp.qp_type == QpType.RC:
                    break
            self._note(DATA, qp, f"{what} arrived changed, twice or out of turn")

    def reset(self, qp: QueuePair) -> None:
        self._receives.pop(qp, None)
        if ledger := self._ledgers.pop(qp, None):
            for work in ledger.posted:
                if work.access and ledger.target:
                    ledger.target.abandon(work.access)

    def _check_flushed(self, qp: QueuePair) -> None:
        for queue, left in (("send", self._ledger(qp).posted), ("receive", self._receives.get(qp))):
            if left:
                self._note(COMPLETION, qp, f"the error state left its {queue} queue unflushed")

    def close(self) -> None:
        device = self._node.device
        for qp in device.qps.values():
            if qp.state == QpState.ERR:
                self._check_flushed(qp)
        if not self._overran and (pushed := sum(device.completions)) != self._due:
            text = f"{self._node.name}: its CQs got {pushed} completions, not {self._due}"
            self._checks.note(COMPLETION, self._node.name, text)
