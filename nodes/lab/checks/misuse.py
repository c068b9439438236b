"""What a check reports, and where in a program the request came from."""

from collections.abc import Callable
from typing import NamedTuple

import trio

from nodes.host.node import Node
from nodes.verbs.misuse.callers import Caller

DATA, COMPLETION = "data", "completion"


class Origin(NamedTuple):
    """Who posted a request, as far as that is known."""

    thread: str | None = None
    location: Caller | None = None


NOWHERE = Origin()
Locator = Callable[[Node], Origin]
"""Is asked while a request is being posted on the node."""


class Misuse(NamedTuple):
    rule: str
    node: str
    thread: str | None  # for a Python program, its trio task
    location: Caller | None  # of the post
    text: str

    @property
    def kind(self) -> str:
        """Of the failure that explore reports."""
        return COMPLETION if self.rule == COMPLETION else DATA

    @property
    def message(self) -> str:
        frames = self.location.stack("").frames if self.location else ()
        own = next((frame for frame in frames if not frame.system), None)  # a command has none
        return f"{self.text}; it was posted at {own.place} in {own.function}" if own else self.text

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


def python_origin(node: Node) -> Origin:
    return Origin(
        trio.lowlevel.current_task().name if trio.lowlevel.in_trio_task() else None, Caller()
    )
