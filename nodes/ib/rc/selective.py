"""Selective repeat, after IRN (Mittal et al., SIGCOMM 2018).

The responder keeps each request that comes early, and answers it with a selective NAK: a sequence
NAK that has AckReq set, and the early PSN in place of the MSN. The requester sends again only what
has been overtaken. Likewise it keeps early responses, and asks for a missing one alone by repeating
the READ from there with the solicited bit set. AckReq on READ responses says that it may.
Either end falls back on go-back-N with a peer that knows nothing of this.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import takewhile

from nodes.base.env import Env
from nodes.base.units import format_duration
from nodes.ib.headers import BTH_SIZE, Incoming
from nodes.ib.rc.requester import Requester
from nodes.ib.rc.responder import Responder
from nodes.ib.rc.settings import Recovery
from nodes.ib.segmentation import Outbound
from nodes.link.scheduler import Scheduler
from nodes.verbs.memory import MemoryFault
from nodes.verbs.qp import QueuePair
from nodes.verbs.queues.send import SendWqe
from nodes.verbs.types import Opcode
from wire.ib.opcodes import (
    PSN_MASK,
    SYNDROME_ACK,
    SYNDROME_CLASS,
    Nak,
    Op,
    Operation,
    psn_difference,
)

_ACK, _READ_REQUEST, _SEQUENCE = Op.ACK.value, Op.READ_REQUEST.value, Nak.SEQUENCE.value


def _copy(packet: Incoming) -> Incoming:
    data = memoryview(bytes(packet.data))
    payload = data[packet.start :][: len(packet.payload)]
    return Incoming(
        packet.path, packet.info, packet.psn, packet.ackreq, packet.solicited,
        data, packet.start, payload,
    )  # fmt: skip


class SelectiveResponder(Responder):
    """It carries requests out in order all the same, so a program sees no difference."""

    def __init__(
        self,
        qp: QueuePair,
        out: Outbound,
        scheduler: Scheduler,
        at_end_of_burst: Callable[[Callable[[], None]], None],
        recovery: Recovery,
    ) -> None:
        super().__init__(qp, out, scheduler, at_end_of_burst, recovery)
        self._window = recovery.selective.window
        self._patience = recovery.selective.reorder_window or 0
        self._early: dict[int, Incoming] = {}

    def stop(self) -> None:
        self._early.clear()
        super().stop()

    def on_request(self, packet: Incoming) -> None:
        super().on_request(packet)
        while self._early and (kept := self._early.pop(self._expected, None)):
            super().on_request(kept)

    def on_middles(
        self, operation: Operation, psn: int, data: memoryview, starts: range, size: int
    ) -> bool:
        return not self._early and super().on_middles(operation, psn, data, starts, size)

    def _on_unexpected(self, packet: Incoming) -> None:
        if self._nak_sent or not 0 < psn_difference(packet.psn, self._expected) < self._window:
            super()._on_unexpected(packet)
        elif self._patience and (self._backlog or self._latency.armed):
            # A selective NAK cannot pass the responses, so the gap gets its time to close here.
            kept = self._early[packet.psn] = _copy(packet)
            overdue = partial(self._on_overdue, kept)
            self._qp.device.env.later(self._patience, "a packet that may be late", overdue)
        else:
            self._on_early(packet)

    def _on_overdue(self, kept: Incoming) -> None:
        if self._early.get(kept.psn) is kept:
            self._on_early(kept)

    def _on_early(self, packet: Incoming) -> None:
        psn, qp = packet.psn, self._qp
        if self._nak_sent or self._backlog or self._latency.armed:
            super()._on_unexpected(packet)
            return
        if not self._early:
            qp.log("nak", f"PSN {psn} came early, and is kept", nak="SEQUENCE", psn=self._expected)
        self._early[psn] = _copy(packet)
        qp.counters["selective_naks_sent"] += 1
        self._send_ack()
        self._out.send_only(_ACK, self._expected, self._out.headers.aeth(_SEQUENCE, psn), ackreq=1)


class SelectiveRequester(Requester):
    """It goes back for an atomic's response, and for a request that is lost behind a fetch."""

    def __init__(
        self, env: Env, qp: QueuePair, out: Outbound, scheduler: Scheduler, recovery: Recovery
    ) -> None:
        super().__init__(env, qp, out, scheduler, recovery)
        self._window = recovery.selective.window
        self._patience = recovery.selective.reorder_window or 0
        self._arrived: set[int] = set()  # beyond a gap
        self._judged = self._una  # each PSN below has arrived, or has been suspected
        self._lost: deque[int] = deque()
        self._resent: deque[tuple[int, int]] = deque()  # each PSN, and the new one that followed it
        self._round = 0  # what was suspected before a timeout or a going back no longer counts
        self._judged_responses = self._heard = self._una  # the responder has got that far
        self._responses: dict[int, Incoming] = {}  # beyond a gap
        self._asked_again: dict[int, int] = {}  # when, by the response's PSN
        self._repair_time = 0  # that the last of those took to come
        self._repairs = False  # whether the responder can send one response alone
        self._expects = self._una  # the highest PSN that a selective NAK has asked for
        self._slowed_at = self._una  # losses below belong to one that has been reacted to

    def stop(self) -> None:
        super().stop()
        self._forget()

    def _forget(self) -> None:
        self._round += 1
        self._judged = self._judged_responses = self._heard = self._una
        self._responses.clear()
        self._asked_again.clear()
        self._lost.clear()
        self._resent.clear()

    def _go_back(self, cause: str, why: str) -> None:
        if cause == "timeout" and not self._fetching and self._una not in self._arrived:
            self._forget()
            self._judged = self._next
            self._resend(self._round, list(range(self._una, self._next)), cause, why)
        else:
            self._arrived.clear()
            self._forget()
            super()._go_back(cause, why)

    def _advance(self, psn: int) -> None:
        if self._arrived:
            self._arrived.difference_update(range(self._una, psn))
        super()._advance(psn)

    # Finding what is lost

    def on_response(self, packet: Incoming) -> None:
        is_ack = packet.info.operation is Operation.ACK
        if packet.ackreq:
            self._repairs = True
        if self._fetching and self._repairs and not self._went_back and self._keep(packet, is_ack):
            self._go_on()
            return
        goes_back = self._fetching and (self._went_back or not self._patience)
        if goes_back or not (is_ack and packet.ackreq):
            super().on_response(packet)
            return
        syndrome, msn = self._out.headers.read_whole_aeth(packet.data, BTH_SIZE)
        expected, early = (self._una + psn_difference(n, self._una) for n in (packet.psn, msn))
        if syndrome != _SEQUENCE or not expected < early < self._fresh:
            super().on_response(packet)
            return
        if self._fetching:
            self._expects = max(self._expects, expected)
            overdue = partial(self._on_overdue, self._round, expected, _copy(packet))
            self._env.later(self._patience, "a packet that may be late", overdue)
            return
        if self._answered_below(expected) and self._una <= early < self._next:
            self._on_arrival(early)
        self._go_on()

    def _on_overdue(self, round_: int, expected: int, nak: Incoming) -> None:
        """Heeds a NAK that came during a fetch, unless its gap has closed since."""
        if round_ == self._round and max(self._una, self._heard, self._expects) <= expected:
            if self._fetching:
                super().on_response(nak)
            else:
                self.on_response(nak)

    def _on_arrival(self, early: int) -> None:
        """Whatever left before `early` and is still missing may be lost, a second try too."""
        self._arrived.add(early)
        suspects = []
        while self._resent and self._resent[0][1] <= early:
            suspects.append(self._resent.popleft()[0])
        suspects += range(max(self._judged, self._una), early)
        self._judged = max(self._judged, early + 1)
        if suspects := list(filter(self._is_missing, suspects)):
            why = f"PSN {early & PSN_MASK} arrived before it"
            if self._patience:
                why += f", {format_duration(self._patience)} ago"
            resend = partial(self._resend, self._round, suspects, "selective_nak", why)
            self._env.later(self._patience, "a packet that may be late", resend)

    def _is_missing(self, psn: int) -> bool:
        return self._una <= psn < self._next and psn not in self._arrived

    def _resend(self, round_: int, suspects: list[int], cause: str, why: str) -> None:
        if round_ == self._round and (lost := list(filter(self._is_missing, suspects))):
            self._qp.log("retry", why, cause=cause, psn=lost[0] & PSN_MASK, packets=len(lost))
            if cause != "timeout":
                self._slow_down(lost[-1])
            self._lost.extend(lost)
            self._pump()

    def _slow_down(self, psn: int) -> None:
        if psn >= self._slowed_at:
            self._slowed_at = self._next
            self._flow.back_off(severe=False)

    # READ responses

    def on_middles(self, psn: int, data: memoryview, starts: range, size: int) -> bool:
        return self._heard <= self._una and super().on_middles(psn, data, starts, size)

    def _keep(self, packet: Incoming, is_ack: bool) -> bool:
        """False for a response that has nothing to do with a gap, or is a NAK."""
        una, now = self._una, self._env.now()
        psn = una + psn_difference(packet.psn, una)
        if not una <= psn < min(self._next, una + self._window) or max(psn, self._heard) <= una:
            return False
        if packet.info.headers:
            (syndrome,) = self._out.headers.read_aeth(packet.data, BTH_SIZE)
            if syndrome & SYNDROME_CLASS != SYNDROME_ACK:
                return False
        if not is_ack:
            self._responses[psn] = _copy(packet)
        if (asked := self._asked_again.pop(psn, None)) is not None:
            self._repair_time = now - asked
        self._heard = max(self._heard, psn + 1)
        self._take_responses()
        missing = self._missing_responses(range(self._judged_responses, self._heard))
        self._judged_responses = self._heard
        if self._repair_time:
            for again, asked in self._asked_again.items():
                if now - asked < 2 * self._repair_time + self._patience:
                    break
                missing.append(again)
        if missing:
            for again in missing:
                self._asked_again.pop(again, None)
            ask = partial(self._ask_again, self._round, missing)
            self._env.later(self._patience, "a packet that may be late", ask)
        return True

    def _take_responses(self) -> None:
        while self._una < self._heard:
            wqe = self._qp.sends[0]
            if kept := self._responses.pop(self._una, None):
                self._on_data(kept, self._una)
            elif wqe.fetches:
                return
            else:
                self._advance(min(self._heard, wqe.end))

    def _missing_responses(self, psns: range) -> list[int]:
        return [
            psn
            for wqe in takewhile(lambda wqe: wqe.start < psns.stop, self._qp.sends)
            if wqe.fetches
            for psn in range(max(wqe.start, psns.start, self._una), min(wqe.end, psns.stop))
            if psn not in self._responses
        ]

    def _ask_again(self, round_: int, psns: list[int]) -> None:
        for psn in psns:
            if round_ != self._round or psn < self._una or psn in self._responses:
                continue
            wqe = next(wqe for wqe in self._qp.sends if psn < wqe.end)
            why = f"a later response came, so the response with PSN {psn & PSN_MASK} is missing"
            self._slow_down(psn)
            if wqe.wr.opcode != Opcode.RDMA_READ:
                self._retry("implicit_nak", why)
                self._go_on()
                return
            self._qp.log("retry", why, cause="selective_nak", psn=psn & PSN_MASK, packets=1)
            self._qp.counters["retransmitted_psns"] += 1
            self._asked_again[psn] = self._env.now()
            self._out.send_only(_READ_REQUEST, psn, self._read_from(wqe, psn), b"", 1, 1)

    # Sending

    def _pump(self) -> None:
        while self._lost:
            psn = self._lost[0]
            if self._is_missing(psn):
                # A window has room for it already, and only a line has turns to wait for.
                if self._scheduler.rate and not self._flow.take_burst(len(self._lost) + 1):
                    break
                self._send_again(psn)
            if self._lost:
                self._lost.popleft()
        super()._pump()

    def _send_again(self, psn: int) -> None:
        wqe, out = next(wqe for wqe in self._qp.sends if psn < wqe.end), self._out
        index = psn - wqe.start
        try:
            payloads = wqe.memory.slices(index * out.mtu, 1, out.mtu) if wqe.memory.valid else []
        except MemoryFault:
            payloads = []
        if not payloads:  # going back fails the request in its turn
            self._go_back("selective_nak", "the memory of a lost packet has gone")
            return
        self._qp.counters["retransmitted_psns"] += 1
        self._resent.append((psn, self._next))
        self._asked = max(self._asked, psn + 1)
        if self._round_trips:  # the gap holds up their ACKs
            self._round_trips.clear()
        out.send_request(wqe, index, payloads, psn, 1)

    def _send_data(self, wqe: SendWqe, limit: int = 0) -> bool:
        limit = self._una + self._window
        return self._next < limit and super()._send_data(wqe, limit)
