"""Virtual time, in which a seed fixes the order of everything."""

import math
import random
import signal
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

import trio

# trio.testing has the same two, but importing it imports pytest, which slows every node's start.
from trio._core import _run
from trio._core._generated_run import wait_all_tasks_blocked
from trio._core._mock_clock import MockClock

from nodes.base.timers import NEVER, SECOND, TimerHeap, Timers
from nodes.host.clock import Clock

__all__ = ["MockClock", "VirtualClock", "run_seeded", "wait_all_tasks_blocked"]

T = TypeVar("T")

VIRTUAL_EPOCH_NS = 1_700_000_000 * SECOND
_BURST = 128  # timers in a row, after which trio gets a round to see to signals and limits
_PATIENCE = 4  # rounds to wait for programs to settle, before sleeping is cheaper
_CLOCKS: "trio.lowlevel.RunVar[list[VirtualClock]]" = trio.lowlevel.RunVar("virtual clocks")


class VirtualClock(Clock, trio.abc.Instrument):
    """The lab's time, as an integer, and one task that fires the timers of all its nodes.

    While no other task can run, that task moves the clock from timer to timer by itself, and takes
    trio's MockClock along. It gives way to trio when a callback has woken a task, or when one of
    trio's own deadlines comes first. The clock stands still during a callback, however long that
    takes, and a callback may start timers and wake tasks.

    While it is a run's only clock and has no horizon, the task stays parked, and timers fire at the
    start of the scheduler's rounds. A task that they wake then runs in that same round.
    """

    virtual = True
    heap: TimerHeap

    def __init__(self, nursery: trio.Nursery) -> None:
        super().__init__(self._now, VIRTUAL_EPOCH_NS)
        mock = trio.lowlevel.current_clock()
        assert isinstance(mock, MockClock)
        self.heap = TimerHeap()
        self.heap.on_earlier = self._wake_by
        self.heap.advance = self._advance
        self.timers = Timers(self.now, self.heap)
        """For what belongs to no node, and so is never paused or killed."""
        self.horizon = NEVER if mock.autojump_threshold == 0 and not mock.rate else 0
        """How far the clock may move by itself. A callback may lower it."""
        self._mock = mock
        self._runner = _run.GLOBAL_RUN_CONTEXT.runner
        self._start = self._seen = mock.current_time()
        self._time = 0
        self._firing = self._alone = self._ahead = False
        self._sleeper: trio.lowlevel.Task | None = None
        self._wake_at = 0  # 0 while the task is awake
        self._scope = trio.CancelScope()
        self._jumps = self.horizon == NEVER
        self._parked: trio.lowlevel.Task | None = None
        self._error: BaseException | None = None
        self._clocks = _CLOCKS.get([])
        self._clocks.append(self)
        _CLOCKS.set(self._clocks)
        nursery.start_soon(self._run, name="the lab's clock")

    def _now(self) -> int:
        if not self._firing and (seen := self._mock.current_time()) != self._seen:
            self._seen = seen
            self._time = max(self._time, self.lab_time(seen))
        return self._time

    def trio_time(self, time_ns: int) -> float:
        return self._start + time_ns / SECOND

    def lab_time(self, trio_time: float) -> int:
        return NEVER if trio_time == math.inf else round((trio_time - self._start) * SECOND)

    def idle(self) -> bool:
        return self.heap.next_deadline() == NEVER and super().idle()

    def stop(self) -> None:
        self._scope.cancel()

    def refresh(self) -> bool:
        """Wakes the clock's task if the timer that it sleeps for has been stopped or put off."""
        stale = 0 < self._wake_at < self.heap.next_deadline()
        if stale:
            self._wake_by(0)
        return stale

    def move_to(self, time_ns: int) -> None:
        """Only for a caller who knows that nothing is due earlier."""
        self._time, mock = time_ns, self._mock
        if (ahead := self._start + time_ns / SECOND - self._seen) > 0:
            mock.jump(ahead)
            self._seen = mock.current_time()

    def _advance(self, time_ns: int) -> bool:
        """trio's clock follows when the callback has returned."""
        runner, heap = self._runner, self.heap
        if (
            runner.runq
            or heap.next_deadline() <= time_ns
            or not self._alone
            or time_ns > self.horizon
            or runner.waiting_for_idle
            or self._start + (time_ns + 1) / SECOND >= runner.deadlines.next_deadline()
        ):
            return False
        self._time, self._ahead = time_ns, True
        heap.fired += 1
        return True

    def after_io_wait(self, timeout: float) -> None:
        """Only here can it be seen whether a round of the scheduler holds just one task."""
        runner = self._runner
        if self._parked and self._fire_between_rounds():
            return
        self._alone = len(runner.runq) == 1 and (
            runner.deadlines.next_deadline() > self._mock.current_time()
        )

    @property
    def _may_park(self) -> bool:
        return self._jumps and self.horizon == NEVER and len(self._clocks) == 1

    def _fire_between_rounds(self) -> bool:
        """Returns False if it has left the rest to the task."""
        if self._may_park:
            self._alone = True
            try:
                if (self._fire_timers() or self._runner.runq) and self.horizon == NEVER:
                    return True
            except BaseException as error:  # for the task to raise, since trio would only log it
                self._error = error
        task, self._parked = self._parked, None
        if task:
            self._runner.reschedule(task)
        return False

    async def _park(self) -> None:
        def abort(_: object) -> trio.lowlevel.Abort:
            self._parked = None
            return trio.lowlevel.Abort.SUCCEEDED

        self._parked = trio.lowlevel.current_task()
        try:
            await trio.lowlevel.wait_task_rescheduled(abort)
        finally:
            if self._error:
                raise self._error

    async def _run(self) -> None:
        trio.lowlevel.add_instrument(self)
        try:
            with self._scope:
                waited = 0
                while True:
                    blocked = self._fire_timers()
                    waited = 0 if self._alone else waited + 1
                    if self._may_park:
                        await self._park()
                    elif blocked or waited > _PATIENCE:
                        waited = 0
                        await self._sleep()
                    else:
                        await trio.lowlevel.cancel_shielded_checkpoint()
                        await trio.lowlevel.checkpoint_if_cancelled()
        finally:
            trio.lowlevel.remove_instrument(self)
            self._clocks.remove(self)

    @trio.lowlevel.disable_ki_protection  # so that a hook that hangs can be interrupted
    def _fire_timers(self) -> bool:
        """Returns whether the next timer is one for trio to wait for."""
        heap, runner, now = self.heap, self._runner, self._now()
        self._firing = True
        try:
            for _ in range(_BURST):
                if (due := heap.next_deadline()) > now:
                    if not self._alone or runner.runq:
                        return False
                    if (
                        due > self.horizon
                        or due >= self.lab_time(runner.deadlines.next_deadline())
                        or runner.waiting_for_idle
                    ):
                        return True
                    self.move_to(now := due)
                heap.fire()
                if self._ahead:
                    self._ahead = False
                    self.move_to(now := self._time)
            return False
        finally:
            self._firing = False

    async def _sleep(self) -> None:
        def abort(_: object) -> trio.lowlevel.Abort:
            self._wake_at = 0
            return trio.lowlevel.Abort.SUCCEEDED

        self._sleeper = trio.lowlevel.current_task()
        self._wake_at = due = self.heap.next_deadline()
        with trio.CancelScope(deadline=math.inf if due == NEVER else self.trio_time(due)) as sleep:
            await trio.lowlevel.wait_task_rescheduled(abort)
        if sleep.cancelled_caught:  # after weeks, a float no longer holds every nanosecond
            self._time = max(self._now(), due)

    def _wake_by(self, deadline: int) -> None:
        if deadline < self._wake_at and self._sleeper:
            self._wake_at = 0
            self._runner.reschedule(self._sleeper)


