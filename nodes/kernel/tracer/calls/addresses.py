"""A program's own TCP and UDP, with the same addresses and ports in every run of a seed.

All runs share the machine's network stack. So programs see one fixed block of loopback addresses,
and the real kernel sees a block that is this run's alone. As in real time, a bind to any address
or to localhost is given the node's.
"""

import errno
import socket
import struct
from contextlib import suppress
from itertools import count

from nodes.host.node import Node
from nodes.kernel import sockaddr
from nodes.kernel.sockaddr import Address
from nodes.kernel.syscalls.sockets import Sockets, bind_to, off_ipv6, read_address
from nodes.kernel.tracer.tracee import TracedCall
from nodes.verbs.memory import MemoryFault

_NAME = struct.Struct("QI")  # how a msghdr begins
_MANY, _MOST_MESSAGES = 64, 1024  # the size of mmsghdr, and how many a call takes
_FIRST_PORT, _PORTS = 61000, 4000  # above those that Linux hands out


class _Ports:
    def __init__(self, node: Node) -> None:
        self.turns = count()


class Addresses:
    def __init__(self, node: Node, real_block: str, sockets: Sockets) -> None:
        self._own, self._sockets = node.address, sockets
        self._shown, self._real = node.address.rpartition(".")[0] + ".", real_block + "."
        self._turns = node.part(_Ports).turns

    def _translated(self, address: Address, old: str, new: str) -> Address:
        ip = str(address.ip)
        return address.at(new + ip.removeprefix(old)) if ip.startswith(old) else address

    def _outward(self, address: Address) -> Address:
        return self._translated(address, self._shown, self._real)

    def _free_port(self, address: Address, kind: int) -> Address:
        for _ in range(_PORTS):
            address = address._replace(port=_FIRST_PORT + next(self._turns) % _PORTS)
            with suppress(OSError), socket.socket(socket.AF_INET, kind) as probe:
                probe.bind((str(address.ip), address.port))
                return address
        return address._replace(port=0)

    def bind(self, call: TracedCall) -> None:
        if not (given := read_address(call, *call.args[1:3])):
            call.proceed()
            return
        with self._sockets.borrowed(call) as borrowed:
            kinds = [borrowed.type] if borrowed else [socket.SOCK_STREAM, socket.SOCK_DGRAM]
            given = off_ipv6(borrowed, given) if given.means_this_host else given
        address = self._outward(given.at(self._own) if given.means_this_host else given)
        if address != given:
            address = address if address.port else self._free_port(address, kinds[0])
            if given.means_this_host:
                self._sockets.ports.setdefault(address.port, set()).update(kinds)
            _patch(call, call.args[1], call.args[2], address)
        if address != given and given.family == socket.AF_INET6:  # a node has an IPv4 address only
            call.then(lambda result: -errno.EADDRNOTAVAIL if result == -errno.EINVAL else result)
        call.answer(call.run())

    def _aim(self, call: TracedCall, at: int, size: int) -> None:
        """Redirects the call, and gives its socket a port if that has none."""
        given = read_address(call, at, size) if at else None
        if not given or not (self._sockets.has_moved(given) or self._outward(given) != given):
            return
        with self._sockets.borrowed(call) as borrowed:
            if given.means_this_host:
                if borrowed and not self._sockets.has_moved(given, borrowed.type):
                    return
                given = given.at(self._own)
            elif borrowed and borrowed.type == socket.SOCK_STREAM:
                given = self._sockets.first_adapter(given, str(self._outward(given).ip))
            if borrowed and not borrowed.getsockname()[1]:
                own = self._outward(given.at(self._own))._replace(family=borrowed.family)
                with suppress(OSError):
                    bind_to(borrowed, self._free_port(own, borrowed.type))
        _patch(call, at, size, self._outward(given))

    def connect(self, call: TracedCall) -> None:
        self._aim(call, *call.args[1:3])
        with self._sockets.borrowed(call) as borrowed:
            self._sockets.hurry(borrowed)
        call.proceed()

    def send(self, call: TracedCall) -> None:
        if call.name == "sendto":
            self._aim(call, *call.args[4:6])
        else:
            with suppress(MemoryFault):
                for header in headers(call, call.args[2]):
                    self._aim(call, *_NAME.unpack(call.read(header, _NAME.size)))
        call.proceed()

    def show(self, call: TracedCall) -> None:
        def translate(result: int) -> int:
            with suppress(MemoryFault):
                for place in places if result >= 0 else ():
                    name = call.read(place, 24 if _is_ipv6(call, place) else 8)
                    if found := sockaddr.parse(name):
                        shown = self._translated(found, self._real, self._shown)
                        if shown != found:
                            call.write(place, shown.pack()[: len(name)])
            return result

        places = [call.args[4 if call.name == "recvfrom" else 1]]
        if call.name.endswith("msg"):
            places = [
                _NAME.unpack(call.read(at, _NAME.size))[0] for at in headers(call, call.args[2])
            ]
        if places := list(filter(None, places)):
            call.then(translate)
        call.proceed()


def _is_ipv6(call: TracedCall, place: int) -> bool:
    return sockaddr.family_of(call.read(place, 2)) == socket.AF_INET6


def headers(call: TracedCall, many: int) -> range:
    messages = min(many & 0xFFFFFFFF, _MOST_MESSAGES) if call.name.endswith("mmsg") else 1
    return range(call.args[1], call.args[1] + messages * _MANY, _MANY)


def _patch(call: TracedCall, at: int, size: int, address: Address) -> None:
    call.patch(at, address.pack()[: size & 0xFFFF])
