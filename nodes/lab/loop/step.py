"""The one loop under a scenario, a test and a workbench: it runs tasks, then timers, then time."""

import time
from collections.abc import Awaitable, Callable, Sequence
from enum import Enum, auto
from typing import Any

import trio

from nodes.base.progress import note_progress
from nodes.base.timers import NEVER, SECOND, Callback
from nodes.base.trio_internals import MockClock, Rounds, manual_clock
from nodes.lab.loop.stalls import Detector, awaits_input, is_stuck
from nodes.lab.loop.virtual_clock import VirtualClock

_NAP = 0.05  # seconds to wait for a descriptor or a thread, before looking round again
_CURRENT: "trio.lowlevel.RunVar[Loop | None]" = trio.lowlevel.RunVar("loop", None)


class Stop(Enum):
    DONE = auto()
    TIME_UP = auto()
    STALLED = auto()
    SPINNING = auto()


class Loop:
    """In virtual time the seed fixes the order of everything. Its times count from its start.

    In real time it only turns trio, on trio's `clock`, so that a run can be left.
    """

    def __init__(
        self,
        main: Callable[[], Awaitable[object]],
        virtual: bool,
        seed: object,
        *,
        guest: bool = False,
        clock: trio.abc.Clock | None = None,
        instruments: Sequence[trio.abc.Instrument] = (),
    ) -> None:
        self.virtual = virtual
        self._mock = mock = manual_clock()
        self.rounds = rounds = Rounds(
            main, str(seed) if virtual else None, mock if virtual else clock, instruments, guest
        )
        self.clock = self.own_clock = VirtualClock(mock, rounds)
        """A lab's, while there is one."""
        self.detector = Detector()
        self.on_stop: Callable[[Stop], object] = lambda stop: None
        """Is told when `complete` meets a stall or a spin."""
        self.ticks = 0  # a measure of work that repeats exactly: turns of the loop, and timers
        self.budget = NEVER  # of ticks, past which the run counts as spinning
        self.running = self.interrupted = False
        self._until = NEVER
        self._limits: dict[Callback, int] = {}
        self._leaving: tuple[int, object] | None = None
        with rounds.entered(programs=False):
            _CURRENT.set(self)

    def now(self) -> int:
        return self.clock.start_ns + self.clock.now()

    def next_deadline(self) -> int:
        """When there is next something to do, which may be now."""
        clock, rounds = self.clock, self.rounds
        if rounds.runnable or rounds.awaiting_idle:
            return self.now()
        due = min(clock.heap.next_deadline(), clock.lab_time(rounds.next_deadline()))
        return NEVER if due == NEVER else clock.start_ns + max(due, clock.now())

    def run(self, until: int, done: Callable[[], object] | None = None, leap: bool = False) -> Stop:
        """Until the time, or the first instant at which `done` holds, and through that instant.

        Once nothing is left to happen, the clock stays where it is, unless it is to `leap`.
        """
        self._until, self.running = until, True
        try:
            with self.rounds.entered():
                return self._turn(done, leap)
        finally:
            self.running, self.clock.time.horizon = False, 0

    @trio.lowlevel.enable_ki_protection
    def _turn(self, done: Callable[[], object] | None, leap: bool) -> Stop:
        rounds, trio_now, spins = self.rounds, self._mock.current_time, self.detector.spins
        while not (rounds.finished or self.interrupted):
            clock, over = self.clock, done and done()
            clock.time.horizon = 0 if over else self._until - clock.start_ns
            rounds.poll(0)
            before = clock.heap.fired
            fired = clock.fire_timers()
            if rounds.runnable or rounds.next_deadline() <= trio_now():
                rounds.step()
            elif fired:
                pass
            elif rounds.awaiting_idle:
                rounds.poll(rounds.timeout)
                rounds.step()
            elif over:
                break
            elif stop := self._pass_time(leap):
                return stop
            else:
                continue
            self.ticks += 1 + clock.heap.fired - before
            if spins(trio_now()) or self.ticks - clock.heap.fired_in_vain >= self.budget:
                return Stop.SPINNING
        return Stop.DONE

    def _pass_time(self, leap: bool) -> Stop | None:
        """No task can run, and no timer comes before trio's next deadline and the horizon."""
        rounds, clock, main = self.rounds, self.clock, self.rounds.main_task
        deadline, timer = rounds.next_deadline(), clock.heap.next_deadline()
        due, until = clock.lab_time(deadline), self._until - clock.start_ns
        if leap or timer != NEVER or (due != NEVER and not awaits_input(main)):
            if due != NEVER and due <= until:
                self._mock.jump(deadline - self._mock.current_time())
                return None
            if self._until != NEVER:
                clock.move_to(max(until, clock.now()))
            return Stop.TIME_UP
        # The poll comes second, since a thread may wake a task and end at any moment.
        stalled = self.detector.stalled(main)
        rounds.poll(0 if stalled else _NAP)
        if awaits_input(main):
            note_progress()
        return Stop.STALLED if stalled and not rounds.runnable else None

    def complete(self) -> Any:
        """Stands in for trio.run."""
        __tracebackhide__ = True
        rounds = self.rounds
        with rounds.entered():
            try:
                while not (rounds.finished or self._leaving):
                    if self.virtual:
                        self._run_to_limit()
                    else:
                        rounds.poll(rounds.timeout)
                        rounds.step()
                if self._leaving:
                    grace, result = self._leaving
                    self.interrupted, self.budget = False, NEVER
                    if not self.wind_up(grace):
                        return result
            finally:
                rounds.abandon()
        return rounds.result()

    def _run_to_limit(self) -> None:
        stop = self.run(min(self._limits.values(), default=NEVER))
        if stop is Stop.TIME_UP:
            for callback in [one for one, due in self._limits.items() if due <= self.now()]:
                del self._limits[callback]
                callback()
        elif stop is not Stop.DONE:
            self.on_stop(stop)
            if stop is Stop.STALLED and not self._leaving:
                self.rounds.poll(_NAP)  # only a signal can end this

    def limit(self, time_ns: int, callback: Callback) -> Callback:
        """Unlike a deadline, a limit is nothing left to happen. Gives a call that lifts it."""

        def lift() -> None:
            self._limits.pop(callback, None)
            if not self._leaving:
                self._until = min(self._limits.values(), default=NEVER)

        self._limits[callback] = due = self.now() + time_ns
        self._until = min(self._until, due)
        return lift

    def leave(self, grace: int, result: object = None) -> None:
        """Unless the main task ends within `grace`, `complete` gives `result` without it.

        A shielded cleanup may wait for a peer that has gone, and a thread cannot be cancelled.
        """
        self._leaving, self.interrupted = (grace, result), True

    def wind_up(self, grace: int) -> bool:
        """Whether the tasks end, as they have been told to. Threads get `grace` by the wall."""
        rounds, end = self.rounds, time.monotonic() + grace / SECOND
        while not (rounds.finished or self.interrupted):
            if self.virtual:
                self.run(min(self.now() + grace, NEVER), leap=True)
                if rounds.finished or (rounds.main_task and is_stuck(rounds.main_task)):
                    break
                rounds.poll(0 if rounds.runnable else _NAP)
            else:
                rounds.poll(min(rounds.timeout, _NAP))
                rounds.step()
            if time.monotonic() > end:
                break
        return rounds.finished


def current_loop() -> Loop | None:
    return _CURRENT.get()


def virtual_clock(nursery: trio.Nursery) -> VirtualClock | None:
    """For a new lab, or None if trio runs on the wall's clock. A loop drives one at a time."""
    loop, mock = current_loop(), trio.lowlevel.current_clock()
    if not isinstance(mock, MockClock):
        return None
    driver = loop if loop and loop.virtual and loop.clock is loop.own_clock else None
    clock = VirtualClock(mock, driver.rounds if driver else None)
    if driver:
        driver.clock = clock

    async def keep_time() -> None:
        try:
            await clock.run()
        finally:
            if driver:
                driver.clock = driver.own_clock

    nursery.start_soon(keep_time, name="the lab's clock")
    return clock
