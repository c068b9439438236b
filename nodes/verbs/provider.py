"""What the verbs need of a fabric, and what a lab may attach to them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, Protocol

from nodes.base.path import Path
from nodes.base.timers import Callback
from nodes.link.framing import Receiver
from nodes.verbs.types import QpState, RecvWR, SendWR, WcStatus, WorkCompletion

if TYPE_CHECKING:
    from nodes.verbs.cm_interface import ConnectionManager
    from nodes.verbs.qp import QueuePair
    from nodes.verbs.queues.send import SendWqe


CommandVerb = Literal[
    "open_device", "query_device", "query_port", "query_qp", "query_srq", "modify_srq", "resize_cq",
    "create_comp_channel", "detach_mcast", "dealloc_pd", "dereg_mr", "dealloc_mw", "destroy_cq",
    "destroy_qp", "destroy_srq", "destroy_ah", "poll_cq", "create_id", "destroy_id", "migrate_id",
    "set_option", "notify", "leave_multicast", "get_cm_event", "get_device_list", "query_gid",
    "query_pkey", "get_cq_event", "get_async_event",
]  # fmt: skip
"""Those that a rule can fail only in a command."""


class Transport(Protocol):
    """Moves one QP's data. It completes `qp.sends` in order, through the QP's own methods."""

    def check(self, wr: SendWR) -> None:
        """Raises VerbsError for a request that this transport can never carry."""

    def post(self, wqe: SendWqe) -> None:
        """The request has just joined `qp.sends`, and the QP is in RTS."""

    def on_state(self, old: QpState, new: QpState) -> None:
        """On SQE, ERR or RESET the QP empties its queues next, so let go of them."""

    def reconfigure(self) -> None:
        """Attributes have changed in SQD, where no request is under way."""


class Stack(Receiver, Protocol):
    """One fabric's engines on one node."""

    gid: bytes
    lid: int  # 0 unless the link is InfiniBand
    names_peers: bool  # whether a connected QP is told its peer; on iWARP it is given a stream

    @property
    def cm(self) -> ConnectionManager: ...

    def start(self, ready: Callback) -> None:
        """Calls `ready` once programs may run."""

    def busy(self) -> bool:
        """Whether a node that stopped now would lose data that it has reported as sent."""

    def transport(self, qp: QueuePair) -> Transport:
        """Raises VerbsError for a QP type that the fabric lacks."""

    def path(self, address: str) -> Path:
        """An address handle for a peer's IP address. Raises VerbsError."""

    def path_to(self, dgid: bytes, dlid: int = 0, sl: int = 0, is_global: bool = True) -> Path:
        """An address handle from ibv_ah_attr's fields. One for no node only loses its packets."""

    def peer_gid(self, path: Path) -> bytes:
        """The `dgid` of an address handle, or no bytes if it is not global."""

    def check_manual_setup(self) -> None:
        """Raises VerbsError if QPs connect only through the connection manager."""


class Preemptor(Protocol):
    """May set a program aside as its verb returns. `empty` is for a poll that found nothing."""

    def verb_returned(self, verb: str, empty: bool) -> None: ...

    async def awaited_verb_returned(self, verb: str, empty: bool) -> None: ...


class VerbFaults(Protocol):
    """Fault rules that act on verbs rather than on packets."""

    def verb(self, name: str) -> None:
        """Raises VerbsError to make the verb fail."""

    def forced_status(self, queue: str, qp: QueuePair) -> WcStatus | None:
        """The status that the "send" being posted, or the "recv" being completed, is to get."""


class NoFaults:
    def verb(self, name: str) -> None:
        pass

    def forced_status(self, queue: str, qp: QueuePair) -> None:
        return None


class Observer(Protocol):
    """Sees every work request, signalled or not."""

    def posted_send(self, qp: QueuePair, wqe: SendWqe) -> None: ...

    def posted_recv(self, owner: object, slot: RecvWR) -> None: ...

    def completed_send(self, qp: QueuePair, wqe: SendWqe, status: WcStatus) -> None: ...

    def completed_recv(self, qp: QueuePair, slot: RecvWR, wc: WorkCompletion) -> None: ...

    def reset(self, qp: QueuePair) -> None:
        """The QP has been reset or destroyed, which discards its work without completions."""
