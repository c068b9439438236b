"""A program's own TCP and UDP, which it often uses to swap QP numbers.

Every run shares the machine's one network stack. So a bind to any address or to localhost is given
the node's address, and two nodes, or two runs, can use the same fixed port. What
the node's programs send to that port of localhost follows it there.
"""

import ctypes
import errno
import fcntl
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple, Protocol

from nodes.base.timers import Callback
from nodes.host.node import Node
from nodes.kernel import sockaddr
from nodes.kernel.call import Call
from nodes.kernel.linux import procfs
from nodes.kernel.linux.syscalls import signed, syscall
from nodes.kernel.scheduler import Scheduler
from nodes.kernel.sockaddr import Address
from nodes.verbs.memory import MemoryFault

_SO_PEEK_OFF = 42
FLAGS_AT = {"recvfrom": 3, "sendto": 3, "recvmsg": 2, "sendmsg": 2}
_LONGEST = 128
_MESSAGE = struct.Struct("QI4xQQQQ8x")  # msghdr: the name, the pieces and the control data
_PIECE, _MANY = struct.Struct("QQ"), _MESSAGE.size + 8  # iovec, and the size of mmsghdr
_MOST_PIECES, _LARGEST_DATAGRAM = 1024, 0xFFFF


class _Datagram(NamedTuple):
    """Each pair is a place in the program, and a length."""

    name: tuple[int, int]
    pieces: list[tuple[int, int]]
    control: tuple[int, int] = (0, 0)


class _Rebound:
    """The ports that the commands of one node have bound under its address."""

    def __init__(self, node: Node) -> None:
        self.ports: dict[int, set[int]] = {}  # each with the types of its sockets


