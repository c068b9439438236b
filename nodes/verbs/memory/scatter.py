"""Checked ranges of registered memory, through which the engines copy."""

from __future__ import annotations

from collections.abc import Iterator

from nodes.verbs.memory import Grant, MemoryFault
from nodes.verbs.memory.backing import BufferMemory, Memory
from wire.buffer import Buffer


class Scatter:
    """A checked range of memory, as a request names it. Any copy may raise MemoryFault."""

    __slots__ = ("_memory", "_start", "length", "regions")

    def __init__(self, memory: Memory, start: int, length: int, regions: tuple[Grant, ...]) -> None:
        self._memory = memory
        self._start = start
        self.length = length
        self.regions = regions

    @classmethod
    def holding(cls, data: bytes) -> Scatter:
        """Bytes that lie in no region, such as inline data."""
        return cls(BufferMemory(memoryview(data)), 0, len(data), ())

    @classmethod
    def denied(cls, length: int, why: str) -> Scatter:
        """A target whose fault comes to light only when there is data to put in it."""
        return cls(_Denied(length, why), 0, length, ())

    @classmethod
    def joining(cls, parts: list[Scatter]) -> Scatter:
        chain = _Chain(parts)
        regions = tuple(region for part in parts for region in part.regions)
        return cls(chain, 0, chain.length, regions)

    @property
    def valid(self) -> bool:
        """False once a region or window has been destroyed or invalidated."""
        for region in self.regions:  # noqa: SIM110 (all() costs three times as much)
            if not region.valid:
                return False
        return True

    def read(self, offset: int, length: int) -> Buffer:
        """The caller has checked that it fits, here and in the writes."""
        return self._memory.read(self._start + offset, length)

    def slices(self, offset: int, count: int, size: int) -> list[Buffer]:
        """`count` pieces of `size` bytes, in one read. The last is shorter if the range ends."""
        length = self.length - offset
        if count == 1:
            return [self._memory.read(self._start + offset, length if length < size else size)]
        length = min(length, count * size)
        view = memoryview(self._memory.read(self._start + offset, length))
        return [view[start : start + size] for start in range(0, length, size)]

    def write(self, offset: int, data: Buffer) -> None:
        if data:
            self._memory.write(self._start + offset, data)

    def write_middle(self, offset: int, data: Buffer) -> None:
        self._memory.write_middle(self._start + offset, data)

    def write_strided(self, offset: int, data: memoryview, starts: range, size: int) -> None:
        self._memory.write_strided(self._start + offset, data, starts, size)

    def place(self) -> int:
        return self._memory.place(self._start)


class _Denied(Memory):
    def __init__(self, length: int, why: str) -> None:
        self.length, self._why = length, why

    def read(self, offset: int, length: int) -> Buffer:
        raise MemoryFault(self._why)

    def write(self, offset: int, data: Buffer) -> None:
        raise MemoryFault(self._why)


class _Chain(Memory):
    """The entries of a scatter/gather list, read and written as if they were one."""

    __slots__ = ("_parts", "length")

    def __init__(self, parts: list[Scatter]) -> None:
        self._parts = parts
        self.length = sum([part.length for part in parts])

    def _pieces(self, offset: int, length: int) -> Iterator[tuple[Scatter, int, int]]:
        for part in self._parts:
            if (size := min(part.length - offset, length)) > 0:
                yield part, offset, size
                length -= size
            offset = max(offset - part.length, 0)

    def read(self, offset: int, length: int) -> Buffer:
        return b"".join([part.read(at, size) for part, at, size in self._pieces(offset, length)])

    def write(self, offset: int, data: Buffer) -> None:
        rest = memoryview(data)
        for part, at, size in self._pieces(offset, len(data)):
            part.write(at, rest[:size])
            rest = rest[size:]


NO_MEMORY = Scatter.holding(b"")
