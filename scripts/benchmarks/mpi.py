"""Open MPI's allreduce over UCX, with one rank on each host of a leaf-spine network."""

import subprocess
from pathlib import Path

from scripts.benchmarks.workloads import MIB, Figures, cpu_seconds, run

_SOURCE = Path(__file__).parents[2] / "tests" / "programs" / "allreduce.c"
_MPIRUN = (
    'mpirun --allow-run-as-root --hostfile "$RDMALAB_HOSTFILE" -N 1 '
    "--mca pml ucx --mca pml_ucx_devices any -x UCX_TLS=rc,self"
)


def build(seconds: float) -> Figures:
    subprocess.run(["mpicc", "-O1", "-o", "allreduce", _SOURCE], check=True)
    return {}


def allreduce(ranks: int, seconds: float) -> Figures:
    """Three rounds of 1 MiB. The value is the CPU time of the lab and all its programs."""
    if seconds < 0.1:  # which only shows that the row works
        ranks, size = 2, 1024
    else:
        size = MIB
    command = ["sh", "-c", f"{_MPIRUN} {Path('allreduce').absolute()} {size // 8} 3"]
    nodes = {"first": {"command": command}, "other": {"copies": ranks - 1}}
    network = {"topology": "leaf-spine", "nodes_per_leaf": 4, "ecn": True}
    before = cpu_seconds()
    result = run(nodes, network=network, congestion="dcqcn")
    packets = sum(node.counters["tx_packets"] for node in result.nodes.values())
    return {"value": cpu_seconds() - before, "packets": packets}


def cost_of_a_packet(ranks: int, seconds: float) -> Figures:
    figures = allreduce(ranks, seconds)
    return figures | {
        "value": 1e6 * figures["value"] / figures["packets"],
        "cpu_s": figures["value"],
    }
