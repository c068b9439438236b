"""Cuts a failing plan down to the faults that it needs."""

from collections.abc import Collection, Iterator
from itertools import combinations

from nodes.lab.explore.plan import Harm, Plan, Step, by_kind
from nodes.lab.explore.sites import Frame
from nodes.lab.explore.trial import Outcome, attempt
from nodes.lab.scenario.model import Scenario

_MOST_RUNS = 1500


def shrink(
    scenario: Scenario,
    failure: Outcome,
    budget: int,
    passages: bool = False,
    roots: Collection[Plan] = (),
) -> Outcome:
    """Delta debugging: takes any simpler plan that fails in the same way, until there is none.

    The `roots` are known not to. A failure's `frames` need be right only up to its last fault.
    """
    tried = {*roots, failure.plan} if failure.frames else set(roots)

    def same(plan: Plan) -> Outcome | None:
        if plan in tried or len(tried) >= _MOST_RUNS:
            return None
        tried.add(plan)
        outcome = attempt(scenario, plan, budget, frames=True, passages=passages)
        return outcome if outcome.signature == failure.signature else None

    best = same(failure.plan) or failure
    while simpler := next(filter(None, map(same, _simpler(best, scenario.options.seed))), None):
        best = simpler
    named = attempt(scenario, by_kind(best.plan, best.frames or ()), budget)
    return (named if named.signature == failure.signature else best)._replace(frames=None)


def _simpler(outcome: Outcome, own_seed: int) -> Iterator[Plan]:
    """Taking a fault away renumbers the later frames, so each subset is also tried by kind."""
    plan = outcome.plan
    named = by_kind(plan, outcome.frames or ())
    for kept in _subsets(len(plan.steps)):
        for form in (named, plan):
            yield Plan(plan.seed, tuple(form.steps[index] for index in kept))
        yield Plan(plan.seed, _closed_up(plan.steps, kept))
    if plan.seed != own_seed:
        yield Plan(own_seed, plan.steps)
    for index, step in enumerate(plan.steps):
        if step.harm != Harm() and step.kind is Frame:
            steps = *plan.steps[:index], step._replace(harm=Harm()), *plan.steps[index + 1 :]
            yield Plan(plan.seed, steps)


def _closed_up(steps: tuple[Step, ...], kept: tuple[int, ...]) -> tuple[Step, ...]:
    """Guesses that each fault taken away had cost its node one more packet."""
    gone = [step for index, step in enumerate(steps) if index not in kept and not step.call]

    def moved(step: Step) -> Step:
        earlier = {other.nth for other in gone if other.node == step.node and other.nth < step.nth}
        return step if step.call else step._replace(nth=step.nth - len(earlier))

    return tuple(moved(steps[index]) for index in kept)


def _subsets(count: int) -> Iterator[tuple[int, ...]]:
    """The very small ones first, and then the whole less a half, a quarter and so on."""
    for size in range(min(count, 3 if count <= 8 else 2)):
        yield from combinations(range(count), size)
    gap = count // 2
    while gap:
        for start in range(0, count, gap):
            yield (*range(start), *range(start + gap, count))
        gap //= 2
