"""Links and switches that fail, and the routes that avoid them."""

import math
from functools import partial
from itertools import permutations
from pathlib import Path

import pytest
import trio

from nodes.base.errors import InputError
from nodes.lab import open_lab, run_virtually
from nodes.lab.scenario.model import build_scenario
from nodes.programs import transfer
from tests.nodes.link.network.test_switch import assert_conserved
from tests.support.commands import stock
from tests.support.networks import flow_of, incast, port, total, transfers
from tests.support.runs import passing, pings, run
from tests.support.tools import tshark
from wire.analysis import explain

US, SIZE = 1000, 1 << 17
LEAVES = {"topology": "leaf-spine", "rate": "25G"}
CHAIN = {"switches": ["a", "b-1"], "links": [["a", "b-1"], ["x", "a"], ["y", "b-1"]], "rate": "10G"}


def across(*faults, **top):
    return transfers({"x": "y"}, CHAIN, faults=faults, **top)


async def all_to_all(network, out):
    async with open_lab(network=network) as lab:
        nodes = lab.add_nodes("a", "b", "c", "d")
        for node in nodes:
            lab.start(node, transfer.main, listen=True)
        lab.fault("kill spine1 at=150us")
        args = {"size": SIZE, "at": 100e-6, "ack_timeout": 6}
        async with trio.open_nursery() as nursery:
            for node, peer in permutations(nodes, 2):
                nursery.start_soon(partial(transfer.main, node, connect=peer.name, **args))
        await trio.sleep(0.001)
        assert len(lab.trace.events("verified")) == 12 and not lab.unfired()
        lab.save(out)
        return lab.network_report(), [e for e in lab.trace.events("retry") if e["layer"] == "qp"]


@pytest.mark.parametrize("reroute", [20 * US, 150 * US, 700 * US])
def test_a_spine_dies_under_an_all_to_all(tmp_path, reroute):
    table = LEAVES | {"reroute": f"{reroute}ns"}
    network, retries = run_virtually(partial(all_to_all, table, tmp_path), seed=1)
    healthy, timeout = 3 * SIZE * 8 / 25 + 20 * US, 4096 << 6  # each link carries three flows
    # A flow that is still sending when its route changes gets a NAK. For any other, each timeout
    # before the change sends into the dead spine again.
    timeouts = math.ceil(reroute / timeout) if 50 * US + reroute > healthy else 0
    stall, hit = timeouts * timeout or reroute, {(e["node"], e["qp"]) for e in retries}
    assert len(hit) > 1
    for flow in network.flows:
        causes = [e["cause"] for e in retries if (e["node"], e["qp"]) == (flow.sender, flow.qp)]
        if causes:
            assert causes == (["timeout"] * timeouts or ["sequence_nak"])
            assert stall + 50 * US < flow.completion_ns < stall + 100 * US + healthy
            assert flow.path[1] == "spine2"
        else:
            assert flow.completion_ns < healthy * 4 / 3  # four flows share the last spine
    (outage,) = network.outages
    assert (outage.name, outage.start_ns, outage.end_ns) == ("spine1", 150 * US, None)
    assert outage.drops == total(network, "drops") > 0
    texts = [finding.text for finding in explain(tmp_path).find("link-down")]
    assert any("the link leaf1-spine1 is down, with the switch spine1" in text for text in texts)


@pytest.mark.parametrize("fabric", ["roce", "ib", "iwarp"])
@pytest.mark.parametrize(
    "rules",
    [
        ["link-down a-b-1 at=150us for=1ms"],
        ["link-down b-1-a at=150us", "link-up a-b-1 at=1150us"],
        ["restart b-1 at=150us after=1ms"],
        ["link-down x-a at=150us for=1ms"],
    ],
)
def test_a_flow_outlasts_the_loss_of_its_only_way(rules, fabric):
    done = passing(across(*rules, fabric=fabric, capture=True))
    network = done.result.network
    (outage,) = network.outages
    assert (outage.start_ns, outage.end_ns) == (150 * US, 1150 * US)
    assert flow_of(network, "x").completion_ns > 1050 * US
    lost = [packet for packet in done.trace.packets() if packet.fate]
    assert len(lost) == outage.drops > 0 and all(" is down" in one.comment for one in lost)
    assert len(done.trace.events("verified")) == 1


