"""The RC responder: carries out each request once, in order, and answers it."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from nodes.ib.headers import BTH_SIZE, Incoming
from nodes.ib.placement import Inbound, NotReady, out_of_reach, remote_memory
from nodes.ib.rc.lone_requests import carry_out
from nodes.ib.rc.settings import Recovery
from nodes.ib.segmentation import READ_RESPONSE, Message, Outbound
from nodes.link.scheduler import Scheduler
from nodes.verbs.errors import Failure, Refusal
from nodes.verbs.memory import MemoryFault
from nodes.verbs.qp import QueuePair
from nodes.verbs.strict import ResponseTime
from nodes.verbs.types import Access
from wire.ib.opcodes import (
    ACK_NO_CREDITS,
    PSN_MASK,
    Nak,
    Op,
    Operation,
    psn_difference,
)

_READ = Operation.READ
_MESSAGES = frozenset({Operation.SEND, Operation.WRITE})
_ACK = Op.ACK.value
_REMOTE_READ = Access.REMOTE_READ.value


class _Fetch(NamedTuple):
    """A READ or lone request that has been carried out, remembered in case it comes again."""

    psn: int
    packets: int
    rkey: int
    va: int
    length: int
    result: tuple[Op, bytes] | None  # a lone request's: the answer's opcode, and what follows AETH


@dataclass(slots=True)
class _Stream:
    """A READ's responses, of which `index` have left."""

    message: Message
    psn: int
    packets: int
    again: bool  # they answer a duplicate
    index: int = 0


class _Answer(NamedTuple):
    opcode: int
    psn: int
    after: bytes
    again: bool = False


