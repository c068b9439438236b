"""Decides which packets the rules hit. Rules count and draw per sender."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

from nodes.base.env import Env
from nodes.base.timers import NEVER
from nodes.link.faults.spec import PacketFault
from wire.ib.opcodes import PSN_MASK
from wire.kinds import Summary, matches

_REMEMBERED_PSNS = 1 << 16


@dataclass
class Tally:
    """What one rule has done to one sender's packets."""

    rng: Random | None  # for a rule with a probability
    candidates: int = 0
    fired: int = 0
    skip: int = 0  # candidates to let pass before the next random hit
    burst: int = 0
    cut_until: int = 0
    per_psn: dict[tuple[object, ...], int] = field(default_factory=dict)

    def draw(self, probability: float) -> None:
        if self.rng:
            self.skip = int(min(math.log(1 - self.rng.random()) / math.log1p(-probability), NEVER))
        else:
            self.skip = 0 if probability else NEVER


class Rule:
    """A fault in force on one node."""

    def __init__(self, fault: PacketFault, env: Env, number: int) -> None:
        self.fault = fault
        self.blind = fault.blind
        filters = fault.packet, fault.to, fault.qp, fault.psn, fault.at, fault.end
        self._by_number = bool(fault.nth) and filters == ("*", None, None, None, 0, NEVER)
        self.tallies: dict[str, Tally] = {}
        self._env = env
        self._number = number

    def tally(self, sender: str) -> Tally:
        if sender not in self.tallies:
            chance = 0 < self._probability < 1
            rng = self._env.stream(f"fault {self._number} {sender}") if chance else None
            self.tallies[sender] = Tally(rng)
            self.tallies[sender].draw(self._probability)
        return self.tallies[sender]

    def spares(self, tally: Tally, count: int) -> bool:
        """Whether it is certain, without a look at them, that the next packets are not hit."""
        if self.blind:
            return tally.skip >= count and not tally.burst
        if not self._by_number or tally.burst or self._env.now() < tally.cut_until:
            return False
        seen = tally.candidates
        return all(last <= seen or first > seen + count for first, last in self.fault.nth)

    @property
    def _probability(self) -> float:
        return 1 if self.fault.probability is None else self.fault.probability

    def hits(self, sender: str, receiver: str, packet: Summary, relative_psn: int | None) -> bool:
        fault = self.fault
        if fault.from_ not in (None, sender) or fault.to not in (None, receiver):
            return False
        if fault.lasting and self._env.now() < self.tally(sender).cut_until:
            self.tally(sender).candidates += 1
            self.tally(sender).fired += 1
            return True
        if not (
            fault.qp in (None, packet.qp)
            and fault.psn in (None, relative_psn)
            and matches(fault.packet, packet.kinds)
            and fault.at <= self._env.now() < fault.end
        ):
            return False
        tally = self.tally(sender)
        tally.candidates += 1
        if not self._chosen(tally) or (fault.times and tally.fired >= fault.times):
            return False
        if fault.max_per_psn is not None:
            key = receiver, packet.qp, packet.psn, packet.is_response
            if tally.per_psn.get(key, 0) >= fault.max_per_psn:
                return False
            tally.per_psn[key] = tally.per_psn.get(key, 0) + 1
            if len(tally.per_psn) > _REMEMBERED_PSNS:
                del tally.per_psn[next(iter(tally.per_psn))]
        tally.fired += 1
        if fault.lasting:
            tally.cut_until = self._env.now() + fault.lasting
            self._env.log("fault", "cut", sender=sender, for_ns=fault.lasting, why=fault.text)
        return True

    def _chosen(self, tally: Tally) -> bool:
        fault = self.fault
        if tally.burst:
            tally.burst -= 1
            return True
        if fault.nth and not any(first <= tally.candidates <= last for first, last in fault.nth):
            return False
        if tally.skip:
            tally.skip -= 1
            return False
        tally.draw(self._probability)
        tally.burst = fault.burst - 1
        return True


class Faults:
    def __init__(self, env: Env) -> None:
        self.rules: list[Rule] = []
        self.down: set[str] = set()  # hosts whose link is down, as far as this one knows
        self.listeners: list[Callable[[Summary, list[Rule]], None]] = []
        """Told of each packet that rules count, and of those that hit it. Batches stay whole."""
        self._env = env
        self._added = 0
        self._first_psn: dict[tuple[str, str, int | None, bool], int] = {}

    def add(self, fault: PacketFault) -> Rule:
        self._added += 1
        self.rules.append(Rule(fault, self._env, self._added))
        return self.rules[-1]

    def remove(self, fault: PacketFault) -> None:
        self.rules[:] = [rule for rule in self.rules if rule.fault is not fault]

    def spare(self, sender: str, count: int) -> bool:
        """Lets `count` packets by unseen, if it is already certain that no rule hits them."""
        if self.listeners:
            return False
        sparing = []
        for rule in self.rules:
            if rule.fault.from_ in (None, sender):
                if not rule.spares(tally := rule.tally(sender), count):
                    return False
                sparing.append((rule, tally))
        for rule, tally in sparing:
            if rule.blind:
                tally.skip -= count
            tally.candidates += count
        return True

    def note_first_psn(
        self, requester: str, responder: str, qpns: tuple[int, int], psn: int
    ) -> None:
        """Anchors `psn=` for requests and their responses. `qpns` are in the order of the names."""
        if any(rule.fault.psn is not None for rule in self.rules):
            self._first_psn[requester, responder, qpns[1], False] = psn
            self._first_psn[responder, requester, qpns[0], True] = psn

    def hits(
        self, sender: str, receiver: str, packet: Summary, among: list[Rule] | None = None
    ) -> list[Rule]:
        relative = None
        if packet.psn is not None and any(rule.fault.psn is not None for rule in self.rules):
            flow = sender, receiver, packet.qp, packet.is_response
            relative = (packet.psn - self._first_psn.setdefault(flow, packet.psn)) & PSN_MASK
        hit = [
            rule for rule in among or self.rules if rule.hits(sender, receiver, packet, relative)
        ]
        for listener in self.listeners:
            listener(packet, hit)
        return hit
