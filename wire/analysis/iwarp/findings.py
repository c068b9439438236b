"""Puts an iWARP connection into words."""

from collections.abc import Iterator
from typing import Any

from wire.analysis import formatting as fmt
from wire.analysis.congestion import signs_text
from wire.analysis.evidence import Scope, Tally, between
from wire.analysis.iwarp.conversations import Conversation, Conversations
from wire.analysis.iwarp.startup_findings import STUCK_AFTER, StartupWriter
from wire.analysis.iwarp.tcp import Direction
from wire.analysis.iwarp.work_findings import details_of, lost_work
from wire.analysis.report import Connection, Finding, Severity
from wire.analysis.stalls import Stalls
from wire.capture.encapsulation import Carrier
from wire.iwarp.rdmap import Terminate
from wire.iwarp.reassembly import SEQ_MASK
from wire.iwarp.terminate import Cause

# rping, rdma_server and ucmatose, NFS and SMB Direct: a bare SYN to these is worth reporting.
_RDMA_PORTS = frozenset({7174, 7471, 20049, 5445})
_STREAM_ERRORS = {
    "mpa-bad-crc": (
        "failed the CRC",
        "TCP's checksum let it pass, so suspect a middlebox, the sender's CRC32c (least "
        "significant byte first), or a buffer changed while it was being sent.",
    ),
    "mpa-bad-marker": ("had a wrong marker", "Check the sender's markers, or negotiate them off."),
    "iwarp-malformed": ("broke DDP or RDMAP", "Check the sender's framing."),
}
_STAG = "Check that the STag is current, the range inside its region, and remote access allowed."
_TERMINATE_ADVICE = {
    Cause.DDP_NO_RECEIVE_POSTED.value: (
        "iWARP has no RNR retry: post receives before the peer can send (Linux siw also says this "
        "of a Send too large for its buffer). The Send may have completed with success all the "
        "same, since it completes once TCP has it."
    ),
    Cause.DDP_MESSAGE_TOO_LONG.value: "Post larger receives.",
    Cause.RDMAP_STREAM_FAILURE.value: "Likely more Reads were outstanding than its IRD allows.",
    Cause.MPA_INSUFFICIENT_IRD.value: "Raise responder_resources, or lower initiator_depth.",
    Cause.MPA_NO_MATCHING_RTR.value: "Let both ends offer a common RTR type.",
    **{cause.value: _STAG for cause in Cause if cause.value[:2] in ((0, 1), (1, 1))},
}


def failed_to_open(conversation: Conversation) -> bool:
    client, server = conversation.client, conversation.server
    return not server.syn.count and bool(server.reset.count or client.syn.count > 1)


def iwarp_connections(
    conversations: Conversations, end_ns: int
) -> Iterator[tuple[Connection, list[Finding]]]:
    return (_Writer(conversation, end_ns).explain() for conversation in reportable(conversations))


def reportable(conversations: Conversations) -> Iterator[Conversation]:
    """Those that showed MPA, and failed attempts that were likely meant to."""
    listeners = {conversation.server.end for conversation in conversations.iwarp}
    for conversation in conversations.all():
        server = conversation.server.end
        meant = server in listeners or server.port in _RDMA_PORTS
        meant |= conversation.overlay and not conversations.overlay_is_mixed
        if conversation.is_iwarp or (meant and failed_to_open(conversation)):
            yield conversation


