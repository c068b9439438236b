"""One run of a scenario under a plan, and what was wrong with it."""

import re
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from nodes.base.errors import InputError, leaves
from nodes.base.stacks import Refusal, Stack
from nodes.base.timers import NEVER, SECOND
from nodes.host.node import Node
from nodes.lab.checks import Checks
from nodes.lab.checks.misuse import COMPLETION, DATA
from nodes.lab.explore.diagnosis import Violation, diagnose, events_before_teardown
from nodes.lab.explore.folders import own_folder
from nodes.lab.explore.forks import with_forks
from nodes.lab.explore.plan import Plan
from nodes.lab.explore.report import Met, met_in
from nodes.lab.explore.sites import FaultSites, Site, Watch
from nodes.lab.explore.workers import alone
from nodes.lab.faults.parse import parse_fault
from nodes.lab.faults.rules import Fault
from nodes.lab.loop.stalls import watchdog
from nodes.lab.loop.step import Loop, Stop, current_loop
from nodes.lab.scenario.model import Scenario
from nodes.lab.scenario.run import RunHooks, collecting_seldom, run_scenario

_NUMBERS = re.compile(r"0x[0-9a-f]+|(?<!py:)(?<!\d)\d+")
Observer = Callable[[Node], object]


class Outcome(NamedTuple):
    plan: Plan  # without the steps that hit nothing
    violations: tuple[Violation, ...] = ()  # the most telling first
    clean_error: str = ""  # how a program ended on an error that the faults had to cause
    frames: list[Site] | None = None
    ticks: int = 0
    cut_off_ns: int = 0
    met: Met = Met()
    retries_ns: int = 0  # as FaultSites found
    calls: int = 0  # likewise
    preempted: tuple[Stack, ...] = ()
    refusals: tuple[tuple[str, Refusal], ...] = ()  # each with its node

    @property
    def signature(self) -> str:
        """Equal for failures that differ only in numbers, and empty if nothing failed."""
        if not self.violations:
            return ""
        kind, text, stacks = self.violations[0]
        first, *details = general(f"{kind}: {text}").split("\n")
        if stacks and kind in ("program", "misuse"):  # where others stand differs from run to run
            first += f" at {stacks[0].location}"
        # A command's stdout and stderr may reach us in either order.
        return "\n".join([first, *sorted(details)])

    @property
    def ran_through(self) -> bool:
        """Whether more faults could tell us something new."""
        return all(violation.kind == "leak" for violation in self.violations)


def general(text: str) -> str:
    return _NUMBERS.sub("N", text)


class _Meter:
    """A run that spins, or uses up its `budget` of ticks, is taken to its time limit."""

    def __init__(self, budget: int, time_limit: int) -> None:
        self.cut_off_ns = 0
        self._budget, self._time_limit = budget or NEVER, time_limit
        self._loop: Loop | None = None

    @property
    def ticks(self) -> int:
        return self._loop.ticks if self._loop else 0

    def attach(self, node: Node) -> None:
        if not self._loop and (loop := current_loop()):
            self._loop, loop.budget, loop.on_stop = loop, self._budget, self._cut_off

    def _cut_off(self, stop: Stop) -> None:
        if self._loop and stop is Stop.SPINNING and not self.cut_off_ns:
            self.cut_off_ns, self._loop.budget = self._loop.now() + 1, NEVER
            self._loop.clock.move_to(self._loop.now() + self._time_limit)


@lru_cache(maxsize=4096)
def _fault(rule: str) -> Fault:
    return parse_fault(rule)


def attempt(
    scenario: Scenario,
    plan: Plan,
    budget: int = 0,
    frames: bool = False,
    passages: bool = False,
    watch: Watch = Watch(),  # noqa: B008
    out: Path | None = None,
) -> Outcome:
    """`budget` bounds the meter's ticks. With `frames`, it lists where more faults could strike."""

    def run(checks: Checks, *more: Observer) -> Outcome:
        sites = FaultSites(passages, watch=watch)
        return _attempt(scenario, plan, budget, frames, sites, checks, out, more)

    def once(checks: Checks) -> Outcome:
        if out or not any(node.command for node in scenario.nodes.values()):
            return run(checks)
        return with_forks(partial(run, checks), lambda: run(Checks(locates=checks.locates)))

    with alone(), collecting_seldom():
        outcome = once(Checks(locates=bool(out)))
        # The checks seldom find anything, and to locate every post costs more than a repeat.
        if not out and any(one.kind in (DATA, COMPLETION) for one in outcome.violations):
            located = once(Checks())
            return located if located.violations else outcome
        return outcome


def _attempt(
    scenario: Scenario,
    plan: Plan,
    budget: int,
    frames: bool,
    sites: FaultSites,
    checks: Checks,
    out: Path | None,
    more: Sequence[Observer],
) -> Outcome:
    capture = bool(out) or any(expectation.packet for expectation in scenario.expectations)
    options = msgspec.structs.replace(
        scenario.options, seed=plan.seed, virtual=True, capture=capture
    )
    faults = [*scenario.faults, *map(_fault, plan.rules)]
    meter = _Meter(budget, options.time_limit)
    observers = [meter.attach, checks.attach, *([sites.attach] if frames else []), *more]
    with own_folder(scenario, for_programs=True) as (moved, as_users), ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.enter_context(watchdog(lambda: meter.ticks, options.hang_limit / SECOND))
        try:
            changed = replace(moved, options=options, faults=faults)
            run = run_scenario(changed, out, RunHooks(observers=observers))
        except InputError:
            raise
        except Exception as error:
            return Outcome(plan, (_crash(leaves(error)[0]),), frames=[] if frames else None)
    for report in run.result.nodes.values():
        if report.outcome == "bad-input" and not plan.steps:
            raise InputError(as_users(report.error))
    added = run.result.faults[len(scenario.faults) :]
    steps = tuple(step for step, rule in zip(plan.steps, added, strict=True) if rule.fired)
    violations, clean_error = diagnose(
        scenario, run, checks, harmed=bool(plan.steps), cut_off=bool(meter.cut_off_ns)
    )
    return Outcome(
        Plan(plan.seed, steps),
        tuple(one._replace(text=as_users(one.text)) for one in violations),
        as_users(clean_error),
        sites.found if frames else None,
        meter.ticks,
        meter.cut_off_ns,
        met_in(events_before_teardown(scenario, run)),
        sites.retries_ns,
        sites.calls,
        preempted=tuple(run.result.preempted),
        refusals=tuple((n, one) for n, node in run.result.nodes.items() for one in node.refusals),
    )


def _crash(error: BaseException) -> Violation:
    place = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{Path(place.filename).name}:{place.lineno}"
    return Violation("crash", f"{type(error).__name__} at {where}: {error}")
