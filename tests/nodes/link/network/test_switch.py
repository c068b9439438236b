"""Buffers, ECN and PFC, and what the captures show of them."""

from collections import Counter
from random import Random

import pytest

from nodes.base.errors import InputError
from nodes.lab import load_scenario, run_scenario
from tests.support.networks import ROCE_OVERHEAD, incast, last_done, port, report, total
from tests.support.runs import passing
from tests.support.tools import tshark
from wire.analysis import explain


def assert_conserved(network):
    """At every switch, and on every link."""
    balance = Counter()
    for one in network.ports:
        if one.device.startswith(("switch", "leaf", "spine")):
            balance[one.device] += (
                one.rx_bytes - one.tx_bytes - one.dropped_bytes - one.queued_bytes
            )
        assert one.tx_bytes == port(network, one.peer, one.device).rx_bytes
    assert set(balance.values()) == {0}


@pytest.mark.parametrize("fabric", ["roce", "ib", "iwarp"])
def test_a_full_buffer_drops_and_the_trace_says_so(fabric):
    done = passing(incast(4, "256k", {"buffer": "100k"}, fabric=fabric, capture=True))
    network = done.result.network
    out = port(network, "switch", "receiver")
    assert out.drops == total(network, "drops") == len(done.trace.events("dropped")) > 0
    assert 90_000 < out.peak_queue_bytes <= 102_400
    assert_conserved(network)
    lost = [packet.comment for packet in done.trace.packets() if packet.fate]
    assert lost == ["dropped: the buffer was full at the port from switch to receiver"] * out.drops
    assert len(done.trace.events("verified")) == 4


def random_network(seed):
    rng = Random(seed)
    network = {
        "rate": rng.choice(["10G", "56G", "400G"]),
        "latency": rng.choice(["0ns", "300ns", "4us"]),
        "pfc": True,
        "links": [{"between": ["receiver", "leaf1"], "rate": rng.choice(["3G", "40G"])}],
        "topology": "leaf-spine",
        "leaves": rng.randint(1, 3),
    }
    if rng.random() < 0.5:
        network["receivers"] = {"receiver": {"rate": "2G"}}
    fabric = rng.choice(["roce", "roce", "ib", "iwarp"])
    top = {"fabric": fabric, "mtu": rng.choice([1024, 4096]), "seed": seed}
    return rng.randint(2, 5), network, top


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 40))]
)
def test_pfc_loses_nothing_in_the_smallest_buffer_that_is_accepted(seed):
    senders, network, top = random_network(seed)
    size = 16 << 10
    while True:
        document = incast(senders, "256k", network | {"buffer": size}, {"ack_timeout": 18}, **top)
        try:
            done = passing(document)
            break
        except InputError as error:
            assert "headroom" in str(error)
            size += size // 16
    assert total(done.result.network, "drops") == 0
    assert len(done.trace.events("verified")) == senders
    assert not done.trace.events("retry")
    assert_conserved(done.result.network)


def test_pfc_keeps_the_bottleneck_full_and_shares_it_evenly():
    network = report(incast(4, "1M", {"pfc": True, "buffer": "1M"}))
    assert last_done(network) == pytest.approx(1024 * (4096 + ROCE_OVERHEAD) * 0.08, rel=0.02)
    assert min(flow.completion_ns for flow in network.flows) > 0.9 * last_done(network)
    # Each of four ports holds an eighth of what is free, which is a twelfth of the shared part.
    shared = (1 << 20) - 5 * 38_000
    assert shared / 3 < port(network, "switch", "receiver").peak_queue_bytes < shared / 3 + 152_000


def test_a_paused_node_pauses_its_switch_or_else_drops():
    def paused(pfc):
        faults = ["pause receiver at=101us for=500us"]
        return report(incast(1, "2M", {"pfc": pfc}, faults=faults))

    assert port(paused(False), "receiver", "switch").drops > 0
    lossless = paused(True)
    assert total(lossless, "drops") == 0
    assert port(lossless, "switch", "receiver").paused_ns > 400_000


@pytest.mark.parametrize(
    ("kmin", "kmax", "pmax", "share"),
    [
        ("4M", "8M", 1, 0),
        (0, 0, 0, 1),
        (0, "1M", 0.5, 0.25 * 1086 / 1024),
        ("512k", "512k", 0, 0.53),
    ],
)
def test_marks_follow_the_queues_depth(kmin, kmax, pmax, share):
    """Two senders fill the queue evenly to 1,086 KiB, and it empties as evenly."""
    ecn = {"kmin": kmin, "kmax": kmax, "pmax": pmax}
    out = port(report(incast(2, "1M", {"ecn": ecn}, mtu=1024)), "switch", "receiver")
    assert out.peak_queue_bytes == pytest.approx(1086 * 1024, rel=0.01)
    assert out.marks / 2048 == pytest.approx(share, abs=0.05)


