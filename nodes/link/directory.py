"""Who is on the network."""

from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import ip_address

from nodes.base.errors import InputError, unknown
from nodes.link.media.cable import Plug
from wire.codec.ethernet import is_group, parse_mac
from wire.codec.inet import ipv6_addresses, mac_address


@dataclass(frozen=True)
class Host:
    name: str
    address: str  # what programs connect to
    underlay: str  # what the UDP socket binds; differs from `address` only on iWARP
    lid: int = 0
    mac: str = ""  # if the user chose it

    @property
    def host(self) -> str:
        """The name of the machine, which for its second adapter `worker/2` is `worker`."""
        return self.name.partition("/")[0]

    @property
    def adapter(self) -> int:
        """Its place among the machine's adapters, from 0."""
        return int(self.name.partition("/")[2] or 1) - 1

    @property
    def hardware_address(self) -> bytes:
        return bytes.fromhex(self.mac.replace(":", "")) or mac_address(self.address)

    @property
    def guid(self) -> int:
        """The EUI-64 of the host's MAC address, as rxe makes it."""
        mac = self.hardware_address
        return int.from_bytes(bytes([mac[0] ^ 2]) + mac[1:3] + b"\xff\xfe" + mac[3:])


def parse_address(text: str) -> str:
    """One host's IP address, in its usual spelling."""
    try:
        address = ip_address(str(text).strip())
    except ValueError:
        raise InputError(f"{text!r} is not an IP address") from None
    if address.is_unspecified or address.is_multicast or "%" in str(text):
        raise InputError(f"give one host's own address, without a scope, not {text}")
    return str(address)


def parse_hardware_address(text: str) -> str:
    mac = parse_mac(str(text))
    if mac is None:
        raise InputError(f"{text!r} is not a MAC address such as 02:00:00:00:00:01")
    if is_group(mac):
        raise InputError(f"{text} is a multicast address, since its first byte is odd")
    return mac.hex(":")


class Directory:
    """The lab's own hosts, and foreign ones: peers that some other program runs.

    A closed lab sends nothing to any address but its own. With a `plug`, the lab's hosts are on an
    Ethernet and own their whole frames, and their addresses are none of this machine's.
    """

    def __init__(
        self, hosts: Iterable[Host] = (), closed: bool = True, plug: Plug | None = None
    ) -> None:
        self.closed = closed
        self.plug = plug
        self.hosts: list[Host] = []
        self.own: set[str] = set()  # underlay addresses
        self.by_name: dict[str, Host] = {}
        self.by_address: dict[str, Host] = {}
        self.by_underlay: dict[str, Host] = {}
        self.by_lid: dict[int, Host] = {}
        self._by_ipv6: dict[str, Host] = {}
        for host in hosts:
            self.add(host)

    def add(self, host: Host, foreign: bool = False) -> None:
        self.hosts.append(host)
        if not foreign:
            self.own.add(host.underlay)
        self.by_name[host.name] = self.by_address[host.address] = host
        self.by_underlay[host.underlay] = self.by_lid[host.lid] = host

    def check_new(self, host: Host) -> None:
        """For addresses that a user has chosen."""
        for other in self.hosts:
            if (":" in host.address) != (":" in other.address):
                raise InputError(f"{host.address} and {other.address} differ in IP version")
            if host.address == other.address:
                raise InputError(f"{other.name} has the address {host.address} already")
            if (
                host.mac
                and other.address in self.own
                and host.hardware_address == other.hardware_address
            ):
                raise InputError(f"{other.name} has the MAC address {host.mac} already")

    def owner(self, ipv6: str) -> Host | None:
        """The host of a closed lab whose GID table can hold this address."""
        if ipv6 not in self._by_ipv6 and self.closed and ":" in ipv6:
            self._by_ipv6 = {one: h for h in self.hosts for one in ipv6_addresses(h.address)}
        return self._by_ipv6.get(ipv6)

    def name(self, underlay: str) -> str:
        host = self.by_underlay.get(underlay) or self.owner(underlay)
        return host.name if host else underlay

    def resolve(self, name: str) -> str:
        """The IP address of a node's name, or an IP address in its usual spelling."""
        if name in self.by_name:
            return self.by_name[name].address
        try:
            return str(ip_address(str(name)))
        except ValueError:
            raise unknown("node or IP address", name, self.by_name) from None
