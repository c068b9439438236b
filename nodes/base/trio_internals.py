"""Every use of trio's private parts, which are why pyproject.toml bounds trio's version.

trio has no public way to seed its scheduler, to ask cheaply whether a task can run, to turn its
loop by hand, or to leave a run whose tasks will not end.
"""

import _signal  # type: ignore[import-not-found]
import atexit
import os
import random
import signal
import sys
import threading
import types
import warnings
from collections.abc import Awaitable, Callable, Generator, Iterator, Sequence, Sized
from contextlib import contextmanager, nullcontext, suppress
from contextvars import copy_context
from functools import partial
from typing import Any

import trio

# trio.testing has the same two, but importing it imports pytest, which slows every node's start.
from trio._core import _run
from trio._core._generated_run import wait_all_tasks_blocked as wait_all_tasks_blocked
from trio._core._mock_clock import MockClock as MockClock
from trio._core._traps import (
    CancelShieldedCheckpoint,
    PermanentlyDetachCoroutineObject,
    WaitTaskRescheduled,
)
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


def io_descriptor() -> int:
    """Linux's. It is readable while a task's descriptor is ready."""
    return int(_globals.GLOBAL_RUN_CONTEXT.runner.io_manager._epoll.fileno())


def seconds_to_deadline() -> float:
    runner = _run.GLOBAL_RUN_CONTEXT.runner
    return runner.deadlines.next_deadline() - runner.current_time()


def manual_clock() -> MockClock:
    """It only ever jumps, so it need not ask the wall's clock, which it would in every round."""
    clock = MockClock()
    clock.current_time = partial(getattr, clock, "_virtual_base")  # type: ignore[method-assign]
    return clock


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


def _run_alone(runner: Any, task: Any) -> None:
    """What trio's round comes to for one task, with nothing else due. Most are of that kind."""
    context = _run.GLOBAL_RUN_CONTEXT
    context.task = task
    resume, value = task._next_send_fn, task._next_send
    task._next_send_fn = task._next_send = None
    try:
        message = task.context.run(resume, value)
    except StopIteration as stop:
        message = PermanentlyDetachCoroutineObject(_globals.Value(stop.value))
    except BaseException as error:
        inner = error.__traceback__ and error.__traceback__.tb_next
        message = PermanentlyDetachCoroutineObject(_globals.Error(error.with_traceback(inner)))
    task._schedule_points += 1
    if type(message) is WaitTaskRescheduled:
        task._cancel_points += 1
        task._abort_func = message.abort_func
        if runner.ki_pending and task is runner.main_task:
            task._attempt_delivery_of_pending_ki()
        if task._cancel_status.effectively_cancelled:
            task._attempt_delivery_of_any_pending_cancel()
    elif message is CancelShieldedCheckpoint:
        runner.reschedule(task)
    elif type(message) is PermanentlyDetachCoroutineObject:
        runner.task_exited(task, message.final_outcome)
    else:
        why = f"trio cannot wait for {message!r}; is that from a library for asyncio?"
        runner.reschedule(task, TypeError(why))
        task._next_send_fn = task.coro.throw
    del context.task


def _swap_sigint(old: object, new: object) -> None:
    """The wrappers in `signal` take ten times as long, to find that a function is no enum."""
    if _signal.getsignal(signal.SIGINT) is old:
        _signal.signal(signal.SIGINT, new)


