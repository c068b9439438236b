"""The page of a run on a timed network, against result.json and tshark."""

import json
import re
from collections import Counter

import pytest

from nodes.lab import load_scenario, run_scenario
from nodes.lab.results.page import write_run_page
from tests.support.tools import tshark
from wire.analysis import explain
from wire.analysis.render.page import render_page
from wire.analysis.run_folder import RunFolder

pytestmark = pytest.mark.slow


@pytest.fixture
def visit(page, tmp_path):
    """Opens the page of a run, and gives the network's part of its result.json."""

    def visit(name, **options):
        result, trace = run_scenario(load_scenario(name, **options), tmp_path)
        write_run_page(result, trace, tmp_path / "page.html")
        page.open(tmp_path / "page.html", size=(1400, 1200))
        return json.loads((tmp_path / "result.json").read_text())["network"]

    return visit


def number(text):
    return float(re.match(r"[\d,.]+", text)[0].replace(",", ""))


def readout(page, chart):
    parts = "[one.childNodes[1].textContent, one.lastChild.textContent]"
    return dict(page.each(f"#{chart} .legend button", parts))


def table(page, selector):
    heading, *rows = page.rows(selector)
    return {row[0]: dict(zip(heading, row, strict=True)) for row in rows}


def ports_of(network):
    return {f"{port['device']} to {port['peer']}": port for port in network["ports"]}


def test_a_victim_s_figures_are_those_of_the_result(page, visit, tmp_path):
    network = visit("pfc-victim")
    ports, paused = ports_of(network), readout(page, "pauses")
    assert page.driver.title.startswith("pfc-victim")
    assert {name: number(text) for name, text in paused.items()} == pytest.approx(
        {name: port["paused_ns"] / 1000 for name, port in ports.items() if port["paused_ns"]},
        abs=0.2,
    )
    peak = ports["left to right"]["peak_queue_bytes"]
    assert readout(page, "queues")["left to right"] == f"{peak:,} B"
    for flow in network["flows"]:
        row = table(page, "#flows")[f"{flow['sender']} to {flow['receiver']}"]
        assert round(number(row["completion (\N{MICRO SIGN}s)"]) * 1000) == flow["completion_ns"]
        assert number(row["bytes"]) == flow["bytes"]
    page.click("#ports th", "pauses sent")
    sent = {name: number(row["pauses sent"]) for name, row in table(page, "#ports").items()}
    assert list(sent.values()) == sorted(sent.values(), reverse=True)
    trace, stops = tmp_path / "trace.pcapng", "macc.cbfc.pause_time.c3 > 0"
    frames = tshark(trace, "eth.src", "frame.number", "frame.time_relative", where=stops)
    by_mac = Counter(mac for mac, _, _ in frames)
    assert sent == {name: by_mac[port["mac"]] for name, port in ports.items()}

    # Soon after a pause reaches the victim, it sends nothing, and the culprit is still sending.
    frame, seconds = next(row[1:] for row in frames if row[0] == ports["left to victim"]["mac"])
    page.open(tmp_path / "page.html", f"#at={float(seconds) * 1e9 + 10_000:.0f}", (1400, 1200))
    assert readout(page, "pauses")["victim to left"] == "paused"
    assert readout(page, "rates")["victim to idle"] == "0.000 Gbit/s"
    page.press(*["ARROW_LEFT"] * 11)
    assert readout(page, "rates")["culprit to slow"] == "25.000 Gbit/s"
    (area,) = page.boxes("#rates .nsewdrag")
    page.point((area["right"] - 30, area["top"] + 20))
    assert readout(page, "pauses")["victim to left"] == "not paused"
    assert " at 1.6" in page.text("#queues figcaption")

    page.click("#rates .legend button", "victim to idle")
    (stroke,) = page.each("#rates .js-line", "getComputedStyle(one).stroke")
    swatches = page.each(".current .swatch", "getComputedStyle(one).borderTopColor")
    assert swatches == [stroke]
    page.press("+")
    link, view = page.copied("#copy-link"), page.texts("#rates .xtick")
    page.open(tmp_path / "page.html", link[link.index("#") :], (1400, 1200))
    assert page.texts("#rates .xtick") == view and page.count("#rates .js-line") == 1
    page.open(tmp_path / "page.html", f"#frame={frame}")
    assert re.match(r"left \(.*\) . victim \(", page.text("#fields .hint"))


def test_a_deadlock_comes_first_and_its_queues_stay_full(page, visit):
    port = ports_of(visit("pfc-deadlock", capture=False))["s1 to s2"]
    assert "pfc-deadlock" in page.text(".card") and re.search(r"stopped 8\d", page.text(".card"))
    page.press("0", "ARROW_LEFT")
    assert readout(page, "queues")["s1 to s2"] == f"{port['queued_bytes']:,} B" != "0 B"
    (area,), line = page.boxes("#queues .nsewdrag"), page.boxes("#queues .js-line")[0]
    assert line["right"] == pytest.approx(area["right"], abs=2)


def test_marks_and_drops_are_counted_as_tshark_counts_them(page, visit, tmp_path):
    sets = ["nodes.sender.args.size=128k", "network.buffer=256k", "network.pfc=false"]
    port = ports_of(visit("incast-dcqcn", sets=sets))["switch to receiver"]
    shown = {kind: readout(page, kind)["switch to receiver"] for kind in ("marks", "drops")}
    for kind, query, where in (
        ("marks", "ecn mark", "ip.dsfield.ecn == 3"),
        ("drops", "dropped", 'frame.comment contains "dropped"'),
    ):
        count = len(tshark(tmp_path / "trace.pcapng", "frame.number", where=where))
        assert number(shown[kind]) == port[kind] == count > 0
        page.press("/", f"{query} *", "ENTER", "ESCAPE")
        assert page.text("#status").endswith(f" of {count:,}")


def test_names_are_never_markup_in_a_chart(page, visit, tmp_path):
    visit("pfc-victim")
    name = "<a href=x>v</a>"
    for file in (tmp_path / "result.json", tmp_path / "timeline.json"):
        file.write_text(re.sub(r'(?<=[" ])victim(?=[" ])', name, file.read_text()))
    run = RunFolder.read(tmp_path)
    html = render_page(explain(tmp_path), [run.trace], run=run, epoch_ns=run.epoch_ns)
    (tmp_path / "page.html").write_text(html, encoding="utf-8")
    page.open(tmp_path / "page.html")
    assert name in page.texts("#topology text") and not page.count("svg a")
    assert any(text.startswith(name) for text in page.texts("#pauses .ytick"))


def test_a_chart_says_how_many_lines_it_leaves_out(page, visit):
    visit("incast", sets=["nodes.sender.copies=20", "nodes.sender.args.size=16k"])
    assert "the 16 largest of 20" in page.text("#rates")
