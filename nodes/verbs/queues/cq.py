"""Completion queues."""

from __future__ import annotations

import errno
from collections import deque
from collections.abc import Awaitable, Callable, Sized
from typing import TYPE_CHECKING, Protocol

from nodes.verbs.misuse.callers import Caller
from nodes.verbs.misuse.events import has_lasted, report_missed
from nodes.verbs.strict import Rule
from nodes.verbs.types import (
    MAX_CQE,
    AsyncEventType,
    Resource,
    VerbsError,
    WcOpcode,
    WorkCompletion,
    check_range,
)

if TYPE_CHECKING:
    from nodes.verbs.device import Device


class Pollers(Protocol):
    """The tasks that wait on one CQ. The host supplies this, so engines need no scheduler."""

    @property
    def tasks(self) -> Sized: ...

    @property
    def linger_for(self) -> Callable[[Sized], Awaitable[None]]:
        """May run the engines for a moment, while the given queue is empty."""

    def wake(self) -> None: ...

    def wait(self) -> Awaitable[None]:
        """Returns after the next `wake`."""

    async def give_way(self) -> None:
        """Lets other tasks run."""

    async def found_nothing(self) -> None:
        """Takes the time of an empty poll, or less if woken."""


def sift(entries: deque[WorkCompletion], qp_num: int) -> list[bool]:
    """`CompletionQueue.sift`, for completions that wait in a deque."""
    before = list(entries)
    entries.clear()
    entries.extend(wc for wc in before if wc.qp_num != qp_num)
    return [wc.qp_num != qp_num for wc in before]


