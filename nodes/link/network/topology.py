"""Which switches and links there are, and the shortest ways through them.

Nodes are placed one at a time, since a test adds them to its lab as it goes.
"""

import re
from collections import deque
from collections.abc import Collection
from fnmatch import fnmatchcase
from itertools import islice
from typing import NamedTuple

from nodes.base.config import at, join
from nodes.base.errors import InputError, unknown
from nodes.link.network.spec import MAX_LINKS, MAX_SWITCHES, LinkSpec, NetworkSpec, ReceiverSpec

STAR = "switch"
_SWITCH_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_USUAL_LEAVES = _USUAL_SPINES = 2
_USUAL_K = 4

Hops = frozenset[tuple[str, str]]
"""Links, each in both of its directions."""
Place = tuple[str, ...]
"""A switch, or the two ends of a link."""


class Link(NamedTuple):
    near: str  # the node, if it joins one
    far: str
    rate: int
    latency: int

    def __str__(self) -> str:
        return f"{self.near}-{self.far}"


class Topology:
    def __init__(self, spec: NetworkSpec) -> None:
        self.links: list[Link] = []
        self.neighbours: dict[str, list[str]] = {}  # of each switch, among the switches
        self.homes: dict[str, str] = {}  # each node's switch
        self._spec = spec
        self._written = _written_links(spec)
        self._between = {frozenset(link.between): link for link in self._written.values()}
        self._spines: list[str] = []
        self._leaves: list[str] = []
        self._dealt = 0
        self._distances: dict[tuple[str, Hops], dict[str, int]] = {}
        _LAYOUTS[spec.topology or ("named" if spec.switches else "star")](self)
        for key, link in self._written.items():
            near, far = link.between
            if self._is_switch(near) and self._is_switch(far):
                if not self._is_link(near, far):
                    raise at(key, f"a {spec.topology or 'star'} has no link from {near} to {far}")
            elif not (self._is_switch(near) or self._is_switch(far)):
                raise at(key, self._no_switch(near, far))

    def _no_switch(self, near: str, far: str) -> str:
        why = unknown("switch", far, self.neighbours)
        return f"one end must be a switch, and neither {near} nor {far} is: {why}"

    def _is_switch(self, name: str) -> bool:
        grows = self._spines and self._spec.nodes_per_leaf and not self._spec.leaves
        return name in self.neighbours or bool(grows and re.fullmatch(r"leaf[1-9]\d{0,3}", name))

    def _is_link(self, near: str, far: str) -> bool:
        """Between switches, of which a leaf may be still to come."""
        return far in self.neighbours.get(near, ()) or (near in self._spines) != (
            far in self._spines
        )

    def _lay_out_star(self) -> None:
        self._add_switch(STAR)

    def _lay_out_by_name(self) -> None:
        for name in self._spec.switches:
            if not _SWITCH_NAME.fullmatch(name):
                why = f"{name!r} is no name: use up to 64 letters, digits, - and _"
                raise at("network.switches", why)
            if name in self.neighbours:
                raise at("network.switches", f"{name} is named twice")
            self._add_switch(name)
        for link in self._written.values():
            if all(map(self._is_switch, link.between)):
                self._add_link(link.between[0], link.between[1], link, self._spec.rate)

    def _lay_out_leaves(self) -> None:
        spec = self._spec
        self._spines = [f"spine{n + 1}" for n in range(spec.spines or _USUAL_SPINES)]
        for spine in self._spines:
            self._add_switch(spine)
        self._leaf(spec.leaves or (1 if spec.nodes_per_leaf else _USUAL_LEAVES))

    def _lay_out_fat_tree(self) -> None:
        """k pods, in each of which k/2 edge switches reach the cores through k/2 others."""
        k = self._spec.k or _USUAL_K
        half = k // 2
        self._leaves, aggs, cores = (
            [f"{tier}{n + 1}" for n in range(count * half)]
            for tier, count in (("edge", k), ("agg", k), ("core", half))
        )
        for name in (*self._leaves, *aggs, *cores):
            self._add_switch(name)
        for index, (edge, agg) in enumerate(zip(self._leaves, aggs, strict=True)):
            pod, place = divmod(index, half)
            for n in range(half):
                self._add_uplink(edge, aggs[pod * half + n])
                self._add_uplink(agg, cores[place * half + n])

    def _add_uplink(self, lower: str, upper: str) -> None:
        written = self._between.get(frozenset((lower, upper)))
        self._add_link(lower, upper, written, self._spec.uplink_rate or self._spec.rate)

    def _leaf(self, number: int) -> str:
        """Adds any leaves that are still missing up to this one."""
        while len(self._leaves) < number:
            self._leaves.append(leaf := f"leaf{len(self._leaves) + 1}")
            self._add_switch(leaf)
            for spine in self._spines:
                self._add_uplink(leaf, spine)
        return self._leaves[number - 1]

    def _add_switch(self, name: str) -> None:
        if len(self.neighbours) == MAX_SWITCHES:
            raise at("network", f"the limit is {MAX_SWITCHES:,} switches")
        if name in self.homes:
            raise at("network", f"{name} is the name of both a node and a switch")
        self.neighbours[name] = []
        self._distances.clear()

    def _add_link(self, near: str, far: str, written: LinkSpec | None, rate: int) -> None:
        if len(self.links) == MAX_LINKS:
            raise at("network", f"the limit is {MAX_LINKS:,} links")
        latency = self._spec.latency
        if written:
            rate = written.rate or rate
            latency = latency if written.latency is None else written.latency
        self.links.append(Link(near, far, rate, latency))
        if near in self.neighbours:
            self.neighbours[near].append(far)
            self.neighbours[far].append(near)

    def place(self, node: str, service: bool = False) -> None:
        """Links a node to its switch. A fabric's `service` needs no link of the user's."""
        if self._is_switch(node):
            raise at("network", f"{node} is the name of both a node and a switch")
        own = [
            (key, far, link)
            for key, link in self._written.items()
            for near, far in (link.between, link.between[::-1])
            if self._is_switch(far) and not self._is_switch(near) and fnmatchcase(node, near)
        ]
        if len(own) > 1:
            raise at(own[1][0], f"{node} has one port, and {own[0][0]} has taken it")
        if own:
            _, home, written = own[0]
            if home not in self.neighbours:
                self._leaf(int(home.removeprefix("leaf")))
        else:
            home, written = self._usual_home(node, service), None
        for other, there in islice(self.homes.items(), 1):
            if not self.joins(home, there):
                why = f"there is no path from {node} (on {home}) to {other} (on {there})"
                raise at("network.links", why)
        self._add_link(node, home, written, self._spec.rate)
        self.homes[node] = home

    def _usual_home(self, node: str, service: bool) -> str:
        spec = self._spec
        if service:
            return (self._leaves or list(self.homes.values()) or list(self.neighbours))[0]
        if spec.switches:
            raise at("network.links", f"there is no path to {node}: no link joins it to a switch")
        if not self._leaves:
            return STAR
        each, leaves = spec.nodes_per_leaf, spec.leaves
        if spec.topology == "fat-tree":
            each, leaves = each or (spec.k or _USUAL_K) // 2, len(self._leaves)
        if each is None:
            number = self._dealt % len(self._leaves) + 1
        else:
            number = self._dealt // each + 1
            if leaves and number > leaves:
                tier = "leaves" if self._spines else "edge switches"
                raise at("network", f"{leaves} {tier} of {each} nodes have no place for {node}")
        self._dealt += 1
        return self._leaf(number)

    def check_names(self, nodes: Collection[str]) -> None:
        """For when all the nodes are known."""
        ends = [(key, end) for key, link in self._written.items() for end in link.between]
        for key, end in ends:
            if not (self._is_switch(end) or any(fnmatchcase(node, end) for node in nodes)):
                raise at(key, unknown("node or switch", end, [*nodes, *self.neighbours]))
        for name in self._spec.receivers:
            if not any(fnmatchcase(node, name) for node in nodes):
                raise at(join("network.receivers", name), unknown("node", name, nodes))

    def receiver(self, node: str) -> ReceiverSpec | None:
        receivers = self._spec.receivers
        fitting = (receivers[name] for name in receivers if fnmatchcase(node, name))
        return receivers.get(node) or next(fitting, None)

    def place_named(self, name: str) -> Place | None:
        """A switch, or a link as A-B. Names may hold hyphens, so each is tried as the middle."""
        if self._is_switch(name):
            return (name,)
        for middle in (index for index, sign in enumerate(name) if sign == "-"):
            ends = name[:middle], name[middle + 1 :]
            for near, far in (ends, ends[::-1]):
                between_switches = self._is_switch(near) and self._is_switch(far)
                if self.homes.get(near) == far or (between_switches and self._is_link(near, far)):
                    return ends
        return None

    def joins(self, switch: str, last: str, avoided: Hops = frozenset()) -> bool:
        return switch in self._distances_to(last, avoided)

    def next_hops(self, switch: str, last: str, avoided: Hops = frozenset()) -> list[str]:
        """The neighbours of a switch that lie on a shortest way to the switch `last`."""
        distances = self._distances_to(last, avoided)
        return [
            hop
            for hop in self.neighbours[switch]
            if (switch, hop) not in avoided and distances[hop] < distances[switch]
        ]

    def _distances_to(self, last: str, avoided: Hops) -> dict[str, int]:
        if (last, avoided) not in self._distances:
            found = self._distances[last, avoided] = {last: 0}
            waiting = deque([last])
            while waiting:
                for hop in self.neighbours[switch := waiting.popleft()]:
                    if hop not in found and (switch, hop) not in avoided:
                        found[hop] = found[switch] + 1
                        waiting.append(hop)
        return self._distances[last, avoided]


_LAYOUTS = {
    "star": Topology._lay_out_star,
    "leaf-spine": Topology._lay_out_leaves,
    "fat-tree": Topology._lay_out_fat_tree,
    "named": Topology._lay_out_by_name,
}


def _written_links(spec: NetworkSpec) -> dict[str, LinkSpec]:
    """The links of the table, by their keys."""
    links: dict[str, LinkSpec] = {}
    seen: dict[frozenset[str], str] = {}
    for index, given in enumerate(spec.links, 1):
        key = f"network.links[{index}]"
        link = given if isinstance(given, LinkSpec) else LinkSpec(between=given)
        if len(link.between) != 2:
            raise InputError(f'{key}: a link has two ends, as in ["client", "switch"]')
        if len(ends := frozenset(link.between)) == 1:
            raise at(key, f"it joins {link.between[0]} to itself")
        if ends in seen:
            raise at(key, f"{seen[ends]} already joins {' and '.join(link.between)}")
        links[key], seen[ends] = link, key
    return links
