"""Sets a thread aside as its call returns, while the other threads and the network go on."""

import os
import stat
from functools import partial

from msgspec import to_builtins

from nodes.base.timers import NEVER
from nodes.host.races import LONGEST, QUIET, STEP, Place, Preemption, Return
from nodes.kernel.linux import procfs, ptrace
from nodes.kernel.linux.syscalls import signed
from nodes.kernel.stacks.origins import NEAR
from nodes.kernel.tracer.tracee import TracedCall, Tracee

_NOT_YET_MADE = "close", "shutdown", "epoll_ctl", "flock", "msgsnd"  # as we pass them on
_MOST_IN_VAIN = 16  # or a thread that looks between short sleeps would make each one long and slow


def chance(thread: Tracee, name: str, empty: bool, stack: int) -> Preemption | None:
    place, alone = partial(_place, thread, stack), len(thread.process.threads) == 1
    call = Return(thread.number, name, empty, place, alone, partial(_could_differ, thread))
    return thread.scheduler.races.returned(call)


def _place(thread: Tracee, stack: int) -> Place:
    """To unwind would cost too much, so any word that points into the program counts as a caller.

    A stale one can only make two places of one. In a library, only the depth tells lines apart.
    """
    depth, code = thread.stack_top - stack, thread.process.code
    memory = thread.scheduler.copier.read_some(thread.tid, stack, min(max(depth, 0), NEAR))
    words = memoryview(memory[: len(memory) & -8]).cast("Q")
    callers = tuple(word - code.start for word in words if word in code)
    return thread.process.program, depth, hash(callers)


def _could_differ(thread: Tracee) -> bool:
    """Threads that keep finding nothing would go on finding nothing."""
    if thread.process.is_launcher:  # its races are not those of the program under test
        return False
    if thread.call and _is_private(thread.call):
        return False
    tracer = thread.scheduler.tracer
    if tracer.next or tracer.hopeful or tracer.unwatched or tracer.poller.has_news():
        return True
    may_wake = thread.call and thread.call.name in _NOT_YET_MADE and len(tracer.threads) > 1
    return bool(may_wake) or _next_event(thread) <= tracer.now() + LONGEST


def _is_private(call: TracedCall) -> bool:
    """Most opens and closes, of which a program makes dozens as it starts, tell nobody anything."""
    if call.name == "close":
        file = procfs.descriptor(call.tid, signed(call.args[0]))
        return not (file and (stat.S_ISFIFO(file.st_mode) or stat.S_ISSOCK(file.st_mode)))
    flags = {"open": 1, "openat": 2}.get(call.name)
    return flags is not None and not call.args[flags] & os.O_CREAT


def _next_event(thread: Tracee) -> int:
    """When the network or another thread will next do something, if that is soon."""
    tracer = thread.scheduler.tracer
    resting = {thread.timer, *(one.timer for command in tracer.commands for one in command.idlers)}
    due = tracer.heap.due_by(tracer.now() + LONGEST)
    return min((timer.deadline for timer in due if timer not in resting), default=NEVER)


def set_aside(thread: Tracee, name: str, order: Preemption) -> None:
    scheduler, env, tracer = thread.scheduler, thread.scheduler.env, thread.scheduler.tracer
    began = tracer.stirred = tracer.now()
    thread.delay = None
    thread.timer.stop()
    scheduler.idlers.pop(thread, None)
    origin = scheduler.origins.at(thread, ptrace.registers(thread.tid), NEAR)
    stacks = [to_builtins(origin.stack(f"was set aside as {name} returned"))]
    env.log("fault", "preempted", thread=thread.number, call=name, why=order.why, stacks=stacks)

    awaited: set[int] = set()  # the times of events, since the last that changed anything

    def is_over() -> bool:
        now = tracer.now()
        if order.lasts is not None or now >= began + LONGEST:
            return True
        if now < tracer.stirred + QUIET:
            awaited.clear()
            return False
        if (due := _next_event(thread)) < began + LONGEST:
            awaited.add(due)
            if len(awaited) <= _MOST_IN_VAIN:
                return False
        # A thread that looks between short sleeps has yet to see what has happened.
        waits = (other.wait for other in tracer.threads.values())
        sleeps = (wait for wait in waits if wait and wait.since < tracer.stirred)
        return not (
            scheduler.races.expects_news()
            or any((wait.deadline or began + LONGEST) < began + LONGEST for wait in sleeps)
        )

    def look() -> None:
        if not is_over():
            timer.start(max(STEP, (tracer.now() - began) // 16))
        elif tracer.threads.get(thread.tid) is thread:
            env.log("fault", "resumed", thread=thread.number, why=order.why)
            tracer.ready(thread, 0)

    timer = env.later(QUIET if order.lasts is None else order.lasts, "a preemption", look)
    thread.process.on_end.append(timer.stop)
