"""Every system call that we play: when it is trapped, who handles it, and in which clock.

A call goes through its rows from the top, for as long as each handler lets it proceed.
"""

from __future__ import annotations

import errno
import os
import signal
import socket
from collections.abc import Callable, Iterable, Iterator
from functools import partial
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
from nodes.kernel.tracer.calls.blocking import Blocking
from nodes.kernel.tracer.calls.debuggers import UNTRACED, Debuggers
from nodes.kernel.tracer.calls.temporaries import PLACES, Temporaries
from nodes.kernel.tracer.calls.timers import Timers
from nodes.kernel.tracer.scheduler import LabScheduler
from nodes.kernel.tracer.tracee import RECEIVING
from nodes.kernel.uverbs.shims import RETURNED

if TYPE_CHECKING:
    from nodes.kernel.kernel import Kernel

_NETLINK_RDMA, _F_SETOWN, _PR_SET_PTRACER, _PR_SET_DUMPABLE = 20, 8, 0x59616D61, 4
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_COMMAND_SIZED = Within(2, 12, 512), Within(2, 0, 0, 3)
_NOT_THE_HANDOVER = Within(2, 0, 0, UNTRAPPED_SEND)
_ONLY_IF = {
    "sendmsg": [_NOT_THE_HANDOVER],
    "fcntl": [Within(1, _F_SETOWN, _F_SETOWN)],
    "prctl": [Within(0, _PR_SET_PTRACER, _PR_SET_PTRACER)],
}


def _is(argument: int, value: int, mask: int = 0xFFFFFFFF) -> Within:
    return Within(argument, value, value, mask)


def _rows(
    names: str | Iterable[str], handler: Callable[[Any], object], *when: Within, action: int = 0
) -> Iterator[Row]:
    for name in names.split() if isinstance(names, str) else names:
        if name in architecture().numbers:
            yield Row(Trap(name, when or tuple(_ONLY_IF.get(name, ())), action), handler)


def _refused(names: str, error: int, *when: Within) -> Iterator[Row]:
    return _rows(names, Call.proceed, *when, action=ERRNO | error)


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
    yield from _refused("ioctl", errno.ENOTTY, _is(1, 0x1B00, 0xFF00))
    # libibverbs would ask netlink first, and so find the machine's real adapters.
    rdma = _is(0, socket.AF_NETLINK), _is(2, _NETLINK_RDMA)
    yield from _refused("socket", errno.EPROTONOSUPPORT, *rdma)
    yield from _rows("openat", kernel.scheduler.origins.opening, _is(2, 0, os.O_CREAT))
    # In virtual time always, so that a replay meets the same stops as the search did.
    if kernel.stand_ins.active or kernel.scheduler.virtual:
        yield from _rows(stand_ins.CALLS, kernel.stand_ins.prepare)
    for name, handler in kernel.files.handlers.items():
        # Only in /dev/shm are files created, and a shell's redirections are better left alone.
        flags = {"open": [_is(1, 0, os.O_CREAT)], "openat": [_is(2, 0, os.O_CREAT)]}
        when = () if kernel.identity.in_cluster else flags.get(name, ())
        yield from _rows(name, handler, *when)
    for numbers in kernel.descriptors.ranges:
        yield from _rows("write", kernel.write, Within(0, numbers.start, numbers.stop - 1))
    for others in (_is(0, 0), Within(0, 3)):  # printing stays at full speed
        yield from _rows("write", kernel.write, others, *_COMMAND_SIZED)
    yield from _rows("write", kernel.scheduler.deaths.wrote_error, _is(0, 2), Within(2, 16))
    with_parent = _is(0, _PR_SET_PDEATHSIG), _is(1, signal.SIGKILL)
    yield from _rows("prctl", kernel.scheduler.deaths.kill_with_parent, *with_parent)
    yield from _rows("listen", kernel.sockets.listen)
    if kernel.scheduler.virtual or kernel.node.part(Races).on_write:
        faults = SocketFaults(kernel.node, kernel.scheduler, kernel.sockets)
        kernel.cleanups.callback(faults.close)
        yield from _rows("write writev sendto sendmsg shutdown", faults.write)
    for trap in pinning.traps():
        yield Row(trap, partial(pinning.watch, kernel.scheduler), free=True)


