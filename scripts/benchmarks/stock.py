"""Debian's own RDMA programs as scenarios, and the figures that they print."""

import re
import sys
import tempfile
from typing import Any

from nodes.lab import run_scenario
from scripts.benchmarks.workloads import Figures, scenario

PAIRS = {
    "rping": ("rping -s -a {server} -C 3", "rping -c -a {server} -C 3 -V"),
    "ucmatose": ("ucmatose -b {server} -C 3", "ucmatose -s {server} -C 3"),
    "ibv_rc_pingpong": (
        "ibv_rc_pingpong -g 0 -s 64 -n 5",
        "ibv_rc_pingpong -g 0 -s 64 -n 5 {server}",
    ),
}


def pair(server: str, client: str) -> dict[str, Any]:
    return {"nodes": {"server": {"command": server}, "client": {"command": client}}}


def _figure(line: str, pattern: str) -> float:
    """The client's, from a run in real time with the capture off."""
    document = pair(line, f"{line} {{server}}") | {"capture": False}
    with tempfile.TemporaryDirectory() as out:
        result, trace = run_scenario(scenario(document), out)
        printed = trace.output("client")
    if not (result.ok and (found := re.search(pattern, printed, re.MULTILINE))):
        sys.exit("\n".join([*result.problems, printed]))
    return float(found[1])


def latency(seconds: float) -> Figures:
    line = f"ibv_rc_pingpong -g 0 -s 64 -n {max(round(2000 * seconds), 10)}"
    return {"value": _figure(line, r"([\d.]+) usec/iter")}


def write(seconds: float) -> Figures:
    line = f"ib_write_bw -F --report_gbits -s 65536 -t 64 -N -n {max(round(8000 * seconds), 64)}"
    return {"value": _figure(line, r"^ *65536 +\d+ +[\d.]+ +([\d.]+)")}
