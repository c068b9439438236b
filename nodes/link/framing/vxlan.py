"""What the link needs to know about VXLAN datagrams. They have no seal: a body is a datagram."""

from collections.abc import Sequence

from scapy.packet import Packet

from nodes.base.path import Path
from nodes.link.framing import Arrival, Refused, flip
from nodes.link.framing.shared import UdpFrames
from wire.buffer import Buffer
from wire.capture.writer import LINKTYPE_ETHERNET
from wire.codec.inet import DONT_FRAGMENT, VXLAN_PORT, Envelope
from wire.iwarp.classify import Classifier
from wire.iwarp.segment import (
    TCP_AT,
    VXLAN_SIZE,
    Arp,
    BadDatagram,
    Segment,
    SegmentReader,
    mend_checksum,
)
from wire.kinds import UNKNOWN, Summary, matches
from wire.layers.overlay import ARP_REQUEST, FIN

_TCP_CHECKSUM = TCP_AT + 16


class IwarpFraming(UdpFrames):
    udp_port = VXLAN_PORT
    linktype = LINKTYPE_ETHERNET

    def __init__(self) -> None:
        self._reader = SegmentReader(sums=None)
        self._classifier = Classifier()

    def overhead(self, path: Path) -> int:
        return 0

    def is_group(self, address: str) -> bool:
        return False

    def seal(self, path: Path, headers: Sequence[bytes], payloads: Sequence[Buffer]) -> bytes:
        parts: list[Buffer] = [b""] * (2 * len(headers))
        parts[0::2] = headers
        parts[1::2] = payloads
        return b"".join(parts)

    def open(self, source: str, envelope: Envelope, batch: memoryview, stride: int) -> Arrival:
        if stride < VXLAN_SIZE:
            raise Refused("malformed", f"{len(batch)} bytes cannot hold a VXLAN header")
        return Arrival(Path(source), batch, stride, DONT_FRAGMENT)

    def describe(self, source: str, destination: str, body: Buffer) -> Summary:
        packet = self._read(body)
        if isinstance(packet, Segment):
            flow = packet[:4]
            return Summary(self._classifier.kinds(flow, packet.seq, packet.flags, packet.payload))
        if isinstance(packet, Arp):
            return Summary(("arp.request" if packet.op == ARP_REQUEST else "arp.reply",))
        return Summary((UNKNOWN,))

    def corrupt(self, datagram: bytes, pattern: str, bit: int) -> bytes:
        """A rule that names only MPA or RDMAP packets damages them unnoticed by TCP's checksum."""
        packet = self._read(datagram)
        if not isinstance(packet, Segment):
            # The end of an ARP message is the target's address, so nobody learns anything false.
            return flip(datagram, max(len(datagram) - 2, 0), len(datagram), bit)
        if not packet.payload:
            return flip(datagram, _TCP_CHECKSUM, _TCP_CHECKSUM + 2, bit)
        # The later half, so that the length field lives and a trace still shows what was hit.
        damaged = flip(datagram, len(datagram) - (len(packet.payload) + 1) // 2, len(datagram), bit)
        if matches(pattern, ("tcp.data", "tcp.fin") if packet.flags & FIN else ("tcp.data",)):
            return damaged
        mend_checksum(mended := bytearray(damaged))
        return bytes(mended)

    def dissect(self, body: bytes) -> Packet:
        from wire.iwarp.packets import dissect  # slow to import, and only hooks need it

        return dissect(body)

    def assemble(self, packet: Packet) -> bytes:
        from wire.iwarp.packets import assemble

        return assemble(packet)

    def _read(self, datagram: Buffer) -> Segment | Arp | None:
        try:
            return self._reader.read(memoryview(datagram))
        except BadDatagram:
            return None
