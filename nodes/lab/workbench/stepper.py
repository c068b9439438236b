"""Runs a lab for as long as a caller asks, and keeps it between calls."""

import atexit
import signal
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import trio

from nodes.base.errors import InputError, printable
from nodes.base.timers import NEVER
from nodes.lab.lab import Lab
from nodes.lab.loop.stalls import StallError, stall_report
from nodes.lab.loop.step import Loop, Stop, virtual_clock
from nodes.lab.scenario.schema import Options
from nodes.lab.workbench.job import Job
from nodes.lab.workbench.tail import TailedRecording

_open: dict["Stepper", Callable[[], object]] = {}
"""Each with a weak reference to its owner. trio's loop must never fall to the garbage collector,
which would end it in the middle of some other run."""


class Stepper:
    """It is also its lab's nursery, so that a task that fails leaves the lab standing."""

    def __init__(self, owner: object, options: Options) -> None:
        for stepper in [stepper for stepper, alive in _open.items() if alive() is None]:
            stepper.close()
        self.recording = TailedRecording()
        self.errors: list[BaseException] = []
        """What programs and hooks have raised, until the caller is told."""
        self._shown = 0  # how many events have been shown
        self._entered = False
        self.loop = loop = Loop(self._main, True, options.seed, guest=True)
        with self._inside():
            loop.run(0)
            clock = virtual_clock(self._nursery)
            assert clock
            self.clock, clock.entered = clock, self._inside
            try:
                self.lab = Lab(self, options, clock, recording=self.recording)
            except BaseException:
                loop.rounds.abandon()
                raise
        _open[self] = weakref.ref(owner)

    async def _main(self) -> None:
        self._root = trio.lowlevel.current_task()
        async with trio.open_nursery() as self._nursery:
            await trio.sleep_forever()

    @property
    def cancel_scope(self) -> trio.CancelScope:
        return self._nursery.cancel_scope

    def start_soon(self, function: Callable[[], Awaitable[object]], /, *, name: Any = None) -> None:
        job = self.job(name or "a node's engines or hook")
        with self._inside():
            self._nursery.start_soon(partial(job.run, function), name=name)

    def job(self, name: str) -> Job:
        return Job(name, self.errors.append, self._inside)

    @property
    def closed(self) -> bool:
        return self not in _open

    @contextmanager
    def entered(self) -> Iterator[None]:
        if self.closed:
            raise InputError("the workbench has been closed")
        with self._inside():
            yield

    @contextmanager
    def _inside(self) -> Iterator[None]:
        """The first Ctrl-C leaves the run whole. The second breaks into a task that never waits."""
        if self._entered:
            yield
            return
        loop = self.loop

        def on_interrupt(number: int, frame: FrameType | None) -> None:
            if loop.interrupted and not trio.lowlevel.currently_ki_protected():
                raise KeyboardInterrupt
            loop.interrupted = True

        ours = threading.current_thread() is threading.main_thread() and (
            signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        self._entered, loop.interrupted = True, False
        if ours:
            signal.signal(signal.SIGINT, on_interrupt)
        try:
            with loop.rounds.entered():
                yield
        finally:
            self._entered = False
            if ours:
                signal.signal(signal.SIGINT, signal.default_int_handler)
        if loop.interrupted:
            raise KeyboardInterrupt

    def run(self, until: int, done: Callable[[], object] | None = None) -> Stop:
        """Until the time, or the first instant at which `done` holds or something fails.

        All that is due at that instant happens too. With `done`, the clock stays where it is once
        nothing is left to happen. The caller then raises `errors`.
        """
        self.check_not_inside()
        loop = self.loop
        try:
            if not (done or self.closed):
                # A simulator calls at every edge of its clock, and mostly nothing is due.
                loop.rounds.poll(0)
                if loop.next_deadline() > until:
                    self.clock.move_to(until)
                    return Stop.TIME_UP
            with self.entered():
                stop = loop.run(until, lambda: self.errors or (done and done()), leap=not done)
        except KeyboardInterrupt:
            self.errors[:] = [e for e in self.errors if not isinstance(e, KeyboardInterrupt)]
            raise
        finally:
            self._show_output()
        if stop is Stop.SPINNING:
            why = "a program keeps busy while time stands still: a loop must wait or sleep"
            raise StallError(self.report(why))
        return stop

    def settle(self) -> None:
        """Does all that is due now. From inside a program, that is under way already."""
        if not self.loop.running:
            self.run(self.clock.now())
            self.raise_errors()

    def check_not_inside(self) -> None:
        if self.loop.running:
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
        return stall_report(self._root, why, *more)

    def _show_output(self) -> None:
        events, self._shown = self.recording.log[self._shown :], len(self.recording.log)
        for event in events:
            if (event["layer"], event["event"]) == ("program", "output"):
                print(printable(f"{event['node']}: {event['text']}"))

    def close(self) -> None:
        if self.closed:
            return
        self.check_not_inside()
        del _open[self]
        with self._inside():
            self.lab.close()
            self.loop.wind_up(NEVER)
            self.loop.rounds.abandon()


@atexit.register
def _close_all() -> None:
    for stepper in list(_open):
        stepper.close()
