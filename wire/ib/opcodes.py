"""The BTH opcodes: what each one means and which headers follow it."""

from dataclasses import dataclass
from enum import IntEnum, StrEnum

RC = 0x00
UC = 0x20
UD = 0x60
SERVICE_MASK = 0xE0
CNP = 0x81

PSN_MASK = 0xFFFFFF
GSI_QPN = 1
GSI_QKEY = 0x80010000
DEFAULT_PKEY = 0xFFFF


class Op(IntEnum):
    """The low five bits of an opcode; the high three name the service."""

    SEND_FIRST = 0x00
    SEND_MIDDLE = 0x01
    SEND_LAST = 0x02
    SEND_LAST_IMM = 0x03
    SEND_ONLY = 0x04
    SEND_ONLY_IMM = 0x05
    WRITE_FIRST = 0x06
    WRITE_MIDDLE = 0x07
    WRITE_LAST = 0x08
    WRITE_LAST_IMM = 0x09
    WRITE_ONLY = 0x0A
    WRITE_ONLY_IMM = 0x0B
    READ_REQUEST = 0x0C
    READ_RESPONSE_FIRST = 0x0D
    READ_RESPONSE_MIDDLE = 0x0E
    READ_RESPONSE_LAST = 0x0F
    READ_RESPONSE_ONLY = 0x10
    ACK = 0x11
    ATOMIC_ACK = 0x12
    COMPARE_SWAP = 0x13
    FETCH_ADD = 0x14
    SEND_LAST_INV = 0x16
    SEND_ONLY_INV = 0x17
    FLUSH = 0x1C
    ATOMIC_WRITE = 0x1D


class Nak(IntEnum):
    """Whole AETH syndromes."""

    SEQUENCE = 0x60
    INVALID_REQUEST = 0x61
    ACCESS = 0x62
    OPERATIONAL = 0x63


SYNDROME_CLASS = 0xE0
SYNDROME_ACK = 0x00
SYNDROME_RNR = 0x20
ACK_NO_CREDITS = 0x1F

# fmt: off
RNR_DELAY_US = (
    655360, 10, 20, 30, 40, 60, 80, 120, 160, 240, 320, 480, 640, 960, 1280, 1920,
    2560, 3840, 5120, 7680, 10240, 15360, 20480, 30720,
    40960, 61440, 81920, 122880, 163840, 245760, 327680, 491520,
)
# fmt: on


class Operation(StrEnum):
    SEND = "send"
    WRITE = "write"
    READ = "read"
    READ_RESPONSE = "read-response"
    ACK = "ack"
    ATOMIC = "atomic"
    ATOMIC_ACK = "atomic-ack"
    ATOMIC_WRITE = "atomic-write"
    FLUSH = "flush"
    CNP = "cnp"


_RESPONSES = (Operation.READ_RESPONSE, Operation.ACK, Operation.ATOMIC_ACK)


@dataclass(frozen=True, slots=True)
class OpcodeInfo:
    name: str
    kind: str
    operation: Operation
    first: bool
    last: bool
    headers: tuple[str, ...]  # names of the layers between the BTH and the payload
    is_response: bool = False  # it comes from a responder, and carries a request's PSN


_RESPONSE = Operation.READ_RESPONSE
# operation, kind, first, last, headers
_OPERATIONS = {
    Op.SEND_FIRST: (Operation.SEND, "send.first", True, False, ()),
    Op.SEND_MIDDLE: (Operation.SEND, "send.middle", False, False, ()),
    Op.SEND_LAST: (Operation.SEND, "send.last", False, True, ()),
    Op.SEND_LAST_IMM: (Operation.SEND, "send.last", False, True, ("ImmDt",)),
    Op.SEND_ONLY: (Operation.SEND, "send.only", True, True, ()),
    Op.SEND_ONLY_IMM: (Operation.SEND, "send.only", True, True, ("ImmDt",)),
    Op.WRITE_FIRST: (Operation.WRITE, "write.first", True, False, ("RETH",)),
    Op.WRITE_MIDDLE: (Operation.WRITE, "write.middle", False, False, ()),
    Op.WRITE_LAST: (Operation.WRITE, "write.last", False, True, ()),
    Op.WRITE_LAST_IMM: (Operation.WRITE, "write.last", False, True, ("ImmDt",)),
    Op.WRITE_ONLY: (Operation.WRITE, "write.only", True, True, ("RETH",)),
    Op.WRITE_ONLY_IMM: (Operation.WRITE, "write.only", True, True, ("RETH", "ImmDt")),
    Op.READ_REQUEST: (Operation.READ, "read.request", True, True, ("RETH",)),
    Op.READ_RESPONSE_FIRST: (_RESPONSE, "read.response.first", True, False, ("AETH",)),
    Op.READ_RESPONSE_MIDDLE: (_RESPONSE, "read.response.middle", False, False, ()),
    Op.READ_RESPONSE_LAST: (_RESPONSE, "read.response.last", False, True, ("AETH",)),
    Op.READ_RESPONSE_ONLY: (_RESPONSE, "read.response.only", True, True, ("AETH",)),
    Op.ACK: (Operation.ACK, "ack", True, True, ("AETH",)),
    Op.ATOMIC_ACK: (Operation.ATOMIC_ACK, "atomic-ack", True, True, ("AETH", "AtomicAckETH")),
    Op.COMPARE_SWAP: (Operation.ATOMIC, "atomic.compare-swap", True, True, ("AtomicETH",)),
    Op.FETCH_ADD: (Operation.ATOMIC, "atomic.fetch-add", True, True, ("AtomicETH",)),
    Op.SEND_LAST_INV: (Operation.SEND, "send.last", False, True, ("IETH",)),
    Op.SEND_ONLY_INV: (Operation.SEND, "send.only", True, True, ("IETH",)),
    Op.FLUSH: (Operation.FLUSH, "flush", True, True, ("FETH", "RETH")),
    Op.ATOMIC_WRITE: (Operation.ATOMIC_WRITE, "atomic-write", True, True, ("RETH",)),
}


def _table() -> dict[int, OpcodeInfo]:
    table = {CNP: OpcodeInfo("CNP", "cnp", Operation.CNP, True, True, ())}
    for op, (operation, kind, first, last, headers) in _OPERATIONS.items():
        services: list[tuple[int, str, tuple[str, ...]]] = [(RC, "RC", ())]
        if op <= Op.WRITE_ONLY_IMM:
            services.append((UC, "UC", ()))
        if op in (Op.SEND_ONLY, Op.SEND_ONLY_IMM):
            services.append((UD, "UD", ("DETH",)))
        for bits, service, before in services:
            table[bits | op] = OpcodeInfo(
                f"{service}_{op.name}",
                f"{service.lower()}.{kind}",
                operation,
                first,
                last,
                (*before, *headers),
                operation in _RESPONSES,
            )
    return table


OPCODES = _table()


def psn_difference(a: int, b: int) -> int:
    """How far PSN a is ahead of b, as a signed 24-bit number."""
    return ((a - b + 0x800000) & PSN_MASK) - 0x800000


def timeout_ns(exponent: int) -> int:
    """InfiniBand's 4.096 us x 2^exponent."""
    return 4096 << exponent
