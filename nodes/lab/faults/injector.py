"""Puts fault rules into force on one node."""

import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

import trio

from nodes.base.errors import InputError
from nodes.host.node import Node
from nodes.host.races import Preemption, Races, Return, SocketHarm, Wrote
from nodes.lab.faults.actions import ACTIONS
from nodes.lab.faults.counts import FaultCounts, total
from nodes.lab.faults.rules import (
    Fault,
    NodeFault,
    PreemptFault,
    SocketFault,
    VerbFault,
    WorkFault,
    in_network,
)
from nodes.link.faults.matcher import Faults, Rule, Tally
from nodes.link.faults.spec import PacketFault
from nodes.link.port import Port
from nodes.verbs.qp import QueuePair
from nodes.verbs.types import InjectedError, QpState, QpType, WcStatus
from wire.kinds import Summary, matches

Spawn = Callable[[Callable[[], Awaitable[object]], str], None]


@dataclass(eq=False)
class Armed:
    """A rule that acts once, at its `nth` chance."""

    fault: Fault
    candidates: int = 0
    fired: int = 0

    def takes_turn(self) -> bool:
        self.candidates += 1
        self.fired += self.candidates == self.fault.nth
        return self.candidates == self.fault.nth


def _shared(fault: Fault) -> bool:
    return isinstance(fault, NodeFault) and fault.at is not None and ACTIONS[fault.action].shared


def anchor_psns(port: Port, faults: Faults, qp: QueuePair) -> None:
    """Tells the rules where a connection's PSNs start, which `psn=` counts from."""
    attr, note = qp.attr, faults.note_first_psn
    if qp.qp_type != QpType.RC or attr.ah is None:
        return
    own, peer = port.host.name, port.directory.name(attr.ah.address)
    if qp.state == QpState.RTR:
        note(peer, own, (attr.dest_qp_num, qp.qp_num), attr.rq_psn)
    elif qp.state == QpState.RTS:
        note(own, peer, (qp.qp_num, attr.dest_qp_num), attr.sq_psn)