class CompletionQueue(Resource):
    def __init__(self, device: Device, cqe: int, number: int, pollers: Pollers) -> None:
        self.device = device
        self.cqe = cqe
        self.number = number
        self.users = 0
        self.overrun = self.destroyed = False
        self.handler: Callable[[], object] | None = None
        """If set, takes the place of `get_event`: it is called for each armed notification."""
        self.sink: Callable[[WorkCompletion], bool] | None = None
        """If set, takes completions in place of the CQ's own queue. False means that it is full."""
        self.sift: Callable[[int], list[bool]] = self._sift
        """Removes a QP's unpolled completions, and says of each that was there whether it stays."""
        self._entries: deque[WorkCompletion] = deque()
        self._pushed = self._polled = 0
        self._on_poll: deque[tuple[int, Callable[[], object]]] = deque()  # by place in the order
        self._waiters = pollers
        self.armed: bool | None = None  # whether only a solicited completion notifies
        self.solicited_only = False  # as it was last armed
        self._events = self._touched = 0
        self._last_arming: Caller | None = None  # these three for Python programs
        self._last_poll: Caller | None = None
        self._sleepers: list[Caller] = []

    def __str__(self) -> str:
        return f"CQ {self.number}"

    def __repr__(self) -> str:
        return f"<{self} of {self.device.env.name}, holding {len(self)} of {self.cqe}>"

    def __len__(self) -> int:
        return len(self._entries)

    def __bool__(self) -> bool:
        return True

    def push(self, wc: WorkCompletion) -> bool:
        """For QPs. False means that the queue has overrun and the completion is lost."""
        if self.overrun:
            return False
        if wc.status and (strict := self.device.strict):
            why = f"{wc.opcode.name} {wc.wr_id} has failed, so its completion has no opcode"
            strict.punish(Rule.ERROR_OPCODE, why, qp=wc.qp_num)
            wc.opcode = WcOpcode.UNDEFINED
        if self.sink:
            if not self.sink(wc):
                return self._overrun()
        elif len(self._entries) < self.cqe:
            self._entries.append(wc)
        else:
            return self._overrun()
        self._pushed += 1
        self.device.count_completion(wc)
        if self.armed is not None and (not self.armed or wc.solicited or wc.status):
            self.armed = None
            if self.handler:
                self.device.env.soon(self.handler)
            else:
                self._events += 1
        if self._waiters.tasks:
            self._waiters.wake()
        return True

    def _overrun(self) -> bool:
        self.overrun = True
        why = f"{self} is full at {self.cqe} entries; poll it sooner or make it larger"
        self.device.raise_event(AsyncEventType.CQ_ERR, self, why)
        self._waiters.wake()
        return False

    def on_poll(self, work: Callable[[], object]) -> None:
        """What a provider library does as it polls the completion that was pushed last."""
        self._on_poll.append((self._pushed, work))

    def purge(self, qp_num: int) -> int:
        """Removes a QP's completions as if they were polled, and says how many there were."""
        stays = self.sift(qp_num)
        if not (lost := stays.count(False)):
            return 0
        due = list(self._on_poll)
        places = [place for place, kept in enumerate(stays, self._polled + 1) if kept]
        self._polled += lost
        moved = {old: new for new, old in enumerate(places, self._polled + 1)}
        self._on_poll = deque((moved[place], work) for place, work in due if place in moved)
        for place, work in due:
            if place not in moved:
                work()
        return lost

    def _sift(self, qp_num: int) -> list[bool]:
        return sift(self._entries, qp_num)

    def note_polled(self, count: int = 1) -> None:
        """For the owner of a `sink`: the program has polled that many more completions."""
        self._polled += count
        due = self._on_poll
        while due and due[0][0] <= self._polled:
            due.popleft()[1]()

    def poll_nowait(self, most: int = MAX_CQE) -> list[WorkCompletion]:
        """ibv_poll_cq. A loop on this alone never lets the node run: loop on `poll`."""
        polled = self._take(most)
        if self.device.preemptor:
            self.device.preemptor.verb_returned("poll_cq", not polled)
        return polled

    def _take(self, most: int) -> list[WorkCompletion]:
        entries = self._entries
        if self._last_arming:
            self._last_poll = Caller()
        if not entries:
            self._check_usable()
            return []
        if len(entries) > most:
            polled = [entries.popleft() for _ in range(most)]
        else:
            polled = list(entries)
            entries.clear()
        self.note_polled(len(polled))
        return polled

    async def poll(self, most: int = MAX_CQE) -> list[WorkCompletion]:
        """Whatever has completed, perhaps nothing. In virtual time, an empty poll takes 1 ms."""
        if self._entries:
            await self._waiters.give_way()
        else:
            await self._waiters.found_nothing()
        polled = self._take(most)
        if self.device.preemptor:
            await self.device.preemptor.awaited_verb_returned("poll_cq", not polled)
        return polled

    async def wait(self) -> WorkCompletion:
        """The next completion, whatever its status."""
        await self._filled()
        wc = self._entries.popleft()
        self.note_polled()
        if self.device.preemptor:
            await self.device.preemptor.awaited_verb_returned("poll_cq", False)
        return wc

    def put_back(self, wc: WorkCompletion) -> None:
        """Undoes a `wait` whose completion could not be handed on."""
        if not self.destroyed:
            self._entries.appendleft(wc)
            self._polled -= 1
            self._waiters.wake()

    async def drain(self, most: int = MAX_CQE) -> list[WorkCompletion]:
        """Waits for one completion, and gives all that there are."""
        await self._filled()
        return self.poll_nowait(most)

    async def _filled(self) -> None:
        if self._entries:
            await self._waiters.give_way()
        else:
            await self._waiters.linger_for(self._entries)
        while not self._entries:
            self._check_usable()
            self.device.check_present()
            await self._waiters.wait()

    def wake(self) -> None:
        """For the device, once it has gone."""
        self._waiters.wake()

    def _check_usable(self) -> None:
        if self.destroyed:
            raise VerbsError(errno.EBADF, f"{self} has been destroyed")
        if self.overrun:
            raise VerbsError(errno.EOVERFLOW, f"{self} has overrun, and completions were lost")

    def resize(self, cqe: int) -> None:
        """ibv_resize_cq. The completions that it holds must still fit."""
        self._check_usable()
        check_range("cqe", cqe, max(len(self._entries), 1), self.device.adapter.max_cqe)
        self.cqe = cqe

    def req_notify(self, solicited_only: bool = False) -> None:
        """Arms one notification, for the next completion (or next solicited or failed one)."""
        self.device.begin("req_notify_cq")
        self.armed = self.solicited_only = solicited_only and self.armed is not False
        if not self.handler:
            self._last_arming, self._touched = Caller(), self.device.env.now()
        if self.device.preemptor:
            self.device.preemptor.verb_returned("req_notify_cq", False)

    async def get_event(self) -> None:
        """Waits for a notification that `req_notify` armed."""
        await self._waiters.give_way()
        self._sleepers.append(sleeper := Caller())
        self._touched = self.device.env.now()
        try:
            while not self._events:
                self._check_usable()
                self.device.check_present()
                await self._waiters.wait()
        finally:
            self._sleepers.remove(sleeper)
        self._events -= 1
        if self.device.preemptor:
            await self.device.preemptor.awaited_verb_returned("get_cq_event", False)

    def check_waits(self) -> None:
        """For a run that has stalled, so that no task will ever poll."""
        if self._sleepers and not self._events and has_lasted(self.device.env, self._touched):
            report_missed(self, len(self), self._sleepers[0], self._last_poll, self._last_arming)

    def destroy(self) -> None:
        if self.users:
            qps = (qp for qp in self.device.qps.values() if self in (qp.send_cq, qp.recv_cq))
            why = f"{next(qps, 'a QP')} still uses {self}; destroy the QP first"
            raise VerbsError(errno.EBUSY, why)
        self.destroyed = True
        self._entries.clear()
        self._waiters.wake()
        self.device.resources.pop(self, None)
        self.device.cqs.discard(self)
