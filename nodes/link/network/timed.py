"""Builds the network that a `[network]` table describes, routes on it, and records what it does."""

from collections.abc import Callable, Mapping
from functools import partial
from random import Random
from typing import NamedTuple

from nodes.base.config import join
from nodes.base.env import Env
from nodes.link.directory import Host
from nodes.link.faults.fate import Action, Fate
from nodes.link.network.buffer import SWITCH_SHARE, SharedBuffer, headroom
from nodes.link.network.deadlock import find_cycle
from nodes.link.network.event_queue import PS, EventQueue
from nodes.link.network.host_port import HostPort, NetworkMedium
from nodes.link.network.line_rate import CongestionControl
from nodes.link.network.link_layer import DATA_PRIORITY, LinkLayer
from nodes.link.network.ports import Frame, LinkPort, Route
from nodes.link.network.report import PortReport, describe_deadlock, port_report
from nodes.link.network.spec import NetworkSpec
from nodes.link.network.switch import SwitchPort
from nodes.link.network.timeline import QueueSeries, RateSeries, Timeline
from nodes.link.network.topology import Link, Topology
from wire.capture.amendments import Amendment, amendment
from wire.capture.writer import packet_block
from wire.codec.inet import Envelope, mac_address
from wire.layers.pfc import pause_frame

_RECEIVE_BUFFER = 1 << 20  # of an adapter, beside its headroom
_MOST_SERIES = 16  # of each kind, in a timeline


class Capture(NamedTuple):
    """Where the network writes what it does to packets."""

    epoch_ns: int
    write: Callable[[bytes, list[str]], object]  # a block, for the trace and these nodes' captures
    amend: Callable[[Amendment], object]


