"""One QP and one memory region with the numbers you choose, for hardware that has no CM.

It serves until it is stopped, or performs operations. Message or operation n uses the nth piece
of `size` bytes, here and at the peer, and starts again at the first when a region runs out.
The pattern is the bytes 1 to 251, repeated. An error completion ends it, as a server too.
"""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import trio
from msgspec import Meta

from nodes.api import (
    Access,
    MemoryRegion,
    Node,
    Opcode,
    QpType,
    QueuePair,
    RecvWR,
    SendWR,
    Size,
)
from nodes.base.errors import InputError, on_os_error
from nodes.programs._common import (
    MAX_SIZE,
    AckTimeout,
    DataMismatch,
    Retries,
    check_mtu,
    record_memory,
)

EVENTS = ("memory",)

Qpn = Annotated[int, Meta(ge=2, lt=0xFFFFFF)]
Psn = Annotated[int, Meta(ge=0, le=0xFFFFFF)]
Word = Annotated[int, Meta(ge=0, le=0xFFFFFFFF)]
Length = Annotated[Size, Meta(le=MAX_SIZE)]

_LENGTH = 4096
_RECEIVES = 128
_OPCODES = {  # without immediate data, and with it
    "send": (Opcode.SEND, Opcode.SEND_WITH_IMM),
    "write": (Opcode.RDMA_WRITE, Opcode.RDMA_WRITE_WITH_IMM),
    "read": (Opcode.RDMA_READ,),
    "fetch-add": (Opcode.ATOMIC_FETCH_AND_ADD,),
}


