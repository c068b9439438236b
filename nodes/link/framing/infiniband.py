"""Native InfiniBand's framing: each datagram is a whole frame, from the LRH to the VCRC."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from ipaddress import IPv6Address
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from nodes.base.path import Path
from nodes.link.directory import Host
from nodes.link.framing import Arrival, Refused
from nodes.link.framing.shared import TransportBodies
from wire.buffer import Buffer
from wire.capture import erf
from wire.codec.compiler import FAST
from wire.codec.icrc import ICRC_SIZE, RESIDUE, VCRC_SIZE, masked_ib, vcrc
from wire.codec.inet import IB_PORT, Envelope
from wire.ib.multicast import MULTICAST_LIDS, MULTICAST_QPN
from wire.layers.sa import port_gid
from wire.layers.transport import BTH, GRH, LNH_BTH, LNH_GRH, LRH, NEXT_HEADER_BTH

_LRH_SIZE, _GRH_SIZE, _BTH_SIZE = LRH.size(), GRH.size(), BTH.size()
_TRAILER = ICRC_SIZE + VCRC_SIZE
_VARIANT = 4  # the BTH's byte of FECN and BECN
_DEST_QP, _MULTICAST = slice(5, 8), MULTICAST_QPN.to_bytes(3)
_MAX_WORDS = 0x7FF
_ERF_VARYING_LENGTH = 0x04
_pack_icrc = struct.Struct("<I").pack
_pack_erf = struct.Struct("!8sBBHHH").pack
_pack_lrh = FAST.packer(LRH, "sl", "lnh", "dlid", "length", "slid")
_pack_grh = FAST.packer(GRH, "tclass", "flowlabel", "paylen", "hoplmt", "sgid", "dgid")
_read_lrh = FAST.unpacker(LRH, "version", "sl", "lnh", "dlid", "length", "slid")
_read_envelope = FAST.unpacker(GRH, "tclass", "flowlabel", "hoplmt")
_read_grh = FAST.unpacker(GRH, "ipver", "paylen", "nexthdr", "sgid", "dgid")


def global_route_header(sgid: bytes, dgid: bytes, body_size: int, envelope: Envelope) -> bytes:
    hop_limit, traffic_class, label, _ = envelope
    return _pack_grh(traffic_class, label, body_size + ICRC_SIZE, hop_limit, sgid, dgid)


def _route_size(datagram: Buffer) -> int:
    return _LRH_SIZE + (_GRH_SIZE if datagram[1] & 3 == LNH_GRH else 0)


@lru_cache(maxsize=4096)
def _seed(route: bytes) -> int:
    """The ICRC's state after the LRH and any GRH."""
    return crc32(masked_ib(route + bytes(_BTH_SIZE))[: len(route)])


def _invariant(bth_onward: Buffer, seed: int) -> int:
    seed = crc32(b"\xff", crc32(bth_onward[:_VARIANT], seed))
    return crc32(bth_onward[_VARIANT + 1 :], seed)


class _Station(NamedTuple):
    lid: int
    gid: bytes


@lru_cache(maxsize=4096)
def _route(own: _Station, path: Path, body_size: int) -> bytes:
    grh = global_route_header(own.gid, path.gid, body_size, path.envelope) if path.gid else b""
    words = (_LRH_SIZE + len(grh) + body_size + ICRC_SIZE) // 4 & _MAX_WORDS
    return _pack_lrh(path.sl, LNH_GRH if grh else LNH_BTH, path.lid, words, own.lid) + grh


