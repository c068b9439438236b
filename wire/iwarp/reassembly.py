"""Puts the segments of one TCP direction in order, on offsets that never wrap."""

from bisect import bisect_right
from operator import itemgetter

SEQ_MASK = 0xFFFFFFFF
_HALF = 0x80000000


def unwrap(seq: int, near: int) -> int:
    """The number closest to `near` whose low 32 bits are `seq`."""
    return near + ((seq - near + _HALF) & SEQ_MASK) - _HALF


class Reassembly:
    """`next` is the first offset still missing. Where segments overlap, the first one stands.

    At most `max_pieces` early segments are held; the caller bounds how far ahead they lie.
    """

    def __init__(self, first: int = 0, max_pieces: int = 4096) -> None:
        self.next = first
        self.early: list[tuple[int, bytes]] = []
        self.max_pieces = max_pieces

    def add(self, offset: int, data: memoryview) -> list[memoryview]:
        """The bytes that this segment makes available, in order. Early bytes are copied."""
        if offset < self.next:
            offset, data = self.next, data[self.next - offset :]
        if not data:
            return []
        if offset == self.next and not self.early:
            self.next += len(data)
            return [data]
        if offset == self.next or len(self.early) < self.max_pieces:
            self._hold(offset, data)
        ready = []
        for start, piece in self.early:
            if start != self.next:
                break
            ready.append(memoryview(piece))
            self.next += len(piece)
        del self.early[: len(ready)]
        return ready

    def _hold(self, offset: int, data: memoryview) -> None:
        """Stores the parts of `data` that fall between the pieces already held."""
        early, at, end = self.early, offset, offset + len(data)
        index = bisect_right(early, offset, key=itemgetter(0))
        if index:
            start, piece = early[index - 1]
            at = max(at, start + len(piece))
        while at < end:
            start, piece = early[index] if index < len(early) else (end, b"")
            if at < start:
                early.insert(index, (at, bytes(data[at - offset : start - offset])))
                index += 1
            at = start + len(piece)
            index += 1
