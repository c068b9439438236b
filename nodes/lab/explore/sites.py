"""Lists the places in a run where a fault could strike, counted as the fault rules count them."""

import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from nodes.base.env import Event
from nodes.host.fabrics import load_fabric
from nodes.host.node import Node
from nodes.host.races import Races, Return, Wrote
from nodes.lab.explore.breaks import longest_retries, rc_retries
from nodes.lab.explore.races import UNTRAPPED, Returned, is_candidate
from nodes.lab.faults.actions import connected_qps
from nodes.link.faults.matcher import Rule
from nodes.link.network.host_port import NetworkMedium
from nodes.link.network.ports import LinkPort
from nodes.link.network.switch import SwitchPort
from nodes.verbs.qp import QueuePair
from wire.kinds import Summary


class Frame(NamedTuple):
    """The `nth` packet that a node has sent, which a packet rule can harm."""

    sender: str
    nth: int
    kinds: tuple[str, ...]
    lost: bool


class Passage(NamedTuple):
    """The `nth` packet that has left or reached a node, which can trigger a rule for that node."""

    node: str
    nth: int
    kinds: tuple[str, ...]
    qps: tuple[int, ...]  # the connected ones that the packet may belong to
    restartable: bool
    place: str = ""  # "link" or "switch", if `node` names one that the packet has come to
    first: bool = False  # whether it is the first of its kind there


class Write(NamedTuple):
    """The `nth` write of a node's commands to their own TCP."""

    node: str
    nth: int
    by_launcher: bool


class Opening(NamedTuple):
    """The output has matched, and from here on faults may be added."""

    node: str
    nth: int = 0


Site = Frame | Passage | Returned | Write | Opening


class Watch(NamedTuple):
    """What to list beside packets."""

    races: bool | None = False  # None is for commands alone
    writes: bool = False
    after: re.Pattern[str] | None = None


class FaultSites:
    """For one run, whose observer is `attach`.

    With `passages` it takes packets out of their batches, so that run must have no batches.
    """

    def __init__(
        self,
        passages: bool = False,
        restartable: Callable[[str], bool] = lambda name: True,
        watch: Watch = Watch(),  # noqa: B008
    ) -> None:
        self.found: list[Site] = []
        self.retries_ns = 0  # how long the most patient engine of the run would retry
        self._passages, self._restartable = passages, restartable
        self._watch, self._is_open = watch, watch.after is None
        self._sent: Counter[str] = Counter()
        self._calls: Counter[tuple[object, ...]] = Counter()
        self._passed: Counter[str] = Counter()
        self._seen: set[tuple[str, tuple[str, ...]]] = set()

    @property
    def calls(self) -> int:
        """That the run has made, if races are watched. Most of its cost is theirs."""
        return self._calls.total()

    def attach(self, node: Node) -> None:
        name, interceptor = node.name, node.port.intercept()

        def sent(packet: Summary, hits: list[Rule]) -> None:
            self._sent[name] += 1
            lost = any(rule.fault.action == "drop" for rule in hits)
            self.found.append(Frame(name, self._sent[name], packet.kinds, lost))

        def passed(packet: Summary) -> None:
            self._passed[name] += 1
            qps, restartable = _qps_of(node, packet), self._restartable(name)
            self.found.append(Passage(name, self._passed[name], packet.kinds, qps, restartable))

        interceptor.faults.listeners.append(sent)
        self._watch_threads(node)
        if self._passages and name not in load_fabric(node.fabric).services:
            interceptor.watchers.append(passed)
            node.device.state_observers.append(self._note_qp)
            if isinstance(medium := node.port.medium, NetworkMedium):
                medium.watch_network(self._crossed)
            self.retries_ns = max(self.retries_ns, longest_retries(node))

    def _watch_threads(self, node: Node) -> None:
        name, races, watch, calls = node.name, node.part(Races), self._watch, self._calls

        def returned(call: Return) -> None:
            calls[key := (name, call.thread, call.call)] += 1
            wanted = self._is_open and (watch.races or races.has_commands)
            if wanted and is_candidate(call.call, call.alone):
                self.found.append(
                    Returned(name, calls[key], *call[:3], call.place(), call.could_differ())
                )

        def wrote(write: Wrote) -> None:
            calls[name,] += 1
            self.found.append(Write(name, calls[name,], write.by_launcher))

        def printed(text: str) -> None:
            if not self._is_open and watch.after and watch.after.search(text):
                self._is_open = True
                self.found.append(Opening(name))

        def heard(event: Event) -> None:
            if (event["layer"], event["event"]) == ("program", "output"):
                printed(event["text"])

        if watch.races is not False:
            races.watch_returns(returned)
            races.named_calls.update(UNTRAPPED)
        if watch.writes:
            races.on_write.append(wrote)
        if watch.after:
            races.on_output.append(printed)
            node.env.observers.append(heard)

    def _crossed(self, port: LinkPort, packet: Summary) -> None:
        """A node's own link is that node's to break."""
        ends = port, port.peer
        switches = [isinstance(end, SwitchPort) for end in ends]
        places = ("switch", port.device, switches[0]), ("link", str(port.link), all(switches))
        for place, name in ((place, name) for place, name, breakable in places if breakable):
            self._passed[name] += 1
            first = (name, packet.kinds) not in self._seen
            self._seen.add((name, packet.kinds))
            nth = self._passed[name]
            self.found.append(Passage(name, nth, packet.kinds, (), False, place, first))

    def _note_qp(self, qp: QueuePair) -> None:
        self.retries_ns = max(self.retries_ns, rc_retries(qp))


def _qps_of(node: Node, packet: Summary) -> tuple[int, ...]:
    """A CM message or a TCP segment names no QP, so it may belong to any of them."""
    qps = connected_qps(node)
    named = [qp for qp in qps if packet.qp in (qp.qp_num, qp.attr.dest_qp_num)]
    return tuple(qp.qp_num for qp in named or qps)
