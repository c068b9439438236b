"""InfiniBand's invariant and variant CRCs."""

from collections.abc import Callable
from functools import cache, lru_cache

from zlib_ng.zlib_ng import crc32

from wire.buffer import Buffer
from wire.codec.inet import IPV4_SIZE, IPV6_SIZE, UDP_SIZE

ICRC_SIZE = 4
VCRC_SIZE = 2
RESIDUE = 0x2144DF1C
"""The CRC-32 of anything that ends in its own CRC-32."""

_NO_LRH = b"\xff" * 8
_LRH_SIZE, _GRH_SIZE = 8, 40
_BTH_VARIANT_BYTE = 4
_IDENT_OFFSET = 4
_POLYNOMIAL = 0xEDB88320


def _mask_ipv6_or_grh(masked: bytearray, start: int) -> None:
    masked[start] |= 0x0F
    masked[start + 1 : start + 4] = b"\xff\xff\xff"
    masked[start + 7] = 0xFF


def _mask_ip_and_udp(masked: bytearray, start: int) -> int:
    """Returns where the BTH starts."""
    if masked[start] >> 4 == 4:
        udp = start + 4 * (masked[start] & 0x0F)
        for offset in (1, 8, 10, 11):
            masked[start + offset] = 0xFF
    else:
        udp = start + IPV6_SIZE
        _mask_ipv6_or_grh(masked, start)
    masked[udp + 6 : udp + 8] = b"\xff\xff"
    return udp + UDP_SIZE


def masked_roce(packet: Buffer) -> bytearray:
    """What the ICRC covers in a RoCEv2 packet, given from its IP header and without the ICRC."""
    masked = bytearray(_NO_LRH) + packet
    masked[_mask_ip_and_udp(masked, len(_NO_LRH)) + _BTH_VARIANT_BYTE] = 0xFF
    return masked


def masked_roce_v1(packet: Buffer) -> bytearray:
    """The same for a packet given from its GRH."""
    masked = bytearray(_NO_LRH) + packet
    _mask_ipv6_or_grh(masked, _LRH_SIZE)
    masked[_LRH_SIZE + _GRH_SIZE + _BTH_VARIANT_BYTE] = 0xFF
    return masked


def masked_ib(packet: Buffer) -> bytearray:
    """The same for a native InfiniBand packet, given from its LRH."""
    if packet[1] & 3 == 3:  # a GRH follows, and a router would rewrite the whole LRH
        return masked_roce_v1(packet[_LRH_SIZE:])
    masked = bytearray(packet)
    masked[0] |= 0xF0
    masked[_LRH_SIZE + _BTH_VARIANT_BYTE] = 0xFF
    return masked


def icrc(masked: Buffer) -> bytes:
    """The four bytes as they are sent."""
    return crc32(masked).to_bytes(ICRC_SIZE, "little")


def roce_icrc(packet: Buffer) -> bytes:
    return icrc(masked_roce(packet))


@cache
def _crc16() -> Callable[[Buffer], int]:
    import anycrc  # only native InfiniBand pays for loading it

    model = anycrc.CRC(width=16, poly=0x100B, init=0xFFFF, refin=True, refout=True, xorout=0xFFFF)
    calculate: Callable[[Buffer], int] = model.calc
    return calculate


def vcrc(packet: Buffer) -> bytes:
    """The two bytes as they are sent, over the LRH through the ICRC."""
    return _crc16()(packet).to_bytes(VCRC_SIZE, "little")


# A CRC is linear and can be run backwards. The rest of this module uses that to do without
# masked copies, and to recover an IP identification that a UDP socket does not show.


def _multiply(a: int, b: int) -> int:
    """Multiplies modulo the CRC's polynomial. Bit 31 is x^0."""
    product = 0
    for bit in range(31, -1, -1):
        if a >> bit & 1:
            product ^= b
        b = b >> 1 ^ (_POLYNOMIAL if b & 1 else 0)
    return product


@lru_cache(maxsize=4096)
def _back(length: int) -> int:
    """x^(-8 length): undoes what `length` further bytes do to a difference in the register."""
    if length == 0:
        return 1 << 31
    if length == 1:
        power = 1 << 31
        for _ in range(8):
            power = (power ^ _POLYNOMIAL) << 1 | 1 if power >> 31 else power << 1
        return power
    return _multiply(_back(length // 2), _back(length - length // 2))


def roce_seed(headers: bytes, variant: int = 0) -> int:
    """The start value with which crc32 over the unmasked BTH onward gives the ICRC.

    `headers` are the IP and UDP headers, and `variant` the BTH's byte of FECN and BECN.
    """
    masked = bytearray(_NO_LRH + headers)
    _mask_ip_and_udp(masked, len(_NO_LRH))
    return crc32(masked) ^ _variant_term(variant)


def source_port_term(sport: int) -> int:
    """What to XOR into the `roce_seed` of headers with source port 0, to give them this one."""
    return crc32(sport.to_bytes(2).ljust(UDP_SIZE, b"\0")) ^ crc32(bytes(UDP_SIZE))


@cache
def _variant_term(variant: int) -> int:
    return _multiply(0xFF ^ variant, _back(_BTH_VARIANT_BYTE))


def batch_residue(seeds: list[int], lengths: list[int]) -> int:
    """crc32(batch, seeds[0]) of packets laid end to end, if every ICRC in it is right."""
    state = RESIDUE
    for seed, length in zip(seeds[1:], lengths[1:], strict=True):
        zeros = bytes(length)
        state = RESIDUE ^ crc32(zeros, state) ^ crc32(zeros, seed)
    return state


def destination_error(residue: int, length: int) -> int:
    """As `ident_error`, for the IPv4 destination address, which lies 12 bytes further on."""
    return ident_error(residue, length - 12)


def ident_error(residue: int, length: int) -> int:
    """What to XOR into an IPv4 `ident` so that the ICRC of a `length`-byte datagram is right.

    `residue` is the CRC over the whole datagram, seeded for the ident that was tried.
    """
    distance = IPV4_SIZE - _IDENT_OFFSET + UDP_SIZE + length
    return int.from_bytes(_multiply(residue ^ RESIDUE, _back(distance)).to_bytes(4, "little"))
