"""Writes captures packet by packet, to show the analysis what no recording holds."""

import io
import struct

from scapy.utils import RawPcapReader

from tests.support.tools import LINUX_CAPTURES
from wire.analysis import explain
from wire.codec.checksum import checksum
from wire.codec.compiler import FAST
from wire.codec.icrc import roce_icrc
from wire.codec.inet import (
    DONT_FRAGMENT,
    PROTOCOL_TCP,
    ROCE_PORT,
    Envelope,
    ethernet_header,
    ip_header,
    packed,
    udp_headers,
)
from wire.ib.opcodes import ACK_NO_CREDITS, GSI_QKEY, PSN_MASK, UD, Op
from wire.iwarp.fpdu import Framer
from wire.iwarp.rdmap import QUEUE_OF, READ_REQUEST_SIZE, TAGGED_OPCODES
from wire.iwarp.startup import StartupFrame
from wire.layers import cm
from wire.layers.iwarp import DDPTagged, DDPUntagged, RdmapOpcode
from wire.layers.mad import MAD
from wire.layers.overlay import ACK, SYN, TCPHeader
from wire.layers.transport import AETH, BTH, DETH, RETH

US, MS, SECOND = 10**3, 10**6, 10**9
EPOCH = 1_700_000_000 * SECOND
CLIENT, SERVER = "10.0.0.1", "10.0.0.2"
CLIENT_QP, SERVER_QP = 0x11, 0x22

_bth = FAST.packer(BTH, "opcode", "dqpn", "ackreq", "psn")
_aeth = FAST.packer(AETH, "syndrome", "msn")
_reth = FAST.packer(RETH, "va", "rkey", "length")
_tcp = FAST.packer(TCPHeader, "sport", "dport", "seq", "ack", "flags", "window", "chksum")


def pcap(records, linktype=1, order="<", nanoseconds=True, snap=1 << 18):
    """The bytes of a pcap file of (time_ns, frame) pairs."""
    magic, tick = (0xA1B23C4D, 1) if nanoseconds else (0xA1B2C3D4, 1000)
    parts = [struct.pack(order + "IHHiIII", magic, 2, 4, 0, 0, snap, linktype)]
    for time_ns, frame in records:
        times = time_ns // SECOND, time_ns % SECOND // tick
        parts += struct.pack(order + "IIII", *times, len(frame[:snap]), len(frame)), frame[:snap]
    return b"".join(parts)


def recording(name):
    """One of our recordings of Linux as (time_ns, frame) pairs, read by scapy."""
    with RawPcapReader(str(LINUX_CAPTURES / f"{name}.pcap")) as reader:
        return [(meta.sec * SECOND + meta.usec * US, frame) for frame, meta in reader]


def explained(records, **selection):
    return explain(io.BytesIO(pcap(records)), **selection)


def verdicts(report):
    return {(finding.code, finding.severity) for finding in report.findings}


def only(report, code):
    (finding,) = report.find(code)
    return finding


def flipped(frame, at, bits=1):
    damaged = bytearray(frame)
    damaged[at] ^= bits
    return bytes(damaged)


class Tap:
    """A capture point. Each packet comes `after` the one before."""

    def __init__(self):
        self.records = []
        self.now = EPOCH

    def add(self, frame, after=10 * US):
        self.now += after
        self.records.append((self.now, frame))

    def report(self, **selection):
        return explained(self.records, **selection)

    def change_last(self, at, bits=1):
        self.records[-1] = self.now, flipped(self.records[-1][1], at, bits)

    def roce(self, src, dst, opcode, qp, psn, body=b"", *, ackreq=1, after=10 * US):
        transport = _bth(opcode, qp, ackreq, psn & PSN_MASK) + body
        front = udp_headers(src, dst, ROCE_PORT, len(transport) + 4, envelope=Envelope(sport=49152))
        packet = front + transport
        self.add(ethernet_header(src, dst) + packet + roce_icrc(packet), after)

    def pause(self, quanta=0xFFFF, priority=3, after=10 * US):
        times = [quanta * (n == priority) for n in range(8)]
        body = struct.pack("!HH8H", 0x0101, 1 << priority, *times)
        self.add(bytes.fromhex("0180c2000001 0200000000aa 8808") + body + bytes(26), after)