class TimedNetwork:
    """`env` is the network's own: its timers are never held, and its log belongs to no node."""

    def __init__(
        self, spec: NetworkSpec, layer: LinkLayer, env: Env, capture: Capture | None = None
    ) -> None:
        self.topology = Topology(spec)
        self.deadlock: list[str] = []
        self.names: dict[str, str] = {}  # of switches and nodes, by their ports' MAC addresses
        self._spec = spec
        self._layer = layer
        self._env = env
        self._capture = capture
        self._events = EventQueue(env.timers)
        self._ports: dict[tuple[str, str], LinkPort] = {}
        self._buffers: dict[str, SharedBuffer] = {}
        self._host_ports: dict[str, HostPort] = {}
        self._hosts: dict[str, Host] = {}  # by address
        self._rates: dict[tuple[str, str], RateSeries] = {}
        self._largest = 0
        self._salt = env.rng.getrandbits(64)

    # Building

    def add(self, host: Host, mtu: int, service: bool = False) -> None:
        """Links a node to its switch. Raises InputError if the table has no place for it."""
        built = len(self._ports) // 2
        self.topology.place(host.name, service)
        self._hosts[host.underlay] = host
        ports = [port for link in self.topology.links[built:] for port in self._link(link, host)]
        if (largest := self._layer.largest_frame(mtu)) > self._largest:
            self._largest, ports = largest, list(self._ports.values())
        for port in ports:
            buffer = self._buffers[port.device]
            if isinstance(port, HostPort) and not self._written_buffer(port.device):
                buffer.resize(_RECEIVE_BUFFER + headroom(port, self._layer, self._largest))
            buffer.fit(self._layer, self._largest, port)

    def check_buffers(self) -> None:
        for buffer in self._buffers.values():
            buffer.check(self._largest)

    def _written_buffer(self, node: str) -> int | None:
        receiver = self.topology.receiver(node)
        return receiver.buffer if receiver else None

    def _link(self, link: Link, host: Host) -> tuple[LinkPort, LinkPort]:
        near = (
            self._host_port(link, host)
            if link.near == host.name
            else self._switch_port(link, link.near, link.far)
        )
        far = self._switch_port(link, link.far, link.near)
        near.peer, far.peer = far, near
        for port in (near, far):
            self._ports[port.device, port.peer.device] = port
            self.names[port.mac.hex(":")] = port.device
            self._buffers[port.device].ports.append(port)
        return near, far

    def _host_port(self, link: Link, host: Host) -> HostPort:
        name, mac = host.name, mac_address(host.underlay)
        size, key = self._written_buffer(name) or 0, join("network.receivers", f"{name}.buffer")
        buffer = self._buffers[name] = SharedBuffer(name, size, self._spec.pfc, 1, key)
        port = HostPort(self._events, self._layer, self, link, name, mac, buffer)
        if receiver := self.topology.receiver(name):
            port.intake_rate = receiver.rate
        self._host_ports[name] = port
        return port

    def _switch_port(self, link: Link, switch: str, peer: str) -> SwitchPort:
        spec = self._spec
        if switch not in self._buffers:
            buffer = SharedBuffer(switch, spec.buffer, spec.pfc, SWITCH_SHARE, "network.buffer")
            self._buffers[switch] = buffer
        buffer = self._buffers[switch]
        number = list(self.topology.neighbours).index(switch) + 1
        mac = b"\x02\x01" + number.to_bytes(2) + (len(buffer.ports) + 1).to_bytes(2)
        port = SwitchPort(self._events, self._layer, self, link, switch, mac, buffer)
        if ecn := spec.marking:
            port.mark_by(ecn, self._env.stream(f"marks from {switch} to {peer}"))
        return port

    def medium(
        self, env: Env, host: Host, control: Callable[[int], CongestionControl] | None
    ) -> NetworkMedium:
        """`control` makes the adapter's congestion control, given its link's rate."""
        port, ecn = self._host_ports[host.name], self._spec.marking is not None
        router = partial(self._route, host)
        return NetworkMedium(env, port, router, control(port.rate) if control else None, ecn)

    def _route(self, sender: Host, address: str, label: bytes, envelope: Envelope) -> Route | None:
        """ECMP: at each switch, a hash of the flow chooses among the shortest ways."""
        if (receiver := self._hosts.get(address)) is None:
            return None
        ends = sender.name, receiver.name
        ports: list[LinkPort] = []
        if receiver.name != sender.name:
            switch, last = (self.topology.homes[name] for name in ends)
            draw = Random(f"{self._salt}/{ends}/{label.hex()}")
            while switch != last:
                hop = draw.choice(self.topology.next_hops(switch, last))
                ports.append(self._ports[switch, hop])
                switch = hop
            ports.append(self._ports[last, receiver.name])
        rates = self._rates.setdefault(ends, RateSeries())
        route = Route(*ends, sender.underlay, ports, rates, envelope)
        # A switch bridges among its own nodes. Between switches, each one is an IP router.
        if self._layer.roce and len(ports) > 1:
            if envelope.hop_limit > len(ports):
                route.envelope = envelope._replace(hop_limit=envelope.hop_limit - len(ports))
            else:
                route.expires_at = envelope.hop_limit - 1
        return route

    # Callbacks from the ports

    def dropped(self, port: LinkPort, frame: Frame, why: str) -> None:
        fate, route = str(Fate(Action.DROPPED, why)), frame.route
        self._env.log(
            "network", Action.DROPPED.value, sender=route.sender, receiver=route.receiver, why=fate
        )
        self._amend(frame, fate)

    def marked(self, frame: Frame) -> None:
        self._amend(frame, "")

    def _amend(self, frame: Frame, comment: str) -> None:
        if capture := self._capture:
            time_ns = capture.epoch_ns + frame.sent_ns
            capture.amend(amendment(time_ns, frame.datagram, comment, frame.marked))

    def sent_pause(self, port: LinkPort, quanta: int) -> None:
        if (capture := self._capture) and self._layer.ethernet:
            frame = pause_frame(port.mac, DATA_PRIORITY, quanta)
            nodes = [end.device for end in (port, port.peer) if isinstance(end, HostPort)]
            capture.write(packet_block(capture.epoch_ns + self._env.now(), frame), nodes)

    def stuck(self, port: LinkPort) -> None:
        between_switches = isinstance(port, SwitchPort) and isinstance(port.peer, SwitchPort)
        if between_switches and not self.deadlock and (cycle := find_cycle(self._ports.values())):
            self.deadlock = [port.device for port in cycle]
            why = describe_deadlock(self.deadlock)
            stopped_ns = max(port.paused_at or 0 for port in cycle) // PS
            self._env.log(
                "network", "pfc-deadlock", switches=self.deadlock, stopped_ns=stopped_ns, why=why
            )

    # Results

    def port_reports(self, now_ns: int) -> list[PortReport]:
        """A pause that still holds counts until `now_ns`."""
        return [port_report(port, now_ns * PS) for port in self._ports.values()]

    def timeline(self, now_ns: int) -> Timeline:
        """Of the busiest pairs of nodes, the deepest queues and the longest pauses."""
        now, ports = now_ns * PS, self._ports.values()
        rates = {f"{a} to {b}": series for (a, b), series in self._rates.items()}
        named = {f"into {p.device}" if isinstance(p, HostPort) else str(p): p for p in ports}
        pauses = {str(port): port.pauses.points(port.paused_at, now) for port in ports}
        paused = {str(port): port.time_paused(now) for port in ports}
        return Timeline(
            {name: rates[name].points() for name in _most({n: s.total for n, s in rates.items()})},
            _highest({name: port.depths for name, port in named.items()}),
            {name: pauses[name] for name in _most(paused)},
            _highest({name: port.marks_so_far for name, port in named.items()}),
            _highest({name: port.drops_so_far for name, port in named.items()}),
        )


def _highest(levels: Mapping[str, QueueSeries]) -> dict[str, list[tuple[int, int]]]:
    return {name: levels[name].points() for name in _most({n: s.peak for n, s in levels.items()})}


def _most(weights: Mapping[str, float]) -> list[str]:
    """The names with the most weight, in their given order, less any under 1% of the top."""
    chosen = set(sorted(weights, key=lambda name: -weights[name])[:_MOST_SERIES])
    least = max(weights.values(), default=0) / 100
    return [name for name in weights if name in chosen and weights[name] > least]
