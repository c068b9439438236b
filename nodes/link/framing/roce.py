"""RoCEv2's framing on a UDP socket."""

from nodes.base.path import Path
from nodes.link.directory import Directory
from nodes.link.framing.roce_icrc import Sealer
from nodes.link.framing.shared import TransportBodies, UdpFrames
from wire.capture.writer import LINKTYPE_ETHERNET
from wire.codec.icrc import (
    ICRC_SIZE,
)
from wire.codec.inet import (
    ROCE_PORT,
    is_ipv4_group,
)


class RoceFraming(UdpFrames, TransportBodies):
    udp_port = ROCE_PORT
    linktype = LINKTYPE_ETHERNET

    def __init__(self, address: str, directory: Directory, peer_ip_id: int | None = None) -> None:
        self._address = address
        self.sealer = sealer = Sealer(address, directory, peer_ip_id)
        self.seal, self.open = sealer.seal, sealer.open

    def overhead(self, path: Path) -> int:
        return ICRC_SIZE

    def is_group(self, address: str) -> bool:
        return is_ipv4_group(address) and ":" not in self._address

    def corrupt(self, datagram: bytes, pattern: str, bit: int) -> bytes:
        return self.damage(datagram, 0, len(datagram) - ICRC_SIZE, bit)
