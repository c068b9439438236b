"""The large cases. Each verifies its data. `seconds` under 1 shrinks them."""

import subprocess
import sys
import time

from nodes.lab import Result
from scripts.benchmarks import workloads
from scripts.benchmarks.workloads import MIB, Figures, kernel_drops, pair, run

WATCHED = f"{workloads.__file__}:watched"


def _moved(result: Result) -> Figures:
    rows = [row for node in result.nodes.values() for row in node.result]
    return {
        "value": result.duration_ns / 1e9,
        "flows": len(rows),
        "moved_mib": sum(row["bytes"] * row["iterations"] for row in rows) / MIB,
        "kernel_drops": kernel_drops(result),
    }


def mesh(scale: float) -> Figures:
    args = {"mesh": True, "iterations": 32, "depth": 8, "ack_timeout": 18}
    return _moved(
        run({"node": {"program": "perftest", "args": args, "copies": max(round(32 * scale), 3)}})
    )


def incast(scale: float) -> Figures:
    clients = max(round(31 * scale), 2)
    nodes = pair(iterations=1000, ack_timeout=17)
    nodes["server"]["args"]["clients"], nodes["client"]["copies"] = clients, clients
    return _moved(run(nodes))


def virtual(scale: float) -> Figures:
    clients = max(round(999 * scale), 2)
    nodes = pair("rping")
    nodes["server"]["args"]["clients"], nodes["client"]["copies"] = clients, clients
    began = time.monotonic()
    pings = run(nodes, virtual=True, capture=True).nodes["server"].result["pings"]
    return {"value": time.monotonic() - began, "nodes": clients + 1, "pings": pings}


def gigabyte(scale: float) -> Figures:
    """Peak memory beyond the buffer of one huge message."""
    size, extra = round(1024 * scale) * MIB, []
    for test in ("write", "read", "send"):
        nodes = run(pair(WATCHED, test=test, size=[size], iterations=1)).nodes.values()
        extra += [node.result["peak"] - node.result["samples"][0] - size for node in nodes]
    return {"value": max(extra) / MIB}


def soak(scale: float) -> Figures:
    """The resident memory of the node that grew most: at the end, and after a tenth of the time."""
    result = run(pair(WATCHED, duration=max(600 * scale, 2)), faults=["drop * probability=1%"])
    series = [node.result["samples"] for node in result.nodes.values()]
    early, late = min(
        ((samples[len(samples) // 10 + 1], samples[-1]) for samples in series),
        key=lambda ends: ends[0] - ends[1],
    )
    return {"value": late / MIB, "early_mib": early / MIB, "dropped": result.faults[0].fired}


def start(scale: float) -> Figures:
    began = time.monotonic()
    command = [sys.executable, "-m", "nodes.cli.main", "run", "rping"]
    subprocess.run(command, check=True, capture_output=True)
    return {"value": time.monotonic() - began}
