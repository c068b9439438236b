"""explore breaks each link and switch of a timed network."""

from pathlib import Path

import pytest

from nodes.base.errors import InputError
from nodes.lab.explore import Space, explore
from nodes.lab.scenario.model import build_scenario
from tests.support.networks import transfers
from tests.support.runs import pings


def search(spines, **network):
    network |= {"topology": "leaf-spine", "spines": spines}
    document = transfers({"x": "y"}, network, {"size": "8k", "ack_timeout": 4})
    space = Space(only="rc.write", harms=(), breaks=("link", "switch"))
    return explore(build_scenario("test", document, Path()), space)


def test_a_second_spine_hides_all_but_the_loss_of_a_leaf():
    found = search(2)
    assert found.ok and found.levels[1].runs == 2 * 5  # two kinds of packet, at five places
    assert found.levels[1].clean_errors == 2 * 2
    assert {error.faults[0].split()[1][:4] for error in found.clean_errors} == {"leaf"}


def test_with_one_spine_more_of_them_break_the_connection():
    assert search(1).levels[1].clean_errors > 2 * 2


def test_routes_that_change_too_slowly_outlast_the_retries():
    found = search(2, reroute="1s")
    assert found.reached.completions["RETRY_EXC_ERR"] > 2 * 2


def test_they_need_a_network():
    with pytest.raises(InputError, match=r"needs a \[network\] table"):
        explore(build_scenario("test", pings(), Path()), Space(breaks=("link",)))
