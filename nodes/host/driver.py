"""The two trio tasks that drive a node's engines: one for timers and one for packets.

A virtual clock fires the timers of all its nodes itself, and then the first task has no work.
A task that waits for a completion takes the packets itself for a moment, to spare itself a wake-up.
"""

import math
from collections.abc import Callable, Sized

import trio

from nodes.base.timers import NEVER, US, Callback
from nodes.base.trio_internals import runnable_tasks
from nodes.base.waiting import Mailbox, Waiters
from nodes.host.clock import Clock
from nodes.link.port import Port

_ROUNDS = 16  # before timers and other tasks are sure of a turn
_TURN = 500 * US  # for which a task that gets its answers at once need not go back to trio
_LONGEST_ABSTENTION = 32


class Driver:
    def __init__(self, port: Port, clock: Clock) -> None:
        self._port = port
        self._clock = clock
        self.entered = clock.entered
        self._timers = port.env.timers
        self._errors: Mailbox[BaseException | None] = Mailbox("an error in the engines")
        if clock.heap:
            self._timers.on_error = self._errors.put
        else:
            self._timers.heap.on_earlier = self._wake_by
        self._wake_at = 0  # 0 while the timer task is awake
        self._sleep = trio.CancelScope()
        self._resumed = Waiters("the end of a pause")
        self._paused = False
        self._runnable: Sized = ()
        self._receiving = False  # while the task for packets lives
        self._lent = False  # while a program's task does that task's lingering
        self._next_round = 0  # when such a task must let trio look at deadlines and files again
        self._abstain = self._penalty = 0  # lingers to skip, after one that found nothing
        self.lingers = True  # whether it may spin for a moment, rather than sleep, for a packet

    async def run(self) -> None:
        if (descriptor := self._port.medium.fileno()) is None:
            await self._keep_time()
            return
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._receive, descriptor, name="receive")
            nursery.start_soon(self._raise_error, name="errors")
            await self._keep_time()

    async def _keep_time(self) -> None:
        try:
            if self._clock.heap:
                await self._raise_error()
            else:
                await self._fire_timers()
        finally:
            self._timers.drop()

    async def _raise_error(self) -> None:
        if error := await self._errors.get():
            raise error

    @property
    def is_passive(self) -> bool:
        """Whether `run` only waits for an error, so that `stop` ends it."""
        return self._clock.heap is not None and self._port.medium.fileno() is None

    def stop(self) -> None:
        self._errors.put(None)

    def pause(self) -> None:
        self._paused = True
        self._timers.hold()
        self._port.pause()

    def resume(self) -> None:
        self._paused = False
        self._timers.release()
        self._port.resume()
        self._resumed.wake()

    def halt(self) -> None:
        """From now on the node sends and hears nothing, and none of its timers fires."""
        self._port.powered = False
        self._timers.drop()

    async def _receive(self, descriptor: int) -> None:
        self._runnable = runnable_tasks()
        self._receiving = True
        try:
            while True:
                await trio.lowlevel.wait_readable(descriptor)
                if self._paused:
                    await self._resumed.wait()
                else:
                    await self._stay_awake()
        finally:
            self._receiving = False

    async def _stay_awake(self) -> None:
        """Takes packets for as long as they follow each other closely, and nothing else is due."""
        medium, runnable = self._port.medium, self._runnable
        for _ in range(_ROUNDS):
            medium.drain()
            if self._abstains():
                return
            if runnable:
                # Twice, since trio may run this task before those that the packets have woken.
                await trio.lowlevel.cancel_shielded_checkpoint()
                await trio.lowlevel.cancel_shielded_checkpoint()
            if runnable or self._lent or not self._linger():
                return

    async def linger_for(self, completions: Sized) -> None:
        """Takes packets in the caller's task, until there are completions or others have work."""
        if self._clock.heap or self._abstains():
            return
        medium, runnable, now = self._port.medium, self._runnable, self._clock.now
        if runnable or now() >= self._next_round:
            self._lent = True
            try:
                await trio.lowlevel.checkpoint()  # now, while the answer is still on its way
            finally:
                self._lent = False
            self._next_round = now() + _TURN
        else:
            await trio.lowlevel.checkpoint_if_cancelled()
        for _ in range(_ROUNDS):
            if completions or runnable or self._wake_at <= now() or not self._linger():
                return
            try:
                medium.drain()
            except BaseException as error:  # the node failed, so the program must not catch it
                self._errors.put(error)
                self._receiving = False
                return

    async def serve_command(
        self, descriptor: int, serve: Callback, stay_awake: Callable[[], bool]
    ) -> None:
        """`stay_awake` serves calls, packets and timers. It says whether that paid."""
        while True:
            await trio.lowlevel.wait_readable(descriptor)
            serve()
            if self._abstain or not self._receiving:
                self._abstain = max(self._abstain - 1, 0)
                continue
            self._wake_at, self._sleep.deadline = 0, math.inf
            try:
                if stay_awake():
                    self._penalty = 0
                else:  # others in this process may have been kept waiting
                    self._abstain = self._penalty = min(2 * self._penalty + 1, _LONGEST_ABSTENTION)
            finally:
                self._wake_at = NEVER
                self._wake_by(self._timers.heap.next_deadline())

    def fail(self, error: BaseException) -> None:
        """For what the engines have raised in another task than ours."""
        self._errors.put(error)

    def _abstains(self) -> bool:
        """Whether to sleep at once this time."""
        if self._abstain:
            self._abstain -= 1
            return True
        return self._lent or not (self.lingers and self._receiving)

    def _linger(self) -> bool:
        if self._paused or not (self._receiving and self._port.powered):
            return False
        if self._port.medium.linger():
            self._penalty //= 2
            return True
        self._abstain = self._penalty = min(2 * self._penalty + 1, _LONGEST_ABSTENTION)
        return False

    def _wake_by(self, deadline: int) -> None:
        if deadline < self._wake_at:
            self._wake_at = deadline
            self._sleep.deadline = self._clock.trio_time(deadline)

    async def _fire_timers(self) -> None:
        timers, port = self._timers.heap, self._port
        while True:
            self._wake_at = timers.next_deadline()
            deadline = math.inf if self._wake_at == NEVER else self._clock.trio_time(self._wake_at)
            with trio.CancelScope(deadline=deadline) as self._sleep:
                await trio.sleep_forever()
            self._wake_at = 0
            while self._paused:
                await self._resumed.wait()
            # If this process was kept waiting, the answer that a timer misses may be here by now.
            port.medium.drain()
            now = self._clock.now()
            while timers.fire_next(now):
                pass
