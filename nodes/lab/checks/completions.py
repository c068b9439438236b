"""Follows every work request of a run, and notes each promise of the verbs that is broken."""

from collections import defaultdict, deque
from functools import partial

from zlib_ng.zlib_ng import crc32

from nodes.base.env import Event
from nodes.base.giving_up import GAVE_UP, GiveUp
from nodes.host.node import Node
from nodes.iwarp.cm.connection import Connection as IwarpConnection
from nodes.lab.checks.memory import Access, MemoryWatch, digest
from nodes.lab.checks.misuse import COMPLETION, DATA, Misuse
from nodes.verbs.memory import MemoryFault
from nodes.verbs.misuse.callers import Caller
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

_SENDS = {Opcode.SEND, Opcode.SEND_WITH_IMM, Opcode.SEND_WITH_INV}
_WITH_IMMEDIATE = {Opcode.SEND_WITH_IMM, Opcode.RDMA_WRITE_WITH_IMM}
_CONNECTED = {QpState.RTR, QpState.RTS, QpState.SQD}
_SIGNALED = SendFlags.SIGNALED.value
_RTS = QpState.RTS
_RECV = WcOpcode.RECV


class _Work:
    def __init__(self, wqe: SendWqe, origin: Caller | None) -> None:
        self.wqe, self.origin = wqe, origin
        self.is_send = wqe.wr.opcode in _SENDS
        self.takes_receive = self.is_send or wqe.wr.opcode in _WITH_IMMEDIATE
        self.digests = [digest(wqe.memory)] if self.is_send else []  # at its post and completion
        self.access: Access | None = None
        self.completed = self.arrived = False

    def fits(self, wc: WorkCompletion, received: int) -> bool:
        wr, memory = self.wqe.wr, self.wqe.memory
        immediate = wr.imm_data if wr.opcode in _WITH_IMMEDIATE else None
        if wc.imm_data != immediate or (wc.opcode is _RECV) != self.is_send:
            return False
        if not self.is_send:
            return wc.byte_len == memory.length
        return received in self.digests or (not self.completed and received == digest(memory))


class _Ledger:
    """One QP's send queue, from one reset to the next."""

    def __init__(self, qp: QueuePair) -> None:
        self.qp = qp
        self.reliable, self.datagram = qp.qp_type == QpType.RC, qp.qp_type == QpType.UD
        self.posted: deque[_Work] = deque()
        self.travelling: deque[_Work] = deque()  # not yet known to be at the peer
        self.ends: tuple[object, object] | None = None
        self.target: MemoryWatch | None = None
        self.failed = False


class Checks:
    """For one run, whose observer is `attach`. `close` gives what it has found."""

    def __init__(self, locates: bool = True) -> None:
        self.locates = locates  # whether it notes where each request is posted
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

    def note(self, kind: str, text: str, origin: Caller | None = None) -> None:
        # A hook may have rewritten packets, and then data need not arrive as it was sent.
        hooked = any(n.port.interceptor and n.port.interceptor.hooked for n in self._nodes)
        if kind != DATA or not (hooked or self.lost_track):
            self.found.append(Misuse(kind, text, origin))

    def close(self) -> list[Misuse]:
        while self._books:
            self._books.pop(0).close()
        return self.found


