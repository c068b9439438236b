"""Where a Python program called the verbs."""

import os
import sys
from types import CodeType, FrameType

import nodes
from nodes.base.stacks import Frame, Stack, stack_of

_OURS = os.path.join(nodes.__path__[0], "")
_BUNDLED = os.path.join(_OURS, "programs", "")
_DEEPEST = 12


class Caller:
    """Takes a microsecond or two to make."""

    def __init__(self) -> None:
        self._places: list[tuple[CodeType, int]] = []
        frame: FrameType | None = sys._getframe(1)
        for _ in range(_DEEPEST):
            if frame is None or frame.f_globals.get("__package__") == "trio._core":
                break
            self._places.append((frame.f_code, frame.f_lasti))  # the line is slower to get
            frame = frame.f_back

    def stack(self, what: str) -> Stack:
        frames = [_frame(code, offset) for code, offset in self._places]
        while len(frames) > 1 and frames[-1].system:
            frames.pop()
        return stack_of(what, "a task", 0, tuple(frames))


def _frame(code: CodeType, offset: int) -> Frame:
    line = next((n for start, end, n in code.co_lines() if start <= offset < end), None) or 0
    file = code.co_filename
    system = file.startswith(_OURS) and not file.startswith(_BUNDLED)
    return Frame(code.co_name, f"{os.path.basename(file)}:{line}", file, line, "", system)
