"""The benchmark's rows.

A measurement is a module's function, or a `partial` of one. It takes `seconds`, runs in a process
of its own, and returns its figures. It imports only rdmalab's public names, so that it also runs on
other revisions.
"""

from functools import partial
from typing import NamedTuple

from scripts.benchmarks import (
    calls,
    captures,
    explaining,
    exploring,
    mpi,
    network,
    scale,
    stock,
)
from scripts.benchmarks.baselines import iperf3_goodput, udp_round_trip
from scripts.benchmarks.workloads import Measure, bandwidth, connections, latency


class Row(NamedTuple):
    measure: Measure
    unit: str
    baseline: Measure | None = None
    goal: str = ""  # for the ratio to the baseline
    prepare: Measure | None = None  # runs once, in the working directory of the row's runs
    runs: int = 3  # unless the caller says

    @property
    def is_rate(self) -> bool:
        """More is better."""
        return self.unit.endswith("/s")


def _beside_write(goal: str, **document: object) -> Row:
    return Row(partial(bandwidth, **document), "Gbit/s", bandwidth, goal)


def _network(case: network.Case) -> Row:
    return Row(partial(network.rate, case), "packets/s")


def _explain(traffic: str) -> Row:
    tshark = partial(explaining.tshark, *captures.TRAFFIC[traffic][1:])
    return Row(explaining.explain, "frames/s", tshark, ">= 4", partial(captures.write, traffic), 2)


def _explore_stock(program: str) -> Row:
    return Row(partial(exploring.stock_rate, program), "runs/s", runs=5)


GROUPS: dict[str, dict[str, Row]] = {
    "main": {
        "write": Row(bandwidth, "Gbit/s", iperf3_goodput, ">= 1.0", runs=5),
        "latency": Row(latency, "us", udp_round_trip, "<= 2.5"),
        "network": _network(network.PFC),
        "network-dcqcn": _network(network.DCQCN),
        "explore": Row(exploring.rping_rate, "runs/s"),
        "explain": _explain("bulk"),
        "explain-iwarp": _explain("iwarp-bulk"),
        "stock-write": Row(stock.write, "Gbit/s", bandwidth, ">= 0.5"),
        "stock-latency": Row(stock.latency, "us", latency),
        "explore-stock-rping": _explore_stock("rping"),
        "explore-stock-pingpong": _explore_stock("ibv_rc_pingpong"),
    },
    "more": {
        "read": _beside_write(">= 0.8", args={"test": "read"}),
        "send": _beside_write(">= 0.8", args={"test": "send"}),
        "capture": _beside_write(">= 0.5", capture=True),
        "capture-headers": _beside_write(">= 0.7", capture="trace", snaplen=256),
        "iwarp": _beside_write(
            ">= 0.4", fabric="iwarp", settings={"iwarp": {"mtu": 9000, "crc": True}}
        ),
        "lossy": _beside_write(">= 0.5", faults=["drop * probability=0.1%"]),
        "small-buffer": _beside_write(">= 0.5", settings={"socket_buffer": 212_992}),
        "qps": _beside_write(">= 0.7", args={"qps": 1000}),
        "connect": Row(
            partial(connections, 10_000), "s", partial(connections, 1000), "<= 12", runs=1
        ),
        "network-one-flow": _network(network.ONE_FLOW),
        "network-long": Row(
            partial(network.rate, network.LONG),
            "packets/s",
            partial(network.rate, network.PFC),
            ">= 0.8",
        ),
        "explain-messages": _explain("messages"),
        "explain-iwarp-messages": _explain("iwarp-messages"),
        "explore-stock-ucmatose": _explore_stock("ucmatose"),
        "start": Row(scale.start, "s"),
    },
    "calls": {
        "call-threads": Row(
            partial(calls.cost, 200, 10), "us", partial(calls.cost, 4, 10), "<= 1.5"
        ),
        "call-regions": Row(
            partial(calls.cost, 4, 10_000), "us", partial(calls.cost, 4, 10), "<= 1.5"
        ),
        "epoll-server": Row(
            partial(calls.epoll_server, True), "s", partial(calls.epoll_server, False), "<= 1"
        ),
    },
    "ns3": {
        f"ns3-{case.name}": Row(
            partial(network.completion, case),
            "us",
            partial(network.reference, case),
            "0.85 to 1.15",
            runs=1,
        )
        for case in network.REFERENCE
    },
    "large": {
        "mesh": Row(scale.mesh, "s", runs=1),
        "incast": Row(scale.incast, "s", runs=1),
        "virtual": Row(scale.virtual, "s", runs=1),
        "network-incast": Row(network.large_incast, "s", runs=1),
        "mpi": Row(partial(mpi.allreduce, 8), "s", prepare=mpi.build, runs=1),
        "mpi-32": Row(
            partial(mpi.cost_of_a_packet, 32),
            "us",
            partial(mpi.cost_of_a_packet, 8),
            "<= 1.1",
            mpi.build,
            runs=1,
        ),
        "gigabyte": Row(scale.gigabyte, "MiB", runs=1),
        "soak": Row(scale.soak, "MiB", runs=1),
    },
}
ROWS = {name: row for group in GROUPS.values() for name, row in group.items()}
