"""Finds packets that a capture shows twice."""

from collections import deque

from wire.analysis.packets.packet import Packet, packets_of
from wire.capture.encapsulation import Carrier
from wire.capture.frame import Frame

_WINDOW_NS = 100_000
# A sender that numbers its IPv4 packets gives a retransmission a new number, so a copy of its
# packet may lag further. Segmentation offload counts up from 0 in each batch, which proves nothing.
_WIDE_WINDOW_NS = 10_000_000
_LEAST_TELLING_ID = 64
_SLOW_TO_REPEAT = ("cm.", "tcp.syn", "tcp.rst")  # no timer resends these within the wide window
_MAX_SENDERS = 1 << 16
_REMEMBERED = 256  # more would push the frames out of the CPU's cache

_Key = tuple[str, str, bytes, bytes]


class MirrorDuplicates:
    """Show `saw` every packet, or its frame. Few are asked about, so it indexes on demand."""

    def __init__(self) -> None:
        self._unindexed: deque[Packet | Frame] = deque(maxlen=_REMEMBERED)
        self.saw = self._unindexed.append
        self._recent: dict[_Key, int] = {}
        self._older: dict[_Key, int] = {}
        self._first_ids: dict[str, int | None] = {}  # by sender; None once its IDs have varied
        self.certain = False  # whether the IP identification proves the last answer of `since`
        # A rule that duplicates a packet draws two answers, in a trace that shows each packet once.
        self.ruled_out = False

    def since(self, latest: Packet) -> int | None:
        """The time since the packet just seen last showed, if it is a repeat. Ask once."""
        before = None
        while self._unindexed:
            seen = self._unindexed.popleft()
            packet = next(packets_of([seen]), None) if isinstance(seen, Frame) else seen
            if packet is None:
                continue  # a short cut looks at the inner headers only, and the outer are damaged
            key = _key(packet)
            before = self._recent.get(key, self._older.get(key))
            if len(self._recent) >= _REMEMBERED:
                self._recent, self._older = {}, self._recent
            self._recent[key] = packet.time_ns
            ident = _ip_id(packet)
            if ident and self._first_ids.setdefault(packet.src, ident) != ident:
                self._first_ids[packet.src] = None
        if len(self._first_ids) > _MAX_SENDERS:
            self._first_ids.clear()
        numbered = bool(_ip_id(latest)) and self._first_ids.get(latest.src, 0) is None
        lag = None if before is None else abs(latest.time_ns - before)
        patient = numbered or latest.kinds[0].startswith(_SLOW_TO_REPEAT)
        if lag is not None and lag > (_WIDE_WINDOW_NS if patient else _WINDOW_NS):
            lag = None
        self.certain = numbered and lag is not None
        return lag


def _ip_id(packet: Packet) -> int:
    """0 if it has none that tells anything."""
    data, ip = packet.data, packet.network
    if packet.carrier is Carrier.INFINIBAND or data[ip] >> 4 != 4:
        return 0
    ident = data[ip + 4] << 8 | data[ip + 5]
    return ident if ident >= _LEAST_TELLING_ID else 0


def _key(packet: Packet) -> _Key:
    """What a switch leaves alone: the header, and the ICRC or the IP length and identification."""
    data, at, ip = packet.data, packet.transport, packet.network
    if packet.segment:
        return packet.src, packet.dst, data[at : packet.segment.start], data[ip + 2 : ip + 6]
    digest = data[packet.end - 4 : packet.end] or _ip_id(packet).to_bytes(2)
    return packet.src, packet.dst, data[at : at + 16], digest
