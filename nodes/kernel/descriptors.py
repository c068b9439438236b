"""The descriptors that a program gets from us, and what stands behind each.

Trapping every write would slow a program down, so device files get numbers in a reserved range,
where every write is trapped. A copy may have any number, so elsewhere a write is trapped if it has
the size of a command. Each file hears when its last user has gone, whether by close, exec or death,
as a kernel's driver does.
"""

import errno
import fcntl
import mmap
import os
import resource
import select
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from nodes.base.errors import InputError
from nodes.base.timers import Callback
from nodes.kernel.call import Call
from nodes.kernel.linux.syscalls import signed, syscall
from nodes.kernel.scheduler import Scheduler
from nodes.verbs.types import VerbsError

_SELECT_LIMIT = 1024  # FD_SETSIZE
_OVERFLOW = range(12288, 16384)
_LAST_RESORT = range(56, 64)  # for a program that has lowered its own limit
_WATCHED = 8  # few, since some programs close every number in a loop
_IN_CLOSE_WRITE = 8
_INOTIFY_LIMITS = {
    errno.EMFILE: "fs.inotify.max_user_instances (or ulimit -n)",
    errno.ENOSPC: "fs.inotify.max_user_watches",
}
_INOTIFY_EVENT = struct.Struct("iIII")
_SPAN = 1 << 42  # of a shared file; its pages exist only once they are touched
_ARENA = 1 << 24
_MADV_REMOVE = 9
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 2, 4


