"""What a check reports, and where in a program the request came from."""

import os
import sys
from collections.abc import Callable
from typing import NamedTuple

import trio

import nodes
from nodes.host.node import Node

DATA, COMPLETION, BUFFER_IN_USE = "data", "completion", "buffer-in-use"

_OURS = os.path.join(nodes.__path__[0], "")
_VERBS = tuple(os.path.join(_OURS, *part, "") for part in (["verbs"], ["api"], ["lab", "checks"]))
_BUNDLED = os.path.join(_OURS, "programs", "")


class Location(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line} in {self.function}"


class Origin(NamedTuple):
    """Who posted a request, as far as that is known."""

    thread: str | None = None
    location: Location | None = None


NOWHERE = Origin()
Locator = Callable[[Node], Origin]
"""Is asked while a request is being posted on the node."""


class Misuse(NamedTuple):
    rule: str
    node: str
    thread: str | None  # for a Python program, its trio task
    location: Location | None  # of the post
    text: str

    @property
    def kind(self) -> str:
        """Of the failure that explore reports."""
        return COMPLETION if self.rule == COMPLETION else DATA

    @property
    def message(self) -> str:
        return f"{self.text}; it was posted at {self.location}" if self.location else self.text

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


def python_caller(node: Node) -> Origin:
    """The line that called the verbs. There is none if the kernel posts for a command."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_VERBS):
        frame = frame.f_back
    file = frame.f_code.co_filename
    if file.startswith(_OURS) and not file.startswith(_BUNDLED):
        return NOWHERE
    task = trio.lowlevel.current_task().name if trio.lowlevel.in_trio_task() else None
    return Origin(task, Location(file, frame.f_lineno, frame.f_code.co_name))