class _Writer:
    def __init__(self, conversation: Conversation, end_ns: int) -> None:
        conversation.client.finish()
        conversation.server.finish()
        conversation.settle_roles()
        self._conversation, self._end_ns = conversation, end_ns
        self._client, self._server = client, server = conversation.client, conversation.server
        self._request, self._reply = client.reader.startup, server.reader.startup
        hosts = client.end.host, server.end.host
        ports = f"tcp.port == {client.end.port} && tcp.port == {server.end.port}"
        self._scope = Scope(hosts, (), f"{between(Carrier.TCP, *hosts)} && {ports}")
        self._finding = self._scope.finding

    def explain(self) -> tuple[Connection, list[Finding]]:
        client, server = self._client, self._server
        findings = list(StartupWriter(self._conversation, self._scope).findings())
        for direction in (client, server):
            findings += [*self._stream(direction), *self._transport(direction)]
            if not self._conversation.terminated:
                findings += lost_work(direction, self._scope, self._end_ns)
        connection = Connection(
            "iWARP", "RC", client.end, server.end, self._outcome({f.code for f in findings}),
            f"port {server.end.port}", self._parameters(),
        )  # fmt: skip
        stalls = Stalls()
        client.add_to(connection, True, stalls)
        server.add_to(connection, False, stalls)
        return connection, findings

    def _outcome(self, codes: set[str]) -> str:
        for code, outcome in (
            ("tcp-refused", "refused"),
            ("tcp-unanswered", "unreachable"),
            ("mpa-rejected", "rejected"),
            ("mpa-unanswered", "no reply seen"),
            ("iwarp-terminate", "terminated"),
        ):
            if code in codes:
                return outcome
        if self._client.fin.count or self._server.fin.count:
            return "disconnected"
        if self._client.reset.count or self._server.reset.count:
            return "reset"
        if self._reply or (self._request and self._client.bytes_sent):
            return "established"
        return "connecting" if self._request else "no set-up seen"

    def _parameters(self) -> dict[str, Any]:
        """Pairs are the client's value, then the server's."""
        request, reply = self._request, self._reply
        if not (request and reply and request.revision and reply.revision):
            return {}
        found: dict[str, Any] = {
            "mpa_revision": reply.revision,
            "crc": request.crc or reply.crc,
            "markers": [reply.markers, request.markers],  # each asks the other to insert them
        }
        if request.enhanced and reply.enhanced:
            found["ird"] = [request.enhanced.ird, reply.enhanced.ird]
            found["ord"] = [request.enhanced.ord, reply.enhanced.ord]
            if reply.enhanced.peer_to_peer:
                found["rtr"] = "/".join(reply.enhanced.rtr)
        return found

    def _stream(self, direction: Direction) -> Iterator[Finding]:
        sender, receiver = direction.end, direction.peer.end
        for code, (what, advice) in _STREAM_ERRORS.items():
            if tally := direction.reader.errors.get(code):
                text = (
                    f"{fmt.count(tally.count, 'FPDU')} from {sender} {what}: "
                    f"{tally.why}. {receiver} must end the connection, and its work is "
                    f"flushed. {advice}"
                )
                yield self._finding(code, "error", tally, text)
        if tally := direction.reader.errors.get("mpa-bad-startup"):
            text = (
                f"{sender} sent no valid MPA start-up frame: {fmt.plain(tally.why)}. "
                f"{receiver} must close the connection. Check that both ends speak iWARP."
            )
            yield self._finding("mpa-bad-startup", "error", tally, text)
        if (terminates := direction.reader.terminates).count:
            terminate = terminates.first
            text = (
                f"{sender} ended the connection with a Terminate: "
                f"{terminate or 'the snap length cut off its cause'}. Both QPs are in error and "
                f"flush their work with IBV_WC_WR_FLUSH_ERR (5). {_advice(terminate)}"
            )
            finding = self._finding("iwarp-terminate", "error", terminates, text.rstrip())
            if terminate:
                finding.details = dict(zip(("layer", "type", "code"), terminate, strict=False))
            yield finding

    def _transport(self, direction: Direction) -> Iterator[Finding]:
        def finding(code: str, severity: Severity, tally: Tally, text: str, **more: Any) -> Finding:
            details = details_of(direction, tally, **more)
            return self._finding(code, severity, tally, text, details=details)

        sender, receiver = direction.end, direction.peer.end
        if (resends := direction.resends).count:
            text = (
                f"{sender} resent {fmt.count(resends.count, 'TCP segment')} to {receiver} (first: "
                f"{resends.what}) and lost {fmt.duration(resends.stalled_ns)}. The segment "
                "or its ACK was lost or late: check the drop counters along the path."
            )
            details = details_of(direction, resends, seq=resends.seq & SEQ_MASK)
            details |= {"packets": resends.count, "lost_frame": resends.lost_frame}
            text += signs_text(resends.beside)
            yield self._finding("tcp-retransmit", "warning", resends, text, details=details)
        attempt = direction.attempt
        stuck = attempt.count >= STUCK_AFTER and attempt.first >= direction.acked
        heard = direction.peer.heard  # if not, a sender that goes on has had its answer
        if (
            stuck
            and direction.packets
            and (heard or attempt.frames[-1] == direction.last_frame)
            and self._conversation.is_iwarp
        ):
            text = (
                f"{sender} resent one segment {fmt.times(attempt.count)}, and {receiver} never "
                "acknowledged it. When TCP gives up, the connection ends and its work is flushed. "
                "Check that the peer is up, and that the path passes packets of this size."
            )
            details = details_of(direction, attempt, seq=attempt.first & SEQ_MASK)
            yield self._finding(
                "tcp-unacknowledged", "error", attempt, text, likely=not heard, details=details
            )
        if (tally := direction.bad_checksums).count:
            text = (
                f"{fmt.count(tally.count, 'segment')} from {sender} had a bad TCP checksum and "
                "had to be resent. Check the ports' error counters."
            )
            yield finding("tcp-bad-checksum", "warning", tally, text)
        if (tally := direction.closed_windows).count:
            text = (
                f"{receiver} closed its TCP window {fmt.times(tally.count)}, which held {sender} "
                f"for {fmt.duration(tally.stalled_ns)}: it did not keep up."
            )
            yield finding("tcp-zero-window", "info", tally, text)
        closed = direction.fin.count or direction.peer.fin.count
        is_up = (
            not self._reply.reject
            if self._reply
            else bool(direction.bytes_sent + direction.peer.bytes_sent)
        )
        if direction.reset.count and is_up and not (closed or self._conversation.terminated):
            text = (
                f"{sender} reset the connection: likely its program died, or its host restarted. "
                f"{receiver} gets RDMA_CM_EVENT_DISCONNECTED, and its work is flushed."
            )
            yield self._finding("tcp-reset", "warning", direction.reset, text)
        if (tally := direction.unseen.missed(direction.acked)).count:
            text = (
                f"The capture lacks {fmt.size(tally.count)} from {sender} that {receiver} "
                "acknowledged. The mirror or the sniffer dropped them, not the network."
            )
            yield finding("capture-gap", "info", tally, text, seq=tally.first & SEQ_MASK)


def _advice(terminate: Terminate | None) -> str:
    if terminate is None:
        return ""
    layer, etype, code = terminate[:3]
    known = (layer, etype, code) in {cause.value for cause in Cause}
    # Linux siw swaps the layer and the type.
    return _TERMINATE_ADVICE.get((layer, etype, code) if known else (etype, layer, code), "")
