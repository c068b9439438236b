"""A short cut for the bulk of a RoCEv2 capture: RC packets that are sound and arrive in order.

Such a packet has the addresses and QP of an earlier one. One look-up recognises it, wherever in
the frame its headers lie, and no `Packet` is built for it. Anything else takes the full path.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from wire.analysis.congestion import is_marked
from wire.analysis.ib.queue_pairs import QueuePairs
from wire.analysis.ib.rc import Flow
from wire.analysis.ib.rc.requests import HEAD_SIZE, Request
from wire.analysis.packets.checksums import Integrity
from wire.analysis.packets.mirror_duplicates import MirrorDuplicates
from wire.analysis.packets.packet import BTH_SIZE, CM_LAYERS, Packet
from wire.capture.encapsulation import Carrier
from wire.capture.frame import Frame
from wire.codec.icrc import ICRC_SIZE, RESIDUE, masked_roce
from wire.codec.inet import IPV4_SIZE, IPV6_SIZE, UDP_SIZE
from wire.ib.opcodes import OPCODES, PSN_MASK, RC, SERVICE_MASK
from wire.layers.transport import BTH, HEADER_SIZES

_MAX_ROUTES = 1 << 14
_ACKREQ = 0x80  # in the byte before the PSN
_PAD_SHIFT = 4
_PAD_MASK = 3
# The opcode, SE, M and the pad count; AckReq and the PSN.
_CHANGING_BTH = b"\xff\xf0" + bytes(BTH(pkey=0, ackreq=1, psn=PSN_MASK))[2:]
_CHANGING_UDP = bytes(4) + b"\xff" * 4  # the length and the checksum
# By header size: the length and, for IPv4, the identification and the checksum.
_CHANGING_IP = {
    IPV4_SIZE: bytes.fromhex("0000ffff ffff0000 0000ffff").ljust(IPV4_SIZE, b"\0"),
    IPV6_SIZE: bytes.fromhex("00000000 ffff").ljust(IPV6_SIZE, b"\0"),
}
# By RC opcode: the bytes that follow the BTH and are no payload, and whether it is a response.
_LAYOUTS = {
    opcode: (HEADER_SIZES[opcode] - BTH_SIZE + ICRC_SIZE, info.is_response)
    for opcode, info in OPCODES.items()
    if opcode & SERVICE_MASK == RC
}


class _Shape(NamedTuple):
    """Where a frame's headers lie, from IP to BTH, and masks for them as one number."""

    start: int = 0
    stop: int = 0
    length_at: int = 0  # IP's length field
    length_from: int = 0  # where that length counts from
    steady: int = 0  # the bits that stay from packet to packet
    icrc_mask: int = 0
    icrc_seed: int = 0


class BulkShortcut:
    def __init__(
        self, queue_pairs: QueuePairs, integrity: Integrity, mirror: MirrorDuplicates
    ) -> None:
        self.packets = 0
        self._queue_pairs, self._integrity, self._mirror = queue_pairs, integrity, mirror
        self._requests: dict[int, Flow] = {}  # by the steady bits of their headers
        self._responses: dict[int, Flow] = {}
        self._shape = _Shape()
        self._pairings = 0

    def rest(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        """The frames that it could not deal with. Show `learn` the analysed packet of each."""
        requests, responses, saw = self._requests, self._responses, self._mirror.saw
        integrity, number = self._integrity, int.from_bytes
        start, stop, length_at, length_from, steady, mask, seed = self._shape
        for frame in frames:
            data, taken = frame.data, False
            size = len(data)
            if requests and size >= stop and (opcode := data[stop - BTH_SIZE]) in _LAYOUTS:
                overhead, is_response = _LAYOUTS[opcode]
                head, bth = number(data[start:stop]), stop - BTH_SIZE
                flow = (responses if is_response else requests).get(head & steady)
                end = length_from + (data[length_at] << 8 | data[length_at + 1])
                length = end - stop - overhead - (data[bth + 1] >> _PAD_SHIFT & _PAD_MASK)
                body = data[stop:end]
                if (
                    frame.comment
                    or length < 0
                    or (
                        end <= size
                        and crc32(body, crc32((head | mask).to_bytes(stop - start), seed))
                        != RESIDUE
                    )
                ):
                    flow = None
                psn = head & PSN_MASK
                if flow and is_response:
                    taken = flow.take_response(frame, psn, opcode, length, body)
                elif flow:
                    first_bytes = body[: min(HEAD_SIZE, end - stop - ICRC_SIZE)]
                    request = Request(
                        psn, frame.number, frame.time_ns, opcode, data[bth + 8] & _ACKREQ,
                        length, first_bytes,
                    )  # fmt: skip
                    taken = flow.take_request(request)
                if flow and taken:
                    self.packets += 1
                    if end > size:
                        integrity.unchecked += 1
                    else:
                        integrity.good.add(flow.dst if is_response else flow.src)
                    saw(frame)
                    continue
            yield frame
            start, stop, length_at, length_from, steady, mask, seed = self._shape

    def learn(self, packet: Packet) -> None:
        if packet.kinds[0] in CM_LAYERS or self._pairings != self._queue_pairs.pairings:
            self._clear()  # QP numbers may now mean other flows
        flow, start, stop = packet.flow, packet.network, packet.transport + BTH_SIZE
        if packet.note or packet.carrier is not Carrier.ROCE_V2 or not isinstance(flow, Flow):
            return
        ip_size = packet.transport - UDP_SIZE - start
        if ip_size != (IPV4_SIZE if packet.data[start] >> 4 == 4 else IPV6_SIZE):
            return
        if packet.opcode not in _LAYOUTS or is_marked(packet):
            return
        is_response = _LAYOUTS[packet.opcode][1]
        if is_response and not self._queue_pairs.is_paired(packet, flow):
            return
        routes = self._responses if is_response else self._requests
        if (start, stop) != (self._shape.start, self._shape.stop) or len(routes) >= _MAX_ROUTES:
            self._clear()
            self._shape = _shape(start, ip_size)
        routes[int.from_bytes(packet.data[start:stop]) & self._shape.steady] = flow

    def _clear(self) -> None:
        self._requests.clear()
        self._responses.clear()
        self._pairings = self._queue_pairs.pairings


def _shape(start: int, ip_size: int) -> _Shape:
    changing = _CHANGING_IP[ip_size] + _CHANGING_UDP + _CHANGING_BTH
    size, is_v4 = len(changing), ip_size == IPV4_SIZE
    masked = masked_roce((b"\x45" if is_v4 else b"\x60").ljust(size, b"\0"))
    return _Shape(
        start=start,
        stop=start + size,
        length_at=start + (2 if is_v4 else 4),
        length_from=start if is_v4 else start + IPV6_SIZE,
        steady=int.from_bytes(changing) ^ ((1 << 8 * size) - 1),
        icrc_mask=int.from_bytes(masked[-size:]),
        icrc_seed=crc32(masked[:-size]),
    )
