"""Clock reads and sleeps, on the lab's clock."""

import errno
import re
import struct
from contextlib import suppress
from functools import cache, partial

from nodes.base.timers import MS, SECOND, US
from nodes.base.units import format_duration
from nodes.kernel.call import Call
from nodes.kernel.linux import procfs, ptrace
from nodes.kernel.linux.syscalls import signed
from nodes.kernel.tracer.idling import Idle
from nodes.kernel.tracer.tracee import Parked, TracedCall, TracedProcess, Tracee
from nodes.verbs.memory import MemoryFault

REALTIME, MONOTONIC = 0, 1
WALL_CLOCKS, STEADY_CLOCKS = (REALTIME, 5, 8, 11), (MONOTONIC, 4, 6, 7, 9)
UPTIME = 1000 * SECOND  # at the start of a run, since programs take 0 for "never"
LONGEST = 3 << 60  # a century, so that the end of a timeout comes before NEVER
ABSOLUTE = 1
PAIR = struct.Struct("qq")  # a timespec or a timeval
_CPU_CLOCKS, _LONGEST_CPU_STEP, _TICKS = (2, 3), 10 * MS, 100
_RDTSC, _RDTSCP, _FROM_KERNEL = b"\x0f\x31", b"\x0f\x01\xf9", 0x80
READING, COUNTING = Idle("clock", reads_clock=True), Idle("cycles", reads_clock=True)
_RUSAGE_SIZE = 144


def read_time(call: Call, address: int, unit: int = 1) -> int:
    """A timespec in nanoseconds; a timeval if `unit` is a microsecond."""
    seconds, fraction = PAIR.unpack(call.read(address, PAIR.size))
    if seconds < 0 or not 0 <= fraction * unit < SECOND:
        raise OSError(errno.EINVAL, "not a time")
    return min(int(seconds * SECOND + fraction * unit), LONGEST)


def pack_time(nanoseconds: int, unit: int = 1) -> bytes:
    seconds, fraction = divmod(max(nanoseconds, 0), SECOND)
    return PAIR.pack(seconds, fraction // unit)


def _now(call: TracedCall, clock: int) -> int:
    call.idle = READING
    return call.thread.scheduler.time(clock) or 0


def _cpu_time(call: TracedCall) -> int:
    """Computing takes no lab time, so a loop that waits for this clock has to move it itself."""
    process: TracedProcess = call.thread.process
    if not call.thread.streak:
        process.cpu_step = 0
    process.cpu_step = min(2 * process.cpu_step + US, _LONGEST_CPU_STEP)
    process.cpu += process.cpu_step
    call.idle = READING
    return process.cpu


def clock_gettime(call: TracedCall) -> None:
    clock = signed(call.args[0])
    if clock in _CPU_CLOCKS or (clock < 0 and clock & 3 != 3):
        call.write(call.args[1], pack_time(_cpu_time(call)))
    elif clock in WALL_CLOCKS or clock in STEADY_CLOCKS:
        call.write(call.args[1], pack_time(_now(call, clock)))
    else:
        call.proceed()
        return
    call.answer()


def gettimeofday(call: TracedCall) -> None:
    if call.args[0]:
        call.write(call.args[0], pack_time(_now(call, REALTIME), US))
    if call.args[1]:
        call.write(call.args[1], bytes(8))
    call.answer()


def time(call: TracedCall) -> None:
    seconds = _now(call, REALTIME) // SECOND
    if call.args[0]:
        call.write(call.args[0], struct.pack("q", seconds))
    call.answer(seconds)


def times(call: TracedCall) -> None:
    if call.args[0]:
        call.write(call.args[0], struct.pack("q24x", _cpu_time(call) * _TICKS // SECOND))
    call.answer(_now(call, MONOTONIC) * _TICKS // SECOND)


def usage(cpu_time: int) -> bytes:
    """A struct rusage."""
    return pack_time(cpu_time, US).ljust(_RUSAGE_SIZE, b"\0")


def getrusage(call: TracedCall) -> None:
    call.write(call.args[1], usage(0 if signed(call.args[0]) < 0 else _cpu_time(call)))
    call.answer()


def sysinfo(call: TracedCall) -> None:
    if (result := call.run()) == 0:
        call.write(call.args[0], struct.pack("q24x", _now(call, MONOTONIC) // SECOND))
    call.answer(result)


def sleep(call: TracedCall) -> None:
    thread, scheduler = call.thread, call.thread.scheduler
    arguments = [MONOTONIC, 0, *call.args] if call.name == "nanosleep" else call.args
    clock, flags, request, remaining = arguments[:4]
    if (now := scheduler.time(signed(clock))) is None:
        call.proceed()
        return
    delay = max(read_time(call, request) - (now if flags & ABSOLUTE else 0), 0)
    end = scheduler.deadline(call, delay) or 0

    def interrupted() -> None:
        if remaining and not flags & ABSOLUTE:
            with suppress(MemoryFault):
                call.write(remaining, pack_time(end - scheduler.tracer.now()))

    if not delay:
        scheduler.found_nothing(call, "its turn", call.answer)
        return
    what = f"the end of a sleep of {format_duration(delay)}"
    wait = Parked(call, what, call.answer, ptrace.RESTART_UNLESS_HANDLED, end)
    wait.on_signal = interrupted
    scheduler.park(thread, wait, call.answer)


def sched_yield(call: TracedCall) -> None:
    call.thread.scheduler.found_nothing(call, "its turn", partial(call.answer, 0))


@cache
def _cycles_in_a_microsecond() -> int:
    """UCX and others believe the processor's name, where that gives a rate."""
    named = re.search(rb"model name.*@ ([\d.]+)GHz", procfs.read("/proc/cpuinfo"))
    return round(float(named[1]) * 1000) if named else 2000


def answer_rdtsc(thread: Tracee) -> bool:
    """Reading the cycle counter is a fault, which we have asked for. False for any other fault."""
    scheduler, tid, streak = thread.scheduler, thread.tid, thread.streak
    code, regs = b"", ptrace.registers(tid)
    if ptrace.signal_of(tid).code == _FROM_KERNEL:
        with suppress(MemoryFault):
            code = scheduler.copier.read(tid, regs.rip, len(_RDTSCP))
    if not code.startswith((_RDTSC, _RDTSCP)):
        return False
    # A program finds the counter's rate by reading it after a clock, so no hold may show there.
    now = streak.clock_read if streak and streak.last is READING else scheduler.now()
    cycles = (UPTIME + now) * _cycles_in_a_microsecond() // US
    regs.rdx, regs.rax = divmod(cycles, 1 << 32)
    if code == _RDTSCP:
        regs.rcx = min(thread.cores)
    regs.rip += len(_RDTSCP if code == _RDTSCP else _RDTSC)
    ptrace.set_registers(tid, regs)
    return True
