"""Runs a measurement in a fresh process, with rdmalab from the checkout or from a git revision.

A revision is only unpacked, and runs on this interpreter with these packages. A ratio between the
two then shows nothing but the change in rdmalab.
"""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from scripts.benchmarks.workloads import Figures, Measure

CHECKOUT = Path(__file__).resolve().parents[2]
_CHILD = """
import json, pickle, sys, nodes
assert nodes.__file__.startswith(sys.argv[1]), nodes.__file__
print(json.dumps(pickle.load(sys.stdin.buffer)(float(sys.argv[2]))))
"""


class Tree(NamedTuple):
    path: Path
    pure: bool = False

    def call(self, function: Measure, seconds: float, folder: str) -> Figures:
        """Calls it with `folder` as the working directory."""
        done = subprocess.run(
            [sys.executable, "-c", _CHILD, self.path, str(seconds)],
            input=pickle.dumps(function),
            stdout=subprocess.PIPE,
            cwd=folder,
            env=os.environ
            | {"PYTHONPATH": f"{self.path}{os.pathsep}{CHECKOUT}"}
            | ({"RDMALAB_PURE": "1"} if self.pure else {}),
        )
        if done.returncode:
            raise ChildProcessError(f"failed in {self.path}")
        figures: Figures = json.loads(done.stdout.splitlines()[-1])
        return figures


def prepared(folder: Path) -> Tree:
    """With its bytecode, and with its compiled build where it can have one."""
    subprocess.run([sys.executable, "-m", "compileall", "-q", "nodes", "wire"], cwd=folder)
    compiler = folder / "scripts" / "compiler.py"
    return Tree(folder, not compiler.exists() or subprocess.call([sys.executable, compiler]) != 0)


def unpack(revision: str, folder: Path) -> Tree:
    command = ["git", "archive", "--end-of-options", revision]
    archive = subprocess.run(command, cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        print(f"scripts/bench: {revision}: {archive.stderr.decode().strip()}", file=sys.stderr)
        sys.exit(2)
    # Each side runs the checkout's measurements.
    extract = ["tar", "-x", "--exclude=scripts/benchmarks"]
    subprocess.run(extract, cwd=folder, input=archive.stdout, check=True)
    return prepared(folder)
