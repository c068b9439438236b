"""Gives the commands of each run a copy of their working folders, as the user left them.

A process keeps one copy, and before each run puts back only what the last one changed. The copy
mirrors the tree from /, so that `..` works. What is not copied at once is left to stand-ins.
"""

import os
import shutil
import stat
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from nodes.base.config import fold
from nodes.base.errors import InputError
from nodes.base.scratch import Guard, guarded
from nodes.lab.scenario.files import BUNDLED
from nodes.lab.scenario.model import Scenario
from nodes.lab.scenario.schema import lookup

_ENTRIES_AT_ONCE, _BYTES_AT_ONCE = 256, 16 << 20


def with_moved_commands(scenario: Scenario, move: Callable[[Path], str]) -> dict[str, Any]:
    """Its document, with the working folder that `move` gives for each command's own."""
    document = deepcopy(scenario.document)
    base = Path.cwd() if scenario.base == BUNDLED else scenario.base
    for table in lookup(document, "nodes").values():
        if lookup(table, "command") is not None:
            key = next((key for key in table if fold(key) == "cwd"), "cwd")
            table[key] = move((base / Path(table.get(key, "")).expanduser()).resolve())
    return document


@contextmanager
def own_folder(
    scenario: Scenario, for_programs: bool = False
) -> Iterator[tuple[Scenario, Callable[[str], str]]]:
    """Gives the scenario to run, and what turns the copy's paths in a text into the user's.

    It changes this process's folder too, so that Python programs see what the commands do.
    With `for_programs`, a user's Python program gets a copy even where there is no command.
    """
    commands = {name: spec.command for name, spec in scenario.nodes.items() if spec.command}
    users = any(spec.written_args is not None for spec in scenario.nodes.values())
    if not (commands or (for_programs and users and sys.platform == "linux")):
        yield scenario, str
        return
    folders = {name: (command.cwd or Path()).resolve() for name, command in commands.items()}
    with guarded() as guard:
        try:
            here = Path.cwd()
            copy = _copy_for(guard, os.getpid(), frozenset(folders.values() or [here]), here)
            copy.restore("/")
        except OSError as error:
            why = f"{error.filename}: {error.strerror}"
            raise InputError(f"cannot copy the working folder: {why}") from None
        root = copy.root
        nodes = scenario.nodes | {
            name: replace(scenario.nodes[name], command=replace(command, cwd=Path(cwd)))
            for name, command in commands.items()
            for cwd in [f"{root}{folders[name]}"]
        }
        document = with_moved_commands(scenario, lambda folder: f"{root}{folder}")
        with chdir(f"{root}{here}"), _copied_for_python(scenario):
            yield replace(scenario, nodes=nodes, document=document), lambda t: t.replace(root, "")


_audits: list[Callable[[str, tuple[Any, ...]], None]] = []


@cache
def _start_auditing() -> None:
    """Python never removes an audit hook, so there is one for all runs."""
    sys.addaudithook(lambda event, args: _audits[-1](event, args) if _audits else None)


@contextmanager
def _copied_for_python(scenario: Scenario) -> Iterator[None]:
    """Keeps a program or a hook from changing an original through its stand-in."""
    from nodes.kernel.linux.stand_ins import StandIns  # only for Linux

    if scenario.runs_python:
        _start_auditing()
    _audits.append(StandIns(Path.cwd()).prepare_own)
    try:
        yield
    finally:
        _audits.pop()


def _stamp(path: str) -> tuple[int, ...]:
    try:
        status = os.lstat(path)
    except OSError:
        return ()
    return status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        os.chmod(path, stat.S_IRWXU)
        for name in os.listdir(path):
            _remove(os.path.join(path, name))
        os.rmdir(path)
    elif os.path.lexists(path):
        os.unlink(path)


class _Copy:
    """Paths are those of the originals."""

    def __init__(self, guard: Guard, pid: int, folders: frozenset[Path], here: Path) -> None:
        """`pid` keeps a fork from using its parent's copy."""
        from nodes.kernel.linux import stand_ins  # only for Linux

        self.root = os.path.join(os.path.realpath(guard.new_folder()), stand_ins.ROOT)
        self._stand_in, self._no_files = stand_ins.stand_in, stand_ins.NO_FILES
        self._stamps: dict[str, tuple[int, ...]] = {}
        self._entries: dict[str, set[str]] = {}  # of each folder that is copied at once
        self._files: set[str] = set()
        for folder in (*folders, here):
            for path in (folder, *folder.parents):
                self._entries[str(path)] = self._list(str(path), guard)
            for path in (folder, *folder.parents)[:-1]:  # even where we may not list
                self._entries[str(path.parent)].add(str(path))
        self._choose(deque(sorted(map(str, folders))), guard)
        self._folders = set(self._entries)
        self._originals = {folder: _stamp(folder) for folder in self._entries}

    def _list(self, folder: str, guard: Guard) -> set[str]:
        if folder not in self._entries:
            with suppress(OSError):
                names = (name for name in os.listdir(folder) if not name.startswith(guard.prefix))
                return {os.path.join(folder, name) for name in names}
        return self._entries.get(folder, set())

    def _choose(self, folders: deque[str], guard: Guard) -> None:
        """The nearest files first, for as long as they are few and small."""
        entries, room = _ENTRIES_AT_ONCE, _BYTES_AT_ONCE
        while folders:
            folder = folders.popleft()
            if len(paths := self._list(folder, guard)) > entries:
                continue
            entries -= len(paths)
            self._entries[folder] = paths
            for path in sorted(paths):
                mode, _, size, *_ = _stamp(path) or (0, 0, 0)
                if stat.S_ISDIR(mode) and not f"{path}/".startswith(self._no_files):
                    folders.append(path)
                elif stat.S_ISREG(mode) and size <= room and os.access(path, os.R_OK):
                    room -= size
                    self._files.add(path)

    def restore(self, path: str) -> bool:
        """Says whether it had to be made again."""
        copy = self.root + path
        stamp, entries = _stamp(copy), self._entries.get(path)
        changed = stamp != self._stamps.get(path)
        remade = changed and not (entries is not None and stamp and stat.S_ISDIR(stamp[0]))
        if remade:
            _remove(copy)
            if entries is not None:
                os.mkdir(copy)
            elif path in self._files and os.path.isfile(path):
                shutil.copy2(path, copy)
            else:
                self._stand_in(self.root, path, copy)
        if entries is not None:
            if changed:
                os.chmod(copy, stat.S_IRWXU)
                for name in os.listdir(copy):
                    if os.path.join(path, name) not in entries:
                        _remove(os.path.join(copy, name))
            # A stand-in cannot change unless its folder does.
            due = entries if changed else (entries & self._files) | (entries & self._folders)
            if any([self.restore(entry) for entry in due]) or changed:  # noqa: C419 (all must run)
                changed, (mode, _, _, time, _) = True, self._originals[path] or (0,) * 5
                os.chmod(copy, stat.S_IMODE(mode) | stat.S_IRWXU)
                # An old time, so that a change shows however soon it comes.
                time = min(time, os.stat(copy).st_ctime_ns - 1)
                os.utime(copy, ns=(time, time))
        if changed:
            self._stamps[path] = _stamp(copy)
        return remade


_copy_for = lru_cache(maxsize=4)(_Copy)
