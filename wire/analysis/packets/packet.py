"""The RDMA packets of a capture, named and addressed."""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address
from typing import Any, NamedTuple

from wire.analysis import formatting as fmt
from wire.analysis.packets.headers import read_header
from wire.analysis.packets.naming import CM_LAYERS as CM_LAYERS
from wire.analysis.packets.naming import summary
from wire.capture.encapsulation import Carrier, Unwrapped, unwrap
from wire.capture.reader import Frame, Source, read_frames
from wire.capture.writer import LINKTYPE_ETHERNET
from wire.codec.compiler import FAST
from wire.codec.icrc import ICRC_SIZE
from wire.codec.inet import ETHERNET_SIZE, PROTOCOL_UDP, ROCE_PORT
from wire.ib.opcodes import OPCODES, SERVICE_MASK, UD, Op
from wire.iwarp.classify import Classifier, FrameMap, guess_kinds
from wire.kinds import PAUSE, UNKNOWN, summarize
from wire.layers.iwarp import REPLY_KEY, REQUEST_KEY, MPAStartup
from wire.layers.mad import MAD
from wire.layers.overlay import ARP_REQUEST, ARPMessage, TCPHeader
from wire.layers.transport import BTH, GRH, HEADER_SIZES, LNH_BTH, LNH_GRH, LRH

FATES = ("dropped", "duplicated", "delayed", "reordered", "corrupted", "changed", "injected")
BTH_SIZE, LRH_SIZE, GRH_SIZE = BTH.size(), LRH.size(), GRH.size()
MAD_AT = HEADER_SIZES[UD | Op.SEND_ONLY]

_read_bth = FAST.unpacker(BTH, "opcode", "padcount", "dqpn", "ackreq", "psn")
_read_lrh = FAST.unpacker(LRH, "lnh", "dlid", "length", "slid")
_read_grh = FAST.unpacker(GRH, "paylen", "sgid", "dgid")
_read_tcp = FAST.unpacker(TCPHeader, "sport", "dport", "seq", "ack", "dataofs", "flags", "window")
_read_arp = FAST.unpacker(ARPMessage, "op", "psrc", "pdst")
# Only an ACK's syndrome and a datagram's MAD can change the kind that the opcode gives.
_KINDS = {
    opcode: (info.kind,)
    for opcode, info in OPCODES.items()
    if opcode != Op.ACK and opcode & SERVICE_MASK != UD
}
_PAUSE_OPCODES = (b"\x00\x01", b"\x01\x01")
_TELLING = len("MPA ID Req")  # enough of a start-up key to tell which it is
_ROCE_V2 = Carrier.ROCE_V2
_PLAIN = struct.Struct("!12x3sxH2xHxB2x8s2xH4x")  # Ethernet, IPv4 without options, and UDP
_read_plain, _PLAIN_SIZE = _PLAIN.unpack_from, _PLAIN.size
_PLAIN_START, _FRAGMENT_BITS = b"\x08\x00\x45", 0x3FFF


class Remark(Enum):
    """What kind of note the analysis made on a packet. The values are the usual wording."""

    RESENT = "retransmission"
    SEEN_TWICE = "seen twice"
    REORDERED = "out of order"
    AFTER_GAP = "packets missing"
    PSN_CLASH = "PSN reused"
    DAMAGED = "malformed"


class Segment(NamedTuple):
    """A TCP header, and where its payload starts in the frame."""

    sport: int
    dport: int
    seq: int
    ack: int
    flags: int
    window: int
    start: int
    frames: FrameMap | None = None  # of its direction


@dataclass(slots=True)
class Packet:
    """`src` and `dst` are IP addresses (the inner ones in VXLAN), or `lid:N` on InfiniBand.

    `qp` is the destination QP, and `length` the payload's size on the wire.
    """

    number: int
    time_ns: int
    src: str
    dst: str
    kinds: tuple[str, ...]
    comment: str
    data: bytes = field(repr=False)
    # As wire.capture.encapsulation.Unwrapped describes them.
    carrier: Carrier
    link: int
    network: int
    transport: int
    end: int
    overlay: bool
    qp: int | None = None
    psn: int | None = None
    opcode: int = -1
    ackreq: int = 0
    length: int = 0
    segment: Segment | None = None
    # The analysis fills these in: what it makes of the packet, and its place in which sequence.
    note: str = ""
    flow: object = field(default=None, repr=False)
    position: int = 0
    remark: Remark | None = None  # the kind of its `note`
    lost_frame: int | None = None  # the frame whose loss this retransmission answers

    def __repr__(self) -> str:
        aside = f" ({self.comment})" if self.comment else ""
        way = f"from {self.src}" if self.kinds[0] == PAUSE else f"{self.src} to {self.dst}"
        return fmt.plain(f"<frame {self.number}, {way}: {self.summary}{aside}>")

    @property
    def fate(self) -> str:
        """What a fault did to it, by the comment that rdmalab wrote."""
        return next((fate for fate in FATES if self.comment.startswith(fate)), "")

    def set_remark(self, remark: Remark | None, note: str = "") -> None:
        self.remark, self.note = remark, note or (remark.value if remark else "")

    def offer_remark(self, remark: Remark, note: str = "") -> None:
        """A remark that it has already stands."""
        if self.remark is None:
            self.set_remark(remark, note)

    @property
    def summary(self) -> str:
        return summary(self)

    def cm_fields(self) -> dict[str, Any]:
        """The fields of a CM message."""
        at = self.transport + MAD_AT + MAD.size()
        return read_header(CM_LAYERS[self.kinds[0]], self.data[: self.end], at)


def read_packets(source: Source) -> Iterator[Packet]:
    """A capture's RoCE, InfiniBand, TCP and pause packets, and the ARP of a VXLAN overlay."""
    return packets_of(read_frames(source))


