"""Every system call that we play: when it is trapped, who handles it, and in which clock.

A call goes through its rows from the top, for as long as each handler lets it proceed.
"""

from __future__ import annotations

import errno
import os
import signal
import socket
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from nodes.host.races import Races
from nodes.kernel.call import Call, Row
from nodes.kernel.hosts import interfaces, netlink
from nodes.kernel.linux import ptrace, stand_ins
from nodes.kernel.linux.seccomp import ERRNO, NOTIFY, UNTRAPPED_SEND, Trap, Within
from nodes.kernel.linux.syscalls import architecture
from nodes.kernel.pinning import calls as pinning
from nodes.kernel.realtime.scheduler import LinuxScheduler
from nodes.kernel.syscalls.files import CHANGES
from nodes.kernel.syscalls.socket_faults import SocketFaults
from nodes.kernel.tracer.calls import clocks, identity, verbs
from nodes.kernel.tracer.calls.addresses import Addresses
from nodes.kernel.tracer.calls.blocking import TIMEOUT_OPTIONS, Blocking
from nodes.kernel.tracer.calls.debuggers import UNTRACED, Debuggers
from nodes.kernel.tracer.calls.temporaries import PLACES, Temporaries
from nodes.kernel.tracer.calls.timers import Timers
from nodes.kernel.tracer.scheduler import LabScheduler
from nodes.kernel.tracer.tracee import RECEIVING
from nodes.kernel.uverbs.shims import RETURNED

if TYPE_CHECKING:
    from nodes.kernel.kernel import Kernel

_NETLINK_RDMA, _F_SETOWN, _PR_SET_PTRACER, _PR_SET_DUMPABLE = 20, 8, 0x59616D61, 4
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER, _F_SETOWN_EX, _F_GETOWN_EX = 1, 36, 15, 16
_F_GETLK, _FIOSETOWN, _SIOCSPGRP, _FIOGETOWN, _SIOCGPGRP = 5, 0x8901, 0x8902, 0x8903, 0x8904
_OWNER, _LOCKER = 4, 24  # in f_owner_ex, and in flock
MEETING = "shmget", "shmat", "semget", "msgget", "mq_open", "flock"
"""With these a process can meet another with no data file or socket, so they end its start."""
_COMMAND_SIZED = Within(2, 12, 512), Within(2, 0, 0, 3)
_NOT_THE_HANDOVER = Within(2, 0, 0, UNTRAPPED_SEND)
_ONLY_IF = {
    "sendmsg": [_NOT_THE_HANDOVER],
    "fcntl": [Within(1, _F_SETOWN, _F_SETOWN)],
    "prctl": [Within(0, _PR_SET_PTRACER, _PR_SET_PTRACER)],
}


@cache
def _is(argument: int, value: int, mask: int = 0xFFFFFFFF) -> Within:
    return Within(argument, value, value, mask)


@cache
def _traps(names: str, when: tuple[Within, ...], action: int) -> tuple[Trap, ...]:
    known = (name for name in names.split() if name in architecture().numbers)
    return tuple(Trap(name, when or tuple(_ONLY_IF.get(name, ())), action) for name in known)


def _row(
    names: str | Iterable[str],
    handler: Callable[[Any], object],
    *when: Within,
    action: int = 0,
    free: bool = False,
) -> Row:
    traps = _traps(names if isinstance(names, str) else " ".join(names), when, action)
    return Row(traps, handler, free)


def _refused(names: str, error: int, *when: Within) -> Row:
    return _row(names, Call.proceed, *when, action=ERRNO | error)


def table(kernel: Kernel) -> Iterator[Row]:
    scheduler = kernel.scheduler
    yield from _both_clocks(kernel)
    if kernel.node.in_lab:  # among real peers, a node is the machine
        yield from _host(kernel)
    if isinstance(scheduler, LabScheduler):
        yield from _virtual_time(kernel, scheduler)
    elif isinstance(scheduler, LinuxScheduler):
        yield from _real_time(kernel, scheduler)


