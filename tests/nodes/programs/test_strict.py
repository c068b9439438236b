"""The bundled programs do nothing that a strict adapter punishes."""

import pytest

from nodes.lab.scenario.model import load_scenario
from nodes.lab.scenario.run import run_scenario
from tests.nodes.programs.running import pair, results, run_nodes
from tests.nodes.programs.test_dapltest import OPS, one_test
from tests.nodes.programs.test_programs import MANUAL_OR_UD, PROGRAMS
from tests.support.commands import bundled
from tests.support.pairs import FABRICS

STRICT = {"adapter": {"strict": True}}
ANYWHERE = {
    **{name: nodes for name, (nodes, _) in PROGRAMS.items() if name not in MANUAL_OR_UD},
    **{
        f"perftest {test}": pair(
            "perftest", client={"test": test, "iterations": 40, "size": "9000"}
        )
        for test in ("write", "read", "send")
    },
    "mixed-ops": pair("mixed-ops", client={"count": 40}),
    "dapltest": one_test(ops=OPS, verify=True),
    "dapltest performance": one_test(test="performance", ops="RW 512 2"),
}
NOT_ON_IWARP = {
    **{name: PROGRAMS[name][0] for name in MANUAL_OR_UD},
    "peer on UC": pair("peer", client={"op": "send"}, uc=True),
}


@pytest.mark.parametrize(
    ("name", "fabric"),
    [(name, fabric) for name in ANYWHERE for fabric in FABRICS]
    + [(name, "roce") for name in NOT_ON_IWARP],
)
def test_a_program_passes(name, fabric):
    results(run_nodes((ANYWHERE | NOT_ON_IWARP)[name], fabric=fabric, settings=STRICT))


@pytest.mark.slow
@pytest.mark.parametrize("name", bundled(with_commands=False))
def test_a_scenario_meets_its_expectations(name):
    scenario = load_scenario(name, virtual=True, sets=["adapter.strict=true"])
    assert run_scenario(scenario).result.problems == []
