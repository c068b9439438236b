"""Each kind of expectation can hold, and can fail."""

import pytest

from nodes.base.errors import InputError
from nodes.lab.scenario.files import bundled_scenarios, read_document
from tests.support.runs import pings, run

REFUSED = {"args": {"port": 1}}


@pytest.mark.parametrize(
    ("expectation", "found", "ok"),
    [
        ({"packet": "cm.req", "count": 2}, 2, True),
        ({"packet": "cm.req", "count": 1}, 2, False),
        ({"packet": "cm.req", "after": "1ms"}, 1, True),
        ({"packet": "cm.rep", "before": "1ms"}, 0, False),
        ({"packet": "rc.send", "from": "server", "at_most": 6}, 6, True),
        ({"packet": "rc.write", "to": "server"}, 0, False),
        ({"packet": "rc.nak", "count": 0}, 0, True),
        ({"event": "ESTABLISHED", "at_least": 3}, 2, False),
        ({"event": "ESTABLISHED", "node": "client", "status": 0}, 1, True),
        ({"event": "DISCONNECTED", "status": "-ETIMEDOUT"}, 0, False),
        ({"event": "qp-state", "node": "server", "where": {"new": "RTS"}}, 1, True),
        ({"status": "SUCCESS", "node": "server", "count": 18}, 18, True),
        ({"status": 0, "where": {"opcode": "RDMA_READ"}}, 3, True),
        ({"status": "retry_exc_err"}, 0, False),
        ({"counter": "cm_retries", "node": "client", "count": 1}, 1, True),
        ({"counter": "Fault-Dropped", "node": "server"}, 0, False),
        ({"counter": "drop-bad-ICRC", "count": 0}, 0, True),
        ({"event": "retry", "where": {"cause": "timeout"}, "count": 0}, 0, True),  # only RC's
        ({"outcome": "ok", "node": "server"}, 1, True),
        ({"outcome": "failed", "node": "server"}, 0, False),
    ],
)
def test_what_is_found(expectation, found, ok):
    result = run(pings("drop cm.req nth=1", expect=[expectation])).result
    assert (result.expectations[0].found, result.ok) == (found, ok)


@pytest.mark.parametrize(
    ("expectation", "excused"),
    [
        ({"event": "REJECTED", "status": 8}, True),
        ({"event": "REJECTED", "status": "invalid_service_id", "node": "client"}, True),
        ({"outcome": "failed", "node": "client"}, True),
        ({"event": "REJECTED", "at_most": 1}, False),
        ({"packet": "cm.rej"}, False),
    ],
)
def test_a_program_may_fail_only_in_the_expected_way(expectation, excused):
    result = run(pings(client=REFUSED, expect=[expectation])).result
    assert result.expectations[0].ok
    failure = "client failed: RDMA_CM_EVENT_REJECTED, status 8 (INVALID_SERVICE_ID)"
    assert result.problems == ([] if excused else [failure])


def test_a_winsock_error_from_the_network_is_a_cause_and_needs_no_traceback():
    document = read_document(bundled_scenarios()["wsd-iperf"]) | {"faults": ["drop cm.req"]}
    client = run(document).result.nodes["client"]
    assert (client.cause["event"], client.traceback) == ("WSAETIMEDOUT", "")


def test_a_dat_event_that_ends_a_program_is_its_cause():
    client = {"program": "dapl-ping", "args": {"connect": "server", "port": 1}}
    event = "DAT_CONNECTION_EVENT_NON_PEER_REJECTED"
    document = pings(expect=[{"event": event}])
    document["nodes"] = {"server": document["nodes"]["server"] | {"daemon": True}, "client": client}
    result = run(document).result
    report = result.nodes["client"]
    assert (report.outcome, report.cause["event"], report.traceback) == ("failed", event, "")
    assert result.problems == []


def test_a_bad_completion_fails_a_run_that_does_not_expect_it():
    document = read_document(bundled_scenarios()["bogus-completions-before"]) | {"expect": []}
    done = run(document)
    (event,) = done.trace.events("bad-completion")
    assert f"{event['node']} got a bad completion: {event['why']}" in done.result.problems


@pytest.mark.parametrize(
    "expectation", [{"counter": "drop_bad_crc"}, {"event": "drop", "where": {"reason": "bad_irc"}}]
)
def test_a_misspelt_reason_for_a_drop_is_bad_input(expectation):
    with pytest.raises(InputError, match=r"did you mean '(drop_)?bad_[iv]crc'"):
        run(pings(expect=[expectation | {"count": 0}]))


def test_a_misspelt_field_fails_even_an_expectation_of_none():
    expectation = {"event": "qp-state", "where": {"neww": "ERR"}, "count": 0}
    (problem,) = run(pings(expect=[expectation])).result.problems
    assert "unknown field of qp-state 'neww'; did you mean 'new'?" in problem


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (pings("drop cm.req nth=9"), [("unfired-rule", None)]),
        (
            pings(expect=[{"event": "REJECTED", "node": "client"}]),
            [("unmet-expectation", "client")],
        ),
        (pings(client=REFUSED), [("program-failed", "client")]),
        (
            pings("drop cm.req") | {"time_limit": "1s"},
            [("time-limit", None), ("waiting", "server"), ("waiting", "client")],
        ),
    ],
)
def test_each_problem_has_a_kind_and_a_node(document, expected):
    result = run(document).result
    assert [(problem.kind, problem.node) for problem in result.problem_details] == expected
    assert [problem.text for problem in result.problem_details] == result.problems


@pytest.mark.parametrize("clock", ["virtual", pytest.param("processes", marks=pytest.mark.slow)])
def test_an_expectation_sees_events_that_the_log_would_leave_out(clock):
    reads = {"status": 0, "where": {"opcode": "RDMA_READ"}, "at_most": 199}
    document = pings(client={"args": {"count": 200}}, expect=[reads])
    result = run(document, clock).result
    assert (result.expectations[0].found, result.ok) == (200, False)


@pytest.mark.pure
def test_a_counter_is_summed_over_qps_that_the_result_does_not_list(monkeypatch):
    monkeypatch.setattr("nodes.verbs.device._REPORTED_QPS", 0)
    result = run(pings("drop rc.write nth=1", expect=[{"counter": "timeouts", "count": 0}])).result
    assert not result.nodes["server"].qps
    assert (result.expectations[0].found, result.ok) == (1, False)
