"""Writes what crosses a port into captures."""

from collections.abc import Callable
from typing import NamedTuple

from nodes.link.framing import Framing
from wire.capture.writer import packet_block, packet_blocks
from wire.codec.compiler import Buffer

Sink = Callable[[bytes], object]


class Datagrams(NamedTuple):
    """A batch with its addresses."""

    source: str
    destination: str
    sport: int
    ident: int
    data: Buffer
    stride: int


class Recorder:
    """`trace` is shared by all nodes and gets each packet once; `own` gets what this port saw."""

    def __init__(self, framing: Framing, wall_clock: Callable[[], int], trace: Sink, own: Sink):
        self._framing = framing
        self._wall_clock = wall_clock
        self.trace = trace
        self.own = own

    def blocks(self, batch: Datagrams, comment: str = "") -> bytes:
        source, destination, sport, ident, data, stride = batch
        view = memoryview(data)
        bodies = [view[i : i + stride] for i in range(0, len(view), stride)] if data else [view]
        now = self._wall_clock()
        prefixes = self._framing.frames(source, destination, sport, ident, bodies, now)
        if comment:
            return packet_block(now, prefixes[0] + data, comment)
        return packet_blocks(now, prefixes, bodies)

    def record(self, batch: Datagrams, traced: bool) -> None:
        blocks = self.blocks(batch)
        if traced:
            self.trace(blocks)
        self.own(blocks)
