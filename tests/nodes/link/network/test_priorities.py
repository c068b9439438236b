"""Priorities, the victims of pauses, and the watchdog."""

import pytest

from nodes.base.config import merge
from nodes.lab import load_scenario, run_scenario
from tests.nodes.link.network.test_switch import assert_conserved
from tests.support.networks import flow_of, incast, port, report, total, transfers
from tests.support.runs import passing
from tests.support.tools import tshark


def bundled(name, *sets, out=None):
    return run_scenario(load_scenario(name, sets=["expect=[]", *sets]), out)


def test_a_victim_and_its_culprit_are_named():
    network = bundled("pfc-victim").result.network
    (victim,) = network.victims
    assert (victim.sender, str(victim.culprit)) == ("victim", "culprit to slow")
    assert (victim.held_at, victim.congested) == (("left", "right"), ("right", "slow"))
    flow = flow_of(network, "victim")
    lost = flow.completion_ns * (1 - 1 / flow.slowdown)
    assert flow.slowdown > 4 and lost * 0.9 < victim.paused_ns < flow.completion_ns


def test_those_who_fill_a_port_are_no_victims():
    network = report(incast(4, network={"pfc": True, "buffer": "512k"}))
    assert total(network, "paused_ns") and network.victims == []


@pytest.mark.parametrize("lossless", ["[3]", "[3, 5]"])
def test_a_flow_in_another_priority_keeps_its_rate(lossless, tmp_path):
    sets = f"network.lossless={lossless}", "network.buffer=1M", "nodes.victim.cm.tos=160"
    network = bundled("pfc-victim", *sets, out=tmp_path).result.network
    culprit, other = flow_of(network, "culprit"), flow_of(network, "victim")
    assert (culprit.priority, other.priority) == (3, 5)
    assert port(network, "left", "right").paused_ns > culprit.completion_ns / 2
    assert other.slowdown < 1.02 and network.victims == [] and not total(network, "drops")
    paused = tshark(tmp_path / "trace.pcapng", "macc.cbfc.enbv", where="macc")
    assert set(paused) == {("0x0008",)}


def test_only_the_lossless_priorities_are_protected():
    def drops(lossless):
        network = report(
            incast(4, network={"lossless": lossless, "buffer": "400k"}, cm={"tos": 32})
        )
        assert_conserved(network)
        return total(network, "drops")

    assert drops([3]) > drops([1]) == 0


def test_priorities_share_a_link_equally_whatever_their_flows_and_frames():
    document = transfers({"a": "r", "b": "r", "c": "r"}, {}, {"size": "1M"})
    own = {"cm": {"tos": 32}, "mtu": 1024, "args": {"size": "256k"}}
    network = report(merge(document, {"nodes": {"c": own}}))
    assert flow_of(network, "c").slowdown == pytest.approx(1.85, abs=0.15)


def test_the_watchdog_breaks_a_deadlock():
    done = bundled("pfc-deadlock", "network.pfc_watchdog=200us", "capture=false")
    network = done.result.network
    assert done.result.ok and len(done.trace.events("verified")) == 5
    assert done.trace.events("pfc-deadlock") and network.deadlock == []
    assert total(network, "watchdog_trips") == len(done.trace.events("pfc-watchdog")) > 0


def test_the_watchdog_leaves_short_pauses_alone():
    network = report(incast(4, network={"pfc": True, "buffer": "512k", "pfc_watchdog": "200us"}))
    assert total(network, "paused_ns") and not total(network, "drops")


def test_the_watchdog_shields_others_from_a_node_that_hangs():
    def victim(**network):
        links = [["a", "b"], ["x", "a"], ["v", "a"], ["hung", "b"], ["idle", "b"]]
        network |= {"switches": ["a", "b"], "links": links, "pfc": True, "buffer": "1M"}
        faults = ["pause hung at=100us for=5ms"]
        document = transfers({"x": "hung", "v": "idle"}, network, {"size": "2M"}, faults=faults)
        late = {"nodes": {"v": {"args": {"at": "400us", "size": "64k"}}}}
        return flow_of(passing(merge(document, late)).result.network, "v").completion_ns

    assert victim() > 4_500_000 and victim(pfc_watchdog="400us") < 400_000
