"""Makes and checks RoCEv2's ICRC, which covers IP and UDP headers that a socket does not show."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from ipaddress import IPv4Address
from typing import Final

from zlib_ng.zlib_ng import crc32

from nodes.base.path import Path
from nodes.link.directory import Directory
from nodes.link.framing import Arrival, Refused
from nodes.link.media import MAX_SEGMENTS
from wire.buffer import Buffer
from wire.codec.icrc import (
    ICRC_SIZE,
    RESIDUE,
    batch_residue,
    destination_error,
    ident_error,
    roce_seed,
    source_port_term,
)
from wire.codec.inet import (
    DONT_FRAGMENT,
    ROCE_PORT,
    Envelope,
    ipv6_addresses,
    packed,
    udp_headers,
)
from wire.ib.multicast import MULTICAST_QPN
from wire.layers.transport import BTH

_SMALLEST = BTH.size() + ICRC_SIZE
_VARIANT = 4  # the BTH's byte of FECN and BECN
_DEST_QP, _MULTICAST = slice(5, 8), MULTICAST_QPN.to_bytes(3)
_pack_icrc: Final = struct.Struct("<I").pack
_BODIES = slice(-ICRC_SIZE)
_FROM_PORT_0 = Envelope(sport=0)


@lru_cache(maxsize=16384)
def _path(source: str, envelope: Envelope, group: str = "") -> Path:
    seen = envelope if ":" in source else envelope._replace(flow_label=0)
    return Path(source, group=group, envelope=seen)


@lru_cache(maxsize=8192)
def _common_seed(source: str, destination: str, length: int, ip_id: int, variant: int) -> int:
    """What all the flows between two nodes share."""
    ident = ip_id << 16 | DONT_FRAGMENT
    headers = udp_headers(source, destination, ROCE_PORT, length, ident, _FROM_PORT_0)
    return roce_seed(headers, variant)


@lru_cache(maxsize=16384)
def _seed(
    source: str, destination: str, sport: int | None, length: int, ip_id: int, variant: int
) -> int:
    port_term = source_port_term(ROCE_PORT if sport is None else sport)
    return _common_seed(source, destination, length, ip_id, variant) ^ port_term


def _lengths(stride: int, total: int) -> list[int]:
    return [min(stride, total - start) for start in range(0, total, stride)]


@lru_cache(maxsize=16384)
def _seeds(source: str, destination: str, sport: int | None, stride: int, total: int) -> list[int]:
    """The seed of each datagram in one of our batches."""
    port_term = source_port_term(ROCE_PORT if sport is None else sport)
    numbered = enumerate(_lengths(stride, total))
    return [_common_seed(source, destination, n, i, 0) ^ port_term for i, n in numbered]


class _Expected:
    """The way back from one of our batches, its first seed, and the CRC of the whole."""

    __slots__ = ("envelope", "path", "residue", "seed", "stride", "total")

    def __init__(
        self, source: str, destination: str, envelope: Envelope, stride: int, total: int
    ) -> None:
        seeds = _seeds(source, destination, envelope.sport, stride, total)
        self.envelope, self.stride, self.total = envelope, stride, total
        self.path, self.seed = _path(source, envelope), seeds[0]
        self.residue = batch_residue(seeds, _lengths(stride, total))


_expected: Final = lru_cache(maxsize=16384)(_Expected)


class Sealer:
    def __init__(self, address: str, directory: Directory, peer_ip_id: int | None = None) -> None:
        self._address = address
        self._own = directory.own
        self._peer_ip_id = peer_ip_id
        self._last_id = 0
        # Most packets are like the one before, which is much cheaper to see than to look them up.
        self._sealed, self._size, self._variant, self._seed = Path(""), -1, 0, 0
        self._opened: dict[str, _Expected] = {}  # by source
        self.held: set[str] | None = None
        """The addresses in the port's GID table, if that has been chosen."""

    def seal(self, path: Path, headers: Sequence[bytes], payloads: Sequence[Buffer]) -> bytes:
        if (count := len(headers)) == 1:
            size = len(body := headers[0] + payloads[0])
            variant = body[_VARIANT] if size > _VARIANT else 0
            if path is not self._sealed or size != self._size or variant != self._variant:
                source, destination = path.ends or (self._address, path.address)
                sport = path.envelope.sport
                self._seed = _seed(source, destination, sport, size + ICRC_SIZE, 0, variant)
                self._sealed, self._size, self._variant = path, size, variant
            return body + _pack_icrc(crc32(body, self._seed))
        source, destination = path.ends or (self._address, path.address)
        stride = len(headers[0]) + len(payloads[0]) + ICRC_SIZE
        total = stride * (count - 1) + len(headers[-1]) + len(payloads[-1]) + ICRC_SIZE
        seeds = _seeds(source, destination, path.envelope.sport, stride, total)
        parts: list[Buffer] = [b""] * (3 * count)
        parts[0::3] = headers
        parts[1::3] = payloads
        parts[2::3] = map(_pack_icrc, map(crc32, payloads, map(crc32, headers, seeds)))
        return b"".join(parts)

    def open(self, source: str, envelope: Envelope, batch: memoryview, stride: int) -> Arrival:
        total = len(batch)
        if stride < _SMALLEST or 0 < total % stride < _SMALLEST:
            raise Refused("truncated", f"{total} bytes cannot hold a BTH and an ICRC")
        own = source in self._own
        if self.held is not None:
            if own and (arrival := self._open_ipv6(source, envelope, batch, stride)):
                return arrival
            self._require(self._address)
        if own:
            last = self._opened.get(source)
            if not (
                last and last.total == total and last.stride == stride and last.envelope == envelope
            ):
                last = _expected(source, self._address, envelope, stride, total)
                self._opened[source] = last
            if crc32(batch, last.seed) == last.residue:
                self._last_id = 0
                return Arrival(last.path, batch[_BODIES], stride - ICRC_SIZE, DONT_FRAGMENT)
        path, sport = _path(source, envelope), envelope.sport
        if total > stride:
            raise Refused("bad_icrc", "a datagram of the batch has a wrong ICRC")
        if own and batch[_DEST_QP] == _MULTICAST and (group := self._group(source, sport, batch)):
            path = _path(source, envelope, group)
            return Arrival(path, batch[_BODIES], total - ICRC_SIZE, DONT_FRAGMENT)
        ident = self._solve(source, sport, batch, own)
        return Arrival(path, batch[_BODIES], total - ICRC_SIZE, ident)

    def _open_ipv6(
        self, source: str, envelope: Envelope, batch: memoryview, stride: int
    ) -> Arrival | None:
        """Only its ICRC tells that a lab's node has sent a packet between two IPv6 GIDs."""
        for ours in ipv6_addresses(self._address):
            for theirs in ipv6_addresses(source):
                expected = _expected(theirs, ours, envelope, stride, len(batch))
                seed, residue = expected.seed, expected.residue
                if len(batch) == stride:
                    seed = _seed(theirs, ours, envelope.sport, stride, 0, batch[_VARIANT])
                if (ours, theirs) != (self._address, source) and crc32(batch, seed) == residue:
                    self._require(ours)
                    path = Path(source, envelope=envelope, ends=(ours, theirs))
                    return Arrival(path, batch[_BODIES], stride - ICRC_SIZE, DONT_FRAGMENT)
        return None

    def _require(self, address: str) -> None:
        if self.held is not None and address not in self.held:
            raise Refused("no_gid", f"it is for {address}, which is not in the port's GID table")

    def _group(self, source: str, sport: int | None, datagram: memoryview) -> str | None:
        """A lab's node sends a group's packet as unicast, and its ICRC tells which group it was."""
        if ":" in source:
            return None
        seed = _seed(source, self._address, sport, len(datagram), 0, datagram[_VARIANT])
        error = destination_error(crc32(datagram, seed), len(datagram))
        address = IPv4Address(int.from_bytes(packed(self._address)) ^ error)
        return str(address) if address.is_multicast else None

    def _solve(self, source: str, sport: int | None, datagram: memoryview, own: bool) -> int:
        """Finds the IPv4 identification and flags under which the ICRC is right."""
        pinned = None if own else self._peer_ip_id
        batched = own and not datagram[_VARIANT]  # a CNP, with its BECN, always goes alone
        guess = (self._last_id + 1) % MAX_SEGMENTS if batched else pinned or 0
        seed = _seed(source, self._address, sport, len(datagram), guess, datagram[_VARIANT])
        residue = crc32(datagram, seed)
        ident = guess << 16 | DONT_FRAGMENT
        if residue != RESIDUE:
            ident ^= ident_error(residue, len(datagram))
            ip_id, flags = divmod(ident, 1 << 16)
            if own:
                plausible = ip_id < MAX_SEGMENTS and flags == DONT_FRAGMENT
            else:
                plausible = pinned in (None, ip_id) and flags in (0, DONT_FRAGMENT)
            if not plausible or ":" in source:
                raise Refused("bad_icrc", f"the ICRC {datagram[-ICRC_SIZE:].hex()} is wrong")
        self._last_id = ident >> 16
        return ident
