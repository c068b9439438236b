"""Event dispatchers."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any

import trio

from nodes.api.dapl.handle import Handle, check_count, check_timeout, dat_errors
from nodes.api.dapl.types import DAT_TIMEOUT_MAX, DatError, EvdFlags, Event, EventNumber, Return
from nodes.base.waiting import Waiters
from nodes.verbs.queues.cq import CompletionQueue
from nodes.verbs.types import WorkCompletion

if TYPE_CHECKING:
    from nodes.api.dapl.ia import Ia

Upcall = Callable[[Event], object]
"""kDAPL's way to take events. Those of a connection come in the CM's callback context."""


class Evd(Handle):
    kind, limit = "EVD", "max_evds"

    def __init__(self, ia: Ia, flags: EvdFlags, qlen: int, upcall: Upcall | None) -> None:
        ia.check_room(self)
        check_count("qlen", qlen, 1, ia.attr.max_evd_qlen)
        if not isinstance(flags, int) or not flags or int(flags) & ~sum(EvdFlags):
            raise DatError(Return.INVALID_PARAMETER, f"{flags!r} is no set of EvdFlags")
        if upcall is not None and (not callable(upcall) or iscoroutinefunction(upcall)):
            why = f"an upcall must be a plain function, since nothing awaits it; not {upcall!r}"
            raise DatError(Return.INVALID_PARAMETER, why)
        self.flags = EvdFlags(flags)
        self.qlen = qlen
        self.upcall = upcall
        self.cq: CompletionQueue | None = None
        self.reapers: dict[int, Callable[[WorkCompletion], None]] = {}  # by QP number
        if flags & EvdFlags.DTO:
            with dat_errors():
                # The CQ never overruns: it is this queue that overflows, as DAT has it.
                self.cq = ia.node.create_cq(ia.node.settings.adapter.max_cqe)
            self.cq.handler = self._on_notification
            self.cq.req_notify()
        super().__init__(ia)
        self._events: deque[Event] = deque()
        self._waiters = Waiters(f"a DAT {self.flags.name} event on {self}")
        self._awaited = False

    @classmethod
    def taking(cls, ia: Ia, handle: object, flag: EvdFlags) -> Evd:
        """Checks an argument."""
        evd = cls.of(ia, handle)
        if not evd.flags & flag:
            raise DatError(Return.INVALID_HANDLE, f"{evd} was created without {flag.name}")
        return evd

    def dequeue(self) -> Event:
        """Raises QUEUE_EMPTY. A loop on this alone never lets the node run: use `wait`."""
        self.check()
        self.reap()
        if not self._events:
            raise DatError(Return.QUEUE_EMPTY, f"{self} holds no event")
        return self._events.popleft()

    async def wait(self, timeout: float = DAT_TIMEOUT_MAX, threshold: int = 1) -> Event:
        """The oldest event, once `threshold` are queued. Raises TIMEOUT_EXPIRED."""
        self.check()
        check_timeout(timeout, zero=True)
        check_count("threshold", threshold, 1, self.qlen)
        if self.upcall or self._awaited:
            rival = "an upcall" if self.upcall else "another task"
            raise DatError(Return.INVALID_STATE, f"{rival} takes the events of {self}")
        self._awaited = True
        try:
            await trio.lowlevel.checkpoint()
            with trio.move_on_after(timeout):
                while len(self._events) < threshold and not self.freed:
                    await self._waiters.wait()
        finally:
            self._awaited = False
        if self.freed:
            raise DatError(Return.ABORT, f"{self} was freed during the wait")
        self.reap()
        if len(self._events) < threshold:
            raise DatError(Return.TIMEOUT_EXPIRED, f"no event on {self} within {timeout:g}s")
        return self._events.popleft()

    def post_se(self, cookie: Any = None) -> None:
        """Queues a software event."""
        self.check()
        if not self.flags & EvdFlags.SOFTWARE:
            raise DatError(Return.INVALID_PARAMETER, f"{self} was created without SOFTWARE")
        if len(self._events) >= self.qlen:
            raise DatError(Return.QUEUE_FULL, f"{self} is full at {self.qlen}")
        self.post(Event(EventNumber.SOFTWARE_EVENT, cookie=cookie))

    def resize(self, qlen: int) -> None:
        self.check()
        check_count("qlen", qlen, 1, self.ia.attr.max_evd_qlen)
        if qlen < len(self._events):
            raise DatError(Return.INVALID_STATE, f"{self} holds {len(self._events)} events")
        self.qlen = qlen

    def free(self) -> None:
        if self is self.ia.async_evd and not self.freed:
            why = f"{self} takes the errors of {self.ia}, and goes when that is closed"
            raise DatError(Return.INVALID_STATE, why)
        super().free()

    # For the provider

    def post(self, event: Event) -> bool:
        """False if the event is lost."""
        if self.freed:
            return False
        if self.upcall:
            self.upcall(event)
        elif len(self._events) < self.qlen:
            self._events.append(event)
            self._waiters.wake()
        else:
            if self is not self.ia.async_evd:
                why = f"{self} is full at {self.qlen}, so {event} is lost"
                overflow = Event(EventNumber.ASYNC_ERROR_EVD_OVERFLOW, cookie=self, why=why)
                self.ia.announce(self.ia.async_evd, overflow)
            return False
        return True

    def reap(self) -> None:
        """One completion at a time, since an upcall may come back here."""
        while self.cq is not None and len(self.cq):
            (wc,) = self.cq.poll_nowait(1)
            if reaper := self.reapers.get(wc.qp_num):
                reaper(wc)

    def _on_notification(self) -> None:
        if self.cq is not None:
            if not self.cq.device.removed:
                self.cq.req_notify()
            self.reap()

    def _release(self) -> None:
        for event in self._events:
            if event.cr:
                event.cr.discard()
        self._events.clear()
        self._waiters.wake()
        if self.cq is not None:
            self.cq.destroy()
            self.cq = None