def _keep_for_ever(tasks: object) -> None:
    """If they were ever collected, their `finally` blocks would run outside trio."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(tasks))


_spare: list[tuple[Any, ...]] = []
"""The runner of the last seeded run, since making and ending one costs a tenth of a short run."""


async def _stand_by() -> None:
    """The main task of a runner that may outlast its run."""
    await trio.lowlevel.wait_task_rescheduled(lambda _: Abort.FAILED)


@atexit.register
def _give_up_spare() -> None:
    if _spare:
        _keep_for_ever(_spare.pop())


if hasattr(os, "register_at_fork"):  # whose child would share its descriptors
    os.register_at_fork(after_in_child=_give_up_spare)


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
            inside.scheduling = True, random.Random(seed)
        self._seed = seed
        self._drawn: tuple[Any, ...] | None = None  # the state of `random`, once programs have run
        self._outcome: Any = None
        self._lasting = self._seeded and not (guest or instruments or inside.context)
        self.timeout = 0.0
        """For how long trio itself would now wait for a descriptor."""
        with self.entered(programs=False):
            if self._lasting and _spare and threading.current_thread() is threading.main_thread():
                self._take_over(clock)
            else:
                self._set_up(_stand_by if self._lasting else main, clock, instruments, guest)
            runner = self._runner
            if self._lasting:
                self._stand_in = runner.main_task
                runner.main_task = runner.spawn_impl(main, (), runner.system_nursery, None)
        self.runnable: Sized = runner.runq
        self.awaiting_idle: Sized = runner.waiting_for_idle
        self.next_deadline = runner.deadlines.next_deadline
        self.deadlines: Callable[[], list[Any]] = partial(getattr, runner.deadlines, "_heap")
        """A cheap look at trio's heap: no deadline is earlier than `deadlines()[0][0]`."""
        self._descriptors: Sized = getattr(runner.io_manager, "_registered", range(2))
        self._jobs = runner.entry_queue.queue
        self._idempotent_jobs = runner.entry_queue.idempotent_queue

    def _set_up(
        self,
        main: Callable[[], Awaitable[object]],
        clock: trio.abc.Clock | None,
        instruments: Sequence[trio.abc.Instrument],
        guest: bool,
    ) -> None:
        runner: Any = _run.setup_runner(clock, instruments, False, True)
        self._runner: Any = runner
        if guest:
            runner.ki_manager.close()
        if not instruments:
            runner.instruments = _NoInstruments(runner)
        self._no_events = type(runner.io_manager.get_events(0))()  # its type depends on the system
        self._rounds = _run.unrolled_run(runner, main, (), not self._woken_by_signals)
        next(self._rounds)
        while self._lasting and runner.runq:
            self._rounds.send(self._no_events)

    def _take_over(self, clock: trio.abc.Clock | None) -> None:
        runner, self._rounds, self._no_events = _spare.pop()
        self._runner = _run.GLOBAL_RUN_CONTEXT.runner = runner
        runner.clock, runner.system_context = clock, copy_context()
        runner.asyncgens.install_hooks(runner)
        if handler := runner.ki_manager.handler:
            _swap_sigint(signal.default_int_handler, handler)
        else:
            runner.ki_manager.install(runner.deliver_ki, False)
        _run._r.shuffle([0, 0])  # as the start of a new runner's two tasks does

    def _end(self) -> None:
        """Leaves the runner to the next run, unless something of this one could reach that."""
        runner, self._lasting = self._runner, False
        traces = runner.runq, runner.asyncgens.alive, runner.trio_token, runner.ki_pending
        alone = len(runner.tasks) == 3 and len(self._descriptors) == 1
        plain = type(runner.instruments) is _NoInstruments
        on_main = threading.current_thread() is threading.main_thread()
        if _spare or any((*traces, runner.entry_queue.size())) or not (alone and plain and on_main):
            runner.reschedule(self._stand_in)
            return
        if handler := runner.ki_manager.handler:
            _swap_sigint(handler, signal.default_int_handler)
        runner._locals.clear()
        runner.deadlines._heap.clear()
        self.finished, self._outcome = True, runner.main_task_outcome
        runner.main_task, runner.main_task_outcome = self._stand_in, None
        _spare.append((runner, self._rounds, self._no_events))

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
        return None if self._outcome or self._runner.main_task_outcome else self._runner.main_task

    def poll(self, timeout: float) -> None:
        """Wakes the tasks whose descriptors are ready, and waits `timeout` seconds for one."""
        if (
            not timeout
            and len(self._descriptors) == 1
            and not (self._jobs or self._idempotent_jobs)
        ):
            return  # trio's own, which only tells of those jobs
        manager = self._runner.io_manager
        if events := manager.get_events(timeout):
            with nullcontext() if self._entered else self.entered():
                manager.process_events(events)

    def step(self) -> None:
        """Runs each task that can run, until it next waits."""
        runner = self._runner
        deadlines = runner.deadlines._heap
        if (
            self._lasting
            and len(runner.runq) == 1
            and not (runner.waiting_for_idle or runner.ki_pending)
            and not (deadlines and deadlines[0][0] <= runner.clock.current_time())
            and type(runner.instruments) is _NoInstruments
        ):
            self.timeout = 0
            _run_alone(runner, runner.runq.pop())
        else:
            if runner.main_task_outcome:
                self._release_signals()
            try:
                self.timeout = self._rounds.send(self._no_events)
            except StopIteration:
                self.finished, self._outcome = True, runner.main_task_outcome
        if self._lasting and runner.main_task_outcome:
            self._end()

    def _release_signals(self) -> None:
        """trio closes this descriptor before it takes it back, and a signal may come in between."""
        if self._woken_by_signals:
            with suppress(ValueError):  # other threads have none to take back
                signal.set_wakeup_fd(-1)

    def result(self) -> Any:
        """Returns or raises as the main task did."""
        __tracebackhide__ = True
        outcome = self._outcome or self._runner.main_task_outcome
        if error := getattr(outcome, "error", None):
            raise error
        return outcome.value

    def abandon(self) -> None:
        """Ends the run as a killed process would, whatever tasks are left."""
        if self.finished:
            return
        self.finished, runner = True, self._runner
        _keep_for_ever(runner.init_task)
        runner.entry_queue.done = True  # for threads that end later
        self._release_signals()
        with warnings.catch_warnings(action="ignore"):
            self._rounds.close()
