"""Where a thread of a program stood, as reports and result.json give it."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import msgspec


class Frame(msgspec.Struct, frozen=True, omit_defaults=True):
    function: str = ""
    place: str = ""  # as in "client.c:12", or with no debug information "libc.so.6+0x8a2f"
    file: str = ""
    line: int = 0
    library: str = ""  # the file name of the library or executable
    system: bool = False  # in the C or C++ runtime, in rdma-core or in a system header

    def __str__(self) -> str:
        return f"{self.function} at {self.place}" if self.function else self.place


class Stack(msgspec.Struct, frozen=True, omit_defaults=True):
    what: str  # what the thread did there, as in "armed CQ 3" or "waits for a signal"
    program: str = ""
    thread: int = 0  # or 0 if it is known to be the only one
    location: str = ""  # the place of the innermost frame that is the program's own
    frames: tuple[Frame, ...] = ()  # the innermost first

    @property
    def title(self) -> str:
        who = f"thread {self.thread} of {self.program}" if self.thread else self.program
        return f"{who} {self.what}".strip()

    def frame_lines(self) -> list[str]:
        """Of the system's frames at the top, only the one that the program called."""
        own = next((n for n, frame in enumerate(self.frames) if not frame.system), 0)
        runs = groupby(self.frames[max(own - 1, 0) :])  # of a recursion
        counted = ((frame, len(list(run))) for frame, run in runs)
        return [f"    {frame}" + (f" (x{n})" if n > 1 else "") for frame, n in counted]


def stack_of(what: str, program: str, thread: int, frames: tuple[Frame, ...]) -> Stack:
    own = [frame for frame in frames if not frame.system] or frames
    best = next((frame for frame in own if frame.line), own[0] if own else Frame())
    return Stack(what, program, thread, best.place, frames)


def stacks_in(event: dict[str, object]) -> tuple[Stack, ...]:
    return msgspec.convert(event.get("stacks", ()), tuple[Stack, ...])


def folded(stacks: Iterable[Stack]) -> list[Stack]:
    """One for all the threads that do the same at the same place, as those of a pool do."""
    alike: dict[Stack, list[Stack]] = {}
    for stack in stacks:
        alike.setdefault(msgspec.structs.replace(stack, thread=0), []).append(stack)
    return [
        msgspec.structs.replace(first, what=f"{first.what} (and {len(others)} more like it)")
        if others
        else first
        for first, *others in alike.values()
    ]


def with_stacks(text: str, stacks: Iterable[Stack]) -> Iterator[str]:
    """The lines of a report. A stack goes under the line that has its title, or else at the end."""
    left = list(stacks)
    for line in text.splitlines():
        yield line
        if stack := next((stack for stack in left if line.endswith(stack.title)), None):
            left.remove(stack)
            yield from stack.frame_lines()
    for stack in left:
        yield stack.title
        yield from stack.frame_lines()


class Refusal(msgspec.Struct):
    """The destroy calls from one line that failed with EBUSY."""

    call: str
    location: str
    count: int
    why: str  # names what still used the object, the first time
    stack: Stack

    def __str__(self) -> str:
        times = "once" if self.count == 1 else f"{self.count:,} times"
        return f"{self.call} at {self.location} failed with EBUSY {times}: {self.why}"
