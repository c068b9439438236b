"""Shared receive queues."""

from __future__ import annotations

import errno
from collections.abc import Callable
from typing import TYPE_CHECKING

from nodes.verbs.queues.receive import FifoQueue
from nodes.verbs.strict import Slots
from nodes.verbs.types import (
    AsyncEventType,
    RecvWR,
    Resource,
    VerbsError,
    check_range,
    invalid,
)

if TYPE_CHECKING:
    from nodes.verbs.pd import ProtectionDomain


class SharedReceiveQueue(FifoQueue, Resource):
    def __init__(self, pd: ProtectionDomain, max_wr: int, max_sge: int) -> None:
        super().__init__(max_wr, max_sge)
        self.pd = pd
        self.device = pd.device
        self.max_wr = max_wr
        self.max_sge = max_sge
        self.limit = self.users = 0
        self.slots = Slots()
        self.destroyed = False
        self.refill: Callable[[], object] | None = None
        """If set, runs before a receive is taken, and may post more."""
        pd.children[self] = None
        self.device.srqs.add(self)

    def __repr__(self) -> str:
        return "SRQ"

    def __bool__(self) -> bool:
        return True

    def post_recv(self, wr: RecvWR) -> None:
        if self.destroyed:
            raise invalid("the SRQ has been destroyed")
        self.post(self.device.admit_recv(self, self, self.slots, wr, self.max_wr, self.max_sge))

    def resize(self, max_wr: int) -> None:
        """The receives that it holds, and its limit, must still fit."""
        if self.destroyed:
            raise invalid("the SRQ has been destroyed")
        check_range(
            "max_wr",
            max_wr,
            max(len(self) + self.slots.held, self.limit, 1),
            self.device.adapter.max_srq_wr,
        )
        self.max_wr = max_wr

    def set_limit(self, limit: int) -> None:
        """Arms one SRQ_LIMIT_REACHED, for when fewer than `limit` receives are left."""
        check_range("limit", limit, 0, self.max_wr)
        self.limit = limit

    def take(self) -> RecvWR | None:
        if self.refill:
            self.refill()
        slot = super().take()
        if slot is not None and len(self) < self.limit:
            why = f"{len(self)} receives are left, under the limit of {self.limit}"
            self.limit = 0
            self.device.raise_event(AsyncEventType.SRQ_LIMIT_REACHED, self, why)
        return slot

    def destroy(self) -> None:
        if self.users:
            qps = (qp for qp in self.pd.device.qps.values() if qp.srq is self)
            why = f"{next(qps, 'a QP')} still uses the SRQ; destroy the QP first"
            raise VerbsError(errno.EBUSY, why)
        self.destroyed = True
        self.device.buffers.reset(self)
        self.pd.children.pop(self, None)
        self.device.srqs.discard(self)
