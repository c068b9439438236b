"""What a run on a timed network reports, and what can be expected of it."""

import json
from itertools import pairwise

import pytest

from nodes.base.errors import InputError
from nodes.lab.explore import explore
from nodes.lab.scenario.model import build_scenario, load_scenario
from tests.support.browser import page_data
from tests.support.commands import stock
from tests.support.networks import incast, port
from tests.support.runs import passing, pings, rdmalab, run
from tests.support.tools import tshark
from wire.analysis import explain

PFC = {"pfc": True, "buffer": "512k", "rate": "25G"}


@pytest.mark.parametrize(
    ("expect", "problem"),
    [
        ({"flow": "completion_time", "at_least": "170us", "at_most": "190us"}, None),
        ({"flow": "Completion-Time", "at_most": "100us"}, "at_most=100us, but found 1"),
        ({"flow": "goodput", "from": "sender2", "at_least": "11Gbps"}, None),
        ({"flow": "goodput", "at_least": "20Gbps"}, "at_least=20Gbps, but found 11"),
        ({"flow": "slowdown", "at_least": 1.5, "at_most": "2.1"}, None),
        ({"flow": "slowdown", "at_most": 1.5}, "at_most=1.5, but found 1.9"),
        ({"flow": "bytes", "to": "receiver", "count": "512k"}, None),
        ({"flow": "unfinished", "count": 0}, None),
        ({"flow": "bytes", "from": "receiver", "count": 0}, "no flow"),
        ({"port": "drops", "count": 0}, None),
        ({"port": "marks"}, "found 0"),
        ({"port": "paused", "from": "sender*", "to": "switch", "at_least": "20us"}, None),
        ({"port": "paused", "from": "switch", "at_least": "1ns"}, "found 0s"),
        ({"port": "peak_queue", "to": "receiver", "at_most": "10k"}, "but found"),
        ({"port": "bytes", "from": "sender1", "to": "receiver", "count": 0}, "no port"),
    ],
)
def test_expectations(expect, problem):
    problems = run(incast(2, network=PFC, expect=[expect])).result.problems
    assert len(problems) == 1 and problem in problems[0] if problem else problems == []


