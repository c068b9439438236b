"""Things we did not write, which tests check against."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LINUX_CAPTURES = ROOT / "tests" / "captures"


def missing(reason):
    """Skips on a user's machine; CI must have everything."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def need(program, also_in=""):
    path = os.pathsep.join(filter(None, (os.environ.get("PATH"), also_in)))
    return shutil.which(program, path=path) or missing(f"{program} is not installed")


def outside(name):
    """A reference file that is other people's, and so is not in the repository."""
    folder = os.environ.get("RDMALAB_CAPTURES")
    if not folder or not Path(folder, name).exists():
        missing(f"{name} is not under $RDMALAB_CAPTURES")
    return Path(folder, name)


def tshark(path, *fields, where=None, options=()):
    """One tuple of field values for each frame that passes the display filter."""
    command = [need("tshark"), "-n", "-r", str(path), "-T", "fields", *options]
    for field in fields:
        command += ["-e", field]
    if where:
        command += ["-Y", where]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    return [tuple(line.split("\t")) for line in done.stdout.splitlines()]
