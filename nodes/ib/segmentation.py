"""Cuts messages into packets."""

import errno
from typing import NamedTuple

from nodes.ib.headers import BTH_SIZE, Headers
from nodes.link.port import Port
from nodes.verbs.memory.scatter import Scatter
from nodes.verbs.qp import QueuePair
from nodes.verbs.queues.send import SendWqe
from nodes.verbs.types import Opcode, SendFlags, SendWR, VerbsError
from wire.buffer import Buffer
from wire.ib.opcodes import PSN_MASK, Op

_SOLICITED = SendFlags.SOLICITED.value


class Opcodes(NamedTuple):
    first: int
    middle: int
    last: int
    only: int


def _opcodes(first: Op, last: Op, only: Op) -> Opcodes:
    return Opcodes(first.value, first.value + 1, last.value, only.value)


READ_RESPONSE = _opcodes(Op.READ_RESPONSE_FIRST, Op.READ_RESPONSE_LAST, Op.READ_RESPONSE_ONLY)
_REQUESTS = {
    Opcode.SEND: _opcodes(Op.SEND_FIRST, Op.SEND_LAST, Op.SEND_ONLY),
    Opcode.SEND_WITH_IMM: _opcodes(Op.SEND_FIRST, Op.SEND_LAST_IMM, Op.SEND_ONLY_IMM),
    Opcode.SEND_WITH_INV: _opcodes(Op.SEND_FIRST, Op.SEND_LAST_INV, Op.SEND_ONLY_INV),
    Opcode.RDMA_WRITE: _opcodes(Op.WRITE_FIRST, Op.WRITE_LAST, Op.WRITE_ONLY),
    Opcode.RDMA_WRITE_WITH_IMM: _opcodes(Op.WRITE_FIRST, Op.WRITE_LAST_IMM, Op.WRITE_ONLY_IMM),
}
_WRITES = frozenset({Opcode.RDMA_WRITE, Opcode.RDMA_WRITE_WITH_IMM})
_IMMEDIATES = frozenset({Opcode.SEND_WITH_IMM, Opcode.RDMA_WRITE_WITH_IMM})
_SEND_WITH_INV = Opcode.SEND_WITH_INV
_PLAIN_SEND = Opcode.SEND
_SEND_ONLY = Op.SEND_ONLY.value
_PLAIN_WRITE = Opcode.RDMA_WRITE
_RUN = 32  # headers of lone Middles, which cost far less when made together


class Message:
    """What goes into a message's packets. `after` has the headers that follow the BTH."""

    __slots__ = ("after_first", "after_last", "after_only", "memory", "opcodes", "solicited")

    def __init__(
        self, opcodes: Opcodes, memory: Scatter, after: tuple[bytes, bytes, bytes], solicited: int
    ) -> None:
        self.opcodes, self.memory, self.solicited = opcodes, memory, solicited
        self.after_first, self.after_last, self.after_only = after


def require(qp: QueuePair, wr: SendWR, allowed: frozenset[Opcode]) -> None:
    if wr.opcode not in allowed:
        message = f"{qp} is {qp.qp_type.name}, which cannot carry {Opcode(wr.opcode).name}"
        raise VerbsError(errno.EOPNOTSUPP, message)


