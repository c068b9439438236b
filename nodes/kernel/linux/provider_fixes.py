"""Replaces two functions of the rxe provider that break their man pages, in the program's memory.

Before rdma-core 64, ibv_wr_set_inline_data_list loses the length of its data. In older releases,
such as 44, an ibv_next_poll that finds nothing makes ibv_end_poll run past the end of the CQ, which
then gives completions that never happened. Neither makes a system call, so no kernel could undo
them. Each replacement does what a right provider does, and is shorter than what it overwrites.
"""

import struct
from collections.abc import Callable
from contextlib import suppress

from nodes.kernel.call import Call
from nodes.kernel.linux.memory import overwrite_code
from nodes.kernel.linux.syscalls import architecture
from nodes.verbs.memory import MemoryFault

# Places in ibv_cq_ex and ibv_qp_ex, which are public and never move
_STATUS, _WR_ID, _NEXT_POLL = 132, 136, 152
_SET_INLINE_DATA, _SET_INLINE_DATA_LIST = 288, 296
# What follows mmap_info in the provider's own rxe_cq
_QUEUE, _WC, _WC_SIZE, _CUR_INDEX = 16, 32, 40, 48
_CQ_EX_SIZE, _LONGEST_CQ = 288, 512
_MOST_INLINE = 1024  # the most that adapter.max_inline_data may be

Note = Callable[[str], None]


def _u32(value: int) -> str:
    return struct.pack("I", value).hex()


def _next_poll(mmap_info: int) -> bytes:
    queue, wc, index = (_u32(mmap_info + place) for place in (_QUEUE, _WC, _CUR_INDEX))
    return bytes.fromhex(
        "f30f1efa"  # endbr64
        f"488b87{queue} 8b97{index}"  # rax = cq->queue; edx = cq->cur_index
        "ffc2 235004"  # edx = (edx + 1) & rax->index_mask
        "3b9080000000 7430"  # if (edx == rax->producer_index) goto empty
        f"8997{index}"  # cq->cur_index = edx
        "8b08 48d3e2 488d841080010000"  # rax = rax->data + (rdx << rax->log2_elem_size)
        f"488987{wc}"  # cq->wc = rax
        f"8b4808 898f{_u32(_STATUS)}"  # cq->status = rax->status
        f"488b00 488987{_u32(_WR_ID)}"  # cq->wr_id = rax->wr_id
        "31c0 c3"  # return 0
        "b802000000 c3"  # empty: return ENOENT
    )


_INLINE_DATA_LIST = bytes.fromhex(
    "f30f1efa"  # endbr64
    f"55 4889e5 4881ec{_u32(_MOST_INLINE)}"  # a buffer on the stack
    "4989f8 4989f1 4889e7 31c0"  # r8 = qp; r9 = num_buf; rdi = buffer; rax = 0
    "4983e901 721a"  # next: if (r9-- == 0) goto done
    "488b32 488b4a08 4883c210"  # rsi = list->addr; rcx = list->length; list++
    f"4801c8 483d{_u32(_MOST_INLINE)} 7704"  # rax += rcx; if too long, goto done, which refuses it
    "f3a4 ebe0"  # append rcx bytes from rsi; goto next
    "4c89c7 4889e6 4889c2"  # done: the arguments qp, buffer and rax
    f"ff97{_u32(_SET_INLINE_DATA)} c9 c3"  # return qp->wr_set_inline_data(...)
)


def _pointer(call: Call, address: int) -> int:
    """0 where a caller of the kernel's ABI has handles that are no addresses."""
    with suppress(MemoryFault):
        return int.from_bytes(call.read(address, 8), "little")
    return 0


def fix_cq(note: Note, call: Call, cq: int, mmap_info: bytes) -> None:
    """Once the provider has set the CQ up, and before it can hold a completion."""
    with suppress(MemoryFault):
        fields = call.read(cq, _LONGEST_CQ)
        at = fields.find(mmap_info, _CQ_EX_SIZE)
        if at > 0 and _pointer(call, cq + at + _WC_SIZE) == 64:
            risk = "ibv_next_poll, so an extended CQ may give completions that never happened"
            _replace(note, call, _pointer(call, cq + _NEXT_POLL), _next_poll(at), risk)


def fix_qp(note: Note, call: Call, qp: int, cq: int) -> bool:
    """Returns whether the QP has the ibv_wr_* calls."""
    context = _pointer(call, qp)
    if not context or context != _pointer(call, cq):  # they are not libibverbs' structures
        return False
    function = _pointer(call, qp + _SET_INLINE_DATA_LIST)
    risk = "ibv_wr_set_inline_data_list, which sends no bytes before rdma-core 64"
    _replace(note, call, function, _INLINE_DATA_LIST, risk)
    return bool(function)


def _replace(note: Note, call: Call, function: int, code: bytes, risk: str) -> None:
    if not function:
        return
    if architecture().name == "x86_64":
        with suppress(OSError, MemoryFault):
            if call.read(function, len(code)) != code:
                overwrite_code(call.tid, function, code)
            return
    note(f"rdmalab cannot replace the rxe provider's {risk}")
