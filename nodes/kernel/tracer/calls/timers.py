"""The timers that a program sets, on the lab's clock: alarms, POSIX timers and timerfds."""

import errno
import os
import signal
import struct
from collections.abc import Callable
from functools import partial

from nodes.base.timers import SECOND, US
from nodes.kernel.descriptors import Descriptors, Pipe
from nodes.kernel.linux import procfs
from nodes.kernel.linux.posix_timers import PosixTimer, posix_timer
from nodes.kernel.linux.syscalls import signed, syscall
from nodes.kernel.stacks.endings import is_fatal
from nodes.kernel.syscalls.sockets import pieces
from nodes.kernel.tracer.calls.clocks import ABSOLUTE, PAIR, pack_time, read_time
from nodes.kernel.tracer.idling import Haste
from nodes.kernel.tracer.scheduler import LabScheduler
from nodes.kernel.tracer.tracee import TracedCall, TracedProcess

_ALARM = ~signal.ITIMER_REAL  # interval timers have negative numbers, beside the POSIX timers
_ON_CPU = {~signal.ITIMER_VIRTUAL: signal.SIGVTALRM, ~signal.ITIMER_PROF: signal.SIGPROF}
_PROCESS_CLOCKS = 2, -6  # CLOCK_PROCESS_CPUTIME_ID, as /proc may show it
_LONGEST_BENCHMARK = 10 * SECOND
_COUNT = struct.Struct("Q")


class _Timer:
    def __init__(self, scheduler: LabScheduler, ring: Callable[[], bool]) -> None:
        """`ring` returns whether it should ring for the next expiry too."""
        self._now, self._ring = scheduler.tracer.now, ring
        self._lull, self._env = scheduler.tracer.lull, scheduler.env
        self.timer = scheduler.env.timer("a program's timer", self._fire)
        self._next: int | None = None  # its first expiry that has not been counted
        self._interval = self._expiries = 0
        self.overruns = 0  # expiries that found its latest signal still pending

    def _catch_up(self) -> None:
        if self._next is not None and self._next <= (now := self._now()):
            count = (now - self._next) // self._interval + 1 if self._interval else 1
            self._expiries += count
            self._next = self._next + count * self._interval if self._interval else None

    def _fire(self) -> None:
        if self._ring():
            self.take()

    def take(self) -> int:
        """The expiries since they were last taken."""
        self._catch_up()
        expiries, self._expiries = self._expiries, 0
        self.timer.stop()
        if self._next is not None:
            self._start(self._next - self._now())
        return expiries

    def _start(self, delay: int) -> None:
        self.timer.start(delay)
        self._lull.count(self.timer)
        self._lull.delay(self.timer, self.timer, self._env)

    def state(self, unit: int = 1) -> bytes:
        """An itimerspec, or an itimerval."""
        return pack_time(self._interval, unit) + pack_time(self.left(), unit)

    def left(self) -> int:
        self._catch_up()
        return 0 if self._next is None else self._next - self._now()

    def set(self, delay: int | None, interval: int) -> None:
        """A delay is negative for a time that has passed, and None disarms."""
        self._next, self._interval = None if delay is None else self._now() + delay, interval
        self._expiries = self.overruns = 0
        self.timer.stop()
        if delay is not None:
            self._start(max(delay, 1))


class _CpuTimer(_Timer):
    """Its clock is the lab's, but stands still while all the threads of its process wait."""

    def __init__(self, process: TracedProcess, ring: Callable[[], bool]) -> None:
        super().__init__(process.scheduler, ring)
        self._process, self._lab, self._now = process, self._now, self._used
        self._rested = 0
        self._stopped: int | None = None  # what its clock shows meanwhile
        process.on_change.append(self._look)

    def _used(self) -> int:
        return self._lab() - self._rested if self._stopped is None else self._stopped

    def _look(self) -> None:
        if all(thread.wait for thread in self._process.threads.values()):
            self._stopped = self._used()
            self.timer.stop()
        elif self._stopped is not None:
            self._rested, self._stopped = self._lab() - self._stopped, None
            if self._next is not None:
                self.timer.start(max(self._next - self._used(), 0))