class Injector:
    """`kill` ends the node, and is given the delay before its restart, if there is one."""

    def __init__(self, node: Node, spawn: Spawn, kill: Callable[[int | None], None]) -> None:
        self.node = node
        self._spawn = spawn
        self._kill = kill
        self._rules: list[Rule | Armed] = []
        self._armed: list[Armed] = []
        self._holding: list[NodeFault] = []  # those that have acted, and are yet to be undone

    def add(self, faults: Sequence[Fault], counts: Sequence[FaultCounts] = ()) -> None:
        """`counts` carry the rules' counts over a restart."""
        old = len(self._armed)
        for fault, count in zip(faults, counts or [FaultCounts()] * len(faults), strict=True):
            self._enlist(fault, count)
        self._watch()
        # Last, since a kill that is due at once needs to find its restart rule.
        timed = [
            (fault.at, armed)
            for armed in self._armed[old:]
            if isinstance(fault := armed.fault, NodeFault) and fault.at is not None
            if not armed.fired or (_shared(fault) and not self._is_over(fault))
        ]
        for due, armed in sorted(timed, key=lambda pair: pair[0]):
            self._at(due, partial(self._act, armed))

    def _is_over(self, fault: NodeFault) -> bool:
        return fault.for_ is not None and (fault.at or 0) + fault.for_ <= self.node.env.now()

    def _enlist(self, fault: Fault, count: FaultCounts) -> None:
        node = self.node
        if in_network(fault):
            self._rules.append(Armed(fault))  # only to keep its place among the counts
            return
        if isinstance(fault, PacketFault):
            rule = node.port.intercept().faults.add(fault)
            if fault.psn is not None and self._anchor not in node.device.state_observers:
                node.device.state_observers.append(self._anchor)
            if any(count):
                tally = rule.tally(node.name)
                tally.candidates, tally.fired = count
            self._rules.append(rule)
            return
        armed = Armed(fault, *count)
        self._rules.append(armed)
        if isinstance(fault, SocketFault):
            if fault.from_ in (None, node.name):
                self._armed.append(armed)
                node.part(Races).on_write.append(partial(self._wrote, armed, fault))
        elif isinstance(fault, PreemptFault):
            if not node.virtual:
                raise InputError(f"'{fault.text}' needs virtual time; add --virtual")
            if fault.node == node.name:
                self._armed.append(armed)
                node.part(Races).watch_returns(partial(self._returned, armed, fault), fault.call)
        elif fault.node == node.name or _shared(fault):
            self._armed.append(armed)
            if not isinstance(fault, NodeFault):
                node.device.faults = self

    def remove(self, fault: Fault) -> None:
        """Takes a rule out of force, and undoes a pause or a link failure that it caused."""
        self._rules = [rule for rule in self._rules if rule.fault is not fault]
        if isinstance(fault, PacketFault) and not fault.over:
            self.node.port.intercept().faults.remove(fault)
        for armed in [armed for armed in self._armed if armed.fault is fault]:
            self._armed.remove(armed)
            if isinstance(fault, NodeFault) and armed.candidates >= fault.nth:
                self._undo(fault)
        self._watch()

    def counts(self) -> list[FaultCounts]:
        """In the order in which the rules were added."""
        counts = []
        for rule in self._rules:
            parts: list[Tally] | list[Armed]
            parts = [rule] if isinstance(rule, Armed) else list(rule.tallies.values())
            counts.append(total(FaultCounts(part.candidates, part.fired) for part in parts))
        return counts

    def _anchor(self, qp: QueuePair) -> None:
        anchor_psns(self.node.port, self.node.port.intercept().faults, qp)

    # Nodes and links

    def _at(self, time_ns: int, action: Callable[[], None]) -> None:
        """Keeps time apart from the node's timers, which stand still while it is paused."""

        async def wait() -> None:
            await trio.sleep(max(time_ns - self.node.env.now(), 0) / 1e9)
            action()

        if time_ns <= self.node.env.now():
            action()
        else:
            self._spawn(wait, "a fault's time")

    def _waiting(self) -> list[tuple[Armed, str]]:
        return [
            (armed, armed.fault.on)
            for armed in self._armed
            if isinstance(armed.fault, NodeFault) and armed.fault.on and not armed.fired
        ]

    def _watch(self) -> None:
        port = self.node.port
        if port.interceptor and self._on_packet in port.interceptor.watchers:
            port.interceptor.watchers.remove(self._on_packet)
        if self._waiting():
            port.intercept().watchers.append(self._on_packet)

    def _on_packet(self, packet: Summary) -> None:
        for armed, pattern in self._waiting():
            if matches(pattern, packet.kinds):
                self._act(armed)
        self._watch()

    def _act(self, armed: Armed) -> None:
        fault, node = armed.fault, self.node
        assert isinstance(fault, NodeFault)
        if armed not in self._armed or not (armed.takes_turn() or fault.at is not None):
            return
        if fault.node != node.name:
            armed.fired = 0  # it is counted where the link is
        row = ACTIONS[fault.action]
        if row.undo:
            self._holding.append(fault)
        for ended in self._held(fault.node, row.apply):  # as link-up ends each link-down
            self._holding.remove(ended)
        if row.apply:
            row.apply(self, fault)
        if fault.for_ is not None:
            start = node.env.now() if fault.at is None else fault.at
            self._at(start + fault.for_, partial(self._undo, fault))

    def _undo(self, fault: NodeFault) -> None:
        """Of rules that overlap, only the last to end undoes anything."""
        self._holding = [other for other in self._holding if other is not fault]
        if (undo := ACTIONS[fault.action].undo) and not self._held(fault.node, undo):
            undo(self, fault)

    def _held(self, node: str, undo: object) -> list[NodeFault]:
        return [f for f in self._holding if f.node == node and ACTIONS[f.action].undo is undo]

    def missed(self, fault: Fault) -> None:
        for armed in self._armed:
            if armed.fault is fault and armed.fired:
                armed.fired = 0
                return

    def kill(self, restart_after: int | None) -> None:
        for armed in (armed for armed in self._armed if not armed.fired):
            fault = armed.fault
            if restart_after is None and isinstance(fault, NodeFault) and not fault.triggered:
                armed.takes_turn()
                restart_after = fault.after
        self._kill(restart_after)

    # Threads and their sockets

    def _returned(self, armed: Armed, fault: PreemptFault, call: Return) -> Preemption | None:
        fits = fault.call in (None, call.call) and fault.thread in (None, call.thread)
        hit = fits and armed in self._armed and armed.takes_turn()
        return Preemption(fault.for_, fault.text) if hit else None

    def _wrote(self, armed: Armed, fault: SocketFault, write: Wrote) -> SocketHarm | None:
        hit = fault.to in (None, write.to) and armed in self._armed and armed.takes_turn()
        return SocketHarm(fault.by, fault.text) if hit else None

    # Verbs

    def verb(self, name: str) -> None:
        hits = [
            armed.fault
            for armed in self._armed
            if isinstance(armed.fault, VerbFault)
            and armed.fault.verb == name
            and armed.takes_turn()
        ]
        for fault in hits[:1]:
            self.node.env.log("fault", "fail-verb", why=fault.text)
            raise InjectedError(fault.errno, f"{name}: {os.strerror(fault.errno)}")

    def forced_status(self, queue: str, qp: QueuePair) -> WcStatus | None:
        hits = [
            armed.fault
            for armed in self._armed
            if isinstance(armed.fault, WorkFault)
            and armed.fault.queue == queue
            and armed.fault.qp in (None, qp.qp_num)
            and armed.takes_turn()
        ]
        if not hits:
            return None
        self.node.env.log("fault", "fail-wr", qp=qp.qp_num, why=hits[0].text)
        return hits[0].status
