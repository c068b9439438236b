"""Programs that keep waking while nothing happens."""

from pathlib import Path

import pytest

from nodes.base.timers import SECOND
from nodes.kernel.tracer import lull
from nodes.lab.explore.plan import Plan
from nodes.lab.explore.trial import attempt
from nodes.lab.scenario.model import build_scenario
from tests.support.commands import commands, compiled, succeeding
from tests.support.runs import run


@pytest.fixture(autouse=True)
def _short_patience(monkeypatch):
    monkeypatch.setattr(lull, "_MOST_WAITS", 500)
    monkeypatch.setattr(lull, "_FRACTION", 16)
    monkeypatch.setattr(lull, "_LATEST", 60 * SECOND)


@pytest.mark.parametrize("name", ["sleeps", "polls", "timer", "alarms", "arms", "connects"])
def test_an_endless_beat_reaches_the_time_limit_in_few_rounds(name):
    done = run(commands(node=[compiled("beats"), name]))
    assert done.result.problems[0] == "the run reached its time_limit of 3600s"
    assert done.result.duration_ns == 3600 * SECOND
    (note,) = done.trace.events("note", "node")
    assert "ended ever later" in note["why"]


def test_a_thread_that_has_long_slept_in_vain_still_answers_in_time():
    assert succeeding(commands(node=[compiled("beats"), "asks"])).trace.events("note", "node")


@pytest.mark.parametrize("name", ["counts", "talks"])
def test_a_loop_that_counts_or_does_something_keeps_its_pace(name):
    assert not succeeding(commands(node=[compiled("beats"), name])).trace.events("note", "node")


def test_explore_does_not_call_a_program_busy_that_polls_until_a_retry(monkeypatch):
    monkeypatch.setattr(lull, "_MOST_WAITS", 100_000)
    monkeypatch.setattr(lull, "_FEW_WAITS", 10)
    lines = {role: f"{compiled('beats')} {role} {{server}}" for role in ("server", "client")}
    document = commands(**lines) | {"faults": ["drop cm.req nth=1"]}
    outcome = attempt(build_scenario("test", document, Path.cwd()), Plan(1, ()), budget=2000)
    assert not outcome.violations
    assert outcome.ticks > 8000
