"""RC exchanges, and what the analysis must make of each."""

import random
import tracemalloc
import zlib

import pytest

from tests.support.traffic import (
    CLIENT,
    CLIENT_QP,
    MS,
    SECOND,
    SERVER,
    SERVER_QP,
    US,
    Rc,
    Tap,
    only,
    pcap,
    verdicts,
)
from wire.analysis import NoRdmaError, explain
from wire.analysis.render.text import report_lines
from wire.ib.opcodes import CNP, SYNDROME_RNR, UC, Nak, Op
from wire.layers.cm import DREQ

TIMEOUT = 68 * MS
GO_BACK = {("rc-sequence-nak", "warning"), ("rc-retransmit", "warning")}
RESENT = {("rc-retransmit", "warning")}


@pytest.mark.parametrize("hosts", [(CLIENT, SERVER), ("fd00::1", "fd00::2"), (CLIENT, CLIENT)])
def test_go_back_n_within_microseconds_and_across_the_wrap_is_no_capture_duplicate(hosts):
    rc = Rc(None, *hosts).connect(psn=-2 & 0xFFFFFF)
    rc.send(-2, -1, 0, 1)
    rc.ack(-1, Nak.SEQUENCE)
    rc.send(-1, 0, 1)
    rc.ack(1)
    report = rc.report()
    assert verdicts(report) == GO_BACK
    assert "Frame 5 shows it" in only(report, "rc-sequence-nak").text
    assert only(report, "rc-retransmit").frames == [5, 9, 10, 11]
    (connection,) = report.connections
    assert (connection.retransmissions, connection.bytes_to_server) == (3, 4 * 256)


def test_the_cm_tells_that_the_very_first_packet_is_missing():
    rc = Rc().connect(psn=100)
    rc.send(101)
    rc.ack(101)
    assert "first PSN 100" in only(rc.report(), "capture-gap").text


def test_a_lost_ack_is_told_from_a_lost_request():
    rc = Rc().connect()
    rc.send(0)
    rc.ack(0)
    rc.send(0, after=TIMEOUT)
    rc.ack(0)
    assert verdicts(rc.report()) == RESENT
    assert "did not reach it" in only(rc.report(), "rc-retransmit").text


def test_every_ack_lost_is_likely_retry_exceeded():
    rc = Rc().connect()
    for _ in range(4):
        rc.send(0, after=TIMEOUT)
        rc.ack(0)
    assert only(rc.report(), "rc-unacknowledged").likely
    rc.disconnect()  # too soon for a sender that had failed: the last ACK got through
    assert verdicts(rc.report()) == RESENT


def test_a_peer_that_leaves_while_the_sender_retries_does_not_hide_the_failure():
    rc = Rc().connect()
    rc.send(0)
    rc.ack(0)
    rc.mad(1, DREQ(**rc.ids(1)))
    for _ in range(3):
        rc.send(0, after=TIMEOUT)
    assert "RETRY_EXC_ERR (12)" in only(rc.report(), "rc-unacknowledged").text


def test_progress_refills_the_retry_count():
    rc = Rc().connect(retry_count=1)
    for psn in range(3):
        rc.send(psn)
        rc.send(psn, after=TIMEOUT)
        rc.ack(psn)
    assert verdicts(rc.report()) == RESENT
    assert rc.report().connections[0].stalled_ns == 3 * TIMEOUT


def test_retries_that_are_not_spent_are_only_a_warning():
    rc = Rc().connect(retry_count=6)
    for _ in range(3):
        rc.send(0, after=TIMEOUT)
    assert verdicts(rc.report()) == RESENT | {("rc-unacknowledged", "warning")}


@pytest.mark.parametrize(
    ("settings", "verdict"),
    [
        ({"retry_count": 0}, ("rc-unacknowledged", "error")),
        ({"primary_ack_timeout": 0}, ("rc-unacknowledged", "warning")),
        ({}, ("capture-gap", "info")),
    ],
)
def test_a_request_that_is_neither_answered_nor_resent(settings, verdict):
    rc = Rc().connect(**settings)
    rc.send(0)
    assert rc.report().findings == []
    rc.disconnect(after=2 * SECOND)
    assert verdicts(rc.report()) == {verdict}


