"""What became of a packet, as the trace and the event log give it."""

from typing import NamedTuple

from nodes.base.events import FateName


class Fate(NamedTuple):
    action: FateName
    why: str

    def __str__(self) -> str:
        return f"{self.action}: {self.why}"

    @property
    def lost(self) -> bool:
        return self.action == "dropped"


def link_down(node: str) -> Fate:
    return Fate("dropped", f"the link of {node} is down")


DROPPED_BY_HOOK = Fate("dropped", "by the hook")
CHANGED_BY_HOOK = Fate("changed", "by the hook")
INJECTED_BY_HOOK = Fate("injected", "by the hook")
