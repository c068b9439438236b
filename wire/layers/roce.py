"""RoCEv2: a transport packet and its ICRC, inside UDP.

Nothing here binds a UDP port for dissection, so scapy's contrib.roce can be loaded beside it.
"""

from typing import Any

from scapy.fields import XLEIntField
from scapy.layers.inet import UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether
from scapy.packet import Packet, bind_top_down

from wire.codec.icrc import roce_icrc
from wire.codec.inet import ROCE_PORT, Envelope, udp_headers
from wire.layers.transport import BTH


class RoCE(Packet):
    """As in `IP() / UDP() / RoCE() / BTH()`. An unset ICRC is worked out."""

    fields_desc = [XLEIntField("icrc", None)]
    icrc: int | None

    def guess_payload_class(self, payload: bytes) -> type[Packet]:
        return BTH

    def do_dissect(self, s: bytes) -> bytes:
        self.icrc = int.from_bytes(s[-4:], "little")
        return s[:-4]

    def do_build(self) -> bytes:
        pay = self.do_build_payload()
        if self.icrc is not None:
            return pay + int(self.icrc).to_bytes(4, "little")
        udp: Any = self.underlayer
        if udp is None or udp.underlayer is None:
            raise ValueError("the ICRC covers the IP and UDP headers: put them under RoCE()")
        ip = udp.underlayer
        ident = 0 if isinstance(ip, IPv6) else ip.id << 16 | int(ip.flags) << 13 | ip.frag
        headers = udp_headers(
            ip.src, ip.dst, udp.dport, len(pay) + 4, ident, Envelope(sport=udp.sport)
        )
        return pay + roce_icrc(headers + pay)


bind_top_down(UDP, RoCE, dport=ROCE_PORT)


def dissect_frame(frame: bytes) -> Packet:
    """An Ethernet frame with RoCEv2 decoded by our layers, whatever else is loaded."""
    packet = Ether(frame)
    udp = packet.getlayer(UDP)
    if udp is not None and udp.dport == ROCE_PORT:
        datagram = udp.original[8 : udp.len]
        udp.remove_payload()
        udp.add_payload(RoCE(datagram))
    return packet
