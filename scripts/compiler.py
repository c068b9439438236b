"""Compiles the modules that wire/build.py lists, for the checkout or for a wheel.

Without an argument it waits for the build, and fails if there can be none. With `--background` it
leaves its caller's session, gives way to all other work, and tries no sources twice.
"""

import fcntl
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = runpy.run_path(str(ROOT / "wire" / "build.py"))
BUILDS = Path(BUILD["BUILDS"])
LOG = BUILDS / "compile.log"  # its first line names the build that was tried last

# mypy sees no other package, so the build is the same whatever is installed beside it.
_SETUP = """
import sys
from mypyc.build import mypycify
from setuptools import setup

flags = ["--config-file=", "--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
extensions = mypycify(flags + sys.argv[2:], opt_level="1", debug_level="0", group_name=sys.argv[1])
for extension in extensions:  # on so long a file, gcc takes as long over this as over all the rest
    extension.extra_compile_args = [*extension.extra_compile_args, "-Wno-misleading-indentation"]
setup(packages=[], ext_modules=extensions, script_args=["build_ext", "--build-lib=out"])
"""  # noqa: E501


def obstacle() -> str:
    """Why there can be no compiled build, if there is a reason."""
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")[0]
    if os.environ.get("RDMALAB_PURE"):
        return "RDMALAB_PURE is set"
    if not shutil.which(compiler):
        return f"the C compiler {compiler} is not installed"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers are not installed; Debian has them in python3-dev"
    return ""


def _compile(work: Path) -> Path | None:
    """From a copy of the sources, so that an edit on the way cannot pass for compiled."""
    for name in BUILD["sources"](str(ROOT)):
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, work / name)
    build = BUILDS / BUILD["build_name"](str(work))
    files = [name.replace(".", "/") + ".py" for name in BUILD["COMPILED"]]
    with LOG.open("w") as log:
        command = [sys.executable, "-P", "-c", _SETUP, BUILD["LIBRARY"], *files]
        print(build.name, file=log, flush=True)
        if (status := subprocess.call(command, cwd=work, stdout=log, stderr=log)) > 0:
            print("failed", file=log)
    if status:
        return None
    flat, out = BUILDS / "draft", work / "out"
    shutil.rmtree(flat, ignore_errors=True)
    flat.mkdir()
    for file in out.rglob("*.so"):
        shutil.copy(file, flat / ".".join(file.relative_to(out).parts))
    # The one before stays, for a process that is running from it.
    builds = sorted(BUILDS.glob("cpython-*"), key=os.path.getmtime)
    for old in builds[:-1]:
        shutil.rmtree(old)
    return flat.rename(build)


def current() -> Path:
    return BUILDS / str(BUILD["build_name"]())


def ensure(wait: bool = True) -> Path | None:
    """The build of the present sources. Only one process compiles at a time."""
    BUILDS.mkdir(exist_ok=True)
    with open(BUILDS / "lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return None
        if current().is_dir():
            return current()
        with tempfile.TemporaryDirectory(prefix="rdmalab-compile-") as work:
            return _compile(Path(work))


def _has_failed(build: Path) -> bool:
    lines = LOG.read_text(errors="replace").splitlines() if LOG.exists() else []
    return lines[:1] + lines[-1:] == [build.name, "failed"]


def main() -> str | None:
    if sys.argv[1:] == ["--background"]:
        if not (obstacle() or (build := current()).is_dir() or _has_failed(build)):
            os.setsid()
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # or a caller would wait for its pipes
            os.nice(19)
            ensure(wait=False)
        return None
    if why := obstacle():
        return f"cannot compile: {why}"
    return None if ensure() else f"cannot compile:\n{LOG.read_text(errors='replace')[-4000:]}"


if __name__ == "__main__":
    sys.exit(main())