class Timers:
    def __init__(self, scheduler: LabScheduler, descriptors: Descriptors) -> None:
        self._scheduler = scheduler
        self._descriptors = descriptors
        self._signalling: dict[tuple[TracedProcess, int], _Timer] = {}
        self._files: dict[int, tuple[_Timer, Pipe, int]] = {}  # by inode, each with its clock

    def close(self) -> None:
        for timer in (*self._signalling.values(), *(file[0] for file in self._files.values())):
            timer.timer.stop()

    def _set(self, call: TracedCall, timer: _Timer, clock: int, flags: int, unit: int = 1) -> None:
        new, old = call.args[1:3] if call.name == "setitimer" else call.args[2:4]
        interval, value = (read_time(call, new + at, unit) if new else 0 for at in (0, PAIR.size))
        start = (self._scheduler.time(clock) or call.thread.process.cpu) if flags & ABSOLUTE else 0
        if old:
            call.write(old, timer.state(unit))
        timer.set(value - start if value else None, interval)
        call.answer()

    # Timers that send signals

    def _signaller(self, process: TracedProcess, number: int, on_cpu: bool = False) -> _Timer:
        def ring() -> bool:
            if not process.alive:
                return False
            if number == _ALARM:
                process.haste = None
                is_blocked = _blocks(process.pid, signal.SIGALRM)
                if is_fatal(process.pid, signal.SIGALRM) and not is_blocked:
                    self._scheduler.endings.before_watchdog()
                signals.signal_now(process, signal.SIGALRM)
            elif number in _ON_CPU:
                self._signal_runner(process, _ON_CPU[number])
            elif not (real := posix_timer(process.pid, number)):
                return False  # exec has deleted it
            elif real.is_pending() and not self._shares_signal(real):
                self._signalling[process, number].overruns += 1
            elif real.expire():
                self._signalling[process, number].overruns = 0
                signals.sent(process, real.signal)
                self._scheduler.tracer.settle()
            else:
                return False  # it sends no signal
            return True

        signals = self._scheduler.tracer.signals
        if (process, number) not in self._signalling:
            timer = _CpuTimer(process, ring) if on_cpu else _Timer(self._scheduler, ring)
            self._signalling[process, number] = timer
            process.on_end.append(timer.timer.stop)
        return self._signalling[process, number]

    def _signal_runner(self, process: TracedProcess, number: int) -> None:
        """Linux prefers the thread that has used the time, so no wait ends with EINTR."""
        for thread in process.threads.values():
            if not thread.wait and not _blocks(thread.tid, number):
                syscall("tgkill", process.pid, thread.tid, number)
                break
        else:
            process.signal(number)
        self._scheduler.tracer.signals.sent(process, number)
        self._scheduler.tracer.settle()

    def _shares_signal(self, real: PosixTimer) -> bool:
        """Then there is no telling whose signal is pending."""
        numbers = {n for process, n in self._signalling if process.pid == real.pid} - {real.number}
        others = filter(None, (posix_timer(real.pid, number) for number in numbers))
        return any(other.signal == real.signal for other in others)

    def _note_alarm(self, call: TracedCall, timer: _Timer) -> None:
        """One that is not caught, or is far off, is a watchdog, and must not come sooner."""
        ends_work = 0 < timer.left() <= _LONGEST_BENCHMARK and not self._scheduler.tracer.has_rates
        hurries = ends_work and procfs.catches(call.tid, signal.SIGALRM)
        process = call.thread.process
        process.haste = Haste(self._scheduler.env, process.name) if hurries else None

    def alarm(self, call: TracedCall) -> None:
        timer = self._signaller(call.thread.process, _ALARM)
        left = timer.left()
        timer.set((call.args[0] & 0xFFFFFFFF) * SECOND or None, 0)
        self._note_alarm(call, timer)
        call.answer(max(round(left / SECOND), 1) if left else 0)

    def itimer(self, call: TracedCall) -> None:
        number = ~signed(call.args[0])
        timer = self._signaller(call.thread.process, number, number in _ON_CPU)
        if call.name == "setitimer":
            self._set(call, timer, 0, 0, US)
            if number == _ALARM:
                self._note_alarm(call, timer)
        else:
            call.write(call.args[1], timer.state(US))
            call.answer()

    def posix(self, call: TracedCall) -> None:
        """The program's own timer stays unarmed, and we send the signal that it would have sent."""
        process, number = call.thread.process, signed(call.args[0])
        real = posix_timer(process.pid, number)
        on_cpu = real is not None and real.clock in _PROCESS_CLOCKS
        if real is None or not (on_cpu or self._scheduler.time(real.clock)):
            call.proceed()
            return
        timer = self._signaller(process, number, on_cpu)
        if call.name == "timer_settime":
            self._set(call, timer, real.clock, call.args[1])
        elif call.name == "timer_gettime":
            call.write(call.args[1], timer.state())
            call.answer()
        elif call.name == "timer_getoverrun":
            call.answer(timer.overruns)
        else:
            timer.set(None, 0)
            call.proceed()

    # timerfds

    def timerfd_create(self, call: TracedCall) -> None:
        """It is a pipe, which holds a byte while the timer has expiries to tell."""
        clock, flags = signed(call.args[0]), signed(call.args[1])
        if self._scheduler.time(clock) is None or flags & ~(os.O_NONBLOCK | os.O_CLOEXEC):
            raise OSError(errno.EINVAL, "no such clock or flag")

        def release() -> None:
            self._files.pop(pipe.inode)[0].timer.stop()
            del descriptors.names[pipe.inode], descriptors.readers[pipe.inode]

        def ring() -> bool:
            pipe.put(b"t")
            return False

        def give(descriptor: int) -> int:
            os.set_blocking(descriptor, not flags & os.O_NONBLOCK)
            return call.give(descriptor, bool(flags & os.O_CLOEXEC))

        descriptors = self._descriptors
        pipe, timer = Pipe(descriptors, release), _Timer(self._scheduler, ring)
        number = pipe.hand_over(give)
        self._files[pipe.inode] = timer, pipe, clock
        descriptors.names[pipe.inode] = "a timerfd"
        descriptors.readers[pipe.inode] = partial(_read, timer)
        call.answer(number)

    def timerfd(self, call: TracedCall) -> None:
        file = self._files.get(self._descriptors.inode(call.tid, signed(call.args[0])))
        if file is None:
            call.proceed()
        elif call.name == "timerfd_gettime":
            call.write(call.args[1], file[0].state())
            call.answer()
        else:
            file[1].take_back()
            self._set(call, file[0], file[2], call.args[1])


def _blocks(tid: int, number: int) -> bool:
    return bool((status := procfs.status(tid)) and status.blocked_signals >> number - 1 & 1)


def _read(timer: _Timer, call: TracedCall) -> None:
    def count(result: int) -> int:
        if result <= 0:
            return result
        call.write(address, _COUNT.pack(timer.take()))
        return _COUNT.size

    address, room = next(iter(pieces(call)), (0, 0))
    if room < _COUNT.size:
        raise OSError(errno.EINVAL, "a count has eight bytes")
    call.write(address, call.read(address, _COUNT.size))  # so that EFAULT leaves the timer going
    call.then(count)
