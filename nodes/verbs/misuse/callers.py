"""Where a Python program called the verbs."""

import os
import sys
from types import CodeType, FrameType

import nodes
from nodes.base.stacks import Frame, Stack, stack_of

_OURS = os.path.join(nodes.__path__[0], "")
_BUNDLED = os.path.join(_OURS, "programs", "")
_LOOPS = frozenset({"trio._core", "nodes.lab.loop"})


class Caller:
    """The program's own frames alone, since a compiled build has few of the others."""

    __slots__ = ("_places",)

    def __init__(self, depth: int = 8) -> None:
        places: list[tuple[CodeType, int]] = []
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_globals.get("__package__") not in _LOOPS:
            file = frame.f_code.co_filename
            if _OURS not in file or _BUNDLED in file:
                places.append((frame.f_code, frame.f_lasti))  # the line is slower to get
                if len(places) == depth:
                    break
            frame = frame.f_back
        self._places = places

    def stack(self, what: str) -> Stack:
        return stack_of(what, "a task", 0, tuple(_frame(*place) for place in self._places))


def _frame(code: CodeType, offset: int) -> Frame:
    line = next((n for start, end, n in code.co_lines() if start <= offset < end), None) or 0
    file = code.co_filename
    return Frame(code.co_name, f"{os.path.basename(file)}:{line}", file, line)
