"""C structures, written as a line of `name:type` pairs."""

import ctypes
import re
from typing import Any

_TYPES: dict[str, Any] = {
    "u8": ctypes.c_uint8,
    "u16": ctypes.c_uint16,
    "u32": ctypes.c_uint32,
    "u64": ctypes.c_uint64,
    "s32": ctypes.c_int32,
}


class Layout(ctypes.Structure):
    """Takes its fields as keywords, and bytes for an array of u8. `bytes()` packs it."""

    __slots__ = ()  # or ctypes would take a misspelt name


class _Array:
    """Stands before ctypes' own descriptor of such a field, which takes no bytes."""

    def __init__(self, field: Any) -> None:
        self._field = field

    def __get__(self, owner: Any, kind: object = None) -> Any:
        return self._field.__get__(owner, kind)

    def __set__(self, owner: Any, value: bytes) -> None:
        memoryview(self._field.__get__(owner)).cast("B")[: len(value)] = value


def layout(fields: str, **nested: Any) -> Any:
    """`a,b:u32` gives two fields one type, and `gid:u8[16]` is an array."""
    made = []
    for names, kind, count in re.findall(r"([\w,]+):(\w+)(?:\[(\d+)\])?", fields):
        element = (_TYPES | nested)[kind]
        made += [(name, element * int(count) if count else element) for name in names.split(",")]
    struct = type("Struct", (Layout,), {"_fields_": made, "__slots__": ()})
    for name, element in made:
        if issubclass(element, ctypes.Array):
            setattr(struct, name, _Array(getattr(struct, name)))
    return struct


def parse(kind: Any, data: bytes) -> Any:
    """What `data` lacks is zero, since newer libraries only ever add fields at the end."""
    return kind.from_buffer_copy(data.ljust(ctypes.sizeof(kind), b"\0"))


def swap(value: int, size: int) -> int:
    """To or from network byte order."""
    return int.from_bytes(value.to_bytes(size), "little")
