"""Links and switches that are down or slow, and the routes that follow them after a while."""

from collections.abc import Mapping

from nodes.base.env import Env, Event
from nodes.link.network.event_queue import PS, Call, EventQueue
from nodes.link.network.host_port import HostPort
from nodes.link.network.ports import LinkPort
from nodes.link.network.routing import Router
from nodes.link.network.topology import Hops, Place, Topology
from wire.network_report import OutageReport


def _outage(place: Place, rule: str, start_ns: int, rate: int | None = None) -> OutageReport:
    return OutageReport(
        name="-".join(place),
        state="slow" if rate else "down",
        ends=list(place),
        rule=rule,
        start_ns=start_ns,
        rate_bps=rate,
    )


class Outages:
    def __init__(
        self,
        env: Env,
        events: EventQueue,
        topology: Topology,
        ports: Mapping[tuple[str, str], LinkPort],
        router: Router,
        reroute: int,
    ) -> None:
        self.all: list[OutageReport] = []
        self.active: list[OutageReport] = []
        self._env, self._events, self._topology = env, events, topology
        self._ports, self._router, self._reroute = ports, router, reroute
        self._down: Hops = frozenset()  # between switches
        self._unplugged: dict[str, OutageReport] = {}  # by adapter

    def begin(self, place: Place, rule: str, lasts: int | None, rate: int | None = None) -> None:
        """With a `rate` it is slow, and otherwise down. `lasts` is only for the log."""
        outage = _outage(place, rule, self._env.now(), rate)
        self.all.append(outage)
        self.active.append(outage)
        fields = {"place": outage.name, "for_ns": lasts, "why": rule}
        if rate:
            self._env.log("fault", "link-slow", rate_bps=rate, **fields)
        else:
            self._env.log("fault", "link-down", partitions=self._partitions(), **fields)
        self.apply()

    def end(self, outage: OutageReport, why: str) -> None:
        outage.end_ns = self._env.now()
        self.active = [other for other in self.active if other is not outage]
        self._env.log("fault", "link-up", place=outage.name, why=why)
        self.apply()

    def follow(self, event: Event) -> None:
        """Lists `link-down NODE` too, which the nodes carry out themselves and log as faults."""
        node, name = event["node"], event["event"]
        if name == "link-down" and node in self._topology.homes:
            outage = _outage((node, self._topology.homes[node]), event["why"], event["time_ns"])
            if self._unplugged.setdefault(node, outage) is outage:  # a restarted node says it again
                self.all.append(outage)
        elif name == "link-up" and node in self._unplugged:
            self._unplugged.pop(node).end_ns = event["time_ns"]
        elif name == "dropped":
            ends = [end for end in (event["sender"], event["receiver"]) if end in self._unplugged]
            if ends:
                outage = self._unplugged[ends[0]]
                outage.drops += 1
                event["link"] = outage.name  # as for a packet that the network itself loses

    def _over(self, hop: tuple[str, str]) -> list[OutageReport]:
        return [outage for outage in self.active if all(end in hop for end in outage.ends)]

    def _hops_down(self) -> Hops:
        return frozenset(
            hop for hop in self._ports if any(one.state == "down" for one in self._over(hop))
        )

    def _partitions(self) -> bool:
        """Whether some two adapters have no way to each other."""
        down, homes = self._hops_down(), self._topology.homes
        first = next(iter(homes.values()), "")
        return any(
            (name, home) in down or not self._topology.joins(home, first, down)
            for name, home in homes.items()
        )

    def apply(self) -> None:
        """Gives every port the state that the outages now leave it."""
        now = self._events.now()
        for hop, port in self._ports.items():
            outages = self._over(hop)
            port.rate = min([port.link.rate, *(one.rate_bps for one in outages if one.rate_bps)])
            if (down := next((o for o in outages if o.state == "down"), None)) is not port.outage:
                port.set_outage(now, down)
        switches = self._topology.neighbours
        hops = frozenset(hop for hop in self._hops_down() if all(end in switches for end in hop))
        if hops != self._down:
            self._down = hops
            self._events.at(now + self._reroute * PS, Call(self._avoid, hops))

    def _avoid(self, now: int, hops: Hops) -> None:
        self._router.avoided = hops
        links = {str(self._ports[hop].link) for hop in hops}
        self._env.log("network", "rerouted", avoiding=sorted(links))
        for port in self._ports.values():
            if isinstance(port, HostPort) and port.medium:
                port.medium.forget_routes()
