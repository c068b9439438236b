"""A node's interface on the VXLAN network: its neighbours, and ARP."""

from collections.abc import Callable, Sequence
from functools import partial

from nodes.base.path import Path
from nodes.base.timers import NEVER, Callback
from nodes.iwarp.settings import IwarpSettings
from nodes.link.neighbours import ASK_INTERVAL, Found, Neighbours
from nodes.link.port import Port
from nodes.link.scheduler.flow import AcknowledgedFlow
from nodes.tcp.table import Tcp
from wire.codec.checksum import sums_for
from wire.codec.inet import CE, ETHERTYPE_IPV4, IPV4_SIZE, mac_address
from wire.iwarp.segment import (
    BROADCAST,
    TCP_SIZE,
    VXLAN_SIZE,
    Arp,
    BadDatagram,
    Segment,
    SegmentReader,
    SegmentWriter,
    arp_datagram,
    link_header,
)
from wire.layers.overlay import ARP_REPLY, ARP_REQUEST, RST

_MAX_NEIGHBOURS = 4096
_DESTINATION_MAC = slice(VXLAN_SIZE, VXLAN_SIZE + 6)
_SOURCE_MAC = slice(VXLAN_SIZE + 6, VXLAN_SIZE + 12)


def gid_of_mac(address: str) -> bytes:
    """An iWARP port's GID is its MAC address, padded."""
    return mac_address(address).ljust(16, b"\0")


class Neighbour:
    def __init__(self, address: str, path: Path) -> None:
        self.address = address
        self.path = path
        self.link = b""  # the VXLAN and Ethernet headers, once the MAC address is known
        self.asked = -NEVER
        self.waiting: dict[Flow, Callable[[], None]] = {}


class Overlay:
    def __init__(self, port: Port, settings: IwarpSettings) -> None:
        self.port = port
        self.address = port.host.address
        self.mss = settings.mtu - IPV4_SIZE - TCP_SIZE
        self.sums = sums_for(settings.mtu)
        self._env = port.env
        self._vni = settings.vni
        self._mac = port.host.hardware_address
        self.reader = SegmentReader(settings.vni, port.env.codec, self.sums)
        self._neighbours: dict[str, Neighbour] = {}
        self._reachable = Neighbours(port)

    def underlay(self, address: str) -> str | None:
        """Where datagrams for an inner address go, if that is known."""
        if host := self.port.directory.by_address.get(address):
            return host.underlay
        if known := self._neighbours.get(address):
            return known.path.address
        return address if self.address == self.port.host.underlay else None

    def neighbour(self, address: str, underlay: str) -> Neighbour:
        if address not in self._neighbours:
            if len(self._neighbours) >= _MAX_NEIGHBOURS:
                del self._neighbours[next(iter(self._neighbours))]
            host = self.port.directory.by_address.get(address)
            self._neighbours[address] = Neighbour(
                address, Path(host.underlay if host else underlay)
            )
            if host and host.mac:  # given by the user, for a device that has no ARP
                self._learn(self._neighbours[address], host.hardware_address)
        return self._neighbours[address]

    def open(self, path: Path, datagram: memoryview) -> Segment | None:
        """The TCP segment in a datagram. Anything else is answered or dropped here."""
        try:
            packet = self.reader.read(datagram)
        except BadDatagram as bad:
            self._env.drop("tcp", bad.reason, str(bad), sender=path.address)
            return None
        if isinstance(packet, Segment) and packet.destination == self.address:
            if datagram[_DESTINATION_MAC] == self._mac:
                return packet
        elif isinstance(packet, Arp) and packet.target == self.address:
            self._answer(path, packet)
            return None
        self._env.counters["rx_not_for_us"] += 1
        return None

    def deliver(self, tcp: Tcp, path: Path, data: memoryview, size: int, stride: int) -> None:
        """Hands TCP the segments of a batch. Those that follow on from each other go as one."""
        while data:
            datagram, taken = data[:size], 1
            if segment := self.open(path, datagram):
                if connection := tcp.owner(segment):
                    if len(data) >= 2 * stride:
                        segment = self.reader.merge(segment, data, stride)
                        taken = segment.merged
                    connection.receive(segment)
                elif not segment.flags & RST:
                    sender = self.neighbour(segment.source, path.address)
                    self._learn(sender, datagram[_SOURCE_MAC].tobytes())  # an answer needs no ARP
                    tcp.receive_stray(segment)
            data = data[taken * stride :]

    def flow(self, sport: int, peer: str, dport: int) -> "Flow":
        return Flow(self, self.neighbour(peer, self.underlay(peer) or peer), sport, dport)

    def find(self, neighbour: Neighbour, timeout_ns: int, found: Found) -> None:
        self._reachable.find(
            neighbour.path.address, timeout_ns, found, partial(self.ask, neighbour)
        )

    def ask(self, neighbour: Neighbour) -> None:
        """Sends an ARP request, unless one has just gone."""
        if self._env.now() - neighbour.asked >= ASK_INTERVAL:
            neighbour.asked = self._env.now()
            request = Arp(ARP_REQUEST, self._mac, self.address, bytes(6), neighbour.address)
            self._send_arp(neighbour, request, BROADCAST)

    def _answer(self, path: Path, arp: Arp) -> None:
        neighbour = self.neighbour(arp.sender, path.address)
        if arp.op == ARP_REQUEST:
            reply = Arp(ARP_REPLY, self._mac, self.address, arp.sender_mac, arp.sender)
            self._send_arp(neighbour, reply, arp.sender_mac)
        self._learn(neighbour, arp.sender_mac)

    def _send_arp(self, neighbour: Neighbour, arp: Arp, destination: bytes) -> None:
        datagram = arp_datagram(self._vni, arp, destination, self._env.codec)
        self.port.send(neighbour.path, [datagram], [b""])

    def _learn(self, neighbour: Neighbour, mac: bytes) -> None:
        neighbour.link = link_header(self._vni, self._mac, mac, ETHERTYPE_IPV4, self._env.codec)
        self._reachable.confirm(neighbour.path.address)
        waiting, neighbour.waiting = neighbour.waiting, {}
        for send in waiting.values():
            send()


