"""Follows InfiniBand CM exchanges, and the path queries before them."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from wire.analysis.evidence import Tally
from wire.analysis.ib.queue_pairs import QueuePairs
from wire.analysis.ib.rc import Flow, Limits
from wire.analysis.packets.headers import read_header
from wire.analysis.packets.packet import MAD_AT, Packet, Remark
from wire.analysis.report import Endpoint
from wire.analysis.stalls import Stalls
from wire.analysis.traffic import Traffic
from wire.codec.icrc import ICRC_SIZE
from wire.ib.mtu import mtu_bytes
from wire.ib.opcodes import timeout_ns
from wire.layers.cm import Answers
from wire.layers.mad import MAD

Fields = dict[str, Any]
CLIENT, SERVER = 0, 1

_OPENING = ("cm.req", "cm.sidr-req")
_FROM_SERVER = ("cm.rep", "cm.sidr-rep")
_RETRIED = (*_OPENING, "cm.rep", "cm.dreq")
_MAX_QUERIES = 64
_SLOWEST_ANSWER_NS = 50_000_000
_AFTER_MAD_HEADER = MAD_AT + MAD.size()


@dataclass(slots=True)
class Repeats(Tally):
    """The copies of one message."""

    interval_ns: int | None = None  # between the last two, if a timer resends such messages


@dataclass(slots=True)
class QueryTrouble(Tally):
    status: int = 0  # of the first answer that failed
    waits: Stalls = field(default_factory=Stalls)


class Session(Traffic):
    """One attempt to connect. `messages` is keyed by kind and by the side that sent it."""

    def __init__(self, client: str, server: str, packet: Packet, tid: int | None) -> None:
        super().__init__()
        self.hosts, self.carrier, self.tid = (client, server), packet.carrier, tid
        self.qps: list[int | None] = [None, None]
        self.messages: defaultdict[tuple[str, int], Repeats] = defaultdict(Repeats)
        self.request: Fields = {}
        self.reply: Fields = {}
        self.rejection: tuple[int, Fields] | None = None
        self.flows: list[Flow] = []
        self.doubtful = False  # all that is known of it came in one damaged packet

    def seen(self, kind: str, side: int | None = None) -> Tally | None:
        sides = (CLIENT, SERVER) if side is None else (side,)
        return next((self.messages[kind, s] for s in sides if (kind, s) in self.messages), None)

    def endpoint(self, side: int) -> Endpoint:
        return Endpoint(self.hosts[side], self.qps[side])

    def limits(self, side: int) -> Limits:
        """Both QPs take retry_cnt from the REQ; each takes rnr_retry and its PSN from its peer."""
        own, peer = (self.request, self.reply) if side == CLIENT else (self.reply, self.request)
        exponent, mtu = self.request.get("primary_ack_timeout"), self.request.get("path_mtu", 0)
        psns = (peer.get("starting_psn"), own.get("starting_psn"))
        return Limits(
            retry_cnt=self.request.get("retry_count"),
            rnr_retry=peer.get("rnr_retry_count"),
            timeout_ns=exponent and timeout_ns(exponent),
            mtu=mtu_bytes(mtu),
            first_psns=() if psns[0] is None else tuple(p for p in psns if p is not None),
        )


class ConnectionManagers:
    def __init__(self, queue_pairs: QueuePairs) -> None:
        self.sessions: list[Session] = []
        self._queries: dict[tuple[str, str, int], Packet] = {}  # unanswered, by hosts and TID
        self.query_trouble: defaultdict[tuple[str, str, str], QueryTrouble] = defaultdict(
            QueryTrouble
        )
        self._queue_pairs = queue_pairs
        self._by_id: dict[tuple[str, str, int], tuple[Session, int]] = {}

    def message(self, packet: Packet, damaged: bool, bad_icrc: bool) -> None:
        """A `damaged` message counts as sent, but what it says is not believed."""
        kind, fields = packet.kinds[0], packet.cm_fields()
        tid = read_header(MAD, packet.data, packet.transport + MAD_AT).get("tid")
        local = fields.get("local_comm_id", fields.get("request_id"))
        if local is None:
            return
        remote = fields.get("remote_comm_id")
        if kind == "cm.sidr-rep":
            local, remote = None, local
        found = self._find(packet, local, remote)
        if found and kind in _OPENING and found[0].tid not in (None, tid) and not damaged:
            found = None  # a restarted host may use an ID again
        if damaged and not found and kind not in _OPENING:
            return
        session, side = found or self._open(packet, fields, tid, remote)
        session.doubtful = bad_icrc and not found
        if local is not None and not (damaged and found):
            self._by_id[packet.src, packet.dst, local] = session, side
        self._count(session, side, packet)
        if not damaged or not found:
            self._apply(session, side, kind, fields)

    def _find(
        self, packet: Packet, local: int | None, remote: int | None
    ) -> tuple[Session, int] | None:
        if remote is not None and (peer := self._by_id.get((packet.dst, packet.src, remote))):
            return peer[0], 1 - peer[1]
        return None if local is None else self._by_id.get((packet.src, packet.dst, local))

    def _open(
        self, packet: Packet, fields: Fields, tid: int | None, remote: int | None
    ) -> tuple[Session, int]:
        kind = packet.kinds[0]
        side = SERVER if kind in _FROM_SERVER or fields.get("message") == Answers.REQ else CLIENT
        hosts = (packet.dst, packet.src) if side == SERVER else (packet.src, packet.dst)
        session = Session(*hosts, packet, tid if kind in _OPENING else None)
        self.sessions.append(session)
        if remote:
            self._by_id[packet.dst, packet.src, remote] = session, 1 - side
        return session, side

    def _count(self, session: Session, side: int, packet: Packet) -> None:
        kind = packet.kinds[0]
        tally = session.messages[kind, side]
        if tally.count and kind in _RETRIED:
            wait = max(packet.time_ns - tally.last_ns, 0)
            tally.stalled_ns += wait
            tally.interval_ns = wait
            # A REQ and its REP repeat side by side, and the time is lost only once.
            opening = session.seen("cm.req")
            if kind != "cm.rep" or not opening or opening.last_ns <= tally.last_ns:
                session.stalls.add(packet.time_ns, wait)
        if tally.count:
            session.retransmissions += 1
            packet.offer_remark(Remark.RESENT)
        tally.add(packet)
        session.count(packet)

    def _apply(self, session: Session, side: int, kind: str, fields: Fields) -> None:
        if kind in _OPENING:
            session.request = fields
            session.qps[CLIENT] = fields.get("local_qpn")
        elif kind == "cm.sidr-rep":
            session.reply = fields
            session.rejection = (side, fields) if fields.get("status") else None
            session.qps[SERVER] = None if session.rejection else fields.get("qpn")
        elif kind == "cm.rep":
            if session.rejection and session.rejection[0] == SERVER:
                session.rejection = None  # that REJ was lost, and the next REQ fared better
            session.reply = fields
            session.qps[SERVER] = fields.get("local_qpn")
            if None not in session.qps and not session.flows:
                session.flows = [
                    self._queue_pairs.bind(
                        session.endpoint(s), session.endpoint(1 - s), session.carrier,
                        session.limits(s),
                    )
                    for s in (CLIENT, SERVER)
                ]  # fmt: skip
        elif kind == "cm.rej":
            session.rejection = session.rejection or (side, fields)
        elif kind == "cm.dreq" and session.qps[1 - side] is None:
            session.qps[1 - side] = fields.get("remote_qpn")

    def query(self, packet: Packet) -> None:
        """A subnet administration request or response."""
        header = read_header(MAD, packet.data, packet.transport + MAD_AT)
        if packet.kinds[0].endswith(".response"):
            self._queries.pop((packet.dst, packet.src, header["tid"]), None)
            if header["status"]:
                tally = self.query_trouble["sa-failed", packet.dst, packet.src]
                if tally.add(packet):
                    tally.status = header["status"]
            return
        # A program that asks again, unlike the MAD layer, does so under a new transaction ID.
        for key, earlier in self._queries.items():
            wait = packet.time_ns - earlier.time_ns
            again = key[2] == header["tid"] or (
                wait > _SLOWEST_ANSWER_NS and _question(earlier) == _question(packet)
            )
            if again and key[:2] == (packet.src, packet.dst):
                packet.set_remark(Remark.RESENT)
                trouble = self.query_trouble["sa-retransmit", packet.src, packet.dst]
                trouble.cite(earlier.number)
                trouble.add(packet)
                trouble.waits.add(packet.time_ns, wait)
                del self._queries[key]
                break
        self._queries[packet.src, packet.dst, header["tid"]] = packet
        if len(self._queries) > _MAX_QUERIES:
            del self._queries[next(iter(self._queries))]


def _question(packet: Packet) -> bytes:
    return packet.data[packet.transport + _AFTER_MAD_HEADER : packet.end - ICRC_SIZE]
