"""What a sweep varies, and the scenario for each combination of values."""

import math
import re
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from nodes.base.config import fold, within
from nodes.base.errors import InputError
from nodes.base.units import parse_probability
from nodes.lab.scenario.model import Scenario, load_scenario
from nodes.link.faults.spec import loss_rule

LOSS = "loss"
MAX_POINTS = 10_000
# A quote opens a string only where a value can start, so an apostrophe in a word is just that.
_TOKEN = re.compile(r"""(?<!\w)"(?:\\.|[^"\\])*"|(?<!\w)'[^']*'|.""", re.DOTALL)


class Axis(NamedTuple):
    key: str
    values: list[str]  # as they were typed


class Point(NamedTuple):
    """One combination of values. `flags` make `rdmalab run` build the same scenario."""

    values: dict[str, str]
    scenario: Scenario
    flags: list[str]


def parse_axis(text: str) -> Axis:
    """`KEY=A,B,C`. Commas inside quotes, brackets or braces belong to their value."""
    key, equals, listed = text.partition("=")
    values, depth = [""], 0
    for token in _TOKEN.findall(listed):
        depth += {"[": 1, "{": 1, "]": -1, "}": -1}.get(token, 0)
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    distinct = list(dict.fromkeys(filter(None, map(str.strip, values))))
    if not (key.strip() and equals and distinct):
        raise InputError(f"--vary {text!r}: expected KEY=A,B,C, as in loss=0,1%,5%")
    if depth:
        raise InputError(f"--vary {text!r}: its brackets do not match")
    return Axis(key.strip(), distinct)


def points(
    scenario: str | Path,
    axes: Sequence[Axis],
    sets: Iterable[str] = (),
    faults: Iterable[str] = (),
    **options: Any,
) -> list[Point]:
    """Every combination, the last axis fastest. All are checked before any is run."""
    keys = [fold(axis.key) for axis in axes]
    if twice := next((axis.key for axis in axes if keys.count(fold(axis.key)) > 1), None):
        raise InputError(f"--vary {twice}: given twice; list all of its values in one")
    if (count := math.prod(len(axis.values) for axis in axes)) > MAX_POINTS:
        raise InputError(f"--vary: {count:,} combinations are over the limit of {MAX_POINTS:,}")
    sets, faults = list(sets), list(faults)
    found = []
    for chosen in product(*(axis.values for axis in axes)):
        values = {axis.key: value for axis, value in zip(axes, chosen, strict=True)}
        assigned = [*sets, *(f"{k}={v}" for k, v in values.items() if fold(k) != LOSS)]
        rules = [*faults, *(r for k, v in values.items() if fold(k) == LOSS for r in _loss(v))]
        label = f"with {describe(values)}" if values else ""
        loaded = within(label, load_scenario, scenario, sets=assigned, faults=rules, **options)
        flags = [word for one in assigned for word in ("--set", one)]
        flags += [word for rule in rules for word in ("--fault", rule)]
        found.append(Point(values, loaded, flags))
    return found


def _loss(share: str) -> list[str]:
    probability = within("--vary loss", parse_probability, share)
    return [loss_rule(probability)] if probability else []


def describe(values: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())
