"""Spreads runs over an executor, and gives their outcomes back in the order of their plans."""

import gc
import multiprocessing
import os
import pickle
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import (
    BrokenExecutor,
    Executor,
    Future,
    InvalidStateError,
    ProcessPoolExecutor,
    wait,
)
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from functools import lru_cache
from io import StringIO
from itertools import islice
from multiprocessing.util import Finalize
from typing import Any, TypeVar

from nodes.base.errors import InputError
from nodes.base.scratch import guarded, scratch_folder
from nodes.lab.explore.forks import forking
from nodes.lab.processes.signals import Interrupts
from nodes.lab.scenario.model import Scenario, build_scenario

T = TypeVar("T")
R = TypeVar("R")

_TASKS_AHEAD = 512  # enough to keep a cluster busy
_GRACE = 1.0  # seconds for runs whose outcomes nobody waits for any more
_LOOK = 0.05  # seconds between looks for a signal
_ONE_AT_A_TIME = threading.Lock()
INTERRUPTED = "it was interrupted"


class WorkerDied(InputError):
    found: Any = None  # what a search had found until then


class _Stops(Interrupts):
    """The first signal stops the `spread` that is under way, and a second every later one."""

    answered = False

    def due(self) -> bool:
        fresh = bool(self.first) and not self.answered
        self.answered |= fresh
        return fresh or self.hurried

    @property
    def status(self) -> int:
        """As a shell gives it."""
        return 128 + (self.first or signal.SIGINT)


_stops = _Stops()


@contextmanager
def interruptible() -> Iterator[_Stops]:
    """Makes Ctrl-C, SIGTERM and SIGHUP raise only in `spread`, where no outcome can be lost."""
    global _stops
    try:
        with _stops.caught():
            yield _stops
    finally:
        if _stops.first:  # the command is on its way out, and keeps its status
            signal.signal(_stops.first, signal.SIG_IGN)
        _stops = _Stops()


@contextmanager
def alone() -> Iterator[None]:
    """Holds the process for one run: the scheduler's seed and sys.stdout belong to all threads."""
    with _ONE_AT_A_TIME, redirect_stdout(StringIO()):
        yield


@lru_cache(maxsize=4)
def _rebuilt(packed: bytes) -> Scenario:
    """A scenario holds functions, so what travels is its document."""
    return build_scenario(*pickle.loads(packed))


def _work(function: Callable[..., R], packed: bytes, items: list[T], *more: Any) -> list[R]:
    return [function(_rebuilt(packed), item, *more) for item in items]


def spread(
    executor: Executor | None,
    function: Callable[..., R],
    scenario: Scenario,
    items: Iterable[T],
    *more: Any,
    chunk: int = 1,
) -> Iterator[R]:
    """`function(scenario, item, *more)` for each item. Without an executor, it runs here.

    If it is cut short, it first gives the later outcomes that are there, so some may be skipped.
    """
    if executor is None:
        yield from (function(scenario, item, *more) for item in items)
        return
    packed = pickle.dumps((scenario.name, scenario.document, scenario.base))
    pending: deque[Future[list[R]]] = deque()
    rest = iter(items)
    try:
        while True:
            while len(pending) < _TASKS_AHEAD and (some := list(islice(rest, chunk))):
                pending.append(executor.submit(_work, function, packed, some, *more))
            if not pending:
                return
            if _stops.due():
                raise KeyboardInterrupt
            if pending[0].done() or wait([pending[0]], _LOOK).done:
                yield from pending.popleft().result()
    except (BrokenExecutor, KeyboardInterrupt) as error:
        for future in pending:
            if future.done() and not future.cancelled() and not future.exception():
                yield from future.result()
        # A signal to the whole process group ends the workers too.
        if _stops.due() or isinstance(error, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise WorkerDied("a worker died: does a program exit or crash its process?") from None
    finally:
        for future in pending:
            future.cancel()


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _start_worker(lifeline: Any, held_by_parent: Any) -> None:
    def leave_with_parent() -> None:
        lifeline.poll(None)
        os._exit(0)

    held_by_parent.close()
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):  # a fork has its parent's handlers
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=leave_with_parent, daemon=True).start()
    held = ExitStack()
    held.enter_context(forking())
    Finalize(None, held.close, exitpriority=0)  # a worker leaves without atexit
    gc.freeze()


class _Pool(ProcessPoolExecutor):
    """When a worker dies, Python 3.11 fails even the cancelled futures, and that raises."""

    def submit(self, function: Callable[..., R], /, *arguments: Any, **options: Any) -> Future[R]:
        future = super().submit(function, *arguments, **options)
        future.__class__ = _Future
        return future


class _Future(Future[Any]):
    def set_exception(self, exception: BaseException | None) -> None:
        with suppress(InvalidStateError):
            super().set_exception(exception)


@contextmanager
def local_workers(count: int) -> Iterator[Executor]:
    """Processes that end with the block, or with this process however it dies."""
    lifeline, held = multiprocessing.Pipe(duplex=False)
    with lifeline, held, guarded():  # which removes what a worker that is cut short leaves
        pool = _Pool(count, initializer=_start_worker, initargs=(lifeline, held))
        try:
            yield pool
        finally:
            # By a signal, since a worker that is stuck in C would not notice its lifeline.
            workers = list((pool._processes or {}).values())

            def kill_all() -> None:
                for worker in workers:
                    worker.kill()

            impatience = threading.Timer(_GRACE, kill_all)
            impatience.start()
            pool.shutdown(cancel_futures=True)
            impatience.cancel()


@contextmanager
def dask_workers(address: str, count: int) -> Iterator[Executor]:
    """`address` is a scheduler's, or `local` for a cluster of `count` processes on this machine."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--dask needs Dask: pip install 'rdmalab[dask]'") from None
    connect: Callable[..., Any] = Client
    with scratch_folder() as scratch:
        local = {"n_workers": count, "threads_per_worker": 1, "dashboard_address": None}
        remote = {"address": address, "timeout": 10}
        arguments = {**local, "local_directory": scratch} if address == "local" else remote
        try:
            client = connect(set_as_default=False, **arguments)
        except (OSError, ValueError) as error:
            raise InputError(f"--dask: cannot use the scheduler at {address}: {error}") from None
        with client:
            yield client.get_executor(pure=False)
