"""The faults that one run adds to its scenario, and the search for them level by level."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from random import Random
from typing import NamedTuple

from nodes.base.timers import SECOND
from nodes.lab.explore.breaks import RESTART_AFTER
from nodes.lab.explore.races import Returned, at_most, is_likely, worth_trying
from nodes.lab.explore.report import Level
from nodes.lab.explore.sites import Frame, Opening, Passage, Site, Write
from wire.kinds import matches

_NODE_ACTIONS = ("pause", "link-down", "fail-qp", "restart")
_KINDS: dict[str, type[Site]] = dict.fromkeys(_NODE_ACTIONS, Passage)
_KINDS |= {"preempt": Returned, "delay socket": Write, "reset socket": Write}
_DURATION_KEYS = {"pause": "for", "link-down": "for", "restart": "after", "cut": "lasting"}
# Around the protocols' timers: a packet's flight, TCP's RTO, an RC timeout, a CM retry.
_WAITS = ("3us", "20us", "1ms", "100ms", "300ms", "700ms", "2s", "5s")
_ACTIONS = {
    "drop": 10, "duplicate": 3, "delay": 4, "reorder": 3, "corrupt": 2, "pause": 1, "link-down": 1,
}  # fmt: skip
_MOST_STEPS, _MOST_RANDOM_RACES = 64, 3
MOST_RANDOM_BREAKS = 2


class Harm(NamedTuple):
    action: str = "drop"
    duration: str = ""


class Step(NamedTuple):
    """One fault, at a node's `nth` site of a kind."""

    harm: Harm
    node: str
    nth: int
    packet: str = "*"
    qp: int | None = None
    thread: int = 0
    call: str = ""

    @property
    def kind(self) -> type[Site]:
        return _KINDS.get(self.harm.action, Frame)

    @property
    def rule(self) -> str:
        action, duration = self.harm
        if self.kind is Passage:
            words = [action, self.node, f"on={self.packet}"]
        elif self.kind is Returned:
            words = [action, self.node, f"thread={self.thread}", f"call={self.call}"]
        elif self.kind is Write:
            words = [action, f"from={self.node}"]
        else:
            words = ["drop" if action == "cut" else action, self.packet, f"from={self.node}"]
        words.append(f"nth={self.nth}")
        if duration:
            words.append(f"{_DURATION_KEYS.get(action, 'by')}={duration}")
        if self.qp is not None:
            words.append(f"qp={self.qp:#x}")
        return " ".join(words)

    def counts(self, site: Site) -> bool:
        """Whether the site is one of those that `nth` counts, whatever its kind of packet."""
        if isinstance(site, Returned) and (site.thread, site.call) != (self.thread, self.call):
            return False
        return isinstance(site, self.kind) and site[0] == self.node


class Plan(NamedTuple):
    seed: int
    steps: tuple[Step, ...] = ()

    @property
    def rules(self) -> list[str]:
        return [step.rule for step in self.steps]


class Choices(NamedTuple):
    """The faults that a search may add."""

    harms: Sequence[Harm] = (Harm(),)
    only: str = "*"
    breaks: Sequence[str] = ()
    outage_ns: int = 0
    socket_delays: Sequence[str] = ()
    most_preemptions: int | None = None

    def after(self, plan: Plan, sites: Sequence[Site]) -> list[Step]:
        """Only what follows the plan's last fault, so that each set comes up once."""
        start = opening(sites)
        if plan.steps:
            last = plan.steps[-1]
            places = (i for i, at in enumerate(sites, 1) if at.nth == last.nth and last.counts(at))
            start = next(places, len(sites))
        returns = [site for site in sites[start:] if isinstance(site, Returned)]
        calls = worth_trying(returns)
        most = len(calls) if self.most_preemptions is None else self.most_preemptions
        if sparing := len(calls) > most:
            calls = at_most(most, [site for site in returns if site in calls])
        ranked = sorted(sites[start:], key=_rank)
        chosen = (site for site in ranked if site in calls or not isinstance(site, Returned))
        return [step for site in chosen for step in self._at(site, sparing)]

    def _at(self, site: Site, sparing: bool) -> Iterator[Step]:
        if isinstance(site, Returned):
            yield Step(Harm("preempt"), site.node, site.nth, thread=site.thread, call=site.call)
        elif isinstance(site, Write):
            delays = self.socket_delays
            if sparing:  # all but the longest
                delays = () if site.by_launcher else delays[-1:]
            harms = [Harm("delay socket", delay) for delay in delays]
            harms += [Harm("reset socket")] if "socket" in self.breaks else []
            yield from (Step(harm, site.node, site.nth) for harm in harms)
        elif not isinstance(site, Opening) and matches(self.only, site.kinds):
            yield from self._at_packet(site)

    def _at_packet(self, site: Frame | Passage) -> Iterator[Step]:
        outage = f"{self.outage_ns // SECOND}s"
        if isinstance(site, Frame):
            cuts = [Harm("cut", outage)] if "cut" in self.breaks else []
            for harm in () if site.lost else (*self.harms, *cuts):
                yield Step(harm, site.sender, site.nth)
            return
        if site.place:
            if site.first and site.place in self.breaks:
                action = "link-down" if site.place == "link" else "restart"
                yield Step(Harm(action, outage), site.node, site.nth)
            return
        if "link-down" in self.breaks:
            yield Step(Harm("link-down", outage), site.node, site.nth)
        if "fail-qp" in self.breaks:
            yield from (Step(Harm("fail-qp"), site.node, site.nth, qp=qp) for qp in site.qps)
        if "restart" in self.breaks and site.restartable:
            yield Step(Harm("restart", RESTART_AFTER), site.node, site.nth)


