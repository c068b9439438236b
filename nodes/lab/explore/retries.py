"""Tells retries that the network really used up from an engine or a program that gave up early."""

import errno
from collections import Counter
from collections.abc import Iterable, Sequence

from nodes.base.env import Event
from nodes.ib.cm.table import Input
from nodes.lab.explore.audit import Exhaustion

_HARMS = frozenset({"dropped", "corrupted", "delayed", "reordered", "duplicated"})
_OUTAGES = frozenset({"killed", "paused"})
_CLOSED = frozenset({"IDLE", "TIMEWAIT"})
_DEADLINE_TRIES = 2
"""A wait with a deadline rather than a count, as for ARP or MPA, must survive a single loss."""


def really_spent(events: Iterable[Event], exhaustions: Sequence[Exhaustion]) -> set[str]:
    """The nodes that gave up with good reason: a fault for each try, or a peer that had gone."""
    spent: set[str] = set()
    harms: list[int] = []
    outages: list[int] = []
    closed: set[str] = set()
    repeats: Counter[tuple[str, object]] = Counter()
    for event in events:
        name, node, tries = event["event"], event["node"], 0
        if event["layer"] == "fault":
            if name in _HARMS or name in _OUTAGES:
                (harms if name in _HARMS else outages).append(event["time_ns"])
        elif name == "retry" and "left" in event:
            repeats[node, event.get("comm_id")] += 1
        elif name == "cm-state":
            repeated = repeats.pop((node, event["comm_id"]), 0)
            if event["why"] == Input.RETRIES_SPENT.value:
                tries = 1 if closed - {node} else repeated + 1
            elif event["new"] in _CLOSED:
                closed.add(node)
        elif _missed_deadline(event):
            tries = _DEADLINE_TRIES
        if tries and (outages or len(harms) >= tries):
            spent.add(node)
    for node, time_ns, tries, peer_gone in exhaustions:
        harmed = sum(time <= time_ns for time in harms)
        if harmed >= (1 if peer_gone else tries) or any(time <= time_ns for time in outages):
            spent.add(node)
    return spent


def _missed_deadline(event: Event) -> bool:
    name, why = str(event["event"]), str(event.get("why", ""))
    if name in ("ADDR_ERROR", "ROUTE_ERROR"):
        return event.get("status") in (-errno.ETIMEDOUT, -errno.EHOSTUNREACH)
    if name == "tcp-failed":
        return "answer" in why
    return name == "mpa-state" and why.endswith("came in time")
