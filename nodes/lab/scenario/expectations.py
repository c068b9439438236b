"""What a scenario expects, and whether a run gave it."""

import errno
from collections.abc import Callable, Collection, Iterable, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from nodes.base.config import at, convert, fold, join, spelt, within
from nodes.base.env import Event
from nodes.base.errors import InputError, unknown
from nodes.base.events import COUNTERS, DROP_REASONS, CommonEvent
from nodes.base.timers import NEVER
from nodes.base.units import Duration, format_duration
from nodes.kernel.command import parse_regex
from nodes.lab.faults.rules import parse_errno, parse_status
from nodes.lab.scenario.measures import BOUNDS, MEASURES, Measure
from nodes.link.directory import parse_address
from nodes.link.faults.spec import Pattern
from nodes.verbs.cm_interface import CmEventType
from nodes.verbs.types import AsyncEventType, WcStatus
from wire.kinds import matches
from wire.layers.cm import RejectReason

Count = Annotated[int, Meta(ge=0)]
Bound = Count | Annotated[float, Meta(ge=0)]
Outcome = Literal["ok", "failed", "killed", "stopped", "stalled"]

COMMON_EVENTS = (
    *CmEventType.__members__,
    *AsyncEventType.__members__,
    *get_args(CommonEvent),
)
# Those that some events of one name have and others lack.
_OCCASIONAL_FIELDS = {
    *("qp", "psn", "packets", "expected", "cause", "comm_id", "message", "left", "connection"),
    *("sender", "receiver", "packet", "port", "peer", "private_bytes", "why"),
}


class Expectation(Struct, frozen=True, kw_only=True):
    """Names an event, a completion status, a packet kind, a counter or a program's outcome.

    On a timed network it may also name a measure of flows or of ports.
    """

    node: str | None = None
    event: str | None = None
    status: Any = None
    where: dict[str, Any] | None = None
    packet: Pattern | None = None
    from_: str | None = None
    to: str | None = None
    counter: str | None = None
    outcome: Outcome | None = None
    exit: Annotated[int, Meta(ge=0, le=255)] | None = None
    output: str | None = None  # a regular expression
    flow: str | None = None
    port: str | None = None
    count: Count | None = None
    at_least: Bound | None = None
    at_most: Bound | None = None
    after: Duration | None = None
    before: Duration | None = None

    def __post_init__(self) -> None:
        subjects = (
            self.event or self.status,
            self.packet,
            self.counter,
            self.outcome,
            self.flow,
            self.port,
            self.of_command or None,
        )
        if sum(subject is not None for subject in subjects) != 1:
            raise InputError(
                "name exactly one of event, status, packet, counter and outcome, or flow or port, "
                "or a command's exit and output"
            )
        if self.count is not None and (self.at_least, self.at_most) != (None, None):
            raise InputError("give count, or at_least and at_most")
        if self.flow != "slowdown" and float in (type(self.at_least), type(self.at_most)):
            raise InputError("at_least and at_most are whole numbers, except for a slowdown")
        if self.flow == "slowdown" and self.count is not None:
            raise InputError("bound a slowdown with at_least or at_most")
        if self.at_most is not None and self.at_most < (self.at_least or 0):
            raise InputError("at_most is less than at_least")
        if self.at_least == 0 and self.at_most is None:
            raise InputError("at_least = 0 alone can never fail")
        if self.measure and self.node:
            raise InputError("a flow or a port is chosen by from and to, not by node")
        if self.measure and self.timed:
            raise InputError("a measure is of the whole run, and has no time")
        if self.packet is None and not self.measure and (self.from_ or self.to):
            raise InputError("from and to go with packet; an event belongs to a node")
        if self.where and subjects[0] is None:
            raise InputError("where goes with event or status")
        if self.of_command and (self.node is None or self.timed):
            raise InputError("exit and output need a node, and have no time")
        if self.output is not None:
            within("output", parse_regex, self.output)
        if (self.counter or self.outcome) and self.timed:
            raise InputError("a counter or an outcome has no time")
        if self.before is not None and self.before < (self.after or 0):
            raise InputError("before is earlier than after")
        if self.outcome and self.node is None:
            raise InputError("outcome needs a node")

    @property
    def measure(self) -> Measure | None:
        if self.flow is not None:
            return MEASURES["flow"][self.flow]
        return None if self.port is None else MEASURES["port"][self.port]

    @property
    def of_command(self) -> bool:
        return (self.exit, self.output) != (None, None)

    def count_in_command(self, status: int | None, output: Callable[[], str]) -> int:
        if self.exit not in (None, status):
            return 0
        return 1 if self.output is None else len(parse_regex(self.output).findall(output()))

    @property
    def timed(self) -> bool:
        return (self.after, self.before) != (None, None)

    def within_time(self, time_ns: int) -> bool:
        return (self.after or 0) <= time_ns <= (NEVER if self.before is None else self.before)

    def accepts(self, found: float) -> bool:
        if self.count is not None:
            return found == self.count
        if self.at_most is None:
            return found >= (self.at_least or 1)
        return (self.at_least or 0) <= found <= self.at_most

    def fits_event(self, event: Event) -> bool:
        return (
            self.event == event["event"]
            and self.node in (None, event["node"])
            and self.status in (None, event.get("status"))
            and all(event.get(name) == value for name, value in (self.where or {}).items())
            and self.within_time(event["time_ns"])
        )

    def fits_packet(self, kinds: tuple[str, ...], sender: str, receiver: str, time_ns: int) -> bool:
        return (
            self.packet is not None
            and matches(self.packet, kinds)
            and (self.from_ or self.node) in (None, sender)
            and self.to in (None, receiver)
            and self.within_time(time_ns)
        )

    def __str__(self) -> str:
        given = {
            name.rstrip("_"): value for name, value in asdict(self).items() if value is not None
        }
        if self.measure:
            given |= {name: self.measure.show(given[name]) for name in BOUNDS if name in given}
        for name in {"after", "before"} & set(given):
            given[name] = format_duration(given[name])
        if self.event == "completion" and self.status is not None:
            given["status"] = WcStatus(self.status).name
        given |= given.pop("where", {})
        node = f"{given.pop('node')}: " if self.node else ""
        subject = given.pop("event", None) or given.pop("packet", None)
        words = [f"{name}={value}" for name, value in given.items()]
        return node + " ".join([subject, *words] if subject else words)


