"""Stands around a port that has fault rules, a hook or watchers, and looks at each packet."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from scapy.packet import Packet

from nodes.base.path import Path, way_back
from nodes.base.timers import Callback
from nodes.link.faults import hook as hooks
from nodes.link.faults.effects import Effects
from nodes.link.faults.fate import (
    CHANGED_BY_HOOK,
    DROPPED_BY_HOOK,
    INJECTED_BY_HOOK,
    Fate,
    link_down,
)
from nodes.link.faults.matcher import Faults, Rule
from nodes.link.framing import Arrival, Refused, split
from nodes.link.recorder import Datagrams
from wire.buffer import Buffer
from wire.codec.inet import DONT_FRAGMENT, Envelope
from wire.kinds import Summary

if TYPE_CHECKING:
    from nodes.link.port import Port


class Interceptor:
    def __init__(self, port: "Port") -> None:
        self.faults = Faults(port.env)
        self.hook: hooks.Hook | None = None
        self.hooked = False  # whether a hook has ever had a packet
        self.watchers: list[Callable[[Summary], None]] = []
        """Told of each packet just after it has left, or just before the stack gets it."""
        self._port = port
        self._name = port.host.name
        self._effects = Effects(port.env, port.directory, port.framing, port.recorder)
        self._paused: list[Callback] | None = None

    def pause(self) -> None:
        """Holds every packet that would leave the node or enter its stack, until `resume`."""
        self._port.flush()
        if self._paused is None:
            self._paused = []

    def resume(self) -> None:
        held, self._paused = self._paused, None
        for release in held or ():
            release()

    def _watched(self) -> bool:
        return bool(self.hook or self.watchers or self.faults.down or self._effects.held)

    # Sending

    def send(self, path: Path, headers: Sequence[bytes], payloads: Sequence[Buffer]) -> None:
        if self._watched() or not self.faults.spare(self._name, len(headers)):
            self._send_each(path, headers, payloads)
        else:
            self._send_run(path, headers, payloads)

    def _send_run(self, path: Path, headers: Sequence[bytes], payloads: Sequence[Buffer]) -> None:
        if self._paused is None:
            self._port.send_plain(path, headers, payloads)
        elif self._port.powered:
            self._paused.append(partial(self._send_run, path, headers, list(map(bytes, payloads))))

    def _send_each(self, path: Path, headers: Sequence[bytes], payloads: Sequence[Buffer]) -> None:
        """Looks at every packet. Those that nothing touches still leave in batches."""
        port, name = self._port, self._name
        peer = port.directory.name(path.address)
        start = 0
        for index, (header, payload) in enumerate(zip(headers, payloads, strict=True)):
            if not port.powered:
                return
            if not self._watched() and self.faults.spare(name, 1):
                continue
            body = header + payload
            summary = port.framing.describe(port.host.underlay, path.address, body)
            body, fate = self._hooked(path, body, summary, outgoing=True)
            fate, rules = self._judge(name, peer, summary, fate)
            if not (fate or rules or self._watched()):
                continue
            if start < index:
                self._send_run(path, headers[start:index], payloads[start:index])
            start = index + 1
            self._send_one(path, body, summary, fate, rules)
            for watcher in list(self.watchers):
                watcher(summary)
        if start < len(headers):
            self._send_run(path, headers[start:], payloads[start:])

    def _send_one(
        self, path: Path, body: bytes, summary: Summary, fate: Fate | None, rules: list[Rule]
    ) -> None:
        if self._paused is not None:
            self._paused.append(partial(self._send_one, path, body, summary, fate, rules))
            return
        port = self._port
        path = port.medium.stamp(path, body)
        datagram = port.framing.seal(path, [body], [b""])
        sent = port.outgoing(path, datagram, len(datagram))
        port.env.counters["tx_packets"] += 1
        port.env.counters["tx_bytes"] += len(datagram)
        if port.recorder:
            port.recorder.record(sent, traced=False)
        self._effects.cross(
            sent,
            summary,
            fate,
            rules,
            lambda left: port.transmit(path.address, left, len(left), path.envelope),
        )

    # In either direction

    def _judge(
        self, sender: str, receiver: str, summary: Summary, fate: Fate | None
    ) -> tuple[Fate | None, list[Rule]]:
        for name in (sender, receiver):
            if name in self.faults.down:
                return link_down(name), []
        if fate and fate.lost:
            return fate, []
        return fate, self.faults.hits(sender, receiver, summary)

    def _hooked(
        self, path: Path, body: bytes, summary: Summary, outgoing: bool
    ) -> tuple[bytes, Fate | None]:
        if self.hook is None:
            return body, None
        port, self.hooked = self._port, True
        peer = port.directory.name(path.address)
        onward = path if outgoing else way_back(path)
        crossing = hooks.Crossing(
            summary, outgoing, peer, port.env.now(), partial(self._inject, onward)
        )
        packet = port.framing.dissect(body)
        before = bytes(packet)
        packet = hooks.call(self.hook, packet, crossing)
        if crossing.dropped:
            return body, DROPPED_BY_HOOK
        if bytes(packet) == before:
            return body, None
        return port.framing.assemble(packet), CHANGED_BY_HOOK

    def _inject(self, path: Path, packet: Packet, outgoing: bool, delay: int) -> None:
        port = self._port
        body = port.framing.assemble(packet)

        def go() -> None:
            if outgoing:
                summary = port.framing.describe(port.host.underlay, path.address, body)
                self._send_one(path, body, summary, INJECTED_BY_HOOK, [])
            else:
                why = f"{INJECTED_BY_HOOK}, into its own node"
                port.env.log("fault", "injected", why=why)
                port.hand_over(path, memoryview(body), len(body), len(body) or 1)
                port.end_of_burst()

        port.env.later(delay, "an injected packet", go)

    # Receiving

    def arrive(self, source: str, envelope: Envelope, batch: memoryview, stride: int) -> None:
        port = self._port
        foreign = source not in port.directory.own  # our own nodes apply faults as they send
        if not (self._watched() or (foreign and self.faults.rules)):
            port.arrive(source, envelope, batch, stride)
        elif len(batch) > stride:
            for one in split(batch, stride):
                self.arrive(source, envelope, one, len(one))
        elif port.powered:
            try:
                arrival = port.framing.open(source, envelope, batch, stride)
            except Refused as refusal:
                port.refuse(port.incoming(source, envelope, DONT_FRAGMENT, batch), refusal, foreign)
            else:
                packet = port.incoming(source, envelope, arrival.ident, batch)
                if arrival.path.group:
                    packet = packet._replace(destination=arrival.path.group)
                elif ends := arrival.path.ends:
                    packet = packet._replace(source=ends[1], destination=ends[0])
                self._examine(packet, arrival, foreign)

    def _examine(self, packet: Datagrams, arrival: Arrival, foreign: bool) -> None:
        port = self._port
        summary = port.framing.describe(packet.source, packet.destination, arrival.data)
        if foreign:
            fate, rules = self._judge(port.directory.name(packet.source), self._name, summary, None)
            self._effects.cross(
                packet, summary, fate, rules, partial(self._reopen, packet, summary)
            )
        elif self._name in self.faults.down:
            self._effects.on_arrival(packet, summary, link_down(self._name))
        else:
            self._accept(packet, arrival, summary)

    def _reopen(self, original: Datagrams, summary: Summary, datagram: bytes) -> None:
        port, packet = self._port, original._replace(data=datagram)
        try:
            arrival = port.framing.open(
                packet.source, packet.envelope, memoryview(datagram), len(datagram)
            )
        except Refused as refusal:
            port.refuse(packet, refusal, traced=False)
        else:
            self._accept(packet, arrival, summary)
            port.end_of_burst()

    def _accept(self, packet: Datagrams, arrival: Arrival, summary: Summary) -> None:
        self._port.saw(packet, traced=False)
        for watcher in list(self.watchers):
            watcher(summary)
        kept = packet._replace(data=bytes(packet.data))  # a pause outlasts the medium's buffer
        self._hand_over(kept, arrival.path, bytes(arrival.data), summary)

    def _hand_over(self, packet: Datagrams, path: Path, body: bytes, summary: Summary) -> None:
        port = self._port
        if self._paused is not None:
            self._paused += [
                partial(self._hand_over, packet, path, body, summary),
                port.end_of_burst,
            ]
        elif port.powered:
            body, fate = self._hooked(path, body, summary, outgoing=False)
            if fate:
                self._effects.on_arrival(packet, summary, fate)
            if not (fate and fate.lost):
                port.hand_over(path, memoryview(body), len(body), len(body) or 1)
