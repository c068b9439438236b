"""The stacks of threads, as a run stored them with an event or a problem."""

from collections.abc import Mapping
from typing import Any

import msgspec

from wire.analysis import formatting as fmt


class _Frame(msgspec.Struct):
    function: str = ""
    place: str = ""

    def __str__(self) -> str:
        return " at ".join(filter(None, (self.function, self.place)))


class Stack(msgspec.Struct):
    what: str
    thread: int = 0
    location: str = ""
    frames: list[_Frame] = []

    def lines(self) -> list[str]:
        """A heading, then the frames from the innermost on."""
        heading = f"thread {self.thread} {self.what}" if self.thread else self.what
        return [fmt.plain(str(line)) for line in (heading, *self.frames)]


def stacks_of(record: Mapping[str, Any]) -> list[Stack]:
    """A program may log a field of that name for its own ends."""
    try:
        return msgspec.convert(record.get("stacks", []), list[Stack])
    except msgspec.ValidationError:
        return []
