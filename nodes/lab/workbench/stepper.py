"""Runs a lab for as long as a caller asks, and keeps it between calls."""

import atexit
import math
import weakref
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from functools import partial
from typing import Any

import trio

from nodes.base.errors import InputError, printable
from nodes.lab.lab import Lab
from nodes.lab.loop.stalls import SpinMeter, StallError, describe_waits, is_stuck
from nodes.lab.loop.step import SteppedRun
from nodes.lab.loop.virtual_clock import VirtualClock
from nodes.lab.network import loopback_block
from nodes.lab.scenario.schema import Options
from nodes.lab.workbench.job import Job
from nodes.lab.workbench.tail import TailedRecording
from nodes.link.directory import Directory

_OUTSIDE_PATIENCE = 0.1

_open: dict["Stepper", Callable[[], object]] = {}
"""Each with a weak reference to its owner. trio's loop must never fall to the garbage collector,
which would end it in the middle of some other run."""


class Stop(Enum):
    DONE = auto()
    TIME_UP = auto()
    NOTHING_LEFT = auto()


class Stepper:
    """It is also its lab's nursery, so that a task that fails leaves the lab standing."""

    lab: Lab
    clock: VirtualClock

    def __init__(self, owner: object, options: Options, directory: Directory) -> None:
        for stepper in [stepper for stepper, alive in _open.items() if alive() is None]:
            stepper.close()
        self.recording = TailedRecording()
        self.errors: list[BaseException] = []
        """What programs and hooks have raised, until the caller is told."""
        self._shown = 0  # how many events have been shown
        self._held = ExitStack()
        block = self._held.enter_context(loopback_block()) if options.commands else None
        self._run = SteppedRun(self._main, options.seed)
        _open[self] = weakref.ref(owner)
        with self._run.entered():
            while self._run.step():
                pass
            self.clock = VirtualClock(self._nursery)
            self.clock.entered = self._run.entered
            self.lab = Lab(
                self,
                options,
                block,
                clock=self.clock,
                directory=directory,
                recording=self.recording,
            )

    async def _main(self) -> None:
        self._root = trio.lowlevel.current_task()
        async with trio.open_nursery() as self._nursery:
            await trio.sleep_forever()

    @property
    def cancel_scope(self) -> trio.CancelScope:
        return self._nursery.cancel_scope

    def start_soon(self, function: Callable[[], Awaitable[object]], /, *, name: Any = None) -> None:
        job = self.job(name or "a node's engines or hook")
        with self._run.entered():
            self._nursery.start_soon(partial(job.run, function), name=name)

    def job(self, name: str) -> Job:
        return Job(name, self.errors.append, self._run.entered)

    @property
    def closed(self) -> bool:
        return self not in _open

    @contextmanager
    def entered(self) -> Iterator[None]:
        if self.closed:
            raise InputError("the workbench has been closed")
        with self._run.entered():
            yield

    def next_deadline(self) -> int:
        clock = self.clock
        due = min(clock.heap.next_deadline(), clock.lab_time(self._run.next_deadline()))
        return max(due, clock.now())

    def run(self, until: int, done: Callable[[], object] | None = None) -> Stop:
        """Until the time, or the first instant at which `done` holds or something fails.

        All that is due at that instant happens too. With `done`, the clock stays where it is once
        nothing is left to happen. The caller then raises `errors`.
        """
        self.check_not_inside()
        try:
            self.clock.refresh()
            # A simulator calls at every edge of its clock, and mostly nothing is due.
            if not (done or self.closed or self._run.ready()) and self.next_deadline() > until:
                self.clock.move_to(until)
                return Stop.TIME_UP
            with self.entered():
                return self._run_until(until, done)
        except KeyboardInterrupt:
            self.errors[:] = [e for e in self.errors if not isinstance(e, KeyboardInterrupt)]
            raise
        finally:
            self.clock.horizon = 0
            self._show_output()

    def _run_until(self, until: int, done: Callable[[], object] | None) -> Stop:
        run, clock = self._run, self.clock
        patience, meter = 0.0, SpinMeter()
        while not run.interrupted:
            over = bool(self.errors or (done and done()))
            clock.horizon = 0 if over else until
            if run.step(patience):
                patience = 0
                if meter.spinning():
                    why = "a program keeps busy while time stands still: a loop must wait or sleep"
                    raise StallError(self.report(why))
            elif clock.refresh():
                continue
            elif over:
                break
            elif (deadline := run.next_deadline()) != math.inf and clock.lab_time(
                deadline
            ) <= until:
                run.skip_to_next_deadline()
            elif deadline != math.inf or not done:
                clock.move_to(max(until, clock.now()))
                return Stop.TIME_UP
            elif not is_stuck(self._root):
                patience = _OUTSIDE_PATIENCE
            else:
                return Stop.NOTHING_LEFT
        return Stop.DONE

    def settle(self) -> None:
        """Does all that is due now. From inside a program, that is under way already."""
        if not self._run.stepping:
            self.run(self.clock.now())
            self.raise_errors()

    def check_not_inside(self) -> None:
        if self._run.stepping:
            raise InputError("a program or a hook cannot run or close the workbench; use await")

    def raise_errors(self, first: Sequence[BaseException] = ()) -> None:
        """Raises one error, with notes of any others that came at the same instant."""
        errors = list(dict.fromkeys([*first, *self.errors]))
        self.errors.clear()
        for other in errors[1:]:
            errors[0].add_note(f"also {other!r}, {other.__notes__[-1]}")
        if errors:
            raise errors[0]

    def report(self, why: str, *more: str) -> str:
        return printable("\n  ".join([why, *more, *describe_waits(self._root)]))

    def _show_output(self) -> None:
        events, self._shown = self.recording.log[self._shown :], len(self.recording.log)
        for event in events:
            if (event["layer"], event["event"]) == ("program", "output"):
                print(printable(f"{event['node']}: {event['text']}"))

    def close(self) -> None:
        if self.closed:
            return
        run = self._run
        self.check_not_inside()
        del _open[self]
        with run.entered():
            self.lab.close()
            while not (run.finished or run.interrupted):
                if run.step() or run.finished:
                    continue
                if run.next_deadline() != math.inf:  # a program has shielded its clean-up
                    run.skip_to_next_deadline()
                elif is_stuck(self._root):
                    break
                else:  # a thread is still at work
                    run.step(_OUTSIDE_PATIENCE)
            run.abandon()
        self._held.close()


@atexit.register
def _close_all() -> None:
    for stepper in list(_open):
        stepper.close()
