"""Takes packets one at a time, and hands each to whatever follows its protocol."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from wire.analysis import formatting as fmt
from wire.analysis.congestion import Congestion, is_marked
from wire.analysis.evidence import Scope, Tally, between
from wire.analysis.ib import bulk_shortcut as ib_shortcut
from wire.analysis.ib.cm import ConnectionManagers
from wire.analysis.ib.cm_findings import query_findings
from wire.analysis.ib.connections import Coverage, Explained, ib_connections
from wire.analysis.ib.queue_pairs import QueuePairs
from wire.analysis.iwarp import bulk_shortcut as iwarp_shortcut
from wire.analysis.iwarp.conversations import Conversations
from wire.analysis.iwarp.findings import failed_to_open, iwarp_connections, reportable
from wire.analysis.packets.checksums import Integrity
from wire.analysis.packets.mirror_duplicates import MirrorDuplicates
from wire.analysis.packets.packet import CM_LAYERS, MAD_AT, Packet, Remark, Segment, packets_of
from wire.analysis.report import SEVERITIES, UNANSWERED, Connection, Finding
from wire.analysis.traffic import Traffic
from wire.capture.amendments import EXPIRED
from wire.capture.encapsulation import Carrier
from wire.capture.frame import Frame
from wire.codec.compiler import FAST
from wire.ib.opcodes import CNP, GSI_QPN, OPCODES, RC, SERVICE_MASK, UC, UD, Op
from wire.iwarp.classify import Classifier
from wire.iwarp.startup import HEADER_SIZE
from wire.kinds import PAUSE
from wire.layers.mad import MAD
from wire.layers.transport import BTH, HEADER_SIZES

_EITHER_ECN = 0x11  # the bit that tells a mark from ECT(0), where IPv4 and IPv6 have it
_NATIVE_CNP = 0x80
_CM_IDS_END = MAD_AT + MAD.size() + 8
_RESPONSES = frozenset(code for code, info in OPCODES.items() if info.is_response)
# Opcodes newer than our table take a PSN like any other request.
_REQUESTS = frozenset(range(RC, UC)) - _RESPONSES
_ACK, _ACK_SIZE = int(Op.ACK), HEADER_SIZES[Op.ACK]
_EXPIRED = f"dropped: {EXPIRED}"
_NATIVE = Carrier.INFINIBAND
_read_notices = FAST.unpacker(BTH, "fecn", "becn")


class Analyser:
    """Its memory follows the number of connections. It sets each packet's `note` and `flow`."""

    def __init__(self) -> None:
        self._congestion = Congestion()
        self._integrity = Integrity()
        self._mirror = MirrorDuplicates()
        self._queue_pairs = QueuePairs(self._congestion, self._mirror)
        self._managers = ConnectionManagers(self._queue_pairs)
        self._conversations = Conversations(self._congestion, self._mirror)
        self._paths: set[tuple[str, str]] = set()
        self._from_frame = 0
        self._reset_counts()

    def _reset_counts(self) -> None:
        self.packets = self._unsupported = self.pauses = 0
        self._unreadable = Tally()
        self._expired: defaultdict[tuple[str, str, str], Tally] = defaultdict(Tally)
        self._duplicates: defaultdict[tuple[str, str], Tally] = defaultdict(Tally)

    def report_from(self, frame: int) -> None:
        """What came before this frame is context only."""
        self._from_frame = frame
        self._reset_counts()
        self._congestion.forget()
        self._integrity.forget()
        self._managers.query_trouble.clear()
        records: list[Traffic] = [*self._queue_pairs.flows, *self._queue_pairs.datagrams]
        records += self._managers.sessions
        for conversation in self._conversations.all():
            conversation.duplicates = Tally()
            records += conversation.client, conversation.server
        for record in records:
            record.forget()

    def consume(self, frames: Iterable[Frame]) -> None:
        """The same as feeding it each frame's packet, but faster."""
        classifier = Classifier()
        roce = ib_shortcut.BulkShortcut(self._queue_pairs, self._integrity, self._mirror)
        iwarp = iwarp_shortcut.BulkShortcut(self._conversations, classifier, self._mirror)
        for packet in packets_of(iwarp.rest(roce.rest(frames)), classifier):
            self.feed(packet)
            (iwarp if packet.segment else roce).learn(packet)
        self.packets += roce.packets
        self._integrity.unchecked += iwarp.unchecked

    def feed(self, packet: Packet) -> None:
        qp, psn = packet.qp, packet.psn
        if qp is None or psn is None:
            self._other(packet)
            return
        self.packets += 1
        if packet.comment and packet.comment.startswith(_EXPIRED):
            self._expired[packet.src, packet.dst, packet.comment.partition(";")[0]].add(packet)
        if packet.comment and packet.fate == "duplicated":
            self._mirror.ruled_out = True
        self._mirror.saw(packet)
        opcode, intact = packet.opcode, self._integrity.intact(packet)
        # A sender that never gets the ICRC right still means what its headers say.
        damaged = not intact and packet.src in self._integrity.good
        if opcode in _REQUESTS:
            if damaged and not self._queue_pairs.expects(packet, qp, psn):
                return
            fresh = self._queue_pairs.request(packet, qp, psn, damaged)
        elif opcode in _RESPONSES:
            if opcode == _ACK and len(packet.data) < packet.transport + _ACK_SIZE:
                self._unreadable.add(packet)
            fresh = damaged or self._queue_pairs.response(packet, qp, psn)
        else:
            # CNPs are all alike, and may come microseconds apart.
            fresh = opcode in (CNP, _NATIVE_CNP) or self._mirror.since(packet) is None
            fresh |= self._mirror.ruled_out
            if fresh:
                self._unreliable(packet, qp, psn, intact, damaged)
        if not fresh:
            self._duplicates[packet.src, packet.dst].add(packet)
            packet.set_remark(Remark.SEEN_TWICE)
        elif packet.carrier is _NATIVE:
            self._notices(packet)
        elif packet.data[packet.network + 1] & _EITHER_ECN and is_marked(packet):
            self._congestion.mark(packet)

    def _notices(self, packet: Packet) -> None:
        forward, backward = _read_notices(packet.data, packet.transport)
        if forward:
            self._congestion.mark(packet)
        if backward and packet.opcode not in (CNP, _NATIVE_CNP):
            self._congestion.notification(packet)

    def _unreliable(self, packet: Packet, qp: int, psn: int, intact: bool, damaged: bool) -> None:
        kind, service = packet.kinds[0], packet.opcode & SERVICE_MASK
        if not damaged:
            self._paths.add((packet.src, packet.dst))
        if qp == GSI_QPN and len(packet.data) < min(packet.transport + _CM_IDS_END, packet.end):
            self._unreadable.add(packet)
        if kind in CM_LAYERS:
            self._managers.message(packet, damaged, not intact)
        elif damaged and not kind.endswith(".request"):  # a damaged SA request still was sent
            return
        elif packet.opcode in (CNP, _NATIVE_CNP):
            self._congestion.notification(packet)
        elif kind.startswith("sa."):
            self._managers.query(packet)
        elif service not in (UC, UD):
            self._unsupported += 1
        elif qp > GSI_QPN:
            self._queue_pairs.datagram(packet, qp, psn)

    def _other(self, packet: Packet) -> None:
        if packet.segment:
            self._tcp(packet, packet.segment)
        elif packet.kinds[0] == PAUSE:
            self.pauses += 1
            self._congestion.pause(packet)
        elif packet.carrier is not Carrier.ARP:
            self.packets += 1
            self._unreadable.add(packet)

    def _tcp(self, packet: Packet, segment: Segment) -> None:
        if self._conversations.segment(packet, segment):
            self._integrity.unchecked += packet.end > len(packet.data)
            cut = len(packet.data) < min(segment.start + HEADER_SIZE, packet.end)
            if cut and packet.kinds[0] in ("mpa.request", "mpa.reply"):
                self._unreadable.add(packet)
            if is_marked(packet):
                self._congestion.mark(packet)

    def finish(self, end_ns: int) -> tuple[list[Connection], list[Finding]]:
        """The connections in order of appearance, and the findings, the gravest first.

        `end_ns` is the time of the capture's last frame, of whatever protocol.
        """
        for flow in self._queue_pairs.flows:
            if flow.requests.started:
                self._paths.add((flow.src, flow.dst))
            if flow.requests.answered:
                self._paths.add((flow.dst, flow.src))
        coverage = Coverage(self._paths, end_ns, self._integrity.verified)
        explained = [
            *ib_connections(self._managers.sessions, self._queue_pairs, coverage),
            *iwarp_connections(self._conversations, end_ns),
        ]
        explained = [pair for pair in explained if pair[0].packets]
        explained.sort(key=lambda pair: pair[0].first_frame)
        self._count_iwarp(explained)
        findings = [
            *self._integrity.findings(),
            *self._congestion.findings(),
            *query_findings(self._managers),
            *self._hop_limit_findings(),
            *self._duplicate_findings(),
            *self._truncation_findings(),
            *self._one_way_findings(explained),
        ]
        for number, (connection, own) in enumerate(explained, 1):
            connection.id = number
            for finding in own:
                finding.connection = number
            findings += own
        findings = [finding for finding in findings if finding.frames[-1] >= self._from_frame]
        findings.sort(key=lambda finding: (SEVERITIES.index(finding.severity), finding.frames[0]))
        return [connection for connection, _ in explained], findings

    def _count_iwarp(self, explained: list[Explained]) -> None:
        """Only at the end is it known which TCP segments were iWARP's."""
        self.packets += sum(c.packets for c, _ in explained if c.fabric == "iWARP")
        for conversation in reportable(self._conversations):
            hosts = conversation.client.end.host, conversation.server.end.host
            for direction in (conversation.client, conversation.server):
                if direction.heard:
                    self._paths.add((direction.end.host, direction.peer.end.host))
            self.packets += conversation.duplicates.count
            for frame in conversation.duplicates.frames:
                self._duplicates[hosts].cite(frame)
            self._duplicates[hosts].count += conversation.duplicates.count

    def _hop_limit_findings(self) -> Iterator[Finding]:
        """Only the comments of rdmalab's own captures tell where a packet ended."""
        for (src, dst, comment), tally in self._expired.items():
            text = (
                f"{fmt.count(tally.count, 'packet')} from {src} never reached {dst}, since the "
                f"hop limit ran out{fmt.plain(comment.removeprefix(_EXPIRED)[:200])}. Raise "
                "grh.hop_limit in the address vector of the QP or address handle; 64 is usual."
            )
            scope = Scope((src, dst), filter=between(Carrier.ROCE_V2, src, dst))
            yield scope.finding("hop-limit-exceeded", "error", tally, text)

    def _duplicate_findings(self) -> Iterator[Finding]:
        total = Tally(sum(tally.count for tally in self._duplicates.values()))
        for frame in sorted(f for tally in self._duplicates.values() for f in tally.frames):
            total.cite(frame)
        if total.count:
            text = (
                f"{fmt.count(total.count, 'packet')} showed twice in quick succession, with "
                "nothing to provoke a retransmission, and counted once. Likely the mirror copies "
                "both ingress and egress, or the capture covers two interfaces of one path."
            )
            hosts = (host for path, t in self._duplicates.items() if t.count for host in path)
            scope = Scope(tuple(dict.fromkeys(hosts)))
            yield scope.finding("capture-duplicate", "info", total, text, likely=True)

    def _truncation_findings(self) -> Iterator[Finding]:
        if self._unreadable.count:
            text = (
                f"Too little is left of {fmt.count(self._unreadable.count, 'packet')} to read "
                "the BTH, AETH, CM message or MPA start-up frame, so a reject or a retry would "
                "go unseen. Capture again with a snap length of 256 or more."
            )
            yield Scope(()).finding("capture-truncated", "info", self._unreadable, text)

    def _one_way_findings(self, explained: list[Explained]) -> Iterator[Finding]:
        silent: dict[tuple[str, str], tuple[Connection, Tally]] = {}
        for connection, findings in explained:
            a, b = connection.client.host, connection.server.host
            heard = [path for path in ((a, b), (b, a)) if path in self._paths]
            # A request repeated to the end shows that no answer reached its sender either.
            proved = any(f.code in UNANSWERED for f in findings)
            if len(heard) == 1 and connection.transport == "RC" and not proved:
                _, tally = silent.setdefault(heard[0], (connection, Tally(1)))
                tally.cite(connection.first_frame)
                tally.cite(connection.last_frame)
        for (src, dst), (connection, tally) in silent.items():
            text = (
                f"The capture has packets from {src} to {dst} and none back, so it cannot show "
                f"whether they were answered. Capture both directions; if this does, {dst} was "
                "silent or never reached."
            )
            carrier = Carrier.TCP if connection.fabric == "iWARP" else Carrier(connection.fabric)
            scope = Scope((src, dst), filter=between(carrier, src, dst))
            yield scope.finding("capture-one-way", "info", tally, text)

    def notes(self) -> Iterator[str]:
        """What could not be checked."""
        if self.pauses and not self.packets:
            yield (
                f"The capture holds no RDMA, only {fmt.count(self.pauses, 'pause frame')}, so it "
                "cannot show whose traffic they held up. A frame whose time is 0 lifts a pause."
            )
        if cut := self._integrity.unchecked:
            yield (
                f"The snap length cut {fmt.count(cut, 'packet')} short, so their checksums are "
                "unchecked and their later fields unknown."
            )
        ends = (end for both in self._conversations.iwarp for end in (both.client, both.server))
        if unread := sum(end.reader.unread for end in ends):
            yield (
                f"The capture hides where the FPDUs start in {fmt.count(unread, 'byte')} of iWARP, "
                "so the byte counts take their MPA and DDP headers for payload."
            )
        if self._unsupported:
            yield (
                f"{fmt.count(self._unsupported, 'packet')} of other transports (XRC, RD, DC) "
                "had only their checksums checked."
            )

    def failed_tcp_attempts(self) -> int:
        return sum(map(failed_to_open, self._conversations.all()))


def annotated(packets: Iterable[Packet]) -> Iterator[Packet]:
    """The same packets, each with the `note` that the analysis gives it."""
    analyser = Analyser()
    for packet in packets:
        analyser.feed(packet)
        yield packet
