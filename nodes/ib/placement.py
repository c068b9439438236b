"""Puts the packets of SENDs and RDMA WRITEs into memory, for RC and UC."""

from nodes.ib.headers import BTH_SIZE, TRAILING_SIZE, Headers, Incoming
from nodes.verbs.errors import Failure, Refusal
from nodes.verbs.memory import AccessDenied, MemoryFault, MemoryRegion
from nodes.verbs.memory.scatter import NO_MEMORY, Scatter
from nodes.verbs.memory.window import MemoryWindow
from nodes.verbs.qp import QueuePair
from nodes.verbs.types import MAX_MESSAGE, Access, WcOpcode, WcStatus, WorkCompletion
from wire.ib.opcodes import Operation

_REMOTE_WRITE = Access.REMOTE_WRITE.value
_WRITE = Operation.WRITE
_SUCCESS = WcStatus.SUCCESS
_RECV = WcOpcode.RECV


class NotReady(Refusal):
    """Nothing has changed."""

    def __init__(self) -> None:
        super().__init__(Failure.NO_RECEIVE, "no receive is posted")


def out_of_reach(fault: MemoryFault | str, remote: bool) -> Refusal:
    """Memory that the peer named is its fault, and a receive's is ours."""
    failure = Failure.REMOTE_ACCESS if remote else Failure.FAULTY_RECEIVE
    return Refusal(failure, f"the memory is out of reach: {fault}")


def remote_memory(qp: QueuePair, rkey: int, va: int, length: int, right: int) -> Scatter:
    if qp.attr.access & right != right:
        raise Refusal(Failure.INVALID_REQUEST, f"the QP's access flags lack {Access(right).name}")
    if length > MAX_MESSAGE:
        raise Refusal(Failure.INVALID_REQUEST, f"{length} bytes exceed the largest message")
    try:
        return qp.pd.remote(qp, rkey, va, length, right)
    except AccessDenied as denied:
        raise Refusal(Failure.REMOTE_ACCESS, str(denied)) from None