def _host(kernel: Kernel) -> Iterator[Row]:
    yield from _rows("execve", kernel.shell.execve)
    yield from _rows("uname", kernel.identity.uname)
    asks = Within(1, interfaces.FIRST_IOCTL, interfaces.LAST_IOCTL)
    yield from _rows("ioctl", partial(interfaces.ioctl, kernel.node), asks)
    routing = _is(0, socket.AF_NETLINK), _is(2, socket.NETLINK_ROUTE)
    yield from _rows("socket", kernel.open_netlink, *routing)
    # Not the last range, whose low numbers a program's busy sockets may have.
    for numbers in kernel.descriptors.ranges[:-1]:
        reserved = Within(0, numbers.start, numbers.stop - 1)
        for name in netlink.CALLS.split():
            handler = partial(netlink.dispatch, kernel.descriptors)
            yield from _rows(name, handler, reserved, *_ONLY_IF.get(name, ()))
    to_device = _is(1, socket.SOL_SOCKET), _is(2, socket.SO_BINDTODEVICE)
    yield from _rows("setsockopt", _ignore, *to_device)
    if kernel.identity.in_cluster:
        yield from _rows(CHANGES, kernel.files.change)
        if not kernel.scheduler.virtual:  # or the first ranks of all hosts would share one core
            yield from _rows("sched_setaffinity", _ignore)


def _ignore(call: Call) -> None:
    call.answer()


def _real_time(kernel: Kernel, scheduler: LinuxScheduler) -> Iterator[Row]:
    sockets = kernel.sockets
    if kernel.node.in_lab:  # among real peers, the machine's addresses are the right ones
        yield from _rows("bind", sockets.bind)
        yield from _rows("connect", sockets.connect)
        yield from _rows("sendto", sockets.sendto, Within(5, 1))
        yield from _rows("sendmsg", sockets.sendmsg)
        yield from _rows("sendmmsg", sockets.sendmmsg)
    yield from _rows("getppid", scheduler.spins, RETURNED)
    for request in (ptrace.TRACEME, ptrace.ATTACH, ptrace.SEIZE):
        yield from _rows("ptrace", scheduler.make_way, _is(0, request))
    yield from _rows("kill tkill pidfd_send_signal", scheduler.deaths.kill, _is(1, signal.SIGKILL))
    yield from _rows("tgkill", scheduler.deaths.kill, _is(2, signal.SIGKILL))


