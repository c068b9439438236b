"""What would otherwise differ between two runs of a seed: IDs, random bytes and cores."""

import errno
import os
import re
import secrets
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

from nodes.kernel.linux import procfs
from nodes.kernel.linux.memory import PAGE
from nodes.kernel.linux.syscalls import signed
from nodes.kernel.tracer.calls.addresses import headers
from nodes.kernel.tracer.idling import Idle
from nodes.kernel.tracer.tracee import TracedCall
from nodes.verbs.memory import MemoryFault

FIRST_ID = 5_000_000
"""Above any that Linux gives out, so that a call may take either kind. It stands for us."""


TAKES_ID: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("tgkill", "rt_tgsigqueueinfo", "setpgid", "kcmp"), (0, 1)),
    **dict.fromkeys(("waitid", "getpriority", "setpriority", "ptrace", "perf_event_open"), (1,)),
    **dict.fromkeys(
        "kill tkill rt_sigqueueinfo wait4 getpgid getsid prlimit64 pidfd_open get_robust_list "  # noqa: SIM905
        "process_vm_readv process_vm_writev sched_setparam sched_getparam sched_setscheduler "
        "sched_getscheduler sched_setattr sched_getattr sched_rr_get_interval migrate_pages "
        "move_pages".split(),
        (0,),
    ),
    "fcntl": (2,),  # F_SETOWN
    "prctl": (1,),  # PR_SET_PTRACER
}
"""The calls that take the ID of a process, a thread or a group, and in which arguments."""
GIVES_ID = "getppid", "getpgrp", "getpgid", "getsid", "setsid", "wait4"
SIGINFO_AT = {"waitid": 2, "rt_sigtimedwait": 1}
SIGNALFD_SIZE, _SIGNALFD_SENDER = 128, 12  # of a signalfd_siginfo, and in it

_INT = struct.Struct("i")
_SENDER, _NOTIFY, _NOTIFIED, _TO_THREAD = 16, 12, 16, 4  # in siginfo, and in sigevent
_IN_PATH = re.compile(rb"(?<=/)\d{7,9}(?=/|$)")
_DIRENT = struct.Struct("QqH")
_PROVIDERS = "/libibverbs.d"
_MOST_RANDOM, _RANDOM_STEP = 0x7FFFF000, 16 * PAGE
_CONTROL_AT, _CONTROL, _CMSG = 32, struct.Struct("QQ"), struct.Struct("Qii")  # in msghdr; cmsghdr