def pattern(length: int) -> bytes:
    """1 to 251, over and over: never zero, and out of step with every MTU."""
    return (bytes(range(1, 252)) * (length // 251 + 1))[:length]


def check(op: str = "serve", length: int = _LENGTH, **args: Any) -> None:
    check_mtu(args.get("mtu"))
    check_mtu(args.get("remote_mtu"), "remote_mtu")
    remote_length = args.get("remote_length") or length
    size = 8 if op == "fetch-add" else args.get("size") or 0
    if size > length:
        raise InputError(f"an operation's size exceeds the region's length of {length}")
    if size > remote_length and op != "serve":
        raise InputError(f"an operation's size exceeds the remote_length of {remote_length}")
    for name, extent in ("va", length), ("remote_va", remote_length):
        if not 0 <= args.get(name, 0) <= (1 << 64) - extent:
            raise InputError(f"{name}: the region does not fit in 64 bits of address")
    if op not in ("send", "write") and args.get("imm") is not None:
        raise InputError("imm goes with op send or write")
    if op in ("read", "fetch-add") and args.get("uc"):
        raise InputError(f"UC has no {op}")
    if args.get("load") and args.get("fill"):
        raise InputError("give load or fill, not both")


async def main(
    node: Node,
    remote: Annotated[str, "the peer: a node or an IP address"],
    op: Annotated[
        Literal["serve", "send", "write", "read", "fetch-add"],
        "serve, send, write, read or fetch-add",
    ] = "serve",
    qpn: Annotated[Qpn, "our QP number"] = 0x11,
    psn: Annotated[Psn, "the first PSN that we send"] = 0,
    rkey: Annotated[Word, "our region's key"] = 0x1000,
    va: Annotated[int, "our region's virtual address"] = 0x10000,
    length: Annotated[Length, Meta(ge=1), "our region's bytes"] = _LENGTH,
    mtu: Annotated[Size, "the path MTU"] = 1024,
    remote_qpn: Annotated[Qpn, "the peer's QP number"] = 0x11,
    remote_psn: Annotated[Psn, "the first PSN that the peer sends"] = 0,
    remote_rkey: Annotated[Word, "the key of the peer's region"] = 0x1000,
    remote_va: Annotated[int, "the address of the peer's region"] = 0x10000,
    remote_length: Annotated[
        Annotated[Size, Meta(ge=1)] | None, "the bytes of the peer's region; by default, as ours"
    ] = None,
    remote_mtu: Annotated[Size | None, "the peer's MTU; the path takes the smaller"] = None,
    count: Annotated[int, Meta(ge=1), "operations to perform"] = 1,
    size: Annotated[Length | None, "bytes in an operation or a receive; by default, all"] = None,
    imm: Annotated[Word | None, "immediate data for a send or a write"] = None,
    uc: Annotated[bool, "use UC rather than RC"] = False,
    timeout: AckTimeout = 14,
    retry_cnt: Annotated[Retries, "retries after a timeout or a sequence NAK"] = 7,
    rnr_retry: Annotated[Retries, "retries after an RNR NAK, 7 for no end"] = 7,
    fill: Annotated[
        Literal["zeros", "pattern"] | None, "zeros or pattern; by default pattern to send or write"
    ] = None,
    load: Annotated[str | None, "a file that the region starts with"] = None,
    dump: Annotated[str | None, "a file for the region at the end, or when stopped"] = None,
    verify: Annotated[bool, "fail unless the region holds the pattern at the end"] = False,
) -> dict[str, int]:
    patterned = fill == "pattern" or (fill is None and op in ("send", "write"))
    before = _load(load, length) if load else pattern(length) if patterned else bytes(length)
    _dump(dump, b"", "ab")  # a bad path is better found before the run than after it
    remote_length = remote_length or length
    if op == "fetch-add":
        size = 8
    elif size is None:
        size = length if op == "serve" else min(length, remote_length)
    with node.create_cq() as cq, node.alloc_pd() as pd:
        region = pd.reg_mr(bytearray(before), Access.ALL, addr=va, rkey=rkey)
        qp = pd.create_qp(cq, cq, QpType.UC if uc else QpType.RC, qp_num=qpn)
        retries = {"timeout": timeout, "retry_cnt": retry_cnt, "rnr_retry": rnr_retry}
        qp.connect(
            node.create_ah(remote),
            remote_qpn,
            path_mtu=min(mtu, remote_mtu or mtu),
            sq_psn=psn,
            rq_psn=remote_psn,
            **({} if uc else retries),
        )
        try:
            if op == "serve":
                await _serve(node, qp, region, size)
            for number in range(count):
                offset = _offset(number, size, length)
                wr = SendWR(number, _OPCODES[op][imm is not None], [region.sge(offset, size)])
                wr.remote_addr = remote_va + _offset(number, size, remote_length)
                wr.rkey = remote_rkey
                wr.imm_data, wr.compare_add = imm or 0, 1
                qp.post_send(wr)
                (await cq.wait()).check()
        finally:
            _dump(dump, after := bytes(region.view), "wb")
            changed = record_memory(node, before, after)
            # Serving ends with a stop or an error, and such an error says more than this check.
            if verify and op == "serve" and isinstance(sys.exception(), trio.Cancelled):
                _verify(after)
    if verify:
        _verify(after)
    return {"operations": count, "changed": changed}


def _offset(number: int, size: int, length: int) -> int:
    return number % (length // size) * size if size else 0


async def _serve(node: Node, qp: QueuePair, region: MemoryRegion, size: int) -> None:
    def post(number: int) -> None:
        qp.post_recv(RecvWR(number, [region.sge(_offset(number, size, region.length), size)]))

    for number in range(_RECEIVES):
        post(number)
    node.print(f"serving {region.length} bytes at {region.addr:#x}, rkey {region.rkey:#x}, on {qp}")
    node.serving()
    while True:
        wc = (await qp.recv_cq.wait()).check()
        if wc.imm_data is not None:
            node.print(f"{wc.byte_len} bytes came with immediate data {wc.imm_data:#x}")
        post(wc.wr_id + _RECEIVES)


def _verify(memory: bytes) -> None:
    if memory != (wanted := pattern(len(memory))):
        at = next(index for index, byte in enumerate(memory) if byte != wanted[index])
        raise DataMismatch(f"byte {at} is {memory[at]:#04x}, not the pattern's {wanted[at]:#04x}")


def _load(name: str, length: int) -> bytes:
    with on_os_error(f"load: cannot read {name}"), Path(name).open("rb") as file:
        data = file.read(length + 1)
    if len(data) > length:
        raise InputError(f"load: {name} exceeds the region's length of {length}")
    return data.ljust(length, b"\0")


def _dump(name: str | None, data: bytes, mode: Literal["ab", "wb"]) -> None:
    if name:
        with on_os_error(f"dump: cannot write {name}"), Path(name).open(mode) as file:
            file.write(data)
