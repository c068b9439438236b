"""What goes into the page, checked without a browser."""

import io
from collections import Counter

import numpy as np
import pytest

from nodes.lab import load_scenario, run_scenario
from nodes.lab.results.page import write_run_page
from tests.support.browser import page_data, unpacked
from tests.support.tools import LINUX_CAPTURES, ROOT
from tests.support.traffic import MS, Iwarp, Rc, pcap
from wire.analysis import explain, read_packets
from wire.analysis.analyser import annotated
from wire.analysis.render.membership import Membership
from wire.analysis.render.packet_table import PacketTable
from wire.analysis.render.page import render_page
from wire.ib.opcodes import Nak

CAPTURES = sorted([*LINUX_CAPTURES.glob("*.pcap"), *(ROOT / "pcaps").glob("*.pcapng")])


def rows_of(report, capture):
    """Each packet's label, route and remark."""
    packets = page_data(render_page(report, [capture]))["packets"]
    rows = [{} for _ in range(packets["count"])]
    for name in ("label", "route", "remark"):
        steps = np.frombuffer(unpacked(packets["columns"][name]["cells"]), "<i4")
        for row, index in zip(rows, steps.cumsum(), strict=True):
            row |= packets[f"{name}s"][index]
    return rows


def run_page(folder, name, **options):
    result, trace = run_scenario(load_scenario(name, virtual=True, **options), folder)
    write_run_page(result, trace, folder / "page.html")
    return page_data((folder / "page.html").read_text(encoding="utf-8"))


@pytest.mark.parametrize("capture", CAPTURES, ids=lambda path: path.stem)
def test_each_connection_gets_the_packets_that_the_report_counts(capture):
    report = explain(capture)
    membership = Membership(report.connections)
    packets = (p for p in annotated(read_packets(capture)) if p.note != "seen twice")
    members = Counter(map(membership.of, packets))
    assert [members[c.id] for c in report.connections] == [c.packets for c in report.connections]


def test_other_tcp_traffic_stays_out_of_the_page():
    rc = Rc().connect()
    web = Iwarp(rc.tap, port=80)
    web.handshake()
    web.segment(0, b"GET /secret HTTP/1.1")
    data = pcap(rc.tap.records)
    page = render_page(explain(io.BytesIO(data)), [io.BytesIO(data)])
    packets = page_data(page)["packets"]
    assert packets["count"] == 3
    assert b"secret" not in unpacked(packets["headers"])


@pytest.mark.parametrize("capture", CAPTURES, ids=lambda path: path.stem)
def test_the_rows_add_up_to_the_counts_of_the_headline_and_the_cards(capture):
    report = explain(capture)
    rows = [row for row in rows_of(report, capture) if not row["twice"]]
    assert sum(not row["kinds"][0].startswith(("arp.", "pause")) for row in rows) == report.packets
    resent = Counter(row["connection"] for row in rows if row["resent"] and row["connection"])
    assert resent == +Counter({c.id: c.retransmissions for c in report.connections})


def test_every_packet_that_a_nak_or_a_timeout_blames_is_marked_lost(tmp_path):
    rc = Rc().connect()
    for first in (0, 3):  # frames 4 and 12 never arrive
        rc.send(first, first + 1, first + 2)
        rc.ack(first, Nak.SEQUENCE)
        rc.send(first, first + 1, first + 2)
        rc.ack(first + 2)
    (capture := tmp_path / "two.pcap").write_bytes(pcap(rc.tap.records))
    rows = rows_of(explain(capture), capture)
    assert [number for number, row in enumerate(rows, 1) if row["mark"] == "lost"] == [4, 12]


def test_events_belong_to_the_connection_of_their_qp_or_id(tmp_path):
    for fabric in ("roce", "iwarp"):
        data = run_page(tmp_path / fabric, "ucmatose", fabric=fabric)
        events = [(dict(event["fields"]), event["connections"]) for event in data["events"]]
        states = [ids for said, ids in events if said["event"] in ("cm-state", "mpa-state")]
        assert {tuple(ids) for ids in states} == {(c["id"],) for c in data["connections"]}
        for said, ids in events:
            if "qp" in said and fabric == "roce":
                (title,) = (data["connections"][id_ - 1]["title"] for id_ in ids)
                assert f"{said['node']} QP {int(said['qp']):#x}" in title


def test_the_page_of_a_run_has_the_findings_of_its_events(tmp_path):
    data = run_page(tmp_path, "psn-behind")
    assert data["headline"].startswith("psn-behind, seed 1:")
    assert [finding["code"] for finding in data["findings"]] == ["rc-taken-for-duplicate"]
    assert data["tone"] == "error"


def test_gaps_and_resends_are_found_however_their_notes_are_worded():
    link = Iwarp().connect()
    lost = link.fpdu()
    seq = link.segment(0, lost)
    link.tap.records.pop()
    link.segment(0, link.fpdu())
    link.segment(1, ack=seq)
    link.segment(0, lost, seq=seq, after=200 * MS)
    packets = list(annotated(read_packets(io.BytesIO(pcap(link.tap.records)))))
    assert [p.note for p in packets if p.note] == ["bytes missing", "retransmission"]
    table = PacketTable(link.report())
    for packet in packets:
        packet.note = packet.note and "reworded"
        table.add(packet)
    data = table.data({})
    flags = [(remark["gap"], remark["resent"]) for remark in data["remarks"] if remark["text"]]
    assert flags == [(True, False), (False, True)]
    assert "resent" in {label["mark"] for label in data["labels"]}
