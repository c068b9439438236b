"""struct sockaddr_in, sockaddr_in6 and sockaddr_ib."""

import socket
import struct
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

AF_IB = 27
SIZES = {int(socket.AF_INET): 16, int(socket.AF_INET6): 28, AF_IB: 48}
parse_ip = lru_cache(maxsize=1024)(ip_address)


class Address(NamedTuple):
    family: int
    ip: IPv4Address | IPv6Address  # an IPv4 address even where the family has it mapped
    port: int

    @property
    def means_this_host(self) -> bool:
        """A wildcard, or what people type for their own machine."""
        return self.ip.is_unspecified or str(self.ip) in ("127.0.0.1", "::1")

    def at(self, ip: str) -> "Address":
        """The same family and port, if the family can hold the address."""
        parsed = parse_ip(ip)
        return Address(socket.AF_INET6 if parsed.version == 6 else self.family, parsed, self.port)

    def pack(self) -> bytes:
        head = struct.pack("H", self.family) + self.port.to_bytes(2)
        if self.family == socket.AF_INET:
            return head + self.ip.packed + bytes(8)
        packed = self.ip.packed
        if self.ip.version == 4:
            packed = bytes(10) + b"\xff\xff" + packed
        return head + bytes(4) + packed + bytes(4)


def family_of(data: bytes) -> int:
    return int.from_bytes(data[:2], "little")


def parse(data: bytes) -> Address | None:
    """None for another family, or for too few bytes."""
    family, port = family_of(data), int.from_bytes(data[2:4])
    if family == socket.AF_INET and len(data) >= 8:
        return Address(family, IPv4Address(data[4:8]), port)
    if family == socket.AF_INET6 and len(data) >= 24:
        ip = IPv6Address(data[8:24])
        return Address(family, ip.ipv4_mapped or ip, port)
    return None


def pack_ib(gid: bytes, pkey: int, service_id: int) -> bytes:
    head = struct.pack("H", AF_IB) + struct.pack("!HI", pkey, 0)
    return head + gid + struct.pack("!QQQ", service_id, (1 << 64) - 1, 0)
