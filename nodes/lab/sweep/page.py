"""A sweep as one HTML page: a chart for each column, the table, the failures and the runs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any

from nodes.base.errors import InputError
from nodes.base.units import parse_duration, parse_probability, parse_rate, parse_size
from nodes.lab.sweep import tables
from nodes.lab.sweep.grid import describe
from nodes.lab.sweep.model import Row, Sweep
from wire.analysis import formatting as fmt
from wire.analysis.render.document import document

_PARSERS: tuple[Callable[[str], float], ...] = (
    float, parse_probability, parse_size, parse_duration, parse_rate,
)  # fmt: skip
_LARGEST = 1e150


def render_page(found: Sweep, columns: Sequence[str]) -> str:
    """The first key's values lie along the x axis. The other keys' values make lines."""
    key = found.keys[0] if found.keys else ""
    values = list(dict.fromkeys(row.values.get(key, "") for row in found.rows))
    heading, *lines = tables.table(found, columns)
    data = {
        "headline": fmt.plain(f"{found.scenario}: {fmt.count(found.seeds, 'seed')} for each row"),
        "verdict": fmt.plain(tables.verdict(found)),
        "tone": "good" if found.ok else "error",
        "key": fmt.plain(key),
        "values": list(map(fmt.plain, values)),
        "amounts": amounts(key, values),
        "columns": [{"name": fmt.plain(n), "is_time": tables.is_time(n)} for n in columns],
        "heading": list(map(fmt.plain, heading)),
        "rows": [
            _row(row, key, columns)
            | {"value": values.index(row.values.get(key, "")), "cells": list(map(fmt.plain, line))}
            for row, line in zip(found.rows, lines, strict=True)
        ],
        "failures": [
            list(map(fmt.plain, failure)) for row in found.rows for failure in tables.failures(row)
        ],
    }
    own = files(__package__) / "assets"
    return document(f"{found.scenario} - rdmalab sweep", own, data, charts=bool(columns))


def amounts(key: str, values: Sequence[str]) -> list[float] | None:
    """What the values come to, if all are different quantities of one kind."""
    # 25G is a size too, but 1,024 times 25M.
    for parse in (parse_rate, *_PARSERS) if "rate" in key else _PARSERS:
        with suppress(InputError, ValueError):
            numbers = [parse(value.strip("\"'")) for value in values]
            if len(set(numbers)) == len(values) and all(abs(n) < _LARGEST for n in numbers):
                return numbers
    return None


def _row(row: Row, key: str, columns: Sequence[str]) -> dict[str, Any]:
    spreads = [row.spreads.get(name) for name in columns]
    return {
        "line": fmt.plain(describe({k: value for k, value in row.values.items() if k != key})),
        "passed": row.passed,
        "failed": row.failed,
        "spreads": [one and [one.min, one.median, one.max] for one in spreads],
        "runs": [
            {
                "seed": str(run.seed),  # too long for a script's numbers
                "ok": run.ok,
                "numbers": [run.numbers.get(name) for name in columns],
                "replay": fmt.plain(run.replay),
            }
            for run in row.runs
        ],
    }
