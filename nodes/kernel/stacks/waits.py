"""What each thread of a command waits for, and whether that is an event which cannot come."""

import re
import select
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from nodes.base.stacks import Stack, folded
from nodes.base.timers import SECOND
from nodes.kernel.descriptors import Descriptors
from nodes.kernel.linux import procfs
from nodes.kernel.linux.syscalls import MILLISECONDS_AT, TIMEOUT_AT, call_name, signed
from nodes.kernel.processes import Process, Thread
from nodes.kernel.stacks.history import Destroy
from nodes.kernel.stacks.origins import Origin
from nodes.kernel.tracer.tracee import Tracee
from nodes.kernel.ucma.file import UcmaFile
from nodes.kernel.uverbs.context import Context
from nodes.kernel.uverbs.cq_commands import Cq
from nodes.kernel.uverbs.file import UverbsFile
from nodes.verbs.memory import MemoryFault
from nodes.verbs.misuse.events import describe_cq, has_lasted, report_missed
from wire.analysis.formatting import count

_POLLFD = struct.Struct("ih2x")
_MEMBER = re.compile(rb"^tfd: +(\d+) events: +(\w+)", re.MULTILINE)
_WEEK = 7 * 24 * 3600  # in seconds
_INPUT = select.POLLIN | select.POLLRDNORM  # which epoll has too
_LEAST_NEGLECT, _LONG_RUN = 10 * SECOND, 600 * SECOND
_MOST_DESCRIPTORS, _MOST_NAMED, _LARGEST_OBJECT = 1 << 16, 4, 1024


class Standing(NamedTuple):
    thread: Thread
    what: str  # as in "waits for a signal"
    origin: Origin
    endless: bool = False  # only another thread or an RDMA event can end its wait
    cqs: tuple[Cq, ...] = ()  # whose events it waits for, with no timeout that would help
    destroy: Destroy | None = None  # in which it waits
    goes_on: bool = True  # by itself, since it runs, sleeps or has a timeout


