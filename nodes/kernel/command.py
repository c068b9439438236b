"""A node's `command`: a line or a list of words, in which {NAME} is that node's address."""

import os
import re
import shlex
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nodes.base.config import within
from nodes.base.errors import InputError, unknown

SSH = Path(__file__).parent / "hosts" / "bin" / "ssh"
"""Ours, which in a lab stands in for the machine's."""
_PLACEHOLDER = re.compile(r"\{(\{[\w-]+(?:/\d+)?\})\}|(?<!\$)\{([\w-]+(?:/\d+)?)\}")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)  # beside our own
    cwd: Path | None = None
    ready: re.Pattern[str] | None = None  # without it, a command is ready once it listens

    @property
    def names(self) -> list[str]:
        """The nodes that it names."""
        texts = *self.argv, *self.env.values()
        return [found[2] for text in texts for found in _PLACEHOLDER.finditer(text) if found[2]]

    def check_names(self, nodes: Collection[str]) -> None:
        for name in self.names:
            if name not in nodes:
                braces = f"to keep the braces, write {{{{{name}}}}}"
                raise InputError(f"{unknown('node', name, nodes)}; {braces}")

    def filled_in(self, addresses: Mapping[str, str]) -> "Command":
        def fill(text: str) -> str:
            return _PLACEHOLDER.sub(lambda found: found[1] or addresses[found[2]], text)

        env = {name: fill(value) for name, value in self.env.items()}
        return Command(tuple(map(fill, self.argv)), env, self.cwd, self.ready)

    def executable(self) -> str:
        """Raises InputError, with the cause."""
        name, folder = self.argv[0], self.cwd or Path.cwd()
        if not folder.is_dir():
            raise InputError(f"there is no directory {folder}")
        if "/" not in name:
            if found := shutil.which(name, path=self.env.get("PATH")) or (name == SSH.name and SSH):
                return os.path.abspath(found)
            hint = f"; for the file here, write ./{name}" if (folder / name).is_file() else ""
            raise InputError(f"there is no command {name!r} on the PATH{hint}")
        path = folder / name
        if not path.is_file():
            raise InputError(f"there is no file {path}")
        if not os.access(path, os.X_OK):
            raise InputError(f"{path} is not executable; see chmod +x")
        return str(path.absolute())


def literally(word: str) -> str:
    """A word in which no braces are taken for a node's name."""
    return _PLACEHOLDER.sub(lambda found: f"{{{found[0]}}}", word)


def parse_regex(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.MULTILINE)
    except re.error as error:
        raise InputError(f"{pattern!r} is not a regular expression: {error}") from None


def _split(line: str) -> list[str]:
    line = re.sub(r"\\\r?\n", " ", line)
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise InputError(f"cannot split {line!r}: {str(error).lower()}") from None
    if _ASSIGNMENT.match(line.lstrip()):
        raise InputError(f"{words[0]} needs a shell, and there is none; put it under env")
    for word in _QUOTED.sub("", line).split():
        if re.search("[<>|&;]", word):
            raise InputError(f"{word} needs a shell, and there is none; write sh -c '...'")
    return words


def parse_command(
    given: str | Sequence[object],
    env: Mapping[str, str],
    cwd: Path | None,
    ready: str | None,
) -> Command:
    words = _split(given) if isinstance(given, str) else list(map(str, given))
    if not words or not words[0]:
        raise InputError("the command is empty")
    if any("\0" in text for text in (*words, *env, *env.values())):
        raise InputError("a command and its environment cannot hold a NUL character")
    if bad := [name for name in env if not name or "=" in name]:
        raise InputError(f"{bad[0]!r} cannot be the name of an environment variable")
    words[0] = os.path.expanduser(words[0])
    pattern = None if ready is None else within("ready", parse_regex, ready)
    return Command(tuple(words), dict(env), cwd, pattern)