def packets_of(frames: Iterable[Frame], classifier: Classifier | None = None) -> Iterator[Packet]:
    classifier = classifier or Classifier()
    for frame in frames:
        data = frame.data
        if frame.linktype == LINKTYPE_ETHERNET and len(data) >= _PLAIN_SIZE:
            # Nearly every frame of a large capture is untagged RoCEv2 in IPv4: skip the descent.
            start, length, fragment, protocol, addresses, port = _read_plain(data)
            is_roce = port == ROCE_PORT and protocol == PROTOCOL_UDP and start == _PLAIN_START
            if is_roce and length and not fragment & _FRAGMENT_BITS:
                where = _ROCE_V2, 0, ETHERNET_SIZE, _PLAIN_SIZE, ETHERNET_SIZE + length, False
                yield _transport(frame, _hosts(addresses), where)
                continue
        found = unwrap(frame)
        if found is None:
            continue
        try:
            if found[0] is _ROCE_V2:
                packet: Packet | None = _transport(frame, _ip_hosts(data, found[2]), found)
            elif found[0] is Carrier.TCP:
                packet = _tcp(frame, found, classifier)
            else:
                packet = _without_ip(frame, found)
        except struct.error:
            continue  # the frame ends before it says who sent it
        if packet:
            yield packet


@lru_cache(maxsize=4096)
def _hosts(addresses: bytes) -> tuple[str, str]:
    half = len(addresses) // 2
    return address_text(addresses[:half]), address_text(addresses[half:])


def address_text(address: bytes) -> str:
    """An IP address, or a GID: one that maps an IPv4 address reads as that address."""
    if len(address) == 4:
        return str(IPv4Address(address))
    gid = IPv6Address(address)
    return str(gid.ipv4_mapped or gid)


def _ip_hosts(data: bytes, at: int) -> tuple[str, str]:
    return _hosts(data[at + 12 : at + 20] if data[at] >> 4 == 4 else data[at + 8 : at + 40])


def _transport(frame: Frame, hosts: tuple[str, str], found: Unwrapped) -> Packet:
    data, (src, dst), (carrier, link, network, at, end, overlay) = frame.data, hosts, found
    if not len(data) >= at + BTH_SIZE <= end:
        return _packet(frame, hosts, (UNKNOWN,), found)
    opcode, pad, qp, ackreq, psn = _read_bth(data, at)
    kinds = _KINDS.get(opcode) or summarize(data[at:end]).kinds
    length = end - at - HEADER_SIZES.get(opcode, BTH_SIZE) - pad - ICRC_SIZE
    return Packet(
        frame.number, frame.time_ns, src, dst, kinds, frame.comment, data,
        carrier, link, network, at, end, overlay,
        qp, psn, opcode, ackreq, length if length > 0 else 0,
    )  # fmt: skip


def _packet(
    frame: Frame, hosts: tuple[str, str], kinds: tuple[str, ...], found: Unwrapped
) -> Packet:
    src, dst = hosts
    return Packet(frame.number, frame.time_ns, src, dst, kinds, frame.comment, frame.data, *found)


def _tcp(frame: Frame, found: Unwrapped, classifier: Classifier) -> Packet | None:
    data, (_, _, network, at, end, _) = frame.data, found
    sport, dport, seq, ack, offset, flags, window = _read_tcp(data, at)
    start = at + 4 * offset
    if offset < 5 or start > end:
        return None
    hosts = _ip_hosts(data, network)
    if start < end > len(data):
        kinds = (*_cut_kinds(data[start:], end - start), "tcp.data")
    else:
        kinds = classifier.kinds((hosts, sport, dport), seq, flags, data[start:end])
    packet = _packet(frame, hosts, kinds, found)
    packet.length = end - start
    frames = classifier.frame_map((hosts, sport, dport))
    packet.segment = Segment(sport, dport, seq, ack, flags, window, start, frames)
    return packet


def _cut_kinds(head: bytes, length: int) -> tuple[str, ...]:
    """The kinds of a TCP payload of which the snap length left only the head."""
    if head.startswith(REQUEST_KEY[:_TELLING]):
        return ("mpa.request",)
    if head.startswith(REPLY_KEY[:_TELLING]):
        rejects = read_header(MPAStartup, head).get("reject")
        return ("mpa.reject", "mpa.reply") if rejects else ("mpa.reply",)
    return guess_kinds(head, 0, False, length)


def _without_ip(frame: Frame, found: Unwrapped) -> Packet | None:
    data, (carrier, link, at, _, _, overlay) = frame.data, found
    if carrier is Carrier.ROCE_V1:
        length, sgid, dgid = _read_grh(data, at)
        bth = at + GRH_SIZE
        return _transport(frame, _hosts(sgid + dgid), (carrier, link, at, bth, bth + length, False))
    if carrier is Carrier.INFINIBAND:
        following, dlid, length, slid = _read_lrh(data, at)
        if following not in (LNH_BTH, LNH_GRH):
            return None
        bth = at + LRH_SIZE + (GRH_SIZE if following == LNH_GRH else 0)
        hosts = f"lid:{slid}", f"lid:{dlid}"
        return _transport(frame, hosts, (carrier, link, at, bth, at + 4 * length, False))
    if carrier is Carrier.ARP and overlay:
        operation, sender, target = _read_arp(data, at)
        kind = "arp.request" if operation == ARP_REQUEST else "arp.reply"
        return _packet(frame, _hosts(sender + target), (kind,), found)
    if carrier is Carrier.MAC_CONTROL and data[at : at + 2] in _PAUSE_OPCODES:
        station = data[link + 6 : link + 12].hex(":") if link >= 0 else "a port"
        return _packet(frame, (station, station), (PAUSE,), found)
    return None
