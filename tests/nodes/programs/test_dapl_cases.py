"""The historic DAPL cases: each scenario depends on its one option."""

import pytest

from nodes.lab.scenario.model import load_scenario
from nodes.lab.scenario.run import run_scenario
from tests.nodes.programs.running import pair, results, run_nodes
from tests.support.pairs import FABRICS

FLIPS = [
    ("dapl-lost-req-before", "finite.args.connect_policy=resend"),
    ("dapl-lost-req-before", "patient.args.connect_policy=resend"),
    ("dapl-lost-req-after", "finite.args.connect_policy=single-req"),
    ("dapl-lost-req-after", "patient.args.connect_policy=single-req"),
    ("dapltest-iwarp-before", "client.args.order=client-first"),
    ("dapltest-iwarp-on-the-wire", "client.args.order=client-first"),
    ("dapltest-iwarp-after", "client.args.order=at-once"),
    ("dapl-teardown-before", "server.args.listener_removal=work-queue"),
    ("dapl-teardown-after", "server.args.listener_removal=in-callback"),
    ("dapl-unreachable", "client.args.lookup_retries=4"),
]


def run(name, *sets, **options):
    return run_scenario(load_scenario(name, virtual=True, sets=sets, **options))


@pytest.mark.parametrize(("name", "flip"), FLIPS)
def test_flipping_the_option_fails_the_expectations(name, flip):
    assert run(name).result.problems == []
    assert not all(expectation.ok for expectation in run(name, f"nodes.{flip}").result.expectations)


@pytest.mark.parametrize("fabric", FABRICS)
def test_the_deadlock_names_who_waits_for_what(fabric):
    (deadlock,) = run("dapl-teardown-before", fabric=fabric).trace.events("deadlock")
    assert "cm_id 1 waits for the CONNECT_REQUEST callback of cm_id 2" in deadlock["why"]


@pytest.mark.parametrize("fabric", FABRICS)
def test_a_host_whose_cm_hangs_is_still_found(fabric):
    late = ["nodes.client.start=40s", "nodes.client.args.timeout=10s"]
    first = ["nodes.first.program=dapl-ping", "nodes.first.args.connect=server"]
    trace = run("dapl-teardown-before", *late, *first, fabric=fabric).trace
    assert trace.events("deadlock")[0]["time_ns"] < 1e9
    assert trace.events("ADDR_RESOLVED", node="client")
    assert trace.events("DAT_CONNECTION_EVENT_TIMED_OUT", node="client")


def test_a_lost_req_hangs_the_old_policy():
    result = run("dapl-single-req", faults=["drop cm.req nth=1"]).result
    assert "time_limit" in result.problems[0]


@pytest.mark.parametrize("fabric", FABRICS)
def test_the_new_policy_survives_each_single_loss(fabric):
    cure = "nodes.client.args.connect_policy=resend"
    clean = run("dapl-single-req", cure, fabric=fabric).trace
    for sender in sorted(set(clean.names.values())):
        for nth in range(1, clean.count(sender=sender) + 1):
            rule = f"drop * from={sender} nth={nth}"
            assert run("dapl-single-req", cure, fabric=fabric, faults=[rule]).result.problems == []


@pytest.mark.parametrize("fabric", FABRICS)
@pytest.mark.parametrize("close", ["graceful", "abrupt", "free"])
def test_the_fixes_are_the_defaults(fabric, close):
    nodes = pair("dapl-ping", {"rsp": True}, {"close": close})
    done = run_nodes(nodes, fabric=fabric, faults=["drop cm.req,mpa.request nth=1"])
    assert results(done) == (None, None)
    assert done.result.duration_ns < 5e9
