"""The datagrams of the iWARP fabric: VXLAN, Ethernet, and then ARP or IPv4 and TCP."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from socket import inet_ntoa
from typing import Literal, NamedTuple

from wire.buffer import Buffer
from wire.codec import inet
from wire.codec.checksum import PLAIN, Sums, checksum, word_sum
from wire.codec.compiler import FAST, Codec
from wire.layers.overlay import ACK, PSH, VXLAN_VALID, ARPMessage, TCPHeader, VXLANHeader

VXLAN_SIZE, ARP_SIZE, TCP_SIZE = VXLANHeader.size(), ARPMessage.size(), TCPHeader.size()
BROADCAST = b"\xff" * 6
IP_AT = VXLAN_SIZE + inet.ETHERNET_SIZE
TCP_AT = IP_AT + inet.IPV4_SIZE
HEADERS_SIZE = TCP_AT + TCP_SIZE

_ETHERTYPE_ARP = 0x0806
_IPV4 = struct.Struct(">BxHxxHxBxx4s4s")
_FRAGMENT_BITS = 0x3FFF
_END, _NOP, _MSS, _WINDOW_SCALE = range(4)
_TCP_FIELDS = ("sport", "dport", "seq", "ack", "dataofs", "flags", "window")
_ARP_FIELDS = ("hwtype", "ptype", "op", "hwsrc", "psrc", "hwdst", "pdst")
_CHECKSUM_AT = 16


class Segment(NamedTuple):
    source: str
    destination: str
    sport: int
    dport: int
    seq: int
    ack: int
    flags: int
    window: int
    options: Buffer
    payload: memoryview
    merged: int = 1  # how many segments it stands for


class Arp(NamedTuple):
    op: int
    sender_mac: bytes
    sender: str
    target_mac: bytes
    target: str


Flaw = Literal["malformed", "vni", "fragment", "ip_checksum", "tcp_checksum"]


class BadDatagram(Exception):
    """`reason` is a word for counters."""

    def __init__(self, reason: Flaw, why: str) -> None:
        super().__init__(why)
        self.reason: Flaw = reason


def syn_options(mss: int, scale: int | None) -> bytes:
    options = bytes([_MSS, 4]) + mss.to_bytes(2)
    return options if scale is None else options + bytes([_NOP, _WINDOW_SCALE, 3, scale])


def parse_options(options: Buffer) -> tuple[int | None, int | None]:
    """A SYN's MSS and window scale. Reading stops at an option that is malformed."""
    mss = scale = None
    while len(options) >= 2 and (kind := options[0]) != _END:
        size = 1 if kind == _NOP else options[1]
        if kind != _NOP and not 2 <= size <= len(options):
            break
        if (kind, size) == (_MSS, 4):
            mss = int.from_bytes(options[2:4])
        elif (kind, size) == (_WINDOW_SCALE, 3):
            scale = options[2]
        options = options[size:]
    return mss, scale


def link_header(vni: int, source: bytes, destination: bytes, ethertype: int, codec: Codec) -> bytes:
    return codec.packer(VXLANHeader, "vni")(vni) + destination + source + ethertype.to_bytes(2)


def arp_datagram(vni: int, arp: Arp, destination: bytes, codec: Codec = FAST) -> bytes:
    sender, target = inet.packed(arp.sender), inet.packed(arp.target)
    pack = codec.packer(ARPMessage, *_ARP_FIELDS[2:])
    message = pack(arp.op, arp.sender_mac, sender, arp.target_mac, target)
    return link_header(vni, arp.sender_mac, destination, _ETHERTYPE_ARP, codec) + message


@lru_cache(maxsize=1024)
def _ip_header(source: str, destination: str, length: int, tos: int) -> tuple[bytes, int]:
    """The header, and the sum of TCP's pseudo-header. With DF set, any ID will do (RFC 6864)."""
    fields = inet.PROTOCOL_TCP, length, inet.DONT_FRAGMENT, inet.Envelope(traffic_class=tos)
    header = inet.ip_header(source, destination, *fields)
    return header, word_sum(header[12:]) + inet.PROTOCOL_TCP + length