class Inbound:
    __slots__ = ("_headers", "_memory", "_mtu", "_offset", "_qp", "operation")

    def __init__(self, qp: QueuePair, headers: Headers) -> None:
        self._qp = qp
        self._headers = headers
        self._mtu = qp.attr.path_mtu
        self.abandon()

    def abandon(self) -> None:
        self.operation: Operation | None = None  # of the message under way
        self._memory = NO_MEMORY
        self._offset = 0

    @property
    def packets_placed(self) -> int:
        """Of the message under way."""
        return self._offset // self._mtu

    def check_order(self, packet: Incoming) -> None:
        info = packet.info
        if self.operation is not (None if info.first else info.operation):
            state = f"inside a {self.operation.upper()}" if self.operation else "between messages"
            raise Refusal(Failure.INVALID_REQUEST, f"{info.name} came {state}")

    def accept(self, packet: Incoming) -> None:
        """Raises Refusal, having changed no key and no offset."""
        info, size, qp = packet.info, len(packet.payload), self._qp
        if not info.headers:
            if not info.first:
                if self._accept_later(packet, size):
                    return
            elif info.last and self._accept_send_only(packet, size):
                return
        self.check_order(packet)
        if size > self._mtu or (size < self._mtu and not info.last):
            why = f"{info.name} carries {size} bytes, and the path MTU is {self._mtu}"
            raise Refusal(Failure.INVALID_REQUEST, why)
        writing = info.operation is _WRITE
        memory = self._open(packet, writing) if info.first else self._memory
        end = self._offset + size
        trailing = info.headers[-1] if info.headers else ""
        if writing:
            if end != memory.length if info.last else end >= memory.length:
                why = f"{info.name} ends at byte {end} of a WRITE of {memory.length}"
                raise Refusal(Failure.INVALID_REQUEST, why)
            if trailing == "ImmDt" and qp.take_recv() is None:
                raise NotReady
        elif end > memory.length:
            why = f"a SEND of at least {end} bytes exceeds the receive's {memory.length}"
            raise Refusal(Failure.SEND_TOO_LONG, why)
        if not memory.valid:
            raise out_of_reach("the region went away in the middle of a message", writing)
        key = self._to_invalidate(packet) if trailing == "IETH" else None
        try:
            if info.last:
                memory.write(self._offset, packet.payload)
            else:
                memory.write_middle(self._offset, packet.payload)
        except MemoryFault as fault:
            raise out_of_reach(fault, writing) from None
        if not info.last:
            self.operation, self._memory, self._offset = info.operation, memory, end
            return
        self.abandon()
        invalidated = None
        if key:
            invalidated = key.rkey
            key.invalidate()
        if not writing or trailing == "ImmDt":
            opcode = WcOpcode.RECV_RDMA_WITH_IMM if writing else _RECV
            immediate = immediate_data(self._headers, packet)
            solicited = bool(packet.solicited)
            qp.complete_recv(
                WorkCompletion(
                    0, _SUCCESS, opcode, qp.qp_num, end, immediate, invalidated, solicited
                )
            )

    def _accept_send_only(self, packet: Incoming, size: int) -> bool:
        """The short way for the commonest message. If anything is amiss, `accept` says what."""
        if self.operation is not None or size > self._mtu:
            return False
        qp = self._qp
        memory = receive_memory(qp)
        if size > memory.length:
            return False
        try:
            memory.write(0, packet.payload)
        except MemoryFault as fault:
            raise out_of_reach(fault, remote=False) from None
        solicited = packet.solicited == 1
        qp.complete_recv(WorkCompletion(0, _SUCCESS, _RECV, qp.qp_num, size, None, None, solicited))
        return True

    def _accept_later(self, packet: Incoming, size: int) -> bool:
        """The short way for the bulk of a long message, and for the end of a WRITE."""
        memory, end, info = self._memory, self._offset + size, packet.info
        if info.last:
            fits = size <= self._mtu and end == memory.length and info.operation is _WRITE
        else:
            fits = size == self._mtu and end < memory.length
        if not (fits and info.operation is self.operation and memory.valid):
            return False
        try:
            if info.last:
                memory.write(self._offset, packet.payload)
                self.abandon()
            else:
                memory.write_middle(self._offset, packet.payload)
                self._offset = end
        except MemoryFault as fault:
            raise out_of_reach(fault, self.operation is _WRITE) from None
        return True

    def accept_middles(
        self, operation: Operation, data: memoryview, starts: range, size: int
    ) -> bool:
        """Takes a run of Middle packets at once. If anything is amiss it takes none."""
        memory, end = self._memory, self._offset + len(starts) * size
        if operation != self.operation or size != self._mtu or end >= memory.length:
            return False
        if not memory.valid:
            return False
        try:
            memory.write_strided(self._offset, data, starts, size)
        except MemoryFault:
            return False
        self._offset = end
        return True

    def _open(self, packet: Incoming, writing: bool) -> Scatter:
        if not writing:
            return receive_memory(self._qp)
        va, rkey, length = self._headers.read_reth(packet.data, BTH_SIZE)
        try:
            return remote_memory(self._qp, rkey, va, length, _REMOTE_WRITE)
        except Refusal as refusal:
            if refusal.failure is Failure.REMOTE_ACCESS and "ImmDt" in packet.info.headers:
                self._qp.take_recv()  # which then reports the error
            raise

    def _to_invalidate(self, packet: Incoming) -> MemoryRegion | MemoryWindow:
        rkey: int = self._headers.read_ieth(packet.data, packet.start - TRAILING_SIZE)[0]
        try:
            return self._qp.pd.to_invalidate(self._qp, rkey)
        except AccessDenied as denied:
            why = f"cannot invalidate key {rkey:#x}: {denied.denial.value}"
            raise Refusal(Failure.REMOTE_INVALIDATE, why) from None


def receive_memory(qp: QueuePair) -> Scatter:
    """Claims the next receive."""
    slot = qp.take_recv()
    if slot is None:
        raise NotReady
    try:
        return qp.recv_memory(slot)
    except AccessDenied as denied:
        raise Refusal(Failure.FAULTY_RECEIVE, f"the receive is faulty: {denied}") from None


def immediate_data(headers: Headers, packet: Incoming) -> int | None:
    if "ImmDt" not in packet.info.headers:
        return None
    value: int = headers.read_immediate(packet.data, packet.start - TRAILING_SIZE)[0]
    return value
