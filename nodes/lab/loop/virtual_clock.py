"""A lab's clock in virtual time, as nodes and the loop see it."""

import trio

from nodes.base.timers import NEVER, SECOND, TimerHeap, Timers
from nodes.base.trio_internals import MockClock, Rounds
from nodes.base.virtual_time import VirtualTime
from nodes.base.waiting import Mailbox
from nodes.host.clock import Clock

VIRTUAL_EPOCH_NS = 1_700_000_000 * SECOND


class VirtualClock(Clock):
    """Without `rounds` it never moves by itself, and only follows trio's clock."""

    virtual = True
    heap: TimerHeap

    def __init__(self, mock: MockClock, rounds: Rounds | None) -> None:
        self.time = time = VirtualTime(mock, rounds)
        super().__init__(time.now, VIRTUAL_EPOCH_NS)
        self.heap, self.start_ns = time, time.start_ns
        self.move_to, self.lab_time = time.move_to, time.lab_time
        self.timers = Timers(self.now, self.heap)
        """For what belongs to no node, and so is never paused or killed."""
        self._sleep: trio.CancelScope | None = None
        self._rounds = rounds
        self._errors: Mailbox[BaseException | None] = Mailbox("an error in the lab's own timers")

    @property
    def firing(self) -> bool:
        return self.time.firing

    def trio_time(self, time_ns: int) -> float:
        return self.time.trio_time(time_ns)

    def idle(self) -> bool:
        return self.heap.next_deadline() == NEVER and super().idle()

    def stop(self) -> None:
        self._errors.put(None)
        if self._sleep:
            self._sleep.cancel()

    def pass_time(self, delay: int) -> None:
        self.time.pass_time(delay)

    @trio.lowlevel.disable_ki_protection  # so that a hook that hangs can be interrupted
    def fire_timers(self) -> bool:
        try:
            return self.time.fire_timers()
        except BaseException as error:  # a node's errors go to its driver, and not here
            self._errors.put(error)
            return True

    async def run(self) -> None:
        """The clock's task. It raises what timers do, and fires them where no loop of ours does."""

        def wake_by(deadline: int) -> None:
            sleep.deadline = min(sleep.deadline, self.trio_time(deadline))

        heap = self.heap
        while not (self._rounds or self._errors.items):
            heap.on_earlier = wake_by
            with trio.CancelScope(deadline=self.trio_time(heap.next_deadline())) as sleep:
                self._sleep = sleep
                await trio.sleep_forever()
            due = heap.next_deadline()
            if not self._errors.items and self.trio_time(due) <= trio.current_time():
                self.time.catch_up(due)  # after weeks, a float loses nanoseconds
                self.fire_timers()
        if error := await self._errors.get():
            raise error
