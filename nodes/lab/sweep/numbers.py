"""The numbers in a run's result, each under the name of its column."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import msgspec

from nodes.base.config import join
from nodes.lab.results.model import Result
from nodes.lab.results.recording import encode_json
from wire.network_report import NetworkReport

COUNTERS = "counters."
Numbers = dict[str, float]

# Whatever else a result holds, such as a timed network's flows and ports, is a measurement.
_NO_MEASUREMENTS = frozenset(
    ("format", "seed", "epoch_ns", "nodes", "faults", "expectations", "capture_limit")
)
_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "max": max, "mean": statistics.fmean, "min": min, "sum": sum,
}  # fmt: skip
_LONGEST_LIST = 16  # a longer one that a program returns is taken for samples


def numbers_of(result: Result, written_names: Collection[str]) -> Numbers:
    """`written_names` are the scenario's nodes, before `copies` has numbered any."""
    plain = msgspec.json.decode(encode_json(result))
    found: Numbers = {"duration_ns": result.duration_ns}
    copies: defaultdict[str, list[Numbers]] = defaultdict(list)
    for name, node in plain["nodes"].items():
        returned = node["result"]
        own = dict(_returned("" if isinstance(returned, dict | list) else "result", returned))
        found |= {join(name, key or "result"): number for key, number in own.items()}
        if name not in written_names:
            originals = (one for one in written_names if re.fullmatch(rf"{one}\d+", name))
            copies[max(originals, key=len, default=name)].append(own)
    for name, members in copies.items():
        found |= _summaries(name, members)
    for key, value in plain.items():
        if key not in _NO_MEASUREMENTS:
            found |= _measured(key, value)
    if result.network:
        found |= _incidents(result.network)
    return found | {COUNTERS + name: count for name, count in sorted(_counters(result).items())}


def _incidents(network: NetworkReport) -> Numbers:
    """A run that had none of these counts as 0, and not as a gap in the plot."""
    amounts = {
        ("victims", "paused_ns"): [victim.paused_ns for victim in network.victims],
        ("collisions", "shared_ns"): [collision.shared_ns for collision in network.collisions],
        ("outages", "drops"): [outage.drops for outage in network.outages],
    }
    return {
        f"network.{kind}.{name}": number
        for (kind, field), values in amounts.items()
        for name, number in (
            ("count", len(values)),
            (f"{field}.max", max(values, default=0)),
            (f"{field}.sum", sum(values)),
        )
    }


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e150


def _under(name: str, key: object) -> str:
    return join(name, key) if key != "" else name


def _returned(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if _is_number(value):
        yield name, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _returned(_under(name, key), item)
    elif isinstance(value, list) and len(value) == 1:  # as perftest's one row is
        yield from _returned(name, value[0])
    elif isinstance(value, list) and len(value) > _LONGEST_LIST:
        yield from _summaries(name, [dict(_returned("", item)) for item in value]).items()
    elif isinstance(value, list):
        for index, item in enumerate(value, 1):
            yield from _returned(join(name, index), item)


def _measured(name: str, value: Any) -> Numbers:
    """A list or a table of like records gives each record's numbers, and their summaries."""
    if _is_number(value):
        return {name: value}
    if not isinstance(value, dict | list):
        return {}
    items = value if isinstance(value, dict) else _named(value)
    parts = {key: _measured("", item) for key, item in items.items()}
    alike = isinstance(value, list) or all(
        isinstance(item, dict) and item.keys() == next(iter(items.values())).keys()
        for item in items.values()
    )
    found = _summaries(name, parts.values()) if alike else {}
    for key, item in items.items():
        found |= _measured(join(name, key), item)
    return found


def _named(records: list[Any]) -> dict[str, Any]:
    """By their first two texts, such as a flow's sender and receiver, or else by their places."""
    named: dict[str, Any] = {}
    seen: Counter[str] = Counter()
    for record in records:
        fields = record.values() if isinstance(record, dict) else ()
        name = "-".join([field for field in fields if isinstance(field, str)][:2])
        seen[name] += 1
        named[name if name and seen[name] == 1 else join(name, seen[name])] = record
    return named


def _summaries(name: str, members: Collection[Mapping[str, float]]) -> Numbers:
    """Only of what all members have: a flow that never ended must not vanish from a maximum."""
    shared = (key for key in next(iter(members), ()) if all(key in one for one in members))
    return {
        join(_under(name, key), summary): summarise([one[key] for one in members])
        for key in shared
        for summary, summarise in _SUMMARIES.items()
    }


def _counters(result: Result) -> Counter[str]:
    """Summed over the nodes."""
    total: Counter[str] = Counter()
    for node in result.nodes.values():
        total.update(node.all_counters())
    return total