@pytest.mark.parametrize(("rate", "share"), [("100Gbps", 0), ("10Gbps", 0.43), ("1Gbps", 0.94)])
def test_the_usual_thresholds_follow_the_links_rate(rate, share):
    """The queue grows evenly to 260 KiB. At 10 Gbit/s, kmin is 40 kB and kmax 160 kB."""
    out = port(report(incast(2, "256k", {"ecn": True, "rate": rate})), "switch", "receiver")
    assert out.marks / 128 == pytest.approx(share, abs=0.07)


@pytest.mark.parametrize("ipv6", [False, True])
def test_tshark_and_explain_see_marks_cnps_and_pauses(tmp_path, ipv6):
    network = {"pfc": True, "buffer": "400k", "ecn": {"kmin": "10k", "kmax": "40k"}}
    document = incast(3, "256k", network, capture=True, congestion="dcqcn", ipv6=ipv6)
    result = passing(document, out=tmp_path).result
    ip = "ipv6.tclass" if ipv6 else "ip.dsfield"
    fields = f"{ip}.ecn", f"{ip}.dscp", "infiniband.bth.opcode", "macc.cbfc.pause_time.c3"
    checks = "eth.src", "ip.checksum.status", "_ws.malformed"
    options = ["-o", "ip.check_checksum:TRUE"]
    frames = tshark(tmp_path / "trace.pcapng", *fields, *checks, options=options)
    assert {tuple(frame[5:]) for frame in frames} <= {("1", ""), ("", "")}
    marks = total(result.network, "marks")
    assert Counter(frame[0] for frame in frames)["3"] == marks > 0
    cnps = [tuple(frame[:2]) for frame in frames if frame[2] == "129"]
    heard = sum(node.counters.get("rx_cnps", 0) for node in result.nodes.values())
    assert cnps == [("0", "48")] * heard and heard > 0
    pauses = Counter(frame[4] for frame in frames if frame[3] == "65535")
    assert pauses == {one.mac: one.pauses_sent for one in result.network.ports if one.pauses_sent}
    assert Counter(frame[4] for frame in frames if frame[3] == "0") == pauses != {}
    found = explain(tmp_path / "trace.pcapng")
    assert {"congestion", "pfc-pause"} <= set(found.codes) and not found.errors
    # A sender saw its packets before they were marked, and the receiver after.
    assert len(tshark(tmp_path / "receiver.pcapng", fields[0], where=f"{ip}.ecn == 3")) == marks
    own = tshark(tmp_path / "sender1.pcapng", fields[0], fields[3])
    assert {frame[0] for frame in own} == {"2", "0", ""} and "65535" in {frame[1] for frame in own}


def test_the_stall_report_names_a_pfc_deadlock():
    result = run_scenario(load_scenario("pfc-deadlock", sets=["expect=[]"])).result
    assert result.network.deadlock == ["s1", "s2", "s3", "s4", "s5"]
    assert "stalled" in result.problems[0]
    assert "PFC deadlock holds the cycle s1 -> s2 -> s3 -> s4 -> s5 -> s1" in result.problems[0]


def test_the_same_ring_without_pfc_does_not_deadlock():
    sets = ["expect=[]", "network.pfc=false", "network.buffer=2M", "capture=false"]
    result = run_scenario(load_scenario("pfc-deadlock", sets=sets)).result
    assert (result.problems, result.network.deadlock) == ([], [])


def test_a_long_pause_that_ends_is_no_deadlock():
    sets = ["expect=[]", "capture=false"]
    scenario = load_scenario("pfc-victim", sets=sets, faults=["pause slow at=100us for=40ms"])
    result = run_scenario(scenario).result
    assert (result.problems, result.network.deadlock) == ([], [])
    assert port(result.network, "left", "right").paused_ns > 39e6


def test_the_victim_is_fast_without_the_slow_receiver():
    sets = ["network.receivers.slow.rate=25Gbps", "expect=[]", "capture=false"]
    flows = run_scenario(load_scenario("pfc-victim", sets=sets)).result.network.flows
    assert flows[-1].sender == "victim" and flows[-1].goodput_bps > 23e9
