"""The RC requester: sends requests, and goes back when they go unanswered.

PSNs here count up without end, and wrap only on the wire.
"""

import sys
from collections import deque

from nodes.base.env import Env
from nodes.base.events import CounterName
from nodes.base.giving_up import GiveUp, log_giving_up
from nodes.base.timers import US
from nodes.base.units import format_duration
from nodes.ib.headers import AETH_SIZE, BTH_SIZE, Incoming
from nodes.ib.rc.settings import Recovery
from nodes.ib.segmentation import Outbound
from nodes.link.scheduler import Scheduler
from nodes.verbs.errors import FATAL_NAKS, Failure
from nodes.verbs.memory import MemoryFault
from nodes.verbs.qp import QueuePair
from nodes.verbs.queues.send import SendWqe
from nodes.verbs.strict import PROBES
from nodes.verbs.types import Opcode, SendFlags
from wire.ib.opcodes import (
    PSN_MASK,
    RNR_DELAY_US,
    SYNDROME_ACK,
    SYNDROME_CLASS,
    SYNDROME_RNR,
    Nak,
    Op,
    Operation,
    psn_difference,
    timeout_ns,
)

_FOREVER = 7  # an rnr_retry of 7 has no limit
_RNRS_TO_DOUBLE = 256
_FENCE = SendFlags.FENCE.value
_READ = Opcode.RDMA_READ
_ACK = Operation.ACK
_READ_RESPONSE = Operation.READ_RESPONSE
# Only a READ's hold data.
_GET_READ_RESPONSES = frozenset({_READ, Opcode.ATOMIC_WRITE, Opcode.FLUSH})
_READ_REQUEST = Op.READ_REQUEST.value
_RETRY_COUNTERS: dict[str, CounterName] = {
    "timeout": "timeouts",
    "sequence_nak": "sequence_naks",
    "implicit_nak": "implicit_naks",
}


