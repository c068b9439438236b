"""An rdma_cm id's states and events, and how they reach a program's channel or callback."""

from __future__ import annotations

import errno
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct

from nodes.api.membership import Membership
from nodes.base.waiting import Mailbox
from nodes.host.node import Node
from nodes.verbs.cm_interface import CmEventType, ConnParam

if TYPE_CHECKING:
    from nodes.api.cm_id import CmId


class IdState(StrEnum):
    """rdma_cm's states. Each is equal to its name."""

    IDLE = "IDLE"
    ADDR_BOUND = "ADDR_BOUND"
    ADDR_QUERY = "ADDR_QUERY"
    ADDR_RESOLVED = "ADDR_RESOLVED"
    ROUTE_QUERY = "ROUTE_QUERY"
    ROUTE_RESOLVED = "ROUTE_RESOLVED"
    LISTEN = "LISTEN"
    CONNECT = "CONNECT"
    DEVICE_REMOVAL = "DEVICE_REMOVAL"
    DESTROYED = "DESTROYED"


class CmEvent(Struct, frozen=True):
    type: CmEventType
    id: CmId
    status: int  # a reject reason if positive, an errno if negative
    param: ConnParam
    listen_id: CmId | None = None  # for CONNECT_REQUEST, whose `id` is new
    membership: Membership | None = None  # for MULTICAST_JOIN and MULTICAST_ERROR


Handler = Callable[[CmEvent], object]
"""Runs for one event at a time, as in the kernel. A true result destroys the event's id.

For a CONNECT_REQUEST, -ENOMEM does so without a REJ, so that the peer tries again.
"""


class Deadlock(RuntimeError):
    """What would hang for ever on Linux."""


class EventChannel:
    def __init__(self) -> None:
        self._ready: Mailbox[IdEvents] = Mailbox("an rdma_cm event")
        self.on_ready: Callable[[], object] = lambda: None
        """Called as each event is queued."""

    async def get(self) -> CmEvent:
        while True:
            events = await self._ready.get()
            if event := events.take(self):
                return event

    def peek(self) -> CmEvent | None:
        """The event that `get` would give next."""
        ready = self._ready.items
        while ready and not (ready[0].target is self and ready[0].waiting):
            ready.popleft()  # the id has been destroyed or has moved
        return ready[0].waiting[0] if ready else None

    def get_nowait(self) -> CmEvent | None:
        return self._ready.items.popleft().take(self) if self.peek() else None

    def close(self) -> None:
        """Makes a waiting `get` raise trio.ClosedResourceError."""
        self._ready.close()


class _Callbacks:
    """What one node's ids share."""

    def __init__(self, node: Node) -> None:
        self.running: CmEvent | None = None  # the event whose callback has not returned


class IdEvents:
    """The events of one id that the program has yet to take."""

    def __init__(self, cm_id: CmId, target: EventChannel | Handler) -> None:
        self.id, self.target = cm_id, target
        self.waiting: list[CmEvent] = []
        self.requests: dict[IdEvents, None] = {}  # a listener's, which fill its backlog until taken
        self._listener: IdEvents | None = None
        self._env = cm_id.node.env
        self._callbacks = cm_id.node.part(_Callbacks)

    def put(self, event: CmEvent) -> None:
        self.waiting.append(event)
        self._announce()

    def add_request(self, request: IdEvents) -> None:
        self.requests[request], request._listener = None, self

    def take(self, target: EventChannel | Handler) -> CmEvent | None:
        if target is not self.target or not self.waiting:
            return None
        if self._listener:
            del self._listener.requests[self]
            self._listener = None
        return self.waiting.pop(0)

    def take_back(self, membership: Membership) -> None:
        self.waiting = [event for event in self.waiting if event.membership is not membership]

    def migrate(self, target: EventChannel | Handler) -> None:
        self.target = target
        for _ in self.waiting:
            self._announce()
        for request in self.requests:
            request.migrate(target)

    def deliver(self) -> None:
        running = self._callbacks.running
        if not (running and running.id is self.id):
            while self.waiting and not isinstance(self.target, EventChannel):
                self._call_back(self.target)

    def check_outside_callback(self) -> None:
        """A destroy waits for the id's callback and its requests', so it cannot be part of one."""
        running = self._callbacks.running
        if running and self.id in (running.id, running.listen_id):
            why = (
                f"destroying {self.id} waits for the {running.type.name} callback of {running.id} "
                "to return, and that callback waits for the destroy"
            )
            self._env.log("rdma_cm", "deadlock", id=self.id.number, why=why)
            raise Deadlock(f"{why}; return True from it, or destroy the id from another task")

    def _announce(self) -> None:
        if isinstance(self.target, EventChannel):
            self.target._ready.put(self)
            self.target.on_ready()
        else:
            self._env.soon(partial(self._call_back, self.target))

    def _call_back(self, handler: Handler) -> None:
        if event := self.take(handler):
            outer, self._callbacks.running = self._callbacks.running, event
            try:
                unwanted = handler(event)
            finally:
                self._callbacks.running = outer
            if unwanted:
                self.id.starved = event.listen_id is not None and unwanted == -errno.ENOMEM
                self.id.destroy()
