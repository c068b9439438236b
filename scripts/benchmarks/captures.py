"""Writes long captures of four kinds of traffic."""

import random
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import NamedTuple

from scripts.benchmarks.explaining import CAPTURE, frames_for
from scripts.benchmarks.workloads import Figures
from wire.capture.writer import LINKTYPE_ETHERNET, file_header, packet_block
from wire.codec.checksum import checksum
from wire.codec.compiler import FAST
from wire.codec.icrc import ICRC_SIZE, roce_icrc
from wire.codec.inet import (
    DONT_FRAGMENT,
    PROTOCOL_TCP,
    ROCE_PORT,
    Envelope,
    ethernet_header,
    ip_header,
    udp_headers,
)
from wire.ib.opcodes import PSN_MASK, Op
from wire.iwarp.fpdu import Framer, mulpdu
from wire.iwarp.rdmap import TAGGED_SIZE
from wire.iwarp.startup import StartupFrame
from wire.layers.iwarp import DDPTagged, DDPUntagged
from wire.layers.overlay import ACK, SYN, TCPHeader
from wire.layers.transport import AETH, BTH, RETH

MTU = 1024
MESSAGE = 64 * 1024
ACK_EVERY = 16
QPS = 8
MSS = 1460
CLIENT, SERVER = "10.0.0.1", "10.0.0.2"

bth = FAST.packer(BTH, "opcode", "dqpn", "ackreq", "psn")
reth = FAST.packer(RETH, "va", "rkey", "length")
aeth = FAST.packer(AETH, "msn")
tcp = FAST.packer(TCPHeader, "sport", "dport", "seq", "ack", "flags", "window", "chksum")
tagged = FAST.packer(DDPTagged, "last", "to")
untagged = FAST.packer(DDPUntagged, "msn")


def frame(src: str, dst: str, transport: bytes) -> bytes:
    front = udp_headers(
        src, dst, ROCE_PORT, len(transport) + ICRC_SIZE, envelope=Envelope(sport=49152)
    )
    packet = front + transport
    return ethernet_header(src, dst) + packet + roce_icrc(packet)


def bulk() -> Iterator[bytes]:
    """64 KiB WRITEs without end. The PSN soon wraps."""
    packets, payload = MESSAGE // MTU, b"\x55" * MTU
    for index in count():
        psn, place = (index - 5000) & PSN_MASK, index % packets
        opcode = {0: Op.WRITE_FIRST, packets - 1: Op.WRITE_LAST}.get(place, Op.WRITE_MIDDLE)
        ackreq = index % ACK_EVERY == ACK_EVERY - 1
        body = payload if place else reth(0x10000, 5, MESSAGE) + payload
        yield frame(CLIENT, SERVER, bth(opcode, 0x22, ackreq, psn) + body)
        if ackreq:
            yield frame(SERVER, CLIENT, bth(Op.ACK, 0x11, 0, psn) + aeth(0))


def messages() -> Iterator[bytes]:
    """One-packet SENDs, WRITEs and READs of up to 256 bytes on several QPs, each answered."""
    draw, sent = random.Random(1), [0] * QPS
    while True:
        qp, size = draw.randrange(QPS), 4 * draw.randint(1, 64)
        psn, payload, target = (qp << 21) + sent[qp] & PSN_MASK, b"\x55" * size, reth(8, 5, size)
        sent[qp] += 1
        opcode, body, answer, data = draw.choice([
            (Op.SEND_ONLY, payload, Op.ACK, b""),
            (Op.WRITE_ONLY, target + payload, Op.ACK, b""),
            (Op.READ_REQUEST, target, Op.READ_RESPONSE_ONLY, payload),
        ])  # fmt: skip
        yield frame(CLIENT, SERVER, bth(opcode, 0x200 + qp, 1, psn) + body)
        yield frame(
            SERVER, CLIENT, bth(answer, 0x100 + qp, 0, psn) + aeth(sent[qp] & PSN_MASK) + data
        )


class Stream:
    """An iWARP connection with CRCs. Side 0 is the client."""

    def __init__(self) -> None:
        self.next = [1000, 0xFFFF0000]
        self.framers = [Framer(crc=True, markers=False) for _ in range(2)]

    def segment(self, side: int, data: bytes = b"", flags: int = ACK) -> bytes:
        (src, sport), (dst, dport) = [(CLIENT, 40000), (SERVER, 7174)][:: -1 if side else 1]
        fields = sport, dport, self.next[side], self.next[1 - side], flags, 0xFFFF
        self.next[side] = self.next[side] + (1 if flags & SYN else len(data)) & 0xFFFFFFFF
        size = TCPHeader.size() + len(data)
        ip = ip_header(src, dst, PROTOCOL_TCP, size, DONT_FRAGMENT)
        total = checksum(ip[-8:] + tcp(*fields, 0) + data, PROTOCOL_TCP + size)
        return ethernet_header(src, dst) + ip + tcp(*fields, total) + data

    def connect(self) -> Iterator[bytes]:
        yield from (self.segment(0, flags=SYN), self.segment(1, flags=SYN | ACK), self.segment(0))
        for side in (0, 1):
            yield self.segment(side, bytes(StartupFrame(reply=side == 1, crc=True)))


def iwarp_bulk() -> Iterator[bytes]:
    """64 KiB Writes with one FPDU in each segment, and an ACK for every second segment."""
    stream, room = Stream(), mulpdu(MSS, False) - TAGGED_SIZE
    yield from stream.connect()
    while True:
        for index, at in enumerate(range(0, MESSAGE, room)):
            header, payload = tagged(at + room >= MESSAGE, at), b"\x55" * min(room, MESSAGE - at)
            yield stream.segment(0, stream.framers[0].frame(header, payload))
            if index % 2:
                yield stream.segment(1)


def iwarp_messages() -> Iterator[bytes]:
    """A ping-pong of Sends of up to 256 bytes."""
    stream, draw = Stream(), random.Random(1)
    yield from stream.connect()
    for msn in count(1):
        for side in (0, 1):
            payload = b"\x55" * draw.randint(1, 256)
            yield stream.segment(side, stream.framers[side].frame(untagged(msn), payload))


class Traffic(NamedTuple):
    frames: Callable[[], Iterator[bytes]]
    field: str  # that tshark prints
    share: float  # of the frames that have this field, at least


TRAFFIC = {
    "bulk": Traffic(bulk, "infiniband.bth.psn", 1),
    "messages": Traffic(messages, "infiniband.bth.psn", 1),
    "iwarp-bulk": Traffic(iwarp_bulk, "iwarp_rdma.opcode", 0.6),
    "iwarp-messages": Traffic(iwarp_messages, "iwarp_rdma.opcode", 0.99),
}


def write(traffic: str, seconds: float) -> Figures:
    with open(CAPTURE, "wb") as out:
        out.write(file_header(LINKTYPE_ETHERNET, "bench"))
        for number, data in enumerate(islice(TRAFFIC[traffic].frames(), frames_for(seconds))):
            out.write(packet_block(1_700_000_000 * 10**9 + 1000 * number, data))
    return {}
