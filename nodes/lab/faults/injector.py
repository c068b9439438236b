"""Puts fault rules into force on one node."""

import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

import trio

from nodes.api.hotplug import change_address, remove_device
from nodes.host.node import Node
from nodes.lab.faults.counts import FaultCounts, total
from nodes.lab.faults.parse import Fault, NodeFault, VerbFault, WorkFault
from nodes.link.faults.matcher import Rule, Tally
from nodes.link.faults.spec import PacketFault
from nodes.verbs.qp import QueuePair
from nodes.verbs.types import AsyncEventType, InjectedError, QpState, QpType, WcStatus
from wire.kinds import Summary, matches

Spawn = Callable[[Callable[[], Awaitable[object]], str], None]


@dataclass(eq=False)
class _Armed:
    """A rule other than a packet fault."""

    fault: NodeFault | WorkFault | VerbFault
    candidates: int = 0
    fired: int = 0

    def takes_turn(self) -> bool:
        self.candidates += 1
        self.fired += self.candidates == self.fault.nth
        return self.candidates == self.fault.nth


def _timed_link(fault: Fault) -> bool:
    """Every node knows of a link that fails by the clock, so that senders can mark their losses."""
    return isinstance(fault, NodeFault) and fault.at is not None and "link" in fault.action


def connected_qps(node: Node) -> list[QueuePair]:
    connected = QpState.RTR, QpState.RTS, QpState.SQD
    return [qp for qp in node.device.qps.values() if qp.state in connected]


