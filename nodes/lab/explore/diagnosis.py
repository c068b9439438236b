"""What was wrong with a run, and whether its errors were only what its faults had to cause."""

from collections.abc import Iterator
from typing import NamedTuple

from nodes.base.env import Event
from nodes.base.stacks import Stack
from nodes.lab.checks import Checks
from nodes.lab.explore.history import History, history_of
from nodes.lab.results.model import UNFINISHED, NodeReport, Problem, ProblemKind, Result
from nodes.lab.scenario.model import Scenario
from nodes.lab.scenario.run import Run
from nodes.verbs.types import WcStatus

_GIVING_UP = (WcStatus.RETRY_EXC_ERR, WcStatus.WR_FLUSH_ERR)
_FLUSHED = {"event": "completion", "status": WcStatus.WR_FLUSH_ERR}
_NO_FAILURE = ("ok", "killed", *UNFINISHED)
_ENDLESS = {ProblemKind.STALLED: "hang", ProblemKind.TIME_LIMIT: "time-limit"}
_NEVER_CLEAN = (ProblemKind.DIED, ProblemKind.MISUSE)
_LAST_LINES = 3  # of a command's output
_UNMET = (ProblemKind.UNMET_EXPECTATION, ProblemKind.UNFIRED_RULE)


class Violation(NamedTuple):
    kind: str  # misuse, data, completion, crash, program, hang, time-limit, expectation or leak
    text: str
    stacks: tuple[Stack, ...] = ()


def diagnose(
    scenario: Scenario, run: Run, checks: Checks, harmed: bool, cut_off: bool
) -> tuple[tuple[Violation, ...], str]:
    """The violations, the most telling first, and the clean error that the run ended in, if any."""
    result = run.result
    reports = {name: one for name, one in result.nodes.items() if not scenario.nodes[name].service}
    problems = [
        problem
        for problem in result.problem_details
        # An added fault may keep the packet that a rule waits for from ever being sent.
        if not (harmed and problem.kind is ProblemKind.UNFIRED_RULE)
    ]
    clean_error = ""
    if problems and all(problem.kind not in _NEVER_CLEAN for problem in problems):
        clean_error = _clean_error(
            reports, history_of(events_before_teardown(scenario, run), checks.deserted)
        )
    violations = [Violation(misuse.kind, misuse.message) for misuse in checks.close()]
    if not clean_error:
        problems.sort(key=lambda problem: (_remoteness(problem, result), _failed_at(problem, run)))
        violations += _classified(problems, result, cut_off)
        violations.sort(key=lambda violation: violation.kind != "misuse")
    violations += [
        Violation("leak", f"{name} never freed {', '.join(report.leaks[:8])}")
        for name, report in reports.items()
        if report.leaks
    ]
    return tuple(dict.fromkeys(violations)), clean_error


def events_before_teardown(scenario: Scenario, run: Run) -> list[Event]:
    """Stopping a program flushes its QPs and closes its connections, which it never hears of."""
    last = min(run.result.duration_ns, scenario.options.time_limit - 1)
    return [event for event in run.trace.recording.events() if event["time_ns"] <= last]


def is_clean_error(report: NodeReport, history: History, name: str = "") -> bool:
    """Whether a program that failed only passed on what the run's faults had to cause."""
    if report.signal:
        return False
    if report.exit and not report.cause:
        # It has heard nothing, so a deadline of its own or its TCP has shown it that the peer is
        # gone. If it has heard and then connected again, its failure is something else.
        return history.broken and name not in history.told
    if report.timed_out:  # a deadline of its own is how a program notices a silent peer
        return history.broken
    return _lost_its_connection(report) and (history.broken or bool(history.spent))


def _lost_its_connection(report: NodeReport) -> bool:
    cause = report.cause
    return bool(cause) and (cause["event"] != "completion" or cause["status"] in _GIVING_UP)


def _clean_error(reports: dict[str, NodeReport], history: History) -> str:
    """A program may end on such an error, and leave its peers waiting."""
    failed = [name for name, one in reports.items() if one.outcome not in _NO_FAILURE]
    if not failed:
        return _left_waiting(reports, history)
    if not all(is_clean_error(reports[name], history, name) for name in failed):
        return ""
    first = min(failed, key=lambda name: name not in history.spent)
    return f"{first}: {reports[first].error}"


def _left_waiting(reports: dict[str, NodeReport], history: History) -> str:
    """Waiting is no hang if the program that it waits for has gone, and nothing has said so.

    A daemon is never gone: it is there to be reconnected to, even after a restart.
    """
    waiting = {name for name, one in reports.items() if one.outcome in UNFINISHED}
    ended = history.ended & set(reports)
    if not waiting or any(one.outcome == "ok" for n, one in reports.items() if n not in ended):
        return ""
    restarted = {name for name, one in reports.items() if one.restarts}
    if waiting <= restarted and ended:
        return f"{min(waiting)} was restarted when {min(ended)} had no more use for it"
    if waiting & history.aware:
        return ""
    if restarted:
        unaware = min(waiting - restarted or waiting)
        return f"{min(restarted)} was restarted, and {unaware} never heard of it"
    if left := history.spent - waiting:
        return f"{min(left)} gave up and left, and {min(waiting)} never heard of it"
    if ended and history.broken:
        return f"{min(ended)} left, and {min(waiting)} never heard of it"
    return ""


def _remoteness(problem: Problem, result: Result) -> int:
    """A program that fails takes its connections with it, so its peers' errors say less."""
    if problem.node is None or problem.kind in (*_UNMET, ProblemKind.MISNAMED_FIELD):
        return 3
    if problem.kind is ProblemKind.MISUSE:
        return -2
    if problem.kind is ProblemKind.DIED:
        return -1
    report = result.nodes[problem.node]
    if report.cause == _FLUSHED:
        return 2
    return int(_lost_its_connection(report))


def _failed_at(problem: Problem, run: Run) -> int:
    """Of two programs that fail, the later has often only lost its peer, as by TCP."""
    has_failed = problem.kind is ProblemKind.PROGRAM_FAILED
    ends = run.trace.events("ended", problem.node) if has_failed else []
    times = (end["time_ns"] for end in ends if end.get("outcome") == "failed")
    return int(next(times, run.result.duration_ns))


def _classified(problems: list[Problem], result: Result, cut_off: bool) -> Iterator[Violation]:
    waits = [f"{name}: {wait}" for name, report in result.nodes.items() for wait in report.waits]
    waiting = "".join(f"\n{wait}" for wait in waits[:16])
    waiting += "".join(_printed(name, one) for name, one in result.nodes.items() if one.waits)
    stacks = tuple(stack for one in result.nodes.values() if one.waits for stack in one.stacks)[:16]
    for problem in problems:
        if problem.kind in _ENDLESS and cut_off:
            yield Violation("time-limit", f"the run kept busy without end{waiting}", stacks)
        elif problem.kind in _ENDLESS:
            yield Violation(_ENDLESS[problem.kind], problem.text + waiting, stacks)
        elif problem.kind is ProblemKind.MISUSE:
            yield Violation("misuse", problem.text, problem.stacks)
        elif problem.kind in _UNMET:
            yield Violation("expectation", problem.text)
        elif problem.kind is not ProblemKind.WAITING:
            printed = _printed(problem.node, result.nodes[problem.node]) if problem.node else ""
            yield Violation("program", problem.text + printed, problem.stacks)


def _printed(name: str, report: NodeReport) -> str:
    return "".join(f"\n{name} | {line}" for line in report.last_output[-_LAST_LINES:])
