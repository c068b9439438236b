"""A NETLINK_ROUTE socket, through which getifaddrs and `ip` see the host's own interfaces."""

import errno
import os
import socket
import struct
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from ipaddress import IPv4Address

from nodes.host.node import Node
from nodes.kernel.call import Call
from nodes.kernel.descriptors import Descriptors, DeviceFile, Pipe
from nodes.kernel.hosts.interfaces import Interface, interfaces
from nodes.kernel.linux import procfs
from nodes.kernel.linux.syscalls import signed

CALLS = "bind connect getsockname setsockopt getsockopt sendto sendmsg recvfrom recvmsg"
_HEADER, _ATTRIBUTE = struct.Struct("IHHII"), struct.Struct("HH")
_LINK, _ADDRESS, _ROUTE = struct.Struct("BxHiII"), struct.Struct("4BI"), struct.Struct("8BI")
_MESSAGE, _PIECE = struct.Struct("QI4xQQ"), struct.Struct("QQ")  # how a msghdr begins, and iovec
_NAME = struct.Struct("H2xII")  # sockaddr_nl
_CONTROL_LENGTH_AT = 40  # in a msghdr, just before its flags
_ERROR, _DONE, _GET_LINK, _GET_ADDRESS, _GET_ROUTE = 2, 3, 18, 22, 26
_MULTI, _ACK, _DUMP = 2, 4, 0x300
_LINK_NAME, _DESTINATION = 3, 1  # attributes
_OPERATING, _NOT_OPERATING, _PERMANENT = 6, 2, 0x80
_MAIN_TABLE, _BY_KERNEL, _SCOPE_LINK, _SCOPE_HOST, _UNICAST = 254, 2, 253, 254, 1
_LONGEST, _MOST_PIECES, _MOST_UNREAD = 1 << 16, 1024, 256
_WORD = struct.Struct("i").pack


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)


def _attributes(values: dict[int, bytes]) -> bytes:
    return b"".join(
        _padded(_ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value)
        for kind, value in values.items()
    )


def _attribute(data: bytes, wanted: int) -> bytes:
    while len(data) >= _ATTRIBUTE.size:
        length, kind = _ATTRIBUTE.unpack_from(data)
        if kind == wanted:
            return data[_ATTRIBUTE.size : length]
        data = data[max(length + 3 & ~3, _ATTRIBUTE.size) :]
    return b""


def _link(one: Interface) -> bytes:
    state = (_OPERATING if one.is_running else _NOT_OPERATING) if one.adapter else 0
    broadcast = b"\xff" * 6 if one.adapter else bytes(6)
    values = {_LINK_NAME: one.name.encode() + b"\0", 1: one.mac, 2: broadcast, 4: _WORD(one.mtu)}
    values |= {13: _WORD(1000), 16: bytes([state])}  # the queue's length
    return _LINK.pack(0, one.type, one.number, one.flags, 0) + _attributes(values)


def _address(one: Interface) -> bytes:
    ip, network = one.ipv4.ip.packed, one.ipv4.network
    values = {1: ip, 2: ip, 3: one.name.encode() + b"\0"}
    if one.adapter:
        values[4] = network.broadcast_address.packed
    scope = 0 if one.adapter else _SCOPE_HOST
    head = _ADDRESS.pack(socket.AF_INET, network.prefixlen, _PERMANENT, scope, one.number)
    return head + _attributes(values)


def _route(one: Interface, to: IPv4Address | None = None) -> bytes:
    network = one.ipv4.network
    kind = _MAIN_TABLE, _BY_KERNEL, _SCOPE_LINK, _UNICAST
    head = _ROUTE.pack(socket.AF_INET, 32 if to else network.prefixlen, 0, 0, *kind, 0)
    values = {_DESTINATION: (to or network[0]).packed, 4: _WORD(one.number), 7: one.ipv4.ip.packed}
    return head + _attributes(values)


def _dump(node: Node, kind: int, family: int) -> list[bytes]:
    known = interfaces(node)
    if kind == _GET_LINK:
        return list(map(_link, known))
    if family not in (socket.AF_UNSPEC, socket.AF_INET):
        return []
    if kind == _GET_ADDRESS:
        return list(map(_address, known))
    return list(map(_route, known[1:])) if kind == _GET_ROUTE else []


def _look_up(node: Node, kind: int, body: bytes) -> bytes | int:
    """The answer, or an errno."""
    known = interfaces(node)
    if kind == _GET_LINK and len(body) >= _LINK.size:
        number = _LINK.unpack_from(body)[2]
        name = os.fsdecode(_attribute(body[_LINK.size :], _LINK_NAME).rstrip(b"\0"))
        found = (one for one in known if one.number == number or one.name == name)
        return next(map(_link, found), errno.ENODEV)
    if kind == _GET_ROUTE:
        if len(packed := _attribute(body[_ROUTE.size :], _DESTINATION)) == 4:
            to = IPv4Address(packed)
            for one in (*known[1:], known[0]):
                if to in one.ipv4.network:
                    return _route(one, to)
        return errno.ENETUNREACH
    return errno.EOPNOTSUPP


