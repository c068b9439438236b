"""Listens to the world outside a run, such as standard input, while the lab has nothing to do."""

import os
import select
from contextlib import suppress

import trio

from nodes.base.timers import MS, Callback
from nodes.base.waiting import ignored_wait, outside_wait
from nodes.kernel.linux.syscalls import syscall
from nodes.kernel.scheduler import Poller
from nodes.kernel.tracer.calls.clocks import pack_time

_LOOK_FOR_SIGNALS = 50 * MS  # of the wall's


class Outside:
    def __init__(self, poller: Poller, settle: Callback, look_for_signals: Callback) -> None:
        """A parked thread does not notice Ctrl-C by itself, so the last is called now and then."""
        self._poller, self._settle, self._look_for_signals = poller, settle, look_for_signals
        self._waiting = 0  # threads that wait for it
        self._listening, self._scope = trio.StrictFIFOLock(), trio.CancelScope()
        self._alarm = syscall("timerfd_create", 1, os.O_CLOEXEC | os.O_NONBLOCK)
        poller.watch(self._alarm, select.EPOLLIN, self._ring)

    def count(self, change: int) -> None:
        before, self._waiting = self._waiting, self._waiting + change
        if bool(before) != bool(self._waiting):
            period = pack_time(_LOOK_FOR_SIGNALS if self._waiting else 0)
            syscall("timerfd_settime", self._alarm, 0, period + period, 0)
            self._scope.cancel()

    def _ring(self, events: int) -> None:
        with suppress(BlockingIOError):
            os.read(self._alarm, 8)
        self._look_for_signals()

    async def serve(self) -> None:
        async with self._listening:
            while True:
                declared = outside_wait() if self._waiting else ignored_wait()
                with declared, trio.CancelScope() as self._scope:
                    await trio.lowlevel.wait_readable(self._poller.epoll.fileno())
                    self._settle()

    def close(self) -> None:
        os.close(self._alarm)