class Outbound:
    """The way to one connected QP."""

    __slots__ = (
        "_dqpn", "_pkey", "_port", "_qp", "_run", "_run_of", "_service", "headers", "mtu", "path",
    )  # fmt: skip

    def __init__(self, qp: QueuePair, port: Port, headers: Headers, service: int) -> None:
        assert qp.attr.ah is not None
        self.path = port.flow(qp.attr.ah, qp.qp_num, qp.attr.dest_qp_num)
        self.mtu = qp.attr.path_mtu
        self.headers = headers
        self._qp = qp
        self._port = port
        self._service = service
        self._pkey = qp.attr.pkey
        self._dqpn = qp.attr.dest_qp_num
        self._run: list[bytes] = []
        self._run_of = -1  # its opcode and first PSN

    def packets(self, length: int) -> int:
        return -(-length // self.mtu) or 1

    def send_request(
        self, wqe: SendWqe, index: int, payloads: list[Buffer], psn: int, ackreq: int
    ) -> None:
        """As `send`, for a SEND or an RDMA WRITE."""
        wr, headers = wqe.wr, self.headers
        opcode = wr.opcode
        if opcode == _PLAIN_SEND and wqe.memory.length <= self.mtu:  # the commonest message
            solicited = 1 if wqe.flags & _SOLICITED else 0
            self.send_only(_SEND_ONLY, psn, b"", payloads[0], solicited, ackreq)
            return
        if index and len(payloads) == 1 and (index + 1) * self.mtu < wqe.memory.length:
            self._send_middle(_REQUESTS[opcode].middle, psn, payloads, ackreq)
            return
        first = last = b""
        if opcode in _WRITES:
            first = headers.reth(wr.remote_addr, wr.rkey, wqe.memory.length)
        if opcode in _IMMEDIATES:
            last = headers.immediate(wr.imm_data)
        elif opcode == _SEND_WITH_INV:
            last = headers.ieth(wr.invalidate_rkey)
        solicited = 1 if wqe.flags & _SOLICITED and opcode != _PLAIN_WRITE else 0
        if wqe.memory.length <= self.mtu:
            only = _REQUESTS[opcode].only
            self.send_only(only, psn, first + last, payloads[0], solicited, ackreq)
        else:
            message = Message(_REQUESTS[opcode], wqe.memory, (first, last, first + last), solicited)
            self.send(message, index, payloads, psn, ackreq)

    def lone_request(self, wqe: SendWqe) -> tuple[Op, bytes]:
        """The opcode of an atomic, an ATOMIC_WRITE or a FLUSH, and all that follows its BTH."""
        wr, headers = wqe.wr, self.headers
        where = wr.remote_addr, wr.rkey
        if wr.opcode == Opcode.ATOMIC_FETCH_AND_ADD:
            return Op.FETCH_ADD, headers.atomic(*where, wr.compare_add, 0)
        if wr.opcode == Opcode.ATOMIC_CMP_AND_SWP:
            return Op.COMPARE_SWAP, headers.atomic(*where, wr.swap, wr.compare_add)
        if wr.opcode == Opcode.ATOMIC_WRITE:  # whose data was copied when it was posted
            return Op.ATOMIC_WRITE, headers.reth(*where, 8) + wqe.memory.read(0, 8)
        assert wr.flush
        feth = headers.feth(wr.flush.level, wr.flush.type)
        return Op.FLUSH, feth + headers.reth(*where, wr.flush.length)

    def header(self, opcode: int, psn: int, ackreq: int = 0) -> bytes:
        """The BTH of a packet that has no padding, and solicits no event."""
        return self.headers.bth(opcode, 0, 0, self._pkey, self._dqpn, ackreq, psn & PSN_MASK)

    def send_headers(self, packets: list[bytes]) -> None:
        """Sends packets of one length that have headers only."""
        self._qp.counters["tx_packets"] += len(packets)
        self._port.send(self.path, packets, [b""] * len(packets))

    def send_only(
        self,
        opcode: int,
        psn: int,
        after: bytes,
        payload: Buffer = b"",
        solicited: int = 0,
        ackreq: int = 0,
    ) -> None:
        """Sends a whole message in one packet. `after` has the headers that follow the BTH."""
        self._qp.counters["tx_packets"] += 1
        if pad := -len(payload) % 4:
            payload = bytes(payload) + bytes(pad)
        bth = self.headers.bth(
            self._service | opcode, solicited, pad, self._pkey, self._dqpn, ackreq, psn & PSN_MASK
        )
        self._port.send(self.path, (bth + after,), (payload,))

    def _send_middle(self, opcode: int, psn: int, payloads: list[Buffer], ackreq: int) -> None:
        """One packet alone, which is how a timed link asks for nearly all of them."""
        opcode |= self._service
        if ackreq:
            header = self.header(opcode, psn, ackreq)
        else:
            index = psn % _RUN
            if (run_of := (psn - index) << 8 | opcode) != self._run_of:
                self._run = self.headers.count_up(self.header(opcode, psn - index), _RUN)
                self._run_of = run_of
            header = self._run[index]
        self._qp.counters["tx_packets"] += 1
        self._port.send(self.path, (header,), payloads)

    def send(
        self, message: Message, index: int, payloads: list[Buffer], psn: int, ackreq: int
    ) -> None:
        """Sends packets of a message from the `index`th, whose PSN is `psn`."""
        (first, middle, last, only), memory, count = message.opcodes, message.memory, len(payloads)
        if memory.length <= self.mtu:
            self.send_only(only, psn, message.after_only, payloads[0], message.solicited, ackreq)
            return
        if count == 1 and index and (index + 1) * self.mtu < memory.length:
            self._send_middle(middle, psn, payloads, ackreq)
            return
        mtu, pkey, dqpn, service = self.mtu, self._pkey, self._dqpn, self._service
        bth, send, path = self.headers.bth, self._port.send, self.path
        psn &= PSN_MASK
        self._qp.counters["tx_packets"] += count
        if pad := -len(payloads[-1]) % 4:
            payloads[-1] = bytes(payloads[-1]) + bytes(pad)
        headers = self.headers.count_up(bth(service | middle, 0, 0, pkey, dqpn, 0, psn), count)
        final_psn = (psn + count - 1) & PSN_MASK
        if (index + count) * mtu >= memory.length:
            header = bth(service | last, message.solicited, pad, pkey, dqpn, ackreq, final_psn)
            headers[-1] = header + message.after_last
        elif ackreq:
            headers[-1] = bth(service | middle, 0, 0, pkey, dqpn, 1, final_psn)
        start, stop = 0, count
        if index == 0:
            header = bth(service | first, 0, 0, pkey, dqpn, ackreq if count == 1 else 0, psn)
            headers[0] = header + message.after_first
            if message.after_first:  # longer than those after it, so it cannot share their batch
                send(path, headers[:1], payloads[:1])
                start = 1
        if stop > start and len(headers[-1]) + len(payloads[-1]) > BTH_SIZE + mtu:
            stop -= 1
        if stop > start:
            send(path, headers[start:stop], payloads[start:stop])
        if stop < count:
            send(path, headers[stop:], payloads[stop:])
