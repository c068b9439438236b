"""What an expectation can ask about a timed network's flows and ports."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta

from nodes.base.config import convert, fold, join, spelt, within
from nodes.base.units import format_duration, format_rate, parse_duration, parse_rate, parse_size
from wire.network_report import NetworkReport


class Measure(NamedTuple):
    subject: Literal["flow", "port"]
    of: Callable[[Any], float | None]  # one flow or port; None for an unfinished flow
    combine: Callable[[Iterable[float]], float]
    parse: Callable[[object], object] = lambda value: value
    show: Callable[[Any], str] = str

    def values(
        self, report: NetworkReport, from_: str | None, to: str | None
    ) -> list[float | None]:
        items: list[tuple[str, str, object]]
        if self.subject == "flow":
            items = [(flow.sender, flow.receiver, flow) for flow in report.flows]
        else:
            items = [(port.device, port.peer, port) for port in report.ports]
        return [
            self.of(item)
            for near, far, item in items
            if fnmatchcase(near, from_ or "*") and fnmatchcase(far, to or "*")
        ]


def _goodput(value: object) -> int:
    return 0 if str(value).strip() == "0" else parse_rate(value)


def _slowdown(value: object) -> float:
    factor: float = convert(value, Annotated[float, Meta(ge=1, le=1e12)])
    return factor


_TIME = parse_duration, format_duration
MEASURES = {
    "flow": {
        "completion_time": Measure("flow", lambda flow: flow.completion_ns, max, *_TIME),
        "goodput": Measure("flow", lambda flow: flow.goodput_bps, min, _goodput, format_rate),
        "slowdown": Measure("flow", lambda flow: flow.slowdown, max, _slowdown, "{:g}".format),
        "bytes": Measure("flow", lambda flow: flow.bytes, sum, parse_size),
        "unfinished": Measure("flow", lambda flow: int(flow.completion_ns is None), sum),
    },
    "port": {
        "bytes": Measure("port", lambda port: port.tx_bytes, sum, parse_size),
        "drops": Measure("port", lambda port: port.drops, sum),
        "marks": Measure("port", lambda port: port.marks, sum),
        "pauses_sent": Measure("port", lambda port: port.pauses_sent, sum),
        "paused": Measure("port", lambda port: port.paused_ns, max, *_TIME),
        "peak_queue": Measure("port", lambda port: port.peak_queue_bytes, max, parse_size),
    },
}
BOUNDS = "count", "at_least", "at_most"


def with_units(table: Any, key: str) -> Any:
    """An expectation as written, with its measure spelt right and its bounds as plain numbers."""
    names = {fold(name): name for name in table} if isinstance(table, Mapping) else {}
    for subject, measures in MEASURES.items():
        if subject in names:
            chosen = spelt("measure", table[names[subject]], measures, join(key, subject))
            table = {**table, names[subject]: chosen}
            for bound in (names[bound] for bound in BOUNDS if bound in names):
                table[bound] = within(join(key, bound), measures[chosen].parse, table[bound])
    return table