def _both_clocks(kernel: Kernel) -> Iterator[Row]:
    # This makes libibverbs fall back to the write commands.
    yield _refused("ioctl", errno.ENOTTY, _is(1, 0x1B00, 0xFF00))
    # libibverbs would ask netlink first, and so find the machine's real adapters.
    rdma = _is(0, socket.AF_NETLINK), _is(2, _NETLINK_RDMA)
    yield _refused("socket", errno.EPROTONOSUPPORT, *rdma)
    # In virtual time always, so that a replay meets the same stops as the search did.
    if kernel.stand_ins.active or kernel.scheduler.virtual:
        yield _row(stand_ins.CALLS, kernel.stand_ins.prepare)
    for name, handler in kernel.files.handlers.items():
        # Only in /dev/shm are files created, and a shell's redirections are better left alone.
        flags = {"open": [_is(1, 0, os.O_CREAT)], "openat": [_is(2, 0, os.O_CREAT)]}
        when = () if kernel.identity.in_cluster else flags.get(name, ())
        yield _row(name, handler, *when)
    yield _row("openat", kernel.scheduler.origins.opening, _is(2, 0, os.O_CREAT))
    for numbers in kernel.descriptors.ranges:
        yield _row("write", kernel.write, Within(0, numbers.start, numbers.stop - 1))
    for others in (_is(0, 0), Within(0, 3)):  # printing stays at full speed
        yield _row("write", kernel.write, others, *_COMMAND_SIZED)
    yield _row("write", kernel.scheduler.deaths.wrote_error, _is(0, 2), Within(2, 16))
    with_parent = _is(0, _PR_SET_PDEATHSIG), _is(1, signal.SIGKILL)
    yield _row("prctl", kernel.scheduler.deaths.kill_with_parent, *with_parent)
    yield _row("listen", kernel.sockets.listen)
    if kernel.scheduler.virtual or kernel.node.part(Races).on_write:
        faults = SocketFaults(kernel.node, kernel.scheduler, kernel.sockets)
        kernel.cleanups.callback(faults.close)
        yield _row("write writev sendto sendmsg shutdown", faults.write)
    closing, watched = kernel.descriptors.closing, kernel.descriptors.watched
    for names, place in (("close", 0), ("dup2 dup3", 1)):
        yield _row(names, closing, Within(place, watched[0], watched[-1]), free=True)
    yield _row("close_range unshare execve execveat", closing, free=True)
    yield Row(pinning.TRAPS, partial(pinning.watch, kernel.scheduler), free=True)


def _host(kernel: Kernel) -> Iterator[Row]:
    yield _row("execve", kernel.shell.execve)
    yield _row("uname", kernel.identity.uname)
    asks = Within(1, interfaces.FIRST_IOCTL, interfaces.LAST_IOCTL)
    yield _row("ioctl", partial(interfaces.ioctl, kernel.node), asks)
    routing = _is(0, socket.AF_NETLINK), _is(2, socket.NETLINK_ROUTE)
    yield _row("socket", kernel.open_netlink, *routing)
    handler = partial(netlink.dispatch, kernel.descriptors)
    # Not the last range, whose low numbers a program's busy sockets may have.
    for numbers in kernel.descriptors.ranges[:-1]:
        reserved = Within(0, numbers.start, numbers.stop - 1)
        for name in netlink.CALLS.split():
            yield _row(name, handler, reserved, *_ONLY_IF.get(name, ()))
    to_device = _is(1, socket.SOL_SOCKET), _is(2, socket.SO_BINDTODEVICE)
    yield _row("setsockopt", _ignore, *to_device)
    if kernel.identity.in_cluster:
        yield _row(CHANGES, kernel.files.change)
        if not kernel.scheduler.virtual:  # or the first ranks of all hosts would share one core
            yield _row("sched_setaffinity", _ignore)


def _ignore(call: Call) -> None:
    call.answer()


def _real_time(kernel: Kernel, scheduler: LinuxScheduler) -> Iterator[Row]:
    sockets = kernel.sockets
    if kernel.node.in_lab:  # among real peers, the machine's addresses are the right ones
        yield _row("bind", sockets.bind)
        yield _row("connect", sockets.connect)
        yield _row("sendto", sockets.sendto, Within(5, 1))
        yield _row("sendmsg", sockets.sendmsg)
        yield _row("sendmmsg", sockets.sendmmsg)
    yield _row("getppid", scheduler.spins, RETURNED)
    for request in (ptrace.TRACEME, ptrace.ATTACH, ptrace.SEIZE):
        yield _row("ptrace", scheduler.make_way, _is(0, request))
    yield _row("kill tkill pidfd_send_signal", scheduler.deaths.kill, _is(1, signal.SIGKILL))
    yield _row("tgkill", scheduler.deaths.kill, _is(2, signal.SIGKILL))


