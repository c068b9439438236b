"""Calls that may block. The real kernel tries each without blocking, and we park the thread."""

import errno
import os
import re
import select
import socket
import stat
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from nodes.base.timers import MS, US, Callback
from nodes.kernel.descriptors import Descriptors, Pipe
from nodes.kernel.linux import procfs, ptrace
from nodes.kernel.linux.syscalls import MILLISECONDS_AT, TIMEOUT_AT, signed, syscall
from nodes.kernel.output import Output
from nodes.kernel.syscalls.sockets import flags_of, peeks_from_start, pieces, rest_of, waits_for_all
from nodes.kernel.tracer.calls import terminals
from nodes.kernel.tracer.calls.channels import read_channel
from nodes.kernel.tracer.calls.clocks import LONGEST, REALTIME, pack_time, read_time, usage
from nodes.kernel.tracer.calls.identity import give_random
from nodes.kernel.tracer.idling import Idle
from nodes.kernel.tracer.scheduler import LabScheduler
from nodes.kernel.tracer.tracee import Parked, TracedCall
from nodes.verbs.memory import MemoryFault

_POLLFD = struct.Struct("ihh")
_SELECT_EVENTS = select.POLLIN, select.POLLOUT, select.POLLPRI
_RANDOM = os.makedev(1, 8), os.makedev(1, 9)
_MEMORY_DEVICES = 1  # the major number of /dev/null, /dev/zero and their kin
_KCMP_FILE, _ON = 0, struct.pack("i", 1)
_WANTED = {"accept": "a connection, in accept", "accept4": "a connection, in accept"}
_WANTED["connect"] = "its connect to be answered"
TIMEOUT_OPTIONS = {socket.SO_RCVTIMEO: select.POLLIN, socket.SO_SNDTIMEO: select.POLLOUT}
TIMEOUT_OPTIONS |= {66: select.POLLIN, 67: select.POLLOUT}  # the same, with _NEW in their names

Descriptions = Callable[[], Iterable[tuple[int, int]] | None]


class _Attempt:
    """`watch` gives the descriptors and events to wait for, or None if there is no telling."""

    def __init__(
        self,
        call: TracedCall,
        what: str,
        watch: Descriptions = tuple,
        timeout: int | None = None,
        on_timeout: int = 0,  # the result
        expiring: Callback | None = None,
        tried: Callable[[int], object] | None = None,  # is told the time that is left
        keeps_file: bool = False,  # of its first argument, even if another thread closes that
        reads_socket: bool = False,
    ) -> None:
        self.call, self.what, self.watch, self.timeout = call, what, watch, timeout
        self.on_timeout, self.expiring, self.tried = on_timeout, expiring, tried
        self.keeps_file, self.reads_socket, self._done = keeps_file, reads_socket, 0

    def begin(self) -> None:
        self._deadline = self.call.thread.scheduler.deadline(self.call, self.timeout)
        self.again()

    def _make(self) -> int:
        return self.call.run(may_block=True)

    def _make_and_acknowledge(self) -> int:
        result = self._make()
        if self.reads_socket:
            _acknowledge(self.call)
        return result

    def _make_on_first_file(self) -> int:
        call, wait, number = self.call, self.call.thread.wait, signed(self.call.args[0])
        ours = wait.files.get(number) if wait and self.keeps_file else None
        if ours is not None and _has_lost(call.tid, number, ours):
            return call.on_file(ours, self._make_and_acknowledge)
        return self._make_and_acknowledge()

    def again(self) -> None:
        thread = self.call.thread
        scheduler, result = thread.scheduler, self._make_on_first_file()
        left = None if self._deadline is None else self._deadline - scheduler.tracer.now()
        if self.tried and left is not None:
            self.tried(left)
        if result != -errno.EINTR and not -ptrace.RESTART_BLOCK <= result <= -ptrace.RESTART:
            self._finish(result)
        elif left is not None and left <= 0:
            self._expire()
        elif not thread.wait:
            self._park(result)

    def _finish(self, result: int) -> None:
        call, thread = self.call, self.call.thread
        found = (call.number, call.args[0], result) if result > 0 and "poll" in call.name else None
        # A thread that leaves a descriptor ready, as while another holds a lock, is waiting too.
        again = found and found == thread.found_ready
        if again or result == -errno.EAGAIN or (result == 0 and self.timeout == 0):
            call.idle = Idle((call.number, call.args[0]), self.what)
        call.answer(result)
        thread.found_ready = found

    def _expire(self) -> None:
        if self.tried:
            self.tried(0)
        if self.expiring:
            self.expiring()
        self._finish(self.on_timeout)

    def _park(self, result: int) -> Parked:
        call, scheduler = self.call, self.call.thread.scheduler
        restart = ptrace.RESTART if result == -ptrace.RESTART else ptrace.RESTART_UNLESS_HANDLED
        wait = Parked(call, self.what, self.again, restart, self._deadline)
        wait.tried = True
        watch = None if (wanted := self.watch()) is None else list(wanted)
        if scheduler.has_outside:
            numbers = (inner for number, _ in watch or () for inner in _members(call.tid, number))
            wait.outside = any(scheduler.is_outside(call.tid, number) for number in numbers)
        return scheduler.park(call.thread, wait, self._expire, watch)