class RouteSocket(DeviceFile):
    """Its descriptor is a pipe, which holds a byte for each datagram that waits."""

    def __init__(self, node: Node, descriptors: Descriptors) -> None:
        self._node, self._descriptors = node, descriptors
        self.opened = self._pipe = Pipe(descriptors, self.release)
        self._unread: deque[bytes] = deque()
        self._port = 1

    def release(self) -> None:
        self._descriptors.devices.pop(self.opened.inode, None)
        self.opened.close()

    def write(self, call: Call) -> None:
        self.sendto(call)

    def bind(self, call: Call) -> None:
        self._port = _NAME.unpack(call.read(call.args[1], _NAME.size))[1] or self._port
        call.answer()

    def setsockopt(self, call: Call) -> None:
        call.answer()

    def connect(self, call: Call) -> None:
        call.answer()

    def getsockopt(self, call: Call) -> None:
        raise OSError(errno.ENOPROTOOPT, "the socket has no options")

    def getsockname(self, call: Call) -> None:
        _tell_name(call, call.args[1], call.args[2], self._port)
        call.answer()

    def sendto(self, call: Call) -> None:
        self._send(call, [(call.args[1], call.args[2])])

    def sendmsg(self, call: Call) -> None:
        self._send(call, _pieces(call))

    def _send(self, call: Call, pieces: list[tuple[int, int]]) -> None:
        if (total := sum(length for _, length in pieces)) > _LONGEST:
            raise OSError(errno.EMSGSIZE, "the request is too long")
        data = b"".join(call.read(*piece) for piece in pieces)
        while (
            len(data) >= _HEADER.size and (length := _HEADER.unpack_from(data)[0]) >= _HEADER.size
        ):
            if len(self._unread) >= _MOST_UNREAD:
                raise OSError(errno.ENOBUFS, "too many answers are unread")
            for datagram in self._answers(data[:length]):
                self._unread.append(datagram)
                self._pipe.put(b"m")
            data = data[length + 3 & ~3 :]
        call.answer(total)

    def _answers(self, request: bytes) -> Iterator[bytes]:
        _, kind, flags, sequence, _ = _HEADER.unpack_from(request)
        body, news = request[_HEADER.size :], kind - 2  # RTM_NEWLINK answers RTM_GETLINK

        def message(kind: int, body: bytes, flags: int = 0) -> bytes:
            return _HEADER.pack(_HEADER.size + len(body), kind, flags, sequence, self._port) + body

        if kind % 4 == _GET_LINK % 4 and flags & _DUMP:
            entries = _dump(self._node, kind, body[0] if body else 0)
            yield from (message(news, entry, _MULTI) for entry in entries)
            yield message(_DONE, _WORD(0), _MULTI)
            return
        found = _look_up(self._node, kind, body)
        if isinstance(found, bytes):
            yield message(news, found)
        if isinstance(found, int) or flags & _ACK:
            error = found if isinstance(found, int) else 0
            yield message(_ERROR, _WORD(-error) + request[: _HEADER.size])

    def recvfrom(self, call: Call) -> None:
        _, start, length, flags, name, size_at = call.args
        tell = partial(_tell_name, call, name, size_at)
        self._receive(call, [(start, length)], flags, lambda cut: tell())

    def recvmsg(self, call: Call) -> None:
        def tell(cut: bool) -> None:
            _tell_name(call, _MESSAGE.unpack(call.read(header, _MESSAGE.size))[0], header + 8)
            call.write(header + _CONTROL_LENGTH_AT, struct.pack("Qi", 0, cut and socket.MSG_TRUNC))

        header = call.args[1]
        self._receive(call, _pieces(call), call.args[2], tell)

    def _receive(
        self, call: Call, pieces: list[tuple[int, int]], flags: int, tell: Callable[[bool], None]
    ) -> None:
        if not self._unread:
            status = procfs.descriptor_flags(call.tid, signed(call.args[0]))
            if flags & socket.MSG_DONTWAIT or status & os.O_NONBLOCK:
                raise OSError(errno.EAGAIN, "no answer waits")
            self._descriptors.scheduler.block(call, "news of its interfaces", lambda: None)
            return
        rest = datagram = self._unread[0]
        for start, length in pieces:
            call.write(start, rest[:length])
            rest = rest[length:]
        tell(bool(rest))
        if not flags & socket.MSG_PEEK:
            self._unread.popleft()
            self._pipe.take_back(lambda unread: unread[1:])
        call.answer(len(datagram) - (0 if flags & socket.MSG_TRUNC else len(rest)))


def _pieces(call: Call) -> list[tuple[int, int]]:
    _, _, table, count = _MESSAGE.unpack(call.read(call.args[1], _MESSAGE.size))
    return list(_PIECE.iter_unpack(call.read(table, min(count, _MOST_PIECES) * _PIECE.size)))


def _tell_name(call: Call, at: int, size_at: int, port: int = 0) -> None:
    if at:
        room = int.from_bytes(call.read(size_at, 4), "little")
        call.write(at, _NAME.pack(socket.AF_NETLINK, port, 0)[:room])
        call.write(size_at, _WORD(_NAME.size))


def dispatch(descriptors: Descriptors, call: Call) -> None:
    """For each of CALLS."""
    if isinstance(file := descriptors.device(call.tid, signed(call.args[0])), RouteSocket):
        getattr(file, call.name)(call)
    else:
        call.proceed()