def test_an_unfinished_flow_has_no_completion_time():
    expect = [{"flow": "completion_time", "at_most": "1h"}, {"flow": "unfinished", "count": 1}]
    result = run(incast(1, "1M", args={"duration": "10us"}, expect=expect)).result
    assert [one.ok for one in result.expectations] == [False, True]


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (incast(expect=[{"port": "dorps"}]), "drops"),
        (incast(expect=[{"port": "drops", "from": "swich"}]), "switch"),
        (incast(expect=[{"flow": "goodput", "at_least": 5}]), "no unit"),
        (incast(expect=[{"flow": "bytes", "before": "1s"}]), "no time"),
        (incast(expect=[{"flow": "bytes", "node": "sender1"}]), "from and to"),
        (incast(faults=["drop pause"]), "pause frames"),
        (pings(expect=[{"port": "drops", "count": 0}]), r"\[network\]"),
    ],
)
def test_bad_expectations_are_refused(document, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        build_scenario("test", document, tmp_path)


def test_the_timeline_adds_up_to_the_ports_counts(tmp_path):
    network = passing(incast(2, "4M", PFC, mtu=1024), out=tmp_path).result.network
    timeline = json.loads((tmp_path / "timeline.json").read_text())

    def area(points):
        return sum(value * (end - start) for (start, value), (end, _) in pairwise(points))

    sent = port(network, "sender1", "switch")
    bits = 8 * (sent.tx_bytes + 20 * sent.tx_packets)
    assert area(timeline["rates"]["sender1 to receiver"]) / 1e9 == pytest.approx(bits, rel=1e-3)
    assert area(timeline["pauses"]["sender1 to switch"]) == pytest.approx(sent.paused_ns, rel=0.01)
    depths = [depth for _, depth in timeline["queues"]["switch to receiver"]]
    assert (max(depths), depths[-1]) == (port(network, "switch", "receiver").peak_queue_bytes, 0)
    assert all(len(points) < 1100 for kind in timeline.values() for points in kind.values())


def test_a_rate_is_zero_while_its_sender_is_paused(tmp_path):
    passing(incast(2, "1M", PFC), out=tmp_path)
    timeline = json.loads((tmp_path / "timeline.json").read_text())
    rates, pauses = (
        timeline["rates"]["sender1 to receiver"],
        timeline["pauses"]["sender1 to switch"],
    )
    middles = [(a + b) // 2 for (a, held), (b, _) in pairwise(pauses) if held and b - a > 5000]
    assert {[rate for at, rate in rates if at <= middle][-1] for middle in middles} == {0}


def test_the_timeline_counts_marks_and_drops(tmp_path):
    lossy = {"rate": "25G", "buffer": "128k", "ecn": {"kmin": "20k", "kmax": "60k"}}
    network = passing(incast(2, "512k", lossy), out=tmp_path).result.network
    timeline = json.loads((tmp_path / "timeline.json").read_text())
    for name in ("marks", "drops"):
        last = timeline[name]["switch to receiver"][-1][1]
        assert last == getattr(port(network, "switch", "receiver"), name) > 0


def test_the_command_prints_flows_and_ports_and_stores_them(tmp_path):
    done = rdmalab(
        "run", "pfc-victim", "--out", "o", "--html", "page.html", "--no-capture", cwd=tmp_path
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "victim to idle" in done.stdout and "left to right" in done.stdout
    stored = json.loads((tmp_path / "o" / "result.json").read_text())["network"]
    assert [flow["bytes"] for flow in stored["flows"]] == [1 << 20, 1 << 19]
    shown = page_data((tmp_path / "page.html").read_text())["network"]
    assert (shown["flows"], shown["ports"]) == (stored["flows"], stored["ports"])
    assert max(rate for _, rate in shown["timeline"]["rates"]["culprit to slow"]) == 25e9


@pytest.mark.parametrize("network", [None, {"rate": "10G"}])
def test_perftest_says_when_its_rate_means_nothing(network):
    nodes = {
        "server": {"program": "perftest", "args": {"listen": True}},
        "client": {"program": "perftest", "args": {"connect": "server", "iterations": 20}},
    }
    done = passing({"nodes": nodes, "capture": False} | ({"network": network} if network else {}))
    said = "\n".join(event["text"] for event in done.trace.events("output"))
    assert ("means nothing" in said) == (network is None)
    assert (9 < done.result.nodes["client"].result[0]["gbit_per_s"] < 10) == bool(network)


def test_explore_loses_each_packet_but_no_pause_frame(tmp_path):
    tight = {"pfc": True, "buffer": "50k", "latency": "100ns", "rate": "10G"}
    document = incast(2, "8k", tight, capture=True, mtu=2048)
    plain = passing(document).trace
    assert plain.count("pause") > 0
    found = explore(build_scenario("test", document, tmp_path))
    assert found.ok and found.runs > plain.count() - plain.count("pause")


def test_pause_frames_are_not_counted_as_rdma_packets(tmp_path):
    passing(incast(2, network=PFC, capture=True), out=tmp_path)
    report, trace = explain(tmp_path), tmp_path / "trace.pcapng"
    rdma, pauses = (len(tshark(trace, "frame.number", where=one)) for one in ("infiniband", "macc"))
    assert f"{rdma:,} RDMA packets, {pauses} pause frames, " in repr(report)


def test_what_follows_a_stall_is_logged_at_the_stall():
    done = passing(load_scenario("pfc-deadlock").document)
    assert done.trace.events()[-1]["time_ns"] == done.result.duration_ns + 1 < 10**9


@pytest.mark.slow
def test_perftest_measures_the_goodput_that_the_network_gave():
    """It times itself by the cycle counter, whose rate it finds in a long loop over a clock."""
    line = stock("ib_write_bw -x 0 -s 65536 -n 20 -F --output=bandwidth --report_gbits")
    nodes = {"server": {"command": line}, "client": {"command": f"{line} {{server}}"}}
    done = passing({"nodes": nodes, "network": {"rate": "25G"}})
    (flow,) = done.result.network.flows
    assert float(done.trace.output("client")) * 1e9 == pytest.approx(flow.goodput_bps, rel=0.005)
