"""The parts that framings share."""

from collections.abc import Sequence
from functools import lru_cache

from scapy.packet import Packet, Raw

from nodes.base.path import Path
from nodes.link.framing import flip
from wire.buffer import Buffer
from wire.codec.inet import (
    ETHERNET_SIZE,
    Envelope,
    ethernet_header,
    udp_headers,
    with_udp6_checksum,
)
from wire.kinds import Summary, summarize
from wire.layers.transport import BTH

_BTH_SIZE = BTH.size()


@lru_cache(maxsize=4096)
def _prefixes(
    source: str,
    destination: str,
    envelope: Envelope,
    dport: int,
    ident: int,
    sizes: tuple[int, ...],
) -> list[bytes]:
    ethernet = ethernet_header(source, destination)
    return [
        ethernet + udp_headers(source, destination, dport, size, ident + (index << 16), envelope)
        for index, size in enumerate(sizes)
    ]


class UdpFrames:
    """Captures datagrams as they cross the wire, in Ethernet, IP and UDP."""

    udp_port: int

    def frames(
        self,
        source: str,
        destination: str,
        envelope: Envelope,
        ident: int,
        datagrams: Sequence[Buffer],
        time_ns: int,
    ) -> Sequence[bytes]:
        sizes = tuple(map(len, datagrams))
        prefixes = _prefixes(source, destination, envelope, self.udp_port, ident, sizes)
        if ":" not in source:
            return prefixes
        return [
            prefix[:ETHERNET_SIZE] + with_udp6_checksum(prefix[ETHERNET_SIZE:], bytes(datagram))
            for prefix, datagram in zip(prefixes, datagrams, strict=True)
        ]


class WholeFrames:
    """For a framing whose datagrams are Ethernet frames already, and travel one by one."""

    def overhead(self, path: Path) -> int:
        return 0  # it only sizes batches

    def frames(
        self,
        source: str,
        destination: str,
        envelope: Envelope,
        ident: int,
        datagrams: Sequence[Buffer],
        time_ns: int,
    ) -> Sequence[bytes]:
        return [b""] * len(datagrams)


class TransportBodies:
    """For fabrics whose bodies start at the BTH."""

    def describe(self, source: str, destination: str, body: Buffer) -> Summary:
        return summarize(body)

    def dissect(self, body: bytes) -> Packet:
        return BTH(body) if len(body) >= _BTH_SIZE else Raw(body)

    def assemble(self, packet: Packet) -> bytes:
        if isinstance(packet, BTH) and len(packet) % 4:
            packet.padcount = None  # the hook changed the payload's length
        return bytes(packet)

    @staticmethod
    def damage(datagram: bytes, start: int, stop: int, bit: int) -> bytes:
        """Spares the BTH of the body at [start:stop], so that a trace still shows what was hit."""
        if stop - start <= _BTH_SIZE:
            return flip(datagram, stop, len(datagram), bit)
        # The later half is payload rather than headers, wherever there is payload.
        return flip(datagram, max(start + _BTH_SIZE, (start + stop) // 2), stop, bit)
