"""What all our layers share."""

from functools import cache, lru_cache
from typing import Any, Self

from scapy.fields import BitField, Field, StrFixedLenField
from scapy.packet import Packet

_NO_PACKET: Any = None


class Layer(Packet):
    """A header whose fields all have fixed sizes."""

    __slots__ = ()

    @classmethod
    def size(cls) -> int:
        return layer_size(cls)

    @classmethod
    @lru_cache(maxsize=256)
    def packed(cls, **fields: Any) -> bytes:
        """Runs that share a seed, as those of a search do, build the same messages."""
        return bytes(cls(**fields))

    @classmethod
    @lru_cache(maxsize=32)
    def parsed(cls, data: bytes) -> Self:
        """Only for reading, since those runs share it too."""
        packet = cls(data)
        for layer in packet.iterpayloads():
            if isinstance(layer, Layer):  # scapy takes three calls to look a field up
                vars(layer).update(layer.fields)
        return packet

    def do_build(self) -> bytes:
        # scapy first clones a packet to expand ranges and random values, which doubles the cost.
        plain = all(isinstance(value, int | bytes) for value in self.fields.values())
        if plain and not self.payload and self.raw_packet_cache is None:
            return self.post_build(self.self_build(), b"")
        return super().do_build()


@cache
def layer_size(layer: type[Packet]) -> int:
    return sum(field_bits(field) for field in layer.fields_desc) // 8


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
