"""How the two sides learn each other's QP number, PSN and GID before they connect by hand.

Among real peers this is ibv_rc_pingpong's TCP exchange. A lab has no TCP, so there the same text
travels as the private data of a brief rdma_cm connection.
"""

import os
import re
from collections.abc import Callable
from ipaddress import IPv6Address
from socket import AF_INET, AF_INET6
from typing import NamedTuple

import trio

from nodes import api
from nodes.api import Node
from nodes.base.errors import InputError, on_os_error
from nodes.programs._common import DataMismatch
from wire.codec.inet import gid_of

_TEXT = re.compile(rb"[0-9a-f]{4}:([0-9a-f]{6}):([0-9a-f]{6}):([0-9a-f]{32})\0")
_TEXT_SIZE = 52
_DONE = b"done\0"


class Destination(NamedTuple):
    address: str
    qpn: int
    psn: int

    def __bytes__(self) -> bytes:
        return f"0000:{self.qpn:06x}:{self.psn:06x}:{gid_of(self.address).hex()}\0".encode()

    def __str__(self) -> str:
        return f"{self.address}, QPN {self.qpn:#08x}, PSN {self.psn:#08x}"


def parse(text: bytes) -> Destination:
    found = _TEXT.match(text)
    if not found:
        raise DataMismatch(f"{text[:_TEXT_SIZE]!r} is not an ibv_rc_pingpong address")
    gid = IPv6Address(int(found[3], 16))
    if gid.is_unspecified or gid.is_link_local:
        raise InputError(f"the peer's GID is {gid}; give it -g and the index of its IP address")
    return Destination(str(gid.ipv4_mapped or gid), int(found[1], 16), int(found[2], 16))


async def ask(node: Node, server: str, port: int, own: Destination) -> Destination:
    if not node.sockets_reach_peers:
        async with await api.connect(node, server, port, bytes(own), receives=0) as connection:
            return parse(connection.private_data)
    address = node.address_of(server)
    with trio.socket.socket(AF_INET6 if ":" in address else AF_INET) as socket:
        try:
            await socket.bind((node.address, 0))
            await socket.connect((address, port))
        except OSError as error:
            why = os.strerror(error.errno or 0)
            raise ConnectionError(f"TCP port {port} of {address}: {why}") from None
        stream = trio.SocketStream(socket)
        await stream.send_all(bytes(own))
        remote = parse(await _read(stream, _TEXT_SIZE))
        await stream.send_all(_DONE)
    return remote


async def answer(
    node: Node, port: int, own: Destination, get_ready: Callable[[Destination], None]
) -> None:
    """Calls `get_ready` before it answers, since the client sends at once."""
    if not node.sockets_reach_peers:
        with api.listen(node, port) as listener:
            connection = await listener.get_request()
        async with connection:
            get_ready(parse(connection.private_data))
            await connection.accept(bytes(own))
            await connection.wait_disconnected()
        return
    with on_os_error(f"cannot listen on TCP port {port}"):
        (door,) = await trio.open_tcp_listeners(port, host=node.address)
    async with door:
        node.print(f"listening on TCP port {port}")
        stream = await door.accept()
    async with stream:
        get_ready(parse(await _read(stream, _TEXT_SIZE)))
        await stream.send_all(bytes(own))
        await _read(stream, len(_DONE))


async def _read(stream: trio.SocketStream, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := await stream.receive_some(size - len(data))):
            raise ConnectionError(f"the peer closed TCP after {len(data)} of {size} bytes")
        data += more
    return data
