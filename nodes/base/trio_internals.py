"""Every use of trio's private parts, which are why pyproject.toml bounds trio's version.

trio has no public way to seed its scheduler, to ask cheaply whether a task can run, to turn its
loop by hand, or to leave a run whose tasks will not end.
"""

import random
import signal
import sys
import types
import warnings
from collections.abc import Awaitable, Callable, Generator, Iterator, Sequence, Sized
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import trio

# trio.testing has the same two, but importing it imports pytest, which slows every node's start.
from trio._core import _run
from trio._core._generated_run import wait_all_tasks_blocked as wait_all_tasks_blocked
from trio._core._mock_clock import MockClock as MockClock
from trio._core._traps import WaitTaskRescheduled
from trio._signals import SignalReceiver
from trio.lowlevel import Abort, Task

AWAITING_A_SIGNAL = SignalReceiver.__anext__.__code__
_NOTHING: Any = None  # in place of an outcome
_globals: Any = _run  # which a seeded run replaces while it has the thread


@types.coroutine
def park(tasks: list[Task], why: object) -> Generator[object, Any, None]:
    """Waits in `tasks` for `wake_all`, at a third of the cost of wait_task_rescheduled."""
    task = _run.GLOBAL_RUN_CONTEXT.task
    task.custom_sleep_data = why
    tasks.append(task)

    def abort(_: object) -> Abort:
        tasks.remove(task)
        return Abort.SUCCEEDED

    if cancellation := (yield WaitTaskRescheduled(abort)):
        cancellation.unwrap()


def wake_all(tasks: list[Task]) -> None:
    """Unlike trio.lowlevel.reschedule, this works between a workbench's calls too."""
    for task in tasks:
        task._runner.reschedule(task, _NOTHING)
    tasks.clear()


def can_run(task: Task) -> bool:
    return task._next_send_fn is not None


def runnable_tasks() -> Sized:
    """trio's own queue, since its public statistics cost as much as taking in a packet."""
    return _run.GLOBAL_RUN_CONTEXT.runner.runq


def manual_clock() -> MockClock:
    """It only ever jumps, so it need not ask the wall's clock, which it would in every round."""
    clock = MockClock()
    clock.current_time = partial(getattr, clock, "_virtual_base")  # type: ignore[method-assign]
    return clock


class _Order(random.Random):
    def shuffle(self, tasks: Any) -> None:
        if len(tasks) > 1:  # which few rounds have
            super().shuffle(tasks)


class _NoInstruments(dict[str, Any]):
    """trio asks for a hook six times in a round, and its own table answers in Python."""

    def __init__(self, runner: _run.Runner) -> None:
        self._runner, self._table = runner, runner.instruments

    def __getattr__(self, name: str) -> Any:
        self._runner.instruments = self._table  # since a program is adding one
        return getattr(self._table, name)


class _ThreadState:
    """All that trio keeps in the thread or the process."""

    def __init__(self, seeded: bool) -> None:
        self.seeded = seeded
        self.context = dict(vars(_run.GLOBAL_RUN_CONTEXT))
        self.library = _globals.sniffio_library.name
        self.hooks = sys.get_asyncgen_hooks()
        self.scheduling = _run._ALLOW_DETERMINISTIC_SCHEDULING, _run._r

    def install(self) -> None:
        context = vars(_run.GLOBAL_RUN_CONTEXT)
        context.clear()
        context.update(self.context)
        _globals.sniffio_library.name = self.library
        sys.set_asyncgen_hooks(*self.hooks)
        if self.seeded:
            _globals._ALLOW_DETERMINISTIC_SCHEDULING, _globals._r = self.scheduling


