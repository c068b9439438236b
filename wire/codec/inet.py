"""The Ethernet, IP and UDP headers that the kernel puts around a datagram."""

import struct
from functools import lru_cache
from ipaddress import ip_address
from typing import NamedTuple

from wire.buffer import Buffer
from wire.codec.checksum import checksum

ROCE_PORT, IB_PORT, VXLAN_PORT = 4791, 4792, 4789
ETHERTYPE_IPV4, ETHERTYPE_IPV6 = 0x0800, 0x86DD
PROTOCOL_TCP = 6
PROTOCOL_UDP = 17
IPV4_SIZE = 20
ETHERNET_SIZE, IPV6_SIZE, UDP_SIZE = 14, 40, 8
TTL = 64
FLOW_LABEL_MASK = 0xFFFFF
ECT, CE = 2, 3  # the ECN field: a packet that may be marked, and one that has been

DONT_FRAGMENT = 0x4000
"""In an `ident`, the IPv4 header's second word: identification << 16 | flags and offset."""

_EUI_64 = b"\xff\xfe"  # in the middle of an interface ID that was made from a MAC address
_IPV4 = struct.Struct(">BBHIBBH4s4s")
_IPV6 = struct.Struct(">IHBB16s16s")
_UDP = struct.Struct(">HHHH")


class Envelope(NamedTuple):
    """What a sender chooses in the IP header or GRH, and in the UDP header."""

    hop_limit: int = TTL
    traffic_class: int = 0  # DSCP << 2 | ECN
    flow_label: int = 0  # IPv4 has no place for it
    sport: int | None = None  # None stands for the port that the fabric listens on


PLAIN = Envelope()


def read_envelope(packet: Buffer, udp: int) -> Envelope:
    """Of a packet given from its IP header, whose UDP header is at `udp`."""
    sport = int.from_bytes(packet[udp : udp + 2])
    if packet[0] >> 4 == 4:
        return Envelope(packet[8], packet[1], 0, sport)
    word = int.from_bytes(packet[:4])
    return Envelope(packet[7], word >> 20 & 0xFF, word & FLOW_LABEL_MASK, sport)


@lru_cache(maxsize=4096)
def packed(address: str) -> bytes:
    return ip_address(address).packed


@lru_cache(maxsize=4096)
def is_ipv4_group(address: str) -> bool:
    return ":" not in address and packed(address)[0] >> 4 == 0xE


def mac_address(address: str) -> bytes:
    """A locally administered MAC address that follows from an IP address, or a group's own."""
    if is_ipv4_group(address):
        return b"\x01\x00\x5e" + (int.from_bytes(packed(address)) & 0x7FFFFF).to_bytes(3)
    raw = packed(address)
    return b"\x02\x00" + (raw[10:11] + raw[13:] if raw[11:13] == _EUI_64 else raw[-4:])


@lru_cache(maxsize=4096)
def ipv6_addresses(address: str) -> tuple[str, str]:
    """The link-local and the routed one of the port that has `address`. All give one MAC."""
    last = packed(address)[-4:]
    link_local = ip_address(b"\xfe\x80" + bytes(8) + last[:1] + _EUI_64 + last[1:])
    return str(link_local), address if ":" in address else str(
        ip_address(b"\xfd" + bytes(11) + last)
    )


def ethernet_header(source: str, destination: str) -> bytes:
    ethertype = ETHERTYPE_IPV6 if ":" in source else ETHERTYPE_IPV4
    return mac_address(destination) + mac_address(source) + ethertype.to_bytes(2)


def ip_header(
    source: str,
    destination: str,
    protocol: int,
    length: int,
    ident: int,
    envelope: Envelope = PLAIN,
) -> bytes:
    """An IPv4 or IPv6 header for `length` bytes of payload."""
    addresses = packed(source), packed(destination)
    hop_limit, traffic_class, flow_label, _ = envelope
    if ":" in source:
        first = 6 << 28 | traffic_class << 20 | flow_label
        return _IPV6.pack(first, length, protocol, hop_limit, *addresses)
    start = 0x45, traffic_class, IPV4_SIZE + length, ident, hop_limit, protocol
    return _IPV4.pack(*start, checksum(_IPV4.pack(*start, 0, *addresses)), *addresses)


def with_mark(frame: bytes) -> bytes:
    """An Ethernet frame whose ECN field says that it has met congestion."""
    start, changed = ETHERNET_SIZE, bytearray(frame)
    if frame[start] >> 4 == 6:
        changed[start + 1] |= CE << 4
    else:
        changed[start + 1] |= CE
        changed[start + 10 : start + 12] = bytes(2)
        changed[start + 10 : start + 12] = checksum(changed[start : start + IPV4_SIZE]).to_bytes(2)
    return bytes(changed)


def udp_headers(
    source: str,
    destination: str,
    dport: int,
    length: int,
    ident: int = DONT_FRAGMENT,
    envelope: Envelope = PLAIN,
) -> bytes:
    """The IP and UDP headers of a datagram of `length` bytes, with no UDP checksum."""
    length += UDP_SIZE
    udp = _UDP.pack(dport if envelope.sport is None else envelope.sport, dport, length, 0)
    return ip_header(source, destination, PROTOCOL_UDP, length, ident, envelope) + udp


def with_udp6_checksum(headers: bytes, datagram: bytes | memoryview) -> bytes:
    """Fills in the checksum of `udp_headers`, which IPv6 does not allow to be left out."""
    pseudo = headers[8:IPV6_SIZE] + headers[4:6] + bytes([0, PROTOCOL_UDP])
    return headers[:-2] + (checksum(pseudo + headers[IPV6_SIZE:] + datagram) or 0xFFFF).to_bytes(2)


def gid_of(address: str) -> bytes:
    """RoCEv2's GID for an IP address."""
    raw = packed(address)
    return raw if len(raw) == 16 else bytes(10) + b"\xff\xff" + raw
