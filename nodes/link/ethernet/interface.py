"""A node's Ethernet interface: picks out the frames that are for it, and knows its neighbours."""

from collections.abc import Callable
from typing import NamedTuple

from nodes.base.env import Env
from nodes.base.timers import Callback
from nodes.link.directory import Directory, Host
from nodes.link.ethernet.settings import EthernetSettings
from nodes.link.media import Deliver, Medium
from nodes.link.media.cable import Plug
from wire.codec.ethernet import (
    SHORTEST_FRAME,
    BadFrame,
    Internet,
    Link,
    is_group,
    read_internet,
    read_link,
    vlan_of,
    vlan_tag,
)
from wire.codec.inet import PLAIN, PROTOCOL_UDP, Envelope, is_ipv4_group, mac_address
from wire.codec.neighbours import Query, read_query

_MAX_NEIGHBOURS = 4096
_ONE_FRAME = 1 << 20  # a stride that no frame reaches, even with a framing's additions
_UNSPECIFIED = ("0.0.0.0", "::")


class Neighbour(NamedTuple):
    mac: bytes
    tags: bytes


class Interface(Medium):
    """A Medium whose datagrams are whole frames."""

    def __init__(
        self, env: Env, host: Host, directory: Directory, plug: Plug, settings: EthernetSettings
    ) -> None:
        self.address = host.address
        self.mac = host.hardware_address
        self.wanted: Callable[[memoryview, Internet], bool] = lambda frame, internet: False
        """Whether an IP packet for this address is of the node's fabric."""
        self.on_query: Callable[[Query, memoryview], None] = self._pass_on
        """Takes ARP and neighbour discovery. By default the stack does."""
        self.on_neighbour: Callable[[str], None] = lambda address: None
        self.resolve: Callable[[str], None] = lambda address: None
        """Starts asking for a MAC address."""
        self._env = env
        self._directory = directory
        self._vlan = settings.vlan
        self._tags = b"" if settings.vlan is None else vlan_tag(settings.vlan, settings.priority)
        self._heard: dict[str, Neighbour] = {}
        self._cable = cable = plug(env, self.mac)
        self.window, self.overflows = cable.window, cable.overflows

    def mac_of(self, address: str) -> bytes | None:
        """The one that the user gave, or else the one that its last frame came from."""
        if address == self.address:
            return self.mac
        if is_ipv4_group(address):
            return mac_address(address)
        if (host := self._directory.by_address.get(address)) and host.mac:
            return host.hardware_address
        heard = self._heard.get(address)
        return heard.mac if heard else None

    def tags_for(self, address: str) -> bytes:
        heard = self._heard.get(address)
        return heard.tags if heard and self._vlan is None else self._tags

    def _receive(self, frame: memoryview) -> None:
        try:
            taken = self._sort(frame, read_link(frame))
        except BadFrame as bad:
            self._env.drop("link", "malformed", str(bad))
            return
        if not taken:
            self._env.counters["rx_not_for_us"] += 1

    def _sort(self, frame: memoryview, link: Link) -> bool:
        """Returns whether the frame was for this node."""
        if self._vlan not in (None, vlan_of(link.tags)):
            return False
        if link.destination != self.mac and not is_group(link.destination):
            return self._misaddressed(frame, link)
        internet = read_internet(frame, link)
        if query := read_query(frame, link, internet):
            if query.target != self.address:
                return False
            self._learn(query.sender, query.sender_mac, link)
            self.on_query(query, frame)
            self.on_neighbour(query.sender)
        elif internet and self._is_ours(frame, internet):
            if internet.checksum_ok:
                self._learn(internet.source, link.source, link)
                self.on_neighbour(internet.source)
            self._deliver(internet.source, PLAIN, frame, _ONE_FRAME)
        else:
            return False
        return True

    def _is_ours(self, frame: memoryview, internet: Internet) -> bool:
        to_group = internet.protocol == PROTOCOL_UDP and is_ipv4_group(internet.destination)
        return (to_group or internet.destination == self.address) and self.wanted(frame, internet)

    def _misaddressed(self, frame: memoryview, link: Link) -> bool:
        """A device that was set up by hand often has our IP address right and our MAC wrong."""
        try:
            internet = read_internet(frame, link)
        except BadFrame:
            return False
        if not (internet and internet.destination == self.address and self.wanted(frame, internet)):
            return False
        why = f"a frame for {self.address} went to {link.destination.hex(':')}"
        why += f", but this node's MAC address is {self.mac.hex(':')}"
        self._env.drop("link", "wrong_mac", why, sender=self._directory.name(internet.source))
        return True

    def _learn(self, address: str, mac: bytes, link: Link) -> None:
        if address not in _UNSPECIFIED and not is_group(mac):
            if len(self._heard) >= _MAX_NEIGHBOURS and address not in self._heard:
                del self._heard[next(iter(self._heard))]
            self._heard[address] = Neighbour(mac, link.tags)

    def _pass_on(self, query: Query, frame: memoryview) -> None:
        self._deliver(query.sender, PLAIN, frame, _ONE_FRAME)

    # As a Medium

    def attach(self, deliver: Deliver, end_of_burst: Callback) -> None:
        super().attach(deliver, end_of_burst)
        self._cable.attach(self._receive, end_of_burst)

    def has_node(self, address: str) -> bool:
        return False  # here the lab's nodes learn of each other as of any peer, by ARP

    def finds_neighbour(self, address: str) -> bool:
        if not self.mac_of(address):
            self.resolve(address)
        return self.mac_of(address) is not None

    def transmit(self, address: str, batch: bytes, stride: int, envelope: Envelope) -> None:
        if len(batch) < SHORTEST_FRAME:
            return  # a liveness probe, which has no place on an Ethernet
        if address == self.address or is_ipv4_group(address):
            self._env.soon(lambda: self._loop_back(batch))
        if address != self.address:
            self._cable.send(batch)

    def _loop_back(self, frame: bytes) -> None:
        self._receive(memoryview(frame))
        self._end_of_burst()

    def fileno(self) -> int | None:
        return self._cable.fileno()

    def drain(self) -> None:
        self._cable.drain()

    def close(self) -> None:
        self._cable.close()