class Sockets:
    def __init__(self, node: Node, scheduler: Scheduler, on_listen: Callback) -> None:
        self._node = node
        self._processes = scheduler.processes
        self._virtual = scheduler.virtual
        self._on_listen = on_listen
        self.ports = node.part(_Rebound).ports

    @contextmanager
    def borrowed(self, call: Call) -> Iterator[socket.socket | None]:
        """None for what is no IP socket, and where borrowing is forbidden, as in Docker."""
        borrowed = None
        with suppress(OSError):
            descriptor = self._processes.borrow(call.tid, signed(call.args[0]))
            try:
                borrowed = socket.socket(fileno=descriptor)
            except OSError:
                os.close(descriptor)
        if borrowed is None:
            yield None
            return
        with borrowed:
            yield borrowed if borrowed.family in (socket.AF_INET, socket.AF_INET6) else None

    def _proceed_to_own(self, call: Call, address: Address) -> None:
        _rewrite(call, call.args[1], call.args[2], address.at(self._node.address))
        call.proceed()

    def bind(self, call: Call) -> None:
        address = read_address(call, *call.args[1:3])
        if not (address and address.means_this_host):
            call.proceed()
            return
        with self.borrowed(call) as borrowed:
            types = [borrowed.type] if borrowed else [socket.SOCK_STREAM, socket.SOCK_DGRAM]
            # With any port, only a listener moves: it must not be open to the machine's network.
            if not (address.port or (address.ip.is_unspecified and types == [socket.SOCK_STREAM])):
                call.proceed()
                return
            if borrowed is None:
                self.ports.setdefault(address.port, set()).update(types)
                self._proceed_to_own(call, address)
                return
            address = off_ipv6(borrowed, address)
            bind_to(borrowed, address.at(self._node.address))
            self.ports.setdefault(borrowed.getsockname()[1], set()).update(types)
        call.answer()

    def listen(self, call: Call) -> None:
        with self.borrowed(call) as borrowed:
            if borrowed:
                self.hurry(borrowed)
                # Beyond its backlog Linux drops a SYN, which is sent again by the wall's clock.
                borrowed.listen(socket.SOMAXCONN if self._virtual else signed(call.args[1]))
                call.answer()
            else:
                call.proceed()
        if borrowed or not self._processes.can_borrow:
            self._on_listen()

    def connect(self, call: Call) -> None:
        address = read_address(call, *call.args[1:3])
        own = self.has_moved(address)
        if not address or not (own or str(address.ip) in self._node.port.directory.by_address):
            call.proceed()
            return
        with self.borrowed(call) as borrowed:
            if borrowed is None and own:
                self._proceed_to_own(call, address)
                return
            if borrowed is None:
                call.proceed()
                return
            if own and not self.has_moved(address, borrowed.type):
                call.proceed()
                return
            source = address.at(self._node.address)
            if not borrowed.getsockname()[1]:  # so that getpeername gives the peer our address
                with suppress(OSError):
                    bind_to(borrowed, source._replace(port=0))
            target = source if own else address
            if borrowed.type == socket.SOCK_STREAM:
                target = self.first_adapter(target)
            if not (own or target != address) or _begin_connect(borrowed, target):
                call.proceed()  # a second connect only waits for the first
            else:
                call.answer()

    def first_adapter(self, address: Address, real: str = "") -> Address:
        """A listener on any address of a host is on its first, so a connection follows it there."""
        directory = self._node.port.directory
        if (host := directory.by_address.get(str(address.ip))) and host.adapter:
            with suppress(OSError), socket.socket() as probe:
                probe.bind((real or host.address, address.port))  # so nothing listens there
                return address.at(directory.by_name[host.host].address)
        return address

    def has_moved(self, address: Address | None, kind: int | None = None) -> bool:
        """Whether this is a port of localhost that was bound under the node's address."""
        types = self.ports.get(address.port, ()) if address and address.means_this_host else ()
        return kind in types if kind else bool(types)

    # Datagrams

    def sendto(self, call: Call) -> None:
        _, start, length, flags, name, size = call.args
        datagram = _Datagram((name, size), [(start, length)])
        if sent := self._send_moved(call, [datagram], flags):
            call.answer(sent[0])

    def sendmsg(self, call: Call) -> None:
        if sent := self._send_messages(call, 1, call.args[2]):
            call.answer(sent[0])

    def sendmmsg(self, call: Call) -> None:
        if sent := self._send_messages(call, min(signed(call.args[2]), _MOST_PIECES), call.args[3]):
            for index, length in enumerate(sent):
                call.write(call.args[1] + index * _MANY + _MESSAGE.size, struct.pack("I", length))
            call.answer(len(sent))

    def _send_messages(self, call: Call, count: int, flags: int) -> list[int]:
        datagrams = []
        with suppress(MemoryFault):
            for index in range(count if self.ports else 0):
                header = call.read(call.args[1] + index * _MANY, _MESSAGE.size)
                name, size, table, entries, control, length = _MESSAGE.unpack(header)
                if entries > _MOST_PIECES:
                    break
                parts = list(_PIECE.iter_unpack(call.read(table, entries * _PIECE.size)))
                datagrams.append(_Datagram((name, size), parts, (control, length)))
        return self._send_moved(call, datagrams, flags)

    def _send_moved(self, call: Call, datagrams: list[_Datagram], flags: int) -> list[int]:
        """The length of each that we sent for the program. If none, its own call has gone ahead."""
        sent: list[int] = []
        targets = [read_address(call, *datagram.name) for datagram in datagrams]
        if any(self.has_moved(to, socket.SOCK_DGRAM) for to in targets):
            with self.borrowed(call) as borrowed:
                for datagram, to in zip(datagrams, targets, strict=True):
                    if to and self.has_moved(to, socket.SOCK_DGRAM):
                        to = to.at(self._node.address)
                    if to and not self._processes.can_borrow:
                        _rewrite(call, *datagram.name, to)
                    elif borrowed and borrowed.type == socket.SOCK_DGRAM:
                        try:
                            sent.append(_send(call, borrowed, datagram, to, flags))
                        except (OSError, MemoryFault):
                            if not sent:
                                raise
                            break
        if not sent:
            call.proceed()
        return sent

    def keep_window(self, call: Call) -> None:
        """With a smaller SO_RCVBUF a connection drops data, and resends it by the wall's clock."""
        wanted, size = int.from_bytes(call.read(call.args[3], 4), "little"), 0
        with self.borrowed(call) as borrowed, suppress(OSError):
            if borrowed and borrowed.type == socket.SOCK_STREAM and borrowed.getpeername():
                size = borrowed.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
        if 2 * wanted < size:  # Linux doubles it
            call.answer()
        else:
            call.proceed()

    def hurry(self, borrowed: socket.socket | None) -> None:
        """Nagle's delay is on the wall's clock, and the lab's would run on meanwhile."""
        if self._virtual and borrowed:
            with suppress(OSError):
                borrowed.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def off_ipv6(borrowed: socket.socket | None, address: Address) -> Address:
    """A node has an IPv4 address only. So a socket for IPv6 alone gets a port that nobody knows."""
    option = socket.IPPROTO_IPV6, socket.IPV6_V6ONLY
    if borrowed and borrowed.family == socket.AF_INET6 and borrowed.getsockopt(*option):
        borrowed.setsockopt(*option, 0)
        return address._replace(port=0)
    return address


