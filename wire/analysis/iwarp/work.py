"""The RDMAP messages of one direction, as far as they show work left undone."""

from collections import deque
from typing import NamedTuple

from wire.layers.iwarp import RdmapOpcode

_READ_REQUEST = int(RdmapOpcode.READ_REQUEST)
_READ_RESPONSE = int(RdmapOpcode.READ_RESPONSE)
_MAX_READS = 1024


class Message(NamedTuple):
    opcode: int
    frame: int
    time_ns: int


class Work:
    """Reads are answered in order, so it is enough to count both."""

    def __init__(self) -> None:
        self.peer: Work = self
        self.unfinished: Message | None = None  # its last segment has not come
        self.reads_answered = 0  # by the peer
        self._reads: deque[Message] = deque(maxlen=_MAX_READS)
        self._reads_sent = 0

    def segment(self, opcode: int, last: int, frame: int, time_ns: int) -> None:
        if not last:
            self.unfinished = self.unfinished or Message(opcode, frame, time_ns)
            return
        if self.unfinished and self.unfinished.opcode == opcode:
            self.unfinished = None
        if opcode == _READ_REQUEST:
            self._reads.append(Message(opcode, frame, time_ns))
            self._reads_sent += 1
        elif opcode == _READ_RESPONSE:
            self.peer.reads_answered += 1

    def lose_track(self) -> None:
        """Some segments went unread, and they may have answered every Read so far."""
        self.unfinished = None
        self.peer.reads_answered = max(self.peer.reads_answered, self.peer._reads_sent)

    def unanswered_reads(self) -> list[Message]:
        waiting = self._reads_sent - self.reads_answered
        return list(self._reads)[-waiting:] if waiting > 0 else []
