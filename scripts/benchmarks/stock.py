"""Debian's own RDMA programs as scenarios, and the figures that they print."""

import re
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nodes.lab.scenario.files import override
from nodes.lab.scenario.model import Scenario, build_scenario
from nodes.lab.scenario.run import run_scenario

PAIRS = {
    "rping": ("rping -s -a {server} -C 3", "rping -c -a {server} -C 3 -V"),
    "ucmatose": ("ucmatose -b {server} -C 3", "ucmatose -s {server} -C 3"),
    "ibv_rc_pingpong": (
        "ibv_rc_pingpong -g 0 -s 64 -n 5",
        "ibv_rc_pingpong -g 0 -s 64 -n 5 {server}",
    ),
}


def pair(server: str, client: str, sets: Iterable[str] = (), **options: Any) -> Scenario:
    nodes = {"server": {"command": server}, "client": {"command": client}}
    document = override({"nodes": nodes}, sets, (), options)
    return build_scenario(client.split()[0], document, Path.cwd())


def _figure(line: str, pattern: str) -> float:
    """The client's, from a run in real time with the capture off."""
    with tempfile.TemporaryDirectory() as out:
        result, trace = run_scenario(pair(line, f"{line} {{server}}", capture=False), out)
        printed = trace.output("client")
    if not (result.ok and (found := re.search(pattern, printed, re.MULTILINE))):
        sys.exit("\n".join([*result.problems, printed]))
    return float(found[1])


def latency(seconds: float) -> dict[str, float]:
    line = f"ibv_rc_pingpong -g 0 -s 64 -n {max(round(2000 * seconds), 10)}"
    return {"value": _figure(line, r"([\d.]+) usec/iter")}


def write(seconds: float) -> dict[str, float]:
    line = f"ib_write_bw -F --report_gbits -s 65536 -t 64 -N -n {max(round(8000 * seconds), 64)}"
    return {"value": _figure(line, r"^ *65536 +\d+ +[\d.]+ +([\d.]+)")}
