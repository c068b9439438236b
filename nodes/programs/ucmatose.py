"""Opens connections and SENDs a burst each way on each, as rdma-core's ucmatose does.

The server sends first, the client returns what it got, and the server disconnects. Give both
sides the same figures. rdma-core's server sends uninitialised memory, so against it the client
checks only that the messages are alike and of the right length.
"""

import math
from typing import Annotated, Any

import trio
from msgspec import Meta

from nodes import api
from nodes.api import Connection, Node, Opcode, RecvWR, SendWR, Size, WcStatus, WorkCompletion
from nodes.programs._common import (
    MAX_SIZE,
    Connect,
    DataMismatch,
    Listen,
    Port,
    check_role,
    numbered,
)

check = check_role

_LABEL = b"ucmatose"
_PATIENCE = 15  # seconds, in which Linux sends a DREQ four times
_PARAM: dict[str, Any] = {"responder_resources": 1, "initiator_depth": 1, "retry_count": 5}


async def main(
    node: Node,
    listen: Listen = False,
    connect: Connect = None,
    port: Port = 7471,
    connections: Annotated[int, Meta(ge=1, le=10_000), "the same on both sides"] = 1,
    count: Annotated[int, Meta(ge=0, le=100_000), "messages each way, on each connection"] = 10,
    size: Annotated[Size, Meta(ge=1, le=MAX_SIZE), "bytes in a message"] = 100,
) -> dict[str, int]:
    texts = [numbered(_LABEL, number, size) for number in range(count)]
    async with trio.open_nursery() as nursery:
        if connect is None:
            with api.listen(node, port) as listener:
                for _ in range(connections):
                    nursery.start_soon(_serve, await listener.get_request(), texts)
        else:
            for _ in range(connections):
                nursery.start_soon(_answer, node, connect, port, texts)
    node.print(f"{connections * count} messages went each way")
    return {"connections": connections, "messages": connections * count}


class _Burst:
    """A connection's queues, with a receive posted for every message."""

    def __init__(self, connection: Connection, texts: list[bytes]) -> None:
        self._connection = connection
        self._qp = connection.create_qp(max_send_wr=len(texts), max_recv_wr=len(texts))
        self._inbox = [connection.register(len(text)) for text in texts]
        for number, region in enumerate(self._inbox):
            self._qp.post_recv(RecvWR(number, [region.sge()]))

    async def send(self, messages: list[bytes]) -> list[WorkCompletion]:
        for number, message in enumerate(messages):
            region = self._connection.register(bytearray(message))
            self._qp.post_send(SendWR(number, Opcode.SEND, [region.sge()]))
        return [await self._qp.send_cq.wait() for _ in messages]

    async def receive(self) -> list[bytes]:
        done = [(await self._qp.recv_cq.wait()).check() for _ in self._inbox]
        return [bytes(self._inbox[wc.wr_id].view[: wc.byte_len]) for wc in done]


async def _serve(connection: Connection, texts: list[bytes]) -> None:
    async with connection:
        burst = _Burst(connection, texts)
        await connection.accept(**_PARAM)
        for wc in await burst.send(texts):
            wc.check()
        # rdma-core's client has one buffer, so it returns the last message every time.
        if await burst.receive() not in (texts, texts[-1:] * len(texts)):
            raise DataMismatch("the replies are not the messages that were sent")


async def _answer(node: Node, server: str, port: int, texts: list[bytes]) -> None:
    async with await api.resolve(node, server, port) as connection:
        burst = _Burst(connection, texts)
        await connection.connect(**_PARAM)
        messages = await burst.receive()
        if messages != texts and not _from_rdma_core(messages, len(texts[0])):
            raise DataMismatch("the messages arrived changed, twice or out of turn")
        # A server that has every reply disconnects at once, and so never repeats a lost ACK.
        failed = [wc for wc in await burst.send(messages) if wc.status]
        if failed and failed[0].status not in (WcStatus.WR_FLUSH_ERR, WcStatus.RETRY_EXC_ERR):
            failed[0].check()
        with trio.move_on_after(_PATIENCE if failed else math.inf):
            await connection.wait_disconnected()
            return
        failed[0].check()


def _from_rdma_core(messages: list[bytes], size: int) -> bool:
    """Its server sends one uninitialised buffer over and over."""
    first = messages[0]
    return len(set(messages)) == 1 and len(first) == size and not first.startswith(_LABEL)
