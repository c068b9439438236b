"""Runs each point of a sweep under each seed."""

import shlex
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any

from nodes.base.config import merge
from nodes.base.errors import InputError, leaves
from nodes.base.scratch import scratch_folder
from nodes.lab.explore.folders import own_folder
from nodes.lab.explore.workers import INTERRUPTED, alone, spread
from nodes.lab.results.model import ProblemKind
from nodes.lab.results.verdict import version
from nodes.lab.scenario.model import Scenario, build_scenario
from nodes.lab.scenario.run import RunHooks, run_scenario
from nodes.lab.scenario.schema import lookup
from nodes.lab.sweep.grid import Point
from nodes.lab.sweep.model import Row, Sweep, SweptRun
from nodes.lab.sweep.numbers import numbers_of

_SEEDS = 1 << 63

Progress = Callable[[int, int], object]
"""Is told how many runs have ended, and how many of those failed."""


def sweep(
    source: str,
    points: Sequence[Point],
    seeds: int,
    executor: Executor | None = None,
    progress: Progress = lambda ended, failed: None,
) -> Sweep:
    """`source` names the scenario to `rdmalab run`. If it is cut short, it keeps what it has."""
    first = points[0]
    rows = [Row(values=point.values) for point in points]
    found = Sweep(
        version=version(),
        scenario=first.scenario.name,
        keys=[*first.values],
        seeds=seeds,
        rows=rows,
    )
    documents = (document for point in points for document in _documents(point.scenario, seeds))
    outcomes = spread(executor, _numbered, first.scenario, enumerate(documents))
    failed = 0
    progress(0, 0)
    try:
        for ended, (index, run) in enumerate(outcomes, 1):
            failed += not run.ok
            run.replay = _replay(source, points[index // seeds], run.seed)
            rows[index // seeds].runs.append(run)
            progress(ended, failed)
    except KeyboardInterrupt:
        found.stopped = INTERRUPTED
    except InputError as error:
        found.stopped = str(error)
    found.tally()
    return found


def _documents(scenario: Scenario, seeds: int) -> Iterator[dict[str, Any]]:
    # Nobody will see the capture, so it is kept only if the verdict needs it.
    counts_packets = any(expectation.packet for expectation in scenario.expectations)
    capture = "trace" if counts_packets else False
    for offset in range(seeds):
        seed = (scenario.options.seed + offset) % _SEEDS
        yield merge(scenario.document, {"seed": seed, "capture": capture})


def _numbered(first: Scenario, item: tuple[int, dict[str, Any]]) -> tuple[int, SweptRun]:
    return item[0], _run(first, item[1])


def _run(first: Scenario, document: dict[str, Any]) -> SweptRun:
    # With a folder, the run gets a process of its own, so even a crash is just one failed run.
    with alone(), scratch_folder() as out:
        scenario = build_scenario(first.name, document, first.base)
        seed = scenario.options.seed
        hooks = RunHooks(signals=threading.current_thread() is threading.main_thread())
        try:
            with own_folder(scenario) as (moved, as_users):
                result = run_scenario(moved, out, hooks).result
        except InputError as error:
            return SweptRun(seed=seed, ok=False, problems=[str(error)])
        except Exception as group:
            crash = leaves(group)[0]
            return SweptRun(seed=seed, ok=False, problems=[f"{type(crash).__name__}: {crash}"])
    if any(problem.kind is ProblemKind.INTERRUPTED for problem in result.problem_details):
        raise KeyboardInterrupt
    numbers = numbers_of(result, list(lookup(document, "nodes")))
    problems = list(map(as_users, result.problems))
    return SweptRun(seed=seed, ok=result.ok, problems=problems, numbers=numbers)


def _replay(source: str, point: Point, seed: int) -> str:
    options = point.scenario.options
    clock = "--virtual" if options.virtual else "--real"
    words = ["rdmalab", "run", source, clock, "--fabric", options.fabric, *point.flags]
    # --set outranks --seed, and the point may have set the first seed that way.
    return shlex.join([*words, "--set", f"seed={seed}"])
