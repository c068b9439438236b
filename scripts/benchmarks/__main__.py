"""Measures each row beside its baseline, as medians of runs that alternate between them."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from scripts.benchmarks.rows import GROUPS, ROWS, Row
from scripts.benchmarks.trees import CHECKOUT, Tree, prepared, unpack


def measure(row: Row, others: dict[str, Tree], runs: int | None, seconds: float) -> dict[str, Any]:
    """`value` is the checkout's. Each of `others` measures the same, under its own key."""
    ours = Tree(CHECKOUT)
    sides = {"baseline": (ours, row.baseline)} if row.baseline else {}
    sides["value"] = ours, row.measure
    sides |= {key: (tree, row.measure) for key, tree in others.items()}
    samples: dict[str, list[dict[str, float]]] = {key: [] for key in sides}
    with tempfile.TemporaryDirectory() as folder:
        if row.prepare:
            ours.call(row.prepare, seconds, folder)
        for _ in range(runs or row.runs):
            for key, (tree, function) in sides.items():
                samples[key].append(tree.call(function, seconds, folder))
    values = {key: [figures["value"] for figures in found] for key, found in samples.items()}
    notes = {key: max(figures[key] for figures in samples["value"]) for key in samples["value"][0]}
    del notes["value"]
    result: dict[str, Any] = {key: median(found) for key, found in values.items()}
    if row.baseline:
        result["ratio"] = result["value"] / result["baseline"]
        result["ratios"] = [a / b for a, b in zip(values["value"], values["baseline"], strict=True)]
        notes["worst_ratio"] = (min if row.is_rate else max)(result["ratios"])
    if "against" in others:
        for key, name in ("value", "speedup"), ("pure", "pure_speedup"):
            if key in result:
                result[name] = (result[key] / result["against"]) ** (1 if row.is_rate else -1)
    return result | notes | {"notes": list(notes), "unit": row.unit, "runs": values}


def _cell(number: float | None) -> str:
    return "" if number is None else f"{number:,.0f}" if number >= 1000 else f"{number:.2f}"


def _options() -> argparse.Namespace:
    groups = "\n".join(f"  {group}: {' '.join(rows)}" for group, rows in GROUPS.items())
    parser = argparse.ArgumentParser(
        "scripts/bench",
        description=__doc__,
        epilog=f"groups and their rows:\n{groups}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="rows or groups, or all; the default is main")
    add("--against", metavar="REV", help="also measure this git revision")
    add("--pure", action="store_true", help="also measure the checkout's pure build")
    add("--json", action="store_true", help="print one JSON object")
    add("--runs", type=int, help="of each row and its comparisons; by default 1 to 5, by the row")
    add("--seconds", type=float, default=1.0, help="for each run; scales work of a fixed size")
    options = parser.parse_args()
    # A row's name wins over a group's.
    choices = {**GROUPS, "all": ROWS} | {name: [name] for name in ROWS}
    if unknown := [name for name in options.rows if name not in choices]:
        parser.error(f"unknown row {unknown[0]!r} (choices: {', '.join(choices)})")
    if (options.runs is not None and options.runs < 1) or not 0.001 <= options.seconds <= 60:
        parser.error("--runs must be at least 1, and --seconds from 0.001 to 60")
    options.rows = dict.fromkeys(row for name in options.rows or ["main"] for row in choices[name])
    return options


def main() -> int:
    options = _options()
    columns = {"value": "value", "baseline": "baseline", "ratio": "ratio"}
    results, table = {}, sys.stderr if options.json else sys.stdout
    with tempfile.TemporaryDirectory() as scratch:
        others = {}
        if options.against:
            others["against"] = unpack(options.against, Path(scratch))
            columns |= {"against": options.against[:9], "speedup": "speed-up"}
        if options.pure:
            others["pure"] = Tree(CHECKOUT, pure=True)
            columns |= {"pure": "pure"} | ({"pure_speedup": "speed-up"} if options.against else {})
        print(f"The build is {'pure' if prepared(CHECKOUT).pure else 'compiled'}.", file=table)
        heads = "".join(f"{head:>10}" for head in columns.values())
        print(f"{'row':24}{'unit':9}{heads}  goal", file=table)
        for name in options.rows:
            row = ROWS[name]
            try:
                found = results[name] = measure(row, others, options.runs, options.seconds)
            except ChildProcessError as error:
                print(f"{name:24}{error}", file=table, flush=True)
                continue
            cells = "".join(f"{_cell(found.get(key)):>10}" for key in columns)
            notes = " ".join(f"{key} {found[key]:.4g}" for key in found.pop("notes"))
            line = f"{name:24}{row.unit:9}{cells}  {row.goal:14}{notes}"
            print(line.rstrip(), file=table, flush=True)
    if options.json:
        print(json.dumps(results, indent=2))
    return int(len(results) < len(options.rows))


if __name__ == "__main__":
    sys.exit(main())
