"""One awaited call per operation, for programs that do not need to post work themselves."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from itertools import count
from typing import Any, cast

import trio
from msgspec.structs import replace

from nodes.base.waiting import Waiters
from nodes.verbs.memory import MemoryRegion
from nodes.verbs.memory.backing import BufferMemory
from nodes.verbs.qp import QueuePair
from nodes.verbs.types import (
    MAX_MESSAGE,
    READ_SINK,
    Access,
    CompletionError,
    Opcode,
    RecvWR,
    SendFlags,
    SendWR,
    Sge,
    VerbsError,
    WcStatus,
    WorkCompletion,
    check_range,
    copy_of,
    invalid,
)
from wire.buffer import Buffer

_SIGNALED, _READ_SINK = SendFlags.SIGNALED.value, READ_SINK.value


class Messaging(ABC):
    """These calls take every completion from the QP's two CQs, so do not mix them with polling."""

    def __init__(self) -> None:
        self._turn = trio.Lock()  # calls post in the order in which they were made
        self._unpolled: set[int] = set()
        self._awaited: dict[int, WorkCompletion | None] = {}
        self._polling = False
        self._polled = Waiters("a completion")
        self._wr_ids = count(1)
        self._regions: list[MemoryRegion] = []
        self._lent: dict[int, MemoryRegion] = {}  # by wr_id, until the request completes
        self._receives: list[tuple[memoryview, RecvWR]] = []

    @property
    @abstractmethod
    def qp(self) -> QueuePair: ...

    @abstractmethod
    def _check_open(self) -> None:
        """Raises trio.ClosedResourceError."""

    def register(
        self, buffer: Any, access: int = Access.LOCAL_WRITE, **options: Any
    ) -> MemoryRegion:
        """Registers a buffer, or that many new bytes, for as long as the connection lasts."""
        region = self.qp.pd.reg_mr(buffer, access, **options)
        self._regions.append(region)
        return region

    def post_receives(self, number: int = 8, size: int = 4096) -> None:
        """Posts the buffers that `recv` empties and posts again."""
        for _ in range(number):
            region = self.register(size)
            cast(BufferMemory, region.memory).watchable = False  # the program only gets copies
            wr = RecvWR(len(self._receives), (region.sge(),))
            self._receives.append((region.view, wr))
            self.qp.post_recv(wr)

    async def recv(self) -> bytes:
        """The next message. After a disconnect it raises CompletionError with WR_FLUSH_ERR."""
        if not self._receives:
            raise invalid("no receive is posted; call post_receives before connect or accept")
        try:
            wc = await self.qp.recv_cq.wait()
        except VerbsError:
            self._check_open()  # another task may have closed it
            raise
        view, wr = self._receives[wc.wr_id]
        message = bytes(view[: wc.byte_len])
        self.qp.post_recv(wr)  # in the error state it flushes again, for the next call
        wc.check()
        return message

    async def __aiter__(self) -> AsyncIterator[bytes]:
        """Every message, until the connection ends."""
        while True:
            try:
                message = await self.recv()
            except CompletionError as error:
                if error.status == WcStatus.WR_FLUSH_ERR:
                    return
                raise
            yield message

    async def execute(self, wr: SendWR) -> WorkCompletion:
        """Posts a request and waits for it. Cancelling the wait leaves the request posted."""
        return await self._execute(wr, None)

    async def _execute(self, wr: SendWR, buffer: bytes | bytearray | None) -> WorkCompletion:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._turn.locked() or not self._has_room(qp := self.qp):
            async with self._turn:
                while not self._has_room(qp := self.qp):
                    await self._poll()
                wr_id = self._post(qp, wr, buffer)
        else:  # taking the lock would cost a round of the scheduler
            wr_id = self._post(qp, wr, buffer)
        self._awaited[wr_id] = None
        try:
            while (wc := self._awaited[wr_id]) is None:
                await self._poll()
        finally:
            del self._awaited[wr_id]
        return wc.check()

    def _has_room(self, qp: QueuePair) -> bool:
        if not (qp.sends or len(qp.send_cq)):  # a reset discards requests without completions
            return True
        return len(self._unpolled) < min(qp.caps.max_send_wr, qp.send_cq.cqe)

    def _post(self, qp: QueuePair, wr: SendWR, buffer: bytes | bytearray | None) -> int:
        wr_id = next(self._wr_ids)
        wr = replace(wr, wr_id=wr_id, flags=int(wr.flags) | _SIGNALED)
        if buffer is not None:
            memory = BufferMemory(memoryview(buffer), watchable=False)  # ours alone, or immutable
            access = 0 if isinstance(buffer, bytes) else _READ_SINK
            region = self._lent[wr_id] = qp.pd.reg_mr(memory, access)
            wr.sg_list = (Sge(region.addr, region.length, region.lkey),)
        try:
            qp.post_send(wr)
        except VerbsError:
            self._take_back(wr_id)
            raise
        self._unpolled.add(wr_id)
        return wr_id

    async def _poll(self) -> None:
        """One task at a time polls the send CQ, for all of them."""
        if self._polling:
            await self._polled.wait()
            return
        self._polling = True
        try:
            wc = await self.qp.send_cq.wait()
        except VerbsError:
            self._check_open()  # another task may have closed it
            raise
        finally:
            self._polling = False
            self._polled.wake()
        self._unpolled.discard(wc.wr_id)
        self._take_back(wc.wr_id)
        if wc.wr_id in self._awaited:
            self._awaited[wc.wr_id] = wc
        else:
            wc.check()  # its call was cancelled, so this one reports the failure

    def _take_back(self, wr_id: int) -> None:
        if lent := self._lent.pop(wr_id, None):
            lent.destroy()

    async def send(self, data: Buffer) -> None:
        await self._execute(SendWR(0, Opcode.SEND), copy_of("data", data))

    async def write(self, data: Buffer, remote_addr: int, rkey: int) -> None:
        wr = SendWR(0, Opcode.RDMA_WRITE, remote_addr=remote_addr, rkey=rkey)
        await self._execute(wr, copy_of("data", data))

    async def read(self, length: int, remote_addr: int, rkey: int) -> bytes:
        check_range("length", length, 0, MAX_MESSAGE)
        buffer = bytearray(length)
        await self._execute(SendWR(0, Opcode.RDMA_READ, remote_addr=remote_addr, rkey=rkey), buffer)
        return bytes(buffer)

    def _deregister(self) -> None:
        for region in (*self._regions, *self._lent.values()):
            region.destroy()
        self._regions.clear()
        self._lent.clear()
