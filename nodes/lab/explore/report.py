"""What an exploration gives: the structures of explore.json, and what its programs met."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from msgspec import Struct, field

from nodes.base.env import Event
from nodes.base.giving_up import GAVE_UP, GiveUp
from nodes.base.stacks import Refusal, Stack
from nodes.verbs.types import WcStatus
from wire.analysis.formatting import count

_HARMLESS = (WcStatus.SUCCESS, WcStatus.WR_FLUSH_ERR)  # an orderly disconnect flushes too
_FATAL = frozenset({"QP_FATAL", "QP_REQ_ERR", "QP_ACCESS_ERR", "CQ_ERR", "DEVICE_FATAL"})
_MOST_NOTES = 8
FORMAT = 1


class Level(Struct):
    """The sets of `faults` faults. None stands for the random mixes."""

    faults: int | None
    planned: int
    runs: int = 0
    failed: int = 0
    clean_errors: int = 0


class Failure(Struct, kw_only=True):
    """A group of runs that failed in the same way, by its simplest member."""

    kind: str
    text: str
    stacks: list[Stack] = []
    also: list[str]
    runs: int
    faults: list[str]
    seed: int
    time_limit_ns: int | None = None  # if not the scenario's: cut short, or stretched for breaks
    scenario: str | None = None
    capture: str | None = None
    replay: str | None = None
    repeats: bool | None = None  # whether the saved scenario failed too


class CleanError(Struct):
    text: str
    runs: int
    faults: list[str]


class Leak(Struct):
    """A destroy call that failed with EBUSY, as in the first run that had it."""

    node: str
    refusal: Refusal
    runs: int
    faults: list[str]


class Reached(Struct):
    """By name, the number of runs in which a program met each."""

    completions: dict[str, int] = {}
    cm_events: dict[str, int] = {}
    async_events: dict[str, int] = {}
    broken_runs: int = 0  # in which a connection broke
    notes: dict[str, int] = {}  # that the lab made about a command


class Exploration(Struct, kw_only=True):
    format: int = FORMAT
    version: str
    scenario: str
    fabric: str
    seed: int
    ok: bool = True
    complete: bool = False  # whether all that was asked for has run
    stopped: str = ""  # why it ended early
    frames: int = 0  # in the run with no added fault
    runs: int = 0
    spared: int = 0  # single races that were left out, since its runs are long
    levels: list[Level] = []
    failures: list[Failure] = []
    clean_errors: list[CleanError] = []
    leaks: list[Leak] = []
    breaks: list[str] = []  # the kinds that were tried
    reached: Reached = field(default_factory=Reached)


class Met(NamedTuple):
    completions: frozenset[str] = frozenset()
    cm_events: frozenset[str] = frozenset()
    async_events: frozenset[str] = frozenset()
    broke: bool = False  # whether a connection that was up failed, or lost one of its nodes
    notes: frozenset[str] = frozenset()


def met_in(events: Iterable[Event]) -> Met:
    completions, cm_events, async_events, notes = set(), set(), set(), set()
    connected: set[tuple[str, int]] = set()
    broke = False

    for event in events:
        layer, name = event["layer"], event["event"]
        if layer == "completion":
            completions.add(event["name"])
            broke |= event["status"] not in _HARMLESS
        elif layer == "rdma_cm" and "status" in event:
            cm_events.add(name)
        elif layer == "async":
            async_events.add(name)
            broke |= name in _FATAL
        elif layer == "qp" and name == "qp-state":
            change = connected.add if event["new"] in ("RTR", "RTS") else connected.discard
            change((event["node"], event["qp"]))
        elif layer == "fault" and name == "killed":
            broke |= bool(connected)
        elif layer == "tcp" and name == GAVE_UP:
            broke |= bool(connected) and event["cause"] == GiveUp.TCP_RETRIES
        elif (layer, name) == ("kernel", "note"):
            notes.add(f"{event['node']}: {event['why']}")
    met = frozenset(completions), frozenset(cm_events), frozenset(async_events)
    return Met(*met, broke, frozenset(notes))


def reached_in(runs: Counter[Met]) -> Reached:
    def tally(part: str) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for met, number in runs.items():
            counts.update(dict.fromkeys(getattr(met, part), number))
        return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))

    broken = sum(number for met, number in runs.items() if met.broke)
    met = tally("completions"), tally("cm_events"), tally("async_events")
    return Reached(*met, broken, dict(islice(tally("notes").items(), _MOST_NOTES)))


def describe(reached: Reached, remedy: str) -> list[str]:
    """`remedy` names the option that adds breaks, if it was not given."""
    parts = {
        "completions": reached.completions,
        "CM events": reached.cm_events,
        "async events": reached.async_events,
    }
    lines = ["What the programs met, and in how many runs:"]
    for label, counts in parts.items():
        cells = [f"{name} {runs:,}," for name, runs in counts.items()] or ["none"]
        lines.append(f"  {label + ':':<13}")
        for cell in cells:
            if len(lines[-1]) + len(cell) >= 100:
                lines.append(" " * 15)
            lines[-1] += f" {cell}"
        lines[-1] = lines[-1].removesuffix(",")
    if reached.broken_runs:
        verdict = f"A connection broke in {count(reached.broken_runs, 'run')}."
        advice = f" Add {remedy} to break one at every packet."
    else:
        verdict = "No run broke a connection, so no code that recovers one was tried."
        advice = f" Add {remedy} to reach it."
    notes = (f"  In {count(runs, 'run')}, on {note}." for note, runs in reached.notes.items())
    return [*lines, f"  {verdict}{advice if remedy else ''}", *notes]
