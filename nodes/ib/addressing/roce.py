"""RoCEv2's addressing: a GID is an IP address, and a path needs no lookup."""

import errno
from functools import lru_cache, partial
from ipaddress import ip_address

from msgspec.structs import replace

from nodes.base.path import Path
from nodes.base.timers import MS, Callback
from nodes.ib.gsi import Gsi
from nodes.link.ethernet.interface import Interface
from nodes.link.ethernet.resolution import Resolution
from nodes.link.neighbours import ASK_INTERVAL, Neighbours
from nodes.link.port import Port
from nodes.verbs.cm_interface import Joined, Resolved, Route
from nodes.verbs.types import GRH_SIZE, VerbsError, address_of, invalid
from wire.codec.icrc import ICRC_SIZE
from wire.codec.inet import DONT_FRAGMENT, PROTOCOL_UDP, TTL, UDP_SIZE, Envelope, gid_of, ip_header
from wire.layers.cm import PortSpace

_PERMISSIVE_LID = 0xFFFF


@lru_cache(maxsize=4096)
def _is_group(address: str) -> bool:
    return ip_address(address).is_multicast


class RoceAddressing:
    lid = 0
    cm_lid = _PERMISSIVE_LID

    def __init__(self, port: Port, mtu: int) -> None:
        self.gid = gid_of(port.host.address)
        self._port = port
        self._mtu = mtu
        self._neighbours = Neighbours(port)
        if isinstance(port.medium, Interface):
            port.send = Resolution(port, port.medium, self._neighbours.confirm).send

    def start(self, gsi: Gsi, ready: Callback) -> None:
        ready()

    def path(self, address: str) -> Path:
        return Path(address)

    def path_to(self, dgid: bytes, dlid: int, sl: int, is_global: bool) -> Path:
        if not is_global:
            raise invalid("an address handle on RoCE needs a GID; set is_global")
        return Path(str(address_of(dgid)))

    def peer_gid(self, path: Path) -> bytes:
        return gid_of(path.ends[1] if path.ends else path.address)

    def global_route(self, sender: Path, length: int) -> bytes:
        """The IP header stands in for the GRH; IPv4's fills the last 20 bytes."""
        length += UDP_SIZE + ICRC_SIZE
        ours, theirs = sender.ends or (sender.group or self._port.host.address, sender.address)
        fields = PROTOCOL_UDP, length, DONT_FRAGMENT, sender.envelope
        header = ip_header(theirs, ours, *fields)
        return header.rjust(GRH_SIZE, b"\0")

    def resolve_addr(self, address: str, timeout_ns: int, done: Resolved) -> None:
        port, route = self._port, Route(address=address, gid=gid_of(address))

        def found(there: bool) -> None:
            done(*((0, route) if there else (-errno.ETIMEDOUT, None)))

        if _is_group(address):
            port.env.soon(partial(done, 0, route))
        elif not port.reaches(address):
            port.env.soon(partial(done, -errno.ENETUNREACH, None))
        else:
            probed = address in port.directory.own and not port.directory.plug
            ask = self._neighbours.look_up if probed else self._ask_medium
            self._neighbours.find(address, timeout_ns, found, partial(ask, address))

    def _ask_medium(self, address: str, pause: int = MS) -> None:
        """The medium finds a real peer by ARP, and does not say when it has, so this polls."""
        if not self._port.is_linked(self._port.host.name):
            return
        if self._port.medium.finds_neighbour(address):
            self._neighbours.confirm(address)
        elif pause < ASK_INTERVAL:
            self._port.env.later(pause, "ARP", partial(self._ask_medium, address, 4 * pause))

    def resolve_route(self, route: Route, timeout_ns: int, done: Resolved) -> None:
        path = Path(
            route.address,
            _PERMISSIVE_LID,
            envelope=Envelope(TTL, route.traffic_class, route.flow_label),
        )
        resolved = replace(route, path=path, mtu=self._mtu)
        self._port.env.soon(partial(done, 0, resolved))

    def join(self, group: str, port_space: PortSpace, send_only: bool, done: Joined) -> Callback:
        """No one need be told, since every node of the lab is sent each group's packets."""
        if not _is_group(group):
            raise invalid(f"{group} is not a multicast address, which is in 224.0.0.0/4")
        if ":" in group or ":" in self._port.host.address:
            raise VerbsError(errno.EOPNOTSUPP, "RoCEv2 has multicast on IPv4 only, as in Linux")
        self._port.env.soon(partial(done, 0, Path(group)))
        return lambda: None
