"""Finds packets that a capture shows twice within microseconds."""

from collections import deque

from wire.analysis.packets import Packet, packets_of
from wire.capture.frame import Frame

_WINDOW_NS = 100_000
_REMEMBERED = 256  # more would push the frames out of the CPU's cache

_Key = tuple[str, str, bytes, bytes]


class Twins:
    """Show `saw` every packet, or its frame. Few are asked about, so it indexes on demand."""

    def __init__(self) -> None:
        self._unindexed: deque[Packet | Frame] = deque(maxlen=_REMEMBERED)
        self.saw = self._unindexed.append
        self._recent: dict[_Key, int] = {}
        self._older: dict[_Key, int] = {}

    def since(self, latest: Packet) -> int | None:
        """The time since the twin of the packet just seen, if it has one. Ask once."""
        before = None
        while self._unindexed:
            packet = self._unindexed.popleft()
            if isinstance(packet, Frame):
                packet = next(packets_of([packet]))
            key = _key(packet)
            before = self._recent.get(key, self._older.get(key))
            if len(self._recent) >= _REMEMBERED:
                self._recent, self._older = {}, self._recent
            self._recent[key] = packet.time_ns
        if before is None or abs(latest.time_ns - before) > _WINDOW_NS:
            return None
        return abs(latest.time_ns - before)


def _key(packet: Packet) -> _Key:
    """What a switch leaves alone: the header, and the ICRC or the IP length and identification."""
    data, at, ip = packet.data, packet.transport, packet.network
    if packet.segment:
        return packet.src, packet.dst, data[at : packet.segment.start], data[ip + 2 : ip + 6]
    return packet.src, packet.dst, data[at : at + 16], data[packet.end - 4 : packet.end]
