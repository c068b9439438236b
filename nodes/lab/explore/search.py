"""Chooses the runs, level by level or at random, and groups what they find."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import islice

from nodes.base.config import within
from nodes.base.errors import InputError
from nodes.base.scratch import guarded
from nodes.kernel.command import parse_regex
from nodes.lab.explore.breaks import outage, parse_breaks, time_for_breaks
from nodes.lab.explore.forks import forking
from nodes.lab.explore.plan import (
    MOST_RANDOM_BREAKS,
    Choices,
    Harm,
    Plan,
    Tried,
    deepen,
    random_plan,
)
from nodes.lab.explore.races import AFFORDABLE_CALLS, SOCKET_DELAYS
from nodes.lab.explore.report import CleanError, Exploration, Failure, Leak, Level, Met, reached_in
from nodes.lab.explore.shrink import shrink
from nodes.lab.explore.sites import Frame, Opening, Watch
from nodes.lab.explore.trial import Outcome, attempt, general
from nodes.lab.explore.workers import INTERRUPTED, WorkerDied, spread
from nodes.lab.results.verdict import version
from nodes.lab.scenario.files import override
from nodes.lab.scenario.model import Scenario, build_scenario

MOST_GROUPS = 20
"""Later groups are reported as they were found, neither shrunk nor saved."""

# Scheduler rounds. A program may poll once a millisecond through all of the CM's retries.
_SPARE_TICKS, _TICKS_FACTOR = 300_000, 50
_TICKS_IN_A_TASK = 2500
_SEEDS = 1 << 63


@dataclass(frozen=True)
class Space:
    """What to try."""

    depth: int = 1
    harms: tuple[Harm, ...] = (Harm(),)
    orders: int = 1
    only: str = "*"
    random: int = 0
    max_runs: int | None = None
    breaks: bool | tuple[str, ...] = False  # all kinds, or those named
    races: bool | None = None  # None tries them for commands, unless `only` names packets
    after: str | None = None  # faults are added once some node's output has matched this


Progress = Callable[[Level], object]


def explore(
    scenario: Scenario,
    space: Space | None = None,
    executor: Executor | None = None,
    progress: Progress = lambda level: None,
) -> Exploration:
    """The answer does not depend on the executor. After Ctrl-C it covers the runs so far."""
    with guarded(), forking():
        return _Search(scenario, space or Space(), executor, progress).run()


def scenario_for_breaks(scenario: Scenario, extra_time: int = 0) -> Scenario:
    """Turns batches off. A rule with `on=` splits them, so runs would count packets differently."""
    options = {"batch": False, "time_limit": f"{scenario.options.time_limit + extra_time}ns"}
    return build_scenario(
        scenario.name, override(scenario.document, (), (), options), scenario.base
    )


def _tried(outcome: Outcome) -> Tried:
    return Tried(outcome.plan, outcome.frames if outcome.frames and outcome.ran_through else ())


def _intricacy(plan: Plan) -> tuple[int, int]:
    """A loss is simpler than a preemption, and replays in real time too."""
    return len(plan.steps), sum(bool(step.call) for step in plan.steps)


class _Search:
    def __init__(
        self, scenario: Scenario, space: Space, executor: Executor | None, progress: Progress
    ) -> None:
        self._space, self._breaks = (
            space,
            parse_breaks(space.breaks, bool(scenario.options.network)),
        )
        self._scenario = scenario_for_breaks(scenario) if self._breaks else scenario
        races = False if space.races is None and space.only != "*" else space.races
        self._delays = SOCKET_DELAYS if races is not False else ()
        after = None if space.after is None else within("--after", parse_regex, space.after)
        self._watch = Watch(races, races is not False or "socket" in self._breaks, after)
        self._own_limit = scenario.options.time_limit
        self._executor, self._progress = executor, progress
        self._found = Exploration(
            version=version(),
            scenario=scenario.name,
            fabric=scenario.fabric.name,
            seed=scenario.options.seed,
            breaks=list(self._breaks),
        )
        self._failures: dict[str, Outcome] = {}
        self._clean: dict[str, Outcome] = {}
        self._roots: dict[Plan, Outcome] = {}  # the runs with no fault added
        self._counts: Counter[str] = Counter()
        self._leaks: dict[tuple[str, str, str], Leak] = {}
        self._met: Counter[Met] = Counter()
        self._budget, self._chunk = 0, 1

    def run(self) -> Exploration:
        found = self._found
        try:
            self._search()
            groups = list(self._failures.values())[:MOST_GROUPS]
            faulty = [self._with_frames(outcome) for outcome in groups if outcome.plan.steps]
            arguments = self._scenario, faulty, self._budget, bool(self._breaks), set(self._roots)
            for outcome in spread(self._executor, shrink, *arguments):
                self._failures[outcome.signature] = outcome
        except KeyboardInterrupt:
            found.stopped = INTERRUPTED
        except WorkerDied as error:
            found.stopped, error.found = str(error), found
            self._sum_up().ok = False
            raise
        return self._sum_up()

    def _with_frames(self, failure: Outcome) -> Outcome:
        """Up to its first fault, a run is the same as that without any."""
        root = self._roots.get(Plan(failure.plan.seed))
        return (
            failure._replace(frames=root.frames)
            if root and len(failure.plan.steps) == 1
            else failure
        )

    def _sum_up(self) -> Exploration:
        found = self._found
        found.complete = not found.stopped
        found.reached = reached_in(self._met)
        found.ok, found.leaks = not self._failures, list(self._leaks.values())
        found.failures = [self._failure(outcome) for outcome in self._failures.values()]
        found.clean_errors = [
            CleanError(outcome.clean_error, self._counts[key], outcome.plan.rules)
            for key, outcome in self._clean.items()
        ]
        return found

    def _search(self) -> None:
        space, found, seed = self._space, self._found, self._scenario.options.seed
        seeds = (Plan((seed + order) % _SEEDS) for order in range(space.orders))
        roots = list(self._level(Level(0, space.orders), seeds, frames=True))
        self._roots = {root.plan: root for root in roots}
        sites = roots[0].frames or []
        found.frames = sum(isinstance(site, Frame) for site in sites)
        self._budget = _SPARE_TICKS + _TICKS_FACTOR * roots[0].ticks
        self._chunk = max(_TICKS_IN_A_TASK // max(roots[0].ticks, 100), 1)
        if not roots[0].ran_through:
            if space.depth or space.random:
                found.stopped = "the scenario fails with no fault added"
            return
        if space.after and not any(isinstance(site, Opening) for site in sites):
            raise InputError(f"--after: no node's output matches {space.after!r}")
        breaks = self._breaks, outage(roots[0].retries_ns)
        choices = Choices(space.harms, space.only, *breaks, self._delays)
        starts = list(map(_tried, roots))
        if sites and space.only != "*" and not any(choices.after(*start) for start in starts):
            raise InputError(f"--only: the scenario sends no packet of the kinds {space.only}")
        if self._breaks:
            most = max(space.depth, MOST_RANDOM_BREAKS if space.random else 0)
            extra_time = time_for_breaks(most, choices.outage_ns)
            self._scenario = scenario_for_breaks(self._scenario, extra_time)
        deepen(starts, self._affordable(choices, roots), space.depth, self._deeper)
        if space.random and not found.stopped:
            steps = choices._replace(harms=()).after(Plan(seed), sites)
            races = [step for step in steps if step.harm.action in ("preempt", "delay socket")]
            others = [step for step in steps if step not in races], races
            mixes = (random_plan(seed, n, sites, space.only, *others) for n in range(space.random))
            deque(self._level(Level(None, space.random), mixes, frames=False), maxlen=0)

    def _affordable(self, choices: Choices, roots: list[Outcome]) -> Choices:
        """Unless races were asked for, fewer preemptions are tried the more a run costs."""
        if self._space.races or not (self._space.depth and roots[0].calls):
            return choices
        fewer = choices._replace(most_preemptions=AFFORDABLE_CALLS // roots[0].calls)
        for start in map(_tried, roots):
            self._found.spared += len(choices.after(*start)) - len(fewer.after(*start))
        return fewer

    def _deeper(self, level: Level, plans: Iterable[Plan]) -> Iterable[Tried]:
        if self._found.stopped:
            return ()
        return map(_tried, self._level(level, plans, frames=level.faults != self._space.depth))

    def _level(self, level: Level, plans: Iterable[Plan], frames: bool) -> Iterator[Outcome]:
        found, most = self._found, self._space.max_runs
        found.levels.append(level)
        if most is not None and most - found.runs < level.planned:
            plans = islice(plans, most - found.runs)
            found.stopped = f"it reached the limit of {most:,} runs"
        self._progress(level)
        arguments = self._scenario, plans, self._budget, frames, bool(self._breaks), self._watch
        for outcome in spread(self._executor, attempt, *arguments, chunk=self._chunk):
            found.runs += 1
            level.runs += 1
            self._met[outcome.met] += 1
            for node, refusal in outcome.refusals:
                leak = Leak(node, refusal, 0, outcome.plan.rules)
                self._leaks.setdefault((node, refusal.call, refusal.location), leak).runs += 1
            if outcome.violations:
                level.failed += 1
                self._group(self._failures, outcome.signature, outcome)
            elif outcome.clean_error:
                level.clean_errors += 1
                self._group(self._clean, general(outcome.clean_error), outcome)
            self._progress(level)
            yield outcome

    def _group(self, groups: dict[str, Outcome], key: str, outcome: Outcome) -> None:
        self._counts[key] += 1
        if key not in groups or _intricacy(outcome.plan) < _intricacy(groups[key].plan):
            groups[key] = outcome._replace(frames=None)

    def _failure(self, outcome: Outcome) -> Failure:
        first, *others = outcome.violations
        limit = outcome.cut_off_ns or self._scenario.options.time_limit
        return Failure(
            kind=first.kind,
            text=first.text,
            stacks=[*first.stacks, *outcome.preempted],
            also=[f"{other.kind}: {other.text}" for other in others[:8]],
            runs=self._counts[outcome.signature],
            faults=outcome.plan.rules,
            seed=outcome.plan.seed,
            time_limit_ns=None if limit == self._own_limit else limit,
        )
