"""Notices a program that changes a send buffer which the adapter may still read."""

from collections.abc import Callable

from nodes.host.node import Node
from nodes.lab.checks.memory import MOST_WATCHED, OUT_OF_REACH, digest
from nodes.lab.checks.misuse import Origin
from nodes.verbs.qp import QueuePair
from nodes.verbs.queues.send import SendWqe
from nodes.verbs.types import Opcode


class SendBuffers:
    """The buffers of one node's SENDs and WRITEs, from their post to their completion.

    What changes while the node takes in packets is the adapter's doing, as when a fenced SEND
    passes on what a READ fetches. Only what changes in between is the program's.
    """

    def __init__(self, node: Node, complain: Callable[[QueuePair, str, Origin], None]) -> None:
        self._complain = complain
        self._posted: dict[SendWqe, tuple[QueuePair, Origin, int]] = {}
        self._receiving = False
        node.port.observers.append(self)

    def posted(self, qp: QueuePair, wqe: SendWqe, origin: Origin) -> None:
        # Inline data has been copied, and so lies in no region.
        if wqe.memory.regions and not wqe.fetches and len(self._posted) < MOST_WATCHED:
            self._posted[wqe] = qp, origin, digest(wqe.memory)

    def completed(self, wqe: SendWqe) -> None:
        if wqe in self._posted and not self._receiving:
            self._check(wqe)
        self.forget(wqe)

    def forget(self, wqe: SendWqe) -> None:
        self._posted.pop(wqe, None)

    def before_receive(self) -> None:
        for wqe in list(self._posted):
            self._check(wqe)
        self._receiving = True

    def after_receive(self) -> None:
        self._receiving = False
        for wqe, (qp, origin, _) in self._posted.items():
            self._posted[wqe] = qp, origin, digest(wqe.memory)

    def _check(self, wqe: SendWqe) -> None:
        (qp, origin, before), wr, memory = self._posted[wqe], wqe.wr, wqe.memory
        now = digest(memory)
        # Memory that has been deregistered or unmapped fails the request, which says enough.
        if now != before and memory.valid and OUT_OF_REACH not in (before, now):
            self.forget(wqe)
            request = f"{Opcode(wr.opcode).name} with wr_id {wr.wr_id!r}"
            where = f"{memory.length} bytes at {wr.sg_list[0].addr:#x}"
            text = f"the buffer of the {request} ({where}) changed before it completed"
            self._complain(qp, text, origin)