def _virtual_time(kernel: Kernel, scheduler: LabScheduler) -> Iterator[Row]:
    tracer, ids, debuggers = scheduler.tracer, scheduler.tracer.ids, Debuggers()
    blocking = Blocking(scheduler, kernel.descriptors, kernel.output)
    timers = Timers(scheduler, kernel.descriptors)
    addresses = Addresses(kernel.node, tracer.real_block, kernel.sockets)
    kernel.cleanups.callback(timers.close)

    # With rseq a thread could see its core. The others would wait where we cannot see it.
    yield _refused("rseq io_uring_setup futex_waitv", errno.ENOSYS)
    yield _row("getppid", Call.proceed, RECEIVING, action=NOTIFY)
    yield _row("getppid", partial(verbs.returned, kernel.services), RETURNED)
    yield _row("prctl", _ignore, _is(0, _PR_SET_DUMPABLE))

    # With log_path a sanitizer reports to a file. Only here does a look at every write cost little.
    yield _row("write", scheduler.deaths.wrote_error, Within(0, 3), Within(2, 48, 4096))
    yield _row("exit_group", scheduler.endings.exit, Within(0, 1, 0xFF, 0xFF))
    yield _row("getpid gettid", ids.own)
    for command in (_F_SETOWN, _F_SETOWN_EX):
        yield _row("fcntl", tracer.signals.ask_for_file_signals, _is(1, command))
    yield _row("ioctl", tracer.signals.ask_for_file_signals, Within(1, _FIOSETOWN, _SIOCSPGRP))
    yield _row("ioctl", partial(ids.in_input, 2, 0), Within(1, _FIOSETOWN, _SIOCSPGRP))
    yield _row("ioctl", partial(ids.in_output, 2, 0), Within(1, _FIOGETOWN, _SIOCGPGRP))
    yield _row("fcntl", partial(ids.in_input, 2, _OWNER), _is(1, _F_SETOWN_EX))
    # glibc makes this call for F_GETOWN too.
    yield _row("fcntl", partial(ids.in_output, 2, _OWNER), _is(1, _F_GETOWN_EX))
    yield _row("fcntl", partial(ids.in_output, 2, _LOCKER), _is(1, _F_GETLK))
    yield _row(identity.TAKES_ID, ids.in_arguments)
    yield _row(identity.GIVES_ID, ids.in_result)
    yield _row(identity.SIGINFO_AT, ids.in_siginfo)
    yield _row("timer_create", ids.in_sigevent)
    yield _row("read", ids.in_signalfd, _is(2, 0, identity.SIGNALFD_SIZE - 1))
    peer = _is(1, socket.SOL_SOCKET), _is(2, socket.SO_PEERCRED)
    yield _row("getsockopt", partial(ids.in_output, 3, 0), *peer)
    yield _row("sendmsg sendmmsg", ids.in_sent_credentials)
    yield _row("recvmsg recvmmsg", ids.in_received_credentials)
    yield _row("clock_getres", ids.in_clock, _is(0, 1 << 31, 1 << 31))
    yield _row("getdents getdents64", ids.in_listing)
    yield _row("sched_getaffinity sched_setaffinity", ids.affinity)
    yield _row("getcpu", identity.getcpu)
    yield _row("getrandom", identity.getrandom)

    yield _row("clone", debuggers.clone, _is(0, UNTRACED, UNTRACED))
    yield _row("clone clone3 fork vfork", tracer.lifecycle.cloning)
    yield _row("ptrace", debuggers.ptrace)
    yield _row("wait4", debuggers.wait)

    yield _row("clock_gettime", clocks.clock_gettime)
    yield _row("gettimeofday", clocks.gettimeofday)
    yield _row("time", clocks.time)
    yield _row("times", clocks.times)
    yield _row("getrusage", clocks.getrusage)
    yield _row("sysinfo", clocks.sysinfo)
    yield _row("nanosleep clock_nanosleep", clocks.sleep)
    yield _row("sched_yield", clocks.sched_yield)
    yield _row("alarm", timers.alarm)
    yield _row("setitimer getitimer", timers.itimer, Within(0, 0, signal.ITIMER_PROF))
    yield _row("timer_settime timer_gettime timer_getoverrun timer_delete", timers.posix)
    yield _row("timerfd_create", timers.timerfd_create)
    yield _row("timerfd_settime timerfd_gettime", timers.timerfd)

    temporaries = Temporaries(ids, kernel.stand_ins.cwd)
    yield _row(PLACES, temporaries.in_paths)
    yield _row("bind connect", temporaries.in_address)
    yield _row("bind", addresses.bind)
    yield _row("connect", addresses.connect)
    yield _row("sendto sendmsg sendmmsg", addresses.send)
    yield _row("getsockname getpeername accept accept4", addresses.show)
    yield _row("recvfrom recvmsg recvmmsg", addresses.show)

    yield _row("futex", tracer.futexes.futex)
    signalling = "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_send_signal"
    yield _row(signalling, tracer.signals.send)
    yield _row("prctl", tracer.signals.ask_for_orphan_signal, _is(0, _PR_SET_PDEATHSIG))
    yield _row("prctl", tracer.lifecycle.adopt, _is(0, _PR_SET_CHILD_SUBREAPER))
    yield _row("read readv recvfrom recvmsg recvmmsg accept accept4", blocking.read)
    yield _row("write writev sendto sendmsg sendmmsg connect", blocking.write)
    yield _row("sendfile", blocking.sendfile)
    for option in TIMEOUT_OPTIONS:
        timeout = _is(1, socket.SOL_SOCKET), _is(2, option)
        yield _row("setsockopt", blocking.set_timeout, *timeout)
    receive_buffer = _is(1, socket.SOL_SOCKET), _is(2, socket.SO_RCVBUF)
    yield _row("setsockopt", kernel.sockets.keep_window, *receive_buffer)
    yield _row("poll ppoll", blocking.poll)
    yield _row("select pselect6", blocking.select)
    yield _row("epoll_wait epoll_pwait epoll_pwait2", blocking.epoll)
    yield _row("pause rt_sigsuspend", blocking.pause)
    yield _row("wait4 waitid", blocking.wait)
    yield _row("rt_sigtimedwait semtimedop mq_timedsend mq_timedreceive", blocking.timed)
    # This is the first call of each new thread, so a preemption there delays its start.
    yield _row("set_robust_list", Call.proceed)
    yield _row(sorted({*MEETING, *scheduler.races.named_calls}), Call.proceed, free=True)
