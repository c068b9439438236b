"""Where a command's processes stood as they crashed, or exited with a bad status."""

from __future__ import annotations

import signal
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from msgspec import to_builtins
from msgspec.structs import replace

from nodes.base.stacks import Stack, folded
from nodes.kernel.call import Call
from nodes.kernel.linux import procfs
from nodes.kernel.processes import Thread
from nodes.kernel.stacks.origins import WHOLE, Origin

if TYPE_CHECKING:
    from nodes.kernel.scheduler import Scheduler

_SURVIVED = ("CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "WINCH")
_KEPT = 16


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def is_fatal(tid: int, number: int) -> bool:
    """Of a signal that the thread is about to take."""
    if signal_name(number)[3:] in _SURVIVED or not (status := procfs.status(tid)):
        return False
    return not (status.caught_signals | status.ignored_signals) >> number - 1 & 1


class Ending(NamedTuple):
    pid: int
    status: int  # as a shell gives it
    threads: list[tuple[Origin, str]]  # with what each did, the one that ended it first

    def stacks(self) -> list[Stack]:
        first, *others = (origin.stack(what) for origin, what in self.threads)
        callers = [frame.function for frame in first.frames if frame.system]
        if "exit" in callers and self.status < 128 and len(callers) == len(first.frames):
            first = Stack(f"{first.what}, which main returned", first.program, first.thread)
        return [first, *folded(others)]


class Endings:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._latest: deque[Ending] = deque(maxlen=_KEPT)
        self.others: Callable[[Thread], list[tuple[Origin, str]]] = lambda thread: []
        """Tells of the other threads of its process, in virtual time, where they stand still."""
        self.before_watchdog: Callable[[], None] = lambda: None
        """In virtual time, when an alarm that nobody catches is about to end a process."""
        self.last_code = 0
        """That of its last process to end, if that has exited with a bad one."""
        self.is_remote = False
        """Its command was started by ssh, so another host's command passes its failures on."""

    def exit(self, call: Call) -> None:
        thread = self._scheduler.processes.thread(call.tid)
        origin = self._scheduler.origins.of(call, WHOLE)
        self.record(thread.process.pid, call.args[0] & 0xFF, 0, origin, thread)
        call.proceed()

    def record(
        self, pid: int, code: int, number: int, origin: Origin, thread: Thread | None = None
    ) -> None:
        """For a process that ends with the status `code`, or of the signal `number`."""
        what = f"died of {signal_name(number)}" if number else f"exited with status {code}"
        others = self.others(thread) if thread else []
        if self._scheduler.processes.processes.keys() <= {pid}:
            self.last_code = code
        if thread and not others:
            origin = origin.numbered(0)
        self._latest.append(Ending(pid, code or 128 + number, [(origin, what), *others]))
        if self.is_remote and code and origin.image.uses_verbs:
            env, stack = self._scheduler.env, self._latest[-1].stacks()[0]
            stack = replace(stack, program=f"{stack.program} on {env.name}")
            env.log("kernel", "exited", status=code, why=stack.title, stacks=[to_builtins(stack)])
        if thread:
            self._scheduler.failing(thread, origin, what)

    def of_process(self, pid: int) -> list[Stack]:
        return next((one.stacks() for one in reversed(self._latest) if one.pid == pid), [])

    def of_latest(self) -> list[Stack]:
        """Of the last process that used the verbs and failed, for which others may be waiting."""
        failed = [one for one in self._latest if one.threads[0][0].image.uses_verbs]
        return failed[-1].stacks()[:1] if failed else []

    def of_command(self, status: int) -> list[Stack]:
        """A shell or make only passes on the failure of the program that we are asked about."""
        first, latest = self._scheduler.processes.first, list(reversed(self._latest))
        own = [one for one in latest if first and one.pid == first.pid]
        alike = [one for one in latest if one.status == status]
        for ending in (*own, *alike, *latest):
            if ending.threads[0][0].image.uses_verbs:
                return ending.stacks()
        for ending in (*own, *reversed(alike)):
            stacks = ending.stacks()
            if any(frame.line and not frame.system for frame in stacks[0].frames):
                return stacks
        return own[0].stacks() if own and status > 128 else []
