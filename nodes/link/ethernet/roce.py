"""RoCEv2 in whole frames. Every header is at hand, so all 32 bits of the ICRC are checked."""

import struct
from collections.abc import Sequence

from nodes.base.path import Path
from nodes.link.ethernet.interface import Interface
from nodes.link.framing import Arrival, Refused
from nodes.link.framing.shared import TransportBodies, WholeFrames
from wire.buffer import Buffer
from wire.capture.writer import LINKTYPE_ETHERNET
from wire.codec.ethernet import BROADCAST, Internet, build_frame, read_internet, read_link
from wire.codec.icrc import ICRC_SIZE, roce_icrc
from wire.codec.inet import (
    DONT_FRAGMENT,
    ETHERTYPE_IPV4,
    ETHERTYPE_IPV6,
    PROTOCOL_UDP,
    ROCE_PORT,
    UDP_SIZE,
    Envelope,
    is_ipv4_group,
    read_envelope,
    udp_headers,
    with_udp6_checksum,
)
from wire.layers.transport import BTH

_SMALLEST = UDP_SIZE + BTH.size() + ICRC_SIZE
_UDP_LENGTH = struct.Struct(">4xH")


def _is_roce(frame: memoryview, internet: Internet) -> bool:
    port = int.from_bytes(frame[internet.start + 2 : internet.start + 4])
    return internet.protocol == PROTOCOL_UDP and port == ROCE_PORT


def _locate(frame: Buffer) -> tuple[int, Internet]:
    """Where the IP header starts, and what it says, in a frame that `_is_roce` has passed."""
    link = read_link(frame)
    internet = read_internet(frame, link)
    assert internet
    return link.start, internet


class RoceFrames(WholeFrames, TransportBodies):
    udp_port = ROCE_PORT
    linktype = LINKTYPE_ETHERNET

    def __init__(self, interface: Interface) -> None:
        self._interface = interface
        self._ipv6 = ":" in interface.address
        self._ip_id = 0  # counts up, as an adapter's does
        interface.wanted = _is_roce

    def is_group(self, address: str) -> bool:
        return False  # the Ethernet copies a group's frames, so the port need not

    def seal(self, path: Path, headers: Sequence[bytes], payloads: Sequence[Buffer]) -> bytes:
        interface, peer, body = self._interface, path.address, headers[0] + payloads[0]
        self._ip_id = (self._ip_id + 1) & 0xFFFF
        length, ident = len(body) + ICRC_SIZE, self._ip_id << 16 | DONT_FRAGMENT
        front = udp_headers(interface.address, peer, ROCE_PORT, length, ident, path.envelope)
        datagram = body + roce_icrc(front + body)
        if self._ipv6:
            front = with_udp6_checksum(front, datagram)
        return build_frame(
            interface.mac_of(peer) or BROADCAST,
            interface.mac,
            interface.tags_for(peer),
            ETHERTYPE_IPV6 if self._ipv6 else ETHERTYPE_IPV4,
            front + datagram,
        )

    def open(self, source: str, envelope: Envelope, batch: memoryview, stride: int) -> Arrival:
        start, internet = _locate(batch)
        udp, end = internet.start, internet.end
        if not internet.checksum_ok:
            raise Refused("ip_checksum", "a wrong IP header checksum")
        if internet.fragment:
            raise Refused("fragment", "a fragment; RoCE has none, so lower the peer's path MTU")
        if end > len(batch):
            why = f"the IP header promises {end - start} bytes, and {len(batch) - start} came"
            raise Refused("truncated", why)
        if end - udp < _SMALLEST:
            raise Refused("truncated", f"{end - udp} bytes cannot hold UDP, a BTH and an ICRC")
        if (length := _UDP_LENGTH.unpack_from(batch, udp)[0]) != end - udp:
            why = f"the UDP length is {length}, but the IP header leaves it {end - udp} bytes"
            raise Refused("bad_length", why)
        found, right = batch[end - ICRC_SIZE : end], roce_icrc(batch[start : end - ICRC_SIZE])
        if found != right:
            raise Refused(
                "bad_icrc", f"the ICRC {found.hex()} is wrong; it should be {right.hex()}"
            )
        body = batch[udp + UDP_SIZE : end - ICRC_SIZE]
        group = internet.destination if is_ipv4_group(internet.destination) else ""
        envelope = read_envelope(batch[start:], udp - start)
        return Arrival(Path(source, group=group, envelope=envelope), body, len(body), 0)

    def corrupt(self, datagram: bytes, pattern: str, bit: int) -> bytes:
        _, internet = _locate(datagram)
        packet, padding = datagram[: internet.end], datagram[internet.end :]
        return (
            self.damage(packet, internet.start + UDP_SIZE, len(packet) - ICRC_SIZE, bit) + padding
        )
