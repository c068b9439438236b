"""What the pytest plugin does for a test that uses a lab."""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Any

import msgspec
import pytest
import trio
from _pytest.runner import runtestprotocol

from nodes.base.config import convert
from nodes.base.errors import InputError, leaves, printable
from nodes.base.timers import SECOND
from nodes.lab.checks import Checks
from nodes.lab.explore.breaks import outage, parse_breaks, time_for_breaks
from nodes.lab.explore.diagnosis import is_clean_error
from nodes.lab.explore.history import history_of
from nodes.lab.explore.plan import Choices, Plan, Tried, by_kind, deepen
from nodes.lab.explore.report import Level, Met, describe, met_in, reached_in
from nodes.lab.explore.sites import FaultSites
from nodes.lab.faults.parse import parse_fault
from nodes.lab.lab import Lab, lab_clock
from nodes.lab.loop.watch import Watch
from nodes.lab.node_handle import failure_of
from nodes.lab.results.model import NodeReport
from nodes.lab.results.recording import TRACE
from nodes.lab.results.trace import Trace
from nodes.lab.scenario.model import load_scenario
from nodes.lab.scenario.run import Run, run_scenario
from nodes.lab.scenario.schema import Options
from nodes.link.faults.spec import parse_pattern

_LISTED_LOSSES = 10
_GRACE = 2 * SECOND  # for the cleanup of a test that has been ended


