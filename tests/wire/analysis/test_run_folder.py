"""Given a run's folder, the analysis reads its events too."""

import random
import shutil

import pytest

from nodes.lab.scenario.model import load_scenario
from nodes.lab.scenario.run import run_scenario
from tests.support.traffic import flipped, only
from wire.analysis import CaptureError, NoRdmaError, explain

RECOVERIES = {"cm-retransmit", "sa-retransmit", "tcp-retransmit", "tcp-bad-checksum"}
RECOVERIES |= {"rc-retransmit", "rc-sequence-nak", "rc-reordered", "bad-icrc", "bad-vcrc"}


def run(folder, name, **options):
    return run_scenario(load_scenario(name, virtual=True, capture=True, **options), folder).result


@pytest.fixture(scope="module")
def psn_behind(tmp_path_factory):
    run(folder := tmp_path_factory.mktemp("run"), "psn-behind")
    return folder


def test_only_the_events_show_a_write_that_was_taken_for_a_duplicate(psn_behind):
    assert explain(psn_behind / "trace.pcapng").findings == []
    (finding,) = explain(psn_behind).errors
    assert (finding.code, finding.frames, finding.connection) == ("rc-taken-for-duplicate", [1], 1)
    assert (finding.details["psn"], finding.details["expected_psn"]) == (99, 100)


@pytest.mark.parametrize("fault", ["drop rc.write nth=1", "drop rc.ack nth=1"])
def test_also_when_it_was_resent(tmp_path, fault):
    run(tmp_path, "psn-behind", faults=[fault])
    assert explain(tmp_path).codes == {"rc-taken-for-duplicate", "rc-retransmit"}


def test_a_strict_adapter_that_refused_to_send_first(tmp_path):
    run(tmp_path, "dapltest-iwarp-before")
    report = explain(tmp_path)
    assert only(report, "mpa-startup-refused").frames == only(report, "mpa-closed-early").frames[1:]
    assert [f.details["node"] for f in report.find("run-program-failed")] == ["server", "client"]


def test_the_status_that_the_program_got(tmp_path):
    run(tmp_path, "retry-exceeded")
    assert only(explain(tmp_path), "run-failed-completion").details["status"] == 12
    assert explain(tmp_path, until=0.001).find("run-failed-completion") == []


def test_a_run_that_was_cut_off_or_saved_with_other_line_ends(psn_behind, tmp_path):
    folder = shutil.copytree(psn_behind, tmp_path / "run")
    (folder / "result.json").unlink()
    events = (folder / "events.jsonl").read_bytes()
    (folder / "events.jsonl").write_bytes(b"\xef\xbb\xbf" + events.replace(b"\n", b"\r\n")[:-20])
    report = explain(folder)
    assert report.codes == {"rc-taken-for-duplicate"} and "no result.json" in report.notes[0]


def test_damaged_events_still_give_a_report(psn_behind, tmp_path):
    folder, draw = shutil.copytree(psn_behind, tmp_path / "run"), random.Random(1)
    for _ in range(60):
        for name in ("events.jsonl", "result.json"):
            data = (psn_behind / name).read_bytes()
            for _ in range(draw.randrange(8)):
                data = flipped(data, draw.randrange(len(data)), 1 << draw.randrange(8))
            (folder / name).write_bytes(data)
        assert explain(folder).packets == 2


def test_folders_that_cannot_be_explained(psn_behind, tmp_path):
    with pytest.raises(CaptureError, match=r"has no trace\.pcapng"):
        explain(tmp_path)
    with pytest.raises(CaptureError, match="must be given alone"):
        explain(psn_behind, psn_behind / "client.pcapng")
    with pytest.raises(NoRdmaError, match="for that host"):
        explain(psn_behind, host="10.9.9.9")


