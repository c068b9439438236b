"""A host's network interfaces: loopback, and one for each adapter. None is the machine's."""

import errno
import socket
import struct
from functools import lru_cache, partial
from ipaddress import IPv4Interface
from typing import NamedTuple

from nodes.base.events import CounterName
from nodes.host.node import Node
from nodes.kernel.call import Call
from nodes.kernel.hosts.tree import Entry
from nodes.kernel.linux.syscalls import signed

FIRST_IOCTL, LAST_IOCTL = 0x8910, 0x8949
_GET_NAME, _GET_LIST = 0x8910, 0x8912
_UP, _BROADCAST, _LOOPBACK, _RUNNING, _MULTICAST, _LOWER_UP = 1, 2, 8, 0x40, 0x1000, 0x10000
_ETHERNET, _INFINIBAND, _LOOPBACK_TYPE = 1, 32, 772
_NAME_SIZE, _REQUEST_SIZE = 16, 40
_LIST = struct.Struct("i4xQ")  # ifconf
_USUAL_MTU, _JUMBO_MTU, _QUEUE_LENGTH = 1500, 9000, 1000
_ipv4 = lru_cache(maxsize=1024)(IPv4Interface)


class Interface(NamedTuple):
    number: int
    name: str
    ipv4: IPv4Interface
    mac: bytes
    mtu: int
    type: int
    flags: int
    adapter: Node | None = None

    @property
    def is_running(self) -> bool:
        return bool(self.flags & _RUNNING)


def interface_name(adapter: Node) -> str:
    return f"{'ib' if adapter.fabric == 'ib' else 'eth'}{adapter.port.host.adapter}"


def interfaces(node: Node) -> list[Interface]:
    """The programs' own TCP does not cross the lab's links, so it outlasts their carrier."""
    up = _UP | _RUNNING | _LOWER_UP
    loopback = _ipv4("127.0.0.1/8"), bytes(6), 65536, _LOOPBACK_TYPE, up | _LOOPBACK
    return [Interface(1, "lo", *loopback)] + [
        Interface(
            number,
            interface_name(adapter),
            _ipv4(f"{adapter.address}/24"),
            adapter.port.host.hardware_address,
            _USUAL_MTU if adapter.device.mtu < _USUAL_MTU else _JUMBO_MTU,
            _INFINIBAND if adapter.fabric == "ib" else _ETHERNET,
            _BROADCAST | _MULTICAST | (up if adapter.device.port_active else _UP),
            adapter,
        )
        for number, adapter in enumerate(node.adapters, 2)
    ]


def _sockaddr(address: bytes) -> bytes:
    return struct.pack("H2x4s8x", socket.AF_INET, address)


def _request(interface: Interface, value: bytes) -> bytes:
    """An ifreq"""
    return (interface.name.encode().ljust(_NAME_SIZE, b"\0") + value).ljust(_REQUEST_SIZE, b"\0")


def _values(interface: Interface) -> dict[int, bytes]:
    """By the number of the SIOCGIF call that asks."""
    ipv4 = interface.ipv4
    broadcast = ipv4.network.broadcast_address.packed if interface.adapter else bytes(4)
    return {
        0x8913: struct.pack("H", interface.flags & 0xFFFF),
        0x8915: _sockaddr(ipv4.ip.packed),
        0x8917: _sockaddr(ipv4.ip.packed),  # DSTADDR
        0x8919: _sockaddr(broadcast),
        0x891B: _sockaddr(ipv4.netmask.packed),
        0x891D: bytes(4),  # METRIC
        0x8921: struct.pack("i", interface.mtu),
        0x8927: struct.pack("H", interface.type) + interface.mac,
        0x8933: struct.pack("i", interface.number),
        0x8942: struct.pack("i", _QUEUE_LENGTH),
    }


def ioctl(node: Node, call: Call) -> None:
    command, at, known = call.args[1] & 0xFFFF, call.args[2], interfaces(node)
    if command == _GET_LIST:
        room, start = _LIST.unpack(call.read(at, _LIST.size))
        fitting = known[: max(room, 0) // _REQUEST_SIZE] if start else known
        listed = b"".join(_request(one, _sockaddr(one.ipv4.ip.packed)) for one in fitting)
        if start:
            call.write(start, listed)
        call.write(at, struct.pack("i", len(listed)))
        call.answer()
        return
    name, number = struct.unpack("16si", call.read(at, _NAME_SIZE + 4))
    for one in known:
        if command == _GET_NAME and signed(number) == one.number:
            call.write(at, _request(one, b"")[:_NAME_SIZE])
            break
        if command != _GET_NAME and name.partition(b"\0")[0] == one.name.encode():
            if command not in (values := _values(one)):
                raise OSError(errno.EOPNOTSUPP, "the lab's interfaces can only be looked at")
            call.write(at + _NAME_SIZE, values[command])
            break
    else:
        raise OSError(errno.ENODEV, "the host has no such interface")
    call.answer()


def files(node: Node) -> dict[str, Entry]:
    listings = {"dev": _traffic, "route": _routes, "if_inet6": _ipv6_addresses}
    return {
        "/sys/class/net": lambda: {one.name: partial(_folder, one) for one in interfaces(node)},
        **{
            f"/proc/{place}/{name}": partial(make, node)
            for place in ("net", "self/net")
            for name, make in listings.items()
        },
    }


def _statistics(interface: Interface) -> dict[str, int]:
    names: tuple[CounterName, ...] = "rx_bytes", "rx_packets", "tx_bytes", "tx_packets"
    adapter = interface.adapter
    return {name: adapter.env.counters[name] if adapter else 0 for name in names}


def _folder(interface: Interface) -> Entry:
    folder: dict[str, Entry] = {
        "address": interface.mac.hex(":"),
        "carrier": int(interface.is_running),
        "flags": hex(interface.flags & ~(_RUNNING | _LOWER_UP)),
        "ifindex": interface.number,
        "mtu": interface.mtu,
        "operstate": "unknown",
        "statistics": _statistics(interface),
        "type": interface.type,
    }
    if adapter := interface.adapter:
        folder["operstate"] = "up" if interface.is_running else "down"
        folder["speed"] = adapter.rate // 10**6
        folder["device"] = {"infiniband": {f"rxe{adapter.port.host.adapter}": {}}, "numa_node": -1}
        folder["dev_port"] = 0
    return folder


def _traffic(node: Node) -> str:
    lines = [
        "Inter-|   Receive                                                |  Transmit",
        " face |bytes    packets errs drop fifo frame compressed multicast"
        "|bytes    packets errs drop fifo colls carrier compressed",
    ]
    for one in interfaces(node):
        counts = list(_statistics(one).values())
        columns = *counts[:2], *[0] * 6, *counts[2:], *[0] * 6
        lines.append(f"{one.name:>6}: {' '.join(map(str, columns))}")
    return "\n".join(lines)


def _routes(node: Node) -> str:
    lines = ["Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\tWindow\tIRTT"]
    for one in interfaces(node)[1:]:
        network = one.ipv4.network
        to, mask = (n.packed[::-1].hex().upper() for n in (network[0], network.netmask))
        lines.append(f"{one.name}\t{to}\t00000000\t0001\t0\t0\t0\t{mask}\t0\t0\t0")
    return "\n".join(lines)


def _ipv6_addresses(node: Node) -> None:
    """The programs' own sockets have IPv4 alone, and Linux then has no such file."""
