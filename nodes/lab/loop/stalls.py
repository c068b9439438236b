"""The one judge of whether programs are getting nowhere, and of what they are waiting for.

They are stuck when only a packet or a timer could wake them, which is a stall if none is to come.
They spin when they keep the loop busy while virtual time stands still. They hang when they do not
even come back to the loop.

A wait is for something inside the run unless its task declares otherwise (base/waiting.py), or it
is one of trio's own waits for a descriptor or a thread.
"""

import os
import signal
import sysconfig
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FrameType

import trio

import nodes
from nodes.base import progress
from nodes.base.errors import printable
from nodes.base.trio_internals import AWAITING_A_SIGNAL, can_run
from nodes.base.waiting import Waiters, declared
from nodes.host.clock import Clock

_LIBRARIES = (
    "<attrs generated",
    *(
        os.path.join(found.submodule_search_locations[0], "")
        for name in ("nodes", "wire", "scapy", "trio", "attr", "outcome", "sortedcontainers")
        if (found := find_spec(name)) and found.submodule_search_locations
    ),
)
"""Ours, and those that we or trio call on a program's behalf."""
_PROGRAMS = tuple(
    str(Path(nodes.__path__[0], *part)) for part in (["programs"], ["lab", "scenario", "bundled"])
)
_PROCESSES = str(Path(nodes.__path__[0], "lab", "processes"))
_OUTSIDE = {
    call.__code__
    for call in (trio.lowlevel.wait_readable, trio.lowlevel.wait_writable, trio.to_thread.run_sync)
}
_TRIO_WORKER = "Trio thread"  # how trio names them; an idle one wakes nobody
_QUIET_POLLS = 3
POLL = 0.5  # seconds between two questions to the nodes of a run in real time
STILL_ROUNDS = 50_000
STALLS = "stalled: every task is waiting, and nothing is left to happen"
SPINS = "kept busy while virtual time stood still: a loop must wait or sleep"
TICK = 0.25  # seconds between two looks by the wall's clock


class StallError(RuntimeError):
    """A lab is getting nowhere. The message says what each task waits for."""


class Hung(BaseException):
    """Raised inside a program that keeps virtual time from passing, past its `except Exception`."""


def _descendants(task: trio.lowlevel.Task) -> Iterator[trio.lowlevel.Task]:
    yield task
    for nursery in task.child_nurseries:
        for child in sorted(nursery.child_tasks, key=lambda child: child.name):
            yield from _descendants(child)


def is_users(file: str) -> bool:
    if Path(file).parent.name == "pytest_trio":  # whose own tasks hold a test's fixtures
        return False
    return file.startswith(_PROGRAMS) or not file.startswith(_LIBRARIES)


def program_line(frames: Iterable[tuple[str, object]]) -> str:
    """Words such as " at kv.py:31" for the first of these places that lies in a program."""
    for file, line in frames:
        if file.startswith(_PROCESSES):
            break  # the rest belong to the launcher that this process was forked from
        if is_users(file) and not _is_standard(file):
            return f" at {Path(file).name}:{line}"
    return ""


def _is_standard(file: str) -> bool:
    inside = Path(file).is_relative_to(sysconfig.get_path("stdlib"))
    return file.startswith("<frozen ") or (inside and "site-packages" not in Path(file).parts)


def describe_waits(program: trio.lowlevel.Task) -> list[str]:
    """One line for each task, as in "kv.py:31 in get waits for a completion on CQ 2"."""
    lines = set()
    for task in _descendants(program):
        frames = list(task.iter_await_frames())
        own = [
            depth
            for depth, (frame, _) in enumerate(frames[:-1])
            if is_users(frame.f_code.co_filename)
        ]
        if not own:
            continue
        (frame, line), (called, _) = frames[own[-1] : own[-1] + 2]
        if called.f_code.co_name == "__aexit__" and not waited_for(task):
            continue  # for its children, which have their own lines
        what = waited_for(task) or f"{called.f_code.co_qualname}()"
        code = frame.f_code
        lines.add(f"{Path(code.co_filename).name}:{line} in {code.co_name} waits for {what}")
    return sorted(lines)


