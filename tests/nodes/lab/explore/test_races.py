"""The rules for threads and sockets, and the search for races with them."""

from pathlib import Path

import pytest

from nodes.base.errors import InputError
from nodes.base.timers import MS, US
from nodes.lab.explore import search
from nodes.lab.explore.plan import Choices, Plan
from nodes.lab.explore.races import Returned, at_most, worth_trying
from nodes.lab.explore.report import describe
from nodes.lab.explore.search import Space, explore
from nodes.lab.explore.sites import Write
from nodes.lab.faults.parse import parse_fault
from nodes.lab.scenario.model import build_scenario
from tests.support.commands import commands, compiled, outputs, succeeding
from tests.support.runs import run, write


def document(name, variant="", *faults):
    line = f"{compiled('races')} {name} {{}} {{{{server}}}} {variant}"
    return commands(server=line.format("server"), client=line.format("client")) | {"faults": faults}


def explored(name, variant="", **space):
    return explore(build_scenario("test", document(name, variant), Path.cwd()), Space(**space))


def rules_of(found):
    return [rule for failure in found.failures for rule in failure.faults]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("adaptive", "preempt client thread=1 call=poll_cq"),
        ("slow_start", "preempt client thread=2 call=set_robust_list nth=1"),
        ("two_ways", "delay socket from=client nth=1 by=10ms"),
    ],
)
def test_each_race_is_found_and_replays_and_its_fix_is_clean(name, rule):
    (found,) = [one for one in rules_of(explored(name)) if one.startswith(rule)]
    assert not run(document(name, "", found)).result.ok
    succeeding(document(name, "fixed", found))
    fixed = explored(name, "fixed")
    assert (fixed.failures, fixed.complete) == ([], True)


@pytest.mark.slow
def test_long_runs_get_one_preemption_at_each_place_unless_races_are_asked_for(monkeypatch):
    whole = explored("adaptive", "fixed")
    monkeypatch.setattr(search, "AFFORDABLE_CALLS", 0)
    fewer, asked = explored("adaptive", "fixed"), explored("adaptive", "fixed", races=True)
    assert (whole.spared, asked.spared, asked.runs) == (0, 0, whole.runs)
    assert fewer.spared > 0 and fewer.runs + fewer.spared == whole.runs
    found = rules_of(explored("adaptive"))
    assert any(rule.startswith("preempt client thread=1 call=poll_cq") for rule in found)


@pytest.mark.slow
def test_a_long_run_tells_apart_two_lines_of_one_function(monkeypatch):
    monkeypatch.setattr(search, "AFFORDABLE_CALLS", 0)
    rule = "preempt client thread=1 call=post_send nth=4"
    assert rule in rules_of(explored("farewell", harms=()))
    assert explored("farewell", "fixed", harms=()).ok


@pytest.mark.slow
@pytest.mark.slow
@pytest.mark.parametrize(
    "call", ["close", "shutdown", "epoll_ctl", "semtimedop", "flock", "openat", "rename"]
)
def test_any_way_of_telling_another_thread_is_a_place_for_a_race(tmp_path, call):
    def rules(variant):
        node = commands(node=f"{compiled('races')} announces {call} {variant}")
        return rules_of(explore(build_scenario("test", node, tmp_path)))

    (rule,) = rules("")
    assert rule.startswith(f"preempt node thread=1 call={call} ")
    assert rules("fixed") == []


@pytest.mark.parametrize("latency", ["30us", "2ms"])
def test_a_preemption_waits_for_packets_on_a_long_link(latency):
    slow = document("adaptive", "fixed", "preempt client call=post_send")
    done = succeeding(slow | {"network": {"latency": latency}})
    (ended,) = done.trace.events("resumed")
    (ack,) = done.trace.packets("rc.ack")
    assert 0 < ended["time_ns"] - (ack.time_ns - done.result.epoch_ns) < 5 * MS


def test_a_preemption_waits_out_several_sleeps_of_another_node(tmp_path):
    sleeps = "for n in 1 2 3; do sleep 0.001; done; echo woke"
    nodes = commands(node="echo held", other=["sh", "-c", sleeps])
    done = succeeding(nodes | {"faults": ["preempt node call=print"]})
    (ended,) = done.trace.events("resumed")
    assert 3 * MS < ended["time_ns"] < 5 * MS


def test_the_labs_notes_reach_the_report(tmp_path):
    found = explore(build_scenario("test", commands(node=["sh", "-c", "sleep 9 &"]), tmp_path))
    ((note, runs),) = found.reached.notes.items()
    assert note.startswith("node: killed what the command left running: sleep")
    assert runs == found.runs and note in describe(found.reached, "")[-1]


def test_no_races_leaves_only_the_losses():
    found = explored("adaptive", races=False)
    assert found.ok and found.runs == found.frames + 1


@pytest.mark.slow
def test_after_spares_all_that_comes_before_the_output():
    found = explored("two_ways", after="^told$")
    assert found.ok and 3 < found.runs < 20
    with pytest.raises(InputError, match="--after: no node's output matches"):
        explored("two_ways", after="never")


@pytest.mark.parametrize(
    ("lasting", "least", "most"), [("", 50 * US, MS), ("for=3s", 3000 * MS, 3001 * MS)]
)
def test_a_preemption_lasts_until_all_is_quiet_or_as_it_is_told(lasting, least, most):
    done = succeeding(document("adaptive", "fixed", f"preempt client call=ibv_post_send {lasting}"))
    (began,), (ended,) = done.trace.events("preempted"), done.trace.events("resumed")
    assert (began["thread"], began["call"]) == (1, "post_send")
    assert least <= ended["time_ns"] - began["time_ns"] < most
    (ack,) = done.trace.packets("rc.ack")
    assert ack.time_ns - done.result.epoch_ns < ended["time_ns"]