class Flow:
    """Sends the segments of one TCP connection."""

    def __init__(self, overlay: Overlay, neighbour: Neighbour, sport: int, dport: int) -> None:
        self._overlay = overlay
        self._neighbour = neighbour
        self._port = port = overlay.port
        underlay = neighbour.path.address
        may_wait = port.medium.overflows and underlay in port.directory.own
        self.liveness = (port.liveness, underlay) if may_wait else None
        ends = (overlay.address, sport), (neighbour.address, dport)
        self._writer = SegmentWriter(*ends, port.env.codec, overlay.sums)

    def schedule(self, resume: Callback) -> AcknowledgedFlow:
        return self._port.scheduler.acknowledged(self._neighbour.path, resume)

    def send(
        self, seq: int, ack: int, flags: int, window: int, payloads: Sequence[bytes], options: bytes
    ) -> None:
        neighbour = self._neighbour
        if not neighbour.link:
            neighbour.waiting[self] = partial(self.send, seq, ack, flags, window, payloads, options)
            self._overlay.ask(neighbour)
            return
        # The port takes runs of one size, of which the last may be shorter.
        start, count = 0, len(payloads)
        while start < count:
            size, end = len(payloads[start]), start + 1
            while end < count and len(payloads[end]) == size:
                end += 1
            if end < count and len(payloads[end]) < size:
                end += 1
            run = payloads[start:end]
            headers = self._writer.headers(neighbour.link, seq, ack, flags, window, run, options)
            self._port.send(neighbour.path, headers, run)
            seq += size * (len(run) - 1) + len(run[-1])
            start = end

    def set_tos(self, tos: int) -> None:
        self._writer.tos = tos & ~CE

    def close(self) -> None:
        self._neighbour.waiting.pop(self, None)