def test_rnr_that_passes_costs_only_time_even_at_the_shortest_timer():
    rc = Rc().connect()
    for _ in range(20):
        rc.send(0, 1, after=15 * US)
        rc.ack(0, SYNDROME_RNR | 1)
    rc.send(0, 1, after=15 * US)
    rc.ack(1)
    assert verdicts(rc.report()) == {("rc-rnr", "warning")}
    assert "20 RNR NAKs" in only(rc.report(), "rc-rnr").text


def test_rnr_retry_comes_from_the_peers_message():
    rc = Rc().connect(rnr_retry=0, rnr_retry_count=7)
    rc.send(0)
    rc.ack(0, SYNDROME_RNR | 12)
    assert "rnr_retry is 0" in only(rc.report(), "rc-rnr").text


@pytest.mark.parametrize(("nak", "status"), [(0x61, "REQ_ERR (9)"), (0x63, "OP_ERR (11)")])
def test_fatal_naks_name_the_completion_status(nak, status):
    rc = Rc().connect()
    rc.send(0, 1)
    rc.ack(0, nak)
    rc.disconnect(after=5 * SECOND)
    (finding,) = rc.report().findings
    assert status in finding.text and finding.frames == [4, 6]


@pytest.mark.parametrize("with_cm", [True, False])
def test_pipelined_reads_take_a_psn_for_each_response(with_cm):
    rc = Rc().connect() if with_cm else Rc()
    rc.read(0, 1024)
    rc.read(4, 768)
    rc.respond(0, 3)
    rc.respond(4, 6)
    rc.send(7)
    rc.ack(7)
    assert rc.report().findings == []
    assert rc.report().connections[0].bytes_to_client == 7 * 256


@pytest.mark.parametrize("captured", [True, False])
@pytest.mark.parametrize("lost", [0, 2])
def test_a_lost_read_response_is_asked_for_again(lost, captured):
    rc = Rc().connect()
    rc.read(0, 1024)
    rc.respond(0, 3, skip=() if captured else [lost])
    rc.read(lost, 1024 - 256 * lost)
    rc.respond(lost, 3)
    report = rc.report()
    assert verdicts(report) == RESENT
    assert "response that did not reach it" in report.findings[0].text
    assert report.connections[0].bytes_to_client == 1024


def test_a_read_response_that_nobody_missed_is_a_capture_gap():
    rc = Rc().connect()
    rc.read(0, 1024)
    rc.respond(0, 3, skip=[2])
    assert verdicts(rc.report()) == {("capture-gap", "info")}


def test_reordering_matters_only_if_it_draws_a_nak():
    rc = Rc().connect()
    rc.send(0, 2, 1)
    rc.ack(2)
    assert verdicts(rc.report()) == {("rc-reordered", "info")}
    rc.send(4, 3)
    rc.ack(3, Nak.SEQUENCE)
    rc.send(3, 4)
    rc.ack(4)
    assert verdicts(rc.report()) == GO_BACK | {("rc-reordered", "warning")}


@pytest.mark.parametrize("seed", range(10))
def test_many_qps_that_start_at_one_psn_give_no_false_finding(seed):
    draw, tap = random.Random(seed), Tap()
    qps = [Rc(tap, qps=(0x100 + n, 0x200 + n)) for n in range(6)]
    psns = dict.fromkeys(qps, 0)
    for _ in range(20):
        batch = draw.sample(qps, 4)
        for rc in batch:
            rc.send(psns[rc])
        for rc in draw.sample(batch, 4):
            rc.ack(psns[rc])
            psns[rc] += 1
    report = tap.report()
    assert report.findings == []
    assert sorted((c.client.qp, c.server.qp) for c in report.connections) == [rc.qps for rc in qps]


def test_qp_numbers_may_be_used_again():
    rc = Rc()
    for client_qp, psn in ((0x11, 500), (0x12, 100)):
        rc.qps = client_qp, SERVER_QP
        rc.connect(psn=psn).send(psn)
        rc.ack(psn)
    assert rc.report().findings == []
    assert [c.packets for c in rc.report().connections] == [5, 5]


def test_a_damaged_packet_is_shown_with_the_bytes_that_its_icrc_covers():
    rc = Rc().connect()
    rc.send(0)
    rc.tap.change_last(60)
    rc.send(0, after=TIMEOUT)
    rc.ack(0)
    assert verdicts(rc.report()) == RESENT | {("bad-icrc", "error")}
    details = only(rc.report(), "bad-icrc").details
    masked = bytes.fromhex(details["masked"])
    assert masked.startswith(b"\xff" * 8 + b"\x45\xff")
    assert zlib.crc32(masked).to_bytes(4, "little").hex() == details["expected"] != details["found"]