@lru_cache(maxsize=4096)
def _way_back(own: _Station, source: str, route: bytes, size: int) -> Path:
    """Checks the LRH and any GRH of a frame of `size` bytes."""
    version, sl, lnh, dlid, words, slid = _read_lrh(route)
    if version:
        raise Refused("bad_version", f"link version {version}")
    if lnh not in (LNH_BTH, LNH_GRH):
        raise Refused("raw_packet", "no InfiniBand transport header follows the LRH")
    if 4 * words + VCRC_SIZE != size:
        raise Refused("bad_length", f"the LRH gives {words} words for a frame of {size} bytes")
    multicast = dlid in MULTICAST_LIDS and lnh == LNH_GRH
    if dlid != own.lid and not multicast:
        raise Refused("wrong_lid", f"it is for LID {dlid}, and this port has {own.lid}")
    if lnh == LNH_BTH:
        return Path(source, slid, sl=sl)
    ipver, paylen, next_header, sgid, dgid = _read_grh(route, _LRH_SIZE)
    if (ipver, next_header, paylen) != (6, NEXT_HEADER_BTH, size - len(route) - VCRC_SIZE):
        raise Refused("bad_grh", "the GRH's version, next header or length is wrong")
    traffic_class, label, hop_limit = _read_envelope(route, _LRH_SIZE)
    envelope = Envelope(hop_limit, traffic_class, label)
    if multicast and dgid[0] == 0xFF:
        return Path(source, slid, sgid, sl, str(IPv6Address(dgid)), envelope)
    if dgid != own.gid:
        raise Refused("wrong_gid", f"it is for GID {dgid.hex()}, which this port does not have")
    return Path(source, slid, sgid, sl, envelope=envelope)


class InfinibandFraming(TransportBodies):
    udp_port = IB_PORT
    linktype = erf.LINKTYPE_ERF

    def __init__(self, host: Host) -> None:
        self._own = _Station(host.lid, port_gid(host.guid))

    def overhead(self, path: Path) -> int:
        return _LRH_SIZE + (_GRH_SIZE if path.gid else 0) + _TRAILER

    def is_group(self, address: str) -> bool:
        return ":" in address  # an MGID; ports are reached by IPv4

    def seal(self, path: Path, headers: Sequence[bytes], payloads: Sequence[Buffer]) -> bytes:
        parts = []
        for header, payload in zip(headers, payloads, strict=True):
            route = _route(self._own, path, len(header) + len(payload))
            icrc = _pack_icrc(crc32(payload, _invariant(header, _seed(route))))
            packet = b"".join((route, header, payload, icrc))
            parts += [packet, vcrc(packet)]
        return b"".join(parts)

    def open(self, source: str, envelope: Envelope, batch: memoryview, stride: int) -> Arrival:
        path = self._check(source, batch[:stride])
        for start in range(stride, len(batch), stride or 1):
            if self._check(source, batch[start : start + stride]) != path:
                raise Refused("malformed", "the frames of a batch came by different paths")
        route = _route_size(batch)
        size = min(stride, len(batch)) - route - _TRAILER
        return Arrival(path, batch[route:-_TRAILER], size, 0)

    def _check(self, source: str, frame: memoryview) -> Path:
        size = len(frame)
        if size < _LRH_SIZE or size < (start := _route_size(frame)) + _BTH_SIZE + _TRAILER:
            raise Refused("truncated", f"{size} bytes cannot hold the headers and CRCs")
        route, packet = bytes(frame[:start]), frame[:-VCRC_SIZE]
        if _invariant(packet[start:], _seed(route)) != RESIDUE:
            raise Refused("bad_icrc", f"the ICRC {packet[-ICRC_SIZE:].hex()} is wrong")
        if vcrc(packet) != frame[-VCRC_SIZE:]:
            raise Refused("bad_vcrc", f"the VCRC {frame[-VCRC_SIZE:].hex()} is wrong")
        path = _way_back(self._own, source, route, size)
        if path.group and packet[start:][_DEST_QP] != _MULTICAST:
            raise Refused("unknown_qp", "a multicast packet must be for QP 0xffffff")
        return path

    def frames(
        self,
        source: str,
        destination: str,
        envelope: Envelope,
        ident: int,
        datagrams: Sequence[Buffer],
        time_ns: int,
    ) -> Sequence[bytes]:
        stamp = (((time_ns << 32) + 500_000_000) // 1_000_000_000).to_bytes(8, "little")
        return [
            _pack_erf(stamp, erf.INFINIBAND, _ERF_VARYING_LENGTH, erf.HEADER_SIZE + size, 0, size)
            for size in map(len, datagrams)
        ]

    def corrupt(self, datagram: bytes, pattern: str, bit: int) -> bytes:
        return self.damage(datagram, _route_size(datagram), len(datagram) - _TRAILER, bit)