class _Books:
    """One node's part of the checks, as its device's observer."""

    def __init__(self, checks: Checks, node: Node) -> None:
        self._checks, self._node = checks, node
        self._ledgers: dict[QueuePair, _Ledger] = {}
        self._receives: dict[object, deque[RecvWR]] = defaultdict(deque)
        self._due = 0  # completions that should have reached a CQ
        self._overran = False
        self._streams = node.fabric == "iwarp"  # where a send completes before it arrives
        node.device.buffers.thorough = True
        node.device.observers.append(self)
        node.env.observers.append(self._on_event)

    def _note(self, kind: str, qp: QueuePair, text: str, origin: Caller | None = None) -> None:
        self._checks.note(kind, f"{qp.device.env.name}, {qp}: {text}", origin)

    def _blame(self, kind: str, qp: QueuePair, work: _Work, what: str) -> None:
        self._note(kind, qp, f"{Opcode(work.wqe.wr.opcode).name} {what}", work.origin)

    def _ledger(self, qp: QueuePair) -> _Ledger:
        if (ledger := self._ledgers.get(qp)) is None:
            ledger = self._ledgers[qp] = _Ledger(qp)
        return ledger

    def _peer(self, qp: QueuePair) -> _Ledger | None:
        ends = self._ledger(qp).ends
        return self._checks.senders.get((ends[1], ends[0])) if ends else None

    def _on_event(self, event: Event) -> None:
        if event["layer"] == "program":
            return
        if (name := event["event"]) == "CQ_ERR":
            self._overran = True
        elif name == GAVE_UP and event["cause"] == GiveUp.RC_RETRIES:
            peer = self._peer(self._node.device.qps[event["qp"]])
            if not peer or peer.qp.state not in _CONNECTED:
                self._checks.deserted.append(event)
        elif name == "qp-state" and (qp := self._node.device.qps.get(event["qp"])):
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
        ledger, work = self._ledger(qp), _Work(wqe, Caller(1) if self._checks.locates else None)
        ledger.posted.append(work)
        if qp.state is not _RTS or not wqe.sends:
            work.arrived = True
        elif ledger.datagram:
            self._checks.datagrams.update(work.digests)
        else:
            if ledger.target and not work.is_send and not qp.device.placement:
                work.access = ledger.target.begin(wqe, work.origin)
            ledger.travelling.append(work)

    def posted_recv(self, owner: object, slot: RecvWR) -> None:
        self._receives[owner].append(slot)

    def completed_send(self, qp: QueuePair, wqe: SendWqe, status: WcStatus) -> None:
        ledger = self._ledger(qp)
        self._due += bool(status or wqe.flags & _SIGNALED)
        work = next((work for work in ledger.posted if work.wqe is wqe), None)
        if work is None:
            self._note(COMPLETION, qp, f"{Opcode(wqe.wr.opcode).name} completed twice")
            return
        if work is not ledger.posted[0]:
            self._blame(COMPLETION, qp, work, "completed before an earlier request")
        ledger.posted.remove(work)
        work.completed = True
        if work.is_send:
            work.digests.append(digest(wqe.memory))
        if status:
            self._failed(ledger, work)
            return
        if ledger.failed:
            self._blame(COMPLETION, qp, work, "succeeded after an earlier request had failed")
        if (access := work.access) and access.writes and digest(wqe.memory) != access.source:
            access.racy = True
        acknowledged = ledger.reliable and (wqe.fetches or not self._streams)
        if acknowledged and not work.arrived:
            self._confirm(ledger, work)

    def _failed(self, ledger: _Ledger, work: _Work) -> None:
        ledger.failed = True
        if work.access and ledger.target:
            ledger.target.abandon(work.access)

    def _confirm(self, ledger: _Ledger, last: _Work) -> None:
        """`last` has reached the peer, and so on RC has all that was posted before it."""
        reliable = ledger.reliable
        for work in list(ledger.travelling):
            if work.wqe.fetches and not work.completed:
                continue  # its answer may still be on the way back
            ledger.travelling.remove(work)
            if reliable and work.takes_receive and not work.arrived and self._peer(ledger.qp):
                self._blame(DATA, ledger.qp, work, "counts as done, but never arrived")
            if work.access and ledger.target:
                work.access.racy |= not reliable and work is not last
                ledger.target.confirm(work.access)
            work.arrived = True
            if work is last:
                break

    def completed_recv(self, qp: QueuePair, slot: RecvWR, wc: WorkCompletion) -> None:
        self._due += 1
        posted = self._receives[qp.srq or qp]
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
        ledger = self._ledger(qp)
        start, received = GRH_SIZE if ledger.datagram else 0, 0
        if wc.opcode is _RECV:
            try:
                received = crc32(qp.recv_memory(slot).read(start, wc.byte_len - start))
            except MemoryFault:
                self._checks.lost_track = True  # without it, the later ones cannot be matched
        size = wc.byte_len - start
        if ledger.datagram:
            if received not in self._checks.datagrams:
                self._note(DATA, qp, f"a message of {size} bytes arrived that nobody sent")
        elif sender := self._peer(qp):
            for work in sender.travelling:
                if work.takes_receive and work.fits(wc, received):
                    work.arrived = True
                    self._confirm(sender, work)
                    return
                if work.takes_receive and ledger.reliable:
                    break
            self._note(DATA, qp, f"a message of {size} bytes arrived changed, twice or out of turn")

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
            self._checks.note(COMPLETION, text)