@pytest.mark.parametrize("at", range(42, 58))
def test_damage_to_a_header_invents_no_other_fault(at):
    rc = Rc().connect()
    rc.send(0)
    rc.ack(0)
    rc.tap.change_last(at, 0x42)
    rc.send(0, after=TIMEOUT)
    rc.tap.change_last(at, 0x42)
    rc.send(0, after=TIMEOUT)
    rc.ack(0)
    assert rc.report().codes - {"bad-icrc"} == {"rc-retransmit"}
    assert len(rc.report().connections) == 1


def test_a_sender_whose_icrc_is_always_reversed_is_told_so_and_still_followed():
    rc = Rc().connect()
    rc.send(0)
    rc.ack(0, Nak.ACCESS)
    rc.tap.records = [(t, frame[:-4] + frame[:-5:-1]) for t, frame in rc.tap.records]
    assert rc.report().codes == {"bad-icrc", "rc-fatal-nak"}
    assert all("reversed" in finding.text for finding in rc.report().find("bad-icrc"))


def test_packets_that_offload_joined_have_no_bad_icrc():
    first, joined = Rc(), Rc()
    first.send(1)
    joined.send(0, body=bytes(260) + first.tap.records[0][1][42:-4])
    joined.tap.change_last(-1)
    joined.ack(1)
    assert joined.report().codes == {"capture-coalesced", "capture-gap"}


def test_uc_cannot_tell_a_gap_from_a_loss():
    rc = Rc()
    rc.send(0, 1, 3, opcode=UC | Op.SEND_ONLY)
    assert [(f.code, f.severity, f.frames) for f in rc.report().findings] == [
        ("uc-gap", "info", [3])
    ]


def test_a_pause_is_reported_with_the_stall_that_it_caused():
    rc = Rc().connect()
    rc.send(0, opcode=Op.SEND_FIRST)
    rc.tap.pause()
    assert verdicts(rc.report()) == {("pfc-pause", "info")}
    rc.tap.pause(quanta=0, after=3 * MS)
    rc.send(1, opcode=Op.SEND_LAST)
    rc.ack(1)
    (finding,) = rc.report().findings
    assert (finding.severity, finding.frames) == ("warning", [5])
    assert "priority 3" in finding.text and "3 ms in all" in finding.text
    assert rc.report().connections[0].stalled_ns == finding.details["paused_ns"] == 3 * MS


@pytest.mark.parametrize(
    ("opcode", "lifted", "stuck"),
    [(Op.SEND_FIRST, False, True), (Op.SEND_FIRST, True, False), (Op.SEND_ONLY, False, False)],
)
def test_a_transfer_that_stops_under_a_pause_which_is_never_lifted(opcode, lifted, stuck):
    rc = Rc().connect()
    rc.send(0, opcode=opcode)
    rc.ack(0)
    for _ in range(20):
        rc.tap.pause(after=MS)
        if lifted:
            rc.tap.pause(quanta=0)
    assert [f.code for f in rc.report().errors] == (["pfc-stuck"] if stuck else [])


@pytest.mark.parametrize("ends", [False, True])
def test_go_back_0_is_a_livelock_until_the_message_ends(ends):
    rc = Rc().connect()
    for _ in range(10):
        rc.send(0, opcode=Op.SEND_FIRST, after=200 * US)
        rc.send(1, 2, opcode=Op.SEND_MIDDLE)
        rc.ack(1, Nak.SEQUENCE)
    if ends:
        rc.send(0, opcode=Op.SEND_FIRST, after=200 * US)
        rc.send(1, 2, opcode=Op.SEND_MIDDLE)
        rc.send(3, opcode=Op.SEND_LAST)
        rc.ack(3)
    report = rc.report()
    assert verdicts(report) == GO_BACK | (set() if ends else {("rc-livelock", "error")})
    assert ("got through" in only(report, "rc-retransmit").text) == ends


