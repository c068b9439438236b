"""Where a thread of a program stood, as reports and result.json give it."""

import os

import msgspec


class Frame(msgspec.Struct, frozen=True, omit_defaults=True):
    function: str = ""
    file: str = ""  # with `line`, where there is debug information
    line: int = 0
    library: str = ""  # the file name of the library or executable
    offset: int = 0  # in the library, for a frame with no line
    system: bool = False  # in the C or C++ runtime, in rdma-core or in a system header

    @property
    def place(self) -> str:
        """As in "client.c:12" or "libc.so.6+0x8a2f"."""
        if self.line:
            return f"{os.path.basename(self.file)}:{self.line}"
        return f"{self.library}+{self.offset:#x}" if self.library else "an unknown place"

    def __str__(self) -> str:
        return f"{self.function} at {self.place}" if self.function else self.place


class Stack(msgspec.Struct, frozen=True, omit_defaults=True):
    what: str  # what the thread did there, as in "armed CQ 3" or "waits for a signal"
    program: str = ""
    thread: int = 0
    location: str = ""  # the place of the innermost frame that is the program's own
    frames: tuple[Frame, ...] = ()  # the innermost first

    def lines(self) -> list[str]:
        """For a report. Of the system's frames at the top, only the one that the program called."""
        own = next((n for n, frame in enumerate(self.frames) if not frame.system), 0)
        who = f"thread {self.thread} of {self.program}" if self.thread else self.program
        shown = self.frames[max(own - 1, 0) :]
        return [f"{who} {self.what}".strip(), *(f"    {frame}" for frame in shown)]


def stack_of(what: str, program: str, thread: int, frames: tuple[Frame, ...]) -> Stack:
    own = [frame for frame in frames if not frame.system] or frames
    best = next((frame for frame in own if frame.line), own[0] if own else Frame())
    return Stack(what, program, thread, best.place, frames)
