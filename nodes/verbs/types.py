"""Constants, work requests and completions, as libibverbs has them without the IBV_ prefixes."""

from __future__ import annotations

import errno
from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import IntEnum, IntFlag
from ipaddress import IPv4Address, IPv6Address
from typing import TYPE_CHECKING, Any, Self, TypeVar

from msgspec import Struct

from nodes.base.errors import ApiError, Cause
from nodes.base.path import Path

if TYPE_CHECKING:
    from nodes.verbs.memory.window import MemoryWindow

MAX_MESSAGE = 1 << 31
MAX_CQE, MAX_RD_ATOMIC = 1 << 22, 128  # the most that the adapter's settings allow
GRH_SIZE, GID_SIZE = 40, 16

E = TypeVar("E", bound=IntEnum)
Number = int | Any
"""As a program gives it. Compiled code would refuse numpy's as an `int`, and before our checks."""


class Resource(ABC):
    """A verbs object. A `with` block destroys it at its end. Destroying twice is harmless."""

    __slots__ = ()

    @abstractmethod
    def destroy(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.destroy()


class Access(IntFlag):
    NONE = 0
    LOCAL_WRITE = 1
    REMOTE_WRITE = 2
    REMOTE_READ = 4
    REMOTE_ATOMIC = 8
    ALL = 15
    MW_BIND = 16
    ZERO_BASED = 32
    HUGETLB = 128
    FLUSH_GLOBAL = 1 << 8
    FLUSH_PERSISTENT = 1 << 9
    RELAXED_ORDERING = 1 << 20


_ON_DEMAND = 64
_OPTIONAL_ACCESS = 0x3FF << 20  # hints, which an adapter that does not know them ignores
KNOWN_ACCESS = sum(flag.value for flag in Access) | _OPTIONAL_ACCESS
READ_SINK = Access.LOCAL_WRITE | Access.REMOTE_WRITE
"""What the target of a READ needs on any fabric: on iWARP the response is placed as a WRITE is."""
WRITING_ACCESS = Access.REMOTE_WRITE | Access.REMOTE_ATOMIC


class MwType(IntEnum):
    TYPE_1 = 1
    TYPE_2 = 2


class QpType(IntEnum):
    RC = 2
    UC = 3
    UD = 4


class QpState(IntEnum):
    RESET = 0
    INIT = 1
    RTR = 2
    RTS = 3
    SQD = 4
    SQE = 5
    ERR = 6


class Opcode(IntEnum):
    RDMA_WRITE = 0
    RDMA_WRITE_WITH_IMM = 1
    SEND = 2
    SEND_WITH_IMM = 3
    RDMA_READ = 4
    ATOMIC_CMP_AND_SWP = 5
    ATOMIC_FETCH_AND_ADD = 6
    LOCAL_INV = 7
    BIND_MW = 8
    SEND_WITH_INV = 9
    FLUSH = 14
    ATOMIC_WRITE = 15


class SendFlags(IntFlag):
    NONE = 0
    FENCE = 1
    SIGNALED = 2
    SOLICITED = 4
    INLINE = 8


class WcStatus(IntEnum):
    SUCCESS = 0
    LOC_LEN_ERR = 1
    LOC_QP_OP_ERR = 2
    LOC_EEC_OP_ERR = 3
    LOC_PROT_ERR = 4
    WR_FLUSH_ERR = 5
    MW_BIND_ERR = 6
    BAD_RESP_ERR = 7
    LOC_ACCESS_ERR = 8
    REM_INV_REQ_ERR = 9
    REM_ACCESS_ERR = 10
    REM_OP_ERR = 11
    RETRY_EXC_ERR = 12
    RNR_RETRY_EXC_ERR = 13
    LOC_RDD_VIOL_ERR = 14
    REM_INV_RD_REQ_ERR = 15
    REM_ABORT_ERR = 16
    INV_EECN_ERR = 17
    INV_EEC_STATE_ERR = 18
    FATAL_ERR = 19
    RESP_TIMEOUT_ERR = 20
    GENERAL_ERR = 21


class WcOpcode(IntEnum):
    SEND = 0
    RDMA_WRITE = 1
    RDMA_READ = 2
    COMP_SWAP = 3
    FETCH_ADD = 4
    BIND_MW = 5
    LOCAL_INV = 6
    FLUSH = 8
    ATOMIC_WRITE = 9
    UNDEFINED = 127  # what a strict adapter leaves in a completion that failed
    RECV = 128
    RECV_RDMA_WITH_IMM = 129


class AsyncEventType(IntEnum):
    CQ_ERR = 0
    QP_FATAL = 1
    QP_REQ_ERR = 2
    QP_ACCESS_ERR = 3
    COMM_EST = 4
    SQ_DRAINED = 5
    DEVICE_FATAL = 8
    PORT_ACTIVE = 9
    PORT_ERR = 10
    SRQ_LIMIT_REACHED = 15
    QP_LAST_WQE_REACHED = 16
    GID_CHANGE = 18


class AsyncEvent(Struct, frozen=True):
    type: AsyncEventType
    element: object  # the QP, CQ or SRQ; None for the port


class Sge(Struct, frozen=True, gc=False):
    addr: Number
    length: Number
    lkey: Number


class MwBind(Struct, frozen=True):
    """What a BIND_MW request binds. The request's `rkey` gives the window's new tag."""

    window: MemoryWindow | int  # or a key of it, with any tag
    range: Sge
    access: Number


class Flush(Struct, frozen=True):
    """What a FLUSH request flushes, from its `remote_addr` on."""

    length: int
    type: int = 1  # IBV_FLUSH_GLOBAL; 2 is IBV_FLUSH_PERSISTENT
    level: int = 0  # IBV_FLUSH_RANGE; 1 is IBV_FLUSH_MR, the whole region


class SendWR(Struct):
    wr_id: Number
    opcode: Opcode
    sg_list: Sequence[Sge] = ()
    flags: int = SendFlags.SIGNALED
    remote_addr: int = 0
    rkey: int = 0
    imm_data: int = 0
    invalidate_rkey: int = 0
    compare_add: int = 0
    swap: int = 0
    ah: Path | None = None
    remote_qpn: int = 0
    remote_qkey: int = 0
    bind: MwBind | None = None
    flush: Flush | None = None


class RecvWR(Struct):
    wr_id: Number
    sg_list: Sequence[Sge] = ()


class WorkCompletion(Struct, gc=False):
    wr_id: Number
    status: WcStatus
    opcode: WcOpcode
    qp_num: int
    byte_len: int = 0
    imm_data: int | None = None
    invalidated_rkey: int | None = None
    solicited: bool = False
    src_qp: int = 0
    ah: Path | None = None  # on UD, the way back to the sender
    grh: bool = False  # on UD, whether the buffer's first 40 bytes hold a GRH

    def __repr__(self) -> str:
        """Leaves out the fields that say nothing, as the opcode of a failure does."""
        facts = [self.status.name if self.status else f"{self.opcode.name} SUCCESS"]
        facts += [f"wr_id={self.wr_id!r}", f"qp_num={self.qp_num:#x}"]
        for name in self.__struct_fields__[4:]:
            if (value := getattr(self, name)) or (name == "imm_data" and value is not None):
                facts.append(f"{name}={value!r}")
        return f"<completion {' '.join(facts)}>"

    def check(self) -> WorkCompletion:
        """Raises CompletionError unless the status is SUCCESS."""
        if self.status:
            raise CompletionError(self)
        return self


class CompletionError(ApiError):
    def __init__(self, wc: WorkCompletion) -> None:
        super().__init__(wc)
        self.wc = wc
        self.status = wc.status

    @property
    def cause(self) -> Cause:
        return Cause("completion", self.status.value)

    def __str__(self) -> str:
        what = "request" if self.wc.opcode == WcOpcode.UNDEFINED else self.wc.opcode.name
        return (
            f"{what} {self.wc.wr_id} on QP {self.wc.qp_num:#x} completed with "
            f"IBV_WC_{self.status.name} ({self.status.value})"
        )


class VerbsError(OSError):
    """The caller's mistake, with the errno that libibverbs or librdmacm would give."""

    def __str__(self) -> str:
        return f"{self.strerror} ({errno.errorcode.get(self.errno or 0, self.errno)})"


class InjectedError(VerbsError):
    """A fault rule has made a verb fail."""


def invalid(message: str) -> VerbsError:
    return VerbsError(errno.EINVAL, message)


def malformed(kind: type, error: Exception) -> VerbsError:
    shape = "whole numbers and a list of Sge, such as [mr.sge()]"
    return invalid(f"give a {kind.__name__} that holds {shape}: {error}")


def copy_of(name: str, data: bytes | bytearray | memoryview) -> bytes:
    """Unlike bytes(), this does not take a number for that many zeros."""
    try:
        return data if isinstance(data, bytes) else memoryview(data).tobytes()
    except TypeError:
        raise invalid(f"{name} must be bytes or a buffer, not {type(data).__name__}") from None


def member(kind: type[E], value: int) -> E:
    try:
        return value if type(value) is kind else kind(value)
    except ValueError:
        names = ", ".join(kind.__members__)
        raise invalid(f"{value!r} is not a member of {kind.__name__}: {names}") from None


def check_access(access: int) -> None:
    if type(access) is int and not access & ~KNOWN_ACCESS:
        return
    check_range("access", access, 0, 0xFFFFFFFF)
    if int(access) & ~(KNOWN_ACCESS | _ON_DEMAND):
        raise invalid(f"access {access:#x} has flags that Access lacks")
    if int(access) & _ON_DEMAND:
        raise VerbsError(errno.EOPNOTSUPP, "the adapter has no on-demand paging")


def check_range(name: str, value: object, lowest: int, highest: int) -> None:
    if not isinstance(value, int) or not lowest <= value <= highest:
        raise invalid(f"{name} must be a whole number from {lowest} to {highest}, not {value!r}")


def size_within(name: str, asked: int | None, usual: int, limit: int, least: int = 0) -> int:
    """What was asked for, if the adapter's limit allows it. A default gives way to the limit."""
    if asked is None:
        return min(usual, limit)
    check_range(name, asked, least, limit)
    return asked


def check_gid(gid: bytes) -> None:
    if not isinstance(gid, bytes) or len(gid) != GID_SIZE:
        raise invalid(f"a GID is {GID_SIZE} bytes, not {gid!r}")


def address_of(gid: bytes) -> IPv4Address | IPv6Address:
    address = IPv6Address(gid)
    return address.ipv4_mapped or address