def test_marks_and_cnps_stand_beside_the_loss_that_they_came_with():
    rc = Rc().connect()
    rc.send(0)
    rc.tap.change_last(15, 3)
    for _ in range(2):
        rc.tap.roce(SERVER, CLIENT, CNP, CLIENT_QP, 0, bytes(16))
    assert verdicts(rc.report()) == {("congestion", "info")}
    rc.send(0, after=TIMEOUT)
    rc.ack(0)
    report = rc.report()
    assert "1 ECN mark and 2 CNPs" in only(report, "congestion").text
    assert "ECN marks came at the same time" in only(report, "rc-retransmit").text


def test_congestion_long_before_is_not_blamed():
    rc = Rc().connect()
    rc.tap.pause()
    rc.send(0, after=SECOND)
    rc.send(0, after=TIMEOUT)
    rc.ack(0)
    assert verdicts(rc.report()) == RESENT | {("pfc-pause", "info")}


def two_troubled_connections():
    tap = Tap()
    early, late = Rc(tap).connect(), Rc(tap, "10.0.0.3", qps=(0x33, 0x44)).connect(rnr_retry=0)
    early.send(0)
    early.ack(0, Nak.ACCESS)
    late.send(0, after=10 * SECOND)
    late.ack(0, SYNDROME_RNR)
    return tap


@pytest.mark.parametrize(
    ("selection", "code"),
    [
        ({"host": CLIENT}, "rc-fatal-nak"),
        ({"qp": CLIENT_QP}, "rc-fatal-nak"),
        ({"qp": 0x44}, "rc-rnr"),
        ({"until": 5}, "rc-fatal-nak"),
        ({"since": 5}, "rc-rnr"),
    ],
)
def test_narrowing_keeps_frame_numbers_and_what_the_cm_said(selection, code):
    tap = two_troubled_connections()
    report, whole = tap.report(**selection), only(tap.report(), code)
    assert [(f.code, f.frames, f.text) for f in report.findings] == [
        (code, whole.frames, whole.text)
    ]
    assert len(report.connections) == (2 if "until" in selection else 1)  # both connect early


@pytest.mark.parametrize("selection", [{"host": "10.9.9.9"}, {"qp": 9}, {"since": 99}])
def test_narrowing_to_nothing_says_so(selection):
    with pytest.raises(NoRdmaError, match="for that host, QP or time"):
        two_troubled_connections().report(**selection)


def lossy(rounds, connections=1):
    """Each round has a loss, an RNR NAK, a capture gap and a capture duplicate."""
    tap = Tap()
    for n in range(connections):
        rc = Rc(tap, qps=(0x100 + n, 0x1000 + n))
        for psn in range(n << 14, (n << 14) + 5 * rounds, 5):
            rc.send(psn, psn, psn + 2, psn + 4, body=b"")
            rc.ack(psn + 3, Nak.SEQUENCE)
            rc.send(psn + 3, psn + 4, body=b"")
            rc.ack(psn + 4, SYNDROME_RNR | 1)
            rc.send(psn + 4, body=b"", after=MS)
            rc.ack(psn + 4)
    return tap


def test_repeats_are_grouped_to_fit_a_screen():
    report = lossy(rounds=20, connections=100).report()
    assert [f.count for f in report.find("rc-sequence-nak")] == [20] * 100
    assert len(list(report_lines(report))) < 55
    assert len(list(report_lines(report, everything=True))) > 1000


@pytest.mark.slow
def test_memory_does_not_follow_the_number_of_frames(tmp_path):
    def peak(rounds):
        (tmp_path / "lossy.pcap").write_bytes(pcap(lossy(rounds).records))
        tracemalloc.start()
        try:
            assert only(explain(tmp_path / "lossy.pcap"), "capture-gap").count == rounds
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1400) - peak(600) < 16 * 10 * 800  # under 16 bytes for each further frame


@pytest.mark.parametrize("expected", [100, 0xC00000])
def test_qps_that_were_given_different_psns(expected):
    rc = Rc()
    rc.send(105)
    rc.ack(expected, Nak.SEQUENCE)
    for _ in range(7):
        rc.send(105, after=TIMEOUT)
    report = rc.report()
    assert verdicts(report) == GO_BACK | {("rc-unacknowledged", "error")}
    assert "different PSNs" in only(report, "rc-sequence-nak").text
    assert len(report.connections) == 1


def test_a_missed_ack_is_no_failure_even_with_no_retries():
    rc = Rc().connect(retry_count=0)
    rc.send(0)
    Rc(rc.tap, qps=(7, 8)).send(0, after=10 * SECOND)
    assert verdicts(rc.report()) == {("capture-gap", "info")}
