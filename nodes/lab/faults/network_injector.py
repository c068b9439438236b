"""Puts into force the rules for a timed network's links and switches, which belong to no node."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from nodes.host.node import Node
from nodes.lab.faults.actions import ACTIONS
from nodes.lab.faults.counts import FaultCounts, total
from nodes.lab.faults.injector import Armed, anchor_psns
from nodes.lab.faults.rules import Fault, NetworkFault, in_network
from nodes.link.faults.effects import Effects, fates_of
from nodes.link.faults.matcher import Faults, Rule
from nodes.link.faults.spec import PacketFault
from nodes.link.framing import Framing, Refused
from nodes.link.network.event_queue import Call
from nodes.link.network.ports import Frame, LinkPort
from nodes.link.network.timed import TimedNetwork
from nodes.link.network.topology import Place
from nodes.link.recorder import Datagrams
from wire.codec.inet import DONT_FRAGMENT
from wire.kinds import Summary, matches


class NetworkInjector:
    def __init__(self, network: TimedNetwork) -> None:
        self._watchers: dict[Callable[[LinkPort, Summary], None], None] = {}
        self.network = network
        self._armed: list[Armed] = []
        self._waiting: list[tuple[Armed, Place, str]] = []  # for a packet
        self._faults = Faults(network.env)
        self._over: dict[str, list[Rule]] = {}  # by the link, as the rule names it
        self._openers: dict[str, Framing] = {}  # by address

    def attach(self, node: Node, framing: Callable[[], Framing]) -> None:
        """`framing` makes a new one, since a framing remembers the packets that it describes."""
        if not self._openers:
            self._framing = framing()
            self._effects = Effects(self.network.env, node.port.directory, self._framing, None)
        self._openers[node.port.host.underlay] = node.port.framing
        node.device.state_observers.append(partial(anchor_psns, node.port, self._faults))

    def add(self, fault: Fault) -> None:
        if isinstance(fault, NetworkFault):
            self._armed.append(armed := Armed(fault))
            if fault.on:
                self._waiting.append((armed, fault.place, fault.on))
            else:
                self._at(fault.at or 0, partial(self._act, armed))
        elif isinstance(fault, PacketFault) and fault.over:
            self._over.setdefault(fault.over, []).append(self._faults.add(fault))
        self._watch()

    def remove(self, fault: Fault) -> None:
        if not in_network(fault):
            return
        self._armed = [armed for armed in self._armed if armed.fault is not fault]
        self._waiting = [one for one in self._waiting if one[0].fault is not fault]
        if isinstance(fault, NetworkFault):
            self._undo(fault)
        elif isinstance(fault, PacketFault) and fault.over:
            self._faults.remove(fault)
            self._over[fault.over] = [r for r in self._over[fault.over] if r.fault is not fault]
        self._watch()

    def counts(self, fault: Fault) -> FaultCounts:
        tallies = [t for r in self._faults.rules if r.fault is fault for t in r.tallies.values()]
        armed = [armed for armed in self._armed if armed.fault is fault]
        return total(
            FaultCounts(one.candidates, one.fired) for of in (tallies, armed) for one in of
        )

    def add_watcher(self, watcher: Callable[[LinkPort, Summary], None]) -> None:
        self._watchers[watcher] = None
        self._watch()

    def _watch(self) -> None:
        """Stands in the packets' way only while something needs to see them."""
        needed = bool(self._waiting or self._faults.rules or self._watchers)
        if needed != self.network.tapped:
            self.network.tap(self._cross if needed else None)

    # Links and switches

    def _at(self, time: int, action: Callable[[], None]) -> None:
        env = self.network.env
        if time <= env.now():
            action()
        else:
            env.later(time - env.now(), "a fault's time", action)

    def _act(self, armed: Armed) -> None:
        fault = armed.fault
        assert isinstance(fault, NetworkFault)
        if armed not in self._armed or not armed.takes_turn():
            return
        self._waiting = [one for one in self._waiting if one[0] is not armed]
        self._watch()
        apply = ACTIONS[fault.action].in_network
        assert apply
        apply(self.network.outages, fault)
        if fault.lasts is not None:
            start = self.network.env.now() if fault.at is None else fault.at
            self._at(start + fault.lasts, partial(self._undo, fault))

    def _undo(self, fault: NetworkFault) -> None:
        outages = self.network.outages
        for outage in [outage for outage in outages.active if outage.rule == fault.text][:1]:
            outages.end(outage, fault.text)

    # Packets

    def _cross(self, port: LinkPort, now: int, frame: Frame) -> None:
        if (summary := frame.summary or self._describe(frame)) is None:
            port.receive(now, frame)
            return
        for watcher in self._watchers:
            watcher(port, summary)
        near, far = port.peer.device, port.device
        for armed, place, pattern in self._waiting:
            if place in ((far,), (near, far), (far, near)) and matches(pattern, summary.kinds):
                self._act(armed)
        rules = self._over.get(f"{near}-{far}", []) + self._over.get(f"{far}-{near}", [])
        route = frame.route
        hits = self._faults.hits(route.sender, route.receiver, summary, rules) if rules else []
        if hits or (rules and self._effects.held):
            self._harm(port, now, frame, summary, hits)
        else:
            port.receive(now, frame)

    def _describe(self, frame: Frame) -> Summary | None:
        """Once for each packet. One that was corrupted before has no kind."""
        route, data = frame.route, memoryview(frame.datagram)
        with suppress(Refused, KeyError):
            opener = self._openers[route.destination]
            body = opener.open(route.source, route.envelope, data, len(data)).data
            frame.summary = self._framing.describe(route.source, route.destination, body)
        return frame.summary

    def _harm(
        self, port: LinkPort, now: int, frame: Frame, summary: Summary, hits: list[Rule]
    ) -> None:
        route, events, fates = frame.route, self.network.events, fates_of(hits)
        notes = ["; ".join(filter(None, (*map(str, fates), frame.note)))]  # for the first copy
        original = frame.original or frame.datagram

        def forward(datagram: bytes) -> None:
            note = notes.pop() if notes else ""
            copy = frame.altered(datagram, original, note)
            events.at(events.now(), Call(port.receive, copy))

        ends = route.source, route.destination
        packet = Datagrams(*ends, route.envelope, DONT_FRAGMENT, frame.datagram, frame.size)
        self._effects.cross(packet, summary, None, hits, forward)
        if fates and fates[0].lost:
            port.rx_packets += 1
            port.rx_bytes += frame.size
            port.count_drop(now, frame)
            self.network.altered(frame.altered(frame.datagram, frame.original, notes[0]))
