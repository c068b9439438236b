"""What a run's events say about how badly it was disturbed, and who knew."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from nodes.base.env import Event
from nodes.base.giving_up import GAVE_UP, GiveUp
from nodes.ib.cm.table import State
from nodes.lab.explore.breaks import LONG_OUTAGE
from nodes.verbs.cm_interface import BAD_NEWS, CmEventType

_HARMS = frozenset({"dropped", "corrupted", "delayed", "reordered", "duplicated", "paused"})
_REPEATS = frozenset({"retry", "tcp-retransmit", "sa_retry", GAVE_UP})
_CLOSED = frozenset({State.IDLE.name, State.TIMEWAIT.name})
_CONNECTED = CmEventType.ESTABLISHED.name, CmEventType.CONNECT_RESPONSE.name


class History(NamedTuple):
    broken: bool  # whether a fault struck that no retry can hide
    spent: set[str]  # the nodes whose engines gave up with good reason
    aware: set[str]  # those that have had bad news, and have no connection left to wait on
    ended: set[str]  # those whose present program has ended by itself
    told: set[str]  # those that have had bad news since a break, and may have recovered


def history_of(events: Sequence[Event], deserted: Collection[Event] = ()) -> History:
    broken = False
    told: set[str] = set()
    ended: set[str] = set()
    gave_up: set[str] = set()
    disabled: set[str] = set()  # their latest connection was set up on a QP that had failed
    connections: defaultdict[str, dict[object, str]] = defaultdict(dict)  # their states, by node
    qps: defaultdict[str, dict[object, str]] = defaultdict(dict)
    for event in events:
        layer, name, node = event["layer"], event["event"], event["node"]
        if layer == "fault":
            broken = broken or _is_break(event)
            if name == "killed":
                for nodes in (told, ended, gave_up, disabled):
                    nodes.discard(node)
                connections[node], qps[node] = {}, {}
        elif layer == "program":
            if name == "ended":
                ended.add(node)
            elif name == "started":  # a registration that failed at boot is no news to a program
                gave_up.discard(node)
        elif name in ("cm-state", "mpa-state"):
            connections[node][event.get("comm_id", event.get("connection"))] = event["new"]
        elif name == GAVE_UP:
            gave_up.add(node)
        elif name == "qp-state":
            qps[node][event["qp"]] = event["new"]
            if event["new"] == "RTR":
                disabled.discard(node)
        elif name in _CONNECTED and set(qps[node].values()) - {"RESET"} == {"ERR"}:
            disabled.add(node)
        elif broken and (name in BAD_NEWS or (layer == "completion" and event["status"])):
            told.add(node)
    spent = really_spent(events, deserted)
    aware = {node for node in told if "ESTABLISHED" not in connections[node].values()}
    aware |= {node for node in spent & gave_up if not (broken and "RTS" in qps[node].values())}
    return History(broken, spent, aware, ended, told - disabled)


def _is_break(event: Event) -> bool:
    if not event.get("partitions", True):  # routes can avoid that link or switch
        return False
    if event["event"] in ("cut", "link-down"):
        return event["for_ns"] is None or bool(event["for_ns"] >= LONG_OUTAGE)
    return event["event"] in ("killed", "fail-qp", "remove-device", "reset-socket")


def really_spent(events: Iterable[Event], deserted: Collection[Event] = ()) -> set[str]:
    """The nodes that gave up with good reason: a fault for each try, or a peer that had gone.

    `deserted` are the gave-up events of QPs whose peer was no longer connected.
    """
    spent: set[str] = set()
    harms, outage = 0, False
    paused: dict[str, int] = {}
    behind_until = 0  # a node that has resumed still needs a moment for its answers to arrive
    closed: set[str] = set()
    for event in events:
        name, node, now = event["event"], event["node"], event["time_ns"]
        if event["layer"] == "program":
            continue  # a program may record an event of any name
        if name in _HARMS:
            harms += 1
        if name == "killed":
            outage = True
        elif name == "paused":
            paused.setdefault(node, now)
        elif name == "resumed" and node in paused:
            behind_until = max(behind_until, now + (now - paused.pop(node, now)) // 100)
        elif name == "cm-state" and event["new"] in _CLOSED:
            closed.add(node)
        elif name in _REPEATS and (paused or now < behind_until):
            # A pause that no timer runs into is one fault like any other, and excuses no more.
            outage = True
        # A receiver that is not ready has answered every try, so no fault explains that.
        if name == GAVE_UP and event["cause"] != GiveUp.RNR_RETRIES:
            gone = event in deserted or (event["cause"] == GiveUp.CM_RETRIES and closed - {node})
            if outage or harms >= (1 if gone else event["tries"]):
                spent.add(node)
    return spent
