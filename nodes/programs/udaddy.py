"""Finds a UD service by SIDR and has datagrams answered, as rdma-core's udaddy does.

UD loses what the network loses. Where the original would hang, this client sends the unanswered
datagrams up to 8 times in all, and this server stays for four timeouts to answer them.
"""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Annotated

import trio
from msgspec import Meta

from nodes import api
from nodes.api import (
    Connection,
    ConnParam,
    Node,
    Opcode,
    QpType,
    RecvWR,
    Seconds,
    SendWR,
    Size,
    WorkCompletion,
)
from nodes.base.errors import InputError
from nodes.programs._common import Connect, DataMismatch, Listen, Port, check_role, numbered
from nodes.verbs.types import GRH_SIZE

check = check_role

_LABEL = b"udaddy"
_ROUNDS = 8
_LINGER = 4  # in timeouts: long enough for three losses in a row


async def main(
    node: Node,
    listen: Listen = False,
    connect: Connect = None,
    port: Port = 7174,
    connections: Annotated[int, Meta(ge=1, le=10_000), "the same on both sides"] = 1,
    count: Annotated[int, Meta(ge=1, le=100_000), "datagrams each way, on each connection"] = 10,
    size: Annotated[Size, Meta(ge=16, le=4096), "bytes in a datagram, at most the MTU"] = 100,
    timeout: Annotated[Seconds, Meta(gt=0), "how long the client waits for answers"] = 0.5,
) -> dict[str, int]:
    if size > node.settings.mtu:
        raise InputError(f"size: a datagram of {size} bytes exceeds the MTU of {node.settings.mtu}")
    texts = [numbered(_LABEL, number, size) for number in range(count)]
    if connect is None:
        await _serve(node, port, connections, texts, timeout)
    else:
        async with trio.open_nursery() as nursery:
            for _ in range(connections):
                nursery.start_soon(_ask, node, connect, port, texts, timeout)
    node.print(f"{connections * count} datagrams were answered")
    return {"connections": connections, "messages": connections * count}


class _Datagrams:
    def __init__(self, connection: Connection, texts: list[bytes]) -> None:
        self._qp = connection.create_qp(max_recv_wr=len(texts))
        self._outbox = connection.register(len(texts[0]))
        self._inbox = [connection.register(GRH_SIZE + len(text)) for text in texts]
        for number, region in enumerate(self._inbox):
            self._qp.post_recv(RecvWR(number, [region.sge()]))
        self.own = ConnParam(qp_num=self._qp.qp_num, qkey=self._qp.attr.qkey)

    async def send(self, messages: Iterable[bytes], to: ConnParam) -> None:
        for message in messages:
            self._outbox.view[: len(message)] = message
            wr = SendWR(0, Opcode.SEND_WITH_IMM, [self._outbox.sge(0, len(message))])
            wr.imm_data = self.own.qp_num  # where rdma-core's server sends its answers
            wr.ah, wr.remote_qpn, wr.remote_qkey = to.ah, to.qp_num, to.qkey
            self._qp.post_send(wr)
            (await self._qp.send_cq.wait()).check()

    async def receive(self) -> tuple[bytes, WorkCompletion]:
        wc = (await self._qp.recv_cq.wait()).check()
        region = self._inbox[wc.wr_id]
        message = bytes(region.view[GRH_SIZE : wc.byte_len])
        self._qp.post_recv(RecvWR(wc.wr_id, [region.sge()]))
        return message, wc


async def _ask(node: Node, server: str, port: int, texts: list[bytes], timeout: float) -> None:
    async with await api.resolve(node, server, port, qp_type=QpType.UD) as connection:
        datagrams = _Datagrams(connection, texts)
        await connection.connect()
        known, unanswered = set(texts), dict.fromkeys(texts)
        # rdma-core's server answers from the start of its receive buffer, GRH and all.
        shifted = {text[:-GRH_SIZE] for text in texts}
        for _ in range(_ROUNDS):
            await datagrams.send(list(unanswered), connection.param)
            with trio.move_on_after(timeout) as quiet:
                while unanswered:
                    answer, _wc = await datagrams.receive()
                    if answer in known:
                        unanswered.pop(answer, None)
                    elif answer[GRH_SIZE:] in shifted and not answer.startswith(_LABEL):
                        unanswered.popitem()
                    else:
                        raise DataMismatch("an answer is none of the datagrams that were sent")
                    quiet.deadline = trio.current_time() + timeout
                return
    raise TimeoutError(f"{len(unanswered)} datagrams went unanswered {_ROUNDS} times")


async def _serve(
    node: Node, port: int, connections: int, texts: list[bytes], timeout: float
) -> None:
    clients: dict[tuple[str, int], _Datagrams] = {}
    known, missing = set(texts), connections * len(texts)

    async def echo(datagrams: _Datagrams) -> None:
        nonlocal missing
        seen: set[bytes] = set()
        while True:
            message, wc = await datagrams.receive()
            ours = message.startswith(_LABEL)  # rdma-core's client sends uninitialised memory
            if len(message) != len(texts[0]) or (ours and message not in known):
                raise DataMismatch(f"a datagram of {len(message)} bytes is not one of udaddy's")
            missing -= not ours or message not in seen
            if ours:
                seen.add(message)
            sender = ConnParam(ah=wc.ah, qp_num=wc.src_qp, qkey=datagrams.own.qkey)
            await datagrams.send([message], sender)
            linger = math.inf if missing > 0 else _LINGER * timeout
            nursery.cancel_scope.deadline = trio.current_time() + linger

    with api.listen(node, port, qp_type=QpType.UD) as listener, ExitStack() as stack:
        async with trio.open_nursery() as nursery:
            while True:
                request = await listener.get_request()
                if request.peer in clients:  # our SIDR_REP was lost, so name the same QP again
                    request.id.accept(clients[request.peer].own)
                    request.close()
                elif len(clients) == connections:
                    request.reject()
                else:
                    stack.callback(request.close)
                    clients[request.peer] = _Datagrams(request, texts)
                    nursery.start_soon(echo, clients[request.peer])
                    await request.accept()
