"""Packets' headers as bytes, and the layouts by which the page reads their fields."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from scapy.fields import XBitField, XByteField, XIntField, XLongField, XShortField
from scapy.packet import Packet as ScapyLayer

from wire.analysis import formatting as fmt
from wire.analysis.packets.headers import header_size, read_header
from wire.analysis.packets.packet import CM_LAYERS, LRH_SIZE, Packet, Segment
from wire.capture.encapsulation import Carrier
from wire.codec.icrc import ICRC_SIZE
from wire.ib.opcodes import (
    ACK_NO_CREDITS,
    GSI_QPN,
    OPCODES,
    RNR_DELAY_US,
    SYNDROME_RNR,
    Nak,
)
from wire.iwarp.classify import guess_kinds
from wire.iwarp.fpdu import LENGTH_SIZE, MARKER_SIZE
from wire.iwarp.rdmap import TAGGED_OPCODES, read_control
from wire.iwarp.reassembly import SEQ_MASK
from wire.layers import iwarp
from wire.layers.base import field_bits
from wire.layers.mad import MAD
from wire.layers.overlay import TCPHeader
from wire.layers.transport import AETH, BTH, EXTENDED_HEADERS, GRH, LRH

_Placed = tuple[type[ScapyLayer], int]

_HEXADECIMAL = (XBitField, XByteField, XShortField, XIntField, XLongField)
_PADDING = ("resv", "reserved", "alternate", "eecn")  # shown only when not zero
_PREVIEW = 32
_FPDU_HEAD = 64  # bytes that hold the longest headers, and a marker
_MOST_FPDUS = 8  # of one segment
_REMEMBERED_FPDUS = 4096
_CONTINUED = " (of an FPDU that began in an earlier segment)"
_TCP_FLAGS = ("FIN", "SYN", "RST", "PSH", "ACK", "URG", "ECE", "CWR")
_MEANINGS: dict[tuple[type[ScapyLayer], str], dict[int, str]] = {
    (AETH, "syndrome"): {
        **{code: f"ACK, credit code {code}" for code in range(ACK_NO_CREDITS)},
        ACK_NO_CREDITS: "ACK, no credit count",
        **{
            SYNDROME_RNR | timer: f"RNR NAK, timer {timer}: wait {fmt.duration(1000 * us)}"
            for timer, us in enumerate(RNR_DELAY_US)
        },
        **{nak.value: f"NAK {nak.name.lower().replace('_', ' ')}" for nak in Nak},
    },
    (TCPHeader, "flags"): {
        flags: " ".join(name for bit, name in enumerate(_TCP_FLAGS) if flags >> bit & 1)
        for flags in range(1, 1 << len(_TCP_FLAGS))
    },
}


class _Layout(NamedTuple):
    """What is kept of a packet: its headers, the start of its payload, and its ICRC."""

    layers: tuple[tuple[str, int, int, str], ...]  # each one's name, start, end and a remark
    headers: int
    preview: int
    more: bool  # the payload goes on after the preview
    icrc: int


class Headers:
    """Fields cost far more as text than as bytes, so the page decodes them when asked."""

    def __init__(self) -> None:
        self.octets = bytearray()
        self._layouts: dict[_Layout, int] = {}
        self._layers: dict[str, type[ScapyLayer]] = {}
        self._known: dict[object, tuple[int, int, int, int]] = {}
        self._unfinished: dict[object, bytes] = {}  # the head of the last FPDU of each segment

    def add(self, packet: Packet, preview: bool) -> int:
        """Gives the index of the packet's layout."""
        data = packet.data[: packet.end or None]
        if packet.segment:
            return self._add_segment(packet, packet.segment, data, preview)
        # Outside TCP, packets of one kind and size are laid out alike.
        key = (
            packet.kinds, packet.opcode, packet.qp in (0, GSI_QPN), packet.carrier,
            packet.network, packet.transport, packet.end, len(data), preview,
        )  # fmt: skip
        if (known := self._known.get(key)) is None:
            known = self._known[key] = self._lay_out(packet, len(data), preview)
        index, start, stop, icrc = known
        self.octets += data[start:stop] + data[len(data) - icrc :]
        return index

    def _lay_out(self, packet: Packet, size: int, preview: bool) -> tuple[int, int, int, int]:
        placed = list(_ib_layers(packet))
        start = end = packet.network
        if placed:
            start, end = placed[0][1], placed[-1][1] + header_size(placed[-1][0])
        start, end = min(start, size), min(end, size)
        trailer = 0 if packet.psn is None else ICRC_SIZE
        payload = max((packet.end or size) - trailer - end, 0)
        shown = min(payload, size - end, _PREVIEW) if preview else 0
        icrc = trailer if packet.end == size else 0
        layers = tuple((self._name(layer), at - start, end - start, "") for layer, at in placed)
        layout = _Layout(layers, end - start, shown, shown < payload, icrc)
        return self._index(layout), start, end + shown, icrc

    def _add_segment(self, packet: Packet, segment: Segment, data: bytes, preview: bool) -> int:
        """Keeps the TCP header, and the headers of each MPA frame that the segment overlaps."""
        kept, payload = data[packet.transport : segment.start], data[segment.start :]
        layers, body = [(self._name(TCPHeader), 0, len(kept), "")], None
        for offset, head, row in self._frames(packet, segment, payload):
            size, start = sum(map(header_size, row)), len(kept)
            kept += head[:size]
            for layer, at in _in_a_row(start, row):
                remark = _CONTINUED if offset < 0 and at == start else ""
                layers.append((self._name(layer), at, len(kept), remark))
            body = max(offset + size, 0) if body is None else body
        body = body or 0
        shown = payload[body : body + _PREVIEW] if preview else b""
        self.octets += kept + shown
        more = len(shown) < packet.length - body
        return self._index(_Layout(tuple(layers), len(kept), len(shown), more, 0))

    def _frames(
        self, packet: Packet, segment: Segment, payload: bytes
    ) -> Iterator[tuple[int, bytes, list[type[ScapyLayer]]]]:
        """Where each starts in the payload, its first bytes, and its layers."""
        if payload.startswith((iwarp.REQUEST_KEY, iwarp.REPLY_KEY)):
            enhanced = read_header(iwarp.MPAStartup, payload).get("enhanced", 0)
            yield 0, payload, [iwarp.MPAStartup, *([iwarp.MPAEnhanced] if enhanced else [])]
            return
        fpdus = segment.frames.fpdus(segment.seq, len(payload)) if segment.frames else []
        marked = payload.startswith(bytes(MARKER_SIZE))
        if not fpdus and payload and guess_kinds(payload, 0, marked, packet.length):
            fpdus = [(0, 0 if marked else None)]
        for index, (offset, marker) in enumerate(fpdus if payload else ()):
            key = packet.src, segment.sport, segment.dport, segment.seq + offset & SEQ_MASK
            head = payload[max(offset, 0) : max(offset + _FPDU_HEAD, 0)]
            if offset < 0:
                before = self._unfinished.get(key, b"")[:-offset]
                head = before + head if len(before) == min(-offset, _FPDU_HEAD) else before
            if index == len(fpdus) - 1 and head:
                self._unfinished[key] = head
                if len(self._unfinished) > _REMEMBERED_FPDUS:
                    del self._unfinished[next(iter(self._unfinished))]
            if marker:  # it lies among the headers, or after them
                head = head[:marker] + head[marker + MARKER_SIZE :]
            if index < _MOST_FPDUS and head:
                yield offset, head, _fpdu_layers(head, marker == 0)

    def _name(self, layer: type[ScapyLayer]) -> str:
        self._layers[layer.__name__] = layer
        return layer.__name__

    def _index(self, layout: _Layout) -> int:
        return self._layouts.setdefault(layout, len(self._layouts))

    def tables(self) -> dict[str, Any]:
        return {
            "layouts": [layout._asdict() for layout in self._layouts],
            "layers": {
                name: [_describe(layer, field) for field in layer.fields_desc]
                for name, layer in self._layers.items()
            },
        }