def test_the_nodes_of_a_dead_switch_lose_their_ports():
    trace = passing(across("restart b-1 at=150us after=1ms")).trace
    events = [*trace.events("PORT_ERR"), *trace.events("PORT_ACTIVE")]
    assert [(event["node"], event["time_ns"]) for event in events] == [
        ("y", 150 * US),
        ("y", 1150 * US),
    ]


def test_a_link_is_up_only_when_every_rule_lets_it():
    rules = "link-down a-b-1 at=150us for=100us", "restart a at=200us after=5ms"
    assert flow_of(passing(across(*rules)).result.network, "x").completion_ns > 5000 * US


@pytest.mark.parametrize("rules", [("x", "x"), ("x", "x-a"), ("x-a", "x")])
@pytest.mark.parametrize(("lasts", "end"), [("20us", 250), ("100us", 300)])
def test_a_port_is_active_only_when_every_rule_lets_it(rules, lasts, end):
    first, second = (f"link-down {name}" for name in rules)
    trace = passing(across(f"{first} at=150us for=100us", f"{second} at=200us for={lasts}")).trace
    events = [*trace.events("PORT_ERR"), *trace.events("PORT_ACTIVE")]
    assert [event["time_ns"] for event in events] == [150 * US, end * US]


@pytest.mark.parametrize(("down", "up"), [("x", "x-a"), ("x-a", "x")])
def test_a_link_up_that_would_miss_its_link_down_is_refused(down, up):
    document = across(f"link-down {down} at=1us", f"link-up {up} at=2us")
    with pytest.raises(InputError, match=f"name the link as that does: {down}$"):
        build_scenario("test", document, Path())


@pytest.mark.parametrize("op", ["write", "read"])
def test_explain_gives_a_lost_frame_and_the_time_that_an_outage_cost(tmp_path, op):
    before = flow_of(passing(across(args={"op": op})).result.network, "x").completion_ns
    document = across("link-down a-b-1 at=150us for=80us", args={"op": op}, capture=True)
    done = passing(document, out=tmp_path)
    cost, report = flow_of(done.result.network, "x").completion_ns - before, explain(tmp_path)
    assert report.connections[0].stalled_ns == pytest.approx(cost, abs=10 * US)
    first = next(packet.number for packet in done.trace.packets() if packet.fate)
    assert report.find("link-down")[0].frames == [first]


def test_routes_return_to_a_link_that_has_come_back():
    document = transfers({"x": "y"}, LEAVES, {"size": "2M", "ack_timeout": 5})
    (spine,) = flow_of(passing(document).result.network, "x").path[1:2]
    done = passing(document | {"faults": [f"link-down leaf2-{spine} at=150us for=400us"]})
    changes = [(e["time_ns"], e["avoiding"]) for e in done.trace.events("rerouted")]
    assert changes == [(200 * US, [f"leaf2-{spine}"]), (600 * US, [])]
    network = done.result.network
    assert flow_of(network, "x").path[1] == spine
    assert min(port(network, "leaf1", one).tx_bytes for one in ("spine1", "spine2")) > 500_000
    assert_conserved(network)


@pytest.mark.parametrize("link", ["a-b-1", "x", "y-b-1"])
def test_a_slow_link_costs_the_time_that_it_loses(link):
    before = flow_of(passing(across()).result.network, "x").completion_ns
    network = passing(across(f"slow {link} rate=2.5G at=120us for=200us")).result.network
    assert flow_of(network, "x").completion_ns - before == pytest.approx(150 * US, abs=12 * US)
    assert (network.outages[0].state, total(network, "drops")) == ("slow", 0)


def test_a_packet_can_trigger_a_failure():
    done = passing(across("link-down a-b-1 on=rc.write nth=10 for=1ms"))
    crossed = port(done.result.network, "a", "b-1")
    assert crossed.drops == 64 - 11  # the eleventh was on the wire


