"""Rates, queue depths and pauses over time, in bounded memory.

A series starts with narrow bins, and doubles their width whenever it has too many.
"""

from itertools import zip_longest

from nodes.link.network.event_queue import BYTE_PS, PS

_NARROWEST = 20  # a bin is 2 ** this picoseconds wide: about a microsecond
_MOST_BINS = 512
# A bin this many times as long as the one before it holds a stop, not a slower rate.
_STANDSTILL = 3


class RateSeries:
    """A bin runs from its first frame to the next bin's first, so no frame's phase shows."""

    __slots__ = ("_bin", "_bins", "_next_at", "_width")

    def __init__(self) -> None:
        self._bins: list[list[int]] = []  # when each began, its bytes, and its last frame's end
        self._bin = [0, 0, 0]
        self._width = 1 << _NARROWEST
        self._next_at = 0

    @property
    def total(self) -> int:
        return sum(size for _, size, _ in self._bins)

    def add(self, now: int, size: int, end: int) -> None:
        """A frame of `size` bytes of wire time is on the link from `now` to `end`."""
        if now >= self._next_at:
            if len(self._bins) >= _MOST_BINS:
                self._widen()
            self._bin = [now, 0, end]
            self._bins.append(self._bin)
            self._next_at = now + self._width
        self._bin[1] += size
        self._bin[2] = end

    def _widen(self) -> None:
        self._width *= 2
        bins, self._bins = self._bins, self._bins[:1]
        for start, size, end in bins[1:]:
            if start < self._bins[-1][0] + self._width:
                self._bins[-1][1:] = self._bins[-1][1] + size, end
            else:
                self._bins.append([start, size, end])

    def points(self) -> list[tuple[int, int]]:
        points, before = [], 0
        for (start, size, end), following in zip_longest(self._bins, self._bins[1:]):
            busy = max(end - start, 1 << _NARROWEST)
            span = following[0] - start if following else 0
            stops = not following or span > _STANDSTILL * max(busy, before)
            lasts = (max(busy, before) if following else busy) if stops else span
            points.append((start // PS, size * BYTE_PS // lasts))
            if stops:
                points.append(((start + lasts) // PS, 0))
            before = span
        return points


class QueueSeries:
    """A level, such as a queue's depth or a running count."""

    __slots__ = ("_bin", "_bins", "_index", "_shift")

    def __init__(self) -> None:
        self._shift = _NARROWEST
        self._bins: dict[int, list[int]] = {}  # the highest level in each, and the last
        self._index, self._bin = -1, [0, 0]

    @property
    def peak(self) -> int:
        return max((highest for highest, _ in self._bins.values()), default=0)

    def note(self, now: int, level: int) -> None:
        if now >> self._shift != self._index:
            if len(self._bins) >= _MOST_BINS:
                self._widen()
            self._index = now >> self._shift
            self._bin = self._bins.setdefault(self._index, [self._bin[1], level])
        current = self._bin
        current[1] = level
        if level > current[0]:
            current[0] = level

    def _widen(self) -> None:
        wider: dict[int, list[int]] = {}
        for index, (highest, last) in self._bins.items():
            wider[index >> 1] = [max(highest, wider.get(index >> 1, [0])[0]), last]
        self._bins, self._shift = wider, self._shift + 1

    def points(self) -> list[tuple[int, int]]:
        points = []
        for index, (highest, last) in self._bins.items():
            points.append(((index << self._shift) // PS, highest))
            if index + 1 not in self._bins:
                points.append(((index + 1 << self._shift) // PS, last))
        return points


class PauseSeries:
    def __init__(self) -> None:
        self.total = 0  # of the pauses that have ended
        self._spans: list[list[int]] = []  # start, end, and the time paused between them
        self._gap = 0  # pauses that are closer together than this make one span

    def add(self, start: int, end: int) -> None:
        self.total += end - start
        self._join([start, end, end - start])
        while len(self._spans) > _MOST_BINS:
            self._gap = 2 * self._gap or 1 << _NARROWEST
            spans, self._spans = self._spans, []
            for span in spans:
                self._join(span)

    def _join(self, span: list[int]) -> None:
        if self._spans and span[0] - self._spans[-1][1] < self._gap:
            last = self._spans[-1]
            last[1:] = span[1], last[2] + span[2]
        else:
            self._spans.append(span)

    def points(self, unlifted: int | None, now: int) -> list[tuple[int, float]]:
        """`unlifted` is when a pause began that still holds."""
        points: list[tuple[int, float]] = []
        for start, end, paused in self._spans:
            points += (start // PS, round(paused / (end - start or 1), 3)), (end // PS, 0)
        if unlifted is not None:
            points += (unlifted // PS, 1), (max(now, unlifted) // PS, 1)
        return points
