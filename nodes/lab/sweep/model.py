"""What a sweep gives: the structures of its JSON."""

import statistics
from collections.abc import Sequence

from msgspec import Struct

from nodes.lab.sweep.numbers import COUNTERS, Numbers

FORMAT = 1


class SweptRun(Struct, kw_only=True):
    seed: int
    ok: bool
    problems: list[str] = []
    numbers: Numbers = {}
    replay: str = ""  # the command that repeats it


class Spread(Struct):
    """Of one number, over the runs that passed and gave it."""

    runs: int
    min: float
    median: float
    max: float
    mean: float
    stdev: float

    @classmethod
    def of(cls, numbers: Sequence[float]) -> "Spread":
        stdev = statistics.stdev(numbers) if len(numbers) > 1 else 0.0
        middle, mean = statistics.median(numbers), statistics.fmean(numbers)
        return cls(len(numbers), min(numbers), middle, max(numbers), mean, stdev)


class Row(Struct, kw_only=True):
    """One combination of values, and its runs."""

    values: dict[str, str]
    passed: int = 0
    failed: int = 0
    spreads: dict[str, Spread] = {}
    runs: list[SweptRun] = []


class Sweep(Struct, kw_only=True):
    format: int = FORMAT
    version: str
    scenario: str
    ok: bool = False
    stopped: str = ""  # why not every run was made
    keys: list[str]
    seeds: int
    columns: list[str] = []
    rows: list[Row]

    def tally(self) -> None:
        """Works out the columns, the counts and the spreads from the runs."""
        runs = [run for row in self.rows for run in row.runs]
        names = dict.fromkeys(name for run in runs for name in run.numbers)
        counters = sorted(name for name in names if name.startswith(COUNTERS))
        self.columns = [name for name in names if not name.startswith(COUNTERS)] + counters
        for run in runs:
            if run.numbers:  # a result leaves out the counters that are zero
                run.numbers |= {name: 0 for name in counters if name not in run.numbers}
        for row in self.rows:
            passed = [run.numbers for run in row.runs if run.ok]
            row.passed, row.failed = len(passed), len(row.runs) - len(passed)
            given = ((n, [one[n] for one in passed if n in one]) for n in self.columns)
            row.spreads = {name: Spread.of(numbers) for name, numbers in given if numbers}
        self.ok = not self.stopped and all(run.ok for run in runs)
