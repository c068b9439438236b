"""Unmodified programs for tests: Debian's own, and those of tests/programs."""

import atexit
import json
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import tomli_w

from nodes.lab.scenario.files import bundled_scenarios, read_document
from tests.support.runs import COMMAND, run
from tests.support.tools import ROOT, missing, need

PROGRAMS = ROOT / "tests" / "programs"
NOBODY = 65534
# The one capability lets it read the checkout wherever that is; it has none for the network.
UNPRIVILEGED = [
    *("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
]
CLOCKS = ("virtual", "processes")
STATIC = ("-static", "-DRDMA_STATIC_PROVIDERS=rxe")


def bundled(with_commands):
    """The names of the bundled scenarios that run commands, or of the others."""
    return [name for name in bundled_scenarios() if bool(commands_of(name)) == with_commands]


def commands_of(name):
    nodes = read_document(bundled_scenarios()[name])["nodes"].values()
    return [node["command"] for node in nodes if "command" in node]


def dapl_environment(folder):
    """A DAPL adapter "lab" on the loopback interface, which stands for each node's own address."""
    (folder / "dat.conf").write_text(
        'lab u2.0 nonthreadsafe default libdaplofa.so.2 dapl.2.0 "lo 0" ""\n'
    )
    return {"DAT_OVERRIDE": "dat.conf"}


def need_providers():
    if not Path("/etc/libibverbs.d/rxe.driver").exists():
        missing("ibverbs-providers is not installed")


def stock(line):
    """A command line of an installed program."""
    need_providers()
    need(line.split()[0])
    return line


@cache
def _build_folder():
    folder = tempfile.mkdtemp(prefix="rdmalab-tests-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.chmod(folder, 0o755)
    return Path(folder)


def need_compiler():
    need_providers()
    if not Path("/usr/include/rdma/rdma_cma.h").exists():
        missing("librdmacm-dev is not installed")
    return need("gcc")


def _source(name):
    return next(PROGRAMS.glob(f"{name}.c*"))


def place(name, mark):
    """The line of a test program that has this comment, as in "stuck.c:12"."""
    lines = enumerate(_source(name).read_text().splitlines(), 1)
    (number,) = (number for number, line in lines if f"/* {mark} */" in line)
    return f"{_source(name).name}:{number}"


@cache
def compiled(name, static=False, debug=False, level=1):
    gcc, source = need_compiler(), _source(name)
    gcc = need("g++") if source.suffix == ".cc" else gcc
    built = _build_folder() / f"{static:d}{debug:d}{level}" / name
    built.parent.mkdir(exist_ok=True)
    libraries = ["-lrdmacm", "-libverbs"]
    if static:
        providers = [max(Path("/usr/lib").glob("*/librxe-rdmav*.a"))]
        libraries = [*STATIC, *providers, *libraries, "-lnl-route-3", "-lnl-3"]
    command = [gcc, f"-O{level}", "-Wall", "-Werror", "-o", built, source]
    command.append("-g" if debug else "-s")
    subprocess.run([*command, *libraries], check=True, timeout=120, capture_output=True)
    return str(built)


def commands(**lines):
    """A scenario with a node for each keyword, which gives its command or its whole table."""
    tables = {n: line if isinstance(line, dict) else {"command": line} for n, line in lines.items()}
    return {"nodes": tables}


def cluster(script, hosts=2, **keys):
    """A scenario of hosts node1, node2, ..., of which the first runs a shell script."""
    idle = {f"node{number}": {} for number in range(2, hosts + 1)}
    return commands(node1=["sh", "-c", script], **idle) | keys


@cache
def _allreduce():
    need_providers(), need("mpirun")
    built = _build_folder() / "allreduce"
    command = [
        need("mpicc"),
        "-g",
        "-O1",
        "-Wall",
        "-Werror",
        "-o",
        built,
        PROGRAMS / "allreduce.c",
    ]
    subprocess.run(command, check=True, timeout=120, capture_output=True)
    return built


def allreduce(doubles, rounds=3):
    """The shell's line for one rank on each host."""
    hosts = '--allow-run-as-root --hostfile "$RDMALAB_HOSTFILE" -N 1'
    transport = "--mca pml ucx --mca pml_ucx_devices any -x UCX_TLS=rc,self"
    return f"mpirun {hosts} {transport} {_allreduce()} {doubles} {rounds}"


def outputs(done):
    return "\n".join(f"{name}:\n{done.trace.output(name)}" for name in done.result.nodes)


def succeeding(document, clock="virtual", **options):
    done = run(document, clock, **options)
    assert done.result.problems == [], "\n".join([*done.result.problems, outputs(done)])
    return done


def as_user(*words, cwd, timeout=200):
    """The rdmalab command, which root first gives up its privileges to run."""
    prefix = []
    if os.geteuid() == 0:
        prefix = UNPRIVILEGED
        os.chown(cwd, NOBODY, NOBODY)
    command = [*prefix, *COMMAND, *map(str, words)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=timeout)


def succeeding_as_user(document, folder):
    """Runs a scenario as processes, and gives its result with each node's output."""
    (folder / "s.toml").write_text(tomli_w.dumps({"time_limit": 150} | document))
    done = as_user("run", "s.toml", "--json", "--out", "out", cwd=folder)
    assert done.stdout, done.stderr
    result = json.loads(done.stdout)
    printed = {file.name: file.read_text() for file in sorted(folder.glob("out/*.[oe][ur][tr]"))}
    assert result.get("ok"), (result.get("problems") or result, printed)
    return result, printed


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
