"""The files that a host shows in place of the machine's. Each is written when it is looked at."""

import errno
import os
import shutil
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from nodes.base.scratch import Guard, guarded

SHARED_MEMORY = b"/dev/shm"


class Link(NamedTuple):
    target: str


Entry = Mapping[str, Any] | Callable[[], Any] | Link | str | int
"""A folder of entries, a function that gives an entry as it is now, a link, or a file's text.

A function that gives None stands for something that is not there.
"""


class _Store:
    """Real files. Each is brought up to date as it is looked at, so they serve run after run."""

    def __init__(self, guard: Guard) -> None:
        self.root = os.fsencode(os.path.realpath(guard.new_folder(in_memory=True)))
        self.temporary = guard.new_folder()
        self.written: dict[bytes, bytes] = {}
        self.folders: set[bytes] = set()


class Tree:
    """Its files are real ones under `root`, which is made when the first is needed."""

    def __init__(self, host: str, mounts: Mapping[str, Entry]) -> None:
        self._host = host
        self._mounts = {os.fsencode(path) + b"/": entry for path, entry in mounts.items()}
        self.prefixes = tuple(self._mounts)
        self.root = self._temporary = b""
        self._written: dict[bytes, bytes] = {}
        self._folders: set[bytes] = set()
        self._held, self._users = ExitStack(), 0

    def keep(self, until: ExitStack) -> None:
        """The last user to leave gives the files up."""
        self._users += 1
        until.callback(self._leave)

    def _leave(self) -> None:
        self._users -= 1
        if not self._users:
            self._held.close()

    def _open(self) -> None:
        guard = self._held.enter_context(guarded())
        spare = guard.kept.setdefault((_Store, os.getpid(), self._host), [])
        store: _Store = spare.pop() if spare else _Store(guard)
        self.root, self._temporary = store.root, os.fsencode(store.temporary)
        self._written, self._folders = store.written, store.folders
        self._held.callback(self._put_back, store, spare)

    def _put_back(self, store: _Store, spare: list[_Store]) -> None:
        """What cannot be removed is left to the guard."""
        if SHARED_MEMORY in self._folders:
            self._remove(SHARED_MEMORY)
        with suppress(OSError):
            if os.lstat(store.temporary).st_mode & 0o7777 != 0o700 or os.listdir(store.temporary):
                shutil.rmtree(store.temporary)
                os.mkdir(store.temporary, 0o700)
            if not os.path.lexists(self.root + SHARED_MEMORY):
                spare.append(store)
        self.root = b""

    @property
    def temporary(self) -> str:
        """A plain folder, which lasts as long as the files."""
        if not self.root:
            self._open()
        return os.fsdecode(self._temporary)

    def real(self, path: bytes, listed: bool = False) -> bytes:
        """Brings a file up to date, or with `listed` a folder's names, and gives its real path."""
        if not self.root:
            self._open()
        if (path + b"/").startswith(SHARED_MEMORY + b"/"):
            self._make_folder(SHARED_MEMORY)
        else:
            self._write(path, entry := self._find(path))
            if listed and isinstance(entry, Mapping):
                self._fill(path, entry)
        return self.root + path

    def describe(self, path: bytes) -> Hashable:
        """A file's text, or the names in a folder."""
        if isinstance(entry := self._find(path), Mapping):
            return tuple([name for name, inner in entry.items() if _now(inner) is not None])
        return repr(entry)

    def _find(self, path: bytes) -> Entry:
        prefix = next(filter((path + b"/").startswith, self.prefixes))
        entry = _now(self._mounts[prefix])
        for name in filter(None, os.fsdecode(path[len(prefix) :]).split("/")):
            if entry is not None and not isinstance(entry, Mapping):
                raise OSError(errno.ENOTDIR, "a file is no folder")
            entry = entry and _now(entry.get(name))
        if entry is None:
            raise OSError(errno.ENOENT, "the host has no such file")
        return entry

    def _make_folder(self, path: bytes) -> None:
        if path and path not in self._folders:
            self._make_folder(path.rpartition(b"/")[0])
            os.mkdir(self.root + path)
            self._folders.add(path)

    def _write(self, path: bytes, entry: Entry) -> None:
        if isinstance(entry, Mapping):
            self._make_folder(path)
            return
        text = os.fsencode(entry.target if isinstance(entry, Link) else f"{entry}\n")
        if self._written.get(path) != text:
            self._make_folder(path.rpartition(b"/")[0])
            if isinstance(entry, Link):
                if path in self._written:
                    self._remove(path)
                os.symlink(text, self.root + path)
            else:  # in place, for a program that keeps the file open
                descriptor = os.open(self.root + path, os.O_WRONLY | os.O_CREAT, 0o644)
                try:
                    os.ftruncate(descriptor, os.write(descriptor, text))
                finally:
                    os.close(descriptor)
            self._written[path] = text

    def _fill(self, path: bytes, folder: Mapping[str, Entry]) -> None:
        names = []
        for name, entry in folder.items():
            if (present := _now(entry)) is not None:
                names.append(os.fsencode(name))
                self._write(path + b"/" + names[-1], present)
        real = self.root + path + b"/"
        for gone in set(os.listdir(real)).difference(names):
            self._remove(path + b"/" + gone)
        # libibverbs lists devices in the folder's order, which is by age, in either direction.
        for order in (names, names[::-1]):
            if os.listdir(real) != names:
                for moved in order:
                    os.rename(real + moved, real + b".moved")
                    os.rename(real + b".moved", real + moved)

    def _remove(self, path: bytes) -> None:
        shutil.rmtree(self.root + path, ignore_errors=True)
        with suppress(OSError):
            os.unlink(self.root + path)
        for other in [*self._folders, *self._written]:
            if (other + b"/").startswith(path + b"/"):
                self._folders.discard(other)
                self._written.pop(other, None)


def _now(entry: Entry | None) -> Entry | None:
    return entry() if callable(entry) else entry
