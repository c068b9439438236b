"""Node programs that measure what perftest does not, and a way to run them."""

import gc
import resource
import sys
import tempfile
from pathlib import Path
from typing import Any

import trio

from nodes import api
from nodes.lab.results.model import Result
from nodes.lab.scenario.model import build_scenario
from nodes.lab.scenario.run import run_scenario
from nodes.programs import perftest

PORT = 7000


def run(nodes: dict[str, Any], **document: Any) -> Result:
    """Exits if the run fails, since a figure for a broken run means nothing."""
    document = {"capture": False, "nodes": nodes} | document
    with tempfile.TemporaryDirectory() as out:
        result = run_scenario(build_scenario("bench", document, Path(__file__).parent), out).result
    if not result.ok:
        sys.exit("\n".join(result.problems))
    return result


def pair(program: str = "perftest", **args: Any) -> dict[str, Any]:
    return {
        "server": {"program": program, "args": {"listen": True}},
        "client": {"program": program, "args": {"connect": "server", **args}},
    }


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
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"rows": rows, "samples": samples, "peak": peak}
