"""The --out directory. A run replaces only what an earlier run left there unchanged."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from nodes.base.errors import InputError, on_os_error

MANIFEST = ".rdmalab"


class Busy(InputError):
    """Another run is writing there."""


def _stamp(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _lock(manifest: IO[str], directory: Path) -> None:
    with suppress(ImportError):  # virtual runs work where there is no fcntl
        import fcntl

        try:
            fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Busy(f"another run is writing to {directory}; choose another --out") from None


def _read(manifest: IO[str]) -> dict[str, Any]:
    """Names and stamps. A run that was cut off left no stamps."""
    manifest.seek(0)
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        return {
            name: stamp
            for name, stamp in json.load(manifest)["files"].items()
            if Path(name).name == name
        }
    return {}


def _write(manifest: IO[str], files: dict[str, Any]) -> None:
    manifest.truncate(0)
    json.dump({"format": 1, "files": files}, manifest)
    manifest.flush()


def _clear(directory: Path, earlier: dict[str, Any], names: list[str]) -> None:
    present = [name for name in {*earlier, *names} if os.path.lexists(directory / name)]
    ours = [n for n in present if n in earlier and earlier[n] in (None, _stamp(directory / n))]
    if foreign := sorted(set(present) & set(names) - set(ours)):
        raise InputError(
            f"{directory / foreign[0]} is not as a run left it, so it will not be overwritten; "
            "move it, or choose another --out"
        )
    for name in ours:
        (directory / name).unlink()


@contextmanager
def claim(directory: Path, names: list[str]) -> Iterator[None]:
    """Holds the directory for one run, which will write the files `names`."""
    path = directory / MANIFEST
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            _clear(directory, {}, names)
        manifest = path.open("a+", encoding="utf-8")
    except OSError as error:
        reason = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"cannot write to {directory}: {reason}") from None
    try:
        with on_os_error(f"cannot write to {directory}"):
            _lock(manifest, directory)
            _clear(directory, _read(manifest), names)
            _write(manifest, dict.fromkeys(names))
        try:
            yield
        finally:
            with suppress(OSError):
                written = [name for name in names if (directory / name).exists()]
                _write(manifest, {name: _stamp(directory / name) for name in written})
    finally:
        with suppress(OSError):
            manifest.close()