class SegmentWriter:
    """Builds the headers, from VXLAN to TCP, for one direction of a connection."""

    def __init__(
        self,
        source: tuple[str, int],
        destination: tuple[str, int],
        codec: Codec = FAST,
        sums: Sums = PLAIN,
    ) -> None:
        self.tos = 0
        self._source, self._sport = source
        self._destination, self._dport = destination
        self._pack = codec.packer(TCPHeader, *_TCP_FIELDS, "chksum")
        self._sums = sums

    def headers(
        self,
        link: bytes,
        seq: int,
        ack: int,
        flags: int,
        window: int,
        payloads: Sequence[bytes],
        options: bytes = b"",
    ) -> list[bytes]:
        """A header for each of consecutive payloads, all of one size but for a shorter last."""
        length, last = len(payloads[0]), payloads[-1]
        if len(last) != length:
            rest = link, seq + length * (len(payloads) - 1), ack, flags, window, (last,), options
            return self.headers(link, seq, ack, flags, window, payloads[:-1]) + self.headers(*rest)
        if len(payloads) == 1:
            totals = [self._sums.one(last)]
        else:
            totals = self._sums.rows(b"".join(payloads), 0, length, length, len(payloads))
        sport, dport, pack, size = self._sport, self._dport, self._pack, TCP_SIZE + len(options)
        ip, pseudo = _ip_header(self._source, self._destination, size + length, self.tos)
        ack &= 0xFFFFFFFF
        common = pseudo + sport + dport + ack + (size << 10) + flags + window + word_sum(options)
        front, headers = link + ip, []
        for total in totals:
            seq &= 0xFFFFFFFF
            chksum = -(common + seq + total) % 0xFFFF
            tcp = pack(sport, dport, seq, ack, size >> 2, flags, window, chksum)
            headers.append(front + tcp + options)
            seq += length
        return headers


class _Envelope(NamedTuple):
    source: str
    destination: str
    start: int
    end: int
    pseudo: int


