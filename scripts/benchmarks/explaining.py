"""Frames a CPU second, start-up included, for `rdmalab explain` and for tshark on one capture."""

import json
import os
import pty
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from scripts.benchmarks.workloads import Figures

CAPTURE = "bench.pcapng"


def frames_for(seconds: float) -> int:
    return max(round(400_000 * seconds), 1000)


def _run(command: list[str], frames: int) -> tuple[Figures, bytes]:
    """Its standard error is a terminal, so explain draws its progress bar."""
    ours, theirs = pty.openpty()
    with open("out", "wb") as stdout:
        child = subprocess.Popen(command, stdout=stdout, stderr=theirs)
    os.close(theirs)
    with suppress(OSError):  # reading fails once the child has gone
        while os.read(ours, 4096):
            pass
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"{' '.join(command)} exited with {child.returncode}")
    rate = frames / (usage.ru_utime + usage.ru_stime)
    return {"value": rate, "peak_mib": usage.ru_maxrss / 1024}, Path("out").read_bytes()


def explain(seconds: float) -> Figures:
    frames = frames_for(seconds)
    command = [sys.executable, "-m", "nodes.cli.main", "explain", "--json", CAPTURE]
    figures, printed = _run(command, frames)
    report = json.loads(printed)
    if report["findings"] or sum(c["packets"] for c in report["connections"]) != frames:
        sys.exit(f"explain misread the transfer: {report}")
    return figures


def tshark(field: str, share: float, seconds: float) -> Figures:
    if not shutil.which("tshark"):
        sys.exit("this row's baseline needs tshark")
    frames = frames_for(seconds)
    figures, printed = _run(["tshark", "-r", CAPTURE, "-T", "fields", "-e", field], frames)
    if len(printed.split()) < frames * share:
        sys.exit("tshark did not decode every frame")
    return figures
