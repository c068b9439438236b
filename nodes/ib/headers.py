"""The transport headers as the data path uses them."""

from functools import cache

from nodes.base.path import Path
from wire.codec.compiler import Codec
from wire.ib.opcodes import OpcodeInfo
from wire.layers.transport import AETH, BTH, DETH, FETH, IETH, RETH, AtomicAckETH, AtomicETH, ImmDt

BTH_SIZE = BTH.size()
AETH_SIZE = AETH.size()
FETH_SIZE = FETH.size()
TRAILING_SIZE = ImmDt.size()  # an ImmDt or IETH is always the last header


class Headers:
    def __init__(self, codec: Codec) -> None:
        varying = "opcode", "solicited", "padcount", "pkey", "dqpn", "ackreq"
        self.bth = codec.packer(BTH, *varying, "psn")
        self.read_bth = codec.unpacker(BTH, *varying, "version")
        self.cnp = codec.packer(BTH, "opcode", "pkey", "becn", "dqpn")
        self.count_up = codec.counter(BTH, "psn")
        self.reth = codec.packer(RETH, "va", "rkey", "length")
        self.read_reth = codec.unpacker(RETH, "va", "rkey", "length")
        self.aeth = codec.packer(AETH, "syndrome", "msn")
        self.read_aeth = codec.unpacker(AETH, "syndrome")
        self.read_whole_aeth = codec.unpacker(AETH, "syndrome", "msn")
        self.deth = codec.packer(DETH, "qkey", "sqpn")
        self.read_deth = codec.unpacker(DETH, "qkey", "sqpn")
        self.atomic = codec.packer(AtomicETH, "va", "rkey", "swap_add", "compare")
        self.read_atomic = codec.unpacker(AtomicETH, "va", "rkey", "swap_add", "compare")
        self.atomic_ack = codec.packer(AtomicAckETH, "original")
        self.read_atomic_ack = codec.unpacker(AtomicAckETH, "original")
        self.immediate = codec.packer(ImmDt, "imm_data")
        self.read_immediate = codec.unpacker(ImmDt, "imm_data")
        self.feth = codec.packer(FETH, "selectivity", "placement")
        self.read_feth = codec.unpacker(FETH, "selectivity", "placement")
        self.ieth = codec.packer(IETH, "rkey")
        self.read_ieth = codec.unpacker(IETH, "rkey")


headers_for = cache(Headers)


class Incoming:
    """A packet that has passed the checks common to all services. Its views die with the call."""

    __slots__ = ("ackreq", "data", "info", "path", "payload", "psn", "solicited", "start")

    def __init__(
        self,
        path: Path,
        info: OpcodeInfo,
        psn: int,
        ackreq: int,
        solicited: int,
        data: memoryview,
        start: int,
        payload: memoryview,
    ) -> None:
        self.path = path
        self.info = info
        self.psn = psn
        self.ackreq = ackreq
        self.solicited = solicited
        self.data = data  # from the BTH on
        self.start = start  # of the payload in `data`
        self.payload = payload
