"""What a check reports."""

from typing import NamedTuple

from nodes.verbs.misuse.callers import Caller

DATA, COMPLETION = "data", "completion"


class Misuse(NamedTuple):
    kind: str  # of the failure that explore reports
    text: str
    origin: Caller | None  # of the post

    @property
    def message(self) -> str:
        frames = self.origin.stack("").frames if self.origin else ()  # a command has none
        where = f"; it was posted at {frames[0].place} in {frames[0].function}" if frames else ""
        return self.text + where

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"
