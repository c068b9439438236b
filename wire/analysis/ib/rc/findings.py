"""Puts what an RC flow lost, and what became of it, into words."""

from collections.abc import Iterator

from wire.analysis import formatting as fmt
from wire.analysis.congestion import signs_text
from wire.analysis.evidence import NumberedTally, Tally
from wire.analysis.ib.rc.flow import Flow
from wire.analysis.ib.rc.nak_findings import NakWriter
from wire.analysis.ib.rc.recovery import Attempt, Cause, Naks, Resends
from wire.analysis.ib.rc.requests import Request
from wire.analysis.ib.rc.violation_findings import ViolationWriter
from wire.analysis.ib.rc.wording import (
    ENDLESS,
    QUIET_NS,
    RETRY_EXCEEDED,
    Context,
    Writer,
    request_text,
)
from wire.analysis.report import Finding, Severity
from wire.ib.opcodes import PSN_MASK

_CAUSES = {
    Cause.SEQUENCE_NAK: "a sequence NAK",
    Cause.TIMEOUT: "its ack timeout",
    Cause.ACK_LOST: "an ACK or NAK that the capture shows but that did not reach it in time",
    Cause.RESPONSE_LOST: "a READ or atomic response that did not reach it",
    Cause.UNSEEN_NAK: "what was likely a NAK that the capture missed",
}
_LEAST_ONE_WAY_RETRIES = 3
_LIVELOCK_RESTARTS = 8
_FITS_ANY_PATH = 1024  # a payload that needs no jumbo frames


def flow_findings(flow: Flow, context: Context) -> Iterator[Finding]:
    if flow.packets:
        violations = list(ViolationWriter(flow, context).findings())
        yield from violations
        yield from NakWriter(flow, context).findings()
        yield from _LossWriter(flow, context).findings(psns_hold=not violations)


