"""Who is on the network."""

from collections.abc import Iterable
from dataclasses import dataclass

from wire.codec.inet import packed


@dataclass(frozen=True)
class Host:
    name: str
    address: str  # what programs connect to
    underlay: str  # what the UDP socket binds; differs from `address` only on iWARP
    lid: int = 0

    @property
    def guid(self) -> int:
        """The EUI-64 of the host's MAC address, as rxe makes it."""
        low = packed(self.address)[-4:]
        return int.from_bytes(b"\x00\x00" + low[:1] + b"\xff\xfe" + low[1:])


class Directory:
    """The lab's own hosts, and foreign ones: peers that some other program runs.

    `foreign` is None in a closed lab, which sends nothing to any other address.
    """

    def __init__(self, hosts: Iterable[Host], foreign: Iterable[Host] | None = None) -> None:
        own = list(hosts)
        self.closed = foreign is None
        self.hosts = [*own, *(foreign or ())]
        self.own = frozenset(host.underlay for host in own)
        self.by_name = {host.name: host for host in self.hosts}
        self.by_address = {host.address: host for host in self.hosts}
        self.by_underlay = {host.underlay: host for host in self.hosts}
        self.by_lid = {host.lid: host for host in self.hosts}

    def name(self, underlay: str) -> str:
        host = self.by_underlay.get(underlay)
        return host.name if host else underlay