def read_address(call: Call, at: int, size: int) -> Address | None:
    with suppress(MemoryFault):
        return sockaddr.parse(call.read(at, min(size & 0xFFFF, _LONGEST)))
    return None


class Transfer(Protocol):
    """A read or a write."""

    tid: int
    name: str
    args: list[int]

    def read(self, address: int, length: int) -> bytes: ...


def flags_of(call: Transfer) -> int:
    return call.args[at] if (at := FLAGS_AT.get(call.name)) else 0


def waits_for_all(call: Transfer) -> bool:
    """Whether Linux would not end a read before its last byte."""
    if not (flags := flags_of(call)) or not flags & socket.MSG_WAITALL:
        return False
    waiting = (b"TCP",) if flags & socket.MSG_PEEK else (b"TCP", b"UNIX-STREAM")
    path = f"/proc/{call.tid}/fd/{signed(call.args[0])}"
    return os.getxattr(path, "system.sockprotoname").startswith(waiting)


def peeks_from_start(call: Transfer) -> bool:
    """Whether a read that is made again gives the same bytes. With SO_PEEK_OFF it goes on."""
    if not flags_of(call) & socket.MSG_PEEK:
        return False
    with suppress(OSError), ExitStack() as stack:
        status = procfs.status(call.tid)
        stack.callback(os.close, pidfd := syscall("pidfd_open", status.pid if status else 0, 0))
        with socket.socket(fileno=syscall("pidfd_getfd", pidfd, signed(call.args[0]), 0)) as copy:
            return copy.getsockopt(socket.SOL_SOCKET, _SO_PEEK_OFF) < 0
    return True


def rest_of(call: Transfer, done: int) -> tuple[str, list[int]]:
    """The name and arguments of a call that goes on with the first unfinished buffer."""
    for start, length in pieces(call):  # noqa: B007 (the last is used)
        if done < length:
            break
        done -= length
    name = {"send": "sendto", "recv": "recvfrom"}.get(call.name[:4], "write")
    return name, [call.args[0], start + done, length - done, flags_of(call), 0, 0]


def pieces(call: Transfer) -> list[tuple[int, int]]:
    """The address and length of each buffer."""
    table, count = call.args[1:3]
    if call.name in ("sendmsg", "recvmsg"):
        table, count = _PIECE.unpack(call.read(table + 16, _PIECE.size))
    elif call.name not in ("writev", "readv"):
        return [(table, count)]
    return list(_PIECE.iter_unpack(call.read(table, min(count, _MOST_PIECES) * _PIECE.size)))


def _rewrite(call: Call, at: int, size: int, address: Address) -> None:
    """Where the socket cannot be borrowed, this changes the address in the program."""
    with suppress(MemoryFault):
        call.write(at, address.pack()[: size & 0xFFFF])


def _send(
    call: Call, borrowed: socket.socket, datagram: _Datagram, to: Address | None, flags: int
) -> int:
    """Never blocks, and a datagram to loopback has no need to."""
    if max(sum(length for _, length in datagram.pieces), datagram.control[1]) > _LARGEST_DATAGRAM:
        raise OSError(errno.EMSGSIZE, "the datagram is too long")
    data = b"".join(call.read(*piece) for piece in datagram.pieces)
    name, control = to.pack() if to else b"", call.read(*datagram.control)
    piece = _PIECE.pack(_pointer(data), len(data))
    header = _MESSAGE.pack(
        _pointer(name) if name else 0,
        len(name),
        _pointer(piece),
        1,
        _pointer(control),
        len(control),
    )
    return syscall("sendmsg", borrowed.fileno(), header, signed(flags) | socket.MSG_DONTWAIT)


def _pointer(data: bytes) -> int:
    return ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0


def _call(name: str, borrowed: socket.socket, address: Address) -> None:
    packed = address.pack()
    syscall(name, borrowed.fileno(), packed, len(packed))


def bind_to(borrowed: socket.socket, address: Address) -> None:
    _call("bind", borrowed, address)


def _begin_connect(borrowed: socket.socket, address: Address) -> bool:
    """Never blocks. Returns whether the program's own call has yet to wait for the outcome."""
    flags = fcntl.fcntl(borrowed, fcntl.F_GETFL)
    fcntl.fcntl(borrowed, fcntl.F_SETFL, flags | os.O_NONBLOCK)
    try:
        _call("connect", borrowed, address)
    except BlockingIOError:
        if flags & os.O_NONBLOCK:
            raise
        return True
    finally:
        fcntl.fcntl(borrowed, fcntl.F_SETFL, flags)
    return False
