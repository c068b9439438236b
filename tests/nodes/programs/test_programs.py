"""What holds for every program: any fabric, lost packets, and no trust in what arrives."""

from itertools import combinations

import pytest

from nodes.base.errors import InputError
from tests.nodes.programs.running import pair, results, run_nodes

PROGRAMS = {
    "rping": (pair("rping", count=1, size=16), {"pings": 1}),
    "ucmatose": (pair("ucmatose", count=2), {"connections": 1, "messages": 2}),
    "udaddy": (pair("udaddy", count=2), {"connections": 1, "messages": 2}),
    "rc-pingpong": (pair("rc-pingpong", count=2, size=64), {"exchanges": 2}),
    "peer": (
        pair("peer", {"verify": True}, {"op": "send", "count": 2}, size=2048),
        {"operations": 2, "changed": 0},
    ),
}
MANUAL_OR_UD = ("udaddy", "rc-pingpong", "peer")


@pytest.mark.parametrize("fabric", ["roce", "ib", "iwarp"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_runs_on_every_fabric_that_has_its_verbs(name, fabric):
    nodes, wanted = PROGRAMS[name]
    run = run_nodes(nodes, fabric=fabric)
    if fabric == "iwarp" and name in MANUAL_OR_UD:
        assert "iwarp" in run.result.problems[0].lower()
    else:
        assert results(run)[1] == wanted


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_runs_over_ipv6(name):
    nodes, wanted = PROGRAMS[name]
    assert results(run_nodes(nodes, ipv6=True))[1] == wanted


@pytest.mark.parametrize("losses", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_survives_any_lost_packets(name, losses):
    nodes, wanted = PROGRAMS[name]
    clean = run_nodes(nodes).trace
    # A second loss may also hit a packet that only the first one caused.
    packets = [(n, nth + 1) for n in nodes for nth in range(clean.count("*", n) + losses - 1)]
    tried = 0
    for lost in combinations(packets, losses):
        rules = [
            {"action": "drop", "from": sender, "nth": numbers}
            for sender in nodes
            if (numbers := [nth for who, nth in lost if who == sender])
        ]
        run = run_nodes(nodes, faults=rules)
        if sum(fault.fired for fault in run.result.faults) == losses:
            assert results(run)[1] == wanted, lost
            tried += 1
    assert tried >= clean.count()


@pytest.mark.parametrize("culprit", ["server", "client"])
@pytest.mark.parametrize("name", ["ucmatose", "udaddy", "rc-pingpong"])
def test_it_notices_data_that_changed_under_a_good_icrc(name, culprit):
    nodes, _ = PROGRAMS[name]
    run = run_nodes(nodes | {culprit: nodes[culprit] | {"hook": "garble"}})
    victim = "client" if culprit == "server" else "server"
    assert run.result.nodes[victim].error.startswith("DataMismatch")


def test_ucmatose_with_many_connections_and_long_queues():
    run = run_nodes(pair("ucmatose", connections=3, count=300, size=1))
    assert results(run) == ({"connections": 3, "messages": 900},) * 2


def test_ucmatose_with_no_messages_only_connects():
    run = run_nodes(pair("ucmatose", count=0))
    assert results(run)[1] == {"connections": 1, "messages": 0}
    assert (run.trace.count("cm.rtu"), run.trace.count("rc.*")) == (1, 0)


def test_an_ucmatose_client_whose_replies_never_arrive_fails():
    run = run_nodes(pair("ucmatose"), faults="drop rc.send from=client")
    assert run.result.nodes["client"].cause == {"event": "completion", "status": 12}


def test_udaddy_gives_up_on_a_server_that_it_never_hears():
    run = run_nodes(pair("udaddy", count=2), faults="drop ud.* from=server")
    assert "2 datagrams went unanswered 8 times" in run.result.nodes["client"].error
    assert run.trace.count("ud.send", "client") == 16


def test_udaddy_refuses_a_datagram_beyond_the_mtu():
    result = run_nodes(pair("udaddy", size=1025), settings={"mtu": 1024}).result
    assert result.exit_status == 2
    assert "exceeds the MTU of 1024" in result.problems[0]


def test_rc_pingpong_names_the_failed_send_rather_than_the_flush_it_causes():
    run = run_nodes(pair("rc-pingpong"), faults="drop rc.*")
    assert run.result.nodes["client"].cause == {"event": "completion", "status": 12}


def test_an_rping_server_with_a_count_outlives_a_client_whose_dreq_never_comes():
    run = run_nodes(pair("rping", count=2), faults="drop cm.dreq from=client")
    assert results(run)[0] == {"pings": 2}


def test_an_endless_rping_server_outlives_a_client_that_dies_in_mid_ping():
    nodes = pair("rping", {"clients": 0})
    nodes["next"] = nodes["client"] | {"start": "10s"}
    run = run_nodes(nodes, faults="kill client on=rc.read.request")
    assert (run.result.problems, run.result.nodes["next"].result) == ([], {"pings": 3})
    assert "RETRY_EXC_ERR" in run.trace.events("output", "server")[0]["text"]


@pytest.mark.parametrize(
    ("nodes", "complaint"),
    [
        (pair("ucmatose", server={"connect": "client"}), "either listen or connect"),
        (pair("rc-pingpong", mtu=1500), "mtu must be one of"),
        (pair("udaddy", timeout=0), "timeout"),
        (pair("errors"), "'path' is missing"),
        (pair("peer", size=4097), "exceeds the region's length of 4096"),
        (pair("peer", op="read", size=9, remote_length=8), "exceeds the remote_length of 8"),
        (pair("peer", remote_mtu=1500), "remote_mtu must be one of"),
        (pair("peer", va=(1 << 64) - 1), "does not fit"),
        (pair("peer", op="read", imm=1), "imm goes with"),
        (pair("peer", op="read", uc=True), "UC has no read"),
        (pair("peer", load="x", fill="zeros"), "not both"),
    ],
)
def test_bad_arguments_are_refused_before_any_node_starts(nodes, complaint):
    with pytest.raises(InputError, match=complaint):
        run_nodes(nodes)
