"""The error paths, and what only virtual time can pin of the failure scenarios."""

from itertools import pairwise

import pytest

from nodes.lab.scenario.model import load_scenario
from nodes.lab.scenario.run import run_scenario
from tests.nodes.programs.running import pair, results, run_nodes


@pytest.mark.parametrize("fabric", ["roce", "ib"])
@pytest.mark.parametrize(
    ("path", "sent", "received", "changed"),
    [
        ("rnr", 13, [], 0),
        ("bad-rkey", 10, [5, 5], 0),
        ("too-long", 9, [1, 5], 0),
        ("no-ack", 0, [0, 5], 31),  # with no rule to lose it, the SEND arrives
    ],
)
def test_each_side_reports_its_completions(fabric, path, sent, received, changed):
    run = run_nodes(pair("errors", path=path), fabric=fabric)
    assert results(run) == ({"recv": received, "changed": changed}, {"send": [sent]})


@pytest.mark.parametrize(("fabric", "status"), [("roce", 28), ("ib", 28), ("iwarp", -104)])
def test_a_reject_carries_its_private_data(fabric, status):
    _, told = results(run_nodes(pair("errors", path="reject"), fabric=fabric))
    assert told == {"event": "REJECTED", "status": status, "private_data": "busy"}


@pytest.mark.parametrize(
    ("scenario", "packet", "gaps"),
    [
        ("unreachable", "cm.req", [4.608] * 15),
        ("lost-drep-once", "cm.dreq", [1.536]),
        ("lost-rtu", "cm.rep", [1.024]),
        ("rnr-stall", "rc.send", [0.65536]),
        ("rnr-no-retry", "rc.send", []),
        ("retry-exceeded", "rc.send", [0, 0, 0.53687] * 3 + [0, 0]),
        ("backlog-overflow", "cm.req", [0, 2.56]),
    ],
)
def test_a_scenarios_retries_keep_linuxs_time(scenario, packet, gaps):
    trace = run_scenario(load_scenario(scenario, virtual=True)).trace
    times = [sent.time_ns for sent in trace.packets(packet)]
    assert [(b - a) / 1e9 for a, b in pairwise(times)] == pytest.approx(gaps, abs=1e-4)


@pytest.mark.parametrize(
    ("scenario", "cure"),
    [
        ("no-listener", "nodes.server.args.port=7174"),
        ("backlog-overflow", "nodes.server.args.backlog=2"),
        ("rnr-stall", "nodes.server.cm.min_rnr_timer=12"),
        ("rnr-no-retry", "nodes.server.args.rnr_retry=1"),
        ("psn-mismatch", "nodes.client.args.psn=100"),
        ("psn-behind", "nodes.client.args.psn=100"),
        ("bad-rkey", "nodes.client.args.rkey=0x600d00"),
    ],
)
def test_a_failure_that_no_rule_causes_goes_with_its_cause(scenario, cure):
    result = run_scenario(load_scenario(scenario, virtual=True, sets=[cure])).result
    assert {node.outcome for node in result.nodes.values()} == {"ok"}
    assert not all(expectation.ok for expectation in result.expectations)
