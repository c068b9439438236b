"""Tells the calls that a program makes as it starts from its first that concerns anybody else."""

import mmap
import os
import re
import stat
from collections import Counter
from collections.abc import Hashable
from fcntl import F_GETFD, F_GETFL, F_SETFD
from termios import FIOCLEX, TCGETS, TIOCGWINSZ

from nodes.kernel.call import Row
from nodes.kernel.hosts import netlink
from nodes.kernel.kernel import Kernel
from nodes.kernel.linux import procfs, stand_ins
from nodes.kernel.linux.syscalls import signed
from nodes.kernel.syscalls.files import AT_FDCWD
from nodes.kernel.syscalls.table import MEETING
from nodes.kernel.tracer.tracee import TracedCall
from nodes.kernel.tracer.tracer import MOST_FREE
from nodes.verbs.memory import MemoryFault

_PATH_AT = {
    **dict.fromkeys(("open", "stat", "lstat", "access", "readlink", "statfs"), 0),
    **dict.fromkeys(("openat", "newfstatat", "statx", "faccessat", "faccessat2", "readlinkat"), 1),
}
_CLOCKS = "clock_gettime", "gettimeofday", "time"
# These concern only the caller. So does a socket, until it is bound or connected.
_OWN = frozenset(
    "fstat getdents64 getcwd uname getpid gettid getrandom sysinfo clock_getres socket "  # noqa: SIM905
    "sched_getaffinity set_robust_list".split()
)
# So do these, which a start meets only while all of its calls are watched.
_UNTRAPPED = frozenset(
    "mprotect munmap mremap brk rt_sigaction rt_sigprocmask sigaltstack arch_prctl rseq lseek "  # noqa: SIM905
    "pread64 set_tid_address getuid geteuid getgid getegid read prlimit64 execve".split()
)
# Programs tell each other things through files, but not through these.
_SYSTEM = re.compile(rb"(/usr(/local)?)?/(lib\w*|s?bin|share|etc|nix|sys|proc)(/|$)")
_CODE = re.compile(rb"/lib/python3|\.so[.\d]*$|(\.pyc?|pyvenv\.cfg)$")
_COPY = os.fsencode(f"/{stand_ins.ROOT}")
_CHANGING = re.compile(rb"/dev/shm|/proc(?!/(sys/|cpuinfo|meminfo|filesystems|self/(exe|maps)$))")
_WRITING = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
_WAKE_PRIVATE, _TCGETS2, _DONTFORK, _WIPEONFORK = 0x81, 0x802C542A, 10, 18
_SHARED_MEMORY, _LOCKED = mmap.MAP_SHARED | mmap.MAP_ANONYMOUS, 0x2000
_MOST_REPEATS, _MOST_CALLS = 64, 50_000  # beyond which it is waiting for something


class Looks:
    """What one program has looked at."""

    def __init__(self, kernel: Kernel, *own: bytes) -> None:
        """`own` are its working folder and its file, so the folders above them must exist."""
        self._kernel, self._own = kernel, own
        self._repeats: Counter[Hashable] = Counter()
        self._calls = 0
        self.paths: dict[bytes, bool] = {}  # and whether each was opened

    def repeats_little(self, what: Hashable) -> bool:
        self._repeats[what] += 1
        return self._repeats[what] <= _MOST_REPEATS

    def is_harmless(self, call: TracedCall, row: Row) -> bool:
        name, args = call.name, call.args
        if row.free:  # some are trapped in one run of a search, and not in the next
            call.thread.free_calls += 1
            is_deed = name.startswith("exec") or name in MEETING
            return not is_deed and call.thread.free_calls < MOST_FREE
        call.thread.free_calls = 0
        self._calls += 1
        if self._calls > _MOST_CALLS:
            return False
        if name in _PATH_AT:
            return self._is_harmless_look(call, _PATH_AT[name])
        if name == "read":
            file = procfs.descriptor(call.tid, signed(args[0]))
            return signed(args[0]) > 2 and file is not None and stat.S_ISREG(file.st_mode)
        if name in netlink.CALLS.split():
            device = self._kernel.descriptors.device(call.tid, signed(args[0]))
            return isinstance(device, netlink.RouteSocket)
        if name in _CLOCKS:
            return self.repeats_little(name)
        if name == "futex":
            return args[1] & 0xFF == _WAKE_PRIVATE and self.repeats_little(args[0])
        return name in _OWN or (name == "prlimit64" and not signed(args[0]))

    def _is_harmless_look(self, call: TracedCall, place: int) -> bool:
        try:
            given = call.path(place)
        except MemoryFault:
            return False
        if not given:
            return True
        files, opens = self._kernel.files, call.name.startswith("open")
        path = files.shown(call.tid, signed(call.args[0]) if place else AT_FDCWD, given)
        if _CHANGING.match(path) or not self.repeats_little((path, call.name)):
            return False
        if opens and (call.args[place + 1] & _WRITING or files.is_device(path)):
            return False
        is_loading = call.regs.rip in call.thread.process.loader
        original = path.rpartition(_COPY)[2]  # a search's copy must be judged as a run judges this
        is_system = given[:1] == b"/" and _SYSTEM.match(original)
        is_above = not opens and any((own + b"/").startswith(path + b"/") for own in self._own)
        if not (
            is_loading or is_system or is_above or _CODE.search(original) or files.is_ours(path)
        ):
            return False
        self.paths[path] = opens or self.paths.get(path, False)
        return True


def is_inherited(name: str, args: list[int]) -> bool:
    """Whether a fork would have all that this call has done. The loader's two are made again."""
    number, command = signed(args[0]), signed(args[1]) & 0xFFFFFFFF
    if name == "close":
        return number > 2
    if name == "fcntl":
        return command in (F_GETFD, F_GETFL) or (number > 2 and command == F_SETFD)
    if name == "ioctl":
        return command in (TCGETS, _TCGETS2, TIOCGWINSZ) or (number > 2 and command == FIOCLEX)
    if name == "mmap":
        return args[3] & _SHARED_MEMORY != _SHARED_MEMORY and not args[3] & _LOCKED
    if name == "madvise":
        return args[2] not in (_DONTFORK, _WIPEONFORK)
    return name in _UNTRAPPED or name in _OWN or name in _PATH_AT
