"""Lets a thread run to its next stop, and stops it if it spins, or sleeps in the kernel."""

import errno
import os
import struct
import time
from contextlib import suppress

from nodes.base.errors import InputError
from nodes.base.progress import note_progress
from nodes.base.timers import MS, NEVER, SECOND, US
from nodes.kernel.linux import procfs, ptrace
from nodes.kernel.linux.syscalls import call_name
from nodes.kernel.tracer import spinning
from nodes.kernel.tracer.fairness import STEP_TIME
from nodes.kernel.tracer.idling import GIVE_UP
from nodes.kernel.tracer.spinning import Loop
from nodes.kernel.tracer.tracee import Parked, TracedCall, Tracee
from nodes.kernel.uverbs.shims import FREE_POLLS
from nodes.verbs.memory import MemoryFault

TICK, _QUICK_TICK = 5 * MS, 100 * US  # of the wall's; the second for a thread that has spun before
_FIRST_STEPS, _MOST_STEPS = 48, 3072
_STEP_COST, _LATEST_FIRST_LOOK = 50 * US, 100 * MS  # so that looking costs less than the work
_FIRST_HOLD, _CREEP = 16 * US, MS
# In CPU time: how long a thread may count, or compute, before the others get a turn.
_COUNTING, _PAUSING, _COMPUTING, _LAST_CHANCE = SECOND, 200 * MS, 2 * SECOND, 250 * MS
_BOUNDED = 12 * MS  # soon, or the count would run out before anything could end the wait
_AGAIN = 100 * MS  # once it has had one of those
_RESTARTS = range(-ptrace.RESTART_BLOCK, -ptrace.RESTART + 1)
_COUNT = struct.Struct("q")


def run(thread: Tracee) -> int | None:
    """Gives the status of its stop, or None if it has been set aside."""
    streak, copier = thread.streak, thread.scheduler.copier
    may_step = (streak or thread.loop) and len(thread.process.threads) > 1 and not thread.signal
    if may_step and (waiters := thread.process.fairness.look_after_step(thread)):
        return _step(thread, waiters)
    counter = streak.context + FREE_POLLS if streak and streak.free_polls else 0
    if streak and counter:
        copier.write(thread.tid, counter, _COUNT.pack(streak.free_polls))
    posts, thread.free_posts = thread.free_posts, None
    if posts:
        copier.write(thread.tid, posts.address, posts.allowance)
    try:
        status = _run(thread, counter)
    except spinning.Stopped as stopped:
        status = stopped.status
    if counter:
        with suppress(MemoryFault):
            copier.write(thread.tid, counter, bytes(_COUNT.size))
    if posts:
        with suppress(MemoryFault):
            copier.write(thread.tid, posts.address, bytes(len(posts.allowance)))
            posts.take()
    if status is not None:
        thread.loop, thread.computed = None, 0
    return status


def _step(thread: Tracee, waiters: list[Tracee]) -> int | None:
    if thread.streak:
        thread.streak.free_polls = 0
    try:
        spinning.step(thread)
    except spinning.Stopped as stopped:
        thread.loop = None
        return stopped.status
    for waiter in waiters:
        thread.scheduler.tracer.ready(waiter, 1)
    thread.scheduler.tracer.ready(thread, STEP_TIME)
    return None


def _run(thread: Tracee, counter: int) -> int | None:
    if thread.loop and not thread.signal and _still_spins(thread, thread.loop):
        return None
    if thread.has_spun:
        thread.scheduler.tracer.ticker.set(_QUICK_TICK)
    ptrace.request(thread.resume, thread.tid, thread.signal)
    thread.signal = 0
    status = _next_status(thread)
    return _Watch(thread, counter).until_stop() if status is None else status


def _next_status(thread: Tracee) -> int | None:
    try:
        return ptrace.wait(thread.tid)
    except ptrace.Gone:  # with exec, a thread takes the ID of its process
        if thread.tid == thread.process.pid or not procfs.status(thread.process.pid):
            raise
        thread.scheduler.tracer.lifecycle.becomes_leader(thread)
        return None


