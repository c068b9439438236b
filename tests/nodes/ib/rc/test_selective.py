"""Selective repeat: only what is lost is sent again."""

import pytest

from nodes.base.config import merge
from tests.support.networks import ROCE_OVERHEAD, incast
from tests.support.runs import CLOCKS, passing, pings
from tests.support.tools import tshark
from wire.analysis import explain

SELECTIVE = "selective-repeat"


def places(*faults, packets=5, kind="rc.write", out=None, **top):
    """The packets of one message as they were sent, by their places in it."""
    client = {"args": {"count": 1, "size": packets * 256}}
    settings = {"mtu": 256, "retransmission": SELECTIVE, "cm": {"starting_psn": 0xFFFFF6}}
    document = merge(pings(*faults, client=client, settings=settings), top)
    sent = list(passing(document, out=out).trace.packets(kind))
    return [(packet.psn - sent[0].psn) % (1 << 24) for packet in sent]


@pytest.mark.parametrize(
    ("faults", "again"),
    [
        (["drop rc.write nth=3"], [2]),
        (["drop rc.write nth=1,4"], [0, 3]),
        (["drop rc.write nth=2,5"], [1, 4]),  # nothing follows the last, so it takes a timeout
        (["drop rc.write nth=2,6"], [1, 1]),
        (["drop rc.write nth=2", "drop rc.nak nth=1"], [1, 2]),
    ],
)
def test_only_what_is_missing_is_sent_again(faults, again):
    assert places(*faults) == [0, 1, 2, 3, 4, *again]


@pytest.mark.parametrize(("lost", "again"), [("3", [2]), ("1,2,4", [0, 1, 3])])
def test_only_the_missing_responses_of_a_read_are_sent_again(lost, again):
    kind = "rc.read.response"
    assert places(f"drop {kind} nth={lost}", kind=kind, network={}) == [0, 1, 2, 3, 4, *again]


@pytest.mark.parametrize("old", ["server", "client"])
def test_a_read_goes_back_with_an_older_peer(old):
    kind, nodes = "rc.read.response", {old: {"retransmission": "go-back-n"}}
    assert places(f"drop {kind} nth=3", kind=kind, nodes=nodes) == [0, 1, 2, 3, 4, 2, 3, 4]


def test_each_early_packet_gets_a_nak_with_both_psns(tmp_path):
    places("drop rc.write nth=2", out=tmp_path)
    trace, fields = tmp_path / "trace.pcapng", ("infiniband.bth.psn", "infiniband.aeth.msn")
    naks = tshark(trace, *fields, where="infiniband.aeth.syndrome == 0x60 && infiniband.bth.a")
    assert [(int(early) - int(expected)) % (1 << 24) for expected, early in naks] == [1, 2, 3]


def test_a_packet_that_is_only_late_is_not_sent_again():
    late = "delay rc.write nth=2 by=15us"
    assert places(late) == [0, 1, 2, 3, 4, 1]
    assert places(late, selective_repeat={"reorder_window": "20us"}) == [0, 1, 2, 3, 4]


def sprayed(operations, *faults, out=None):
    """One of three spines is 5 us further away, which is well within the reorder window."""
    links = [{"between": ["leaf1", "spine2"], "latency": "6us"}]
    network = {"topology": "leaf-spine", "spines": 3, "routing": "spray", "links": links}
    args = {"connect": "server", "count": 60, "size": 9000, "window": 8, "operations": operations}
    nodes = {"client": {"args": args}, "server": {"args": {"listen": True}}}
    nodes = {name: node | {"program": "mixed-ops"} for name, node in nodes.items()}
    settings = {"mtu": 1024, "retransmission": SELECTIVE, "cm": {"ack_timeout": 7}}
    document = {"network": network | {"rate": "10G"}, "nodes": nodes, "faults": faults, **settings}
    return passing(document, out=out).result.nodes["client"].qp_counters


@pytest.mark.parametrize("operations", [["read"], ["read", "write"], ["fetch-add", "send"]])
def test_a_request_that_is_only_late_during_a_fetch_is_not_sent_again(tmp_path, operations):
    assert not sprayed(operations, out=tmp_path).get("retransmitted_psns")
    assert {one.severity for one in explain(tmp_path).findings} <= {"info"}


