"""Virtual time, in which a seed fixes the order of everything."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import trio

# trio.testing has the same two, but importing it imports pytest, which slows every node's start.
from trio._core import _run
from trio._core._generated_run import wait_all_tasks_blocked
from trio._core._mock_clock import MockClock

__all__ = ["MockClock", "run_virtually", "seeded_scheduler", "wait_all_tasks_blocked"]

T = TypeVar("T")


@contextmanager
def seeded_scheduler(seed: object) -> Iterator[None]:
    """trio shuffles runnable tasks and has no public seed, so this sets two private hooks."""
    saved = _run._ALLOW_DETERMINISTIC_SCHEDULING, _run._r.getstate()
    _run._ALLOW_DETERMINISTIC_SCHEDULING = True  # type: ignore[misc]
    _run._r.seed(str(seed))
    try:
        yield
    finally:
        _run._ALLOW_DETERMINISTIC_SCHEDULING = saved[0]  # type: ignore[misc]
        _run._r.setstate(saved[1])


def run_virtually(
    main: Callable[[], Awaitable[T]], seed: object, instruments: Sequence[trio.abc.Instrument] = ()
) -> T:
    clock = MockClock(autojump_threshold=0)
    with seeded_scheduler(seed):
        return trio.run(main, clock=clock, instruments=instruments)
