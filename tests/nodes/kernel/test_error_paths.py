"""Errnos, statuses and events, beside what the same program printed on Linux 6.12's rxe."""

import pytest

from tests.support.commands import PROGRAMS, commands, compiled, succeeding
from tests.support.error_paths import DEPARTURES, differences

ON_RXE = (PROGRAMS / "error_paths.rxe.txt").read_text()


def walk(clock):
    document = commands(node=f"{compiled('error_paths')} {{node}}")
    document["settings"] = {"adapter": {"strict": False}}  # as rxe is
    return succeeding(document, clock).trace.output("node")


@pytest.mark.slow
@pytest.mark.parametrize("clock", ["processes", "virtual"])
def test_they_are_those_of_linux(clock):
    assert differences(walk(clock), ON_RXE) == DEPARTURES
