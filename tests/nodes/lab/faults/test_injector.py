"""Faults of nodes, links and verbs."""

import errno

import pytest

from nodes.base.timers import MS, SECOND
from tests.support.runs import CLOCKS, passing, pings, run, write

both_clocks = pytest.mark.parametrize("clock", CLOCKS)
PATIENT = {"ack_timeout": 16, "response_timeout": 16}  # about 260 ms a try


def times(done, event, node=None):
    return [one["time_ns"] for one in done.trace.events(event, node)]


@both_clocks
@pytest.mark.parametrize(
    "rules",
    [
        ["link-down server at=0 for=600ms"],
        ["link-up server at=600ms", "link-down server at=0"],
        ["link-down server on=rc.read.request for=600ms"],
    ],
)
def test_a_link_goes_down_and_comes_back(clock, rules):
    done = passing(pings(*rules, cm=PATIENT), clock)
    (down,), (up,) = times(done, "PORT_ERR", "server"), times(done, "PORT_ACTIVE", "server")
    assert up - down == 600 * MS if clock == "virtual" else up >= 600 * MS
    drops = {event["why"] for event in done.trace.events("dropped")}
    if "on=" in rules[0]:
        assert drops == {"dropped: the link of server is down"}
    else:  # the client sends nothing until it has found the server
        assert not drops and times(done, "ADDR_RESOLVED")[0] >= 600 * MS


@both_clocks
def test_a_paused_node_loses_nothing_and_answers_late(clock):
    done = passing(pings("pause server on=cm.req for=500ms"), clock)
    (paused,), (asked,) = times(done, "paused"), times(done, "CONNECT_REQUEST")
    assert asked - paused >= 500 * MS
    assert done.trace.count("cm.req") > 1 and times(done, "dropped") == []


@pytest.mark.parametrize(("action", "end"), [("pause", "resumed"), ("link-down", "link-up")])
def test_rules_that_overlap_last_until_the_last_one_ends(action, end):
    rules = [f"{action} server {when}" for when in ("at=1s for=3s", "at=2s for=1s", "at=3s for=2s")]
    assert times(passing(pings(*rules, client={"start": 6})), end) == [5 * SECOND]


def test_a_link_up_ends_every_link_down_before_it():
    rules = "link-down server at=0", "link-up server at=1s", "link-down server at=2s for=1s"
    assert times(passing(pings(*rules, client={"start": 6})), "link-up") == [SECOND, 3 * SECOND]


@both_clocks
def test_a_killed_node_sends_nothing_more(clock):
    done = run(pings("kill server on=rc.send nth=3", cm={"ack_timeout": 13}), clock)
    server, client = done.result.nodes.values()
    assert server.outcome == "killed"
    assert client.cause == {"event": "completion", "status": 12}
    last = max(packet.time_ns for packet in done.trace.packets(sender="server"))
    assert last - done.result.epoch_ns <= times(done, "killed")[0]


@pytest.mark.parametrize("clock", [*CLOCKS, "processes"])
def test_a_restart_keeps_the_address_and_continues_the_capture(clock):
    rules = "kill server on=cm.req", "restart server after=100ms", "duplicate cm.rep nth=1"
    done = passing(
        pings(*rules, cm={"response_timeout": 18 if clock == "processes" else 15}), clock
    )
    server = done.result.nodes["server"]
    assert (server.outcome, server.restarts, server.result) == ("ok", 1, {"pings": 3})
    assert times(done, "started", "server")[1] - times(done, "killed")[0] >= 100 * MS
    assert {packet.dst for packet in done.trace.packets("cm.req")} == {server.address}
    assert [fault.fired for fault in done.result.faults] == [1, 1, 1]


def test_a_restart_by_itself_kills_first_and_past_link_faults_stay_past():
    rules = "link-down server at=1s for=1s", "restart server at=3s after=2s"
    done = passing(pings(*rules, client={"start": 6}))
    assert times(done, "started", "server") == [0, 5 * SECOND]
    assert (times(done, "link-down"), times(done, "link-up")) == ([SECOND], [2 * SECOND])