class Rc:
    """One RoCE connection, on which the client makes the requests."""

    def __init__(self, tap=None, client=CLIENT, server=SERVER, qps=(CLIENT_QP, SERVER_QP)):
        self.tap, self.hosts, self.qps = tap or Tap(), (client, server), qps

    def mad(self, side, message, after=MS):
        header = bytes(DETH(qkey=GSI_QKEY, sqpn=1)) + bytes(MAD(attr_id=message.attr_id, tid=7))
        src, dst, psn = self.hosts[side], self.hosts[1 - side], len(self.tap.records)
        self.tap.roce(src, dst, UD | Op.SEND_ONLY, 1, psn, header + bytes(message), after=after)

    def ids(self, side):
        return {"local_comm_id": self.qps[side], "remote_comm_id": self.qps[1 - side]}

    def req(self, after=MS, **fields):
        usual = {"retry_count": 3, "primary_ack_timeout": 14, "path_mtu": 1, "max_cm_retries": 3}
        qp, service = self.qps[0], cm.PortSpace.TCP << 16 | 7174
        request = cm.REQ(local_comm_id=qp, local_qpn=qp, service_id=service, **usual | fields)
        self.mad(0, request, after)

    def rep(self, after=MS, psn=0, rnr_retry=7):
        fields = {"local_qpn": self.qps[1], "starting_psn": psn, "rnr_retry_count": rnr_retry}
        self.mad(1, cm.REP(**self.ids(1), **fields), after)

    def connect(self, psn=0, rnr_retry=7, **fields):
        """With an MTU of 256 and an ack timeout of 67 ms."""
        self.req(**fields)
        self.rep(psn=psn, rnr_retry=rnr_retry)
        self.mad(0, cm.RTU(**self.ids(0)))
        return self

    def disconnect(self, after=MS):
        self.mad(0, cm.DREQ(**self.ids(0), remote_qpn=self.qps[1]), after)
        self.mad(1, cm.DREP(**self.ids(1)))

    def send(self, *psns, opcode=Op.SEND_ONLY, body=bytes(256), after=10 * US):
        for index, psn in enumerate(psns):
            gap = 10 * US if index else after
            self.tap.roce(*self.hosts, opcode, self.qps[1], psn, body, after=gap)

    def read(self, psn, length, after=10 * US, va=0x1000):
        self.send(psn, opcode=Op.READ_REQUEST, body=_reth(va, 5, length), after=after)

    def write(self, psn, length=64, after=10 * US, va=0x1000):
        self.send(psn, opcode=Op.WRITE_ONLY, body=_reth(va, 5, length) + bytes(length), after=after)

    def ack(self, psn, syndrome=ACK_NO_CREDITS, after=10 * US, msn=0):
        body = _aeth(syndrome, msn)
        self.tap.roce(*self.hosts[::-1], Op.ACK, self.qps[0], psn, body, after=after)

    def respond(self, first, last, skip=(), mtu=256):
        for psn in sorted(set(range(first, last + 1)) - set(skip)):
            opcode = {
                (True, True): Op.READ_RESPONSE_ONLY,
                (True, False): Op.READ_RESPONSE_FIRST,
                (False, True): Op.READ_RESPONSE_LAST,
                (False, False): Op.READ_RESPONSE_MIDDLE,
            }[psn == first, psn == last]
            body = (_aeth(ACK_NO_CREDITS, 0) if psn in (first, last) else b"") + bytes(mtu)
            self.tap.roce(*self.hosts[::-1], opcode, self.qps[0], psn, body)

    def report(self, **selection):
        return self.tap.report(**selection)


class Iwarp:
    """One connection on plain TCP. Side 0 is the client. Its sequence numbers wrap."""

    def __init__(self, tap=None, port=4210):
        self.tap, self.hosts, self.ports = tap or Tap(), (CLIENT, SERVER), (40000, port)
        self.next = [0xFFFFFFF0, 5000]

    def segment(self, side, data=b"", flags=ACK, *, seq=None, ack=None, window=999, after=200 * US):
        """Gives the segment's sequence number."""
        src, dst = self.hosts[side], self.hosts[1 - side]
        if seq is None:
            seq = self.next[side]
            self.next[side] += len(data) + bool(flags & SYN)
        numbers = (n % 2**32 for n in (seq, self.next[1 - side] if ack is None else ack))
        fields = self.ports[side], self.ports[1 - side], *numbers, flags, window
        pseudo = packed(src) + packed(dst) + (PROTOCOL_TCP + 20 + len(data)).to_bytes(4)
        tcp = _tcp(*fields, checksum(pseudo + _tcp(*fields, 0) + data)) + data
        ip = ip_header(src, dst, PROTOCOL_TCP, len(tcp), DONT_FRAGMENT)
        self.tap.add(ethernet_header(src, dst) + ip + tcp, after)
        return seq

    def handshake(self):
        self.segment(0, flags=SYN)
        self.segment(1, flags=SYN | ACK)
        self.segment(0)

    def connect(self, crc=True, markers=False, enhanced=(None, None)):
        self.handshake()
        for side, extra in enumerate(enhanced):
            frame = StartupFrame(bool(side), 2 if extra else 1, markers, crc, enhanced=extra)
            self.segment(side, bytes(frame))
        self.framers = [Framer(crc=crc, markers=markers) for _ in range(2)]
        return self

    def fpdu(self, side=0, size=100):
        return self.framers[side].frame(_SEND, b"\x55" * size)

    def message(self, side, opcode, size=0, last=1, **options):
        """One RDMAP segment in a TCP segment of its own."""
        if opcode in TAGGED_OPCODES:
            header = DDPTagged(opcode=opcode, last=last)
        else:
            header = DDPUntagged(opcode=opcode, last=last, qn=QUEUE_OF[opcode])
        size = READ_REQUEST_SIZE if opcode == RdmapOpcode.READ_REQUEST else size
        return self.segment(side, self.framers[side].frame(bytes(header), bytes(size)), **options)

    def report(self, **selection):
        return self.tap.report(**selection)


_SEND = bytes(DDPUntagged())