@contextmanager
def _seeded(seed: object) -> Iterator[None]:
    """trio shuffles runnable tasks and has no public seed, so this sets two private hooks.

    It also seeds `random`, from which programs draw such things as a reconnect's jitter.
    """
    saved = _run._ALLOW_DETERMINISTIC_SCHEDULING, _run._r.getstate(), random.getstate()
    _run._ALLOW_DETERMINISTIC_SCHEDULING = True  # type: ignore[misc]
    _run._r.seed(str(seed))
    random.seed(f"programs/{seed}")
    try:
        yield
    finally:
        _run._ALLOW_DETERMINISTIC_SCHEDULING = saved[0]  # type: ignore[misc]
        _run._r.setstate(saved[1])
        random.setstate(saved[2])


def run_seeded(
    main: Callable[[], Awaitable[T]], seed: object, instruments: Sequence[trio.abc.Instrument] = ()
) -> T:
    """Runs trio in virtual time, for a caller that looks out for stalls itself."""
    clock = MockClock(autojump_threshold=0)
    # It only ever jumps, so it need not ask the wall's clock, which a run would do in every round.
    clock.current_time = partial(getattr, clock, "_virtual_base")  # type: ignore[method-assign]

    async def to_the_end() -> T:
        try:
            return await main()
        finally:
            # trio closes this descriptor before it takes it back, and a watchdog's signal may
            # come between the two. Other threads have none to take back.
            with suppress(ValueError):
                signal.set_wakeup_fd(-1)

    with _seeded(seed):
        return trio.run(to_the_end, clock=clock, instruments=instruments)
