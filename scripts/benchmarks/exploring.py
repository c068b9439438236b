"""The runs that explore makes in a CPU second, with one worker. Runs for shrinking do not count."""

import gc
import sys
from functools import partial
from inspect import signature

from nodes.lab import load_scenario
from nodes.lab.explore import Space, explore
from scripts.benchmarks import stock
from scripts.benchmarks.workloads import Figures, cpu_seconds, scenario


def rping_rate(seconds: float) -> Figures:
    explore(load_scenario("rping"), Space(depth=0))  # imports what it needs
    gc.freeze()  # as a worker does
    runs, began = 0, cpu_seconds()
    while not runs or cpu_seconds() - began < seconds:
        # A new seed each time, so that no search gains from what an earlier one has cached.
        found = explore(load_scenario("rping", seed=2 + runs))
        if not found.ok:
            sys.exit(f"rping fails: {found.failures[0].text}")
        runs += found.runs
    return {"value": runs / (cpu_seconds() - began)}


def stock_rate(program: str, seconds: float) -> Figures:
    """Counts the programs' CPU time too. Under 0.1 seconds, it tries no fault."""
    pair = scenario(stock.pair(*stock.PAIRS[program]))
    # Losses alone, so that a revision that knows no races makes the same runs.
    losses = partial(Space, races=False) if "races" in signature(Space).parameters else Space
    explore(pair, losses(depth=0))
    gc.freeze()
    began = cpu_seconds()
    found = explore(pair, losses(depth=int(seconds >= 0.1)))
    if not found.complete:
        sys.exit(f"{program}: {found.stopped}")
    return {"value": found.runs / (cpu_seconds() - began), "explored": found.runs}
