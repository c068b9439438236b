"""iWARP straight on Ethernet. The stack still speaks VXLAN, whose header is swapped here."""

from collections.abc import Sequence

from nodes.base.path import Path
from nodes.link.ethernet.interface import Interface
from nodes.link.framing import Arrival
from nodes.link.framing.shared import WholeFrames
from nodes.link.framing.vxlan import IwarpFraming
from wire.buffer import Buffer
from wire.codec.compiler import FAST
from wire.codec.ethernet import build_frame, read_internet, read_link
from wire.codec.inet import PROTOCOL_TCP, Envelope
from wire.iwarp.segment import IP_AT, VXLAN_SIZE, link_header


class IwarpFrames(WholeFrames, IwarpFraming):
    def __init__(self, interface: Interface, vni: int) -> None:
        super().__init__()
        self._interface = interface
        self._vni = vni
        interface.wanted = lambda frame, internet: internet.protocol == PROTOCOL_TCP

    def seal(self, path: Path, headers: Sequence[bytes], payloads: Sequence[Buffer]) -> bytes:
        inner = (headers[0] + payloads[0])[VXLAN_SIZE:]
        tags = self._interface.tags_for(path.address)
        return build_frame(inner[:6], inner[6:12], tags, int.from_bytes(inner[12:14]), inner[14:])

    def _body(self, frame: Buffer) -> tuple[bytes, slice]:
        """The frame as the stack takes it, and where in the frame its payload lies."""
        link = read_link(frame)
        internet = read_internet(frame, link)
        payload = slice(link.start, internet.end if internet else len(frame))
        header = link_header(self._vni, link.source, link.destination, link.ethertype, FAST)
        return header + frame[payload], payload

    def open(self, source: str, envelope: Envelope, batch: memoryview, stride: int) -> Arrival:
        body, _ = self._body(batch)
        return Arrival(Path(source), memoryview(body), len(body), 0)

    def corrupt(self, datagram: bytes, pattern: str, bit: int) -> bytes:
        body, payload = self._body(datagram)
        damaged = super().corrupt(body, pattern, bit)[IP_AT:]
        return datagram[: payload.start] + damaged + datagram[payload.stop :]
