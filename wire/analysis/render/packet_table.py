"""Every packet of a page, as columns of numbers and tables of the texts that they repeat."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from wire.analysis import formatting as fmt
from wire.analysis.congestion import is_marked
from wire.analysis.packets.packet import Packet, Remark, Segment
from wire.analysis.render.document import packed
from wire.analysis.render.fields import Headers
from wire.analysis.render.folding import is_trouble
from wire.analysis.render.membership import Membership
from wire.analysis.render.plot import flow_labels
from wire.analysis.report import Finding, Report
from wire.capture.encapsulation import Carrier
from wire.kinds import PAUSE
from wire.layers.overlay import ACK, SYN

PREVIEWS = 20_000  # payloads do not compress, so later packets keep theirs only if remarked on
_COLUMNS = ("frame", "time", "label", "route", "remark", "layout", "number", "ack", "position")
_ANSWERS = ("rc.ack", "rc.atomic-ack", "tcp.ack", "tcp.fin")
_CONTROL = ("cm.", "sa.", "mpa.re", "tcp.syn", "tcp.fin")
_MAX_REMARK = 500
_INFERRED = "likely lost, or not answered in time"
_NONE = -1


class _Label(NamedTuple):
    text: str  # "{}" stands for the PSN
    kinds: tuple[str, ...]
    mark: str
    is_tcp: bool
    length: int


class _Route(NamedTuple):
    src: str
    dst: str
    qp: int | None
    connection: int
    flow: object


def mark(packet: Packet) -> str:
    """How the page draws a packet."""
    if packet.comment and packet.fate == "dropped":
        return "lost"
    if is_trouble(packet) or packet.remark is Remark.DAMAGED:
        return "nak"
    if packet.remark is Remark.RESENT:
        return "resent"
    is_answer = packet.kinds[0].startswith(_ANSWERS) and not (packet.segment and packet.length)
    return "answer" if is_answer else "marked" if _has_ecn_mark(packet) else "sent"


def _has_ecn_mark(packet: Packet) -> bool:
    has_ip = packet.segment or (packet.psn is not None and packet.carrier is not Carrier.INFINIBAND)
    return bool(has_ip) and is_marked(packet)


def _indexes() -> defaultdict[Any, int]:
    """Numbers its keys in the order in which they are first looked up."""
    return defaultdict(count().__next__)


class PacketTable:
    def __init__(self, report: Report, paused: Mapping[str, str] | None = None) -> None:
        """`paused` gives, for a port's MAC address, that of the port at the link's other end."""
        self.count = 0
        self._start_ns = report.start_ns
        self._paused, self._findings = paused or {}, report.findings
        self.membership = Membership(report.connections)
        self._inferred: list[tuple[int, int]] = []  # a frame, and its connection
        self._headers = Headers()
        self._cells = array("d")
        self._labels, self._routes, self._remarks = _indexes(), _indexes(), _indexes()
        self._first_seq: dict[tuple[str, int, str, int], int] = {}

    def add(self, packet: Packet) -> None:
        text, segment = packet.summary, packet.segment
        number, ack = _NONE, _NONE
        if segment:
            number, ack = self._relative(packet, segment)
        elif packet.psn is not None:
            number, text = packet.psn, text.replace(f"psn {packet.psn}", "psn {}")
        flow = None if packet.remark is Remark.SEEN_TWICE else packet.flow
        remarked = bool(packet.note or packet.comment)
        note, dst, connection = packet.note, packet.dst, self.membership.of(packet)
        if _has_ecn_mark(packet):
            note = f"{note}; ECN mark".removeprefix("; ")
        if packet.kinds[0] == PAUSE:
            dst = self._paused.get(packet.src, dst)
        if packet.lost_frame:
            self._inferred.append((packet.lost_frame, connection))
        self._cells.extend((
            packet.number,
            packet.time_ns - self._start_ns,
            self._labels[text, packet.kinds, mark(packet), bool(segment), packet.length],
            self._routes[packet.src, dst, packet.qp, connection, flow],
            self._remarks[packet.remark, note, packet.comment[:_MAX_REMARK]],
            self._headers.add(packet, remarked or self.count < PREVIEWS),
            number,
            ack,
            packet.position,
        ))  # fmt: skip
        self.count += 1

    def _relative(self, packet: Packet, segment: Segment) -> tuple[int, int]:
        """The sequence and acknowledgement numbers as Wireshark shows them: a SYN has 0."""
        out = packet.src, segment.sport, packet.dst, segment.dport
        if segment.flags & SYN:
            self._first_seq[out] = segment.seq
        seq = (segment.seq - self._first_seq.setdefault(out, segment.seq - 1)) % 2**32
        if not segment.flags & ACK:
            return seq, _NONE
        back = packet.dst, segment.dport, packet.src, segment.sport
        return seq, (segment.ack - self._first_seq.setdefault(back, segment.ack - 1)) % 2**32

    @property
    def has_drops(self) -> bool:
        return any(_Label(*label).mark == "lost" for label in self._labels)

    def _mark_inferred_losses(self, cells: "np.ndarray[Any, Any]") -> None:
        """Only where a finding blames a loss, and no comment in the capture tells the truth."""
        blaming = [finding for finding in self._findings if finding.details.get("lost_frame")]
        if self.has_drops or not blaming:
            return
        labels, remarks = list(self._labels), list(self._remarks)
        frames, label, remark = (cells[:, _COLUMNS.index(n)] for n in ("frame", "label", "remark"))
        for row in np.flatnonzero(np.isin(frames, _lost_frames(blaming, self._inferred))):
            label[row] = self._labels[_Label(*labels[int(label[row])])._replace(mark="lost")]
            kind, note, comment = remarks[int(remark[row])]
            remark[row] = self._remarks[kind, f"{note}; {_INFERRED}".removeprefix("; "), comment]

    def hosts(self) -> list[str]:
        """In order of appearance."""
        return list(dict.fromkeys(host for route in self._routes for host in route[:2]))

    def data(self, names: Mapping[str, str]) -> dict[str, Any]:
        routes = [_Route(*route) for route in self._routes]
        flows = {route.flow: route.connection for route in routes if route.flow is not None}
        flow_index = {flow: index for index, flow in enumerate(flows)}
        cells = np.frombuffer(self._cells).reshape(-1, len(_COLUMNS))
        self._mark_inferred_losses(cells)
        return {
            "count": self.count,
            "columns": {name: _column(cells[:, at]) for at, name in enumerate(_COLUMNS)},
            "headers": packed(self._headers.octets),
            **self._headers.tables(),
            "labels": [
                _Label(*label)._asdict() | {"control": label[1][0].startswith(_CONTROL)}
                for label in self._labels
            ],
            "routes": [
                {
                    "src": fmt.plain(names.get(route.src, route.src)),
                    "dst": fmt.plain(names.get(route.dst, route.dst)),
                    "addresses": [fmt.plain(route.src), fmt.plain(route.dst)],
                    "qp": route.qp,
                    "connection": route.connection,
                    "flow": flow_index.get(route.flow, _NONE),
                }
                for route in routes
            ],
            "remarks": [
                {
                    "text": fmt.plain("; ".join(filter(None, (note, comment)))),
                    "gap": remark is Remark.AFTER_GAP,
                    "resent": remark is Remark.RESENT,
                    "twice": remark is Remark.SEEN_TWICE,
                }
                for remark, note, comment in self._remarks
            ],
            "flows": [
                flow_labels(flow, names) | {"connection": connection}
                for flow, connection in flows.items()
            ],
        }


def _lost_frames(blaming: list[Finding], inferred: Iterable[tuple[int, int]]) -> list[int]:
    connections = {finding.connection for finding in blaming}
    later = (frame for frame, connection in inferred if connection in connections)
    return [*(finding.details["lost_frame"] for finding in blaming), *later]


def _column(values: "np.ndarray[Any, Any]") -> dict[str, Any]:
    """Steps between neighbours compress far better than the values, where they fit 32 bits."""
    steps = np.diff(values, prepend=0)
    fits = bool(np.all(np.abs(steps) < 2**31))
    cells = steps.astype("<i4") if fits else values.astype("<f8")
    return {"steps": fits, "cells": packed(cells.tobytes())}
