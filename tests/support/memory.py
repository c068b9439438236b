"""Memory that is not a buffer, as another process's is."""

from nodes.verbs.memory import MemoryFault
from nodes.verbs.memory.backing import Memory


class Foreign(Memory):
    """Notes each copy, and fails those that reach `unmapped_from` or beyond."""

    def __init__(self, data, unmapped_from=None):
        self.data = bytearray(data)
        self.length = len(self.data)
        self.unmapped_from = self.length if unmapped_from is None else unmapped_from
        self.copies = []

    def _copy(self, way, offset, length):
        self.copies.append((way, offset, length))
        if offset + length > self.unmapped_from:
            raise MemoryFault(f"nothing is mapped at {self.unmapped_from}")
        return slice(offset, offset + length)

    def read(self, offset, length):
        return bytes(self.data[self._copy("read", offset, length)])

    def write(self, offset, data):
        self.data[self._copy("write", offset, len(data))] = data