def test_a_rule_may_name_a_call_that_is_not_trapped_otherwise():
    done = succeeding(document("two_ways", "fixed", "preempt client call=close nth=2 for=1s"))
    assert done.result.duration_ns > 1000 * MS


@pytest.mark.parametrize("clock", ["virtual", "udp"])
def test_a_late_write_keeps_its_order_and_outlives_its_writer(clock):
    done = succeeding(document("two_ways", "fixed", "delay socket to=server by=300ms"), clock)
    ended = {event["node"]: event["time_ns"] for event in done.trace.events("ended")}
    assert ended["server"] >= done.trace.events("delay-socket")[0]["time_ns"] + 300 * MS


@pytest.mark.parametrize("clock", ["virtual", "udp"])
def test_a_reset_reaches_the_writer(clock):
    done = run(document("two_ways", "fixed", "reset socket from=client nth=2"), clock)
    assert "Connection reset by peer" in done.trace.output("client"), outputs(done)


def test_a_socket_rule_that_meets_no_write_has_not_fired():
    result = run(document("two_ways", "fixed", "delay socket from=server by=1ms")).result
    assert "never fired" in result.problems[0]


@pytest.mark.parametrize(
    ("rule", "why"),
    [
        ("preempt a call=pol_cq", "poll_cq"),
        ("delay socket nth=1", "needs by="),
        ("reset socket by=1ms", "by= goes with delay socket"),
        ("delay socket from=b by=1ms", "node 'b'"),
    ],
)
def test_a_bad_rule_is_refused_with_its_cause(rule, why):
    with pytest.raises(InputError, match=why):
        parse_fault(rule, names=["a"])


def test_a_table_is_the_same_as_a_line():
    table = parse_fault({"action": "delay", "packet": "socket", "nth": 2, "by": "1ms"})
    assert table == parse_fault("delay socket nth=2 by=1ms")


def test_real_time_cannot_preempt():
    with pytest.raises(InputError, match="needs virtual time"):
        run(document("adaptive", "", "preempt client nth=1"), "udp")


PYTHON = """
    from nodes import api

    async def server(node):
        with api.listen(node, 7000) as listener:
            connection = await listener.get_request()
        connection.qp.post_recv(api.RecvWR(0, []))
        await connection.accept()
        await connection.qp.recv_cq.wait()

    async def client(node, fixed: bool):
        connection = await api.resolve(node, "server", 7000)
        await connection.connect()
        cq = connection.qp.send_cq
        connection.qp.post_send(api.SendWR(0, api.Opcode.SEND, [], api.SendFlags.SIGNALED))
        if not cq.poll_nowait():
            cq.req_notify()
            if not (fixed and cq.poll_nowait()):
                await cq.get_event()
"""


@pytest.mark.parametrize("fixed", [False, True])
def test_a_python_program_is_preempted_at_its_verbs(tmp_path, fixed):
    write(tmp_path / "p.py", PYTHON)
    client = {"program": "p.py:client", "args": {"fixed": fixed}}
    nodes = {"nodes": {"server": {"program": "p.py:server"}, "client": client}}
    found = explore(build_scenario("test", nodes, tmp_path), Space(races=True, only="rc.ack"))
    hangs = [failure.faults for failure in found.failures if failure.kind != "leak"]
    assert hangs == ([] if fixed else [["preempt client thread=1 call=poll_cq nth=1"]])


def sites(*calls):
    return [
        Returned("a", nth, 1, call.rstrip("?"), call.endswith("?"), ("p", 0, 0), call != "alone")
        for nth, call in enumerate(calls, 1)
    ]


def test_of_a_loop_only_its_ends_are_tried_and_nothing_where_all_else_rests():
    calls = sites(*["post_recv"] * 100, *["poll_cq?", "read?"] * 50, "alone", "post_send")
    assert sorted(site.nth for site in worth_trying(calls)) == [
        1,
        2,
        3,
        4,
        100,
        101,
        102,
        199,
        200,
        202,
    ]


def test_long_runs_spare_the_calls_on_files_first():
    calls = sites("close", "unlink", "poll_cq")
    assert (at_most(1, calls), at_most(3, calls)) == ({calls[2]}, set(calls))


def test_a_long_run_keeps_the_first_rounds_and_the_last_of_each_place():
    chosen = sorted(site.nth for site in worth_trying(sites(*["post_send", "poll_cq"] * 500)))
    assert chosen == [*range(1, 33), 999, 1000]


@pytest.mark.parametrize(("most", "chosen"), [(0, [1, 2, 5, 6]), (5, [1, 2, 4, 5, 6])])
def test_one_rank_stands_for_another_only_at_the_same_place_of_the_same_program(most, chosen):
    made = [(node, call, "rank", 64) for node in "ab" for call in ("futex", "post_send")]
    made += [("b", "futex", "rank", 128), ("c", "futex", "server", 64)]
    calls = [
        Returned(node, nth, 1, call, False, (program, depth, 0), True)
        for nth, (node, call, program, depth) in enumerate(made, 1)
    ]
    assert sorted(site.nth for site in at_most(most, calls)) == chosen


@pytest.mark.parametrize(
    ("most", "delays"),
    [(2, ["1 by=10ms", "1 by=1s", "2 by=10ms", "2 by=1s"]), (1, ["2 by=1s"])],
)
def test_a_launchers_writes_and_the_short_delays_are_spared_only_in_long_runs(most, delays):
    found = [*sites("post_send", "post_send"), Write("a", 1, True), Write("a", 2, False)]
    steps = Choices(socket_delays=("10ms", "1s"), most_preemptions=most).after(Plan(1), found)
    assert [step.rule.partition("nth=")[2] for step in steps if not step.call] == delays
