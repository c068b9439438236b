"""A run in words, for the terminal."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from nodes.api.connection import describe_status
from nodes.base.env import Event
from nodes.base.stacks import with_stacks
from nodes.base.timers import SECOND
from nodes.base.units import format_duration
from nodes.cli import network_report
from nodes.lab.results.captures import HEADERS
from nodes.lab.results.model import NodeReport, Result
from nodes.lab.scenario.model import Scenario
from nodes.lab.scenario.run import Run
from nodes.link.directory import Directory
from wire.analysis import formatting as fmt
from wire.analysis.render.ladder import ladder

_LADDER_LINES, _LADDER_FRAMES = 28, 50_000
_NODES, _LINES_PER_NODE = 6, 16
_ROUTINE = {
    "ADDR_RESOLVED",
    "ROUTE_RESOLVED",
    "started",
    "listening",
    "ended",
    "QP_LAST_WQE_REACHED",
}
_NOTABLE = {
    *("killed", "paused", "resumed", "link-down", "link-up"),
    *("fail-wr", "fail-verb", "bad-completion", "remove-device", "change-address"),
}
_ENVELOPE = {"time_ns", "node", "layer", "event"}


def heading(scenario: Scenario, directory: Directory | None) -> str:
    options, count = scenario.options, len(scenario.hosts)
    if directory:
        where = f"on {directory.hosts[0].address}"
    elif options.virtual:
        where = f"{count} {'nodes' if count > 1 else 'node'} in virtual time"
    else:
        where = f"{count} node {'processes' if count > 1 else 'process'}"
    title = ": ".join(filter(None, (scenario.name, options.description)))
    return f"{title}\n{options.fabric}, {where}, seed {options.seed}\n"


class Narrator:
    """Says what a program was told or said, or what befell its node; nothing for other events."""

    def __init__(self) -> None:
        self._broken: set[tuple[str, int]] = set()  # QPs with an error other than a flush

    def tell(self, event: Event) -> str:
        if event["layer"] == "completion" and event["status"]:
            qp = event["node"], event["qp"]
            if event["name"] != "WR_FLUSH_ERR":
                self._broken.add(qp)
            elif event["opcode"] in ("RECV", "UNDEFINED") and qp not in self._broken:
                return ""  # every disconnect flushes the receives that are still posted
        return _told(event)


def _told(event: Event) -> str:
    layer, name = event["layer"], event["event"]
    if name in _ROUTINE:
        return ""
    if name == "output" and "text" in event:
        return str(event["text"])
    if layer == "completion":
        status = f"IBV_WC_{event['name']} ({event['status']})"
        return f"{event['opcode']} on QP {event['qp']:#x}: {status}" if event["status"] else ""
    if event.get("leak"):
        return ""  # the node's report has one line for all of them
    if layer == "kernel":
        return (
            f"{event['call']}: {event['errno']}, {event['why']}"
            if "call" in event
            else str(event["why"])
        )
    if layer == "async":
        return f"IBV_EVENT_{name} on {event['element']}: {event['why']}"
    if layer == "rdma_cm" and "status" in event:
        return f"{name}, {describe_status(name, event['status'])}" if event["status"] else str(name)
    if layer in ("program", "rdma_cm") or name in _NOTABLE or "remedy" in event:
        fields = [f"{key}={event[key]}" for key in event if key not in _ENVELOPE and key != "why"]
        return " ".join([name, *fields]) + (f": {event['why']}" if event.get("why") else "")
    return ""


def timed(event: Event, text: str) -> str:
    return f"  {event['time_ns'] / SECOND:11.6f}  " + text.replace("\n", "\n" + " " * 15)


def summary(scenario: Scenario, run: Run, narrated: bool) -> Iterator[str]:
    result = run.result
    if scenario.options.capture:
        packets = run.trace.packets()
        if narrated:
            yield ""
        first = islice(packets, _LADDER_FRAMES)
        yield from ladder(first, run.trace.names, limit=_LADDER_LINES, origin_ns=result.epoch_ns)
        if next(packets, None):
            yield f"(the ladder stops after {_LADDER_FRAMES:,} frames; the capture has them all)"
        yield ""
    stories = {} if narrated else _stories(run)
    names = [name for name in result.nodes if not scenario.nodes[name].service]
    shown = sorted(names, key=lambda name: result.nodes[name].outcome == "ok")[:_NODES]
    for name in (name for name in names if name in shown):
        yield from _node(name, result.nodes[name], stories.get(name, []), result.ok)
    if len(names) > _NODES:
        yield f"and {len(names) - _NODES} more nodes"
    yield ""
    if result.network:
        yield from network_report.summary(result.network)
    yield from _verdict(result)


def _stories(run: Run) -> dict[str, list[str]]:
    """Each node's lines, with repeats folded and the middle of a long story left out."""
    stories: dict[str, list[tuple[Event, str, int]]] = defaultdict(list)
    omitted: dict[str, int] = defaultdict(int)
    narrator = Narrator()
    for event in run.trace.recording.events():
        if text := narrator.tell(event):
            story = stories[event["node"]]
            # The completions of a flush may come mixed with other events.
            reach = 0 if event.get("name") == "WR_FLUSH_ERR" else max(len(story) - 1, 0)
            if same := [at for at in range(reach, len(story)) if story[at][1] == text]:
                first, _, times = story[same[0]]
                story[same[0]] = first, text, times + 1
            else:
                story.append((event, text, 1))
            if len(story) > _LINES_PER_NODE:
                omitted[event["node"]] += story.pop(_LINES_PER_NODE // 2)[2]
    told_lines = {}
    for name, story in stories.items():
        lines = [timed(event, f"{text} (x{n})" if n > 1 else text) for event, text, n in story]
        if omitted[name]:
            lines.insert(_LINES_PER_NODE // 2, f"{'':15}... {omitted[name]} more in events.jsonl")
        told_lines[name] = lines
    return told_lines


def _node(name: str, report: NodeReport, story: list[str], as_expected: bool) -> Iterator[str]:
    yield f"{name} ({report.address}): " + ": ".join(filter(None, (report.outcome, report.error)))
    yield from story
    if lost := report.counters.get("kernel_drops"):
        yield f"{'':15}the kernel dropped {lost} datagrams here, for want of buffer"
    if report.outcome == "ok" and report.leaks:
        more = f" and {len(report.leaks) - 4} more" if len(report.leaks) > 4 else ""
        yield f"{'':15}never destroyed: {', '.join(report.leaks[:4])}{more}"
    yield from (f"{'':15}leak: {refusal}" for refusal in report.refusals)
    if not as_expected:
        yield from (f"    {line}" for line in report.traceback.splitlines())
        yield from (f"    | {line}" for line in report.last_output)


def _verdict(result: Result) -> Iterator[str]:
    for fault in result.faults:
        times = "time" if fault.fired == 1 else "times"
        yield f"fault   {fault.rule}: fired {fault.fired} {times}"
    for expectation in result.expectations:
        met = "yes" if expectation.ok else f"NO, found {expectation.shown or expectation.found}"
        yield f"expect  {expectation.expect}: {met}"
    if result.directory:
        captures = [name for name in result.files if name.endswith(".pcapng")]
        others = result.files[len(captures) :]
        listed = result.files if len(captures) <= 4 else [captures[0], "NODE.pcapng", *others]
        yield f"files   {Path(result.directory, listed[0])}, and beside it {', '.join(listed[1:])}"
    if cut := result.captures_cut:
        names = ", ".join(cut) if len(cut) <= 4 else f"{cut[0]} and {len(cut) - 1} more"
        limit = fmt.size(result.capture_limit)
        yield f"cut     {names} reached the capture_limit of {limit}"
        yield f"        past that, packets are cut to their first {HEADERS} bytes"
    took = format_duration(round(result.duration_ns, -3))
    yield f"\nPASSED in {took}" if result.ok else f"\nFAILED after {took}"
    for problem in result.problem_details:
        first, *details = with_stacks(problem.text, problem.stacks)
        yield f"  {first}"
        yield from (f"    {line}" for line in details)
    yield from (f"    {line}" for line in with_stacks("", result.preempted))
    yield from (f"WARNING: {warning}" for warning in result.warnings)