class Responder:
    def __init__(
        self,
        qp: QueuePair,
        out: Outbound,
        scheduler: Scheduler,
        at_end_of_burst: Callable[[Callable[[], None]], None],
        recovery: Recovery,
    ) -> None:
        self._go_back_0 = recovery.method == "go-back-0"
        self._selective = int(recovery.method == "selective-repeat")
        self._qp = qp
        self._out = out
        self._at_end_of_burst = at_end_of_burst
        self._inbound = Inbound(qp, out.headers)
        self._expected = qp.attr.rq_psn
        self._msn = 0
        self._nak_sent = False  # after a NAK it is silent until the expected PSN comes
        self._ack_due = False
        self._fetches: deque[_Fetch] = deque(maxlen=qp.attr.max_dest_rd_atomic)
        self._backlog: list[_Stream | _Answer] = []  # what waits behind a long READ
        self._refused: tuple[int, Refusal] | None = None  # fatal, once the backlog has left
        self._latency = ResponseTime(qp, self._resume)
        self._flow = scheduler.unacknowledged(self._stream, qp.qp_num)

    def reconfigure(self, out: Outbound) -> None:
        self._out = out
        self._fetches = deque(self._fetches, maxlen=self._qp.attr.max_dest_rd_atomic)

    def stop(self) -> None:
        self._backlog.clear()
        self._refused = None
        self._flow.stop()
        self._latency.stop()
        self._send_ack()  # for what completed before the QP failed
        self._inbound.abandon()

    def awaits(self, psn: int) -> bool:
        return psn_difference(psn & PSN_MASK, self._expected) >= 0

    def on_request(self, packet: Incoming) -> None:
        operation = packet.info.operation
        try:
            if packet.psn != self._expected:
                self._on_unexpected(packet)
            elif operation in _MESSAGES:
                self._inbound.accept(packet)
                self._expected, self._nak_sent = (self._expected + 1) & PSN_MASK, False
                if packet.info.last:
                    self._msn = (self._msn + 1) & PSN_MASK
                if packet.ackreq and not self._ack_due:
                    self._owe_ack()
            elif operation is _READ:
                self._on_read(packet)
            else:
                self._on_lone(packet)
        except NotReady:
            self._qp.counters["rnr_naks_sent"] += 1
            self._qp.log("nak", "no receive is posted", nak="RNR", psn=packet.psn)
            self._nak(Failure.NO_RECEIVE.nak | self._qp.attr.min_rnr_timer, packet.psn)
        except Refusal as refusal:
            if self._backlog:  # a NAK that overtook a READ would fail the wrong request
                self._refused, self._nak_sent = self._refused or (packet.psn, refusal), True
            else:
                self._refuse(packet.psn, refusal)

    def on_middles(
        self, operation: Operation, psn: int, data: memoryview, starts: range, size: int
    ) -> bool:
        if psn == self._expected:
            if taken := self._inbound.accept_middles(operation, data, starts, size):
                self._accepted(len(starts), False)
            return taken
        if self._nak_sent and psn_difference(psn, self._expected) > 0:
            self._discard(psn, len(starts))
            return True
        return False

    def _accepted(self, packets: int, ends_message: bool) -> None:
        self._expected = (self._expected + packets) & PSN_MASK
        self._nak_sent = False
        if ends_message:
            self._msn = (self._msn + 1) & PSN_MASK

    def _on_unexpected(self, packet: Incoming) -> None:
        qp = self._qp
        if psn_difference(packet.psn, self._expected) > 0:
            self._discard(packet.psn, 1)
            if not self._nak_sent:
                qp.counters["sequence_naks_sent"] += 1
                qp.log("nak", f"PSN {packet.psn} came early", nak="SEQUENCE", psn=self._expected)
                self._nak(Failure.OUT_OF_SEQUENCE.nak, self._expected)
            return
        placed = (self._expected - packet.psn) & PSN_MASK
        if self._go_back_0 and packet.info.first and placed == self._inbound.packets_placed:
            self._inbound.abandon()
            self._expected = packet.psn
            self.on_request(packet)
            return
        qp.counters["duplicate_requests"] += 1
        if packet.info.operation is _READ:
            self._on_read_again(packet)
        elif packet.info.operation not in _MESSAGES:
            self._on_lone_again(packet)
        elif packet.ackreq or packet.info.last:
            why = "carried out before, so only acknowledged"
            qp.log("duplicate", why, psn=packet.psn, expected=self._expected)
            self._owe_ack()

    def _discard(self, psn: int, packets: int) -> None:
        why = f"waiting for PSN {self._expected}"
        self._qp.drop("out_of_sequence", why, psn=psn, packets=packets)

    def _refuse(self, psn: int, refusal: Refusal) -> None:
        qp, nak = self._qp, refusal.failure.nak
        self._backlog.clear()
        self._latency.stop()
        if nak:
            qp.counters["fatal_naks_sent"] += 1
            qp.log("nak", str(refusal), nak=Nak(nak).name, psn=psn)
            self._nak(nak, psn)
        qp.refuse(refusal.failure, str(refusal))

    # READs and atomics

    def _admit_fetch(self, packet: Incoming) -> None:
        self._inbound.check_order(packet)
        depth = self._qp.attr.max_dest_rd_atomic
        if packet.payload and packet.info.operation is not Operation.ATOMIC_WRITE:
            raise Refusal(Failure.INVALID_REQUEST, f"{packet.info.name} carries a payload")
        owed = self._backlog and [
            item for item in self._backlog if isinstance(item, _Stream) or item.opcode != _ACK
        ]
        if len(owed) >= depth:
            repeat = next((item for item in owed if item.again), None)
            if repeat is None:
                why = f"it exceeds max_dest_rd_atomic of {depth}"
                raise Refusal(Failure.INVALID_REQUEST, self._latency.blame(why) if owed else why)
            self._backlog.remove(repeat)  # the requester has gone on, so the first answer came
        if self._latency.strict and not self._backlog:
            self._send_ack()
            self._latency.start()

    def _on_read(self, packet: Incoming) -> None:
        self._admit_fetch(packet)
        va, rkey, length = self._out.headers.read_reth(packet.data, BTH_SIZE)
        packets = self._out.packets(length)
        self._read(packet.psn, rkey, va, length, (self._msn + 1) & PSN_MASK)
        self._fetches.append(_Fetch(packet.psn, packets, rkey, va, length, None))
        self._accepted(packets, True)

    def _on_read_again(self, packet: Incoming) -> None:
        va, rkey, length = self._out.headers.read_reth(packet.data, BTH_SIZE)
        for old in self._fetches:
            fits = old.rkey == rkey and old.va <= va and va + length <= old.va + old.length
            if old.result is None and fits and (packet.psn - old.psn) & PSN_MASK < old.packets:
                self._qp.log("duplicate", "a READ came again; reading again", psn=packet.psn)
                if self._selective and packet.solicited:  # only that one response is wanted
                    index = (packet.psn - old.psn) & PSN_MASK
                    message = self._response(rkey, old.va, old.length, self._msn)
                    self._backlog.insert(0, _Stream(message, old.psn, index + 1, True, index))
                    self._resume()
                    return
                self._forget_from(packet.psn)
                self._read(packet.psn, rkey, va, length, self._msn, again=True)
                return
        self._qp.drop("forgotten_duplicate", "it fits no remembered READ", psn=packet.psn)

    def _forget_from(self, psn: int) -> None:
        """The requester has gone back to `psn`, and will ask again for all that follows."""
        kept = [
            item
            for item in self._backlog
            if psn_difference(item.psn + (item.packets if type(item) is _Stream else 1), psn) <= 0
        ]
        if len(kept) < len(self._backlog):
            self._flow.overran()
        self._backlog[:] = kept

    def _response(self, rkey: int, va: int, length: int, msn: int) -> Message:
        memory = remote_memory(self._qp, rkey, va, length, _REMOTE_READ)
        aeth = self._out.headers.aeth(ACK_NO_CREDITS, msn)
        return Message(READ_RESPONSE, memory, (aeth, aeth, aeth), 0)

    def _read(
        self, psn: int, rkey: int, va: int, length: int, msn: int, again: bool = False
    ) -> None:
        message = self._response(rkey, va, length, msn)
        self._send_ack()
        self._backlog.append(_Stream(message, psn, self._out.packets(length), again))
        if not self._flow.waiting:
            self._stream()

    def _resume(self) -> None:
        if not self._flow.waiting:
            self._stream()

    def _stream(self) -> None:
        if self._latency.armed:
            return
        backlog, room = self._backlog, self._flow.begin()
        while backlog and room:
            item = backlog[0]
            if isinstance(item, _Answer):
                del backlog[0]
                self._out.send_only(item.opcode, item.psn, item.after)
            elif not item.message.memory.valid:
                refusal = Refusal(
                    Failure.REMOTE_ACCESS, "the region went away in the middle of a READ"
                )
                self._refuse((item.psn + item.index) & PSN_MASK, refusal)
            else:
                room -= self._respond(item, min(item.packets - item.index, room))
        self._flow.end(more=bool(backlog))
        if self._refused and not backlog:
            self._refuse(*self._refused)

    def _respond(self, stream: _Stream, count: int) -> int:
        psn, mtu = (stream.psn + stream.index) & PSN_MASK, self._out.mtu
        try:
            payloads = stream.message.memory.slices(stream.index * mtu, count, mtu)
        except MemoryFault as fault:
            self._refuse(psn, out_of_reach(fault, remote=True))
            return 0
        self._out.send(stream.message, stream.index, payloads, psn, self._selective)
        stream.index += count
        if stream.index == stream.packets:
            del self._backlog[:1]
        return count

    def _on_lone(self, packet: Incoming) -> None:
        self._admit_fetch(packet)
        result = carry_out(self._qp, self._out.headers, packet)
        self._send_ack()
        self._fetches.append(_Fetch(packet.psn, 1, 0, 0, 0, result))
        self._accepted(1, True)
        self._answer_lone(packet.psn, *result)

    def _on_lone_again(self, packet: Incoming) -> None:
        name = packet.info.operation
        for old in self._fetches:
            if old.psn == packet.psn and old.result:
                why = f"the {name} came again; repeating its saved result"
                self._qp.log("duplicate", why, psn=packet.psn)
                self._forget_from(packet.psn)
                self._answer_lone(packet.psn, *old.result, again=True)
                return
        self._qp.drop("forgotten_duplicate", f"it is no remembered {name}", psn=packet.psn)

    def _answer_lone(self, psn: int, opcode: Op, after_aeth: bytes, again: bool = False) -> None:
        aeth = self._out.headers.aeth(ACK_NO_CREDITS, self._msn)
        self._answer(opcode, psn, aeth + after_aeth, again)

    # Acknowledgements

    def _owe_ack(self) -> None:
        """One ACK covers a whole burst."""
        if not self._ack_due:
            self._ack_due = True
            self._at_end_of_burst(self._send_ack)

    def _send_ack(self) -> None:
        if self._ack_due:
            self._ack_due = False
            aeth = self._out.headers.aeth(ACK_NO_CREDITS, self._msn)
            psn = (self._expected - 1) & PSN_MASK
            if self._backlog or self._latency.armed:
                self._answer(_ACK, psn, aeth)
            else:
                self._out.send_only(_ACK, psn, aeth)

    def _nak(self, syndrome: int, psn: int) -> None:
        self._send_ack()
        self._nak_sent = True
        self._answer(_ACK, psn, self._out.headers.aeth(syndrome, self._msn))

    def _answer(self, opcode: int, psn: int, after: bytes, again: bool = False) -> None:
        backlog = self._backlog
        if not (backlog or self._latency.armed):
            self._out.send_only(opcode, psn, after)
            return
        if backlog and isinstance(backlog[-1], _Answer) and backlog[-1].opcode == opcode == _ACK:
            if psn_difference(psn, backlog[-1].psn) < 0:
                return  # a NAK is waiting, which acknowledges as much
            backlog.pop()  # the new ACK covers the waiting one
        backlog.append(_Answer(opcode, psn, after, again))