def _acknowledge(call: TracedCall) -> None:
    """A writer with a small buffer would wait for TCP's delayed ACK, by the wall's clock."""
    with suppress(OSError):
        descriptor = call.thread.process.borrow(signed(call.args[0]))
        try:
            syscall("setsockopt", descriptor, socket.SOL_TCP, socket.TCP_QUICKACK, _ON, len(_ON))
        finally:
            os.close(descriptor)


def _has_lost(tid: int, number: int, ours: int) -> bool:
    """Whether its descriptor has been closed, or is now another file. Not all kernels tell."""
    try:
        return syscall("kcmp", tid, os.getpid(), _KCMP_FILE, number, ours) != 0
    except OSError:
        return procfs.descriptor(tid, number) is None


def _members(tid: int, number: int) -> list[int]:
    """A descriptor, and if it is an epoll, those that it holds."""
    listed = re.findall(rb"^tfd: +(\d+)", procfs.read(f"/proc/{tid}/fdinfo/{number}"), re.MULTILINE)
    return [number, *map(int, listed)]


class _Whole(_Attempt):
    """A write, or a read with MSG_WAITALL, which Linux would not end before its last byte."""

    def _make(self) -> int:
        call = self.call
        result = self._some()
        if result <= 0:
            blocked = result in (-errno.EINTR, -ptrace.RESTART)
            return result if blocked or not self._done else self._done
        self._done = self.on_timeout = self._done + result
        if self._done == self._length() or not self._blocks():
            return self._done
        if call.thread.wait:
            call.thread.scheduler.tracer.hopeful[call.thread.wait] = None
        call.thread.scheduler.notify_runnable()
        return -ptrace.RESTART

    def _some(self) -> int:
        if not self._done:
            return self.call.run(may_block=True)
        name, args = rest_of(self.call, self._done)
        return self.call.run_other(name, *args, may_block=True)

    def _length(self) -> int:
        return sum(length for _, length in pieces(self.call))

    def _blocks(self) -> bool:
        flags = procfs.descriptor_flags(self.call.tid, signed(self.call.args[0]))
        return not (flags & os.O_NONBLOCK or flags_of(self.call) & socket.MSG_DONTWAIT)

    def _park(self, result: int) -> Parked:
        wait = super()._park(result)
        wait.on_signal = lambda: self.call.leave(self._done) if self._done else None
        self.call.thread.scheduler.tracer.hopeful[wait] = None
        return wait


class _Peek(_Whole):
    """MSG_WAITALL with MSG_PEEK, each try of which begins at the first byte."""

    def _make(self) -> int:
        call = self.call
        result = call.run(may_block=True)
        if not 0 < result < self._length() or not self._blocks() or self._has_ended():
            return result
        self._done = self.on_timeout = result
        return -ptrace.RESTART

    def _has_ended(self) -> bool:
        descriptor = self.call.thread.process.borrow(signed(self.call.args[0]))
        try:
            (poller := select.poll()).register(descriptor, select.POLLRDHUP)
            return bool(poller.poll(0))
        finally:
            os.close(descriptor)


class _FromFile(_Whole):
    """sendfile would send nothing with our interrupt pending, so its socket must not block."""

    def _length(self) -> int:
        return self.call.args[3]

    def _some(self) -> int:
        call, blocks = self.call, self._blocks()
        out = call.thread.process.borrow(signed(call.args[0]))
        try:
            os.set_blocking(out, False)
            result = call.run_other("sendfile", *call.args[:3], self._length() - self._done)
        finally:
            os.set_blocking(out, blocks)
            os.close(out)
        call.make_restartable()
        return -ptrace.RESTART if blocks and result == -errno.EAGAIN else result


class _ToTerminal(_Whole):
    """Linux would write nothing with our interrupt pending, so we write for the thread."""

    def _make(self) -> int:
        call = self.call
        data = b"".join(call.read(*piece) for piece in pieces(call))
        file = procfs.descriptor(call.tid, signed(call.args[0]))
        if file is None or (master := terminals.borrow_master(call, file)) is None:
            return self._done or -errno.EIO
        try:
            while written := terminals.write(master, data[self._done :]):
                self._done += written
        finally:
            os.close(master)
        if self._done == len(data):
            return self._done
        return -ptrace.RESTART if self._blocks() else self._done or -errno.EAGAIN