@pytest.mark.parametrize("rule", ["kill server at=1s", "restart server at=1s"])
def test_a_kill_does_not_hide_an_earlier_failure(rule):
    document = pings("fail-verb server verb=listen", rule, client={"start": 1.5})
    assert run(document).result.problems[0].startswith("server failed: ")


@both_clocks
@pytest.mark.parametrize(
    ("rule", "status", "opcode"),
    [
        ("fail-wr server nth=3 status=REM_ACCESS_ERR", 10, "RDMA_WRITE"),
        ("fail-wr server qp=0x11 status=IBV_WC_LOC_PROT_ERR", 4, "RDMA_READ"),
        ("fail-wr server queue=recv nth=2 status=1", 1, "RECV"),
    ],
)
def test_a_chosen_work_request_fails(clock, rule, status, opcode):
    done = run(pings(rule, grace=0.1), clock)
    first = next(event for event in done.trace.events("completion", "server") if event["status"])
    assert (first["status"], first["opcode"]) == (status, opcode)
    assert done.result.nodes["server"].cause == {"event": "completion", "status": status}


@both_clocks
def test_a_chosen_call_of_a_verb_fails(tmp_path, clock):
    program = """
        async def main(node):
            answers = []
            for _ in range(3):
                try:
                    with node.alloc_pd():
                        answers.append(0)
                except OSError as error:
                    answers.append(error.errno)
            return answers
    """
    nodes = {"a": {"program": str(write(tmp_path / "a.py", program))}}
    faults = ["fail-verb a verb=alloc_pd nth=2 errno=EPERM"]
    done = passing({"nodes": nodes, "faults": faults}, clock)
    assert done.result.nodes["a"].result == [0, errno.EPERM, 0]


@pytest.mark.parametrize("fabric", ["roce", "ib", "iwarp"])
@pytest.mark.parametrize(
    ("node", "verb"),
    [
        *(("server", verb) for verb in ("bind_addr", "listen", "accept", "post_recv")),
        *(("client", verb) for verb in ("resolve_addr", "resolve_route", "connect", "disconnect")),
        *(("client", verb) for verb in ("alloc_pd", "create_cq", "create_qp", "reg_mr")),
        ("client", "post_send"),
    ],
)
def test_each_verb_can_fail_and_rping_cleans_up(fabric, node, verb):
    result = run(pings(f"fail-verb {node} verb={verb}", fabric=fabric)).result
    assert f"{verb}: Cannot allocate memory" in result.nodes[node].error
    assert result.nodes[node].leaks == []


def test_node_faults_work_in_processes():
    rules = (
        "link-down server on=cm.req for=50ms",
        "pause client on=cm.rep for=50ms",
        "fail-wr server nth=3 status=REM_OP_ERR",
    )
    document = pings(*rules, grace=0.2, cm=PATIENT)
    result = run(document, "processes").result
    assert [fault.fired for fault in result.faults] == [1, 1, 1]
    assert result.nodes["server"].cause == {"event": "completion", "status": 11}


def test_a_lasting_drop_cuts_one_direction_for_that_long():
    done = passing(pings("drop rc.send from=client nth=2 lasting=600ms", cm=PATIENT), "virtual")
    (began,) = times(done, "cut", "client")
    for packet in done.trace.packets():
        in_cut = began <= packet.time_ns - done.result.epoch_ns < began + 600 * MS
        ours = done.trace.names[packet.src] == "client"
        assert packet.fate != "dropped" or (in_cut and ours)
    lost = times(done, "dropped", "client")
    assert len(lost) == 3 and lost[-1] > began + 500 * MS  # the SEND, and two of its retries


@pytest.mark.parametrize("fabric", ["roce", "iwarp"])
def test_a_failed_qp_is_flushed_and_raises_its_event(fabric):
    done = run(pings("fail-qp client on=rc.read.request,rdmap.read.request", fabric=fabric))
    assert done.result.nodes["client"].cause == {"event": "completion", "status": 5}
    assert times(done, "QP_FATAL", "client") == times(done, "fail-qp", "client") != []


@pytest.mark.parametrize("rule", ["fail-qp client on=cm.req", "fail-qp client on=rc.send qp=0x99"])
def test_a_rule_that_finds_no_qp_to_fail_has_not_fired(rule):
    (problem,) = run(pings(rule)).result.problems
    assert "never fired" in problem