class Requester:
    def __init__(
        self, env: Env, qp: QueuePair, out: Outbound, scheduler: Scheduler, recovery: Recovery
    ) -> None:
        self._go_back_0 = recovery.method == "go-back-0"
        self._env = env
        self._qp = qp
        self._scheduler = scheduler
        self._configure(out)
        # oldest unanswered <= next to send <= first never sent <= first not yet given to a request
        self._una = self._next = self._fresh = self._tail = qp.attr.sq_psn
        self._asked = self._una  # just past the last packet that asked for an answer
        self._unsent: deque[SendWqe] = deque()  # the tail of qp.sends, from `_next` on
        self._batch: list[bytes] = []  # READ requests, until the end of a pump
        self._fetching = 0  # requests under way that await a response of their own
        self._probes = PROBES if qp.device.strict else 0  # READs that may ignore the window
        self._went_back = False  # since the last progress
        self._round_trips: deque[tuple[int, int]] | None = deque() if scheduler.rate else None
        """On a timed link: each PSN that has asked for an ACK on its first try, and when."""
        self._ack_timer = env.timer("an ACK", self._on_timeout)
        self._ack_timer.is_retry = True
        self._rnr_psn, self._rnrs = -1, 0  # of the latest RNR NAK, and how many it had before
        self._rnr_timer = env.timer("the end of an RNR delay", self._pump)

    def _configure(self, out: Outbound) -> None:
        attr = self._qp.attr
        self._out = out
        self._flow = self._scheduler.acknowledged(out.path, self._pump, self._qp.qp_num)
        # A depth of 0 still lets one out, for the responder to refuse. rxe holds it for ever.
        self._depth = attr.max_rd_atomic or 1
        self._retries, self._rnr_retries = attr.retry_cnt, attr.rnr_retry
        self._timeout = timeout_ns(attr.timeout) if attr.timeout else 0

    def reconfigure(self, out: Outbound) -> None:
        self._flow.stop()
        self._configure(out)

    def post(self, wqe: SendWqe) -> None:
        wqe.start = self._tail
        if wqe.sends:
            self._tail += -(-wqe.memory.length // self._out.mtu) or 1
        wqe.end = self._tail
        self._unsent.append(wqe)
        if len(self._unsent) == 1:  # otherwise it waits with those before it
            self._pump()

    def stop(self) -> None:
        self._unsent.clear()
        self._una = self._next = self._fresh
        self._ack_timer.stop()
        self._rnr_timer.stop()
        self._flow.stop()

    # Sending

    def _pump(self) -> None:
        unsent = self._unsent
        if self._rnr_timer.armed:
            return
        while unsent:
            wqe = unsent[0]
            if wqe.flags & _FENCE and self._fetching:
                break
            if self._batch and wqe.wr.opcode != _READ:
                self._send_batch()
            if not (wqe.sends and wqe.memory.valid):
                if wqe is not self._qp.sends[0]:
                    break
                unsent.popleft()
                self._qp.finish_unsent()
            elif not (self._send_fetch(wqe) if wqe.fetches else self._send_data(wqe)):
                break
            elif unsent and self._next == wqe.end:
                unsent.popleft()
            elif self._flow.waiting:
                break
        if self._batch:
            self._send_batch()
        if self._asked > self._una and self._timeout and not self._ack_timer.armed:
            self._ack_timer.start(self._timeout)

    def _send_batch(self) -> None:
        batch, self._batch = self._batch, []
        self._out.send_headers(batch)

    def _send_data(self, wqe: SendWqe, limit: int = 0) -> bool:
        """False if the request has to wait. No PSN from `limit` on may leave, if there is one."""
        psn, end = self._next, wqe.end
        if 0 < limit < end:
            end = limit
        count = self._flow.take_burst(end - psn)
        if not count:
            return False
        out, index = self._out, psn - wqe.start
        try:
            payloads = wqe.memory.slices(index * out.mtu, count, out.mtu)
        except MemoryFault as fault:
            wqe.lose_memory(fault)
            self._flow.release(count)
            self._env.soon(self._flow.serve)
        else:
            ackreq = 0
            if psn + count == end or not (psn + count) % self._flow.ack_interval:
                ackreq, self._asked = 1, psn + count
                if self._round_trips is not None and psn >= self._fresh:
                    self._round_trips.append((psn + count - 1, self._env.now()))
            self._sent(count)
            out.send_request(wqe, index, payloads, psn, ackreq)
        return True

    def _send_fetch(self, wqe: SendWqe) -> bool:
        psn, wr, out = self._next, wqe.wr, self._out
        count = wqe.end - psn
        if self._fetching >= self._depth:
            return False
        if not self._flow.take_responses(count):
            # An adapter has no window to keep it from using its whole depth.
            if not (self._fetching and self._probes):
                return False
            self._probes -= 1
        self._fetching += 1
        self._sent(count)
        self._asked = self._next
        if wr.opcode == _READ:
            self._batch.append(out.header(_READ_REQUEST, psn, 1) + self._read_from(wqe, psn))
            return True
        opcode, after = out.lone_request(wqe)
        out.send_headers([out.header(opcode, psn, 1) + after])
        return True

    def _read_from(self, wqe: SendWqe, psn: int) -> bytes:
        """The RETH that asks for the rest of a READ."""
        done = (psn - wqe.start) * self._out.mtu
        va = (wqe.wr.remote_addr + done) & (1 << 64) - 1
        reth: bytes = self._out.headers.reth(va, wqe.wr.rkey, wqe.memory.length - done)
        return reth

    def _sent(self, count: int) -> None:
        if self._next < self._fresh:
            self._qp.counters["retransmitted_psns"] += min(count, self._fresh - self._next)
        self._next += count
        if self._next > self._fresh:
            self._fresh = self._next

    # Responses

    def on_response(self, packet: Incoming) -> None:
        operation = packet.info.operation
        psn = self._una + psn_difference(packet.psn, self._una)
        if not self._una <= psn < self._fresh:
            why = f"{packet.info.name} answers no outstanding request"
            self._qp.drop("stray_response", why, psn=packet.psn)
            return
        syndrome = SYNDROME_ACK
        if packet.info.headers:
            (syndrome,) = self._out.headers.read_aeth(packet.data, BTH_SIZE)
        acknowledges = syndrome & SYNDROME_CLASS == SYNDROME_ACK
        if operation is _ACK and acknowledges:
            if self._round_trips:
                self._time_round_trip(self._round_trips, psn)
            self._answered_below(psn + 1)
        elif operation is _ACK and packet.ackreq and self._went_back and psn == self._una:
            pass  # a selective responder repeats its NAK for each packet that follows a gap
        elif operation is _ACK:
            self._on_nak(psn, syndrome)
        elif not acknowledges:
            self._qp.drop("bad_syndrome", f"{packet.info.name} carries a NAK", psn=packet.psn)
        elif self._answered_below(psn):
            self._on_data(packet, psn)
        self._go_on()

    def _time_round_trip(self, asked: deque[tuple[int, int]], psn: int) -> None:
        while asked and asked[0][0] <= psn:
            sent, at = asked.popleft()
            if sent == psn:
                self._scheduler.round_trip(self._qp.qp_num, self._env.now() - at)

    def on_middles(self, psn: int, data: memoryview, starts: range, size: int) -> bool:
        """Takes a run of READ Response Middles at once. If anything is amiss it takes none."""
        una, count = self._una, len(starts)
        if psn != una & PSN_MASK:
            if not (self._went_back and 0 < psn_difference(psn, una) < self._fresh - una):
                return False
            self._qp.drop("out_of_sequence", "READ responses after a gap", psn=psn, packets=count)
            return True
        if una == self._fresh or size != self._out.mtu:
            return False
        wqe = self._qp.sends[0]
        if not wqe.fetches or una + count >= wqe.end or not wqe.memory.valid:
            return False
        try:
            wqe.memory.write_strided((una - wqe.start) * size, data, starts, size)
        except MemoryFault:
            return False
        self._advance(una + count)
        self._go_on()
        return True

    def _go_on(self) -> None:
        # A deep pipeline of READs is topped up several at a time, which can then share a send.
        if self._unsent and not (self._unsent[0].fetches and self._fetching > self._depth * 3 // 4):
            self._pump()
        self._flow.serve()

    def _answered_below(self, psn: int) -> bool:
        """Any response acknowledges the SENDs and WRITEs before it, but never a READ or atomic."""
        sends = self._qp.sends
        while self._una < psn:
            wqe = sends[0]
            if wqe.fetches:
                missing = f"the response with PSN {self._una & PSN_MASK} is missing"
                if self._went_back:
                    self._qp.drop("out_of_sequence", missing, psn=psn & PSN_MASK)
                else:
                    self._flow.back_off(severe=False)
                    self._retry("implicit_nak", f"a later response came, so {missing}")
                return False
            self._advance(psn if psn < wqe.end else wqe.end)
        return bool(sends)

    def _advance(self, psn: int) -> None:
        """Makes progress within the oldest request, and completes it at its end."""
        qp = self._qp
        self._flow.acknowledged((psn if psn < self._next else self._next) - self._una)
        self._una = psn
        if self._next < psn:  # the answer to an earlier try overtook our going back
            self._next = psn
        self._retries, self._rnr_retries = qp.attr.retry_cnt, qp.attr.rnr_retry
        self._went_back = False
        if self._asked > psn and self._timeout:
            self._ack_timer.start(self._timeout)
        else:
            self._ack_timer.stop()
        wqe = qp.sends[0]
        if psn == wqe.end:
            if self._unsent and self._unsent[0] is wqe:
                self._unsent.popleft()
            elif wqe.fetches:
                self._fetching -= 1
            qp.complete_send()

    def _on_data(self, packet: Incoming, psn: int) -> None:
        wqe, info, mtu = self._qp.sends[0], packet.info, self._out.mtu
        reading, opcode = info.operation is _READ_RESPONSE, wqe.wr.opcode
        offset = (psn - wqe.start) * mtu
        expected = min(mtu, wqe.memory.length - offset) if opcode == _READ else 0
        # First and Middle are not told apart: rxe resumes a READ with a Middle.
        if (
            not wqe.fetches
            or reading != (opcode in _GET_READ_RESPONSES)
            or info.last != (psn + 1 == wqe.end)
        ):
            why = f"{info.name} with PSN {packet.psn} does not fit the request"
            self._qp.fail_send(Failure.BAD_RESPONSE.send, why)
        elif len(packet.payload) != expected:
            why = f"{info.name} carries {len(packet.payload)} bytes, not {expected}"
            self._qp.fail_send(Failure.LOCAL_LENGTH.send, why)
        elif not wqe.memory.valid:
            self._qp.finish_unsent()
        else:
            try:
                if info.last:
                    wqe.memory.write(offset, packet.payload if reading else self._original(packet))
                else:
                    wqe.memory.write_middle(offset, packet.payload)
            except MemoryFault as fault:
                wqe.lose_memory(fault)
                self._qp.finish_unsent()
            else:
                self._advance(psn + 1)

    def _original(self, packet: Incoming) -> bytes:
        original: int = self._out.headers.read_atomic_ack(packet.data, BTH_SIZE + AETH_SIZE)[0]
        return original.to_bytes(8, sys.byteorder)

    def _on_nak(self, psn: int, syndrome: int) -> None:
        not_ready = syndrome & SYNDROME_CLASS == SYNDROME_RNR
        if not (not_ready or syndrome == Nak.SEQUENCE or syndrome in FATAL_NAKS):
            self._qp.drop("bad_syndrome", f"syndrome {syndrome:#x} is reserved", psn=psn & PSN_MASK)
        elif not self._answered_below(psn):
            return
        elif not_ready:
            self._on_rnr(RNR_DELAY_US[syndrome & ~SYNDROME_CLASS] * US)
        elif syndrome != Nak.SEQUENCE:
            nak = Nak(syndrome)
            why = f"the responder refused PSN {psn & PSN_MASK} with NAK {nak & 3} ({nak.name})"
            self._qp.fail_send(FATAL_NAKS[nak], why)
        elif self._next > self._una:
            self._flow.back_off(severe=False)
            self._retry("sequence_nak", f"a sequence NAK asked for PSN {psn & PSN_MASK}")

    # Going back

    def _on_rnr(self, delay: int) -> None:
        qp = self._qp
        if self._rnr_timer.armed:
            qp.drop("stray_response", "an RNR NAK came again", psn=self._una & PSN_MASK)
            return
        qp.counters["rnr_naks_received"] += 1
        why = "the responder has no receive posted"
        if self._rnr_retries == 0:
            spent = f"{why}, and rnr_retry of {qp.attr.rnr_retry} is spent"
            self._log_giving_up(GiveUp.RNR_RETRIES, qp.attr.rnr_retry)
            qp.fail_send(Failure.NO_RECEIVE.send, spent)
            return
        if self._rnr_retries != _FOREVER:
            self._rnr_retries -= 1
        # The peer is alive, so a long RNR stall must not add up stray timeouts.
        self._retries = qp.attr.retry_cnt
        self._rnrs = self._rnrs + 1 if self._rnr_psn == self._una else 0
        self._rnr_psn = self._una
        # The NAK gives the least wait. If that never grew, an hour would take millions of tries.
        delay <<= self._rnrs // _RNRS_TO_DOUBLE
        self._go_back("rnr_nak", f"{why}; waiting {format_duration(delay)}")
        self._rnr_timer.start(delay)

    def _on_timeout(self) -> None:
        self._flow.back_off(severe=True)
        self._retry("timeout", f"no response came within {format_duration(self._timeout)}")
        self._go_on()

    def _retry(self, cause: str, why: str) -> None:
        qp = self._qp
        qp.counters[_RETRY_COUNTERS[cause]] += 1
        if self._retries == 0:
            self._log_giving_up(GiveUp.RC_RETRIES, qp.attr.retry_cnt)
            failure = Failure.NO_ANSWER if cause == "timeout" else Failure.OUT_OF_SEQUENCE
            qp.fail_send(failure.send, f"{why}, and retry_cnt of {qp.attr.retry_cnt} is spent")
        else:
            self._retries -= 1
            self._go_back(cause, why)

    def _log_giving_up(self, cause: GiveUp, retries: int) -> None:
        log_giving_up(self._qp.device.env, "qp", cause, retries + 1, qp=self._qp.qp_num)

    def _go_back(self, cause: str, why: str) -> None:
        if self._go_back_0 and self._qp.sends:
            self._una = self._qp.sends[0].start
        self._qp.log("retry", why, cause=cause, psn=self._una & PSN_MASK)
        if self._round_trips:
            self._round_trips.clear()
        self._flow.rewind()
        self._ack_timer.stop()
        self._next = self._asked = self._una
        self._fetching = 0
        self._went_back = True
        self._unsent.clear()
        self._unsent.extend(self._qp.sends)