def _is_own_terminal(call: TracedCall, file: os.stat_result) -> bool:
    if (master := terminals.borrow_master(call, file)) is not None:
        os.close(master)
    return master is not None


class Blocking:
    def __init__(
        self, scheduler: LabScheduler, descriptors: Descriptors, output: Output | None
    ) -> None:
        self._scheduler = scheduler
        self._descriptors = descriptors
        self._output = output
        self._timeouts: dict[tuple[int, int], int] = {}  # of sockets, by inode and direction

    # Reading and writing

    def read(self, call: TracedCall) -> None:
        file = procfs.descriptor(call.tid, signed(call.args[0]))
        if file is None or not _may_block(file):
            if file and file.st_rdev in _RANDOM and call.name in ("read", "readv"):
                give_random(call, pieces(call))
            elif file and stat.S_ISCHR(file.st_mode):  # an interrupt would cut /dev/zero short
                call.answer(call.run())
            else:
                call.proceed()
            return
        if stat.S_ISFIFO(file.st_mode) and (reader := self._descriptors.readers.get(file.st_ino)):
            reader(call)
            pipe = self._descriptors.opened.get(file.st_ino)
            what = self._descriptors.names[file.st_ino]
            is_plain = call.name == "read" and call.args[2] > 0
            if is_plain and isinstance(pipe, Pipe) and read_channel(call, pipe, what):
                return
        if call.name in ("accept", "accept4") and self._timeouts:
            call.then(partial(self._inherit_timeouts, call, file.st_ino))
        self._transfer(call, file, select.POLLIN, waits_for_all(call))

    def write(self, call: TracedCall) -> None:
        file = procfs.descriptor(call.tid, signed(call.args[0]))
        if file is None or not _may_block(file):
            call.proceed()
        elif self._output and (sink := self._output.sinks.get((file.st_dev, file.st_ino))):
            if call.name not in ("write", "writev"):
                raise OSError(errno.ENOTSOCK, "the output is no socket")
            data = b"".join(call.read(*piece) for piece in pieces(call))
            self._output.take(sink, data)
            call.name = "print"
            call.answer(len(data))
        elif call.name in ("write", "writev") and _is_own_terminal(call, file):
            _ToTerminal(call, "room, in write (terminal)", lambda: None).begin()
        elif stat.S_ISCHR(file.st_mode) or self._scheduler.leads_outside(file):
            call.answer(call.run())  # a slow reader of the output must not let lab time pass
        else:
            self._transfer(call, file, select.POLLOUT, call.name not in ("connect", "sendmmsg"))
            for command in self._scheduler.tracer.commands:
                if call.name == "connect":
                    command.rouse()
                else:
                    command.stir()

    def sendfile(self, call: TracedCall) -> None:
        file = procfs.descriptor(call.tid, number := signed(call.args[0]))
        try:
            os.close(self._scheduler.processes.borrow(call.tid, number))
        except OSError:
            file = None
        if file and stat.S_ISSOCK(file.st_mode):
            timeout = self._timeouts.get((file.st_ino, select.POLLOUT)) or None
            watch = [(number, select.POLLOUT)].copy
            what = "room, in sendfile (socket)"
            _FromFile(call, what, watch, timeout, -errno.EAGAIN, keeps_file=True).begin()
        else:
            call.proceed()

    def _transfer(self, call: TracedCall, file: os.stat_result, event: int, whole: bool) -> None:
        kind = "pipe" if stat.S_ISFIFO(file.st_mode) else "socket"
        kind = kind if stat.S_ISFIFO(file.st_mode) or stat.S_ISSOCK(file.st_mode) else "descriptor"
        what = self._descriptors.names.get(file.st_ino) or _WANTED.get(call.name)
        what = what or f"{'data' if event == select.POLLIN else 'room'}, in {call.name} ({kind})"
        timeout = self._timeouts.get((file.st_ino, event)) or None
        expired = -errno.EINPROGRESS if call.name == "connect" else -errno.EAGAIN
        watch = [(signed(call.args[0]), event)].copy
        # Nothing shows that a Unix socket's listener has room again.
        awaited = (lambda: None) if call.name == "connect" else watch
        peeks = whole and event == select.POLLIN and peeks_from_start(call)
        attempt = _Peek if peeks else _Whole if whole else _Attempt
        reads = event == select.POLLIN and kind == "socket"
        attempt(call, what, awaited, timeout, expired, keeps_file=True, reads_socket=reads).begin()

    def set_timeout(self, call: TracedCall) -> None:
        """SO_RCVTIMEO and SO_SNDTIMEO"""
        if (result := call.run()) == 0:
            event = TIMEOUT_OPTIONS[signed(call.args[2])]
            inode = self._descriptors.inode(call.tid, signed(call.args[0]))
            self._timeouts[inode, event] = max(_lenient_time(call, call.args[3], US), 0)
        call.answer(result)

    def _inherit_timeouts(self, call: TracedCall, listener: int, result: int) -> int:
        for event in (select.POLLIN, select.POLLOUT) if result >= 0 else ():
            inode = self._descriptors.inode(call.tid, result)
            self._timeouts[inode, event] = self._timeouts.get((listener, event), 0)
        return result

    # Waiting for several descriptors

    def poll(self, call: TracedCall) -> None:
        def watch() -> list[tuple[int, int]]:
            entries = _POLLFD.iter_unpack(call.read(call.args[0], count * _POLLFD.size))
            return [(number, events & 0x3FFF) for number, events, _ in entries if number >= 0]

        count = call.args[1] & 0xFFFFFFFF
        attempt = _Attempt(call, "a descriptor, in poll", watch, _timeout(call))
        if call.name == "ppoll":
            attempt.tried = partial(_tell_left, call, call.args[2], 1)
        attempt.begin()

    def select(self, call: TracedCall) -> None:
        def watch() -> Iterable[tuple[int, int]]:
            for address, events in zip(sets, _SELECT_EVENTS, strict=True):
                bits = int.from_bytes(call.read(address, size), "little") if address else 0
                yield from ((number, events) for number in range(count) if bits >> number & 1)

        def clear() -> None:
            for address in filter(None, sets):
                call.write(address, bytes(size))

        count, *sets, at = call.args[:5]
        count, unit = procfs.selected(call.tid, signed(count)), 1 if "p" in call.name else US
        size, timeout = -(-count // 64) * 8, _lenient_time(call, at, unit) if at else None
        tried = partial(_tell_left, call, at, unit)
        _Attempt(call, "a descriptor, in select", watch, timeout, 0, clear, tried).begin()

    def epoll(self, call: TracedCall) -> None:
        watch = [(signed(call.args[0]), select.POLLIN)].copy
        # A mask of its own would let signals in while the thread has a file of ours.
        keeps = call.name == "epoll_wait" or not call.args[4]
        _Attempt(
            call, "a descriptor, in epoll_wait", watch, _timeout(call), keeps_file=keeps
        ).begin()

    # Waiting for signals, children and System V's objects

    def pause(self, call: TracedCall) -> None:
        _Attempt(call, "a signal").begin()

    def wait(self, call: TracedCall) -> None:
        options, rusage = call.args[2:4] if call.name == "wait4" else call.args[3:5]

        def no_usage(result: int) -> int:
            if rusage and result > 0:
                call.write(rusage, usage(0))
            return result

        call.then(no_usage)
        _Attempt(call, "a child to end", timeout=0 if options & os.WNOHANG else None).begin()

    def timed(self, call: TracedCall) -> None:
        timeout, is_queue = _timeout(call), call.name.startswith("mq_")
        expired = -errno.ETIMEDOUT if is_queue else -errno.EAGAIN
        if timeout is not None and is_queue:  # which takes a date
            timeout = max(timeout - (self._scheduler.time(REALTIME) or 0), 0)
            call.change(TIMEOUT_AT[call.name], 0)  # by the wall's clock it has long passed
        if call.name == "rt_sigtimedwait":
            _Attempt(call, "a signal", tuple, timeout, expired).begin()
        else:
            _Attempt(call, f"the end of {call.name}", lambda: None, timeout, expired).begin()


def _may_block(file: os.stat_result) -> bool:
    if stat.S_ISCHR(file.st_mode):
        return os.major(file.st_rdev) != _MEMORY_DEVICES
    # Anonymous inodes, such as an eventfd's, have no blocks, and on some kernels count as files.
    is_file = stat.S_ISREG(file.st_mode) or stat.S_ISDIR(file.st_mode) or stat.S_ISBLK(file.st_mode)
    return not is_file or file.st_dev == procfs.anonymous_device()


def _timeout(call: TracedCall) -> int | None:
    if at := MILLISECONDS_AT.get(call.name):
        return signed(call.args[at]) * MS if signed(call.args[at]) >= 0 else None
    address = call.args[TIMEOUT_AT[call.name]]
    return read_time(call, address) if address else None


def _lenient_time(call: TracedCall, address: int, unit: int) -> int:
    """select takes a million microseconds or more, and a socket takes a negative time."""
    seconds, fraction = struct.unpack("qq", call.read(address, 16))
    return int(min(seconds * 1000 * MS + fraction * unit, LONGEST))


def _tell_left(call: TracedCall, address: int, unit: int, left: int) -> None:
    """The real kernel has written what is left by the wall's clock."""
    with suppress(MemoryFault):
        call.write(address, pack_time(left, unit))