@pytest.mark.parametrize("fabric", ["roce", "ib", "iwarp"])
@pytest.mark.parametrize(
    ("action", "fate"),
    [
        ("drop", "dropped"),
        ("corrupt", "corrupted"),
        ("duplicate", "duplicated"),
        ("delay by=20us", "delayed"),
        ("reorder", "reordered"),
    ],
)
def test_any_packet_rule_acts_over_a_link(action, fate, fabric):
    if (action, fabric) == ("corrupt", "iwarp"):
        done = run(across("corrupt rdmap.write over=a-b-1 nth=5", fabric=fabric))
        assert done.trace.events("terminate-sent")  # as MPA's CRC demands
        return
    kind = "rdmap.write" if fabric == "iwarp" else "rc.write"
    done = passing(across(f"{action} {kind} over=b-1-a nth=5", fabric=fabric, capture=True))
    (harmed,) = [packet for packet in done.trace.packets() if packet.fate]
    assert harmed.fate == fate and harmed.number == list(done.trace.packets(kind))[4].number
    assert len(done.trace.events("verified")) == done.result.faults[0].fired == 1
    assert port(done.result.network, "b-1", "a").drops == (fate == "dropped")
    if fabric != "iwarp":
        (qp,) = done.result.nodes["y"].qps
        noticed = "duplicate_requests" if fate == "duplicated" else "sequence_naks_sent"
        assert qp["counters"][noticed] >= 1


def test_a_rule_over_a_link_spares_the_flows_that_go_another_way():
    document = transfers({"x": "y"}, LEAVES)
    used = flow_of(passing(document).result.network, "x").path[1]
    other = "spine1" if used == "spine2" else "spine2"
    rules = [f"drop rc.write over=leaf1-{spine} psn=7 times=1" for spine in (used, other)]
    assert [fault.fired for fault in run(document | {"faults": rules}).result.faults] == [1, 0]


async def test_a_test_heals_a_link(autojump_clock):
    async with open_lab(network=CHAIN) as lab:
        x, y = lab.add_nodes("x", "y")
        rule = lab.fault("link-down x-a at=0s")
        assert (x.device.port_active, lab.fired(rule)) == (False, 1)
        x = await lab.restart(x)
        assert not x.device.port_active
        lab.heal()
        lab.start(y, transfer.main, listen=True)
        assert (await transfer.main(x, connect="y", size=1000))["messages"] == 1


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("link-down a-c at=1us", "unknown node or link 'a-c'"),
        ("link-down y-a at=1us", "unknown node or link"),
        ("kill b-2 at=1us", "unknown node or switch 'b-2'.*b-1"),
        ("kill a-b-1 at=1us", "a-b-1 is a link, which takes link-down, link-up, slow"),
        ("pause a at=1us", "a is a switch, which takes kill, restart"),
        ("restart a", "needs at=TIME"),
        ("drop * over=a", "unknown link 'a'"),
        ("slow a-b-1 at=1us", "slow needs rate="),
        ("slow a-b-1 rate=11G at=1us", "above the link's own 10Gbps"),
        ("link-down a-b-1 rate=1G at=1us", "rate= goes with slow"),
    ],
)
def test_a_bad_rule_is_refused_with_the_cause(rule, cause):
    with pytest.raises(InputError, match=cause):
        build_scenario("test", across(rule), Path())


@pytest.mark.parametrize("rule", ["drop * over=client-server", "slow client rate=1G at=1us"])
def test_these_rules_need_a_network(rule):
    with pytest.raises(InputError, match=r"needs a \[network\] table"):
        build_scenario("test", pings(rule), Path())


@pytest.mark.parametrize("rule", ["sender1", "sender1-switch"])
def test_a_nodes_dead_link_is_an_outage_however_it_is_named(tmp_path, rule):
    faults = [f"link-down {rule} at=110us for=50us"]
    done = passing(incast(faults=faults, capture=True), out=tmp_path)
    (outage,) = done.result.network.outages
    assert (outage.name, outage.start_ns, outage.end_ns) == ("sender1-switch", 110_000, 160_000)
    lost = tshark(tmp_path / "trace.pcapng", "frame.number", where='frame.comment ~ "is down"')
    assert outage.drops == len(lost) > 0
    assert {one.details["link"] for one in explain(tmp_path).find("link-down")} == {outage.name}


def test_explain_begins_with_the_buffer_that_overflowed(tmp_path):
    done = passing(incast(3, network={"buffer": "128k"}, capture=True), out=tmp_path)
    first = explain(tmp_path).findings[0]
    assert first.code == "buffer-overflow" and "from switch to receiver" in first.text
    assert first.count == total(done.result.network, "drops")


def test_a_run_that_a_hop_limit_fails_says_so():
    line = "ibv_rc_pingpong -g 0 -n 1"
    nodes = {"server": {"command": stock(line)}, "client": {"command": f"{line} {{server}}"}}
    first = run({"nodes": nodes, "network": {"topology": "leaf-spine"}}).result.problems[0]
    assert "its hop limit ran out at leaf2: it was 1, and the path needs 4. Raise grh" in first
