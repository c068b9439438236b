"""Judges a finished run."""

from collections.abc import Iterator
from functools import cache, partial
from importlib import metadata

from msgspec.structs import replace

from nodes.base.stacks import Stack, stacks_in
from nodes.lab.faults.counts import took_effect, total
from nodes.lab.results.model import (
    FATAL,
    UNFINISHED,
    ExpectationReport,
    FaultReport,
    NodeReport,
    Outcome,
    Problem,
    ProblemKind,
    Result,
)
from nodes.lab.results.trace import Trace
from nodes.lab.scenario.expectations import Expectation, count_in_reports, misnamed_field
from nodes.lab.scenario.model import Scenario
from nodes.lab.scenario.supervisor import Ending
from wire.network_report import NetworkReport, describe_deadlock

_KIND_OF_OUTCOME: dict[Outcome, ProblemKind] = {
    "failed": ProblemKind.PROGRAM_FAILED,
    "crashed": ProblemKind.CRASHED,
    "hung": ProblemKind.HUNG,
    "bad-input": ProblemKind.BAD_INPUT,
}
_WAITING_NODES = _WAITS_PER_NODE = _OUTPUT_ENDS = 8


@cache
def version() -> str:
    try:
        return metadata.version("rdmalab")
    except metadata.PackageNotFoundError:
        return "unknown"


def judge(scenario: Scenario, ending: Ending, trace: Trace) -> Result:
    reports = ending.reports
    for host in trace.hosts if scenario.fabric.name == "ib" else ():
        if host.name in reports:
            reports[host.name].lid = host.lid
    expectations = _check_expectations(scenario.expectations, ending, trace)
    faults = _check_faults(scenario, ending)
    problems = _misuses(scenario.expectations, reports, trace)
    problems += [
        problem
        for name, report in reports.items()
        if (problem := _program_problem(name, report, scenario.expectations, trace))
    ]
    problems += _deaths(scenario.expectations, reports, trace)
    problems += _bad_completions(scenario.expectations, reports, trace)
    # A node that could not go on has lost its counts, so these checks would only mislead.
    if ending.lost:
        problems.append(ending.lost)
    elif not any(report.outcome in FATAL for report in reports.values()):
        problems += _cut_short(scenario, ending, trace)
        problems += [_unfired(fault) for fault in faults if not fault.ok]
        problems += _unmet(scenario.expectations, expectations, trace)
        problems += _misnamed_fields(scenario.expectations, expectations, trace)
    expired = _expired(ending.network)
    if problems and expired:  # the programs can only tell that nothing came
        first = problems[0]
        problems[0] = replace(first, text=f"{first.text}\n{expired[0]}")
    return Result(
        version=version(),
        scenario=scenario.name,
        ok=not problems,
        problems=[problem.text for problem in problems],
        problem_details=problems,
        preempted=_preempted(trace) if problems and scenario.faults else [],
        fabric=scenario.fabric.name,
        virtual=scenario.options.virtual,
        seed=scenario.options.seed,
        epoch_ns=ending.epoch_ns,
        duration_ns=ending.duration_ns,
        network=ending.network,
        nodes=reports,
        faults=faults,
        expectations=expectations,
        warnings=_passed_by(reports, scenario)
        + _unmarked(scenario)
        + ([] if problems else expired),
    )


def _expired(network: NetworkReport | None) -> list[str]:
    if not (network and network.expired):
        return []
    return [
        f"{network.expired[0]}. Raise grh.hop_limit in the program's address vector (64 is "
        "usual), or put both nodes on one switch"
    ]


def _unmarked(scenario: Scenario) -> list[str]:
    network, nodes = scenario.options.network, scenario.nodes.values()
    if not network or network.marking or all(n.settings.congestion != "dcqcn" for n in nodes):
        return []
    return ["DCQCN could slow no flow, since no switch marks packets; set network.ecn = true"]


def _passed_by(reports: dict[str, NodeReport], scenario: Scenario) -> list[str]:
    hosts = sum(bool(report.counters.get("commands")) for report in reports.values())
    senders = [report.counters for report in reports.values()]
    if scenario.fabric.services:  # with which the ports talk by themselves
        senders = [report.qp_counters for report in reports.values()]
    if hosts < 2 or any(counters.get("tx_packets") for counters in senders):
        return []
    return [
        f"{hosts} hosts ran commands, but no RDMA packet moved. If they talked, it was past the "
        "lab, as over TCP, where no fault or capture reaches; choose their RDMA transport"
    ]