def _still_spins(thread: Tracee, before: Loop) -> bool:
    process, now = thread.process, thread.scheduler.tracer.now()
    known = before.closed or before.places <= process.spin_loops
    if now >= thread.spin_until and not known:
        return False  # it may only be counting to a large number
    if now - thread.spun_since > GIVE_UP and not thread.had_last_chance:
        return False
    try:
        loop = spinning.follow(thread, 4 * before.length + 4)
    except spinning.Stopped:
        loop = None
        raise
    finally:
        if not (loop and loop.places == before.places) and now < thread.spin_until:
            process.spin_loops |= before.places  # a change has ended it, so it was a wait
    if not loop or not (loop.closed or loop.places == before.places):
        thread.loop = None
        thread.scheduler.stir()
        return False
    _hold_spinner(thread, loop)
    return True


def _hold_spinner(thread: Tracee, loop: Loop) -> None:
    scheduler, before = thread.scheduler, thread.loop
    now = scheduler.tracer.now()
    if not before or (before.places, before.state) != (loop.places, loop.state):
        thread.spun_since, thread.had_last_chance = now, False
        scheduler.stir()
    thread.loop, thread.has_spun, thread.streak = loop, True, None
    hold = max(_FIRST_HOLD, min(3 * (now - thread.spun_since), GIVE_UP))
    thread.spin_until = NEVER if thread.had_last_chance else now + hold
    scheduler.set_aside(thread, None if thread.had_last_chance else hold)


