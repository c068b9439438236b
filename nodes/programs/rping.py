"""Pings by SEND, RDMA READ and RDMA WRITE, as rdma-core's rping does.

For each ping the client advertises a source buffer, which the server READs, and then a sink,
into which the server WRITEs the text back. The server answers each advertisement with a SEND.
A server with a count disconnects 5 s after the last ping, if the client has not.
"""

import struct
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from itertools import count as count_from
from typing import Annotated, Any

import trio
from msgspec import Meta

from nodes import api
from nodes.api import Access, CmError, CompletionError, Connection, Node, Seconds, Size, WcStatus
from nodes.programs._common import (
    MAX_SIZE,
    Connect,
    Count,
    DataMismatch,
    Listen,
    Port,
    check_role,
    client_is_stranded,
    numbered,
)

check = check_role

_BUFFER = struct.Struct(">QII")  # address, rkey, size
_GO_AHEAD = bytes(_BUFFER.size)
_PATIENCE = 5
_HANDSHAKES = 1024  # at once; further requests wait in the backlog
_DEPTHS: dict[str, Any] = {"responder_resources": 1, "initiator_depth": 1}


def ping_text(number: int, size: int) -> bytes:
    return numbered(b"rdma-ping", number, size)


async def main(
    node: Node,
    listen: Listen = False,
    connect: Connect = None,
    port: Port = 7174,
    count: Annotated[
        Count | None, "pings: 3 unless given, 0 for no end; a server insists on it"
    ] = None,
    size: Annotated[
        list[Annotated[Size, Meta(ge=1, le=MAX_SIZE)]], "bytes in a ping; a list is cycled through"
    ] = [64],  # noqa: B006 (never changed)
    interval: Annotated[Seconds, "the client's pause between pings"] = 0,
    attempts: Annotated[int, Meta(ge=1), "how often the client tries to connect"] = 1,
    clients: Annotated[Count, "connections that the server takes, 0 for no end"] = 1,
    backlog: Annotated[Count, "requests that may wait for the server; 0 for the most"] = 0,
    busy: Annotated[Seconds, "how long the server listens before it takes a request"] = 0,
) -> dict[str, int]:
    if connect is None:
        # If every RTU is lost, the client believes in the connection and must hear that it failed.
        with api.listen(node, port, backlog, settings={"reject_on_timeout": True}) as listener:
            if not clients:
                node.serving()
            await trio.sleep(busy)
            return await _serve(node, listener, count, clients)
    async with await _connect(node, connect, port, attempts) as connection:
        pings = await _ping(connection, 3 if count is None else count, size or [64], interval)
    node.print(f"{pings} pings came back intact")
    return {"pings": pings}


async def _connect(node: Node, server: str, port: int, attempts: int) -> Connection:
    for _ in range(attempts - 1):
        with suppress(CmError):
            return await api.connect(node, server, port, receives=1, receive_size=16, **_DEPTHS)
        await trio.sleep(0.1)
    return await api.connect(node, server, port, receives=1, receive_size=16, **_DEPTHS)


async def _ping(connection: Connection, count: int, sizes: Sequence[int], interval: float) -> int:
    source = connection.register(max(sizes), Access.LOCAL_WRITE | Access.REMOTE_READ)
    sink = connection.register(max(sizes), Access.LOCAL_WRITE | Access.REMOTE_WRITE)
    for number in range(count) if count else count_from():
        if number and interval:
            await trio.sleep(interval)
        size = sizes[number % len(sizes)]
        source.view[:size] = text = ping_text(number, size)
        sink.view[:size] = b"\xff" * size
        for region in (source, sink):
            await connection.send(_BUFFER.pack(region.addr, region.rkey, size))
            await connection.recv()
        if sink.view[:size].tobytes() != text:
            raise DataMismatch(f"ping {number} came back changed")
    return count


async def _serve(
    node: Node, listener: api.Listener, count: int | None, clients: int
) -> dict[str, int]:
    served = pings = 0
    room = trio.Semaphore(_HANDSHAKES)

    async def serve(connection: Connection) -> None:
        nonlocal served, pings
        async with connection:
            connection.post_receives(1, _BUFFER.size)
            try:
                await connection.accept(**_DEPTHS)
            except CmError as error:
                if clients and client_is_stranded(connection.qp):
                    raise
                node.print(f"{connection.peer.address} did not connect: {error}")
                return
            finally:
                room.release()
            try:
                echoed = await _echo(connection, count)
            except CompletionError as error:
                if clients:
                    raise
                node.print(f"lost {connection.peer.address}: {error}")
                connection.close()
                return
        served, pings = served + 1, pings + echoed
        node.print(f"served {echoed} pings")
        if count and echoed != count:
            raise DataMismatch(f"the client left after {echoed} of {count} pings")
        if served == clients:
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        while True:
            await room.acquire()
            nursery.start_soon(serve, await listener.get_request())
    return {"pings": pings}  # type: ignore[unreachable]  # `serve` cancels the loop


async def _next_buffer(connection: Connection) -> tuple[int, int, int]:
    message = await connection.recv()
    if len(message) != _BUFFER.size or not 0 < _BUFFER.unpack(message)[2] <= MAX_SIZE:
        raise DataMismatch(f"{message.hex()} is not an rping client's advertisement")
    address, rkey, size = _BUFFER.unpack(message)
    return address, rkey, size


async def _echo(connection: Connection, count: int | None) -> int:
    pings, between_pings = 0, True
    try:
        while True:
            # rdma-core's client sends one DREQ and leaves, so do not wait for ever for that one.
            served = count and pings == count
            with trio.move_on_after(_PATIENCE) if served else nullcontext() as idle:
                address, rkey, size = await _next_buffer(connection)
            if idle and idle.cancelled_caught:
                break
            between_pings = False
            text = await connection.read(size, address, rkey)
            if text != ping_text(pings, size):
                raise DataMismatch(f"ping {pings} arrived changed, twice or out of turn")
            await connection.send(_GO_AHEAD)
            address, rkey, _ = await _next_buffer(connection)
            await connection.write(text, address, rkey)
            pings, between_pings = pings + 1, True
            await connection.send(_GO_AHEAD)
    except CompletionError as error:
        # A client that has its last answer leaves at once, and so may never repeat a lost ACK.
        left = between_pings and error.status == WcStatus.RETRY_EXC_ERR
        if not left and error.status != WcStatus.WR_FLUSH_ERR:
            raise
    return pings
