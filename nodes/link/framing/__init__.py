"""What a fabric tells the link about its datagrams.

A *body* is what a stack sends and receives: on RoCE and InfiniBand, the BTH through the padding.
A *datagram* is the body sealed with the fabric's outer headers and checksums. A *batch* is
datagrams laid end to end, `stride` bytes apart, of which only the last may be shorter.
"""

from collections.abc import Sequence
from typing import Protocol

from scapy.packet import Packet

from nodes.base.events import DropReason
from nodes.base.path import Path
from nodes.link.framing.arrival import Arrival as Arrival
from wire.buffer import Buffer
from wire.codec.inet import Envelope
from wire.kinds import Summary


class Refused(Exception):
    """A datagram fails a check. It is counted as `drop_REASON`."""

    def __init__(self, reason: DropReason, why: str) -> None:
        super().__init__(why)
        self.reason: DropReason = reason


class Framing(Protocol):
    udp_port: int
    linktype: int

    def overhead(self, path: Path) -> int:
        """How much longer a datagram is than its body."""

    def is_group(self, address: str) -> bool:
        """Whether a path with this address leads to a multicast group."""

    def seal(self, path: Path, headers: Sequence[bytes], payloads: Sequence[Buffer]) -> bytes:
        """One batch of the bodies `header + payload`. They get the IPv4 IDs 0, 1, 2, ..."""

    def open(self, source: str, envelope: Envelope, batch: memoryview, stride: int) -> Arrival:
        """Raises Refused unless all is well; the link then tries each datagram alone."""

    def frames(
        self,
        source: str,
        destination: str,
        envelope: Envelope,
        ident: int,
        datagrams: Sequence[Buffer],
        time_ns: int,
    ) -> Sequence[bytes]:
        """What stands before each datagram of a batch in a capture."""

    def describe(self, source: str, destination: str, body: Buffer) -> Summary:
        """Sees every body, once and in order, if a rule names a kind; otherwise only some."""

    def corrupt(self, datagram: bytes, pattern: str, bit: int) -> bytes:
        """Flips one bit, for a rule that matched by `pattern`. `bit` is any large number."""

    def dissect(self, body: bytes) -> Packet:
        """The body as scapy layers, for a hook."""

    def assemble(self, packet: Packet) -> bytes:
        """The body of a packet that a hook may have changed, with its checksums made good."""


class Receiver(Protocol):
    def receive(self, path: Path, data: memoryview, size: int, stride: int) -> None:
        """Takes the bodies `data[i * stride :][:size]`, which are valid only during the call."""

    def end_of_burst(self) -> None:
        """Nothing more is waiting for now: time to acknowledge."""


def flip(datagram: bytes, start: int, stop: int, bit: int) -> bytes:
    """Flips one of the bits of `datagram[start:stop]`."""
    offset, shift = divmod(bit % (8 * (stop - start)), 8)
    changed = bytearray(datagram)
    changed[start + offset] ^= 1 << shift
    return bytes(changed)


def split(batch: memoryview, stride: int) -> list[memoryview]:
    """The datagrams of a batch."""
    return [batch[start : start + stride] for start in range(0, len(batch), stride)]