def check_expectation(
    expectation: Expectation,
    key: str,
    names: Collection[str],
    events: Iterable[str],
    closed: bool,
    real_peers: bool = False,
) -> Expectation:
    """Checks its names and settles its spelling. Unless `closed`, any event name may turn up.

    With `real_peers`, a packet's ends may be IP addresses.
    """
    for field in ("node", "from_", "to"):
        if (name := getattr(expectation, field)) is not None and name not in names:
            place = join(key, field.rstrip("_"))
            if field == "node" or not real_peers:
                raise at(place, unknown("node", name, names))
            expectation = replace(expectation, **{field: within(place, parse_address, name)})
    if (counter := expectation.counter) is not None:
        counter = spelt("counter", counter, COUNTERS, join(key, "counter"))
        return replace(expectation, counter=counter)
    event, status = expectation.event, expectation.status
    if event is None and status is None:
        return expectation
    known = *COMMON_EVENTS, *events
    spelling = fold(event or "completion").removeprefix("rdma_cm_event_").removeprefix("ibv_event_")
    if event not in known and (closed or spelling in map(fold, known)):
        wanted = spelling if spelling in map(fold, known) else event
        event = spelt("event", wanted, known, join(key, "event"))
    if status is not None:
        status = within(join(key, "status"), _status_of, event, status)
    where = expectation.where
    if event == "drop" and where and "reason" in where:
        chosen = spelt("reason", where["reason"], DROP_REASONS, join(key, "where.reason"))
        where = where | {"reason": chosen}
    return replace(expectation, event=event, status=status, where=where)


def check_measure(expectation: Expectation, key: str, devices: Collection[str]) -> Expectation:
    """`devices` are the nodes and switches of a timed network."""
    if not devices:
        raise at(key, "flows and ports are measured only with a [network] table")
    for field, pattern in (("from", expectation.from_), ("to", expectation.to)):
        if pattern is not None and not any(fnmatchcase(name, pattern) for name in devices):
            raise at(join(key, field), unknown("node or switch", pattern, devices))
    return expectation


def misnamed_field(expectation: Expectation, seen: Collection[str]) -> str:
    """Why `where` could never have matched, given the fields that its event had in the run."""
    for name in expectation.where or ():
        # Any other event may be a program's, whose fields can differ from run to run.
        sure = expectation.event in COMMON_EVENTS or get_close_matches(name, seen, cutoff=0.8)
        if sure and seen and name not in seen and name not in _OCCASIONAL_FIELDS:
            return str(unknown(f"field of {expectation.event}", name, sorted(seen)))
    return ""


def _status_of(event: str | None, status: Any) -> Any:
    if event == "completion":
        return parse_status(status).value
    if not isinstance(status, str) or event not in CmEventType.__members__:
        return status
    if status.removeprefix("-").isdecimal():
        return int(status)
    if event == "REJECTED" and fold(status).upper().removeprefix("-") not in dir(errno):
        return convert(status, RejectReason).value
    return -parse_errno(status)


def counted_events(expectations: list[Expectation]) -> frozenset[str]:
    """Those that have to be counted in the log."""
    return frozenset(e.event for e in expectations if e.event and count_in_reports(e, {}) is None)


def count_in_reports(expectation: Expectation, reports: Mapping[str, Any]) -> int | None:
    """For what is not in the event log or the trace. The log leaves out most successes."""
    chosen = [report for name, report in reports.items() if expectation.node in (None, name)]
    if expectation.outcome:
        return sum(report.outcome == expectation.outcome for report in chosen)
    if name := expectation.counter:
        return sum(report.all_counters().get(name, 0) for report in chosen)
    plain = not (expectation.timed or expectation.where)
    if plain and expectation.event == "completion" and expectation.status == WcStatus.SUCCESS:
        return sum(report.completions.get(WcStatus.SUCCESS.name, 0) for report in chosen)
    return None
