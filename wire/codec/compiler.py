"""Turns a fixed-size scapy layer into plain functions.

scapy takes hundreds of times longer than `struct` to build a header, so the data path runs code
generated from each layer's `fields_desc`. `SCAPY` has the same functions, through the layers.
"""

import struct
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, Protocol

from scapy.fields import StrFixedLenField
from scapy.packet import Packet

from wire.buffer import Buffer
from wire.layers.base import field_bits, layer_size

Packer = Callable[..., bytes]
Counter = Callable[[bytes, int], list[bytes]]


class Unpacker(Protocol):
    def __call__(self, buffer: Buffer, offset: int = 0, /) -> tuple[Any, ...]:
        """Raises struct.error if the buffer ends before the header does."""


class Codec(Hashable, Protocol):
    def packer(self, layer: type[Packet], *names: str) -> Packer:
        """A function of the named fields; the others take their defaults. Values must fit."""

    def unpacker(self, layer: type[Packet], *names: str) -> Unpacker:
        """A function that gives the named fields."""

    def counter(self, layer: type[Packet], name: str) -> Counter:
        """A function that repeats a header while `name`, its last field, counts up and wraps."""


_BYTES = bytes(range(256))
_FORMATS = {8: "B", 16: "H", 32: "I", 64: "Q"}


@dataclass(frozen=True)
class _Word:
    """One item of a struct format, and the (name, shift, bits, default) of the fields in it."""

    format: str
    fields: tuple[tuple[str, int, int, Any], ...]


def _group(fields: list[Any]) -> list[_Word] | None:
    """Cuts fields into the smallest words that leave none of them split."""
    if not fields:
        return []
    if isinstance(first := fields[0], StrFixedLenField):
        bits = field_bits(first)
        word = _Word(f"{bits // 8}s", ((first.name, 0, bits, first.default or b""),))
        return None if (rest := _group(fields[1:])) is None else [word, *rest]
    ends = list(accumulate(map(field_bits, fields[:64])))
    for count, bits in enumerate(ends, 1):
        if bits > 64 or isinstance(fields[count - 1], StrFixedLenField):
            break
        if bits in _FORMATS and (rest := _group(fields[count:])) is not None:
            members = tuple(
                (field.name, bits - end, field_bits(field), int(field.default or 0))
                for field, end in zip(fields[:count], ends, strict=False)
            )
            return [_Word(_FORMATS[bits], members), *rest]
    return None


@cache
def _words(layer: type[Packet]) -> list[_Word]:
    words = _group(list(layer.fields_desc))
    if words is None:
        raise TypeError(f"the fields of {layer.__name__} do not fill words of 1, 2, 4 or 8 bytes")
    return words


def _check_names(layer: type[Packet], names: tuple[str, ...]) -> None:
    if unknown := set(names) - {field.name for field in layer.fields_desc}:
        raise TypeError(f"{layer.__name__} has no field {', '.join(sorted(unknown))}")


def _define(layer: type[Packet], source: str, **scope: Any) -> Any:
    return eval(compile(source, f"<codec {layer.__name__}>", "eval"), scope)


@cache
def _packer(layer: type[Packet], names: tuple[str, ...]) -> Packer:
    _check_names(layer, names)
    words = _words(layer)
    values = []
    for word in words:
        terms = [
            f"{name} << {shift}" if shift else name
            for name, shift, _, _ in word.fields
            if name in names
        ]
        terms += [
            repr(default << shift if shift else default)
            for name, shift, _, default in word.fields
            if name not in names and (default or len(word.fields) == 1)
        ]
        values.append(" | ".join(terms) or "0")
    pack = struct.Struct(">" + "".join(word.format for word in words)).pack
    packer: Packer = _define(
        layer, f"lambda {', '.join(names)}: _pack({', '.join(values)})", _pack=pack
    )
    return packer


@cache
def _unpacker(layer: type[Packet], names: tuple[str, ...]) -> Unpacker:
    _check_names(layer, names)
    formats, terms = [], {}
    index = 0
    for word in _words(layer):
        if not any(field[0] in names for field in word.fields):
            formats.append(f"{struct.calcsize('>' + word.format)}x")
            continue
        for position, (name, shift, bits, _) in enumerate(word.fields):
            term = f"w[{index}]" + (f" >> {shift}" if shift else "")
            terms[name] = term + (f" & {(1 << bits) - 1}" if position else "")
        formats.append(word.format)
        index += 1
    unpack = struct.Struct(">" + "".join(formats)).unpack_from
    values = [terms[name] for name in names]
    unpacker: Unpacker = unpack
    if values != [f"w[{i}]" for i in range(index)]:
        values[0] = values[0].replace("w[", "(w := _unpack(buffer, offset))[", 1)
        unpacker = _define(
            layer, f"lambda buffer, offset=0: ({', '.join(values)},)", _unpack=unpack
        )
    return unpacker


class _Compiled:
    def packer(self, layer: type[Packet], *names: str) -> Packer:
        return _packer(layer, names)

    def unpacker(self, layer: type[Packet], *names: str) -> Unpacker:
        return _unpacker(layer, names)

    def counter(self, layer: type[Packet], name: str) -> Counter:
        word = _words(layer)[-1]
        last, _, bits, _ = word.fields[-1]
        if last != name:
            raise TypeError(f"{name} is not the last field of {layer.__name__}")
        split = struct.Struct(f">{layer_size(layer) - struct.calcsize(word.format)}s{word.format}")
        pack, unpack, mask, size = split.pack, split.unpack, (1 << bits) - 1, split.size
        cut = lru_cache(64)(lambda count: struct.Struct(f"{size}s" * count).unpack)
        lowest = min(mask, 0xFF)

        def count_up(header: bytes, count: int) -> list[bytes]:
            if ((low := header[-1]) & lowest) + count <= lowest + 1:  # only the last byte changes
                run = bytearray(header) * count
                run[size - 1 :: size] = _BYTES[low : low + count]
                return list(cut(count)(run))
            before, start = unpack(header)
            return [pack(before, start & ~mask | (start + i) & mask) for i in range(count)]

        return count_up


class _ThroughScapy:
    def packer(self, layer: type[Packet], *names: str) -> Packer:
        _check_names(layer, names)
        return lambda *values: layer(**dict(zip(names, values, strict=True))).self_build()

    def unpacker(self, layer: type[Packet], *names: str) -> Unpacker:
        _check_names(layer, names)
        size = layer_size(layer)

        def unpack(buffer: Buffer, offset: int = 0, /) -> tuple[Any, ...]:
            header = bytes(buffer[offset : offset + size])
            if len(header) < size:
                raise struct.error(f"{layer.__name__} needs {size} bytes")
            packet = layer(header)
            values = map(packet.getfieldval, names)
            return tuple(value if isinstance(value, bytes) else int(value) for value in values)

        return unpack

    def counter(self, layer: type[Packet], name: str) -> Counter:
        mask = (1 << field_bits(layer.fields_desc[-1])) - 1

        def count_up(header: bytes, count: int) -> list[bytes]:
            fields = layer(header).fields
            return [
                layer(**{**fields, name: (fields[name] + i) & mask}).self_build()
                for i in range(count)
            ]

        return count_up


FAST: Codec = _Compiled()
SCAPY: Codec = _ThroughScapy()
CODECS = {"fast": FAST, "scapy": SCAPY}
