"""Writes what crosses a port into captures."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from nodes.base.timers import Callback
from nodes.link.framing import Framing
from wire.buffer import Buffer
from wire.capture.amendments import Amendment, amendment
from wire.capture.writer import packet_block, packet_blocks
from wire.codec.inet import Envelope

_MOST_WAITING = 384 << 10

Sink = Callable[[bytes], object]


class Datagrams(NamedTuple):
    """A batch with its addresses."""

    source: str
    destination: str
    envelope: Envelope
    ident: int
    data: Buffer
    stride: int


@lru_cache(maxsize=1024)
def _slicer(total: int, stride: int, kept: int) -> Callable[[Buffer], Sequence[Buffer]]:
    """Takes the first `kept` bytes of each datagram of a batch of two or more, in one call."""
    return itemgetter(*(slice(at, at + kept) for at in range(0, total, stride)))


class Recorder:
    """`trace` is shared by all nodes and gets each packet once; `own` gets what this port saw.

    A packet is traced before it leaves, so that its answer cannot reach the trace first. A few
    large writes cost a third of many small ones, so bulk traffic waits here until `flush`.
    Frames are cut to `snaplen`, unless that is 0.
    """

    def __init__(
        self,
        framing: Framing,
        wall_clock: Callable[[], int],
        trace: Sink,
        own: Sink | None,
        amend: Callable[[Amendment], object] = lambda amendment: None,
        snaplen: int = 0,
    ) -> None:
        self._snaplen = snaplen
        self._amend = amend
        self._framing = framing
        self._wall_clock = wall_clock
        self._trace_sink, self._own_sink = trace, own
        self._trace: list[bytes] = []
        self._own: list[bytes] = []
        self._then: list[Callback] = []
        self.waiting = 0  # bytes before any cut, since the packets themselves wait too

    def record(
        self,
        batch: Datagrams,
        *,
        traced: bool,
        own: bool = True,
        comment: str = "",
        then: Callback | None = None,
    ) -> None:
        """`then` runs once the batch is in the trace. Only a lone datagram takes a comment."""
        own = own and self._own_sink is not None
        if not (traced or own or then):
            return
        source, destination, envelope, ident, data, stride = batch
        now, total, snaplen = self._wall_clock(), len(data), self._snaplen
        if total <= stride:
            (prefix,) = self._framing.frames(source, destination, envelope, ident, (data,), now)
            frame = prefix + data
            blocks = packet_block(now, frame[: snaplen or None], comment, len(frame))
        else:
            bodies = _slicer(total, stride, stride)(memoryview(data))
            prefixes = self._framing.frames(source, destination, envelope, ident, bodies, now)
            last = len(bodies[-1])
            if snaplen and (kept := snaplen - len(prefixes[0])) < stride:
                bodies = _slicer(total, stride, kept)(data)
            blocks = packet_blocks(now, prefixes, bodies, stride, last)
        if traced:
            self._trace.append(blocks)
        if own:
            self._own.append(blocks)
        if then:
            self._then.append(then)
        self.waiting += max(total, len(blocks))
        if self.waiting > _MOST_WAITING:
            self.flush()

    def amend(self, datagram: Buffer, comment: str) -> None:
        """Comments on a datagram that its sender has traced."""
        self._amend(amendment(self._wall_clock(), datagram, comment))

    def flush(self) -> None:
        trace, own, then = self._trace, self._own, self._then
        self._trace, self._own, self._then, self.waiting = [], [], [], 0
        blocks = b"".join(trace)
        if blocks:
            self._trace_sink(blocks)
        for callback in then:
            callback()
        if own and self._own_sink:
            self._own_sink(blocks if own == trace else b"".join(own))
