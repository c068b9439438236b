"""A checked batch. The bodies are `data[i * stride :][:size]`."""

from nodes.base.path import Path


class Arrival:
    __slots__ = ("data", "ident", "path", "size")

    def __init__(self, path: Path, data: memoryview, size: int, ident: int) -> None:
        self.path = path
        self.data = data
        self.size = size
        self.ident = ident  # of the first datagram's IPv4 header, as far as it is known
