"""What a run gives: the structures of result.json."""

from collections import Counter
from enum import StrEnum
from typing import Any, Literal

from msgspec import Struct

from nodes.base.stacks import Refusal, Stack
from nodes.lab.faults.counts import FaultCounts
from wire.network_report import NetworkReport

FORMAT = 1

Outcome = Literal["ok", "failed", "killed", "stopped", "stalled", "crashed", "hung", "bad-input"]
UNFINISHED: tuple[Outcome, ...] = ("stopped", "stalled")
"""The run ended before the program did."""
FATAL: tuple[Outcome, ...] = ("crashed", "hung", "bad-input")
"""The run cannot go on without the node, whose counts may be lost."""


class ProblemKind(StrEnum):
    PROGRAM_FAILED = "program-failed"
    CRASHED = "crashed"
    DIED = "died"  # a process of a command, of a signal or with a sanitizer's report
    HUNG = "hung"
    BAD_INPUT = "bad-input"
    BAD_COMPLETION = "bad-completion"
    MISUSE = "misuse"
    STALLED = "stalled"
    TIME_LIMIT = "time-limit"
    INTERRUPTED = "interrupted"
    WAITING = "waiting"  # where a program stood when one of the three above ended the run
    UNFIRED_RULE = "unfired-rule"
    UNMET_EXPECTATION = "unmet-expectation"
    MISNAMED_FIELD = "misnamed-field"


class Problem(Struct, frozen=True):
    """One reason why a run failed. Code decides on `kind`, and `text` is for people."""

    kind: ProblemKind
    node: str | None
    text: str
    stacks: tuple[Stack, ...] = ()


class NodeReport(Struct, kw_only=True):
    address: str
    lid: int | None = None  # on InfiniBand
    outcome: Outcome = "stopped"
    error: str = ""
    traceback: str = ""
    cause: dict[str, Any] = {}  # the event that a failure came from, if it came from one
    timed_out: bool = False  # whether it failed at a deadline of its own
    result: Any = None  # what the program returned
    exit: int | None = None  # a command's status, as a shell gives it
    signal: str | None = None  # that it died of
    last_output: list[str] = []  # of a command that failed or did not end
    waits: list[str] = []
    stacks: list[Stack] = []  # of a command: one for each of `waits`, or where it failed
    refusals: list[Refusal] = []
    restarts: int = 0
    counters: dict[str, int] = {}
    completions: dict[str, int] = {}
    qps: list[dict[str, Any]] = []  # only the first ones
    qp_counters: dict[str, int] = {}  # summed over all its QPs
    leaks: list[str] = []
    faults: list[FaultCounts] = []

    def all_counters(self) -> dict[str, int]:
        """Where a port and its QPs count the same thing, the port's count stands."""
        return self.qp_counters | {name: count for name, count in self.counters.items() if count}

    def absorb(self, earlier: "NodeReport") -> None:
        """Adds the counts of the node's previous life."""
        self.restarts = earlier.restarts + 1
        self.counters = dict(Counter(earlier.counters) + Counter(self.counters))
        self.completions = dict(Counter(earlier.completions) + Counter(self.completions))
        self.qp_counters = dict(Counter(earlier.qp_counters) + Counter(self.qp_counters))
        self.qps, self.refusals = earlier.qps + self.qps, earlier.refusals + self.refusals
        if earlier.outcome == "failed" and not self.error:
            self.outcome, self.error = earlier.outcome, earlier.error
            self.cause, self.traceback = earlier.cause, earlier.traceback
            self.timed_out, self.stacks = earlier.timed_out, earlier.stacks
            self.exit, self.signal, self.last_output = (
                earlier.exit,
                earlier.signal,
                earlier.last_output,
            )


class FaultReport(Struct):
    rule: str
    candidates: int
    fired: int
    ok: bool


class ExpectationReport(Struct):
    expect: str
    found: int | float
    ok: bool
    shown: str = ""  # what was found of a flow or a port, with its unit


class Result(Struct, kw_only=True):
    format: int = FORMAT
    version: str
    scenario: str
    ok: bool
    problems: list[str]
    fabric: str
    virtual: bool
    seed: int
    epoch_ns: int
    duration_ns: int
    nodes: dict[str, NodeReport]
    faults: list[FaultReport]
    expectations: list[ExpectationReport]
    directory: str | None = None
    files: list[str] = []
    problem_details: list[Problem] = []  # `problems`, each with its kind and node
    preempted: list[Stack] = []  # in a run that failed, where rules set threads aside
    capture_limit: int = 0  # of each file; 0 for none
    captures_cut: list[str] = []  # those that reached it, and hold only headers from there on
    network: NetworkReport | None = None
    warnings: list[str] = []  # why a run that passed may prove less than it seems to

    @property
    def bad_input(self) -> str:
        """What a node found wrong with the user's input or machine, if anything."""
        refused = (item for item in self.nodes.items() if item[1].outcome == "bad-input")
        return next((f"{name}: {node.error}" for name, node in refused), "")

    @property
    def exit_status(self) -> int:
        return 2 if self.bad_input else 0 if self.ok else 1
