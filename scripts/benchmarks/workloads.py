"""Runs scenarios for the benchmarks, with node programs that measure what perftest does not."""

import gc
import resource
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tomli_w
import trio

from nodes import api
from nodes.lab import Result, load_scenario, run_scenario
from nodes.programs import perftest

Figures = dict[str, float]
"""`value`, and any other figures, which are shown beside it."""
Measure = Callable[[float], Figures]

MIB = 1 << 20
PORT = 7000


def scenario(document: dict[str, Any]) -> Any:
    """Its file lies in the benchmark's own folder, since explore copies what lies beside it."""
    with tempfile.NamedTemporaryFile(suffix=".toml", dir=".") as file:
        tomli_w.dump(document, file)
        file.flush()
        return load_scenario(file.name)


def run(nodes: dict[str, Any], **document: Any) -> Result:
    """Exits if the run fails, since a figure for a broken run means nothing."""
    with tempfile.TemporaryDirectory() as out:
        result = run_scenario(scenario({"capture": False, "nodes": nodes} | document), out).result
    if not result.ok:
        sys.exit("\n".join(result.problems))
    return result


def cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def pair(program: str = "perftest", **args: Any) -> dict[str, Any]:
    return {
        "server": {"program": program, "args": {"listen": True}},
        "client": {"program": program, "args": {"connect": "server", **args}},
    }


def kernel_drops(result: Result) -> int:
    return sum(node.counters["kernel_drops"] for node in result.nodes.values())


def bandwidth(seconds: float, args: dict[str, Any] | None = None, **document: Any) -> Figures:
    result = run(pair(duration=seconds, **args or {}), **document)
    rate = result.nodes["client"].result[0]["gbit_per_s"]
    return {"value": rate, "kernel_drops": kernel_drops(result)}


def latency(seconds: float) -> Figures:
    result = run(pair(duration=seconds, test="send", latency=True, size=64))
    return {"value": result.nodes["client"].result[0]["typical_us"]}


def connections(count: int, seconds: float) -> Figures:
    count = round(count * min(seconds, 1))  # runs under a second only show that the row works
    server = {"program": f"{__file__}:hold", "args": {"count": count}}
    client = server | {"args": {"count": count, "connect": "server"}}
    ends = [node.result for node in run({"server": server, "client": client}).nodes.values()]
    return {"value": ends[1]["seconds"], "kib_each": max(end["kib_each"] for end in ends)}


def peak_resident() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


async def hold(node: api.Node, count: int, connect: str | None = None) -> dict[str, float]:
    """Makes `count` connections one after another, each with its own PD, CQs and QP."""
    gc.collect()
    before, held = resident(), []
    with api.listen(node, PORT) as listener:
        began = node.time()
        for _ in range(count):
            if connect:
                held.append(await api.connect(node, connect, PORT, receives=0))
            else:
                held.append(await listener.accept(receives=0))
    seconds = node.time() - began
    gc.collect()
    return {"seconds": seconds, "kib_each": (resident() - before) / count / 1024}


async def watched(node: api.Node, **args: Any) -> dict[str, Any]:
    """perftest, with the process's resident memory read every second."""
    samples = []

    async def sample() -> None:
        while True:
            samples.append(resident())
            await trio.sleep(1)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(sample)
        await trio.sleep(0.01)
        rows = await perftest.main(node, **args)
        nursery.cancel_scope.cancel()
    return {"rows": rows, "samples": samples, "peak": peak_resident()}
