"""Compiles the modules that wire/build.py lists, for the checkout or for a wheel.

Without an argument it waits for the build, and fails if there can be none. With `--background` it
leaves its caller's session, gives way to all other work, and tries no sources twice.
"""

import ast
import fcntl
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = runpy.run_path(str(ROOT / "wire" / "build.py"))
BUILDS = Path(BUILD["BUILDS"])
LOG = BUILDS / "compile.log"  # its first line names the build that was tried last

# mypy sees no other package, so the build is the same whatever is installed beside it.
_SETUP = """
import sys
from mypyc.build import mypycify
from mypyc.ir.ops import ERR_NEVER
from mypyc.ir.rtypes import int64_rprimitive as word
from mypyc.primitives.registry import function_op
from setuptools import setup

options = ["-Wno-misleading-indentation"]  # on so long a file, it would double gcc's time
if sys.platform == "linux":  # ctypes would take longer than most system calls do
    function_op("nodes.kernel.linux.syscalls._call", [word] * 7, word, "CALL", ERR_NEVER)
    call = "long r; Py_BEGIN_ALLOW_THREADS r = syscall(__VA_ARGS__); Py_END_ALLOW_THREADS"
    options += ["-fno-plt", "-fvisibility=hidden", f"-DCALL(...)=({{ {call} r < 0 ? -errno : r; }})"]
flags = ["--config-file=", "--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
extensions = mypycify(flags + sys.argv[2:], opt_level="1", debug_level="0", group_name=sys.argv[1])
for extension in extensions:
    extension.extra_compile_args = [*extension.extra_compile_args, *options]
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


def with_final_constants(source: str) -> str:
    """mypyc looks a global up at each use, unless it is Final. Every line keeps its number."""
    module, lines = ast.parse(source), source.split("\n")
    names = (one for one in ast.walk(module) if isinstance(one, ast.Name))
    bindings = Counter(name.id for name in names if isinstance(name.ctx, ast.Store))
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                kinds = [""] * len(targets)
            case ast.Assign([target], value):
                targets, values, kinds = [target], [value], [""]
            case ast.AnnAssign(target, annotation, ast.expr() as value):
                targets, values, kinds = [target], [value], [f"[{ast.unparse(annotation)}]"]
            case _:
                continue
        constants = list(map(ast.unparse, targets))
        if all(re.fullmatch(r"_?[A-Z][A-Z\d_]+", one) and bindings[one] == 1 for one in constants):
            parts = zip(constants, kinds, map(ast.unparse, values), strict=True)
            line = "".join("; {}: Final{} = {}".format(*part) for part in parts)
            first, end = statement.lineno - 1, statement.end_lineno or 0
            lines[first:end] = [f"from typing import Final{line}"] + [""] * (end - first - 1)
    return "\n".join(lines)


def _compile(work: Path) -> Path | None:
    """From a copy of the sources, so that an edit on the way cannot pass for compiled."""
    for name in BUILD["sources"](str(ROOT)):
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, work / name)
    build = BUILDS / BUILD["build_name"](str(work))
    for copy in work.rglob("*.py"):
        copy.write_text(with_final_constants(copy.read_text("utf-8")), "utf-8")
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
