"""A short cut for the bulk of an iWARP capture: segments of whole FPDUs in order, and their ACKs.

It knows them by their IPv4 addresses and ports, and builds no `Packet` for them. Anything else
takes the full path.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from wire.analysis.iwarp.conversations import Conversations
from wire.analysis.iwarp.tcp import Direction
from wire.analysis.packets.mirror_duplicates import MirrorDuplicates
from wire.analysis.packets.packet import Packet
from wire.capture.frame import Frame
from wire.codec.checksum import checksum
from wire.codec.inet import IPV4_SIZE, PROTOCOL_TCP
from wire.iwarp.classify import Classifier, FrameMap
from wire.iwarp.segment import TCP_SIZE
from wire.layers.overlay import ACK, PSH

_MAX_ROUTES = 1 << 14
# IPv4: version and size, TOS, length, fragment, protocol. Addresses and ports. The rest of TCP.
_HEADERS = struct.Struct("!BBH2xHxB2x12sIIBBH4x")
_Fields = tuple[int, int, int, int, int, bytes, int, int, int, int, int]
_HEADERS_SIZE = IPV4_SIZE + TCP_SIZE
_PLAIN_FLAGS = ACK, ACK | PSH
_PLAIN_IPV4 = 0x45
_FRAGMENT_BITS = 0x3FFF
_MARKED = 3
_ADDRESSES_AT = 12
_PORTS_END = 24


class _Route(NamedTuple):
    direction: Direction
    frames: FrameMap | None  # the classifier's, which must keep up


class BulkShortcut:
    def __init__(
        self, conversations: Conversations, classifier: Classifier, mirror: MirrorDuplicates
    ) -> None:
        self.unchecked = 0
        self._conversations, self._classifier, self._mirror = conversations, classifier, mirror
        self._routes: dict[bytes, _Route] = {}
        self._ip = 0  # where the IP header lies in a frame

    def rest(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        """The frames that it could not deal with. Show `learn` the analysed packet of each."""
        routes, saw, read = self._routes, self._mirror.saw, _HEADERS.unpack_from
        for frame in frames:
            data, ip = frame.data, self._ip
            if not routes or len(data) < ip + _HEADERS_SIZE:
                yield frame
                continue
            fields: _Fields = read(data, ip)
            first, tos, size, fragment, protocol, key, seq, ack, words, flags, window = fields
            start, end = ip + IPV4_SIZE + (words >> 4 << 2), ip + size
            if (
                (route := routes.get(key))
                and flags in _PLAIN_FLAGS
                and first == _PLAIN_IPV4
                and protocol == PROTOCOL_TCP
                and not fragment & _FRAGMENT_BITS
                and tos & _MARKED != _MARKED
                and ip + _HEADERS_SIZE <= start <= end
            ):
                direction, cut = route.direction, end > len(data)
                sound = (
                    cut
                    or direction.checks_sums is False
                    or not checksum(data[ip + _ADDRESSES_AT : end], protocol + size - IPV4_SIZE)
                )
                if sound and direction.take(frame, seq, ack, window, start, end, route.frames):
                    if cut:
                        self.unchecked += 1
                    saw(frame)
                    continue
            yield frame

    def learn(self, packet: Packet) -> None:
        segment, ip = packet.segment, packet.network
        if not segment:
            return
        if packet.kinds[0].startswith("tcp.syn") or len(self._routes) >= _MAX_ROUTES:
            self._routes.clear()  # the ports may now mean another connection
            return
        direction = self._conversations.iwarp_direction(packet, segment)
        if direction and packet.data[ip] == _PLAIN_IPV4:
            if ip != self._ip:
                self._routes.clear()
                self._ip = ip
            frames = self._classifier.frame_map(
                ((packet.src, packet.dst), segment.sport, segment.dport)
            )
            self._routes[packet.data[ip + _ADDRESSES_AT : ip + _PORTS_END]] = _Route(
                direction, frames
            )