def opening(sites: Sequence[Site]) -> int:
    return next((at for at, site in enumerate(sites) if isinstance(site, Opening)), 0)


def _rank(site: Site) -> int:
    """A search that is cut short should have tried the likely places."""
    return 1 if not isinstance(site, Returned) else 0 if is_likely(site) else 2


def by_kind(plan: Plan, sites: Sequence[Site]) -> Plan:
    """The same faults as a person would write them: `cm.req nth=2` rather than `* nth=7`."""

    def named(step: Step) -> Step:
        packets = (site for site in sites if isinstance(site, Frame | Passage))
        own = [site.kinds for site in packets if step.counts(site)][: step.nth]
        if step.packet != "*" or len(own) < step.nth:
            return step
        kind = own[-1][0]
        return step._replace(packet=kind, nth=sum(matches(kind, kinds) for kinds in own))

    return Plan(plan.seed, tuple(map(named, plan.steps)))


def random_plan(
    seed: int,
    number: int,
    sites: Sequence[Site],
    only: str = "*",
    breaks: Sequence[Step] = (),
    races: Sequence[Step] = (),
) -> Plan:
    """Each run draws its own weights, since a fault that is always there hides others."""
    rng = Random(f"{seed}/{number}")
    weights = [weight * rng.choice((0.01, 1, 1, 4)) for weight in _ACTIONS.values()]
    senders = [at.sender for at in sites if isinstance(at, Frame) and matches(only, at.kinds)]
    earlier = (at for at in sites[: opening(sites)] if isinstance(at, Frame))
    spared = Counter(at.sender for at in earlier if matches(only, at.kinds))
    senders = senders[spared.total() :]
    sent = Counter(senders)
    wanted = min(1 + int(rng.expovariate(1 / max(3, len(senders) / 20))), _MOST_STEPS)
    steps: dict[Step, None] = {}
    centre = rng.random()
    while senders and len(steps) < wanted:
        (action,) = rng.choices(list(_ACTIONS), weights)
        timed = action == "delay" or action in _NODE_ACTIONS
        harm, node = Harm(action, rng.choice(_WAITS) if timed else ""), rng.choice(senders)
        # Half of them fall close together, where one hits the recovery from another.
        place = rng.choice((rng.random(), centre))
        first = spared[node] + 1 + int(place * sent[node]) + rng.randrange(1 + len(steps))
        burst = rng.choice((1, 1, 1, 1, 1, 1, 2, 2, 3, 9, 17)) if action == "drop" else 1
        steps |= dict.fromkeys(Step(harm, node, first + i, only) for i in range(burst))
    if breaks:
        steps |= dict.fromkeys(rng.choices(breaks, k=rng.randint(1, MOST_RANDOM_BREAKS)))
    if races:
        steps |= dict.fromkeys(rng.choices(races, k=rng.randint(0, _MOST_RANDOM_RACES)))
    return Plan(rng.randrange(1 << 32), tuple(steps))


class Tried(NamedTuple):
    plan: Plan
    sites: Sequence[Site]  # none, if more faults could tell us nothing new


RunLevel = Callable[[Level, Iterable[Plan]], Iterable[Tried]]
"""Runs the plans of a level. It may stop early, and may leave out the sites on the last level."""


def deepen(roots: Iterable[Tried], choices: Choices, depth: int, run_level: RunLevel) -> None:
    """Tries every set of up to `depth` faults on top of each root.

    Each level takes every run of the one before, and adds one more fault after that run's last.
    """
    shared: dict[Step, Step] = {}  # most runs have most steps in common

    def frontier(runs: Iterable[Tried], faults: int) -> list[tuple[Plan, list[Step]]]:
        return [
            (plan, [shared.setdefault(step, step) for step in steps])
            for plan, sites in runs
            # A run whose last fault hit nothing is one of the level before.
            if len(plan.steps) == faults and (steps := choices.after(plan, sites))
        ]

    parents = frontier(roots, 0)
    for faults in range(1, depth + 1):
        if not parents:
            return
        level = Level(faults, sum(len(steps) for _, steps in parents))
        plans = (Plan(plan.seed, (*plan.steps, step)) for plan, steps in parents for step in steps)
        parents = frontier(run_level(level, plans), faults)
