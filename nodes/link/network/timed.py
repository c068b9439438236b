"""Builds the network that a `[network]` table describes, and records what it does."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from nodes.base.config import join
from nodes.base.env import Env
from nodes.base.units import format_duration
from nodes.link.congestion.control import ControlFactory
from nodes.link.directory import Host
from nodes.link.faults.fate import Fate
from nodes.link.network.buffer import SWITCH_SHARE, SharedBuffer, headroom
from nodes.link.network.event_queue import PS, EventQueue
from nodes.link.network.host_port import HostPort, NetworkMedium
from nodes.link.network.link_layer import LinkLayer
from nodes.link.network.outages import Outages
from nodes.link.network.pauses import Victims, find_cycle
from nodes.link.network.ports import Frame, Lane, LinkPort
from nodes.link.network.routing import Router
from nodes.link.network.spec import NetworkSpec
from nodes.link.network.switch import SwitchPort
from nodes.link.network.timeline import QueueSeries
from nodes.link.network.topology import Link, Topology
from wire.capture.amendments import Amendment, amendment
from wire.capture.writer import packet_block
from wire.codec.inet import mac_address
from wire.layers.pfc import pause_frame
from wire.network_report import FlowReport, Loss, NetworkReport, Timeline, describe_deadlock

_RECEIVE_BUFFER = 1 << 20  # of an adapter, beside its headroom
_MOST_SERIES = 16  # of each kind, in a timeline
_SLIGHT = 0.01  # of the largest: the rates and queues of mere ACKs stay below it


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
        self._cycle: list[Lane] = []  # of a deadlock that still holds
        self._victims = Victims()
        self._expired: dict[tuple[str, str], str] = {}  # by sender and receiver
        self._tap: Callable[[LinkPort, int, Frame], None] | None = None
        self.names: dict[str, str] = {}  # of switches and nodes, by their ports' MAC addresses
        self._spec = spec
        self.layer = layer
        self.env = env
        self._capture = capture
        self.events = EventQueue(env.timers)
        self._ports: dict[tuple[str, str], LinkPort] = {}
        self._buffers: dict[str, SharedBuffer] = {}
        self._host_ports: dict[str, HostPort] = {}
        self._largest = 0
        self.router = Router(self.topology, self._ports, layer, env, spec.routing == "spray")
        self.outages = Outages(
            env, self.events, self.topology, self._ports, self.router, spec.reroute
        )

    # Building

    def add(self, host: Host, mtu: int, service: bool = False) -> None:
        """Links a node to its switch. Raises InputError if the table has no place for it."""
        built = len(self._ports) // 2
        self.topology.place(host.name, service)
        self.router.hosts[host.underlay] = host
        ports = [port for link in self.topology.links[built:] for port in self._link(link, host)]
        if (largest := self.layer.largest_frame(mtu)) > self._largest:
            self._largest, ports = largest, list(self._ports.values())
        for port in ports:
            buffer = self._buffers[port.device]
            if isinstance(port, HostPort) and not self._written_buffer(port.device):
                room = headroom(port, self.layer, self._largest)
                buffer.resize(_RECEIVE_BUFFER + room * (len(self._spec.protected) or 1))
            buffer.fit(self.layer, self._largest, port)
        if self.outages.active:
            self.outages.apply()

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
        for priority in self._spec.protected:
            near.lane(priority, lossless=True)
        for port in (near, far):
            self._connect(port)
            self._ports[port.device, port.peer.device] = port
            self.names[port.mac.hex(":")] = port.device
            self._buffers[port.device].ports.append(port)
        return near, far

    def _host_port(self, link: Link, host: Host) -> HostPort:
        name, mac = host.name, mac_address(host.underlay)
        size, key = self._written_buffer(name) or 0, join("network.receivers", f"{name}.buffer")
        buffer = self._buffers[name] = SharedBuffer(name, size, bool(self._spec.protected), 1, key)
        port = HostPort(self.events, self.layer, self, link, name, mac, buffer)
        if receiver := self.topology.receiver(name):
            port.intake_rate = receiver.rate
        self._host_ports[name] = port
        return port

    def _switch_port(self, link: Link, switch: str, peer: str) -> SwitchPort:
        spec = self._spec
        if switch not in self._buffers:
            pfc = bool(spec.protected)
            buffer = SharedBuffer(switch, spec.buffer, pfc, SWITCH_SHARE, "network.buffer")
            self._buffers[switch] = buffer
        buffer = self._buffers[switch]
        number = list(self.topology.neighbours).index(switch) + 1
        mac = b"\x02\x01" + number.to_bytes(2) + (len(buffer.ports) + 1).to_bytes(2)
        port = SwitchPort(self.events, self.layer, self, link, switch, mac, buffer)
        port.watchdog = (spec.pfc_watchdog or 0) * PS
        if ecn := spec.marking:
            port.mark_by(ecn, self.env.stream(f"marks from {switch} to {peer}"))
        return port

    def medium(self, env: Env, host: Host, control: ControlFactory | None) -> NetworkMedium:
        port, ecn = self._host_ports[host.name], self._spec.marking is not None
        return NetworkMedium(env, host, port, self.router, control, ecn)

    @property
    def tapped(self) -> bool:
        return self._tap is not None

    def tap(self, tap: Callable[[LinkPort, int, Frame], None] | None) -> None:
        """Gives it each frame that has crossed a link, in place of the port that it came to."""
        self._tap = tap
        for port in self._ports.values():
            self._connect(port)

    def _connect(self, port: LinkPort) -> None:
        port.tap = partial(self._tap, port.peer) if self._tap else None

    # Callbacks from the ports

    def dropped(self, port: LinkPort, frame: Frame, reason: Loss, why: str) -> None:
        fate, route = str(Fate("dropped", why)), frame.route
        fields = {"sender": route.sender, "receiver": route.receiver, "why": fate}
        fields |= {"reason": reason, "device": port.device, "peer": port.peer.device}
        if reason == "hop_limit":
            self._expired[route.sender, route.receiver] = why
        if port.outage:
            port.outage.drops += 1
            fields["link"] = str(port.link)
        self.env.log("network", "dropped", **fields)
        self.altered(frame, fate)

    def altered(self, frame: Frame, fate: str = "") -> None:
        if capture := self._capture:
            time_ns = capture.epoch_ns + frame.sent_ns
            comment = "; ".join(filter(None, (fate, frame.note)))
            capture.amend(
                amendment(time_ns, frame.original or frame.datagram, comment, frame.marked)
            )

    def sent_pause(self, lane: Lane, quanta: int) -> None:
        if (capture := self._capture) and self.layer.ethernet:
            port = lane.port
            frame = pause_frame(port.mac, lane.priority, quanta)
            nodes = [end.device for end in (port, port.peer) if isinstance(end, HostPort)]
            capture.write(packet_block(capture.epoch_ns + self.env.now(), frame), nodes)

    def pause_ends(self, now: int, lane: Lane) -> None:
        self._victims.pause_ends(now, lane)
        if lane in self._cycle:  # a watchdog or a failed link has broken it
            self._cycle = []

    def tripped(self, lane: Lane) -> None:
        port = lane.port
        self.stuck(port)
        why = (
            f"priority {lane.priority} of the port from {port} was paused for "
            f"{format_duration(self._spec.pfc_watchdog or 0)}, so the watchdog drops its packets"
        )
        fields = {"device": port.device, "peer": port.peer.device, "priority": lane.priority}
        self.env.log("network", "pfc-watchdog", why=why, **fields)

    def stuck(self, port: LinkPort) -> None:
        between_switches = isinstance(port, SwitchPort) and isinstance(port.peer, SwitchPort)
        if between_switches and not self._cycle and (cycle := find_cycle(self._lossless())):
            self._cycle = cycle
            switches = [lane.port.device for lane in cycle]
            why = describe_deadlock(switches)
            stopped_ns = max(lane.paused_at or 0 for lane in cycle) // PS
            self.env.log(
                "network", "pfc-deadlock", switches=switches, stopped_ns=stopped_ns, why=why
            )

    def _lossless(self) -> Iterator[Lane]:
        return (port.lanes[n] for n in self._spec.protected for port in self._ports.values())

    # Results

    def report(self, now_ns: int, flows: list[FlowReport]) -> NetworkReport:
        """A pause that still holds counts until `now_ns`."""
        now = now_ns * PS
        return NetworkReport(
            flows=flows,
            ports=[port.report(now) for port in self._ports.values()],
            deadlock=[lane.port.device for lane in self._cycle],
            victims=self._victims.reports(now, self._lossless()),
            collisions=self.router.collisions(self._largest),
            outages=[replace(outage) for outage in self.outages.all],
            expired=[
                f"a packet from {sender} to {receiver} was lost, because {why}"
                for (sender, receiver), why in self._expired.items()
            ],
        )

    def timeline(self, now_ns: int) -> Timeline:
        """Of the busiest pairs of nodes, the deepest queues and the longest pauses."""
        now, ports = now_ns * PS, self._ports.values()
        rates = {f"{a} to {b}": series for (a, b), series in self.router.rates.items()}
        named = {f"into {p.device}" if isinstance(p, HostPort) else str(p): p for p in ports}
        pauses = {str(port): port.pauses.points(port.paused_at, now) for port in ports}
        paused = {str(port): port.time_paused(now) for port in ports}
        sent = {name: series.total for name, series in rates.items()}
        return Timeline(
            {name: rates[name].points() for name in _most(sent, _SLIGHT)},
            _highest({name: port.depths for name, port in named.items()}, _SLIGHT),
            {name: pauses[name] for name in _most(paused)},
            _highest({name: port.marks_so_far for name, port in named.items()}),
            _highest({name: port.drops_so_far for name, port in named.items()}),
        )


def _highest(
    levels: Mapping[str, QueueSeries], slight: float = 0
) -> dict[str, list[tuple[int, int]]]:
    peaks = {name: series.peak for name, series in levels.items()}
    return {name: levels[name].points() for name in _most(peaks, slight)}


def _most(weights: Mapping[str, float], slight: float = 0) -> list[str]:
    """The names with the most weight, in their given order, less any under `slight` of the top."""
    chosen = set(sorted(weights, key=lambda name: -weights[name])[:_MOST_SERIES])
    least = max(weights.values(), default=0) * slight
    return [name for name in weights if name in chosen and weights[name] > least]