class Injector:
    """`kill` ends the node, and is given the delay before its restart, if there is one."""

    def __init__(self, node: Node, spawn: Spawn, kill: Callable[[int | None], None]) -> None:
        self._node = node
        self._spawn = spawn
        self._kill = kill
        self._rules: list[Rule | _Armed] = []
        self._armed: list[_Armed] = []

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
            if not armed.fired or (_timed_link(fault) and not self._is_over(fault))
        ]
        for due, armed in sorted(timed, key=lambda pair: pair[0]):
            self._at(due, partial(self._act, armed))

    def _is_over(self, fault: NodeFault) -> bool:
        return fault.for_ is not None and (fault.at or 0) + fault.for_ <= self._node.env.now()

    def _enlist(self, fault: Fault, count: FaultCounts) -> None:
        node = self._node
        if isinstance(fault, PacketFault):
            rule = node.port.intercept().faults.add(fault)
            if fault.psn is not None and self._anchor not in node.device.state_observers:
                node.device.state_observers.append(self._anchor)
            if any(count):
                tally = rule.tally(node.name)
                tally.candidates, tally.fired = count
            self._rules.append(rule)
            return
        armed = _Armed(fault, *count)
        self._rules.append(armed)
        if fault.node == node.name or _timed_link(fault):
            self._armed.append(armed)
            if not isinstance(fault, NodeFault):
                node.device.faults = self

    def remove(self, fault: Fault) -> None:
        """Takes a rule out of force, and undoes a pause or a link failure that it caused."""
        self._rules = [rule for rule in self._rules if rule.fault is not fault]
        if isinstance(fault, PacketFault):
            self._node.port.intercept().faults.remove(fault)
        for armed in [armed for armed in self._armed if armed.fault is fault]:
            self._armed.remove(armed)
            if isinstance(fault, NodeFault) and armed.candidates >= fault.nth:
                self._undo(fault)
        self._watch()

    def counts(self) -> list[FaultCounts]:
        """In the order in which the rules were added."""
        counts = []
        for rule in self._rules:
            parts: list[Tally] | list[_Armed]
            parts = [rule] if isinstance(rule, _Armed) else list(rule.tallies.values())
            counts.append(total(FaultCounts(part.candidates, part.fired) for part in parts))
        return counts

    def _anchor(self, qp: QueuePair) -> None:
        """Tells the rules where a connection's PSNs start, which `psn=` counts from."""
        port, attr = self._node.port, qp.attr
        if qp.qp_type != QpType.RC or attr.ah is None:
            return
        note = port.intercept().faults.note_first_psn
        own, peer = port.host.name, port.directory.name(attr.ah.address)
        if qp.state == QpState.RTR:
            note(peer, own, (attr.dest_qp_num, qp.qp_num), attr.rq_psn)
        elif qp.state == QpState.RTS:
            note(own, peer, (qp.qp_num, attr.dest_qp_num), attr.sq_psn)

    # Nodes and links

    def _at(self, time_ns: int, action: Callable[[], None]) -> None:
        """Keeps time apart from the node's timers, which stand still while it is paused."""

        async def wait() -> None:
            await trio.sleep(max(time_ns - self._node.env.now(), 0) / 1e9)
            action()

        if time_ns <= self._node.env.now():
            action()
        else:
            self._spawn(wait, "a fault's time")

    def _waiting(self) -> list[tuple[_Armed, str]]:
        return [
            (armed, armed.fault.on)
            for armed in self._armed
            if isinstance(armed.fault, NodeFault) and armed.fault.on and not armed.fired
        ]

    def _watch(self) -> None:
        port = self._node.port
        if port.interceptor and self._on_packet in port.interceptor.watchers:
            port.interceptor.watchers.remove(self._on_packet)
        if self._waiting():
            port.intercept().watchers.append(self._on_packet)

    def _on_packet(self, packet: Summary) -> None:
        for armed, pattern in self._waiting():
            if matches(pattern, packet.kinds):
                self._act(armed)
        self._watch()

    def _act(self, armed: _Armed) -> None:
        fault, node = armed.fault, self._node
        assert isinstance(fault, NodeFault)
        if armed not in self._armed or not (armed.takes_turn() or fault.at is not None):
            return
        if fault.node != node.name:
            armed.fired = 0  # it is counted where the link is
        if fault.action in ("kill", "restart"):
            node.env.log("fault", "killed", why=fault.text)
            self._kill(fault.after if fault.action == "restart" else self._restart_delay())
        elif fault.action == "pause":
            node.env.log("fault", "paused", why=fault.text)
            node.driver.pause()
        elif fault.action == "remove-device":
            node.env.log("fault", "remove-device", why=fault.text)
            node.env.soon(partial(remove_device, node, fault.text))
        elif fault.action == "change-address":
            node.env.log("fault", "change-address", why=fault.text)
            node.env.soon(partial(change_address, node))
        elif fault.action == "fail-qp":
            # Later, because the transport may be in the middle of sending.
            node.env.soon(partial(self._fail_qps, armed, fault))
        else:
            self._set_link(fault, down=fault.action == "link-down")
        if fault.for_ is not None:
            start = node.env.now() if fault.at is None else fault.at
            self._at(start + fault.for_, partial(self._undo, fault))

    def _fail_qps(self, armed: _Armed, fault: NodeFault) -> None:
        qps = [qp for qp in connected_qps(self._node) if fault.qp in (None, qp.qp_num)]
        for qp in qps:
            self._node.env.log("fault", "fail-qp", qp=qp.qp_num, why=fault.text)
            qp.fail(fault.text, AsyncEventType.QP_FATAL)
        if not qps:
            armed.fired = 0

    def _undo(self, fault: NodeFault) -> None:
        if fault.action == "pause":
            self._node.env.log("fault", "resumed", why=fault.text)
            self._node.driver.resume()
        elif fault.action == "link-down":
            self._set_link(fault, down=False)

    def _set_link(self, fault: NodeFault, down: bool) -> None:
        node, links = self._node, self._node.port.intercept().faults.down
        if (fault.node in links) == down:
            return
        links ^= {fault.node}
        if fault.node == node.name:
            if down:
                node.env.log("fault", "link-down", for_ns=fault.for_, why=fault.text)
            else:
                node.env.log("fault", "link-up", why=fault.text)
            node.device.port_active = not down
            event = AsyncEventType.PORT_ERR if down else AsyncEventType.PORT_ACTIVE
            node.device.raise_event(event, None, fault.text)
            if not _timed_link(fault):
                node.port.liveness.announce()

    def _restart_delay(self) -> int | None:
        for armed in self._armed:
            fault = armed.fault
            if isinstance(fault, NodeFault) and not fault.triggered and not armed.fired:
                armed.takes_turn()
                return fault.after
        return None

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
            self._node.env.log("fault", "fail-verb", why=fault.text)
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
        self._node.env.log("fault", "fail-wr", qp=qp.qp_num, why=hits[0].text)
        return hits[0].status