class Waits:
    def __init__(self, descriptors: Descriptors) -> None:
        self._descriptors, self._scheduler = descriptors, descriptors.scheduler

    def beside(self, thread: Thread) -> list[tuple[Origin, str]]:
        """The other threads of its process."""
        threads = self._threads(thread.process)
        return [(one.origin, one.what) for one in threads if one.thread is not thread]

    def stacks(self) -> list[Stack]:
        """Those of shells and their like come last."""
        threads = sorted(self._threads(), key=lambda one: not one.origin.image.uses_verbs)
        for one in threads:
            self._scheduler.failing(one.thread, one.origin, one.what)
        waiting = folded(one.origin.stack(one.what) for one in threads)
        return [*waiting, *self._scheduler.endings.of_latest()]

    def _threads(self, process: Process | None = None) -> list[Standing]:
        doings = list(self._scheduler.doings(self._descriptors.names))
        doings = [doing for doing in doings if process in (None, doing[0].process)]
        found = []
        for thread, what in doings:
            origin = self._scheduler.whereabouts(thread)
            if not origin.image.uses_verbs and self._awaits_child(thread):
                origin.memory = b""  # a shell's stack tells nothing
            if sum(other.process is thread.process for other, _ in doings) == 1:
                origin = origin.numbered(0)
            found.append(self._closer(Standing(thread, what, origin)))
        return found

    def _awaits_child(self, thread: Thread) -> bool:
        call = self._scheduler.blocked_in(thread)
        return bool(call and call_name(call[0]) in ("wait4", "waitid"))

    def _closer(self, standing: Standing) -> Standing:
        thread = standing.thread
        if not (call := self._scheduler.blocked_in(thread)) or len(call) < 7:
            return standing
        name, args = call_name(call[0]), call[1:]
        timed = self._is_timed(thread.tid, name, args)
        standing = standing._replace(goes_on=timed or name in ("nanosleep", "clock_nanosleep"))
        if name == "futex":
            return self._in_destroy(standing._replace(endless=not timed), args[0])
        inodes = []
        with suppress(MemoryFault):
            numbers = self._awaited(thread.tid, name, args)
            inodes = [self._descriptors.inode(thread.tid, number) for number in numbers]
        cqs = [cq for cq in self._cqs() if cq.channel and cq.channel.pipe.inode in inodes]
        wanted = [describe_cq(cq.engine, len(cq.completions)) for cq in cqs[:_MOST_NAMED]]
        others = set(inodes) - {cq.channel.pipe.inode for cq in cqs if cq.channel}
        names = [self._name(inode) for inode in others]
        if (wanted or any(names)) and name != "write":
            wanted += sorted({name or "another descriptor" for name in names})
            how = "" if name == "read" else f" in {name}"
            standing = standing._replace(what=f"waits{how} for {', or for '.join(wanted)}")
        endless = not timed and bool(inodes) and all(names)
        cqs = [cq for cq in cqs if name != "write" and (not timed or self._neglects(thread, cq))]
        return standing._replace(endless=endless, cqs=(*cqs,))

    def _is_timed(self, tid: int, name: str, args: list[int]) -> bool:
        """A timeout such as INT_MAX stands for none. That of a futex may be a date."""
        if name in MILLISECONDS_AT:
            return 0 <= signed(args[MILLISECONDS_AT[name]]) < 1000 * _WEEK
        if name not in TIMEOUT_AT or not (address := args[TIMEOUT_AT[name]]):
            return False
        seconds = int.from_bytes(self._scheduler.copier.read_some(tid, address, 8), "little")
        return name == "futex" or seconds < _WEEK

    def _neglects(self, thread: Thread, cq: Cq) -> bool:
        """For most of the run, its timeouts have only led to another wait, and never to a poll."""
        if not isinstance(thread, Tracee) or not thread.wait:
            return False
        return thread.wait.since > max(2 * max(cq.touched, cq.polled_at), _LEAST_NEGLECT)

    def _name(self, inode: int) -> str:
        if isinstance(self._descriptors.devices.get(inode), UcmaFile):
            return "an rdma_cm event"
        return self._descriptors.names.get(inode, "")

    def _awaited(self, tid: int, name: str, args: list[int]) -> list[int]:
        """The descriptors whose input would end a call."""
        read = self._scheduler.copier.read
        if name in ("read", "write"):  # rdma_get_cm_event is a write
            return [signed(args[0])]
        if name.startswith("epoll"):
            return _members(tid, signed(args[0]))
        if name in ("poll", "ppoll"):
            size = min(args[1] & 0xFFFFFFFF, _MOST_DESCRIPTORS) * _POLLFD.size
            entries = _POLLFD.iter_unpack(read(tid, args[0], size))
            numbers = [n for n, events in entries if n >= 0 and events & _INPUT]
        elif name in ("select", "pselect6") and args[1]:
            most = procfs.selected(tid, signed(args[0]))
            bits = int.from_bytes(read(tid, args[1], -(-most // 8)), "little")
            numbers = [number for number in range(most) if bits >> number & 1]
        else:
            return []
        return [member for number in numbers for member in _members(tid, number) or [number]]

    def _contexts(self) -> Iterator[Context]:
        files = self._descriptors.devices.values()
        return (file.context for file in files if isinstance(file, UverbsFile))

    def _cqs(self) -> Iterator[Cq]:
        for context in self._contexts():
            yield from (made for made in context.objects.values() if isinstance(made, Cq))

    def _in_destroy(self, standing: Standing, futex: int) -> Standing:
        """Once the call has returned, the program may have a lock of its own at that address."""
        destroy = self._scheduler.history.destroys.get(standing.thread.number)
        if (
            destroy
            and 0 <= futex - destroy.address < _LARGEST_OBJECT
            and standing.origin.stack("").location == destroy.origin.stack("").location
        ):
            what = f"waits in {destroy.verb} for the events of {destroy.name} to be acknowledged"
            return standing._replace(what=what, destroy=destroy)
        return standing

    # The checks

    def is_destroying(self) -> bool:
        return bool(self._scheduler.history.destroys) and any(t.destroy for t in self._threads())

    def check(self, cut_short: bool = True) -> None:
        """After a good run, a server may rightly wait beside completions that nobody needs."""
        threads = self._threads()
        for one in threads:
            beside = [other for other in threads if other.thread.process is one.thread.process]
            unaided = all(other.endless for other in beside if other is not one)
            # Another thread may have been handed the event, and has had no time limit to act in.
            is_too_early = not cut_short and any(other.goes_on for other in beside)
            if one.destroy and not is_too_early:
                self._check_destroy(one, one.destroy, unaided)
            for cq in one.cqs if cut_short else ():
                # Another thread may be the one that polls it, and may yet do so.
                user = cq.polled or (cq.armed if self._scheduler.env.now() > _LONG_RUN else None)
                if unaided or (user and user.thread == one.thread.number):
                    self._check_cq(one, cq)

    def _check_cq(self, waiter: Standing, cq: Cq) -> None:
        """A CQ that is not armed may be reaped lazily, while another is the one that matters."""
        engine = cq.engine
        if engine.armed is None and any(other.engine.armed is not None for other in waiter.cqs):
            return
        if (cq.armed or waiter.endless) and has_lasted(engine.device.env, cq.touched):
            origin = waiter.origin.numbered(waiter.thread.number)
            report_missed(engine, len(cq.completions), origin, cq.polled, cq.armed)

    def _check_destroy(self, waiter: Standing, destroy: Destroy, unaided: bool) -> None:
        thread, copier = waiter.thread, self._scheduler.copier
        living = {other.number for other in thread.process.threads.values()} - {thread.number}
        for takes in destroy.events:
            done = takes.acknowledged(copier, thread.tid)
            owed = takes.owed[: max(takes.taken - done, 0)]
            own = owed and not any(origin.thread in living for origin, _ in owed)
            if (
                done != takes.taken
                and (unaided or own)
                and has_lasted(self._scheduler.env, destroy.time)
            ):
                what = (
                    f"{destroy.verb} waits for ever, since the program took "
                    f"{count(takes.taken, takes.kind)} of {destroy.name} and acknowledged {done}"
                )
                origin = waiter.origin.numbered(thread.number)
                took = dict.fromkeys(origin.stack(took) for origin, took in owed)
                stacks = origin.stack("waits"), *list(took)[:_MOST_NAMED]
                destroy.misuses.report("unacked-events", what, *stacks)


def _members(tid: int, number: int) -> list[int]:
    """Of an epoll."""
    listed = _MEMBER.findall(procfs.read(f"/proc/{tid}/fdinfo/{number}"))
    return [int(member) for member, events in listed if int(events, 16) & _INPUT]
