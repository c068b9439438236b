"""A run of trio that its caller turns by hand, and that stands still between calls.

trio's guest mode would keep the thread for itself. This run takes it only during a call, so it can
live beside asyncio, a simulator's scheduler, `trio.run` and other runs like it.
"""

import random
import signal
import sys
import threading
import warnings
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import trio
from trio._core import _run

from nodes.lab.loop.virtual_clock import MockClock

_run_module: Any = _run  # its globals are replaced during a call


class _ThreadState:
    """All that trio, and a seed, keep in the thread or the process."""

    def __init__(self) -> None:
        self.context = dict(vars(_run.GLOBAL_RUN_CONTEXT))
        self.library = _run_module.sniffio_library.name
        self.hooks = sys.get_asyncgen_hooks()
        self.scheduling = _run._ALLOW_DETERMINISTIC_SCHEDULING, _run._r
        self.random = random.getstate()

    def install(self) -> None:
        context = vars(_run.GLOBAL_RUN_CONTEXT)
        context.clear()
        context.update(self.context)
        _run_module.sniffio_library.name = self.library
        sys.set_asyncgen_hooks(*self.hooks)
        _run_module._ALLOW_DETERMINISTIC_SCHEDULING, _run_module._r = self.scheduling
        random.setstate(self.random)


class SteppedRun:
    def __init__(self, main: Callable[[], Awaitable[object]], seed: object) -> None:
        self.clock = MockClock()
        self.finished = False
        self.interrupted = False
        """Set by Ctrl-C, for the caller to act on between two steps."""
        self._entered = False
        self._events: Any = None  # from the poller, which reports each only once
        self._inside = inside = _ThreadState()
        inside.context, inside.library = {}, "trio"
        inside.scheduling = True, random.Random(str(seed))
        inside.random = random.Random(f"programs/{seed}").getstate()
        with self.entered():
            self._runner = _run.setup_runner(self.clock, (), False, True)
            self._runner.ki_manager.close()
            self._rounds = _run.unrolled_run(self._runner, main, (), True)
            self._timeout = next(self._rounds)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Inside, trio's synchronous calls work as they do in a task."""
        if self._entered:
            yield
            return
        with self._deferring_interrupts():
            outside = _ThreadState()
            self._inside.install()
            self._entered = True
            try:
                yield
            finally:
                self._entered = False
                self._inside = _ThreadState()
                outside.install()

    @contextmanager
    def _deferring_interrupts(self) -> Iterator[None]:
        """The first Ctrl-C leaves the run whole. The second breaks into a task that never waits."""

        def on_interrupt(number: int, frame: FrameType | None) -> None:
            if self.interrupted and not trio.lowlevel.currently_ki_protected():
                raise KeyboardInterrupt
            self.interrupted = True

        ours = threading.current_thread() is threading.main_thread() and (
            signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        self.interrupted = False
        if ours:
            signal.signal(signal.SIGINT, on_interrupt)
        try:
            yield
        finally:
            if ours:
                signal.signal(signal.SIGINT, signal.default_int_handler)
        if self.interrupted:
            raise KeyboardInterrupt

    @property
    def stepping(self) -> bool:
        """Whether the caller is one of this run's own tasks."""
        return bool(self._rounds.gi_running)  # type: ignore[attr-defined]

    def next_deadline(self) -> float:
        return 0.0 if self._runner.runq else self._runner.deadlines.next_deadline()

    def ready(self, patience: float = 0) -> bool:
        """Whether a task can run now. Waits `patience` seconds for a socket or a thread."""
        self._events = self._events or self._runner.io_manager.get_events(patience)
        due = self.next_deadline() <= self.clock.current_time()
        return bool(self._events) or due or self._timeout == 0

    def step(self, patience: float = 0) -> bool:
        """One round of the scheduler. Returns False if no task can run until time passes."""
        if not self.ready(patience):
            return False
        runner, events, self._events = self._runner, self._events, None
        try:
            self._timeout = self._rounds.send(events)
        except StopIteration:
            self.finished = True
            assert runner.main_task_outcome
            runner.main_task_outcome.unwrap()
        return not self.finished

    def abandon(self) -> None:
        """Ends the run, whatever tasks are left."""
        with warnings.catch_warnings(action="ignore"):
            self._rounds.close()
        self.finished = True

    def skip_to_next_deadline(self) -> None:
        self.clock.jump(max(self.next_deadline() - self.clock.current_time(), 0))
