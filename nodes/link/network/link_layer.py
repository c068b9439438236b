"""How much room and time each fabric's datagrams take on a wire."""

from collections.abc import Callable
from dataclasses import dataclass

from wire.buffer import Buffer
from wire.codec.inet import ETHERNET_SIZE, IPV4_SIZE, IPV6_SIZE, UDP_SIZE, Envelope
from wire.ib.opcodes import CNP
from wire.iwarp.segment import TCP_AT
from wire.layers.transport import GRH, LNH_GRH, LRH

DATA_PRIORITY, CNP_PRIORITY = 3, 6
DATA_DSCP, CNP_DSCP = 26, 48  # as RoCE is usually set up

_FCS, _PREAMBLE_AND_GAP, _SMALLEST_ETHERNET = 4, 20, 64
_DELIMITERS, _FLOW_CONTROL_PACKET = 2, 6  # on InfiniBand
_TRANSPORT_HEADERS = 96  # more than any RoCE or InfiniBand packet has around its payload
_VXLAN_HEADERS = TCP_AT - IPV4_SIZE  # around the inner IP packet
_ROCE_HEADERS, _IB_HEADERS = 16, 26  # BTH and ICRC; and with those, LRH and VCRC
_IWARP_HEADERS = 60  # IP, TCP, MPA and DDP
DEST_QP = 5  # in the BTH


@dataclass(frozen=True)
class LinkLayer:
    around: int  # bytes of a frame that are not the datagram
    gap: int  # bytes of wire time between frames
    smallest: int  # also the size of a pause frame
    beyond_mtu: int  # the most by which a datagram exceeds the MTU
    flow_label: Callable[[bytes, Envelope], bytes]
    """Tells apart the flows between two nodes, for ECMP."""
    headers: int  # bytes of a full datagram that are not payload
    ethernet: bool = True
    roce: bool = False
    within_mtu: int = 0  # those of the headers that count towards the MTU

    def largest_frame(self, mtu: int) -> int:
        return mtu + self.beyond_mtu + self.around

    def wire_bytes(self, payload: int, mtu: int) -> int:
        """Of one message, with the gaps between its frames."""
        packets = -(-payload // (mtu - self.within_mtu)) or 1
        return payload + packets * (self.headers + self.around + self.gap)

    def priority(self, envelope: Envelope) -> int:
        dscp = envelope.traffic_class >> 2 if self.ethernet else 0
        return (dscp or DATA_DSCP) >> 3

    def is_cnp(self, datagram: Buffer) -> bool:
        return self.roce and len(datagram) > 0 and datagram[0] == CNP


def _ib_destination_qp(frame: bytes, envelope: Envelope) -> bytes:
    routed = len(frame) > 1 and frame[1] & 3 == LNH_GRH
    start = LRH.size() + (GRH.size() if routed else 0) + DEST_QP
    return frame[start : start + 3]


def _source_port(datagram: bytes, envelope: Envelope) -> bytes:
    return (envelope.sport or 0).to_bytes(2)


def _tcp_ports(vxlan: bytes, envelope: Envelope) -> bytes:
    return vxlan[TCP_AT : TCP_AT + 4]


def link_layer(fabric: str, ipv6: bool) -> LinkLayer:
    if fabric == "ib":
        sizes = 0, _DELIMITERS, _FLOW_CONTROL_PACKET, _TRANSPORT_HEADERS
        return LinkLayer(*sizes, _ib_destination_qp, _IB_HEADERS, ethernet=False)
    around = ETHERNET_SIZE + (IPV6_SIZE if ipv6 else IPV4_SIZE) + UDP_SIZE + _FCS
    ethernet = around, _PREAMBLE_AND_GAP, _SMALLEST_ETHERNET
    if fabric == "iwarp":
        headers = _VXLAN_HEADERS + _IWARP_HEADERS
        return LinkLayer(*ethernet, _VXLAN_HEADERS, _tcp_ports, headers, within_mtu=_IWARP_HEADERS)
    return LinkLayer(*ethernet, _TRANSPORT_HEADERS, _source_port, _ROCE_HEADERS, roce=True)
