"""What the long campaign has found, kept as the faults that show it."""

import pytest

from nodes.lab import load_scenario, run_scenario
from nodes.lab.explore import Space, explore


@pytest.mark.parametrize("faults", [["drop cm.rtu"], ["drop cm.rtu nth=1", "drop cm.rep nth=2-"]])
def test_an_rping_client_hears_that_the_server_never_got_its_rtu(faults):
    """Its first SEND is acknowledged all the same, so it used to wait for the answer for ever."""
    scenario = load_scenario("rping", virtual=True, faults=faults)
    result, trace = run_scenario(scenario)
    assert [event["status"] for event in trace.events("REJECTED", "client")] == [4]
    assert result.nodes["client"].outcome == "failed"
    assert not explore(scenario, Space(depth=0), executor=None).failures
