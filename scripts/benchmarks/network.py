"""The timed network: its results against a reference, its speed, and its memory."""

import sys
import time
from statistics import median
from typing import Any, NamedTuple

from nodes.lab import Result, run_scenario
from scripts.benchmarks.workloads import MIB, Figures, peak_resident, scenario

MTU = 1024
CORRECTION = 1106 / 1060  # the wire time of a real frame, and of one of the reference's


class Case(NamedTuple):
    senders: int
    size: int
    control: str
    buffer: int
    microseconds: int = 0

    @property
    def name(self) -> str:
        return f"{self.senders}x{self.size // MIB}m-{self.control}"

    def scaled(self, factor: float) -> "Case":
        return self._replace(size=max(round(self.size * factor), MTU))


# From the ns-3 simulator in alibaba-edu/High-Precision-Congestion-Control at 9f4be2a.
REFERENCE = [
    Case(1, 4 * MIB, "none", 32 * MIB, 352),
    Case(8, 4 * MIB, "pfc", 4 * MIB, 2789),
    Case(8, 4 * MIB, "dcqcn", 32 * MIB, 3590),
    Case(2, 16 * MIB, "dcqcn", 32 * MIB, 3382),
]
ONE_FLOW, PFC, DCQCN, _ = REFERENCE
LONG = PFC.scaled(4)


def run(case: Case, seed: int = 1, **network: Any) -> Result:
    dcqcn = case.control == "dcqcn"
    sending = {"connect": "receiver", "size": case.size, "at": "1ms"}
    document = {
        "seed": seed,
        "capture": False,
        "network": {"buffer": case.buffer, "pfc": case.control != "none", "ecn": dcqcn, **network},
        # The reference echoes every mark.
        "settings": {
            "mtu": MTU,
            "congestion": "dcqcn" if dcqcn else "none",
            "dcqcn": {"cnp_interval": 0},
        },
        "nodes": {
            "receiver": {"program": "transfer", "args": {"listen": True}},
            "sender": {"program": "transfer", "copies": case.senders, "args": sending},
        },
        "expect": [{"event": "verified", "count": case.senders}],
    }
    result = run_scenario(scenario(document)).result
    if not result.ok:
        sys.exit(f"{case.name} fails: {result.problems[0]}")
    return result


def last_flow_done(case: Case, seeds: int = 5) -> tuple[float, Any]:
    """The median in microseconds, and the last run's report. Only marks depend on the seed."""
    networks = [
        run(case, seed + 1).network for seed in range(seeds if case.control == "dcqcn" else 1)
    ]
    times = [max(flow.completion_ns for flow in network.flows) for network in networks]
    return median(times) / 1000, networks[-1]


def completion(case: Case, seconds: float) -> Figures:
    """Under a second, this only shows that the row works."""
    return {"value": last_flow_done(case.scaled(min(seconds, 1)))[0]}


def reference(case: Case, seconds: float) -> Figures:
    return {"value": case.microseconds * CORRECTION}


def _cpu_time(case: Case, **network: Any) -> float:
    run(Case(1, MTU, "none", MIB))  # imports
    began = time.process_time()
    run(case, **network)
    return time.process_time() - began


def rate(case: Case, seconds: float) -> Figures:
    """Data packets through one switch in a CPU second, with set-up, and with the capture off."""
    case = case.scaled(seconds)
    return {"value": case.senders * case.size / MTU / _cpu_time(case)}


def large_incast(seconds: float) -> Figures:
    case = Case(max(round(127 * min(seconds, 1)), 2), 4 * MIB, "dcqcn", 32 * MIB).scaled(seconds)
    took = _cpu_time(case, topology="leaf-spine", nodes_per_leaf=16, spines=4)
    return {"value": took, "peak_mib": peak_resident() / MIB}
