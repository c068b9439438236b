"""Does to a packet what the rules that hit it say, and notes that in the trace and the log."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from random import Random

from nodes.base.env import Env
from nodes.base.events import FATE_COUNTERS, FateName
from nodes.base.timers import Callback, Timer
from nodes.link.directory import Directory
from nodes.link.faults.fate import Fate
from nodes.link.faults.matcher import Rule
from nodes.link.framing import Framing
from nodes.link.recorder import Datagrams, Recorder
from wire.kinds import Summary

_ACTIONS: dict[str, FateName] = {
    "drop": "dropped",
    "corrupt": "corrupted",
    "duplicate": "duplicated",
    "delay": "delayed",
    "reorder": "reordered",
}


def fates_of(rules: list[Rule]) -> list[Fate]:
    """The gravest first."""
    texts = {rule.fault.action: rule.fault.text for rule in rules}
    return [Fate(action, texts[name]) for name, action in _ACTIONS.items() if name in texts]


@dataclass
class _Overtaken:
    """A reordered packet, held until `behind` later ones have passed or its timer fires."""

    flow: tuple[str, str]
    behind: int
    timer: Timer


class Effects:
    def __init__(
        self, env: Env, directory: Directory, framing: Framing, recorder: Recorder | None
    ) -> None:
        self.held: list[_Overtaken] = []
        self._env = env
        self._directory = directory
        self._framing = framing
        self._recorder = recorder

    @cached_property
    def _rng(self) -> Random:
        return self._env.stream("corruption")

    def cross(
        self,
        packet: Datagrams,
        summary: Summary,
        fate: Fate | None,
        rules: list[Rule],
        forward: Callable[[bytes], None],
    ) -> None:
        """Traces one datagram with its fate, and passes on what is left of it."""
        hit = {rule.fault.action: rule.fault for rule in rules}
        fates = fates_of(rules)
        if fate:
            fates.append(fate)
        comment = "; ".join(map(str, fates))
        datagram = bytes(packet.data)
        if "corrupt" in hit:
            bit = self._rng.getrandbits(32)
            datagram = self._framing.corrupt(datagram, hit["corrupt"].packet, bit)
        if self._recorder:
            crossed = packet._replace(data=datagram)
            self._recorder.record(crossed, traced=True, own=False, comment=comment)
            self._recorder.flush()
        if fates:
            self._log(packet, summary, fates[0].action, comment)
            if fates[0].lost:
                return

        def go() -> None:
            for _ in range(2 if "duplicate" in hit else 1):
                forward(datagram)

        flow = packet.source, packet.destination
        if "delay" in hit:
            self._env.later(hit["delay"].wait, "a delayed packet", go)
        elif "reorder" in hit:
            self._hold(flow, hit["reorder"].behind, hit["reorder"].wait, go)
        else:
            go()
            self._overtake(flow)

    def on_arrival(self, packet: Datagrams, summary: Summary, fate: Fate) -> None:
        """Notes what became of a packet that the trace already holds."""
        self._log(packet, summary, fate.action, str(fate))
        if fate.lost and self._recorder:
            self._recorder.amend(packet.data, str(fate._replace(why=f"on arrival, {fate.why}")))

    def _log(self, packet: Datagrams, summary: Summary, action: FateName, comment: str) -> None:
        self._env.counters[FATE_COUNTERS[action]] += 1
        self._env.log(
            "fault",
            action,
            packet=summary.kinds[0],
            sender=self._directory.name(packet.source),
            receiver=self._directory.name(packet.destination),
            qp=summary.qp,
            psn=summary.psn,
            why=comment,
        )

    def _hold(self, flow: tuple[str, str], behind: int, wait: int, go: Callback) -> None:
        def release() -> None:
            held.timer.stop()
            self.held.remove(held)
            go()

        held = _Overtaken(flow, behind, self._env.later(wait, "a reordered packet", release))
        self.held.append(held)

    def _overtake(self, flow: tuple[str, str]) -> None:
        for held in [held for held in self.held if held.flow == flow]:
            held.behind -= 1
            if held.behind == 0:
                held.timer.callback()
