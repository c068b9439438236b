"""A program that a workbench has started."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Any

import trio

from nodes.base.errors import leaves


class Job:
    """`result` is what the program returned, and `error` what it raised."""

    def __init__(
        self,
        name: str,
        failed: Callable[[BaseException], None],
        entered: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.name = name
        self.done = False
        self.result: Any = None
        self.error: BaseException | None = None
        self.task: trio.lowlevel.Task | None = None
        self._failed = failed
        self._entered = entered
        self._returned = False
        self._scope = trio.CancelScope()

    def __repr__(self) -> str:
        if not self.done:
            state = "running"
        elif self.error:
            state = f"raised {self.error!r}"
        else:
            state = f"returned {self.result!r}" if self._returned else "cancelled"
        return f"<{self.name}: {state}>"

    async def run(self, work: Callable[[], Awaitable[object]]) -> None:
        self.task = trio.lowlevel.current_task()
        try:
            with self._scope:
                self.result = await work()
                self._returned = True
        except BaseException as raised:
            errors = [leaf for leaf in leaves(raised) if not isinstance(leaf, trio.Cancelled)]
            if not errors:
                raise
            self.error = errors[0] if len(errors) == 1 else raised
            self.error.add_note(f"raised by {self.name}")
            self._failed(self.error)
        finally:
            self.done, self.task = True, None

    def cancel(self) -> None:
        """The program ends when the lab next runs."""
        with self._entered():
            self._scope.cancel()

    def outcome(self) -> Any:
        if self.error:
            raise self.error
        if not self._returned:
            raise RuntimeError(f"{self.name} has no result: it was cancelled, or its node killed")
        return self.result
