"""Answers a run of identical doorbells at the least cost, and does their work once for all."""

import select
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from nodes.base.timers import US, Callback
from nodes.kernel.call import Call
from nodes.kernel.linux.syscalls import syscall
from nodes.kernel.realtime.call import NotifiedCall
from nodes.verbs.memory import MemoryFault

if TYPE_CHECKING:
    from nodes.kernel.realtime.scheduler import LinuxScheduler

_LONGEST_RUN, _NEXT_CALL = 32, 100 * US


class Doorbells:
    def __init__(self, scheduler: "LinuxScheduler") -> None:
        self._scheduler = scheduler
        self._poller = select.poll()
        self._busy = False

    def listen(self) -> None:
        self._poller.register(self._scheduler.listener, select.POLLIN)

    def answer_run(self, call: Call, data: bytes, more: Callable[[], bool], work: Callback) -> None:
        """Answers `call` and, while `more()`, its repeats. The next call is served after `work`."""
        call.answer(len(data))
        if self._busy:
            work()
            return
        following = None
        for _ in range(_LONGEST_RUN):
            following = self._next()
            if not (following and _repeats(following, call, data) and more()):
                break
            following.answer(len(data))
            following = None
        self._busy = True
        try:
            work()
        finally:
            if following:
                self._scheduler.dispatch(following)
            self._busy = False

    def _next(self) -> NotifiedCall | None:
        if not (ready := self._poller.poll(0)):
            self._nap()
            ready = self._poller.poll(0)
        if ready and ready[0][1] & select.POLLIN:
            return self._scheduler.receive()
        return None

    def _nap(self) -> None:
        """Until a descriptor is ready. Python's own waits are no finer than a millisecond."""
        request = struct.pack("ihh", self._scheduler.poller.epoll.fileno(), select.POLLIN, 0)
        with suppress(InterruptedError):
            syscall(
                "ppoll", bytearray(request), 1, bytearray(struct.pack("qq", 0, _NEXT_CALL)), 0, 0
            )


def _repeats(call: Call, first: Call, data: bytes) -> bool:
    """The same thread writes the same bytes to the same descriptor."""
    if call.tid == first.tid and call.number == first.number and call.args[:3] == first.args[:3]:
        with suppress(MemoryFault):
            return call.read(call.args[1], len(data)) == data
    return False