def _cut_short(scenario: Scenario, ending: Ending, trace: Trace) -> list[Problem]:
    """An early end is no problem if the scenario expects it of every program that it stopped."""
    reports = ending.reports
    foreseen = {(e.node, e.outcome) for e in scenario.expectations if e.accepts(1)}
    unforeseen = [
        name
        for name, report in reports.items()
        if report.outcome in UNFINISHED and (name, report.outcome) not in foreseen
    ]
    if not ending.cut_short or (not unforeseen and len(reports) == len(scenario.nodes)):
        return []
    why = ending.cut_short
    if ending.network and ending.network.deadlock:
        why = replace(why, text=f"{why.text}; {describe_deadlock(ending.network.deadlock)}")
    if starved := next(_without_receives(ending, trace), None):
        why = replace(why, text=f"{why.text}; {starved}")
    daemons = [name for name, report in reports.items() if report.outcome == "ok" and report.waits]
    return [why] + [
        problem
        for name in [*unforeseen, *daemons][:_WAITING_NODES]
        for problem in _waiting(name, reports[name])
    ]


def _without_receives(ending: Ending, trace: Trace) -> Iterator[str]:
    """The QPs that were still answering RNR NAKs for one packet as the run ended."""
    for name, report in ending.reports.items():
        retries = trace.events("retry", name) if report.qp_counters.get("rnr_naks_received") else []
        latest: dict[tuple[int, int], int] = {}
        for retry in (retry for retry in retries if retry.get("cause") == "rnr_nak"):
            now, packet = retry["time_ns"], (retry["qp"], retry["psn"])
            if ending.duration_ns - now < 2 * (now - latest.get(packet, now)):
                yield f"QP {packet[0]:#x} of {name} keeps retrying, as its peer posts no receive"
            latest[packet] = now


def _waiting(name: str, report: NodeReport) -> list[Problem]:
    """The waits of a Python program come first, and have no stacks."""
    places: list[tuple[Stack, ...]] = [()] * (len(report.waits) - len(report.stacks))
    places += [(stack,) for stack in report.stacks]
    return [
        Problem(ProblemKind.WAITING, name, f"{name}: {wait}", place)
        for wait, place in zip(report.waits[:_WAITS_PER_NODE], places, strict=False)
    ]


def _unmet(
    expectations: list[Expectation], checked: list[ExpectationReport], trace: Trace
) -> list[Problem]:
    return [
        Problem(
            ProblemKind.UNMET_EXPECTATION,
            e.node,
            f"expected {e}, but found {report.shown or report.found}" + _printed(e, trace),
        )
        for e, report in zip(expectations, checked, strict=True)
        if not report.ok
    ]


def _printed(expectation: Expectation, trace: Trace) -> str:
    if expectation.output is None or not (node := expectation.node):
        return ""
    lines = [line[:500] for line in trace.output(node).splitlines()]
    if (more := len(lines) - 2 * _OUTPUT_ENDS) > 1:
        lines[_OUTPUT_ENDS:-_OUTPUT_ENDS] = [
            f"... {more:,} more lines in {node}.out and {node}.err"
        ]
    return "".join(f"\n{node} | {line}" for line in lines) or f"\n{node} printed nothing"


def _deaths(
    expectations: list[Expectation], reports: dict[str, NodeReport], trace: Trace
) -> list[Problem]:
    """A shell may hide them from the command's status. A scenario may be about them."""
    wanted = {e.node for e in expectations if e.event == "died" and not e.accepts(0)}
    return [
        Problem(ProblemKind.DIED, name, f"{name}: {why}", stacks)
        for name, report in reports.items()
        if report.counters.get("deaths") and not wanted & {None, name}
        for why, stacks in {e["why"]: stacks_in(e) for e in trace.events("died", name)}.items()
    ]


def _misuses(
    expectations: list[Expectation], reports: dict[str, NodeReport], trace: Trace
) -> list[Problem]:
    """A scenario may be about one. They come first, since other problems follow from them."""
    wanted = [e for e in expectations if e.event == "misuse" and not e.accepts(0)]
    if not any(report.counters.get("misuses") for report in reports.values()):
        return []
    return [
        Problem(
            ProblemKind.MISUSE, event["node"], f"{event['node']}: {event['why']}", stacks_in(event)
        )
        for event in trace.events("misuse")
        if not any(expectation.fits_event(event) for expectation in wanted)
    ]


def _bad_completions(
    expectations: list[Expectation], reports: dict[str, NodeReport], trace: Trace
) -> list[Problem]:
    """What the completion checker found fails the run, unless the scenario is about it."""
    wanted = {
        expectation.node
        for expectation in expectations
        if expectation.event == "bad-completion" or expectation.counter == "bad_completions"
        if not expectation.accepts(0)
    }
    return [
        Problem(
            ProblemKind.BAD_COMPLETION,
            name,
            f"{name} got a bad completion: {trace.events('bad-completion', name)[0]['why']}",
        )
        for name, report in reports.items()
        if report.counters.get("bad_completions") and not wanted & {None, name}
    ]


