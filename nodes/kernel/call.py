"""A trapped system call, as its handlers see it in either clock."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Any

from nodes.base.timers import Callback
from nodes.kernel.linux.copier import Copier
from nodes.kernel.linux.seccomp import Trap, compile_filter
from nodes.kernel.linux.syscalls import architecture
from nodes.verbs.memory import MemoryFault
from wire.buffer import Buffer


class Row:
    """What is done with a call. A handler that lets it proceed passes it to the next row."""

    def __init__(
        self, traps: tuple[Trap, ...], handler: Callable[[Any], object], free: bool = False
    ) -> None:
        self.traps, self.handler = traps, handler
        self.free = free  # in virtual time the call costs nothing, as if it were not trapped


Step = tuple[Trap, int]  # with the place of its row


class Rows:
    """One command's rows. Other commands have other handlers, and nearly always the same traps."""

    def __init__(self, rows: Sequence[Row] = (), usual: int = 0) -> None:
        """`usual` is what the filter does with a call that it traps."""
        self.rows = rows
        self.steps, self.seccomp_filter = _compile(tuple([row.traps for row in rows]), usual)


@cache
def _compile(rows: tuple[tuple[Trap, ...], ...], usual: int) -> tuple[dict[int, list[Step]], bytes]:
    steps: dict[int, list[Step]] = {}  # by the number of the call
    for place, traps in enumerate(rows):
        for trap in traps:
            if not trap.action:
                steps.setdefault(architecture().numbers[trap.name], []).append((trap, place))
    return steps, compile_filter(chain(*rows), usual)


def holds(trap: Trap, args: list[int]) -> bool:
    """As the filter has it."""
    for one in trap.conditions:
        if not one.lowest <= args[one.argument] & one.mask <= one.highest:
            return False
    return True


class Call(ABC):
    """Its thread waits until the call is answered, once."""

    __slots__ = ("_path", "answered", "args", "copier", "name", "number", "rows", "steps", "tid")

    tid: int
    number: int
    args: list[int]
    name: str
    """The system call's, until a handler finds it to be a verb."""
    answered: bool
    copier: Copier
    rows: Sequence[Row]
    steps: Iterator[Step]
    _path: tuple[int, bytes]

    def begin(self, table: Rows) -> Row | None:
        """Gives its first row, if it has any."""
        steps = table.steps.get(self.number, ())
        self.rows, self.steps, self._path = table.rows, iter(steps), (0, b"")
        self.name = steps[0][0].name if steps else ""
        return table.rows[steps[0][1]] if steps else None

    def path(self, place: int) -> bytes:
        """That argument, which several rows may look at. A null pointer gives an empty one."""
        if (address := self.args[place]) != self._path[0]:
            self._path = address, self.copier.string(self.tid, address) if address else b""
        return self._path[1]

    def read(self, address: int, length: int) -> bytes:
        return self.copier.read(self.tid, address, length)

    def write(self, address: int, data: Buffer) -> None:
        self.copier.write(self.tid, address, data)

    def fail(self, error: int) -> None:
        self.answer(-error)

    def proceed(self) -> None:
        """Leaves the call to its next row, or after the last to the real kernel."""
        for trap, place in self.steps:
            if holds(trap, self.args):
                self.rows[place].handler(self)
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
