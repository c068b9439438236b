"""A trapped system call, as its handlers see it in either clock."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nodes.base.timers import Callback
from nodes.kernel.linux.memory import Copier
from nodes.kernel.linux.seccomp import Trap
from nodes.verbs.memory import MemoryFault
from wire.buffer import Buffer


class Row(NamedTuple):
    """What is done with a call. A handler that lets it proceed passes it to the next row."""

    trap: Trap
    handler: Callable[[Any], object]
    free: bool = False
    """In virtual time the call costs nothing, as if it were not trapped."""


class Call(ABC):
    """Its thread waits until the call is answered, once."""

    __slots__ = ("answered", "args", "copier", "name", "number", "rows", "tid")

    tid: int
    number: int
    args: list[int]
    name: str
    """The system call's, until a handler finds it to be a verb."""
    answered: bool
    copier: Copier
    rows: Iterator[Row]

    def read(self, address: int, length: int) -> bytes:
        return self.copier.read(self.tid, address, length)

    def write(self, address: int, data: Buffer) -> None:
        self.copier.write(self.tid, address, data)

    def fail(self, error: int) -> None:
        self.answer(-error)

    def proceed(self) -> None:
        """Leaves the call to its next row, or after the last to the real kernel."""
        for trap, handler, _ in self.rows:
            if trap.holds(self.args):
                handler(self)
                return
        self.carry_out()

    def attempt(self, work: Callback) -> None:
        """Does work for the call, which gets the errno if that fails."""
        try:
            work()
        except (OSError, MemoryFault) as error:
            if not self.answered:
                self.fail(
                    (error.errno or errno.EIO) if isinstance(error, OSError) else errno.EFAULT
                )

    @abstractmethod
    def answer(self, value: int = 0) -> None:
        """An errno is given as its negative."""

    @abstractmethod
    def substitute(self, index: int, data: bytes) -> None:
        """Points an argument at `data`, and lets the call proceed."""

    @abstractmethod
    def carry_out(self) -> None:
        """Lets the real kernel do it."""

    @abstractmethod
    def carry_out_now(self) -> int | None:
        """For a call that never blocks. Gives its result, if that can be known."""

    @abstractmethod
    def give(self, descriptor: int, cloexec: bool, number: int | None = None) -> int:
        """Puts a copy of our descriptor into the caller, and gives its number there."""
