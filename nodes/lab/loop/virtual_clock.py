"""A lab's virtual time: integer nanoseconds, and one heap for the timers of all its nodes."""

import math

import trio

from nodes.base.timers import NEVER, SECOND, TimerHeap, Timers
from nodes.base.trio_internals import MockClock, Rounds
from nodes.base.waiting import Mailbox
from nodes.host.clock import Clock

VIRTUAL_EPOCH_NS = 1_700_000_000 * SECOND
_BURST = 128  # timers in a row, after which the loop sees to signals and limits


class VirtualClock(Clock):
    """While no task can run, it moves from timer to timer and takes trio's clock along.

    It stands still during a callback, however long that takes, and a callback may start timers and
    wake tasks. Without `rounds` it never moves by itself, and only follows trio's clock.
    """

    virtual = True
    heap: TimerHeap

    def __init__(self, mock: MockClock, rounds: Rounds | None) -> None:
        super().__init__(self._now, VIRTUAL_EPOCH_NS)
        self.heap = TimerHeap()
        self.heap.advance = self._advance
        self.timers = Timers(self.now, self.heap)
        """For what belongs to no node, and so is never paused or killed."""
        self.horizon = 0
        """How far the clock may move by itself. A callback may lower it."""
        self.scope = trio.CancelScope()
        self._mock, self._rounds = mock, rounds
        self._start = self._seen = mock.current_time()
        self.start_ns = round(self._start * SECOND)  # by trio's clock
        self._time = 0
        self._errors: Mailbox[BaseException] = Mailbox("an error in the lab's own timers")
        self.firing = self._ahead = False
        self._deadline, self._deadline_ns = -1.0, 0  # trio's next, and that in lab time

    def _now(self) -> int:
        if not self.firing and (seen := self._mock.current_time()) != self._seen:
            self._seen = seen
            self._time = max(self._time, self.lab_time(seen))
        return self._time

    def trio_time(self, time_ns: int) -> float:
        return math.inf if time_ns == NEVER else self._start + time_ns / SECOND

    def lab_time(self, trio_time: float) -> int:
        return NEVER if trio_time == math.inf else round((trio_time - self._start) * SECOND)

    def idle(self) -> bool:
        return self.heap.next_deadline() == NEVER and super().idle()

    def stop(self) -> None:
        self.scope.cancel()

    def move_to(self, time_ns: int) -> None:
        """Only for a caller who knows that nothing is due earlier."""
        self._time, mock = time_ns, self._mock
        if (ahead := self._start + time_ns / SECOND - self._seen) > 0:
            mock.jump(ahead)
            self._seen = mock.current_time()

    def pass_time(self, delay: int) -> None:
        end, self.firing = self._now() + delay, True
        horizon, self.horizon = self.horizon, 0  # so that no callback moves the clock past it
        try:
            while (due := self.heap.next_deadline()) <= end:
                self.move_to(max(due, self._time))
                self.heap.fire()
            self.move_to(end)
        finally:
            self.firing, self.horizon = False, horizon

    def _may_reach(self, time_ns: int) -> bool:
        rounds = self._rounds
        if rounds is None or time_ns > self.horizon or rounds.runnable or rounds.awaiting_idle:
            return False
        if (deadline := rounds.next_deadline()) != self._deadline:  # seldom, between packets
            self._deadline, self._deadline_ns = deadline, self.lab_time(deadline)
        return time_ns < self._deadline_ns

    def _advance(self, time_ns: int) -> bool:
        """trio's clock follows when the callback has returned."""
        if self.heap.next_deadline() <= time_ns or not self._may_reach(time_ns):
            return False
        self._time, self._ahead = time_ns, True
        self.heap.fired += 1
        return True

    @trio.lowlevel.disable_ki_protection  # so that a hook that hangs can be interrupted
    def fire_timers(self) -> bool:
        """Those that are due, and later ones while nothing else comes first. False if none."""
        heap, now = self.heap, self._now()
        self.firing = True
        try:
            for fired in range(_BURST):
                if (due := heap.next_deadline()) > now:
                    if not self._may_reach(due):
                        return fired > 0
                    self.move_to(now := due)
                heap.fire()
                if self._ahead:
                    self._ahead = False
                    self.move_to(now := self._time)
        except BaseException as error:  # a node's errors go to its driver, and not here
            self._errors.put(error)
        finally:
            self.firing = False
        return True

    async def run(self) -> None:
        """The clock's task. It raises what timers do, and fires them where no loop of ours does."""

        def wake_by(deadline: int) -> None:
            sleep.deadline = min(sleep.deadline, self.trio_time(deadline))

        heap = self.heap
        while not (self._rounds or self._errors.items):
            heap.on_earlier = wake_by
            with trio.CancelScope(deadline=self.trio_time(heap.next_deadline())) as sleep:
                await trio.sleep_forever()
            due = heap.next_deadline()
            if self.trio_time(due) <= trio.current_time():
                self._time = max(self._now(), due)  # after weeks, a float loses nanoseconds
                self.fire_timers()
        raise await self._errors.get()