def _misnamed_fields(
    expectations: list[Expectation], checked: list[ExpectationReport], trace: Trace
) -> list[Problem]:
    """A misspelt field matches nothing, so `count = 0` with one could never fail."""
    unmatched = [
        expectation
        for expectation, report in zip(expectations, checked, strict=True)
        if expectation.where and not report.found
    ]
    fields: dict[str | None, set[str]] = {expectation.event: set() for expectation in unmatched}
    for event in trace.recording.events() if unmatched else ():
        if event["event"] in fields:
            fields[event["event"]].update(event)
    return [
        Problem(ProblemKind.MISNAMED_FIELD, e.node, f"{e}: {why}")
        for e in unmatched
        if (why := misnamed_field(e, fields[e.event]))
    ]


def _unfired(fault: FaultReport) -> Problem:
    why = f"only {fault.candidates} matched it" if fault.candidates else "nothing matched it"
    text = f"the rule '{fault.rule}' never fired: {why} before the run ended"
    return Problem(ProblemKind.UNFIRED_RULE, None, text)


def _program_problem(
    name: str, report: NodeReport, expectations: list[Expectation], trace: Trace
) -> Problem | None:
    """A program may fail if the scenario expects that, or expects the event that made it fail."""
    if report.outcome not in _KIND_OF_OUTCOME:
        return None
    for expectation in expectations:
        if (
            report.outcome == "failed"
            and expectation.node in (None, name)
            and not expectation.accepts(0)
        ):
            if report.exit is not None and expectation.exit == report.exit:
                return None
            # The cause of a command's failure is only our guess, so it excuses nothing.
            same_event = (
                report.exit is None and report.cause and expectation.event == report.cause["event"]
            )
            if expectation.outcome == "failed" or (
                same_event and expectation.status in (None, report.cause["status"])
            ):
                return None
    verb = "" if report.outcome == "bad-input" else f" {report.outcome}"
    # A crash behind a shell is a problem of its own, which has the stacks.
    stacks = () if report.counters.get("deaths") and not report.signal else tuple(report.stacks)
    if report.exit:  # mpirun kills the other ranks, and gives the status of the one that failed
        alike = (event for event in trace.events("exited") if event["status"] == report.exit)
        stacks = (*stacks_in(next(alike, {})), *stacks)
    return Problem(_KIND_OF_OUTCOME[report.outcome], name, f"{name}{verb}: {report.error}", stacks)


def _preempted(trace: Trace) -> list[Stack]:
    events = trace.events("preempted")
    return list(dict.fromkeys(stack for e in events for stack in stacks_in(e)))[:_WAITS_PER_NODE]


def _check_faults(scenario: Scenario, ending: Ending) -> list[FaultReport]:
    checked = []
    sources = [*(report.faults for report in ending.reports.values()), ending.network_faults]
    for index, fault in enumerate(scenario.faults):
        counts = total(source[index] for source in sources if source)
        checked.append(FaultReport(fault.text, *counts, took_effect(fault, counts)))
    return checked


def _check_expectations(
    expectations: list[Expectation], ending: Ending, trace: Trace
) -> list[ExpectationReport]:
    reports, epoch_ns = ending.reports, ending.epoch_ns
    known = [count_in_reports(expectation, reports) for expectation in expectations]
    for index, e in enumerate(expectations):
        if e.of_command and e.node in reports:
            known[index] = e.count_in_command(reports[e.node].exit, partial(trace.output, e.node))
    found = [count or 0 for count in known]
    unknown = [(index, e) for index, e in enumerate(expectations) if known[index] is None]
    if of_events := [(index, e) for index, e in unknown if e.event]:
        wanted = {e.event for _, e in of_events}
        for event in trace.recording.events():
            if event["event"] in wanted:
                for index, expectation in of_events:
                    found[index] += expectation.fits_event(event)
    if of_packets := [(index, e) for index, e in unknown if e.packet]:
        names = trace.names
        for packet in trace.packets():
            ends = names.get(packet.src, packet.src), names.get(packet.dst, packet.dst)
            for index, expectation in of_packets:
                found[index] += expectation.fits_packet(
                    packet.kinds, *ends, packet.time_ns - epoch_ns
                )
    return [
        _measured(expectation, ending.network)
        if expectation.measure
        else ExpectationReport(str(expectation), count, expectation.accepts(count))
        for expectation, count in zip(expectations, found, strict=True)
    ]


def _measured(expectation: Expectation, network: NetworkReport | None) -> ExpectationReport:
    measure, text = expectation.measure, str(expectation)
    assert measure
    values = measure.values(network, expectation.from_, expectation.to) if network else []
    known = [value for value in values if value is not None]
    if not values or len(known) < len(values):
        lacks = "has not finished" + (", or is not RC" if expectation.flow == "slowdown" else "")
        why = f"a flow that {lacks}" if values else f"no {measure.subject} that fits"
        return ExpectationReport(text, 0, False, why)
    found = measure.combine(known)
    return ExpectationReport(text, found, expectation.accepts(found), measure.show(found))
