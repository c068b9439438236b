"""What /proc tells of a thread that Linux schedules."""

from nodes.kernel.linux import procfs
from nodes.kernel.linux.syscalls import call_name

_WAITS = {
    "futex": "another thread, on a futex",
    "accept": "a connection, in accept",
    "accept4": "a connection, in accept",
    "connect": "its connect to be answered",
    "wait4": "a child to end",
    "waitid": "a child to end",
    "pause": "a signal",
    "rt_sigsuspend": "a signal",
    "rt_sigtimedwait": "a signal",
    "nanosleep": "the end of a sleep",
    "clock_nanosleep": "the end of a sleep",
    "poll": "a descriptor, in poll",
    "ppoll": "a descriptor, in poll",
    "select": "a descriptor, in select",
    "pselect6": "a descriptor, in select",
    "epoll_wait": "a descriptor, in epoll_wait",
    "epoll_pwait": "a descriptor, in epoll_wait",
}
_READS = "read", "recvfrom", "recvmsg"


def doing(tid: int, names: dict[int, str]) -> str:
    """Empty if it has ended."""
    call = procfs.current_call(tid)
    if procfs.state(tid) in (b"", b"Z"):
        return ""
    if call is None:
        return "runs: it computes, or spins on memory or on a CQ's ring"
    if (name := call_name(call[0])) in _READS:
        file, target = procfs.descriptor(tid, call[1]), procfs.descriptor_target(tid, call[1])
        usual = f"data, in {name} ({target.partition(':[')[0]})"
        return f"waits for {names.get(file.st_ino if file else 0, usual)}"
    return f"waits for {_WAITS[name]}" if name in _WAITS else f"waits in {name}"


def is_signalled(tid: int) -> bool:
    """Whether the kernel has chosen this thread for a signal, which waits for our answer."""
    status = procfs.status(tid)
    if status is None:
        return False
    if status.own_signals & ~status.blocked_signals:
        return True
    shared = status.shared_signals & ~status.blocked_signals
    if not shared or tid == status.pid:
        return bool(shared)
    # The main thread comes first. Another that was chosen has gone from state S to state D.
    main = procfs.status(status.pid)
    return status.state == b"D" and main is not None and bool(shared & main.blocked_signals)