def reserved_ranges() -> list[range]:
    """The top quarter of what select() can take, and more where the limit on open files allows."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    top = min(limit, _SELECT_LIMIT)
    return [range(top * 3 // 4, top), _OVERFLOW, _LAST_RESORT]


class DeviceFile(ABC):
    """An open /dev/infiniband/*."""

    opened: "Pipe | SharedFile"  # what the program's descriptor really is

    @abstractmethod
    def write(self, call: Call) -> None:
        """Answers the call, or holds it."""

    @abstractmethod
    def release(self) -> None: ...


class Pipe:
    """A program reads one end, so poll, epoll and O_NONBLOCK work on it with no help from us."""

    def __init__(self, descriptors: "Descriptors", on_release: Callback) -> None:
        self._theirs, self._ours = os.pipe()
        os.set_blocking(self._ours, False)
        self.inode = os.fstat(self._ours).st_ino
        self.open = True
        self.ended = False
        self.on_news: dict[object, Callback] = {}
        """Each is called once, after the next `put` or at the end."""
        self._descriptors = descriptors
        self._on_release = on_release
        descriptors.opened[self.inode] = self

    def hand_over(self, give: Callable[[int], int]) -> int:
        try:
            number = give(self._theirs)
        except OSError:
            self.close()
            raise
        finally:
            os.close(self._theirs)
        self._descriptors.poller.watch(self._ours, 0, self._hung_up)
        return number

    def _hung_up(self, events: int) -> None:
        self.close()
        self._descriptors.scheduler.in_turn(self._on_release)

    def put(self, data: bytes) -> bool:
        """False if the pipe is full, ended or closed."""
        if self.open and not self.ended:
            try:
                os.write(self._ours, data)
            except (BlockingIOError, BrokenPipeError):
                return False
            self._tell()
            return True
        return False

    def _tell(self) -> None:
        for tell in self.on_news.values():
            tell()
        self.on_news.clear()
        self._descriptors.scheduler.notify_runnable()

    def reopen(self, mode: int) -> int:
        """We keep no read end open, or we could not tell when the program closes its last."""
        return os.open(f"/proc/self/fd/{self._ours}", mode | os.O_NONBLOCK)

    def take_back(self, keep: Callable[[bytes], bytes] = lambda unread: b"") -> int:
        """Leaves only what `keep` makes of the unread bytes, and says how many that removed."""
        if not self.open:
            return 0
        both = self.reopen(os.O_RDWR)
        try:
            unread = os.read(both, 1 << 20)
            return len(unread) - os.write(both, keep(unread))
        except BlockingIOError:
            return 0
        finally:
            os.close(both)

    def end(self) -> None:
        """The program reads what is left, and then its reads fail in place of waiting."""
        if self.open and not self.ended:
            reader, self.ended = self.reopen(os.O_RDONLY), True
            self._descriptors.poller.unwatch(self._ours)
            os.close(self._ours)
            self._ours = reader
            self._tell()

    def close(self) -> None:
        if self.open:
            self.open = False
            del self._descriptors.opened[self.inode]
            self._descriptors.poller.unwatch(self._ours)
            os.close(self._ours)


class Arena:
    """One mapping of ours, for many queues, since Python keeps a descriptor open for each."""

    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        self.memory = mmap.mmap(descriptor, size, offset=offset)
        self.offset = offset
        self.used = self.blocks = 0


class Block(NamedTuple):
    arena: Arena
    start: int  # in the arena
    size: int

    def free(self) -> None:
        arena = self.arena
        arena.memory.madvise(_MADV_REMOVE, self.start, self.size)
        arena.blocks -= 1
        if not arena.blocks:
            arena.memory.close()


class SharedFile:
    """Memory that a program maps through its descriptor, at the offsets that we tell it."""

    def __init__(self, descriptors: "Descriptors", on_release: Callback) -> None:
        self._ours = syscall("memfd_create", b"uverbs", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
        os.ftruncate(self._ours, _SPAN)
        # Cutting the file short under our own mappings would kill the node.
        fcntl.fcntl(self._ours, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
        self.inode = os.fstat(self._ours).st_ino
        self._path = f"/proc/self/fd/{self._ours}"
        self._descriptors = descriptors
        self._arena: Arena | None = None
        self._end = 0
        descriptors.opened[self.inode] = self
        descriptors.on_last_close(self._path, partial(descriptors.scheduler.in_turn, on_release))

    def hand_over(self, give: Callable[[int], int]) -> int:
        # Opened anew, so that its closing shows. Appending fails, should a write escape the filter.
        theirs = os.open(self._path, os.O_RDWR | os.O_APPEND)
        try:
            return give(theirs)
        finally:
            os.close(theirs)

    def allocate(self, size: int) -> Block:
        """No place is given out twice, since the program may still have the old queue mapped."""
        size = -(-size // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        arena = self._arena
        if arena is None or arena.memory.closed or arena.used + size > len(arena.memory):
            if self._end + (span := max(size, _ARENA)) > _SPAN:
                raise VerbsError(errno.ENOMEM, "the device file has no room for another queue")
            arena = self._arena = Arena(self._ours, self._end, span)
        block = Block(arena, arena.used, size)
        arena.used += size
        arena.blocks += 1
        self._end = arena.offset + arena.used
        return block

    def close(self) -> None:
        if self._descriptors.opened.pop(self.inode, None):
            os.close(self._ours)


class Descriptors:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler, self.poller = scheduler, scheduler.poller
        self.ranges = reserved_ranges()
        self.watched = self.ranges[0][-_WATCHED:]
        self.devices: dict[int, DeviceFile] = {}  # by inode, as are the next three
        self.names: dict[int, str] = {}
        self.opened: dict[int, Pipe | SharedFile] = {}
        self.readers: dict[int, Callable[[Any], None]] = {}  # see a read before it is made
        self._inotify: int | None = None
        self._on_close: dict[int, Callback] = {}

    def inode(self, tid: int, number: int) -> int:
        """A number says nothing after a fork, a dup2 or an exec, unless those are watched."""
        thread = self.scheduler.processes.threads.get(tid)
        if thread and (known := thread.process.devices.get(number)):
            return known
        try:
            return os.stat(f"/proc/{tid}/fd/{number}").st_ino
        except PermissionError:
            self.scheduler.obstacles.forbidden(tid)
            return 0
        except OSError:
            return 0

    def device(self, tid: int, number: int) -> DeviceFile | None:
        return self.devices.get(self.inode(tid, number))

    def give_reserved(self, call: Call, cloexec: bool, descriptor: int) -> int:
        taken = set(map(int, os.listdir(f"/proc/{call.tid}/fd")))
        for numbers in self.ranges:
            for number in reversed(numbers):
                if number not in taken:
                    with suppress(OSError):  # it is beyond the program's limit
                        return self._give_as(call, cloexec, descriptor, number)
                    break
        raise VerbsError(errno.EMFILE, "every descriptor that is kept for devices is in use")

    def _give_as(self, call: Call, cloexec: bool, descriptor: int, number: int) -> int:
        process = self.scheduler.processes.thread(call.tid).process
        call.give(descriptor, cloexec, number)
        if number in self.watched:
            process.devices[number] = os.fstat(descriptor).st_ino
        return number

    def closing(self, call: Call) -> None:
        """For each call that may take a watched number from its file."""
        devices = self.scheduler.processes.thread(call.tid).process.devices
        if call.name in ("close", "dup2", "dup3"):
            devices.pop(signed(call.args[call.name != "close"]), None)
        else:
            devices.clear()
        call.proceed()

    def on_last_close(self, path: str, callback: Callback) -> None:
        try:
            if self._inotify is None:
                self._inotify = syscall("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
                self.poller.watch(self._inotify, select.EPOLLIN, self._closed)
            watch = syscall("inotify_add_watch", self._inotify, os.fsencode(path), _IN_CLOSE_WRITE)
        except OSError as error:
            if error.errno not in _INOTIFY_LIMITS:
                raise
            # As an errno of its open, this would make the program look at fault.
            raise InputError(
                "rdmalab needs inotify for each open device, and the limit "
                f"{_INOTIFY_LIMITS[error.errno]} is used up; raise it, or run fewer nodes at once"
            ) from None
        self._on_close[watch] = callback

    def _closed(self, events: int) -> None:
        assert self._inotify is not None
        for watch, *_ in _INOTIFY_EVENT.iter_unpack(os.read(self._inotify, 1 << 14)):
            if callback := self._on_close.pop(watch, None):
                callback()

    def close(self) -> None:
        for file in list(self.devices.values()):
            file.release()
        for opened in list(self.opened.values()):
            opened.close()
        if self._inotify is not None:
            self.poller.unwatch(self._inotify)
            os.close(self._inotify)