def _describe(layer: type[ScapyLayer], field: Any) -> dict[str, Any]:
    if isinstance(field.default, bytes):
        form = "gid" if field.name.endswith("gid") else "text"
    else:
        form = "hex" if isinstance(field, _HEXADECIMAL) else "decimal"
    return {
        "name": field.name,
        "bits": field_bits(field),
        "form": form,
        "meanings": _MEANINGS.get((layer, field.name)) or dict(getattr(field, "i2s", None) or {}),
        "padding": any(part in field.name for part in _PADDING),
    }


def _in_a_row(at: int, layers: list[type[ScapyLayer]]) -> Iterator[_Placed]:
    for layer in layers:
        yield layer, at
        at += header_size(layer)


def _ib_layers(packet: Packet) -> Iterator[_Placed]:
    if packet.psn is None:
        return
    layers: list[type[ScapyLayer]] = []
    if packet.carrier is Carrier.INFINIBAND:
        layers = [LRH] if packet.transport == packet.network + LRH_SIZE else [LRH, GRH]
    elif packet.carrier is Carrier.ROCE_V1:
        layers = [GRH]
    start = packet.network if layers else packet.transport
    names = OPCODES[packet.opcode].headers if packet.opcode in OPCODES else ()
    layers += [BTH, *(EXTENDED_HEADERS[name] for name in names)]
    if "DETH" in names and packet.qp in (0, GSI_QPN):
        layers.append(MAD)
    if packet.kinds[0] in CM_LAYERS:
        layers.append(CM_LAYERS[packet.kinds[0]])
    yield from _in_a_row(start, layers)


def _fpdu_layers(head: bytes, marked: bool) -> list[type[ScapyLayer]]:
    layers: list[type[ScapyLayer]] = [iwarp.MPAMarker] if marked else []
    layers.append(iwarp.MPAHeader)
    if control := read_control(head[LENGTH_SIZE + (MARKER_SIZE if marked else 0) :]):
        layers.append(iwarp.DDPTagged if control.opcode in TAGGED_OPCODES else iwarp.DDPUntagged)
        if control.opcode == iwarp.RdmapOpcode.READ_REQUEST:
            layers.append(iwarp.RDMAPReadRequest)
        elif control.opcode == iwarp.RdmapOpcode.TERMINATE:
            layers.append(iwarp.RDMAPTerminate)
    return layers