class _Watch:
    """Over a thread that has run for a tick. All is judged by its CPU time, never the wall's."""

    def __init__(self, thread: Tracee, counter: int) -> None:
        self._thread, self._counter = thread, counter
        self._scheduler = thread.scheduler
        self._clock = ~thread.process.pid << 3 | 2
        self._began = self._cpu()
        self._look_at = _QUICK_TICK // 2 if thread.has_spun else thread.first_look
        self._steps = _FIRST_STEPS
        self._polls_left = b""

    def _cpu(self) -> int:
        with suppress(OSError):
            return time.clock_gettime_ns(self._clock)
        return 0

    def until_stop(self) -> int | None:
        thread, tracer = self._thread, self._scheduler.tracer
        while True:
            note_progress()
            state, used = procfs.state(thread.tid), self._cpu() - self._began
            if state == b"S" and not thread.signal:
                if self._leave_asleep():
                    return None
            elif state != b"R":
                tracer.lifecycle.reap_siblings(thread)
            elif used >= self._look_at and not self._is_polling() and self._look(used):
                return None
            if used > TICK:
                tracer.ticker.set(TICK)
            if (status := _next_status(thread)) is not None:
                return status

    def _is_polling(self) -> bool:
        """Then it will stop by itself, after the polls that it has been allowed."""
        before, thread = self._polls_left, self._thread
        with suppress(MemoryFault):
            if self._counter:
                self._polls_left = self._scheduler.copier.read(thread.tid, self._counter, 8)
        return self._polls_left != before

    def _interrupt(self) -> None:
        ptrace.request(ptrace.INTERRUPT, self._thread.tid)
        while (status := _next_status(self._thread)) is None:
            note_progress()
            self._scheduler.tracer.lifecycle.reap_siblings(self._thread)
        if status != ptrace.INTERRUPTED:
            raise spinning.Stopped(self._thread.use_up_interrupt(status))

    def _look(self, used: int) -> bool:
        """Returns whether it has set the thread aside. If not, the thread runs again."""
        thread, scheduler, tracer = self._thread, self._scheduler, self._scheduler.tracer
        self._interrupt()
        loop, before = spinning.follow(thread, self._steps), thread.loop
        self._steps = min(2 * self._steps, _MOST_STEPS)
        self._look_at = used + min(max(3 * used, self._steps * _STEP_COST), SECOND)
        thread.first_look = min(self._look_at, _LATEST_FIRST_LOOK)
        if loop and (loop.closed or loop.places <= thread.process.spin_loops):
            if loop.closed and not loop.places <= thread.process.spin_loops:  # noqa: SIM102
                if spinning.counts_in_memory(thread, loop):
                    scheduler.note_unrepeatable(thread)
            # Such a count is no part of its state, so the loop may yet end by itself.
            again = before and tracer.now() - thread.spun_since > GIVE_UP
            if not again or used >= _LAST_CHANCE:
                _hold_spinner(thread, loop)
                if again and thread.spun_since < tracer.now():
                    thread.had_last_chance = True
                    _hold_spinner(thread, loop)
                return True
        elif thread.computed + used > scheduler.hang_limit:
            raise InputError(
                f"{procfs.name(thread.tid)} has computed for {scheduler.hang_limit / SECOND:g} s "
                "with no call, and virtual time waits for it; if that is right, raise hang_limit"
            )
        elif used >= (patience := self._patience(loop)):
            self._give_way(loop, used)
            return True
        else:
            self._look_at = min(self._look_at, patience)
        ptrace.request(thread.resume, thread.tid)
        return False

    def _patience(self, loop: Loop | None) -> int:
        if loop and spinning.is_bounded_wait(self._thread, loop):
            return _BOUNDED
        if self._thread.computed or self._thread.loop:
            return _AGAIN
        if loop and spinning.pauses(self._thread, loop):
            return _PAUSING
        return _COUNTING if loop else _COMPUTING

    def _give_way(self, loop: Loop | None, used: int) -> None:
        """It may be waiting after all. Lab time then never passes faster than its CPU time."""
        thread, tracer = self._thread, self._scheduler.tracer
        now, due = tracer.now(), tracer.heap.next_deadline()
        if is_first := not thread.computed:
            thread.computing_since = now
        thread.computed += used
        passed = now - thread.computing_since
        is_same = loop and thread.loop and loop.places == thread.loop.places
        if loop and due != NEVER and (is_first or is_same):
            self._scheduler.note_unrepeatable(thread)
            _hold_spinner(thread, loop)
        elif due - now > thread.computed - passed:  # so its result depends on nothing else
            tracer.ready(thread, 0)
        else:
            self._scheduler.note_unrepeatable(thread)
            thread.loop = None
            tracer.ready(thread, max(due - now, min(passed, used)) + _CREEP)

    def _leave_asleep(self) -> bool:
        """For a call that we do not play, such as flock. It is made again, to stop at its end."""
        thread = self._thread
        self._interrupt()
        regs = ptrace.registers(thread.tid)
        if regs.orig_rax < 0 or (regs.rax not in _RESTARTS and regs.rax != -errno.EINTR):
            ptrace.request(thread.resume, thread.tid)
            return False
        if regs.rax == -errno.EINTR:
            regs.rax = -ptrace.RESTART_UNLESS_HANDLED
            ptrace.set_registers(thread.tid, regs)
        ptrace.request(ptrace.SYSCALL, thread.tid)
        if (status := thread.await_stop()) != ptrace.AT_CALL:
            raise spinning.Stopped(status)
        ptrace.request(ptrace.SYSCALL, thread.tid)
        call = thread.call = TracedCall(thread, regs)
        call.name = call_name(call.number)
        wait = Parked(call, f"the end of {call.name}", lambda: _see_to_sleeper(thread))
        wait.asleep = True
        wait.outside = any(self._scheduler.is_outside(thread.tid, n) for n in call.args[:3])
        wait.outside |= call.is_compat  # whose timeouts are the wall's
        self._scheduler.park(thread, wait, watch=None)
        return True


def _see_to_sleeper(thread: Tracee) -> None:
    """Whoever wakes a thread marks it as running at once, so there is nothing to guess."""
    while (status := ptrace.wait(thread.tid, os.WNOHANG)) in (None, ptrace.AT_FILTER):
        if status:
            ptrace.request(ptrace.SYSCALL, thread.tid)
        elif procfs.state(thread.tid) == b"S":
            return
        else:
            note_progress()
            os.sched_yield()
    assert status is not None
    if status == ptrace.AT_CALL:
        thread.scheduler.returned(thread, None)
    else:
        thread.scheduler.unpark(thread)
        thread.scheduler.tracer.stopped(thread, status)
