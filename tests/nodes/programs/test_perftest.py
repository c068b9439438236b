from pathlib import Path

import pytest

from nodes.lab.scenario.model import build_scenario, load_scenario
from nodes.lab.scenario.run import RunHooks, run_scenario
from tests.support.pairs import FABRICS
from wire.capture.reader import read_frames


def perftest(fabric="roce", faults=(), staging=None, **args):
    sets = [f"nodes.client.args.{name}={value}" for name, value in args.items()]
    scenario = load_scenario("write-bw", virtual=True, fabric=fabric, sets=sets, faults=faults)
    return run_scenario(scenario, staging=staging).result


@pytest.mark.parametrize("latency", ["false", "true"])
@pytest.mark.parametrize(
    ("fabric", "test"),
    [(f, t) for f in FABRICS for t in ("write", "read", "send")] + [("roce", "atomic")],
)
def test_gives_a_row_for_each_size_despite_loss(fabric, test, latency):
    args = {"test": test, "latency": latency, "size": "100,9000", "qps": 3, "depth": 4}
    result = perftest(fabric, ["drop rc.*,tcp.* 2%"], iterations=30, **args)
    assert result.ok, result.problems
    assert result.faults[0].fired
    rows = [(row["bytes"], row["iterations"]) for row in result.nodes["client"].result]
    assert rows == ([(8, 30)] if test == "atomic" else [(100, 30), (9000, 30)])
    assert not [leak for node in result.nodes.values() for leak in node.leaks]


def test_latency_is_a_whole_round_trip_and_duration_ends_the_test():
    (row,) = perftest(test="send", latency="true", size=64, duration="1ms").nodes["client"].result
    assert row["typical_us"] == pytest.approx(10)  # the virtual link takes 5 us each way
    assert row["iterations"] == pytest.approx(100, abs=1)


@pytest.mark.parametrize(
    ("test", "kind"),
    [("write", "rc.write.middle"), ("send", "rc.send.middle"), ("read", "rc.read.response.middle")],
)
def test_one_wrong_bit_under_a_good_icrc_is_caught(test, kind):
    seen = []

    def spoil(packet, crossing):
        if crossing.outgoing and crossing.matches(kind):
            seen.append(packet)
            if len(seen) == 7:
                packet.load = bytes([packet.load[0] ^ 1]) + packet.load[1:]

    staging = RunHooks(observers=[lambda node: setattr(node.port.intercept(), "hook", spoil)])
    result = perftest(staging=staging, test=test, size="12k", iterations=20)
    assert any("message 6 is wrong" in problem for problem in result.problems)


def test_a_mesh_has_a_flow_each_way_between_all_nodes():
    args = {"mesh": True, "iterations": 5, "size": 5000}
    document = {"virtual": True, "nodes": {"n": {"program": "perftest", "args": args, "copies": 4}}}
    result = run_scenario(build_scenario("mesh", document, Path.cwd())).result
    assert result.ok, result.problems
    assert [len(node.result) for node in result.nodes.values()] == [3, 3, 3, 3]


def test_a_deep_pipeline_of_reads_shares_sends_and_survives_loss():
    sets = ["capture=true", *(f"nodes.client.args.{arg}" for arg in ("test=read", "size=5000"))]
    sets.append("nodes.client.args.iterations=200")
    scenario = load_scenario("write-bw", virtual=True, sets=sets, faults=["drop rc.read 2%"])
    result, trace = run_scenario(scenario)
    assert result.ok and result.faults[0].fired, result.problems
    with trace.recording.open_capture("trace.pcapng") as capture:
        requests = [frame.data for frame in read_frames(capture) if frame.data[42] == 0x0C]
    assert max(int.from_bytes(frame[18:20]) for frame in requests) >= 3  # a batch's IP IDs count up
