"""Temporary folders that go away however their process ends, even by SIGKILL.

Their names share a random prefix. A guard process waits on a pipe, which forks inherit, and removes
all that has this prefix once it is told to, or once the pipe's last holder has died.
"""

import os
import secrets
import tempfile
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from nodes.base.descendants import start_guard

_MEMORY = "/dev/shm"
# After a death it looks twice, since commands that are still being killed may write there.
_GUARD = """
sweep() {
    for prefix do for path in "$prefix"*; do
        [ -e "$path" ] || continue
        find "$path" -type d ! -perm -700 -exec chmod u+rwx {} ';'
        rm -rf "$path"
    done done
}
read told || { sweep "$@"; sleep 1; }
sweep "$@"
"""


class Guard:
    def __init__(self) -> None:
        self.users = 0
        self.prefix, self.disk = f"rdmalab-{secrets.token_hex(8)}-", tempfile.gettempdir()
        self.process = None
        self.kept: dict[Hashable, Any] = {}
        """What may serve again in a later run. A fork inherits it, so a key names its owner."""
        if os.name == "posix":
            prefixes = (os.path.join(place, self.prefix) for place in (self.disk, _MEMORY))
            self.process = start_guard(_GUARD, "rdmalab-scratch", *prefixes)

    def has_ended(self) -> bool:
        """A fork may outlive it, as in a user's own pool of workers."""
        try:
            if self.process:
                os.kill(self.process.pid, 0)
        except OSError:
            return True
        return False

    def new_folder(self, in_memory: bool = False) -> str:
        """It lasts as long as the guard."""
        if in_memory:
            with suppress(OSError):
                return tempfile.mkdtemp(prefix=self.prefix, dir=_MEMORY)
        return tempfile.mkdtemp(prefix=self.prefix, dir=self.disk)


_guard: Guard | None = None
_LOCK = threading.Lock()


@contextmanager
def guarded() -> Iterator[Guard]:
    """Blocks that overlap share a guard, as do forks. The last to end removes what is left."""
    global _guard
    with _LOCK:
        guard = _guard = _guard if _guard and not _guard.has_ended() else Guard()
        guard.users += 1
    try:
        yield guard
    finally:
        with _LOCK:
            guard.users -= 1
            if not guard.users:
                _guard = None if _guard is guard else _guard
                if guard.process:
                    guard.process.communicate(b"\n")


@contextmanager
def scratch_folder(in_memory: bool = False) -> Iterator[str]:
    with guarded() as guard:
        folder = None
        if in_memory:
            with suppress(OSError):
                folder = tempfile.TemporaryDirectory(prefix=guard.prefix, dir=_MEMORY)
        with folder or tempfile.TemporaryDirectory(prefix=guard.prefix, dir=guard.disk) as path:
            yield path