class Rounds:
    """A run of trio that its caller turns round by round, and that stands still in between.

    It has the thread only inside `entered`, so it can live beside asyncio, a simulator's scheduler
    and other runs. A `seed` fixes the order of its tasks, and what programs draw from `random`.
    A `guest` leaves signals to its host.
    """

    def __init__(
        self,
        main: Callable[[], Awaitable[object]],
        seed: str | None,
        clock: trio.abc.Clock | None,
        instruments: Sequence[trio.abc.Instrument],
        guest: bool,
    ) -> None:
        self.finished = self._entered = False
        self._seeded = seed is not None
        # A signal would wake one of trio's own tasks, and so change the order of the others.
        self._woken_by_signals = not (guest or self._seeded)
        self._inside = inside = _ThreadState(self._seeded)
        inside.library = "trio"
        if guest:  # any other run is refused inside a run
            inside.context = {}
        if self._seeded:
            inside.scheduling = True, _Order(seed)
        self._seed = seed
        self._drawn: tuple[Any, ...] | None = None  # the state of `random`, once programs have run
        with self.entered(programs=False):
            self._runner = runner = _run.setup_runner(clock, instruments, False, True)
            if guest:
                runner.ki_manager.close()
            if not instruments:
                runner.instruments = _NoInstruments(runner)  # type: ignore[assignment]
            self._rounds = _run.unrolled_run(runner, main, (), not self._woken_by_signals)
            self.timeout = next(self._rounds)
            """For how long trio itself would now wait for a descriptor."""
        self.runnable: Sized = runner.runq
        self.awaiting_idle: Sized = runner.waiting_for_idle
        self.next_deadline = runner.deadlines.next_deadline
        self.deadlines: Callable[[], list[Any]] = partial(getattr, runner.deadlines, "_heap")
        """A cheap look at trio's heap: no deadline is earlier than `deadlines()[0][0]`."""
        self._descriptors: Sized = getattr(runner.io_manager, "_registered", range(2))
        self._jobs = runner.entry_queue.queue, runner.entry_queue.idempotent_queue
        self._no_events = type(runner.io_manager.get_events(0))()  # its type depends on the system

    @contextmanager
    def entered(self, programs: bool = True) -> Iterator[None]:
        """Inside, trio's synchronous calls work as they do in a task.

        Swapping the state of `random` is slow, and needless where no `programs` run.
        """
        if self._entered:
            yield
            return
        outside = _ThreadState(self._seeded)
        self._inside.install()
        if callers := programs and self._seeded and random.getstate():
            if self._drawn:
                random.setstate(self._drawn)
            else:
                random.seed(f"programs/{self._seed}")
        self._entered = True
        try:
            yield
        finally:
            self._entered = False
            self._inside = _ThreadState(self._seeded)
            outside.install()
            if callers:
                self._drawn = None if self.finished else random.getstate()
                random.setstate(callers)

    @property
    def main_task(self) -> Task | None:
        return None if self._runner.main_task_outcome else self._runner.main_task

    def poll(self, timeout: float) -> None:
        """Wakes the tasks whose descriptors are ready, and waits `timeout` seconds for one."""
        if not timeout and len(self._descriptors) == 1 and not any(self._jobs):
            return  # trio's own, which only tells of those jobs
        manager = self._runner.io_manager
        if events := manager.get_events(timeout):
            with nullcontext() if self._entered else self.entered():
                manager.process_events(events)

    def step(self) -> None:
        """Runs each task that can run, until it next waits."""
        if self._runner.main_task_outcome:
            self._release_signals()
        try:
            self.timeout = self._rounds.send(self._no_events)
        except StopIteration:
            self.finished = True

    def _release_signals(self) -> None:
        """trio closes this descriptor before it takes it back, and a signal may come in between."""
        if self._woken_by_signals:
            with suppress(ValueError):  # other threads have none to take back
                signal.set_wakeup_fd(-1)

    def result(self) -> Any:
        """Returns or raises as the main task did."""
        __tracebackhide__ = True
        outcome: Any = self._runner.main_task_outcome
        if error := getattr(outcome, "error", None):
            raise error
        return outcome.value

    def abandon(self) -> None:
        """Ends the run as a killed process would, whatever tasks are left."""
        if self.finished:
            return
        import ctypes

        self.finished, runner = True, self._runner
        # If the tasks were ever collected, their `finally` blocks would run outside trio.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(runner.init_task))
        runner.entry_queue.done = True  # for threads that end later
        self._release_signals()
        with warnings.catch_warnings(action="ignore"):
            self._rounds.close()