class SegmentReader:
    """Opens datagrams. With `vni` it takes no other network's; with `sums` it checks them."""

    def __init__(
        self, vni: int | None = None, codec: Codec = FAST, sums: Sums | None = PLAIN
    ) -> None:
        self._vni, self._sums = vni, sums
        self._vxlan = codec.unpacker(VXLANHeader, "flags", "vni")
        self._tcp = codec.unpacker(TCPHeader, *_TCP_FIELDS)
        self._arp = codec.unpacker(ARPMessage, *_ARP_FIELDS)
        self._last: tuple[bytes, _Envelope] | None = None

    def read(self, datagram: memoryview) -> Segment | Arp | None:
        """None for other protocols, such as a Linux peer's IPv6 chatter. Raises BadDatagram."""
        front = datagram[:TCP_AT].tobytes()
        if self._last is None or self._last[0] != front:  # the segments of a run share these bytes
            ethertype = self._ethertype(front)
            if ethertype == _ETHERTYPE_ARP:
                return self._read_arp(datagram)
            envelope = self._read_ip(datagram) if ethertype == inet.ETHERTYPE_IPV4 else None
            if envelope is None:
                return None
            self._last = (front if envelope.start == TCP_AT else b""), envelope
        source, destination, start, end, pseudo = self._last[1]
        if end > len(datagram) or end - start < TCP_SIZE:
            raise BadDatagram("malformed", "the TCP segment is cut short")
        if self._sums and (pseudo + self._sums.one(datagram[start:end])) % 0xFFFF:
            raise BadDatagram("tcp_checksum", f"a segment from {source} has a wrong TCP checksum")
        sport, dport, seq, ack, words, flags, window = self._tcp(datagram, start)
        data = start + 4 * words
        if not start + TCP_SIZE <= data <= end:
            raise BadDatagram("malformed", f"a TCP header of {words} words")
        options, payload = datagram[start + TCP_SIZE : data], datagram[data:end]
        return Segment(source, destination, sport, dport, seq, ack, flags, window, options, payload)

    def merge(self, first: Segment, batch: memoryview, stride: int) -> Segment:
        """Joins the segment just read, from the start of a batch, with those that continue it.

        As with Linux's GRO, they must be sound, of its size, and alike but for their numbers.
        """
        assert self._last is not None and self._sums is not None
        front, envelope = self._last
        length, count = len(first.payload), len(batch) // stride
        if not length or HEADERS_SIZE + length != stride or first.flags & ~PSH != ACK:
            return first
        sport, dport, seq, ack, flags, window = first[2:8]
        payloads, at = [first.payload], stride
        for total in self._sums.rows(batch, at + TCP_AT, stride - TCP_AT, stride, count - 1):
            seq = (seq + length) & 0xFFFFFFFF
            if (
                (envelope.pseudo + total) % 0xFFFF
                or batch[at : at + TCP_AT].tobytes() != front
                or self._tcp(batch, at + TCP_AT) != (sport, dport, seq, ack, 5, flags, window)
            ):
                break
            payloads.append(batch[at + HEADERS_SIZE : (at := at + stride)])
        return Segment(*first[:9], memoryview(b"".join(payloads)), len(payloads))

    def _ethertype(self, front: bytes) -> int:
        if len(front) < TCP_AT:
            raise BadDatagram("malformed", f"a datagram of only {len(front)} bytes")
        flags, vni = self._vxlan(front)
        if not flags & VXLAN_VALID or self._vni not in (None, vni):
            raise BadDatagram("vni", f"VXLAN flags {flags:#04x} and network {vni}, not ours")
        return int.from_bytes(front[IP_AT - 2 : IP_AT])

    def _read_arp(self, datagram: memoryview) -> Arp | None:
        if len(datagram) < IP_AT + ARP_SIZE:
            raise BadDatagram("malformed", "the ARP message is cut short")
        hardware, protocol, op, sender_mac, sender, target_mac, target = self._arp(datagram, IP_AT)
        if (hardware, protocol) != (1, inet.ETHERTYPE_IPV4):
            return None
        return Arp(op, sender_mac, inet_ntoa(sender), target_mac, inet_ntoa(target))

    def _read_ip(self, datagram: memoryview) -> _Envelope | None:
        first, length, fragment, protocol, source, destination = _IPV4.unpack_from(datagram, IP_AT)
        start, end = IP_AT + 4 * (first & 0x0F), IP_AT + length
        if first >> 4 != 4 or start < TCP_AT:
            raise BadDatagram("malformed", "not an IPv4 header")
        if self._sums and word_sum(datagram[IP_AT:start]):
            raise BadDatagram("ip_checksum", "a wrong IP header checksum")
        if protocol != inet.PROTOCOL_TCP:
            return None
        if fragment & _FRAGMENT_BITS:
            raise BadDatagram("fragment", "a fragment of a TCP segment; lower the peer's MTU")
        pseudo = word_sum(source + destination) + protocol + end - start
        return _Envelope(inet_ntoa(source), inet_ntoa(destination), start, end, pseudo)


def mend_checksum(datagram: bytearray) -> None:
    """Makes the TCP checksum of a well-formed datagram right again after a change."""
    start = IP_AT + 4 * (datagram[IP_AT] & 0x0F)
    end = IP_AT + int.from_bytes(datagram[IP_AT + 2 : IP_AT + 4])
    field = slice(start + _CHECKSUM_AT, start + _CHECKSUM_AT + 2)
    datagram[field] = bytes(2)
    pseudo = word_sum(datagram[IP_AT + 12 : TCP_AT]) + inet.PROTOCOL_TCP + end - start
    datagram[field] = checksum(datagram[start:end], pseudo).to_bytes(2)
