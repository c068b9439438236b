"""DDP segments and the RDMAP messages in them, decoded from ULPDUs."""

from typing import NamedTuple

from wire.buffer import Buffer
from wire.codec.compiler import FAST, Codec
from wire.iwarp.terminate import Cause, StreamError, describe
from wire.layers.iwarp import (
    DDP_VERSION,
    RDMAP_VERSION,
    DDPTagged,
    DDPUntagged,
    RdmapOpcode,
    RDMAPReadRequest,
    RDMAPTerminate,
)

CONTROL_SIZE = 2  # DDP's and RDMAP's control bytes, which no marker parts from MPA's length
TAGGED_SIZE = DDPTagged.size()
UNTAGGED_SIZE = DDPUntagged.size()
READ_REQUEST_SIZE = RDMAPReadRequest.size()
READ_REQUEST_FIELDS = tuple(field.name for field in RDMAPReadRequest.fields_desc)
TERMINATE_SIZE = RDMAPTerminate.size()
SEND_QUEUE, READ_QUEUE, TERMINATE_QUEUE = range(3)

TAGGED_OPCODES = frozenset({RdmapOpcode.WRITE, RdmapOpcode.READ_RESPONSE})
QUEUE_OF = {
    RdmapOpcode.SEND: SEND_QUEUE,
    RdmapOpcode.SEND_INV: SEND_QUEUE,
    RdmapOpcode.SEND_SE: SEND_QUEUE,
    RdmapOpcode.SEND_SE_INV: SEND_QUEUE,
    RdmapOpcode.READ_REQUEST: READ_QUEUE,
    RdmapOpcode.TERMINATE: TERMINATE_QUEUE,
}

_TAGGED_BIT, _LAST_BIT = 0x80, 0x40
_CONTROL = ("last", "ddp_version", "rdmap_version", "opcode")


class Tagged(NamedTuple):
    opcode: int
    last: int
    stag: int
    to: int
    payload: memoryview


class Untagged(NamedTuple):
    opcode: int
    last: int
    invalidate_stag: int
    qn: int
    msn: int
    mo: int
    payload: memoryview


class ReadRequest(NamedTuple):
    sink_stag: int
    sink_to: int
    size: int
    source_stag: int
    source_to: int


class Terminate(NamedTuple):
    """`ddp_header` is that of the segment which caused it, or empty."""

    layer: int
    etype: int
    code: int
    ddp_header: bytes = b""

    def __str__(self) -> str:
        return describe(self.layer, self.etype, self.code)


class Control(NamedTuple):
    opcode: int
    last: bool


def read_control(ulpdu: Buffer) -> Control | None:
    """What the first two bytes of a ULPDU say, if they are there and look right."""
    if len(ulpdu) < CONTROL_SIZE or ulpdu[0] & 0x3F != DDP_VERSION:
        return None
    opcode = ulpdu[1] ^ RDMAP_VERSION << 6
    return Control(opcode, bool(ulpdu[0] & _LAST_BIT)) if opcode <= RdmapOpcode.TERMINATE else None


def header_size(ulpdu: bytes | memoryview) -> int:
    return TAGGED_SIZE if ulpdu and ulpdu[0] & _TAGGED_BIT else UNTAGGED_SIZE


class Decoder:
    """Checks all that needs no connection state, and raises StreamError for the first fault."""

    def __init__(self, codec: Codec = FAST) -> None:
        self._tagged = codec.unpacker(DDPTagged, *_CONTROL, "stag", "to")
        self._untagged = codec.unpacker(
            DDPUntagged, *_CONTROL, "invalidate_stag", "qn", "msn", "mo"
        )
        self._read_request = codec.unpacker(RDMAPReadRequest, *READ_REQUEST_FIELDS)

    def segment(self, ulpdu: memoryview) -> Tagged | Untagged:
        size = header_size(ulpdu)
        if len(ulpdu) < size:
            why = f"a ULPDU of {len(ulpdu)} bytes is too short for its DDP header"
            raise StreamError(Cause.DDP_LOCAL_CATASTROPHIC, why)
        if size == TAGGED_SIZE:
            last, ddp, rdmap, opcode, stag, to = self._tagged(ulpdu)
            if ddp != DDP_VERSION or rdmap != RDMAP_VERSION:
                raise _bad_version(Cause.DDP_INVALID_TAGGED_VERSION, ddp, rdmap)
            if opcode not in TAGGED_OPCODES:
                why = f"opcode {opcode} in a tagged segment"
                raise StreamError(Cause.RDMAP_UNEXPECTED_OPCODE, why)
            return Tagged(opcode, last, stag, to, ulpdu[size:])
        last, ddp, rdmap, opcode, stag, qn, msn, mo = self._untagged(ulpdu)
        if ddp != DDP_VERSION or rdmap != RDMAP_VERSION:
            raise _bad_version(Cause.DDP_INVALID_UNTAGGED_VERSION, ddp, rdmap)
        if qn > TERMINATE_QUEUE:
            raise StreamError(Cause.DDP_INVALID_QUEUE_NUMBER, f"there is no queue {qn}")
        if QUEUE_OF.get(opcode) != qn:
            raise StreamError(Cause.RDMAP_UNEXPECTED_OPCODE, f"opcode {opcode} on queue {qn}")
        return Untagged(opcode, last, stag, qn, msn, mo, ulpdu[size:])

    def read_request(self, payload: memoryview) -> ReadRequest:
        if len(payload) != READ_REQUEST_SIZE:
            why = f"a Read Request of {len(payload)} bytes, not {READ_REQUEST_SIZE}"
            raise StreamError(Cause.RDMAP_UNSPECIFIED_OPERATION_ERROR, why)
        return ReadRequest(*self._read_request(payload))


def _bad_version(ddp_cause: Cause, ddp: int, rdmap: int) -> StreamError:
    if ddp != DDP_VERSION:
        return StreamError(ddp_cause, f"DDP version {ddp}")
    return StreamError(Cause.RDMAP_INVALID_VERSION, f"RDMAP version {rdmap}")


def parse_terminate(payload: memoryview) -> Terminate:
    """The payload of a Terminate segment."""
    if len(payload) < TERMINATE_SIZE:
        why = f"a Terminate of {len(payload)} bytes names no cause"
        raise StreamError(Cause.RDMAP_UNSPECIFIED_OPERATION_ERROR, why)
    control = RDMAPTerminate(bytes(payload[:TERMINATE_SIZE]))
    quoted = bytes(payload[TERMINATE_SIZE + 2 :]) if control.has_ddp_header else b""
    return Terminate(control.layer, control.etype, control.code, quoted[: header_size(quoted)])


def terminate_ulpdu(cause: Cause, offender: bytes | memoryview = b"") -> bytes:
    """A stream's one Terminate. It quotes the offending ULPDU's headers, if they are whole."""
    layer, etype, code = cause.value
    control = RDMAPTerminate(layer=layer, etype=etype, code=code)
    size, quoted = header_size(offender), b""
    if len(offender) >= size:
        control.has_length = control.has_ddp_header = 1
        is_read = size == UNTAGGED_SIZE and offender[1] & 0x0F == RdmapOpcode.READ_REQUEST
        if layer == 0 and is_read and len(offender) >= size + READ_REQUEST_SIZE:
            control.has_rdmap_header = 1
            size += READ_REQUEST_SIZE
        quoted = len(offender).to_bytes(2, "big") + bytes(offender[:size])
    header = DDPUntagged(opcode=RdmapOpcode.TERMINATE, qn=TERMINATE_QUEUE, msn=1)
    return bytes(header) + bytes(control) + quoted
