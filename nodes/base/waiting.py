"""Where tasks wait, and declare what for, so that the lab can tell a stall."""

from collections import deque
from collections.abc import Awaitable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Generic, TypeVar

import trio

from nodes.base.trio_internals import park, wake_all

T = TypeVar("T")

declared: dict[trio.lowlevel.Task, bool] = {}
"""For each task that has declared it, whether its wait is for something outside the run."""


@contextmanager
def _declaring(outside: bool) -> Iterator[None]:
    task = trio.lowlevel.current_task()
    declared[task] = outside
    try:
        yield
    finally:
        del declared[task]


def ignored_wait() -> AbstractContextManager[None]:
    """The block's wait for a descriptor or a thread does not keep the run from having stalled."""
    return _declaring(outside=False)


def outside_wait() -> AbstractContextManager[None]:
    """The block waits for something outside the run, such as a user's input, so it never stalls.

    While no timer of the lab is armed, virtual time waits with it.
    """
    return _declaring(outside=True)


class Waiters:
    """Tasks that wait for one thing. A report of a stall quotes `what`."""

    __slots__ = ("tasks", "what")

    def __init__(self, what: str) -> None:
        self.what = what
        self.tasks: list[trio.lowlevel.Task] = []

    def wait(self) -> Awaitable[None]:
        return park(self.tasks, self)

    def wake(self) -> None:
        if self.tasks:
            wake_all(self.tasks)


class Mailbox(Generic[T]):
    """A queue that engines fill and programs await."""

    def __init__(self, what: str) -> None:
        self.items: deque[T] = deque()
        self._waiters = Waiters(what)
        self._closed = False

    def put(self, item: T) -> None:
        self.items.append(item)
        self._waiters.wake()

    async def get(self) -> T:
        if self.items:
            await trio.lowlevel.checkpoint()
        while not self.items:
            if self._closed:
                raise trio.ClosedResourceError(f"closed while waiting for {self._waiters.what}")
            await self._waiters.wait()
        return self.items.popleft()

    def close(self) -> None:
        self._closed = True
        self._waiters.wake()
