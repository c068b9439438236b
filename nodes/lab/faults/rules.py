"""The keys of fault rules, by what the rules act on."""

import errno
from typing import Annotated, Literal

from msgspec import Struct

from nodes.base.config import choose, convert, fold, spelt
from nodes.base.errors import InputError
from nodes.base.units import Duration, Rate
from nodes.link.faults.spec import Number24, PacketFault, Pattern, Positive
from nodes.verbs.provider import CommandVerb
from nodes.verbs.settings import GidKind, Gids
from nodes.verbs.types import WcStatus

Verb = Literal[
    "alloc_pd", "reg_mr", "create_cq", "req_notify_cq", "create_qp", "modify_qp", "create_srq",
    "attach_mcast", "join_multicast", "alloc_mw", "rereg_mr", "init_qp_attr", CommandVerb,
    "create_ah", "post_send", "post_recv", "bind_addr", "resolve_addr", "resolve_route", "listen",
    "connect", "accept", "reject", "disconnect",
]  # fmt: skip


def parse_errno(value: object) -> int:
    text = str(value).removeprefix("-")
    if text.isdecimal() and len(text) < 5 and int(text) in errno.errorcode:
        return int(text)
    number: int = choose("errno", text, {n: getattr(errno, n) for n in dir(errno) if n[0] == "E"})
    return number


def parse_status(value: object) -> WcStatus:
    status: WcStatus = convert(fold(value).removeprefix("ibv_wc_"), WcStatus)
    return status


def parse_gids(value: object) -> tuple[GidKind, ...]:
    return tuple(convert(value.split(",") if isinstance(value, str) else value, Gids))


class NodeFault(Struct, frozen=True, kw_only=True):
    action: str
    text: str = ""
    node: str
    at: Duration | None = None
    on: Pattern | None = None  # a packet that leaves or reaches the node
    nth: Positive = 1
    for_: Duration | None = None
    after: Duration = 0
    qp: Number24 | None = None
    rate: Rate | None = None
    gids: Annotated[tuple[GidKind, ...], parse_gids] = ()

    def __post_init__(self) -> None:
        if self.at is not None and self.on is not None:
            raise InputError("give at= or on=, not both")
        if not self.triggered and self.action != "restart":
            raise InputError(f"{self.action} needs at=TIME or on=PACKET")
        if self.nth != 1 and self.on is None:
            raise InputError("nth= goes with on=")
        if self.action == "change-gids" and not self.gids:
            raise InputError("change-gids needs the new table, as in gids=link-local,empty,ipv4")
        if self.action == "slow" and self.rate is None:
            raise InputError("slow needs rate=, as in 'slow leaf1-spine1 rate=10Gbps at=1ms'")

    @property
    def triggered(self) -> bool:
        """False for a restart that waits for another rule to kill the node."""
        return self.at is not None or self.on is not None


class NetworkFault(NodeFault, frozen=True, kw_only=True):
    """Its `node` names a link or a switch of a timed network."""

    place: tuple[str, ...]

    @property
    def lasts(self) -> int | None:
        return self.after if self.action == "restart" else self.for_


class WorkFault(Struct, frozen=True, kw_only=True):
    action: str
    text: str = ""
    node: str
    status: Annotated[WcStatus, parse_status] = WcStatus.GENERAL_ERR
    queue: Literal["send", "recv"] = "send"
    qp: Number24 | None = None
    nth: Positive = 1

    def __post_init__(self) -> None:
        if not self.status:
            raise InputError("status must be an error, not SUCCESS")


class VerbFault(Struct, frozen=True, kw_only=True):
    action: str
    text: str = ""
    node: str
    verb: Verb
    errno: Annotated[int, parse_errno] = errno.ENOMEM
    nth: Positive = 1


def parse_call(value: object) -> str:
    from nodes.kernel.syscalls.names import call_names  # slow to import

    name, known = fold(value), call_names()
    name = name if name in known else name.removeprefix("ibv_").removeprefix("rdma_")
    return spelt("call", name, known)


class PreemptFault(Struct, frozen=True, kw_only=True):
    action: str
    text: str = ""
    node: str
    thread: Positive | None = None
    call: Annotated[str, parse_call] | None = None
    nth: Positive = 1
    for_: Duration | None = None


class SocketFault(Struct, frozen=True, kw_only=True):
    """At a write of a command to its own TCP."""

    action: str
    text: str = ""
    from_: str | None = None
    to: str | None = None
    nth: Positive = 1
    by: Duration | None = None

    def __post_init__(self) -> None:
        if self.action == "delay socket" and self.by is None:
            raise InputError("delay needs by=, as in 'delay socket nth=1 by=5ms'")


Fault = PacketFault | NodeFault | WorkFault | VerbFault | PreemptFault | SocketFault


def in_network(fault: Fault) -> bool:
    return isinstance(fault, NetworkFault) or (isinstance(fault, PacketFault) and bool(fault.over))
