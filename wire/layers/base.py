"""What all our layers share."""

from typing import Any

from scapy.fields import BitField, Field, StrFixedLenField
from scapy.packet import Packet

_NO_PACKET: Any = None


class Layer(Packet):
    """A header whose fields all have fixed sizes."""

    __slots__ = ()

    @classmethod
    def size(cls) -> int:
        return sum(field_bits(field) for field in cls.fields_desc) // 8


def field_bits(field: Any) -> int:
    """The width of a fixed-size field."""
    if isinstance(field, StrFixedLenField):
        return 8 * field.length_from(_NO_PACKET)
    if hasattr(field, "size"):
        return int(field.size)
    return 8 * int(field.sz)


def reserved(name: str, bits: int) -> Field[Any, Any]:
    return BitField(name, 0, bits)


def octets(name: str, length: int) -> Field[Any, Any]:
    """Fixed-length bytes, padded with zeros."""
    return StrFixedLenField(name, bytes(length), length)
