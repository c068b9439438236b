"""Leaves trio.run although some tasks will not end, as a killed process would leave them.

A shielded cleanup may wait for a peer that has gone, and a thread cannot be cancelled at all. trio
waits for both by design, so the only way out is an error in its own loop.
"""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import trio

from nodes.lab.loop.stalls import is_stuck

T = TypeVar("T")

_NAP = 0.02


class _Abandoned(BaseException):
    def __init__(self, result: Any) -> None:
        self.result = result


def abandonable(run: Callable[[], T]) -> T:
    """Wraps a call of trio.run in which `abandon_after` may be used."""
    try:
        return run()
    except trio.TrioInternalError as error:
        if not isinstance(error.__cause__, _Abandoned):
            raise
        result: T = error.__cause__.result
        return result


def abandon_after(grace: float, main: trio.lowlevel.Task, result: object) -> None:
    """Unless `main` has ended within `grace` seconds, the run gives `result` without it."""

    async def wait() -> None:
        deadline = time.monotonic() + grace
        await trio.sleep(grace)
        # Virtual time does not wait for a thread or a file, so those get their grace by the wall.
        while time.monotonic() < deadline and not is_stuck(main):
            await trio.to_thread.run_sync(time.sleep, _NAP, limiter=trio.CapacityLimiter(1))
        await trio.lowlevel.checkpoint()
        await _break_loop(result)

    trio.lowlevel.spawn_system_task(wait)


async def _break_loop(result: object) -> None:
    import ctypes

    def abort(_: object) -> trio.lowlevel.Abort:
        raise _Abandoned(result)

    # If the tasks were ever collected, their `finally` blocks would run outside trio.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(trio.lowlevel.current_root_task()))
    trio.lowlevel.current_trio_token()._reentry_queue.done = True  # for threads that end later
    with trio.CancelScope() as scope:
        scope.cancel()
        await trio.lowlevel.wait_task_rescheduled(abort)  # trio's loop calls `abort` at once
