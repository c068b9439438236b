"""A sweep as a table for people, and as CSV."""

import csv
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import IO

from nodes.base.config import fold
from nodes.base.units import format_duration
from nodes.lab.sweep.grid import describe
from nodes.lab.sweep.model import Row, Sweep
from nodes.lab.sweep.numbers import COUNTERS
from wire.analysis import formatting as fmt

CAPTION = "Each cell is the median of the runs that passed, with their range."
_SUMMARY = re.compile(r"\.(max|mean|min|sum)$")
_FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.]+(e[+-]?\d+)?%?$)")
_FIRST = (
    "duration_ns", "completion_ns.max", "drops.sum", "peak_queue_bytes.max", "paused_ns.max",
    "marks.sum", "slowdown.max",
)  # fmt: skip
_FAILURES = 10  # spelled out in the terminal


def matching(found: Sweep, pattern: str) -> list[str]:
    """The columns that fit a pattern, which may leave out their first parts."""
    fits = (pattern, f"*.{pattern}")
    names = [n for n in found.columns if n == pattern or any(fnmatchcase(n, p) for p in fits)]
    if pattern in ("drops.sum", "drops.max", "paused_ns.sum", "paused_ns.max"):
        # Outages and victims have these too, but only as a part of the ports' figures.
        return [name for name in names if name.startswith("network.ports.")] or names
    return names


def telling(found: Sweep) -> list[str]:
    """The columns that vary, those first that say most about a whole run."""
    summarised = {_SUMMARY.sub("", name) for name in found.columns if _SUMMARY.search(name)}
    summarised_ends = {name.rpartition(".")[2] for name in summarised}

    def rank(name: str) -> int:
        for place, ending in enumerate(_FIRST, -len(_FIRST)):
            if name.endswith(ending) and (name == ending or _SUMMARY.search(name)):
                return place
        if name.startswith(COUNTERS):
            return 2 if name.endswith(("retransmitted_psns", "tcp_retransmits")) else 4
        if summary := _SUMMARY.search(name):
            return 1 if summary[1] == "max" else 3
        return 5 if name.rpartition(".")[2] in summarised_ends else 0

    def varies(name: str) -> bool:
        spreads = [row.spreads[name] for row in found.rows if name in row.spreads]
        return len({end for spread in spreads for end in (spread.min, spread.max)}) > 1

    given = [name for name in found.columns if any(name in row.spreads for row in found.rows)]
    return sorted(filter(varies, given), key=rank) or sorted(given, key=rank)


def is_time(column: str) -> bool:
    return _SUMMARY.sub("", column).endswith("_ns")


def number_text(column: str, number: float) -> str:
    """Four digits or so. A time in nanoseconds gets a unit."""
    if is_time(column) and number >= 0:
        return format_duration(round(float(f"{number:.4g}")))
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e15 else f"{number:.4g}"


def cell(row: Row, column: str) -> str:
    if (spread := row.spreads.get(column)) is None:
        return "-"
    low, middle, high = (number_text(column, n) for n in (spread.min, spread.median, spread.max))
    text = middle if low == high else f"{middle} ({low} to {high})"
    return text if spread.runs == row.passed else f"{text} in {fmt.count(spread.runs, 'run')}"


def table(found: Sweep, columns: Sequence[str]) -> list[list[str]]:
    """A heading, then a line for each row."""
    return [
        [*found.keys, "passed", *columns],
        *(
            [*row.values.values(), _passed(row), *(cell(row, name) for name in columns)]
            for row in found.rows
        ),
    ]


def _passed(row: Row) -> str:
    if not row.runs:
        return "not run"
    return f"{row.passed}/{len(row.runs)}" + (" FAILED" if row.failed else "")


def aligned(lines: list[list[str]]) -> list[str]:
    plain = [list(map(fmt.plain, line)) for line in lines]
    widths = [max(map(len, column)) for column in zip(*plain, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in plain]


def fitting(found: Sweep, columns: Sequence[str], width: int) -> list[str]:
    """As many of the first columns as a line of this width holds, and at least two."""
    count = min(2, len(columns))
    while (
        count < len(columns) and max(map(len, aligned(table(found, columns[: count + 1])))) <= width
    ):
        count += 1
    return list(columns[:count])


def verdict(found: Sweep) -> str:
    made, failed = (sum(len(r.runs) for r in found.rows), sum(r.failed for r in found.rows))
    if found.stopped:
        planned = len(found.rows) * found.seeds
        return f"STOPPED after {made:,} of {planned:,} runs, {failed:,} failed: {found.stopped}"
    runs = fmt.count(made, "run")
    return f"FAILED: {failed:,} of {runs}" if failed else f"ok: no failure in {runs}"


def failures(row: Row) -> Iterator[tuple[str, str, str]]:
    """Which runs failed, why and how to see it again. Runs that failed alike come as one."""
    groups: dict[str, list[int]] = {}
    for index, run in enumerate(row.runs):
        if not run.ok:
            groups.setdefault(re.sub(r"0x\w+|\d+", "", run.problems[0]), []).append(index)
    for indexes in groups.values():
        first = row.runs[indexes[0]]
        seeds = ", ".join(str(row.runs[index].seed) for index in indexes[:8])
        more = f" and {len(indexes) - 8:,} more" if len(indexes) > 8 else ""
        which = f"{describe(row.values)} {'seeds' if len(indexes) > 1 else 'seed'} {seeds}{more}"
        yield which.strip(), first.problems[0], first.replay


def report_lines(found: Sweep, columns: Sequence[str]) -> Iterator[str]:
    yield f"{found.scenario}: {fmt.count(found.seeds, 'seed')} for each row\n"
    yield from aligned(table(found, columns))
    yield ""
    if found.seeds > 1:
        yield CAPTION
    if others := len(found.columns) - len(columns):
        yield f"--csv and --json have {fmt.count(others, 'more column')}; --show picks others."
    every = [failure for row in found.rows for failure in failures(row)]
    for which, why, replay in every[:_FAILURES]:
        yield from ("", f"Failed with {which}:", f"  {why}", f"  replay: {replay}")
    if len(every) > _FAILURES:
        yield f"\n... and {len(every) - _FAILURES:,} more, which --csv, --json and --html list."
    yield f"\n{verdict(found)}"


def write_csv(found: Sweep, file: IO[str]) -> None:
    """A line for each run, failed ones included."""
    keys = [key for key in found.keys if fold(key) != "seed"]
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_as_text, [*keys, "seed", "ok", *found.columns, "problems"]))
    for row in found.rows:
        for run in row.runs:
            values = (_as_text(row.values[key]) for key in keys)
            numbers = (run.numbers.get(name, "") for name in found.columns)
            problems = _as_text("; ".join(run.problems))
            writer.writerow([*values, run.seed, str(run.ok).lower(), *numbers, problems])


def _as_text(text: str) -> str:
    """A spreadsheet would take some texts for formulas."""
    return f"'{fmt.plain(text)}" if _FORMULA.match(text) else fmt.plain(text)
