"""What pauses do beyond their link: the flows that they hold up for others, and deadlocks."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice

from nodes.link.network.event_queue import PS
from nodes.link.network.ports import Lane, Route
from nodes.link.network.switch import SwitchPort
from wire.network_report import FlowName, VictimReport

_FRAMES_SEEN = 256  # at the head of a paused queue

_Wait = tuple[FlowName, Lane, Lane, FlowName]  # a victim, where, the congested lane, the culprit


class Victims:
    def __init__(self) -> None:
        self._waits: Counter[_Wait] = Counter()
        self._bystanders: dict[tuple[Lane, Lane], tuple[int, set[Route]]] = {}

    def pause_ends(self, now: int, lane: Lane) -> None:
        for wait, time in self._held_up(now, lane):
            self._waits[wait] += time

    def _held_up(self, now: int, lane: Lane) -> Iterator[tuple[_Wait, int]]:
        cause, since = lane.paused_by, lane.paused_at
        if not (cause and (culprit := cause.route.flow)) or since is None:
            return
        known, bystanders = self._bystanders.get((lane, cause.lane), (0, set()))
        if known < len(lane.routes):
            bystanders.update(one for one in lane.routes[known:] if cause.lane not in one.lanes)
            self._bystanders[lane, cause.lane] = len(lane.routes), bystanders
        if not bystanders:
            return
        routes = [frame.route for frame in islice(lane.queue, _FRAMES_SEEN)]
        routes += [sender.route for sender in lane.senders if sender.route]
        for flow in dict.fromkeys(route.flow for route in routes if route in bystanders):
            if flow and flow != culprit:
                yield (flow, lane, cause.lane, culprit), max(now - since, 0)

    def reports(self, now: int, lanes: Iterable[Lane]) -> list[VictimReport]:
        """One for each victim, with what cost it most. A pause that still holds counts too."""
        waits = self._waits.copy()
        for lane in lanes:
            waits.update(dict(self._held_up(now, lane)))
        places: defaultdict[FlowName, Counter[tuple[Lane, Lane]]] = defaultdict(Counter)
        culprits: defaultdict[tuple[FlowName, Lane], Counter[FlowName]] = defaultdict(Counter)
        for (flow, held, congested, culprit), time in waits.items():
            places[flow][held, congested] += time
            culprits[flow, congested][culprit] += time
        reports = [
            VictimReport(
                sender=flow.sender,
                receiver=flow.receiver,
                qp=flow.qp,
                paused_ns=time // PS,
                held_at=(held.port.device, held.peer.port.device),
                congested=(congested.port.device, congested.peer.port.device),
                culprit=culprits[flow, congested].most_common(1)[0][0],
            )
            for flow, times in places.items()
            for (held, congested), time in times.most_common(1)
        ]
        return sorted(reports, key=lambda report: -report.paused_ns)


def find_cycle(lanes: Iterable[Lane]) -> list[Lane]:
    """A paused lane goes on only when some frame that it has sent leaves the next switch."""
    waits: dict[Lane, list[Lane]] = {}
    for lane in lanes:
        if isinstance(lane.port, SwitchPort):
            for before in dict.fromkeys(frame.route.lanes[frame.hop - 1] for frame in lane.queue):
                if before.peer.pausing and before.paused_at is not None:
                    waits.setdefault(before, []).append(lane)
    while moving := [lane for lane in waits if any(next_ not in waits for next_ in waits[lane])]:
        for lane in moving:
            del waits[lane]
    walk = list(waits)[:1]
    while walk and (following := waits[walk[-1]][0]) not in walk:
        walk.append(following)
    if not walk:
        return []
    cycle = walk[walk.index(following) :]
    first = cycle.index(min(cycle, key=lambda lane: str(lane.port)))
    return cycle[first:] + cycle[:first]