class LabTest:
    """One test's runs: the one that pytest reports, and before it any of `rdma_every_loss`."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._lab: Lab | None = None
        self._checks: Checks | None = None
        self._folders: pytest.TempPathFactory | None = None
        self._plan: Plan | None = None  # None unless the test runs under every loss
        self._searching = False
        self._breaks: tuple[str, ...] = ()
        self._extra_time = 0  # for the breaks
        self._sites = FaultSites()
        self._met: Counter[Met] = Counter()  # by each run of the search
        self._runs = self._clean_errors = 0
        self._failing: dict[Plan, Plan] = {}  # each as a person would write it
        self._misuse = ""
        self._watch: Watch | None = None
        self._scenarios: list[Run] = []

    def run(self, main: Callable[[], Awaitable[object]], **trio_options: Any) -> None:
        """Stands in for trio.run."""
        if self._misuse:
            pytest.fail(self._misuse, pytrace=False)
        self._lab = self._checks = None
        self._watch = watch = Watch("the test")
        error = None
        virtual, seed = self._options.get("virtual", True), self._options.get("seed", 1)
        try:
            watch.run(main, True, _GRACE, virtual=virtual, seed=seed, **trio_options)
        except BaseExceptionGroup as group:
            # In a group, pytest would show no source, and take Ctrl-C for a failure.
            errors = leaves(group.subgroup(KeyboardInterrupt) or group)
            error = errors[0] if len(errors) == 1 else group
        except Exception as lone:
            error = lone
        if watch.verdict and isinstance(error, Exception):
            pass  # the StallError, or pytest-trio's complaint about the cancellation
        elif error and self._is_clean(error):
            self._clean_errors += int(self._searching)
        elif error:
            __tracebackhide__ = True
            raise error
        if verdict := watch.verdict or self._aftermath():
            pytest.fail(printable(verdict), pytrace=False)

    def _is_clean(self, error: BaseException) -> bool:
        """Only a break excuses an error, since a test has to survive all other faults."""
        if not (self._breaks and self._plan and self._plan.steps and self._lab):
            return False
        history = history_of(self._lab.trace.events())
        reports = (NodeReport(address="", **failure_of(leaf)) for leaf in leaves(error))
        return history.broken and all(is_clean_error(report, history) for report in reports)

    def _aftermath(self) -> str:
        problems = list(map(str, self._checks.close())) if self._checks else []
        if self._lab:
            events = (e for e in self._lab.network.recording.events() if e["layer"] == "verbs")
            problems[:0] = [f"{e['node']}: {e['why']}" for e in events if e["event"] == "misuse"]
            problems += self._lab.started.deaths(self._lab.network.recording.events())
        # A loss may keep the packet that a rule waits for from ever being sent.
        if self._lab and not (self._plan and self._plan.steps):
            problems += [f"the rule '{fault.text}' never fired" for fault in self._lab.unfired()]
        if self._failing and not self._searching and not problems:
            problems.append("the test failed under this loss once, and passed the second time")
        return "\n".join(problems)

    @asynccontextmanager
    async def lab(self, fabric: str, folders: pytest.TempPathFactory) -> AsyncIterator[Lab]:
        __tracebackhide__ = True
        self._folders = folders
        options: dict[str, Any] = self._options | {"fabric": fabric}
        if self._plan:
            self._checks = Checks()
            self._sites = FaultSites(bool(self._breaks), self._has_programs)
        if self._breaks:
            options["batch"] = False  # as FaultSites needs it
        chosen = convert({"virtual": True} | options, Options)
        observers = [self._checks.attach, self._sites.attach] if self._checks else []
        imposed = map(parse_fault, self._plan.rules if self._plan else ())
        async with trio.open_nursery() as nursery:
            self._lab = Lab(nursery, chosen, lab_clock(chosen, nursery), imposed, observers)
            with closing(self._lab) as lab:
                if self._watch and (self._plan or "time_limit" in self._options):
                    self._watch.limit(chosen.time_limit + self._extra_time)
                yield lab
                await lab.started.check_leftovers()

    def _has_programs(self, name: str) -> bool:
        """Only a node with a program can be restarted: the test itself drives any other."""
        return bool(self._lab and self._lab.programs.get(name))

    def search(self, item: pytest.Item, *arguments: Any, **options: Any) -> None:
        """Runs the test under each loss, with fresh fixtures, and keeps the first that fails."""
        try:
            depth, only, self._breaks = self._extent(*arguments, **options)
        except (InputError, TypeError) as error:
            self._misuse = f"rdma_every_loss: {error}"
            return
        self._searching = True
        root = self._try(item, Plan(self._options.get("seed", 1)))
        choices = Choices(only=only, breaks=self._breaks, outage_ns=outage(self._sites.retries_ns))
        if self._breaks:
            self._extra_time = time_for_breaks(depth, choices.outage_ns)
        if root and not choices.after(*root):
            kinds = "" if only == "*" else f" of the kinds {only}"
            self._misuse = f"rdma_every_loss: the test sends no packet{kinds} to lose"

        def run_level(level: Level, plans: Iterable[Plan]) -> Iterable[Tried]:
            return filter(None, (self._try(item, plan) for plan in plans))

        deepen([root] if root else [], choices, depth, run_level)
        self._searching = False
        self._plan = next(iter(self._failing), Plan(self._options.get("seed", 1)))

    def _extent(
        self, depth: int = 1, only: str = "*", breaks: bool | Iterable[str] = False
    ) -> tuple[int, str, tuple[str, ...]]:
        if not self._options.get("virtual", True):
            raise InputError("it needs virtual time, where a run can be repeated")
        if not isinstance(depth, int) or depth < 1:
            raise InputError(f"depth must be a whole number from 1, not {depth!r}")
        return depth, parse_pattern(only), parse_breaks(breaks, "network" in self._options)

    def _try(self, item: pytest.Item, plan: Plan) -> Tried | None:
        """None if the test failed."""
        self._plan, self._lab, self._sites = plan, None, FaultSites()
        self._runs += 1
        # With its parent as the next item, only the test's own fixtures are torn down.
        parent: Any = item.parent
        reports = runtestprotocol(item, log=False, nextitem=parent)
        item._report_sections.clear()
        item.user_properties.clear()
        if getattr(item, "cls", None):  # a method's next run gets a new `self`
            vars(item).pop("_instance", None)
            vars(item)["_obj"] = None
        sites = self._sites.found
        self._met[met_in(self._lab.trace.events()) if self._lab else Met()] += 1
        if all(report.passed for report in reports):
            return Tried(plan, sites)
        if plan.steps:
            self._failing[plan] = by_kind(plan, sites)
        return None

    def run_scenario(
        self,
        request: pytest.FixtureRequest,
        folders: pytest.TempPathFactory,
        scenario: str | Path,
        *,
        check: bool = True,
        **options: Any,
    ) -> Run:
        """Takes `load_scenario`'s keywords. A file is looked for beside the test, too."""
        __tracebackhide__ = True
        if trio.lowlevel.in_trio_run():
            raise InputError("rdma_scenario runs its own event loop; call it from a plain def test")
        if (beside := request.path.parent / scenario).is_file():
            scenario = beside
        asked = "rdma_fabric" in request.fixturenames
        chosen = {"fabric": request.getfixturevalue("rdma_fabric")} if asked else {}
        loaded = load_scenario(scenario, **self._options | chosen | options)
        run = run_scenario(loaded, folders.mktemp("rdmalab"))
        self._scenarios.append(run)
        if check and not run.result.ok:
            pytest.fail(printable("\n".join(run.result.problems)), pytrace=False)
        return run

    def annotate(self, report: pytest.TestReport) -> None:
        """Adds the ladder, the seed and the capture's path to the report of a failure."""
        if self._searching:
            return
        if report.when == "teardown":
            self._lab = self._checks = self._watch = None  # or every test's lab stays in memory
            self._scenarios = []
        if report.when != "call":
            return
        if self._runs:
            self._tell_reach(report)
        if report.failed and self._lab and self._folders:
            options = self._lab.options
            folder = self._lab.save(self._folders.mktemp("rdmalab"))
            lines = _evidence(
                self._lab.trace, options.fabric, options.seed, folder, bool(options.capture)
            )
            report.sections.append(("rdmalab", printable("\n".join([*lines, *self._losses()]))))
        for result, trace in self._scenarios[-1:] if report.failed else ():
            folder, captured = Path(result.directory or ""), TRACE in result.files
            lines = _evidence(trace, result.fabric, result.seed, folder, captured)
            report.sections.append(("rdmalab", printable("\n".join(lines))))

    def _tell_reach(self, report: pytest.TestReport) -> None:
        reached = reached_in(self._met)
        report.user_properties += [
            ("rdma_every_loss_runs", self._runs),
            ("rdma_every_loss_reached", msgspec.to_builtins(reached)),
        ]
        runs = f"{self._runs} runs, of which {self._clean_errors} ended in a clean error"
        lines = [runs, *describe(reached, "" if self._breaks else "breaks=True")]
        report.sections.append(("rdma_every_loss", "\n".join(lines)))

    def _losses(self) -> list[str]:
        if not self._failing:
            return []
        heading = f"it failed in {len(self._failing)} of {self._runs} runs, shown under the first:"
        listed = list(self._failing.values())[:_LISTED_LOSSES]
        return [heading, *(f"  {'; '.join(plan.rules)}" for plan in listed)]


def _evidence(trace: Trace, fabric: str, seed: int, folder: Path, captured: bool) -> list[str]:
    facts = f"fabric {fabric}, seed {seed} (--rdma-seed={seed})"
    if not captured:
        return [facts, f"events: {folder}"]
    return [trace.ladder() or "no packet was sent", facts, f"capture: {folder / TRACE}"]