def _virtual_time(kernel: Kernel, scheduler: LabScheduler) -> Iterator[Row]:
    tracer, ids, debuggers = scheduler.tracer, scheduler.tracer.ids, Debuggers()
    blocking = Blocking(scheduler, kernel.descriptors, kernel.output)
    timers = Timers(scheduler, kernel.descriptors)
    addresses = Addresses(kernel.node, tracer.real_block, kernel.sockets)
    kernel.cleanups.callback(timers.close)

    # With rseq a thread could see its core. The others would wait where we cannot see it.
    yield from _refused("rseq io_uring_setup futex_waitv", errno.ENOSYS)
    yield from _rows("getppid", Call.proceed, RECEIVING, action=NOTIFY)
    yield from _rows("getppid", partial(verbs.returned, kernel.services), RETURNED)
    yield from _rows("prctl", _ignore, _is(0, _PR_SET_DUMPABLE))

    # With log_path a sanitizer reports to a file. Only here does a look at every write cost little.
    yield from _rows("write", scheduler.deaths.wrote_error, Within(0, 3), Within(2, 48, 4096))
    yield from _rows("exit_group", scheduler.endings.exit, Within(0, 1, 0xFF, 0xFF))
    yield from _rows("getpid gettid", ids.own)
    yield from _rows(identity.TAKES_ID, ids.in_arguments)
    yield from _rows(identity.GIVES_ID, ids.in_result)
    yield from _rows(identity.SIGINFO_AT, ids.in_siginfo)
    yield from _rows("timer_create", ids.in_sigevent)
    yield from _rows("read", ids.in_signalfd, _is(2, 0, identity.SIGNALFD_SIZE - 1))
    peer = _is(1, socket.SOL_SOCKET), _is(2, socket.SO_PEERCRED)
    yield from _rows("getsockopt", ids.in_credentials, *peer)
    yield from _rows("clock_getres", ids.in_clock, _is(0, 1 << 31, 1 << 31))
    yield from _rows("getdents getdents64", ids.in_listing)
    yield from _rows("sched_getaffinity sched_setaffinity", ids.affinity)
    yield from _rows("getcpu", identity.getcpu)
    yield from _rows("getrandom", identity.getrandom)

    yield from _rows("clone", debuggers.clone, _is(0, UNTRACED, UNTRACED))
    yield from _rows("ptrace", debuggers.ptrace)
    yield from _rows("wait4", debuggers.wait)

    yield from _rows("clock_gettime", clocks.clock_gettime)
    yield from _rows("gettimeofday", clocks.gettimeofday)
    yield from _rows("time", clocks.time)
    yield from _rows("times", clocks.times)
    yield from _rows("getrusage", clocks.getrusage)
    yield from _rows("sysinfo", clocks.sysinfo)
    yield from _rows("nanosleep clock_nanosleep", clocks.sleep)
    yield from _rows("sched_yield", clocks.sched_yield)
    yield from _rows("alarm", timers.alarm)
    for name in ("setitimer", "getitimer"):
        yield from _rows(name, timers.itimer, _is(0, signal.ITIMER_REAL))
    yield from _rows("timer_settime timer_gettime timer_getoverrun timer_delete", timers.posix)
    yield from _rows("timerfd_create", timers.timerfd_create)
    yield from _rows("timerfd_settime timerfd_gettime", timers.timerfd)

    temporaries = Temporaries(ids, kernel.stand_ins.cwd)
    yield from _rows(PLACES, temporaries.in_paths)
    yield from _rows("bind connect", temporaries.in_address)
    yield from _rows("bind", addresses.bind)
    yield from _rows("connect", addresses.connect)
    yield from _rows("sendto sendmsg sendmmsg", addresses.send)
    yield from _rows("getsockname getpeername accept accept4", addresses.show)
    yield from _rows("recvfrom recvmsg recvmmsg", addresses.show)

    yield from _rows("futex", tracer.futexes.futex)
    signalling = "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_send_signal"
    yield from _rows(signalling, tracer.signals.send)
    yield from _rows("prctl", tracer.signals.ask_for_orphan_signal, _is(0, _PR_SET_PDEATHSIG))
    yield from _rows("prctl", tracer.lifecycle.adopt, _is(0, _PR_SET_CHILD_SUBREAPER))
    yield from _rows("read readv recvfrom recvmsg recvmmsg accept accept4", blocking.read)
    yield from _rows("write writev sendto sendmsg sendmmsg connect", blocking.write)
    yield from _rows("sendfile", blocking.sendfile)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        timeout = _is(1, socket.SOL_SOCKET), _is(2, option)
        yield from _rows("setsockopt", blocking.set_timeout, *timeout)
    yield from _rows("poll ppoll", blocking.poll)
    yield from _rows("select pselect6", blocking.select)
    yield from _rows("epoll_wait epoll_pwait epoll_pwait2", blocking.epoll)
    yield from _rows("pause rt_sigsuspend", blocking.pause)
    yield from _rows("wait4 waitid", blocking.wait)
    yield from _rows("rt_sigtimedwait semtimedop mq_timedsend mq_timedreceive", blocking.timed)
    # The first is the first call of each new thread, so a preemption there delays its start.
    yield from _rows(["set_robust_list", *sorted(scheduler.races.named_calls)], Call.proceed)
