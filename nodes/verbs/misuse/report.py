"""How a check reports: as a `misuse` event, which fails the run."""

from collections.abc import Hashable
from typing import Annotated, Literal, Protocol, get_args

import msgspec

from nodes.base.config import spelt
from nodes.base.env import Env
from nodes.base.stacks import Stack

Check = Literal["stale-region", "buffer-in-use", "missed-completion", "unacked-events"]
_MOST_REPORTS = 20  # of each node


def _parse_checks(value: object) -> tuple[object, ...]:
    names = value if isinstance(value, list | tuple) else [value]
    return tuple(spelt("check", name, get_args(Check)) for name in names)


class ChecksSettings(msgspec.Struct, frozen=True, kw_only=True):
    ignore: Annotated[tuple[Check, ...], _parse_checks] = ()


class Origin(Protocol):
    """Where a program did something. It is resolved only for a report."""

    def stack(self, what: str) -> Stack: ...


class Misuses:
    """Those of one device."""

    def __init__(self, env: Env) -> None:
        self.ignored: tuple[Check, ...] = ()
        self._env = env
        self._reported: set[Hashable] = set()

    def wants(self, check: Check) -> bool:
        return check not in self.ignored and len(self._reported) < _MOST_REPORTS

    def report(self, check: Check, what: str, *stacks: Stack) -> None:
        """Once for each set of places. The first stack is that of the thread at fault."""
        locations = [stack.location for stack in stacks if stack.location]
        if not self.wants(check) or (key := (check, *locations)) in self._reported:
            return
        self._reported.add(key)
        done = "; ".join(f"{stack.what} at {stack.location}" for stack in stacks if stack.location)
        self._env.counters["misuses"] += 1
        self._env.log(
            "verbs",
            "misuse",
            check=check,
            thread=stacks[0].thread if stacks else 0,
            locations=locations,
            why=f"{check}: {what} ({done})" if done else f"{check}: {what}",
            stacks=msgspec.to_builtins(stacks),
        )
