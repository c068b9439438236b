"""Chooses each flow's way among the shortest, and finds the flows whose choices collided."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import pairwise
from random import Random

from nodes.base.env import Env
from nodes.link.directory import Host
from nodes.link.network.event_queue import PS
from nodes.link.network.link_layer import LinkLayer
from nodes.link.network.ports import CNP_LANE, LinkPort, Route
from nodes.link.network.timeline import RateSeries
from nodes.link.network.topology import Hops, Topology
from wire.codec.inet import Envelope
from wire.network_report import CollisionReport, FlowName

NO_FLOW = -1
"""In place of a QP's number, for a packet that needs no turn, such as an ACK."""

_FRAMES_OF_A_QUEUE = 8  # fewer can meet by chance on a link that has room for them all


class Router:
    def __init__(
        self,
        topology: Topology,
        ports: Mapping[tuple[str, str], LinkPort],
        layer: LinkLayer,
        env: Env,
        sprays: bool,
    ) -> None:
        self.hosts: dict[str, Host] = {}  # by address
        self.avoided: Hops = frozenset()
        self.rates: dict[tuple[str, str], RateSeries] = {}
        self.latest: dict[FlowName, Route] = {}
        self.sprays = sprays
        self._topology, self._ports, self._layer = topology, ports, layer
        self._salt = env.rng.getrandbits(64)
        self._dice = env.stream("spraying")
        self._routes: dict[tuple[object, ...], Route] = {}
        self._chosen: defaultdict[LinkPort, list[Route]] = defaultdict(list)  # where ECMP chose

    def port_of(self, address: str) -> LinkPort | None:
        host = self.hosts.get(address)
        return self._ports[host.name, self._topology.homes[host.name]] if host else None

    def route(
        self, sender: Host, address: str, label: bytes, envelope: Envelope, qpn: int, urgent: bool
    ) -> Route | None:
        """At each switch, a hash of the flow chooses among the shortest ways, or else chance."""
        if (receiver := self.hosts.get(address)) is None:
            return None
        topology, ends = self._topology, (sender.name, receiver.name)
        way, avoided = [sender.name], self.avoided
        if receiver.name != sender.name:
            switch, last = (topology.homes[name] for name in ends)
            if not topology.joins(switch, last, avoided):
                avoided = frozenset()  # so its packets are lost at a link that is down
            draw = self._dice if self.sprays else Random(f"{self._salt}/{ends}/{label.hex()}")
            way.append(switch)
            while way[-1] != last:
                way.append(draw.choice(topology.next_hops(way[-1], last, avoided)))
            way.append(receiver.name)
        key = envelope, qpn, urgent, *way
        if (route := self._routes.get(key)) is None:
            route = self._routes[key] = self._along(way, sender, receiver, envelope, qpn, urgent)
            if route.flow and len(way) > 3 and not self.sprays:
                self._note_choices(route, way[1], way[-2], avoided)
        if route.flow:
            self.latest[route.flow] = route
        return route

    def _along(
        self, way: list[str], near: Host, far: Host, envelope: Envelope, qpn: int, urgent: bool
    ) -> Route:
        ends = near.name, far.name
        priority = CNP_LANE if urgent else self._layer.priority(envelope)
        lanes = [self._ports[hop].lane(priority) for hop in pairwise(way)]
        flow = None if urgent or qpn == NO_FLOW else FlowName(*ends, qpn or None)
        rates = self.rates.setdefault(ends, RateSeries())
        route = Route(*ends, near.underlay, far.underlay, flow, lanes, rates, envelope, urgent)
        for lane in lanes if flow else ():
            lane.routes.append(route)
        # A switch bridges among its own nodes. Between switches, each one is an IP router.
        if self._layer.roce and (routers := len(lanes) - 1) > 1:
            if envelope.hop_limit > routers:
                route.envelope = envelope._replace(hop_limit=envelope.hop_limit - routers)
            else:
                route.expires_at = envelope.hop_limit - 1
        return route

    def _note_choices(self, route: Route, first: str, last: str, avoided: Hops) -> None:
        """A link was chosen if the shortest ways have others as far from the sender."""
        reached = {first}
        for lane in route.lanes[1:-1]:
            hops = [hop for at in reached for hop in self._topology.next_hops(at, last, avoided)]
            if len(hops) > 1:
                self._chosen[lane.port].append(route)
            reached = set(hops)

    def collisions(self, largest_frame: int) -> list[CollisionReport]:
        queued = _FRAMES_OF_A_QUEUE * largest_frame
        busy = (
            (port, routes) for port, routes in self._chosen.items() if port.depths.peak > queued
        )
        found = [one for port, routes in busy for one in _collision(port, routes)]
        return sorted(found, key=lambda one: -one.shared_ns)


def _collision(port: LinkPort, routes: list[Route]) -> Iterator[CollisionReport]:
    changes = sorted(
        (time, begins, index)
        for index, route in enumerate(routes)
        for start, end in route.spells
        for time, begins in ((start, True), (end, False))
    )
    sending: set[int] = set()
    met: set[int] = set()
    shared = 0
    for (time, begins, index), (until, _, _) in pairwise(changes):
        (sending.add if begins else sending.discard)(index)
        if len(sending) > 1:
            shared += until - time
            met |= sending
    flows = list(dict.fromkeys(flow for index in sorted(met) if (flow := routes[index].flow)))
    if len(flows) > 1:
        yield CollisionReport(
            device=port.device, peer=port.peer.device, flows=flows, shared_ns=shared // PS
        )
