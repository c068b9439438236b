"""A capture's page, against tshark."""

import re

import msgspec
import pytest

from nodes.base.stacks import Frame, stack_of
from tests.support.tools import LINUX_CAPTURES, tshark
from tests.support.traffic import CLIENT, CLIENT_QP, EPOCH, MS, SERVER, Iwarp, Rc, Tap, pcap
from wire.analysis.render import page as page_module
from wire.analysis.render.page import write_page
from wire.capture.writer import LINKTYPE_ETHERNET, file_header, packet_block
from wire.ib.opcodes import Nak
from wire.layers import cm

pytestmark = pytest.mark.slow

MARKUP = "</script><!--<img src=x onerror=alert(1)>"
LOST_MIDDLE = LINUX_CAPTURES / "rxe-lost-write-middle.pcap"
LOSSES = (4003, 15_003, 27_003)  # PSNs of the large capture's first connection


@pytest.fixture
def visit(page, tmp_path):
    def visit(capture, names=None, events=(), **options):
        out = tmp_path / "page.html"
        write_page(capture, out, names=names or {}, events=events, epoch_ns=EPOCH)
        return page.open(out, **options)

    return visit


@pytest.fixture(scope="module")
def large_capture(tmp_path_factory):
    """35,000 packets on two connections. The first loses three, and goes back for each."""
    tap = Tap()
    busy = Rc(tap).connect()
    quiet = Rc(tap, "10.0.0.3", SERVER, (0x33, 0x44)).connect(psn=4000)
    for psn in range(0, 30_000, 8):
        burst = range(psn, psn + 8)
        busy.send(*(one for one in burst if one not in LOSSES), body=b"")
        if psn + 3 in LOSSES:
            busy.ack(psn + 3, Nak.SEQUENCE)
            busy.send(*burst[3:], body=b"")
        busy.ack(psn + 7)
        if psn % 40 == 0:
            quiet.send(4000 + psn // 40, body=b"")
            quiet.ack(4000 + psn // 40)
    path = tmp_path_factory.mktemp("large") / "large.pcap"
    path.write_bytes(pcap(tap.records))
    write_page(path, path.with_suffix(".html"), names={SERVER: "server"}, events=(), epoch_ns=EPOCH)
    return path


@pytest.fixture
def large(page, large_capture):
    return page.open(large_capture.with_suffix(".html"))


def frames_where(capture, display_filter):
    return [int(row[0]) for row in tshark(capture, "frame.number", where=display_filter)]


def chosen(page):
    """Its row is in sight, and its fields are shown."""
    (row,), (ladder,) = page.boxes(".chosen"), page.boxes("#ladder")
    assert ladder["top"] <= row["top"] and row["bottom"] <= ladder["bottom"] + 1
    frame = int(page.each(".chosen", "one.id")[0].removeprefix("frame-"))
    assert page.text("#fields b").startswith(f"Frame {frame}:")
    return frame


def fields(page):
    return page.each("#fields dl", "[...one.children].map((part) => part.textContent)")


def find(page, query):
    page.press("ESCAPE", "/", query, "ENTER")
    return page.text("#status")


def dots(page, mark):
    """Their places on the screen."""
    names = page.each("#chart .plot", "one.data.map((trace) => trace.name)")[0]
    return page.middles(f"#chart .trace:nth-child({names.index(mark) + 1}) .point")


def axis(page):
    return page.each("#chart .plot", "one.layout.xaxis.range")[0]


def test_findings_keys_and_the_plot_lead_to_packets(visit):
    page = visit(LOST_MIDDLE)
    page.press("END")  # with no click on the ladder
    assert "DREP" in page.text("#fields")
    page.click(".title", "warning rc-retransmit")
    assert chosen(page) == 21 and page.count(".row.cited.resent") == 3
    page.press("ARROW_UP")
    assert re.search(r"Frame 20.*psn\s+16441257.*syndrome\s+0x60", page.text("#fields"), re.S)
    assert page.copied("#findings .copy") == page.text("#findings code")
    page.click("#frame-23")
    whole, ((x, y),) = axis(page), dots(page, "nak")
    ((seconds,),) = tshark(LOST_MIDDLE, "frame.time_relative", where="frame.number == 20")
    page.point((x, y))
    said = page.until(lambda: page.texts(".hovertext"))[0]
    assert said.startswith(f"Frame 20 at {float(seconds) * 1000:g} ms: NAK")
    page.point((x, y), down=True)
    assert chosen(page) == 20
    page.point((x - 150, y), (x, y), (x + 150, y), down=True)
    zoomed = axis(page)
    assert whole[0] < zoomed[0] < float(seconds) * 1e9 < zoomed[1] < whole[1]
    page.press("ARROW_RIGHT")
    assert chosen(page) == 21 and axis(page) == zoomed
    page.press(*"------", "SHIFT+ARROW_LEFT")
    assert axis(page)[0] >= 0
    page.press("+", "ESCAPE")
    assert axis(page) == whole and chosen(page) == 21


def test_tab_reaches_every_control_and_back_returns_from_a_link(visit):
    page, stops = visit(LOST_MIDDLE), []
    while "ladder" not in stops:
        page.press("TAB")
        stops += page.each(":focus", "one.id || one.innerText")
        outline = page.each(":focus", "getComputedStyle(one).outlineStyle")
        assert (outline == ["solid"] or stops[-1] == "ladder") and len(stops) < 60
    assert {"warning rc-retransmit", "Copy", "zoom-in", "search", "next-drop"} <= set(stops)
    page.until(lambda: page.driver.current_url.endswith("#frame=18"))
    page.click("#findings a", "23")
    assert chosen(page) == 23
    page.run("history.back()")
    page.until(lambda: page.count("#frame-18.chosen"))


def test_search_finds_what_tshark_finds(large, large_capture):
    for query, display_filter in {
        "PSN: 4,007 qp=0x22": "infiniband.bth.psn == 4007 && infiniband.bth.destqp == 0x22",
        "4100": "infiniband.bth.psn == 4100 || frame.number == 4100",
        f"kind rc.nak {SERVER}": "infiniband.aeth.syndrome == 0x60",
        "cm.re* 10.0.0.3": "ip.addr == 10.0.0.3 && infiniband.mad.attributeid in {0x10, 0x13}",
    }.items():
        expected, found = frames_where(large_capture, display_filter), []
        assert find(large, query).endswith(f" of {len(expected)}")
        for _ in expected:
            large.press("ENTER")
            found.append(chosen(large))
        assert sorted(found) == expected != []
        large.press("SHIFT+ENTER")
        assert chosen(large) == found[-2]
    assert find(large, "rc.nak psn 99999") == 'No match for "psn 99999"'
    assert find(large, f"ip.addr == {SERVER}").startswith('Not understood: "=="')
    assert find(large, "psn many").startswith('Not understood: "psn"')


def test_a_large_capture_is_whole_and_its_view_has_a_link(large, large_capture):
    total = len(frames_where(large_capture, "infiniband"))
    assert large.text("#status") == f"{total:,} packets" and total > 35_000
    assert f"{total:,} RDMA packets" in large.text("h1") and large.count(".row") < 30
    large.press("HOME")
    assert not large.count("#frame-12")
    large.click(".collapsed")
    assert large.count("#frame-12")
    for psn in LOSSES:
        large.press("d")
        assert f"psn {psn + 1}\n1 PSN missing" in large.text(".chosen")
        large.press("r")
        assert f"psn {psn}\nretransmission" in large.text(".chosen")
    assert large.text("#status") == "Go-back 3 of 3, with 15 retransmissions in all"
    assert "15 retransmissions" in large.text("#connections")
    large.click("#connection option", "#2")
    assert large.texts(".host") == ["server", "10.0.0.3"]
    assert large.texts("#flow option") == ["10.0.0.3 QP 0x33 \N{RIGHTWARDS ARROW} server QP 0x44"]
    own = len(frames_where(large_capture, "ip.addr == 10.0.0.3"))
    assert large.text("#status") == f"{own:,} of {total:,} packets"
    assert large.text(".card.current p").startswith(f"{own:,} packets")
    before = chosen(large)
    large.press(*["ARROW_DOWN"] * 20, "+", "+")  # the drop-down does not take them
    view = chosen(large), axis(large), large.text("#status")
    assert view[0] > before
    link = large.copied("#copy-link")
    large.open(large_capture.with_suffix(".html"), link[link.index("#") :])
    assert (chosen(large), axis(large), large.text("#status")) == view
    large.click(".title", "warning rc-retransmit")  # of the other connection
    assert large.each("#connection", "one.value") == ["0"] and "0x22" in large.text(
        "#flow :checked"
    )
    large.open(large_capture.with_suffix(".html"), "#frame=999999")
    assert large.text("#status") == "Frame 999999 is not in this page."


@pytest.mark.parametrize("name", ["rxe-atomic", "rxe-rnr"])
def test_fields_are_those_that_tshark_reads(visit, name):
    ours = {
        "psn": "bth.psn", "dqpn": "bth.destqp", "ackreq": "bth.a", "syndrome": "aeth.syndrome",
        "swap_add": "atomiceth.swapdt", "original": "atomicacketh.origremdt", "qkey": "deth.q_key",
        "local_qpn": "cm.req.localqpn", "retry_count": "cm.req.retrcount",
    }  # fmt: skip
    capture = LINUX_CAPTURES / f"{name}.pcap"
    page = visit(capture)
    page.press("HOME")
    for row in tshark(capture, *[f"infiniband.{field}" for field in ours.values()]):
        shown = dict(fields(page))
        for field, value in zip(ours, row, strict=True):
            assert not value or int(shown[field].split()[0], 0) == int(value, 0), field
        assert shown.get("primary_local_gid", "10.77.0.3") == "10.77.0.3"
        if shown.get("syndrome", "").startswith("0x20"):
            assert shown["syndrome"] == "0x20 (RNR NAK, timer 0: wait 655 ms)"
        page.press("ARROW_DOWN")


def test_iwarp_has_the_numbers_of_tshark_and_headers_where_an_fpdu_spans_segments(visit, tmp_path):
    capture = LINUX_CAPTURES / "siw-rnr.pcap"
    page = visit(capture)
    find(page, "rdmap.terminate")
    assert chosen(page) == 9
    assert re.search(r"DDPUntagged.*TERMINATE.*code\s+0x2", page.text("#fields"), re.S)
    for frame, seq, ack, length in tshark(capture, "frame.number", "tcp.seq", "tcp.ack", "tcp.len"):
        numbers = f"seq {seq} ack {ack}" if length == "0" and frame != "1" else f"seq {seq}"
        assert page.text(f"#frame-{frame} .label").endswith(numbers)
    link = Iwarp().connect()
    stream = link.fpdu(size=3000) + link.fpdu(size=2000)
    for at in range(0, len(stream), 1448):
        link.segment(0, stream[at : at + 1448])
    (capture := tmp_path / "spans.pcap").write_bytes(pcap(link.tap.records))
    first, second = (n for (n,) in tshark(capture, "iwarp_mpa.ulpdulength") if n)
    page = visit(capture)
    assert find(page, "1448") == "Match 1 of 3"
    for lengths in ([first], [first], [first, second], [second]):
        assert [value for name, value in fields(page) if name == "ulpdu_length"] == lengths
        page.run("document.activeElement.blur()")
        page.press("ARROW_DOWN")
    assert "began in an earlier segment" in page.text("#fields")


def test_a_half_width_window_hides_and_overprints_nothing(visit):
    in_sight = """{
        const {left, right, top, bottom} = one.getBoundingClientRect();
        const corners = [[left + 3, top + 3], [right - 3, bottom - 3]];
        return corners.every((at) => one.contains(document.elementFromPoint(...at)));
    }"""
    for width in (640, 960):
        page = visit(LOST_MIDDLE, size=(width, 720))
        for selector in ("#findings .card", ".host", "#fields dd", "#chart .frame", ".chosen"):
            assert page.each(selector, in_sight)[0], selector
        (lanes,) = page.boxes(".chosen .lanes")
        for label in page.boxes(".label"):
            assert lanes["left"] - 1 <= label["left"] < label["right"] <= lanes["right"] + 1


def test_past_the_limit_the_page_says_so_and_keeps_the_findings_frames(visit, monkeypatch):
    monkeypatch.setattr(page_module, "MAX_PACKETS", 10)
    page = visit(LOST_MIDDLE)
    assert page.text("#status") == "15 of 48 packets"
    assert "leaves out 33 packets" in page.text("#notes") and chosen(page) == 18


def test_a_run_adds_fates_and_events_and_all_text_stays_text(visit, tmp_path):
    rc = Rc()
    rc.req()
    rc.req()
    rc.mad(1, cm.REJ(remote_comm_id=CLIENT_QP, reason=28, private_data=b"<img src=x>"))
    Rc(rc.tap, "10.0.0.3", SERVER, (0x33, 0x44)).connect().send(0)
    comments = iter([f"dropped: {MARKUP}"])
    blocks = [packet_block(*record, next(comments, "")) for record in rc.tap.records]
    capture = tmp_path / "<img src=x>.pcapng"
    capture.write_bytes(file_header(LINKTYPE_ETHERNET, "lab") + b"".join(blocks))
    at = {"time_ns": 3 * MS // 2, "node": "<img src=y>", "layer": "cm"}
    events = [at | {"event": "x", "why": f"{MARKUP} nobody answered"}]
    events += [at | {"event": "completion", "qp": 0x44, "status": 0}]
    page = visit(capture, {CLIENT: "client", SERVER: "<img src=y>"}, events)
    assert not page.count("img") and MARKUP in page.text("#frame-1.lost")
    assert MARKUP in page.text("#frame-1 + .event") and "<img src=x>" in page.text("#findings")
    assert page.driver.title.startswith("<img src=x>.pcapng")
    assert page.text("#chart figcaption") == "#1 carried no data."  # and #2 is not plotted
    assert find(page, "nobody answered") == "Match 1 of 1" and page.count(".event.chosen")
    page.click("#connection option", "#1")
    assert page.texts(".event .tag") == ["x"]
    page.click("#connection option", "#2")
    assert page.texts(".event .tag") == ["x", "completion"]


def test_without_packets_a_page_has_its_events_and_only_a_success_is_green(visit, tmp_path):
    (tmp_path / "empty.pcap").write_bytes(pcap([]))
    said = [("completion", 0), ("completion", 12), ("drop", None), ("retry", None)]
    events = [{"time_ns": 0, "node": "a", "event": name, "status": s} for name, s in said]
    events += [{"time_ns": n, "node": "a", "layer": "cq", "event": "wc"} for n in range(1000)]
    page = visit(tmp_path / "empty.pcap", {CLIENT: "a"}, events)
    assert page.text(".collapsed").strip().startswith("45 uneventful rows")
    assert page.text("#verdict").startswith("No verdict")
    assert "945 repeated node events" in page.text("#notes")
    good, failed, drop, *others = page.each(".tag", "getComputedStyle(one).color")
    assert drop == failed and good not in (drop, *others)


def test_threads_calls_a_preemption_and_a_misuse_stand_on_the_ladder(visit, tmp_path):
    rc = Rc().connect()
    (tmp_path / "one.pcap").write_bytes(pcap(rc.tap.records))
    stack = stack_of("armed CQ 3", "app", 2, (Frame("arm", "app.c:12", "/src/app.c", 12),))
    calls = [{"event": "call", "call": "poll_cq", "thread": 1 + n % 2} for n in range(600)]
    calls[300] = {"event": "preempted", "call": "poll_cq", "thread": 2, "why": "preempt a nth=150"}
    calls[304] = {"event": "misuse", "check": "missed-completion", "thread": 2}
    calls[304] |= {"locations": ["app.c:12", "app.c:40"], "stacks": msgspec.to_builtins([stack])}
    events = [{"time_ns": MS + n, "node": "a", **call} for n, call in enumerate(calls)]
    page = visit(tmp_path / "one.pcap", {CLIENT: "a", SERVER: "b"}, events)
    assert page.text(".chosen .tag") == "thread 2: misuse missed-completion"
    assert page.text(".chosen .remark") == "app.c:12, app.c:40"
    assert page.text("#fields .stack").split("\n") == ["thread 2 armed CQ 3", "arm at app.c:12"]
    tags = page.texts(".event .tag")
    at = tags.index("thread 2: preempted at poll_cq")
    assert tags[at - 2 : at] == ["thread 1: poll_cq", "thread 2: poll_cq"]
    first, second = page.boxes(".event .tag")[at - 2 : at]
    assert first["left"] < second["left"]