FAULTS = [
    [],
    ["drop rc.*,tcp.* 4%"],
    ["drop * 2%", "duplicate * 4%"],
    ["reorder * 10%"],
    ["corrupt * 3%"],
    ["delay rc.*,tcp.* 10% by=20ms"],
]
PROGRAMS = [("rping", ["nodes.client.args.size=20k"]), ("mixed-ops", []), ("ucmatose", [])]


@pytest.mark.parametrize(
    "seeds", [range(12), pytest.param(range(12, 312), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_a_run_that_passes_shows_nothing_but_recoveries(tmp_path, seeds):
    passed = 0
    for seed in seeds:
        draw = random.Random(seed)
        (name, sets), fabric = draw.choice(PROGRAMS), draw.choice(["roce", "ib", "iwarp"])
        result = run(
            tmp_path, name, fabric=fabric, seed=seed, sets=sets, faults=draw.choice(FAULTS)
        )
        statuses = {status for node in result.nodes.values() for status in node.completions}
        failed = any(node.outcome != "ok" for node in result.nodes.values())
        if failed or statuses - {"SUCCESS", "WR_FLUSH_ERR"}:
            continue
        passed += 1
        for capture in ("", "client.pcapng", "server.pcapng"):
            report = explain(tmp_path / capture)
            assert {finding.code for finding in report.problems} <= RECOVERIES, (seed, capture)
            assert all(c.stalled_ns <= report.duration_ns for c in report.connections)
    assert passed > len(seeds) * 0.9


def test_pauses_have_the_names_times_and_rates_of_their_ports(tmp_path):
    ports = run(tmp_path, "pfc-victim").network.ports
    paused = {(port.peer, port.device): port.paused_ns for port in ports if port.paused_ns}
    found = explain(tmp_path).find("pfc-pause")
    assert {tuple(f.text.split()[0:3:2]): f.details["paused_ns"] for f in found} == paused
    assert "25 Gbit/s" in found[-1].text and "100 Gbit/s" in found[1].text
    bare = explain(tmp_path / "trace.pcapng")
    assert "Gbit/s" not in repr(bare) and "No stall" not in repr(bare)
    spans = sorted(finding.details["paused_ns"] for finding in bare.findings)
    assert spans == pytest.approx(sorted(paused.values()), rel=0.001)
    senders = [paused["left", name] for name in ("culprit", "victim")]
    assert [c.stalled_ns for c in bare.connections] == pytest.approx(senders, rel=0.02)


def test_a_deadlock_comes_first_with_the_time_at_which_traffic_stopped(tmp_path):
    result = run(tmp_path, "pfc-deadlock")
    report = explain(tmp_path)
    first, ring = (
        report.findings[0],
        next(p for p in result.network.ports if p.peer == "s2" and p.device == "s1"),
    )
    assert first.code == "pfc-deadlock" and "02:01:" not in report.findings[1].text
    assert first.details["stopped_ns"] == pytest.approx(result.duration_ns - ring.paused_ns, abs=2)


def test_findings_of_an_infiniband_run_belong_to_their_connections(tmp_path):
    nodes = run(tmp_path, "pfc-victim", fabric="ib").nodes
    report = explain(tmp_path)
    victims = report.find("pfc-victim")
    assert victims
    for finding in victims:
        connection = report.connections[finding.connection - 1]
        assert connection.client.host == f"lid:{nodes[finding.details['sender']].lid}"
        assert finding.frames == [connection.first_frame]
    (own,) = explain(tmp_path, host=victims[0].hosts[0]).find("pfc-victim")
    assert own.details == victims[0].details


def test_the_victim_of_a_pause_leads_and_names_its_culprit(tmp_path):
    (victim,) = run(tmp_path, "pfc-victim").network.victims
    report = explain(tmp_path)
    first = report.findings[0]
    assert (first.code, first.details["paused_ns"]) == ("pfc-victim", victim.paused_ns)
    assert first.text.index("victim to idle") < first.text.index("culprit to slow")
    assert "sender was paused for 720 us" in first.text
    assert report.connections[first.connection - 1].client.host == first.hosts[0]
