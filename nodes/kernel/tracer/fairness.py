"""Lets a waiting thread take a spin lock that another takes and releases in a loop.

A thread stops only at its calls, or at one place in its spin. If it holds the lock there, others
would never find that free. So it is stepped through its loop, and they look after each step.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from nodes.base.timers import MS, US

if TYPE_CHECKING:
    from nodes.kernel.tracer.tracee import Tracee

STEP_TIME = 600  # longer than a call of the others
_FIRST_PATIENCE, _MOST_PATIENCE, _STEPS = 100 * US, 100 * MS, 400


def _since(thread: Tracee) -> int | None:
    """When it began to wait by spinning."""
    return thread.spun_since if thread.loop else thread.streak.since if thread.streak else None


class Fairness:
    """One for each process."""

    def __init__(self) -> None:
        self._patience = _FIRST_PATIENCE  # which grows while stepping helps nobody
        self._tried: dict[tuple[int, int], tuple[int | None, int | None]] = {}
        self._stepped: Tracee | None = None
        self._waiters: list[Tracee] = []
        self._left = self._began = 0

    def look_after_step(self, thread: Tracee) -> list[Tracee]:
        """For a thread that is about to run. If any are given, it must make one step only."""
        tracer = thread.scheduler.tracer
        if self._stepped and not (self._left and tracer.stirred <= self._began):
            helped = any(_since(waiter) is None for waiter in self._waiters)
            self._patience = _FIRST_PATIENCE if helped else min(4 * self._patience, _MOST_PATIENCE)
            self._stepped = None
        if not self._stepped and (waiters := self._starved(thread, tracer.now())):
            self._stepped, self._waiters, self._began = thread, waiters, tracer.now()
            self._left = thread.loop.length + 1 if thread.loop else _STEPS
        if self._stepped is not thread:
            return []
        self._left -= 1
        return [waiter for waiter in self._waiters if waiter in thread.scheduler.idlers]

    def _starved(self, thread: Tracee, now: int) -> list[Tracee]:
        """Each pair of waits is tried once. A thread that gets to poll lacks no lock."""
        found = []
        for other in thread.scheduler.idlers:
            since, pair = _since(other), (thread.number, other.number)
            if (
                other.process is thread.process
                and since is not None
                and now - since >= self._patience
                and not (other.streak and other.streak.polls)
                and self._tried.get(pair) != (waits := (_since(thread), since))
            ):
                self._tried[pair] = waits
                found.append(other)
        return found
