"""Fills in a partial copy of the file tree as a command uses it, so that no original changes.

A file or folder that has not been copied yet is a stand-in: a symbolic link to the original. Before
a call goes on, the stand-ins on its path are replaced, except for a large file that is only read.
"""

import os
import secrets
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any

from nodes.kernel.call import Call
from nodes.kernel.linux.syscalls import signed
from nodes.verbs.memory import MemoryFault

ROOT = ".rdmalab-copy"
"""The name of the folder that stands for / in a copy."""

_ROOT = ROOT.encode()
_MARK = "/././."  # how a stand-in's target begins
_SMALL = 1 << 20
_MOST_LINKS = 40  # as in Linux
NO_FILES = ("/proc/", "/sys/")
_AT_FDCWD = -100
_NEEDS_FILE = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_NOFOLLOW

# The calls that name files, by whether they change them, and which arguments are paths. In most,
# a path that is not the first argument follows the descriptor of its folder.
CALLS: dict[str, tuple[bool, tuple[int, ...]]] = {
    name: (changes, places)
    for changes, places, names in (
        (False, (0,), "open stat lstat readlink chdir mkdir rmdir unlink mknod"),
        (False, (1,), "openat newfstatat statx readlinkat mkdirat unlinkat mknodat"),
        (False, (1, 3), "renameat renameat2"),
        (False, (2,), "symlinkat"),
        (True, (0,), "creat truncate chmod chown utime utimes setxattr removexattr"),
        (True, (1,), "openat2 fchmodat fchmodat2 fchownat futimesat utimensat"),
        (True, (1, 3), "linkat"),
    )
    for name in names.split()
} | {"rename": (False, (0, 1)), "symlink": (False, (1,)), "link": (True, (0, 1))}
_WITHOUT_DESCRIPTOR = ("rename", "symlink", "link")
# The same, for Python's audit events.
_AUDITED = {
    **dict.fromkeys(("open", "os.mkdir", "os.rmdir", "os.remove", "shutil.rmtree"), (False, (0,))),
    **dict.fromkeys(("os.truncate", "os.chmod", "os.chown", "os.utime"), (True, (0,))),
    "os.rename": (False, (0, 1)),
    "os.symlink": (False, (1,)),
    "os.link": (True, (0, 1)),
}
_copying = Lock()  # which raises those events too


def stand_in(root: str, original: str, copy: str) -> None:
    """One of the user's own links stays a link, and leads to a place in the copy."""
    try:
        target = os.readlink(original)
    except OSError:
        target = _MARK + original
    else:
        if os.path.isabs(target) and not target.startswith(NO_FILES):
            target = root + target
    os.symlink(target, copy)


def _copy_folder(root: str, original: str, copy: str) -> None:
    """One level deep."""
    os.mkdir(copy)
    for name in os.listdir(original):
        stand_in(root, os.path.join(original, name), os.path.join(copy, name))
    os.chmod(copy, stat.S_IMODE(os.stat(original).st_mode) | stat.S_IRWXU)


class StandIns:
    """For one command. Unless its working folder lies in a copy, it does nothing."""

    def __init__(self, cwd: Path | None) -> None:
        above, found, _ = f"{cwd}/".partition(f"/{ROOT}/")
        self._root = f"{above}/{ROOT}"
        self.cwd, self.active = cwd, bool(found)

    def prepare(self, call: Call) -> None:
        """Raises OSError, with which the call must fail, if a file cannot be copied."""
        if self.active:
            self._prepare(call, call.name)
        call.proceed()

    def _prepare(self, call: Call, name: str) -> None:
        changes, places = CALLS[name]
        flags = call.args[places[0] + 1] if name in ("open", "openat") else 0
        for place in places:
            try:
                if not (given := call.path(place)) or (given[:1] == b"/" and _ROOT not in given):
                    continue
                if (path := os.fsdecode(given))[0] != "/":
                    has_folder = place and name not in _WITHOUT_DESCRIPTOR
                    at = signed(call.args[place - 1]) if has_folder else _AT_FDCWD
                    folder = "cwd" if at == _AT_FDCWD else f"fd/{at}"
                    path = f"{os.readlink(f'/proc/{call.tid}/{folder}')}/{path}"
            except (MemoryFault, OSError):  # Linux will refuse it too
                continue
            if path.startswith(self._root):
                self._follow(path, changes or bool(flags & _NEEDS_FILE), bool(flags & os.O_TRUNC))

    def prepare_own(self, event: str, args: tuple[Any, ...]) -> None:
        """An audit hook, which does the same for the Python programs of this process."""
        if event not in _AUDITED or _copying.locked():
            return
        changes, places = _AUDITED[event]
        flags = args[2] if event == "open" else 0
        for name in (args[place] for place in places if not isinstance(args[place], int)):
            path = os.fsdecode(name)
            path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
            if path.startswith(self._root):
                self._follow(path, changes or bool(flags & _NEEDS_FILE), empties=False)

    def _follow(self, path: str, changes: bool, empties: bool) -> None:
        parts, here, links = path.split("/")[::-1], "/", 0
        while parts and links < _MOST_LINKS:
            here = os.path.normpath(os.path.join(here, parts.pop()))
            if not (here.startswith(self._root) and os.path.islink(here)):
                continue
            target = os.readlink(here)
            if target.startswith(_MARK):
                with _copying:
                    if not self._replace(here, target.removeprefix(_MARK), changes, empties):
                        return
            else:
                parts += os.path.join(os.path.dirname(here), target).split("/")[::-1]
                here, links = "/", links + 1

    def _replace(self, copy: str, original: str, changes: bool, empties: bool) -> bool:
        if f"{original}/".startswith(NO_FILES) or not os.access(original, os.R_OK):
            return False
        status = os.stat(original)
        made = f"{self._root}-{secrets.token_hex(8)}"
        if stat.S_ISDIR(status.st_mode):
            _copy_folder(self._root, original, made)
        elif not stat.S_ISREG(status.st_mode) or not (changes or status.st_size <= _SMALL):
            return False
        else:
            shutil.copyfile(os.devnull if empties else original, made)
            shutil.copystat(original, made)
        with suppress(FileNotFoundError):
            os.unlink(copy)
        os.rename(made, copy)
        return True
