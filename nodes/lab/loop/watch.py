"""Ends a test or a lab that would otherwise never end, and says what its tasks were doing."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import trio

from nodes.base.timers import NEVER, SECOND, Callback
from nodes.base.units import format_duration
from nodes.lab.loop.stalls import SPINS, STALLS, StallError, stall_report
from nodes.lab.loop.step import Loop, Stop, current_loop

T = TypeVar("T")


class Watch:
    """In virtual time it adds no task, so it changes no order."""

    def __init__(self, subject: str) -> None:
        self.verdict = ""
        self._subject = subject
        self._scope = trio.CancelScope()
        self._on_verdict: Callback = lambda: None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Cancels the block at a verdict, and raises that as a StallError."""
        __tracebackhide__ = True
        self._root = trio.lowlevel.current_task()
        with self._scope:
            yield
        if self._scope.cancelled_caught:
            raise StallError(self.verdict)

    def limit(self, time_ns: int) -> Callback:
        """Gives a call that lifts the limit."""
        end = partial(self._end, f"reached its time_limit of {format_duration(time_ns)}")
        if (loop := current_loop()) and loop.virtual:
            return loop.limit(time_ns, end)
        scope = trio.CancelScope()

        async def wait() -> None:
            with scope:
                await trio.sleep(time_ns / SECOND)
                end()

        trio.lowlevel.spawn_system_task(wait)
        return scope.cancel

    def run(self, main: Callable[[], Awaitable[T]], strict: bool, grace: int, **options: Any) -> T:
        """Runs `main` on a Loop with these options, and gives it `grace` to end after a verdict.

        Only a `strict` run minds a spin, or a wait for what only a signal or a thread could bring.
        """
        __tracebackhide__ = True

        async def watched() -> T:
            __tracebackhide__ = True
            with self.watching():
                return await main()

        def judge(stop: Stop) -> None:
            if strict or stop is Stop.STALLED:
                self._end(STALLS if stop is Stop.STALLED else SPINS)

        loop = Loop(watched, **options)
        loop.detector.strict, loop.on_stop = strict, judge
        self._on_verdict = partial(loop.leave, grace)
        result: T = loop.complete()
        if self.verdict:
            raise StallError(self.verdict)
        return result

    def _end(self, why: str) -> None:
        self.verdict = self.verdict or stall_report(self._root, f"{self._subject} {why}")
        self._scope.cancel()
        self._on_verdict()


def run_virtually(
    main: Callable[[], Awaitable[T]],
    seed: object = 1,
    instruments: Sequence[trio.abc.Instrument] = (),
) -> T:
    """Runs `main` under trio in virtual time, where the seed fixes the order of everything."""
    return Watch("the lab").run(
        main, strict=False, grace=NEVER, virtual=True, seed=seed, instruments=instruments
    )
