"""The check `missed-completion`, as far as it is the same for commands and Python programs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nodes.base.env import Env
from nodes.base.timers import MS
from nodes.verbs.misuse.report import Origin

if TYPE_CHECKING:
    from nodes.verbs.queues.cq import CompletionQueue

LONG_WAIT = 250 * MS


def has_lasted(env: Env, since: int) -> bool:
    """A time limit may strike just as an event is on its way to the thread that waits for it."""
    return env.now() - since >= min(LONG_WAIT, env.now() // 2)


def _state(cq: CompletionQueue, held: int) -> str:
    armed = {None: "not armed", False: "armed", True: "armed for solicited completions"}[cq.armed]
    return f"is {armed} and holds {held or 'no'} completion{'' if held == 1 else 's'}"


def describe_cq(cq: CompletionQueue, held: int) -> str:
    return f"a completion event on {cq}, which {_state(cq, held)}"


def report_missed(
    cq: CompletionQueue, held: int, wait: Origin, poll: Origin | None, arming: Origin | None
) -> None:
    """For a wait that nothing will end. A CQ for solicited events is meant to hold others."""
    if held and not (cq.solicited_only or cq.device.removed):
        steps = (wait, "waits"), (poll, "last polled"), (arming, "last armed")
        stacks = (origin.stack(what) for origin, what in steps if origin)
        what = f"the program waits for ever for {describe_cq(cq, held)}"
        cq.device.misuses.report("missed-completion", what, *stacks)
