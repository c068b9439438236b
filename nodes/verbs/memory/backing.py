"""The one way to the bytes of registered memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from mypy_extensions import mypyc_attr

from nodes.verbs.memory.address import address_of
from wire.buffer import Buffer


@mypyc_attr(allow_interpreted_subclasses=True)
class Memory(ABC):
    """The bytes behind a region. Callers keep within `length`; any copy may raise MemoryFault.

    A subclass sets the attributes on its instances, where compiled code looks for them.
    """

    __slots__ = ()
    length: int
    watchable = False
    """Whether its program can change it, and BufferWatch hears of each write before it happens."""
    stale = False
    """Whether its program has unmapped or moved some of it, so that `reading` must be called."""

    @abstractmethod
    def read(self, offset: int, length: int) -> Buffer:
        """The result may be a view of the memory, and so change with it."""

    @abstractmethod
    def write(self, offset: int, data: Buffer) -> None: ...

    def write_middle(self, offset: int, data: Buffer) -> None:
        """As `write`, for a packet that does not end its message."""
        self.write(offset, data)

    def write_strided(self, offset: int, data: memoryview, starts: range, size: int) -> None:
        """As `write_middle`, of `data[start:][:size]` for each start, one after another."""
        self.write(offset, b"".join([data[start : start + size] for start in starts]))

    def place(self, offset: int) -> int:
        """A byte's address, with its address space above bit 63. Regions that share it agree."""
        return id(self) << 64 | offset

    def tell_of_writes(self, listener: WriteListener | None) -> None:  # noqa: B027
        """It is called before each."""

    def reading(self, offset: int, length: int, local: bool) -> None:  # noqa: B027
        """A request of the program's own, or of a peer, has been admitted to read these bytes."""

    def release(self) -> None:  # noqa: B027
        """Its region has been deregistered."""


WriteListener = Callable[[Memory, int, int, bool], None]
"""Takes an offset, a length, and whether that write may end a message."""


class BufferMemory(Memory):
    """A buffer of this process."""

    __slots__ = ("_address", "_listener", "length", "view", "watchable")

    def __init__(self, view: memoryview, watchable: bool = True) -> None:
        self.view, self.watchable = view, watchable
        self.length = len(view)
        self._address = 0
        self._listener: WriteListener | None = None

    def tell_of_writes(self, listener: WriteListener | None) -> None:
        self._listener = listener

    def read(self, offset: int, length: int) -> Buffer:
        return self.view[offset : offset + length]

    def write(self, offset: int, data: Buffer) -> None:
        if self._listener:
            self._listener(self, offset, len(data), True)
        self.view[offset : offset + len(data)] = data

    def write_middle(self, offset: int, data: Buffer) -> None:
        size = len(data)
        if self._listener:
            self._listener(self, offset, size, False)
        self.view[offset : offset + size] = data

    def write_strided(self, offset: int, data: memoryview, starts: range, size: int) -> None:
        if self._listener:
            self._listener(self, offset, len(starts) * size, False)
        view = self.view
        for start in starts:
            view[offset : (offset := offset + size)] = data[start : start + size]

    def place(self, offset: int) -> int:
        if not self._address:
            self._address = address_of(self.view)
        return self._address + offset
