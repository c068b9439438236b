"""What a command's calls cost."""

import subprocess
import time
from pathlib import Path

from nodes.lab import open_lab, run_virtually
from scripts.benchmarks.workloads import Figures, run

_CALLS_IN_A_ROUND = 5


def _program() -> str:
    source, built = Path(__file__).with_suffix(".c"), Path("calls").absolute()
    subprocess.run(["gcc", "-O1", source, "-o", built, "-lrdmacm", "-libverbs"], check=True)
    return str(built)


def cost(threads: int, regions: int, seconds: float) -> Figures:
    """The tracer's CPU time for a call, beside idle threads and regions."""
    rounds, program, marks = max(round(2000 * seconds), 10), _program(), []

    async def main() -> None:
        async with open_lab(commands=True) as lab:
            (node,) = lab.add_nodes("node")
            process = lab.command(node, [program, "rate", threads, regions, rounds], ready="begun")
            await process.ready()
            marks.append(time.process_time())
            if await process.wait():
                raise SystemExit(process.output)
            marks.append(time.process_time())

    # The second run differs only in its rounds, so the program's teardown cancels out.
    run_virtually(main)
    rounds *= 3
    run_virtually(main)
    extra = marks[3] - marks[2] - (marks[1] - marks[0])
    return {"value": max(extra, 1e-6) / (rounds * 2 / 3 * _CALLS_IN_A_ROUND) * 1e6}


def epoll_server(virtual: bool, seconds: float) -> Figures:
    line = f"{_program()} epoll {{}} {{{{server}}}} {max(round(1000 * seconds), 10)}"
    began = time.monotonic()
    run({role: {"command": line.format(role)} for role in ("server", "client")}, virtual=virtual)
    return {"value": time.monotonic() - began}