class Identities:
    """Threads and processes are numbered as they are born, across the lab."""

    def __init__(self) -> None:
        self._shown = {os.getpid(): FIRST_ID}
        self._real = [os.getpid()]
        self.tag = b"~" + secrets.token_hex(3).encode()  # see temporaries.py

    @property
    def next(self) -> int:
        return FIRST_ID + len(self._real)

    def add(self, tid: int) -> None:
        self._shown[tid] = self.next
        self._real.append(tid)

    def shown(self, real: int) -> int:
        return self._shown.get(real, real)

    def real(self, shown: int) -> int:
        if not 0 <= abs(shown) - FIRST_ID < len(self._real):
            return shown
        return self._real[shown - FIRST_ID] if shown > 0 else -self._real[-shown - FIRST_ID]

    def own(self, call: TracedCall) -> None:
        call.idle = Idle(call.number)
        call.answer(self.shown(call.tid if call.name == "gettid" else call.thread.process.pid))

    def in_arguments(self, call: TracedCall) -> None:
        for index in TAKES_ID[call.name]:
            if (real := self.real(shown := signed(call.args[index]))) != shown:
                call.change(index, real)
        call.proceed()

    def in_result(self, call: TracedCall) -> None:
        call.then(self.shown)
        call.proceed()

    def in_siginfo(self, call: TracedCall) -> None:
        def show(result: int) -> int:
            if result >= 0 and (info := call.args[SIGINFO_AT[call.name]]):
                self._show_at(call, info + _SENDER)
            return result

        call.then(show)
        call.proceed()

    def _show_at(self, call: TracedCall, address: int) -> None:
        (real,) = _INT.unpack(call.read(address, _INT.size))
        call.write(address, _INT.pack(self.shown(real) if real > 0 else -self.shown(-real)))

    def _hide_at(self, call: TracedCall, address: int) -> None:
        (shown,) = _INT.unpack(call.read(address, _INT.size))
        if (real := self.real(shown)) != shown:
            call.patch(address, _INT.pack(real))

    def in_signalfd(self, call: TracedCall) -> None:
        def show(size: int) -> int:
            for start in range(0, size, SIGNALFD_SIZE):
                self._show_at(call, call.args[1] + start + _SIGNALFD_SENDER)
            return size

        if procfs.descriptor_target(call.tid, signed(call.args[0])) == "anon_inode:[signalfd]":
            call.then(show)
        call.proceed()

    def in_input(self, argument: int, offset: int, call: TracedCall) -> None:
        """In the structure that an argument points at."""
        self._hide_at(call, call.args[argument] + offset)
        call.proceed()

    def in_output(self, argument: int, offset: int, call: TracedCall) -> None:
        if (result := call.run()) == 0:
            self._show_at(call, call.args[argument] + offset)
        call.answer(result)

    def in_sent_credentials(self, call: TracedCall) -> None:
        with suppress(MemoryFault):
            for address in _credentials(call, call.args[2]):
                self._hide_at(call, address)
        call.proceed()

    def in_received_credentials(self, call: TracedCall) -> None:
        def show(result: int) -> int:
            with suppress(MemoryFault):
                for address in _credentials(call, result) if result >= 0 else ():
                    self._show_at(call, address)
            return result

        call.then(show)
        call.proceed()

    def in_clock(self, call: TracedCall) -> None:
        """The number of a CPU clock holds the ID of its process."""
        clock = signed(call.args[0])
        call.change(0, ~self.real(~(clock >> 3)) << 3 | clock & 7)
        call.proceed()

    def in_sigevent(self, call: TracedCall) -> None:
        if event := call.args[1]:
            notify, thread = struct.unpack("ii", call.read(event + _NOTIFY, 8))
            if notify & _TO_THREAD:
                call.patch(event + _NOTIFIED, _INT.pack(self.real(thread)))
        call.proceed()

    def in_path(self, path: bytes) -> bytes:
        """As in /proc/ID/task/ID/stat"""
        return _IN_PATH.sub(lambda found: b"%d" % self.real(int(found[0])), path)

    def in_listing(self, call: TracedCall) -> None:
        """The threads in /proc/ID/task must have the IDs that they know as theirs.

        Of libibverbs' providers only rxe is listed, since the others take a third of a short run.
        """
        folder = procfs.descriptor_target(call.tid, signed(call.args[0]))
        lists_ids = re.fullmatch(r"/proc/\d+/task", folder)
        if lists_ids:
            call.change(2, call.args[2] * 3 // 4)  # which leaves room for the longer names
        size, listing = call.run(), b""
        data = call.read(call.args[1], max(size, 0))
        start = _DIRENT.size + (call.name == "getdents64")  # the older call has the type last
        while data:
            inode, position, length = _DIRENT.unpack_from(data)
            entry, data = data[:length], data[length:]
            name = entry[start:].partition(b"\0")[0]
            name = b"%d" % self.shown(int(name)) if lists_ids and name.isdigit() else name
            name = name.replace(self.tag, b"")
            if name == b"rxe.driver" or not (folder.endswith(_PROVIDERS) and b".driver" in name):
                length = (_DIRENT.size + len(name) + 9) & -8
                head = _DIRENT.pack(inode, position, length) + entry[_DIRENT.size : start]
                kind = b"\0" if call.name == "getdents64" else entry[-1:]
                listing += (head + name).ljust(length - 1, b"\0") + kind
        call.write(call.args[1], listing)
        call.answer(len(listing) if size > 0 else size)

    def affinity(self, call: TracedCall) -> None:
        """All threads share our core, but a program sizes its pools by what it would have had."""
        tid = self.real(signed(call.args[0])) or call.tid
        size = min(call.args[1] & 0xFFFFFFFF, 1024)
        tracer = call.thread.scheduler.tracer
        thread = tracer.threads.get(tid)
        if call.name == "sched_setaffinity":
            wanted = int.from_bytes(call.read(call.args[2], size), "little")
            if thread:
                thread.cores = {core for core in tracer.cores if wanted >> core & 1} or tracer.cores
            call.answer()
            return
        call.change(0, tid)
        if (size := call.run()) > 0:
            cores = sum(1 << core for core in (thread or tracer).cores)
            call.write(call.args[2], cores.to_bytes(size, "little"))
        call.answer(size)


def _credentials(call: TracedCall, messages: int) -> Iterator[int]:
    """The address of the process ID in each SCM_CREDENTIALS."""
    for header in headers(call, messages):
        at, size = _CONTROL.unpack(call.read(header + _CONTROL_AT, _CONTROL.size))
        end = at + size
        while at + _CMSG.size + _INT.size <= end:
            length, level, kind = _CMSG.unpack(call.read(at, _CMSG.size))
            if length < _CMSG.size:
                break
            if (level, kind) == (socket.SOL_SOCKET, socket.SCM_CREDENTIALS):
                yield at + _CMSG.size
            at += length + 7 & -8


def getcpu(call: TracedCall) -> None:
    with suppress(MemoryFault):
        call.write(call.args[0], _INT.pack(min(call.thread.cores)))
    with suppress(MemoryFault):
        call.write(call.args[1], _INT.pack(0))
    call.idle = Idle(call.number)
    call.answer()


def getrandom(call: TracedCall) -> None:
    give_random(call, [(call.args[0], call.args[1])])


def give_random(call: TracedCall, buffers: list[tuple[int, int]]) -> None:
    """Fills each address and length, up to the first fault."""
    done, entropy = 0, call.thread.scheduler.entropy
    try:
        for start, length in buffers:
            end = start + min(length, _MOST_RANDOM - done)
            for at in range(start, end, _RANDOM_STEP):
                call.write(at, data := entropy.randbytes(min(end - at, _RANDOM_STEP)))
                done += len(data)
    except MemoryFault:
        done = done or -errno.EFAULT
    call.answer(done)
