"""A run's events, as rows for the page's ladder."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from itertools import permutations
from typing import Any

from wire.analysis import formatting as fmt
from wire.analysis.packets.packet import FATES
from wire.analysis.render.stacks import stacks_of
from wire.analysis.report import Connection, Endpoint

_MAX_KINDS = 200
_FIRST, _LAST = 50, 5  # of each kind
_AROUND, _MOST_MOMENTS = 100, 20  # events kept on either side of each of so many moments
_MOMENTS = ("preempted", "resumed", "misuse")
_LOSSES = (
    "drop", "dropped", "killed", "link-down", "fail-wr", "fail-verb", "tcp-failed", "pfc-deadlock",
    "misuse",
)  # fmt: skip
_SETBACKS = (
    "retry", "tcp-retransmit", "nak", "duplicate", "reject", "cnp", "paused", "preempted", *FATES,
)  # fmt: skip
_KIND = ("node", "layer", "event", "status", "call")  # fields in which like events agree
_OF_A_CONNECTION = frozenset({"qp", "comm_id", "connection", "id"})  # fields of an event

Event = Mapping[str, Any]


def sample_events(events: Iterable[Event]) -> tuple[list[Event], int]:
    """The first and last events of each kind, and how many others there were.

    All are kept around a preemption or a misuse, where their order is the explanation.
    """
    seen: Counter[str] = Counter()
    kept: dict[int, Event] = {}
    last: defaultdict[str, deque[tuple[int, Event]]] = defaultdict(lambda: deque(maxlen=_LAST))
    recent: deque[tuple[int, Event]] = deque(maxlen=_AROUND)
    moments, keep_until = 0, -1
    for index, event in enumerate(events):
        if event.get("layer") == "fault" and "packet" in event:
            continue  # the packet's own row tells its fate
        kind = repr([event.get(key) for key in _KIND])
        if kind not in seen and len(seen) >= _MAX_KINDS:
            kind = "the rest"
        seen[kind] += 1
        if event.get("event") in _MOMENTS and moments < _MOST_MOMENTS:
            moments, keep_until = moments + 1, index + _AROUND
            kept.update(recent)
        if seen[kind] <= _FIRST or index <= keep_until:
            kept[index] = event
        else:
            last[kind].append((index, event))
        recent.append((index, event))
    kept.update(pair for tail in last.values() for pair in tail)
    order = sorted(kept, key=lambda index: (kept[index].get("time_ns", 0), index))
    return [kept[index] for index in order], seen.total() - len(kept)


class Owners:
    """Tells which connections an event is about."""

    def __init__(
        self,
        connections: Iterable[Connection],
        names: Mapping[str, str],
        comm_ids: Mapping[tuple[str, int | None], int],
    ) -> None:
        self._names, self._comm_ids = names, comm_ids
        self._ends: defaultdict[str, list[tuple[int, Endpoint, Endpoint]]] = defaultdict(list)
        for connection in connections:
            for own, other in permutations((connection.client, connection.server)):
                self._ends[names.get(own.host, own.host)].append((connection.id, own, other))

    def of(self, event: Event) -> list[int] | None:
        """None if it is about its whole node. Empty if the capture does not show which."""
        if _OF_A_CONNECTION.isdisjoint(key for key, value in event.items() if value is not None):
            return None
        fits = self._ends.get(str(event.get("node")), [])
        if isinstance(comm_id := event.get("comm_id"), int):
            return [id_ for id_, own, _ in fits if self._comm_ids.get((own.host, comm_id)) == id_]
        if between := event.get("connection"):
            return [id_ for id_, own, other in fits if between == f"{own} > {other}"]
        if (qp := event.get("qp")) is not None:
            if exact := [id_ for id_, own, _ in fits if own.qp == qp]:
                return exact
            fits = [fit for fit in fits if fit[1].qp is None]
        if peer := event.get("peer"):
            name = self._names.get(str(peer), peer)
            fits = [fit for fit in fits if self._names.get(fit[2].host, fit[2].host) == name]
        return [fits[0][0]] if len(fits) == 1 else []


def event_row(event: Event, offset_ns: int, connections: list[int] | None) -> dict[str, Any]:
    said = {fmt.plain(str(k)): fmt.plain(str(v)[:500]) for k, v in event.items() if k != "stacks"}
    stacks = stacks_of(event)
    given = event.get("locations")
    places = given if isinstance(given, list) else [stack.location for stack in stacks]
    where = fmt.plain(", ".join(dict.fromkeys(map(str, filter(None, places))))[:500])
    if "locations" in said:
        said["locations"] = where or said["locations"]
    return {
        "time": event.get("time_ns", 0) + offset_ns,
        "node": said.get("node", ""),
        "name": said.get("event", ""),
        "thread": said["thread"] if event.get("thread") else "",
        "label": _label(said) + (f" ({said['status']})" if event.get("status") else ""),
        "tone": _tone(event),
        "remark": ": ".join(filter(None, (where, said.get("why") or said.get("text")))),
        "connections": connections,
        "fields": list(said.items()),
        "stacks": [stack.lines() for stack in stacks],
    }


def _label(said: Mapping[str, str]) -> str:
    name = said.get("event", "")
    if "new" in said:
        return f"{name.removesuffix('-state').upper()} \N{RIGHTWARDS ARROW} {said['new']}"
    if "call" in said:
        return said["call"] if name == "call" else f"{name} at {said['call']}"
    return " ".join(said[key] for key in ("opcode", "event", "name", "check") if key in said)


def _tone(event: Event) -> str:
    """Only what is known to have gone well is green."""
    name = event.get("event")
    if event.get("status") or name in _LOSSES:
        return "error"
    if name in _SETBACKS:
        return "warning"
    return "good" if name in ("completion", "ESTABLISHED") else "info"
