"""The wall's clock. It is read for every packet, so it is in a module that is compiled."""

from time import monotonic_ns
from typing import Final

_monotonic: Final = monotonic_ns


class Stopwatch:
    def __init__(self, start: int) -> None:
        self._start = start

    def now(self) -> int:
        return _monotonic() - self._start
