"""The manual's reference tables list what the code has, once each."""

import re
import tomllib
from typing import get_args

import pytest
import typer.main
from msgspec.structs import fields

from nodes.base import events
from nodes.base.config import convert
from nodes.cli.main import app
from nodes.host.settings import Settings
from nodes.lab.faults.actions import ACTIONS
from nodes.lab.faults.rules import Verb
from nodes.lab.results.model import NodeReport, ProblemKind, Result
from nodes.lab.scenario.loader import bundled_programs
from nodes.lab.scenario.schema import Document, NodeTable, Options
from nodes.link.network.spec import NetworkSpec
from nodes.verbs.strict import Rule
from tests.public.surface import settings
from tests.support.manual import code_in, names, rows
from tests.support.tools import ROOT
from wire import network_report


def keys(kind):
    return [field.encode_name for field in fields(kind)]


TABLES = {
    "Setting": [line.split()[1] for line in settings("", Settings)],
    "Top-level key": keys(Document),
    "Key of a node": keys(NodeTable),
    "Network key": keys(NetworkSpec),
    "Event": get_args(events.EventName),
    "Reason": events.DROP_REASONS,
    "Counter": [*get_args(events.CounterName), "drop_REASON", "fault_EVENT"],
    "Problem": [kind.value for kind in ProblemKind],
    "Strict rule": [rule.value for rule in Rule],
    "Field of the result": keys(Result),
    "Field of a node": keys(NodeReport),
    "Verbs that can fail": get_args(Verb),
    "Bundled program": list(bundled_programs()),
}


@pytest.mark.parametrize("heading", TABLES)
def test_a_table_has_each_name_once(heading):
    assert sorted(names(heading)) == sorted(TABLES[heading])


@pytest.mark.parametrize(
    ("heading", "kind"),
    [("Setting", Settings), ("Top-level key", Options), ("Network key", NetworkSpec)],
)
def test_a_default_in_code_is_the_default(heading, kind):
    stated = [
        f"{name} = {value if re.fullmatch(r'[0-9.]+|true|false', value) else repr(value)}"
        for first, default, _ in rows(heading)
        for name in code_in(first)
        for value in code_in(default)
    ]
    assert len(stated) > 4
    assert [line for line in stated if convert(tomllib.loads(line), kind) != kind()] == []


def test_every_fault_action_has_an_example():
    rules = [rule.split() for rule in names("Rule")]
    assert {" ".join(rule[: 1 + (rule[1] == "socket")]) for rule in rules} == set(ACTIONS)


def test_a_network_has_the_listed_results():
    listed = {code_in(first)[0]: code_in(rest) for first, _, rest in rows("List")}
    for field in fields(network_report.NetworkReport):
        (entry,) = get_args(field.type)
        assert sorted(listed.pop(field.name)) == sorted([] if entry is str else keys(entry))
    assert not listed


def test_the_findings_are_those_that_explain_makes():
    source = "".join(path.read_text() for path in (ROOT / "wire/analysis").rglob("*.py"))
    listed = names("Finding")
    families = "|".join({name.partition("-")[0] for name in listed})
    made = set(re.findall(rf'"((?:{families})-[a-z-]+|congestion)"', source))
    assert made - set(get_args(events.EventName)) <= set(listed) <= made


def test_the_flags_are_those_of_the_commands():
    commands = typer.main.get_command(app).commands.values()
    real = {flag for c in commands for p in c.params for flag in p.opts + p.secondary_opts}
    tabled = [name.split()[0] for name in names("Flag")]
    assert sorted(tabled) == sorted(flag for flag in real if flag.startswith("--"))
