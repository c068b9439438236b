"""The files that a host shows in place of the machine's. Each is written when it is looked at."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple

from nodes.base.scratch import scratch_folder

SHARED_MEMORY = b"/dev/shm"


class Link(NamedTuple):
    target: str


Entry = Mapping[str, Any] | Callable[[], Any] | Link | str | int
"""A folder of entries, a function that gives an entry as it is now, a link, or a file's text.

A function that gives None stands for something that is not there.
"""


class Tree:
    """Its files are real ones under `root`, which is made when the first is needed."""

    def __init__(self, mounts: Mapping[str, Entry]) -> None:
        self._mounts = {os.fsencode(path) + b"/": entry for path, entry in mounts.items()}
        self.prefixes = tuple(self._mounts)
        self.root = b""
        self._written: dict[bytes, bytes] = {}
        self._folders: set[bytes] = set()
        self._held, self._users = ExitStack(), 0

    @contextmanager
    def kept(self) -> Iterator[None]:
        """The last user to leave removes the files."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._held.close()

    @cached_property
    def temporary(self) -> str:
        """A plain folder, which lasts as long as the files."""
        return self._held.enter_context(scratch_folder())

    def real(self, path: bytes, listed: bool = False) -> bytes:
        """Brings a file up to date, or with `listed` a folder's names, and gives its real path."""
        if not self.root:
            folder = self._held.enter_context(scratch_folder(in_memory=True))
            self.root = os.fsencode(os.path.realpath(folder))
        if (path + b"/").startswith(SHARED_MEMORY + b"/"):
            self._make_folder(SHARED_MEMORY)
        else:
            self._write(path, entry := self._find(path))
            if listed and isinstance(entry, Mapping):
                self._fill(path, entry)
        return self.root + path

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
            self._written[path] = text
            if isinstance(entry, Link):
                os.symlink(text, self.root + path)
            else:  # in place, for a program that keeps the file open
                descriptor = os.open(self.root + path, os.O_WRONLY | os.O_CREAT, 0o644)
                try:
                    os.ftruncate(descriptor, os.write(descriptor, text))
                finally:
                    os.close(descriptor)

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
        def stays(other: bytes) -> bool:
            return not (other + b"/").startswith(path + b"/")

        shutil.rmtree(self.root + path, ignore_errors=True)
        with suppress(FileNotFoundError):
            os.unlink(self.root + path)
        self._folders = set(filter(stays, self._folders))
        self._written = {other: text for other, text in self._written.items() if stays(other)}


def _now(entry: Entry | None) -> Entry | None:
    return entry() if callable(entry) else entry
