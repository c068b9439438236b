"""Ends processes with everything that they started, even if their owner is killed first.

A process can leave its group, its session, its parent and its environment behind, but it passes
its resource limits on through fork and exec. So a random number, set as the soft value of a limit
that Linux does not enforce, marks a process and all its descendants. A guard process waits on a
pipe from the owner, and ends the marked processes if the owner dies without having done so.

This is housekeeping and no sandbox: a process that resets that limit has left. The guard runs this
file as a script, so it imports only the standard library.
"""

import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

_RLIMIT_LOCKS, _RLIMIT_RSS = 10, 5  # neither has had any effect since Linux 2.4
_GUARD = 'read closed || exec "$@"'  # a shell waits at far less cost than an interpreter
_DYING = 5.0  # seconds; a process in an uninterruptible sleep may take any time

_open: set["Descendants"] = set()


class Descendants:
    """The processes that were added, and all that they start. Off Linux it does nothing.

    with Descendants() as descendants:
        subprocess.Popen(command, preexec_fn=descendants.add)
    """

    def __init__(self) -> None:
        self._mark = random.SystemRandom().randrange(1 << 61, 1 << 62)
        self._limit = _spare_limit()
        if self._limit is None:
            return
        sweep = sys.executable, "-I", "-S", __file__, str(self._mark)
        self._guard = start_guard(_GUARD, "rdmalab-guard", *sweep)
        _open.add(self)

    def add(self, pid: int = 0) -> None:
        """Takes in a child that has started nothing yet, or by default the calling process."""
        _set_mark(pid, self._limit, self._mark)

    def close(self) -> None:
        """Kills them all, and returns once they are dead. Their parents still reap them."""
        close_all([self])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def close_all(several: Iterable[Descendants]) -> None:
    """Searches the machine's processes once for all of them."""
    if closing := _open.intersection(several):
        _kill_marked({b"%d" % descendants._mark for descendants in closing})
        _open.difference_update(closing)
        for descendants in closing:
            descendants._guard.communicate(b"\n")


def start_guard(script: str, *arguments: str) -> subprocess.Popen[bytes]:
    """A shell that reads a pipe from this process, and outlives it even if that is marked."""
    guard = subprocess.Popen(
        ["/bin/sh", "-c", script, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
        env=os.environ | {"PATH": os.defpath + os.pathsep + os.environ.get("PATH", "")},
    )
    _set_mark(guard.pid, _spare_limit(), -1)
    return guard


def _set_mark(pid: int, limit: int | None, mark: int) -> None:
    if limit is not None:
        import resource

        with suppress(ProcessLookupError):
            resource.prlimit(pid, limit, (mark, resource.RLIM_INFINITY))


def _spare_limit() -> int | None:
    if sys.platform != "linux":
        return None
    import resource

    limits = (_RLIMIT_LOCKS, _RLIMIT_RSS)
    return next((n for n in limits if resource.getrlimit(n)[1] == resource.RLIM_INFINITY), None)


def _disown() -> None:
    """A forked copy of the owner must close the pipes, or no guard would hear of its death."""
    while _open:
        pipe = _open.pop()._guard.stdin
        assert pipe
        pipe.close()


def _read(pid: str, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read(4096)


def _kill_round(marks: set[bytes]) -> bool:
    """Whether any marked process was still alive."""
    alive = False
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):  # it has gone, or it has become another user's
            if marks.intersection(_read(pid, "limits").split()) and int(pid) != os.getpid():
                state = _read(pid, "stat").rpartition(b") ")[2][:1]
                os.kill(int(pid), signal.SIGKILL)  # even a zombie may have threads that run
                alive |= state != b"Z"
    return alive


def _kill_marked(marks: set[bytes]) -> None:
    """Needs two empty rounds, since one misses a child whose parent forks and exits meanwhile."""
    deadline, empty = time.monotonic() + _DYING, 0
    while empty < 2 and time.monotonic() < deadline:
        if _kill_round(marks):
            empty = 0
            time.sleep(0.002)
        else:
            empty += 1


if __name__ == "__main__":
    _kill_marked({sys.argv[1].encode()})
elif sys.platform == "linux":
    os.register_at_fork(after_in_child=_disown)
