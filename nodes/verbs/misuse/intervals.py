"""Finds the ranges of addresses that overlap a given one, at a cost that hardly grows with them."""

from bisect import bisect_left, insort
from itertools import count
from typing import TypeVar

T = TypeVar("T")
Entry = tuple[int, int, int, T]
"""A start, an end, a number that tells equal ranges apart, and what lies there."""


class Intervals(dict[int, list[Entry[T]]]):
    """Ranges of about one length share a sorted list, so a search need look back only that far."""

    def __init__(self) -> None:
        self._numbers = count()

    def add(self, start: int, end: int, item: T) -> Entry[T]:
        entry = start, end, next(self._numbers), item
        insort(self.setdefault(int(end - start).bit_length(), []), entry)
        return entry

    def remove(self, entry: Entry[T]) -> None:
        entries = self[size := int(entry[1] - entry[0]).bit_length()]
        del entries[bisect_left(entries, entry[:3])]
        if not entries:
            del self[size]

    def overlapping(self, start: int, end: int) -> list[Entry[T]]:
        found: list[Entry[T]] = []
        for size, entries in self.items():
            lowest = start - (1 << size)
            if entries[0][0] < end and entries[-1][0] >= lowest:
                near = entries[bisect_left(entries, (lowest,)) : bisect_left(entries, (end,))]
                found += [entry for entry in near if entry[1] > start]
        return found
