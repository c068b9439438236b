"""The Internet checksum (RFC 1071).

A sum of 16-bit words with end-around carry is a remainder modulo 0xFFFF, so partial sums are plain
numbers that add up, and are reduced only at the end.
"""

from wire.buffer import Buffer

_FOLDING_PAYS_FROM, _NUMPY_PAYS_FROM = 1024, 2048
# About a half, a quarter and an eighth of a full Ethernet frame, in whole words.
_FOLDS = [(bits, (1 << bits) - 1) for bits in (6000, 3120, 1600)]


def word_sum(data: Buffer) -> int:
    """The sum of big-endian words. Read backwards, an odd last byte needs no padding."""
    number = int.from_bytes(data, "little")
    if len(data) > _FOLDING_PAYS_FROM:  # adding a number's halves is cheaper than dividing it
        for bits, lower in _FOLDS:
            number = (number >> bits) + (number & lower)
    return number % 0xFFFF << 8


def checksum(data: Buffer, start: int = 0) -> int:
    """The checksum of `data` and a partial sum. It is 0 where they hold a right one."""
    return -(start + word_sum(data)) % 0xFFFF


class Sums:
    def one(self, data: Buffer) -> int:
        size = len(data)
        return word_sum(data) if size < _NUMPY_PAYS_FROM else self.rows(data, 0, size, size, 1)[0]

    def rows(self, data: Buffer, start: int, size: int, stride: int, count: int) -> list[int]:
        """The sums of `count` pieces of `size` bytes, which lie `stride` apart."""
        view = memoryview(data)[start:]
        return [word_sum(view[row * stride : row * stride + size]) for row in range(count)]


class JumboSums(Sums):
    """Many times as fast on large segments, but numpy takes 0.1 s to import."""

    def __init__(self) -> None:
        import numpy

        self._add, self._array = numpy.add.reduce, numpy.ndarray
        self._word, self._total = numpy.dtype("<u2"), numpy.dtype("u4")

    def rows(self, data: Buffer, start: int, size: int, stride: int, count: int) -> list[int]:
        if size * count < _NUMPY_PAYS_FROM:
            return super().rows(data, start, size, stride, count)
        words = self._array((count, size >> 1), self._word, data, start, (stride, 2))
        totals: list[int] = self._add(words, 1, self._total).tolist()
        if size & 1:
            ends = range(start + size - 1, len(data), stride)
            return [total + data[end] << 8 for total, end in zip(totals, ends, strict=False)]
        return [total << 8 for total in totals]


PLAIN = Sums()


def sums_for(mtu: int) -> Sums:
    return JumboSums() if mtu > _NUMPY_PAYS_FROM else PLAIN