class _LossWriter(Writer):
    def findings(self, psns_hold: bool) -> Iterator[Finding]:
        """`psns_hold` is false if the two ends disagree on PSNs: an ACK then proves nothing."""
        recovery = self._recovery
        if recovery.sequence_naks.count:
            yield self._sequence(recovery.sequence_naks, psns_hold)
        if recovery.resends.count:
            yield self._resent(recovery.resends, psns_hold)
        if self._flow.reordered.count:
            yield self._reordered(self._flow.reordered)
        if psns_hold:
            yield from self._gaps()
        if recovery.failed or recovery.pending_rnr:
            return
        if recovery.attempt and self._is_livelocked(recovery.attempt):
            yield self._livelock(recovery.attempt)
            return
        held = list(self._held_by_pauses())
        yield from held
        ends = self._unacknowledged() if self._context.two_way else self._unheard()
        yield from (end for end in ends if end.severity != "info" or (psns_hold and not held))

    def _is_livelocked(self, attempt: Attempt) -> bool:
        return (
            attempt.restarts >= _LIVELOCK_RESTARTS and attempt.messages == self._requests.messages
        )

    def _livelock(self, attempt: Attempt) -> Finding:
        text = (
            f"{self._sender} began its message at PSN {attempt.psn & PSN_MASK} again after each of "
            f"{attempt.restarts:,} NAKs, and never reached its end. That is go-back-0: the link is "
            "busy, and a message gets through only if none of its packets is lost. Stop the loss, "
            "send shorter messages, or use an adapter that goes back only to the lost packet."
        )
        return self._finding(
            "rc-livelock",
            "error",
            attempt,
            text,
            attempt.psn,
            likely=True,
            tries=attempt.restarts + 1,
        )

    def _held_by_pauses(self) -> Iterator[Finding]:
        requests, end_ns = self._requests, self._context.end_ns
        if not requests.sent:
            return
        last, still_ns = requests.sent[-1], max(requests.last_ns, self._recovery.progress_ns)
        awaits_ack = self._context.two_way and last.ackreq and last.psn >= requests.acked
        holds = self._flow.congestion.holds(still_ns, end_ns)
        if holds and (awaits_ack or not last.ends_message):
            station, hold = next(iter(holds.items()))
            others = f" and {fmt.count(len(holds) - 1, 'other port')}" if len(holds) > 1 else ""
            text = (
                f"{self._sender} stopped at {request_text(last, last.psn)} with work unfinished, "
                f"and for the last {fmt.duration(end_ns - still_ns)} {station}{others} renewed a "
                "pause without ever lifting it. Likely PFC is deadlocked in a loop of switches, or "
                "a receiver has stopped draining. Follow the pauses from port to port, and turn on "
                "the switches' PFC watchdog."
            )
            frames = [last.frame, hold.frames[0], hold.frames[-1]]
            tally = Tally(1, still_ns, hold.last_ns, end_ns - still_ns, frames)
            finding = self._finding("pfc-stuck", "error", tally, text, last.psn, likely=True)
            finding.filter = f"macc || ({finding.filter})"
            yield finding

    def _sequence(self, naks: Naks, psns_hold: bool) -> Finding:
        requests, attempt = self._requests, self._recovery.attempt
        if attempt and naks.psn < attempt.psn == requests.base == requests.acked:
            text = (
                f"{self._receiver} expects PSN {naks.psn & PSN_MASK}, but {self._sender} starts at "
                f"{requests.base & PSN_MASK} and never goes back that far. Likely the QPs were set "
                "up with different PSNs: make sq_psn equal the peer's rq_psn."
            )
            return self._finding(
                "rc-sequence-nak", "warning", naks, text, naks.psn, likely=True,
                first_psn=requests.base & PSN_MASK,
            )  # fmt: skip
        text = (
            f"{self._receiver} sent {fmt.count(naks.count, 'sequence NAK')}"
            f"{', the first' if naks.count > 1 else ''} because PSN {naks.psn & PSN_MASK} from "
            f"{self._sender} had not arrived before later ones."
        )
        recovery, settled = self._recovery, requests.acked == requests.next
        if psns_hold and recovery.selective and not recovery.has_resent and settled:
            text += " It kept those, and nothing was sent again: the packets were only overtaken."
            return self._finding("rc-sequence-nak", "info", naks, text, naks.psn, lost_frame=None)
        if psns_hold:
            text += f" {self._where_lost(naks)}"
            text += "Check the drop counters and PFC settings along the path."
        lost = naks.request.frame if naks.request else None
        return self._finding("rc-sequence-nak", "warning", naks, text, naks.psn, lost_frame=lost)

    def _where_lost(self, naks: Naks) -> str:
        if self._flow.reordered.count:
            return "Packets were out of order, which RC treats as loss: look for multipath. "
        if naks.request:
            return (
                f"Frame {naks.request.frame} shows it, so it was lost, damaged or overtaken after "
                "the capture point. "
            )
        if naks.skipped:
            return "The capture lacks it too, so it was lost before the capture point. "
        return ""

    def _resent(self, resends: Resends, psns_hold: bool) -> Finding:
        causes, attempt = resends.causes, self._recovery.attempt
        reasons = [
            f"{_CAUSES[cause]} ({fmt.times(number)})" if resends.count > 1 else _CAUSES[cause]
            for cause, number in causes.most_common()
        ]
        text = (
            f"{self._sender} resent {fmt.count(resends.packets, 'packet')} to {self._receiver}, "
            f"first from PSN {resends.psn & PSN_MASK}, and lost "
            f"{fmt.duration(resends.stalled_ns)}."
        )
        if psns_hold:
            verb = "repeated selectively" if self._recovery.selective else "went back"
            text += f" It {verb} after {', and '.join(reasons)}."
        lost = resends.lost_frame if psns_hold else None
        if lost:
            timed_out = next(iter(causes)) is Cause.TIMEOUT
            text += f" Frame {lost}{', or its ACK,' if timed_out else ''} was lost or late."
        acked = attempt and attempt.psn < self._requests.acked
        if changed := self._flow.violations.changed_payload:
            text += (
                f" The payload of frame {changed.second.frame} differs from that of frame "
                f"{changed.first.frame}: either the program changed its buffer before the "
                "completion, or a new request reused the PSN and was not carried out."
            )
        elif acked and psns_hold and not (self._recovery.failed or self._gave_up()):
            text += " They got through, so the cost was time."
            if (causes[Cause.TIMEOUT] or causes[Cause.ACK_LOST]) and self._limits.timeout_ns:
                text += (
                    f" The CM set an ack timeout of {fmt.duration(self._limits.timeout_ns)}; a "
                    "shorter one (RDMA_OPTION_ID_ACK_TIMEOUT) recovers sooner."
                )
        return self._finding(
            "rc-retransmit", "warning", resends, text + signs_text(resends.beside), resends.psn,
            packets=resends.packets, lost_frame=lost,
            causes={cause.value: number for cause, number in causes.most_common()},
        )  # fmt: skip

    def _reordered(self, tally: NumberedTally) -> Finding:
        text = (
            f"{fmt.count(tally.count, 'packet')} from {self._sender} passed the capture point "
            f"after a later PSN, first PSN {tally.first & PSN_MASK}. "
        )
        if self._recovery.sequence_naks.count:
            text += "NAKs followed."
            return self._finding("rc-reordered", "warning", tally, text, tally.first)
        text += "No NAK followed, so likely only the capture has them out of order."
        return self._finding("rc-reordered", "info", tally, text, tally.first, likely=True)

    def _gaps(self) -> Iterator[Finding]:
        flow, attempt, acked = self._flow, self._recovery.attempt, self._requests.acked
        if (gaps := flow.unseen.missed(acked)).count:
            answered = self._requests.answered
            proof = f"{self._receiver} acknowledged" if answered else f"{self._sender} never resent"
            yield self._gap(gaps, "request PSN", proof, certain=not flow.violations.open_ack)
        # A response that was asked for again and never came is a loss, not a gap.
        asked_again = attempt and flow.fetches.unseen.find(attempt.psn)
        gaps = flow.fetches.unseen.missed(asked_again.start if asked_again else acked)
        if gaps.count and self._requests.answered:
            yield self._gap(gaps, "response PSN", f"{self._sender} did not ask again for", True)

    def _gap(self, gaps: NumberedTally, noun: str, proof: str, certain: bool) -> Finding:
        text = (
            f"The capture lacks {fmt.count(gaps.count, noun)} that {proof}, first PSN "
            f"{gaps.first & PSN_MASK}. "
        )
        if certain:
            text += "The mirror or the sniffer dropped them, not the network."
        else:
            text += (
                "Likely the mirror or the sniffer dropped them. If this capture misses nothing, "
                "the responder acknowledged a PSN that was never sent."
            )
        return self._finding("capture-gap", "info", gaps, text, gaps.first, likely=not certain)

    def _unacknowledged(self) -> Iterator[Finding]:
        attempt = self._recovery.attempt
        if attempt and self._too_late(attempt):
            yield self._answered_late(attempt)
        elif attempt and attempt.count and self._still_waits(attempt):
            if self._requests.answered or not attempt.moved_on or attempt.count >= ENDLESS:
                yield from self._never_answered(attempt)
        elif attempt and self._heard_no_answer(attempt):
            text = (
                f"{self._repeats(attempt)}, although the capture shows it answered. That spent "
                f"its retry_cnt of {self._limits.retry_cnt or ENDLESS}, so unless the last answer "
                f"arrived, it got {RETRY_EXCEEDED}. Check the path back from {self._flow.dst}."
            )
            yield self._unacknowledged_finding("warning", attempt, text, likely=True)
        elif waiting := self._requests.oldest_unacknowledged():
            yield from self._never_resent(waiting)

    def _unheard(self) -> Iterator[Finding]:
        """With one direction only, a sender that repeats itself to the end had no answer."""
        attempt = self._recovery.attempt
        if attempt and attempt.count >= _LEAST_ONE_WAY_RETRIES and not attempt.moved_on:
            yield from self._never_answered(attempt)

    def _still_waits(self, attempt: Attempt) -> bool:
        lacks_response = self._flow.fetches.unseen.find(attempt.psn) is not None
        return attempt.psn >= self._requests.acked or lacks_response

    def _gave_up(self) -> bool:
        attempt = self._recovery.attempt
        return attempt is not None and (
            self._too_late(attempt)
            or self._still_waits(attempt)
            or self._heard_no_answer(attempt)
            or self._is_livelocked(attempt)
        )

    def _heard_no_answer(self, attempt: Attempt) -> bool:
        """Whether the sender spent its retries on a request that the capture shows answered."""
        retries = ENDLESS if self._limits.retry_cnt is None else self._limits.retry_cnt
        # A sender that failed would have waited one more timeout before it disconnected.
        at_once = 0 <= self._context.end_ns - attempt.resent_ns <= attempt.interval_ns // 2
        return (
            attempt.cause in (Cause.ACK_LOST, Cause.RESPONSE_LOST)
            and attempt.count >= retries > 1
            and not attempt.moved_on
            and not (at_once and self._context.disconnected)
        )

    def _too_late(self, attempt: Attempt) -> bool:
        """Whether the last try had timed out before its answer came, and nothing followed."""
        allowed, timeout = self._limits.retry_cnt, self._limits.timeout_ns
        if not (allowed and timeout) or attempt.count < allowed:
            return False
        return attempt.answered_ns - self._requests.last_ns > max(timeout, attempt.interval_ns)

    def _answered_late(self, attempt: Attempt) -> Finding:
        left_first = self._context.disconnected and self._context.end_ns < attempt.answered_ns
        text = (
            f"{self._repeats(attempt)}, and {self._receiver} answered only "
            f"{fmt.duration(attempt.answered_ns - attempt.resent_ns)} after the last. retry_cnt is "
            f"{self._limits.retry_cnt}, so by then the sender had got {RETRY_EXCEEDED}, although "
            "the request arrived. Find what held up the peer or the path, or raise the ack timeout."
        )
        return self._unacknowledged_finding("error", attempt, text, likely=not left_first)

    def _repeats(self, attempt: Attempt) -> str:
        return (
            f"{self._sender} sent {request_text(attempt.request, attempt.psn)} "
            f"{fmt.times(attempt.count + 1)}, {fmt.duration(attempt.interval_ns)} apart"
        )

    def _unacknowledged_finding(
        self, severity: Severity, attempt: Attempt, text: str, *, likely: bool
    ) -> Finding:
        return self._finding(
            "rc-unacknowledged", severity, attempt, text, attempt.psn, likely=likely,
            request_frame=attempt.request.frame if attempt.request else None,
            tries=attempt.count + 1, interval_ns=attempt.interval_ns,
            retry_cnt=self._limits.retry_cnt,
        )  # fmt: skip

    def _never_answered(self, attempt: Attempt) -> Iterator[Finding]:
        tries, allowed, two_way = attempt.count, self._limits.retry_cnt, self._context.two_way
        silence = self._context.end_ns - attempt.resent_ns
        stopped = silence > max(3 * attempt.interval_ns, 3 * (self._limits.timeout_ns or 0), 10**8)
        severity: Severity = "error"
        likely = allowed is None or not two_way
        if allowed == ENDLESS and tries > allowed:
            verdict = "retry_cnt is 7, which Linux rxe takes as endless: it hangs."
        elif allowed is not None and tries >= allowed:
            verdict = f"retry_cnt is {allowed}, so it got {RETRY_EXCEEDED}."
        elif allowed is None and tries == ENDLESS:
            verdict = f"No retry_cnt allows more, so likely it got {RETRY_EXCEEDED}."
        elif allowed is None and tries > 1 and stopped:
            verdict = f"It then stopped, so likely it got {RETRY_EXCEEDED}."
        elif allowed is None and tries > ENDLESS:
            verdict = f"It gets {RETRY_EXCEEDED}, or hangs: Linux rxe takes retry_cnt 7 as endless."
        elif tries > 1 or (stopped and not self._requests.answered):
            severity, likely = "warning", True
            verdict = f"If that goes on, it gets {RETRY_EXCEEDED}."
        else:
            return
        text = (
            f"{self._repeats(attempt)}, and {self._receiver} never acknowledged it. {verdict} "
            f"{self._silence_advice(attempt.request)}"
        )
        if not two_way:
            text += f" If the capture leaves out what {self._flow.dst} sent, it may hide NAKs."
        yield self._unacknowledged_finding(severity, attempt, text, likely=likely)

    def _silence_advice(self, request: Request | None) -> str:
        if self._requests.answered or self._context.from_client is not None:
            checks = ["that the peer is still up", "that its QP is in RTR or RTS and not in error"]
        else:
            checks = [
                "the GID and GID index at both ends (address, RoCE version, VLAN; on InfiniBand, "
                "the LID)",
                "that dest_qp_num is the peer's QP number",
                "that the peer's QP is in state RTR or RTS",
            ]
        if self._context.from_client is None:
            checks.append("that sq_psn equals the peer's rq_psn")
        reth = request.reth if request else None
        if not request or max(request.length, reth.length if reth else 0) > _FITS_ANY_PATH:
            checks.append("that the path passes packets of the path MTU")
        first = "" if self._requests.answered else "That QP never answered at all. "
        return f"{first}Check {'; '.join(checks[:-1])}; and {checks[-1]}."

    def _never_resent(self, waiting: Request) -> Iterator[Finding]:
        timeout, nak, context = self._limits.timeout_ns, self._recovery.nak, self._context
        tally = Tally(1, waiting.time_ns, waiting.time_ns, frames=[waiting.frame])
        silence = context.end_ns - self._requests.last_ns
        text = f"{self._receiver} did not acknowledge {request_text(waiting, waiting.psn)}"
        code, likely = "rc-unacknowledged", True
        severity: Severity
        # Silence alone is also what a missed ACK looks like.
        gave_up = context.disconnected and timeout and silence >= timeout
        if self._limits.retry_cnt == 0 and (nak or gave_up):
            severity, likely = "error", not nak
            text += (
                f". retry_cnt is 0, so {self._sender} got {RETRY_EXCEEDED}. Raise the retry_count "
                "that the client gives in rdma_connect: both QPs take theirs from it."
            )
        elif timeout == 0 and silence > QUIET_NS:
            severity = "warning"
            text += f". An ack timeout of 0 disables resending, so likely {self._sender} hangs."
        elif silence > max(4 * (timeout or 0), QUIET_NS) and self._requests.sent[-1].ackreq:
            code, severity = "capture-gap", "info"
            text += (
                f" in this capture, yet {self._sender} did not resend it in the next "
                f"{fmt.duration(silence)}. Likely the capture missed the ACK, or the QP was gone."
            )
        else:
            return
        yield self._finding(
            code, severity, tally, text, waiting.psn, likely=likely, request_frame=waiting.frame
        )