def waited_for(task: trio.lowlevel.Task) -> str:
    """What a task waits for, if that has a name."""
    return task.custom_sleep_data.what if isinstance(task.custom_sleep_data, Waiters) else ""


def stall_report(root: trio.lowlevel.Task, *first_lines: str) -> str:
    return printable("\n  ".join([*first_lines, *describe_waits(root)]))


def _calls(task: trio.lowlevel.Task) -> set[CodeType]:
    return {frame.f_code for frame, _ in task.iter_await_frames()}


def is_stuck(program: trio.lowlevel.Task) -> bool:
    """Whether all its tasks wait, and none of them for something outside the run."""
    return not any(
        can_run(task) or (declared[task] if task in declared else _calls(task) & _OUTSIDE)
        for task in _descendants(program)
    )


def awaits_input(program: trio.lowlevel.Task | None) -> bool:
    """Whether one of its tasks has declared a wait for the outside."""
    if not (program and any(declared.values())):
        return False
    return any(map(declared.get, _descendants(program)))


def is_idle(program: trio.lowlevel.Task | None, clock: Clock) -> bool:
    """Whether nothing but a packet can wake a node, whose program may have ended."""
    return clock.idle() and (not program or is_stuck(program))


async def until_stalled(packets_if_idle: Callable[[], Awaitable[list[int] | None]]) -> None:
    """In real time a packet may be on its way, so the nodes must stay idle for several polls."""
    quiet, before = 0, None
    while quiet < _QUIET_POLLS:
        await trio.sleep(POLL)
        packets = await packets_if_idle()
        quiet, before = quiet + 1 if packets is not None and packets == before else 0, packets


class Detector:
    """What a loop asks. Unless it is `strict`, it waits for signals and for programs' threads."""

    def __init__(self) -> None:
        self.strict = True
        self._older_threads = set(threading.enumerate())
        self._rounds = 0
        self._time = -1.0

    def stalled(self, main: trio.lowlevel.Task | None) -> bool:
        """For when no timer and no deadline is left."""
        if not (main and is_stuck(main)):
            return False
        started = set(threading.enumerate()) - self._older_threads
        return self.strict or not (
            any(not thread.name.startswith(_TRIO_WORKER) for thread in started)
            or any(AWAITING_A_SIGNAL in _calls(task) for task in _descendants(main))
        )

    def spins(self, now: float) -> bool:
        """Is told of each turn of the loop in which something ran."""
        if now != self._time:
            self._time, self._rounds = now, 0
            return False
        self._rounds += 1
        return self._rounds % STILL_ROUNDS == 0


@contextmanager
def watchdog(
    position: Callable[[], object], hang_limit: float, beat: Callable[[], object] = lambda: None
) -> Iterator[None]:
    """Raises Hung once `position()` has stood still, with no progress noted, for `hang_limit`.

    It works by a signal, since waking a task would change the order that the seed has fixed. It
    calls `beat` at each look, except while a Hung is being ignored or finds no program to end.
    """
    seen, ticks, ignored = None, 0, False

    def on_tick(number: int, frame: FrameType | None) -> None:
        nonlocal seen, ticks, ignored
        now = position(), progress.steps()
        ignored = ignored and now == seen
        if not ignored:
            beat()
        seen, ticks = now, ticks + 1 if now == seen else 0
        if ticks * TICK >= hang_limit and frame and not trio.lowlevel.currently_ki_protected():
            ignored, stack = True, traceback.walk_stack(frame)
            where = program_line((outer.f_code.co_filename, line) for outer, line in stack)
            if not where:  # between timers, nothing would catch it
                return
            ticks = 0
            raise Hung(
                f"virtual time stood still for {hang_limit:g} s (hang_limit){where}; "
                "a program must await"
            )

    with ExitStack() as restore:
        if hasattr(signal, "setitimer"):
            restore.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, on_tick))
            restore.callback(signal.setitimer, signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_REAL, TICK, TICK)
        yield
