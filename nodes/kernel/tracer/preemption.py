"""Sets a thread aside as its call returns, while the other threads and the network go on."""

from functools import partial

from msgspec import to_builtins

from nodes.host.races import LONGEST, QUIET, STEP, Place, Preemption, Return
from nodes.kernel.linux import ptrace
from nodes.kernel.stacks.origins import NEAR
from nodes.kernel.tracer.tracee import Tracee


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
    tracer = thread.scheduler.tracer
    resting = {other.timer for command in tracer.commands for other in command.idlers}
    due = tracer.heap.due_by(tracer.now() + LONGEST)
    return bool(tracer.next or tracer.hopeful or tracer.poller.has_news()) or any(
        timer is not thread.timer and timer not in resting for timer in due
    )


def set_aside(thread: Tracee, name: str, order: Preemption) -> None:
    scheduler, env, tracer = thread.scheduler, thread.scheduler.env, thread.scheduler.tracer
    began = tracer.stirred = tracer.now()
    thread.delay = None
    thread.timer.stop()
    scheduler.idlers.pop(thread, None)
    origin = scheduler.origins.at(thread, ptrace.registers(thread.tid), NEAR)
    stacks = [to_builtins(origin.stack(f"was set aside as {name} returned"))]
    env.log("fault", "preempted", thread=thread.number, call=name, why=order.why, stacks=stacks)

    def is_over() -> bool:
        now = tracer.now()
        if order.lasts is not None or now >= began + LONGEST:
            return True
        # A thread that looks between short sleeps has yet to see what has happened.
        waits = (other.wait for other in tracer.threads.values())
        sleeps = (wait for wait in waits if wait and wait.since < tracer.stirred)
        return not (
            now < tracer.stirred + QUIET
            or scheduler.races.expects_news()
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