@pytest.mark.parametrize("kind", ["rc.read.request", "rc.write", "rc.atomic"])
def test_a_request_that_is_lost_during_a_fetch_needs_no_timeout(kind):
    counters = sprayed(["read", "write", "fetch-add"], f"drop {kind} nth=3")
    assert counters["retransmitted_psns"] and not counters.get("timeouts")


@pytest.mark.parametrize("old", ["server", "client"])
def test_with_an_older_peer_it_goes_back_once(old):
    nodes = {old: {"retransmission": "go-back-n"}}
    sent = places("drop rc.write nth=2", packets=12, nodes=nodes)
    assert sent == [*range(12), *range(1, 12)]


def test_a_window_of_one_round_trip_spares_a_small_buffer():
    """IRN's BDP-FC."""

    def drops(window):
        settings = {"retransmission": SELECTIVE, "selective_repeat": {"window": window}}
        network = passing(incast(4, network={"buffer": "256k"}, **settings)).result.network
        return sum(port.drops for port in network.ports), min(f.goodput_bps for f in network.flows)

    assert drops(16384)[0] > 0
    lost, slowest = drops(15)
    assert lost == 0 and slowest > 22e9


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("operations", [None, ["write", "send"]])
def test_every_byte_arrives_once_under_mixed_faults(clock, operations):
    args = {"connect": "server", "count": 150, "size": "6k", "window": 8}
    client = {
        "program": "mixed-ops",
        "args": args | ({"operations": operations} if operations else {}),
    }
    nodes = {"client": client, "server": {"program": "mixed-ops", "args": {"listen": True}}}
    faults = ["drop rc 3%", "duplicate rc 3%", "reorder rc 2% by=20us"]
    settings = {"mtu": 512, "retransmission": SELECTIVE, "cm": {"ack_timeout": 12}}
    result = passing({"nodes": nodes, "faults": faults, **settings}, clock).result
    assert result.nodes["server"].qps[0]["counters"]["selective_naks_sent"] > 10


def share_at_one_percent(retransmission, seed, out=None, op="write"):
    """Of the link's goodput, with 1% of all packets lost in both directions."""
    args = {"size": "1M", "messages": 4, "ack_timeout": 4, "op": op}
    top = {"mtu": 1024, "seed": seed, "faults": ["drop rc 1%"], "capture": bool(out)}
    document = incast(args=args, retransmission=retransmission, **top)
    (flow,) = passing(document, out=out).result.network.flows
    return flow.goodput_bps / (100e9 * 1024 / (1024 + ROCE_OVERHEAD))


@pytest.mark.slow
def test_at_one_percent_loss_it_keeps_the_link_and_go_back_n_follows_its_formula():
    p, frame_ns = 0.01, (1024 + ROCE_OVERHEAD) * 8 / 100
    # A loss costs the round trip of the packet after it. One in a hundred NAKs is lost, and as
    # many second tries, which a responder does not report: each of those costs a timeout.
    wasted = 1 + (4000 + 2 * frame_ns) / frame_ns + 2 * p * (4096 << 4) / frame_ns
    predicted = (1 - p) / (1 - p + p * wasted)
    seeds = range(1, 5)
    back = [share_at_one_percent("go-back-n", seed) for seed in seeds]
    selective = [share_at_one_percent(SELECTIVE, seed) for seed in seeds]
    assert sum(back) / len(back) == pytest.approx(predicted, rel=0.15)
    assert min(selective) >= 0.9
    assert min(share_at_one_percent(SELECTIVE, seed, op="read") for seed in (1, 2)) >= 0.9


@pytest.mark.parametrize("op", ["write", "read"])
def test_explain_accuses_neither_end(tmp_path, op):
    share_at_one_percent(SELECTIVE, 1, tmp_path, op)
    assert "repeated selectively" in explain(tmp_path).find("rc-retransmit")[0].text
    assert {one.code for one in explain(tmp_path).findings} - {"rc-sequence-nak"} == {
        "rc-retransmit"
    }


@pytest.mark.parametrize("kind", ["rc.write.last", "rc.read.request", "cm.rep"])
def test_two_answers_to_a_duplicated_packet_are_not_blamed_on_a_mirror(tmp_path, kind):
    passing(pings(f"duplicate {kind}", client={"args": {"size": "8k"}}, mtu=1024), out=tmp_path)
    assert "capture-duplicate" not in explain(tmp_path).codes
