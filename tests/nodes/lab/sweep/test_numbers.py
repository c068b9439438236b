"""Which numbers a result gives, and under which names."""

from types import SimpleNamespace

import msgspec

from nodes.lab.results.model import NodeReport, Result
from nodes.lab.sweep.numbers import numbers_of
from nodes.lab.sweep.tables import matching
from tests.support.runs import passing, pings


class Measured(Result, kw_only=True):
    measured: dict


def columns(returned, written=None, **more):
    fields = msgspec.structs.asdict(passing(pings()).result)
    fields["nodes"] = {name: NodeReport(address="", result=one) for name, one in returned.items()}
    found = numbers_of(Measured(**fields, measured=more), written or returned)
    return {name: number for name, number in found.items() if name != "duration_ns"}


def test_whatever_a_program_returns():
    assert columns({"a": 3, "b": None, "c": "text", "d": [2.5], "e": float("nan")}) == {
        "a.result": 3,
        "d.result": 2.5,
    }
    nested = {"rows": [{"n": 1}, {"n": 2}], "one": [{"n": 3}], "ok": True, "t": {"x": -1}}
    assert columns({"a": nested}) == {"a.rows.1.n": 1, "a.rows.2.n": 2, "a.one.n": 3, "a.t.x": -1}
    assert columns({"a": {"us": list(range(101))}}) == {
        "a.us.max": 100, "a.us.mean": 50, "a.us.min": 0, "a.us.sum": 5050,
    }  # fmt: skip


def test_copies_of_a_node_are_summarised():
    found = columns({"s1": {"rate": 1}, "s2": {"rate": 3}, "s9": {"rate": 50}}, ["s", "s9"])
    assert (found["s2.rate"], found["s.rate.max"], found["s.rate.sum"]) == (3, 3, 4)


def test_other_parts_of_a_result_give_each_record_and_summaries():
    flows = [{"from": "a", "to": "c", "time_ns": 5}, {"from": "b", "to": "c", "time_ns": 9}]
    found = columns({}, flows=flows, ports={"p": {"drops": 2}, "q": {"drops": 1}}, marks=7)
    assert found["measured.flows.a-c.time_ns"] == 5 and found["measured.flows.time_ns.max"] == 9
    assert found["measured.ports.p.drops"] == 2 and found["measured.ports.drops.sum"] == 3
    assert found["measured.marks"] == 7


def test_a_flow_that_never_ended_leaves_no_summary_to_hide_in():
    flows = [
        {"from": "a", "time_ns": 5},
        {"from": "a", "time_ns": 6},
        {"from": "b", "time_ns": None},
    ]
    expected = {"measured.flows.a.time_ns": 5, "measured.flows.a.2.time_ns": 6}
    assert columns({}, flows=flows) == expected


def test_counters_are_summed_and_none_is_counted_twice():
    result, trace = passing(pings("drop rc.write nth=1"))
    found = numbers_of(result, result.nodes)
    assert found["counters.tx_packets"] == trace.count()
    assert found["counters.fault_dropped"] == 1 <= found["counters.retransmitted_psns"]


def test_drops_alone_are_those_of_the_ports():
    columns = ["network.outages.drops.sum", "network.ports.drops.sum"]
    found = SimpleNamespace(columns=columns)
    assert (matching(found, "drops.sum"), matching(found, "*.drops.sum")) == (columns[1:], columns)
