"""Runs scenarios for tests: in this process, or through the command."""

import subprocess
import sys
import textwrap
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from nodes.base.config import merge
from nodes.lab.network import loopback_block, plan_host
from nodes.lab.scenario.model import build_scenario
from nodes.lab.scenario.run import RunHooks, run_scenario
from nodes.link.directory import Directory

COMMAND = [sys.executable, "-m", "nodes.cli.main"]
CLOCKS = ("virtual", "udp")
"""`udp` is real time and real sockets with every node in this process, which is quick to start."""

QUICK_TIMERS = {"response_timeout": 14, "packet_lifetime": 10, "ack_timeout": 14}


def pings(*faults, server=(), client=(), cm=(), **top):
    """An rping scenario. `server` and `client` are laid over those nodes' tables."""
    nodes = {
        "server": merge({"program": "rping", "args": {"listen": True}}, dict(server)),
        "client": merge({"program": "rping", "args": {"connect": "server"}}, dict(client)),
    }
    return merge(
        {"settings": {"cm": QUICK_TIMERS | dict(cm)}, "nodes": nodes, "faults": faults}, top
    )


def run(document, clock="virtual", out=None, base=Path()):
    """`clock` is one of CLOCKS, or `processes`."""
    limit = {} if clock == "virtual" else {"time_limit": 120}
    scenario = build_scenario("test", limit | document | {"virtual": clock == "virtual"}, base)
    if clock != "udp":
        return run_scenario(scenario, out)
    with loopback_block() as block:
        planned = partial(plan_host, commands=scenario.options.commands)
        hosts = [planned(n, i, scenario.fabric, block) for i, n in enumerate(scenario.nodes)]
        return run_scenario(scenario, out, RunHooks(directory=Directory(hosts)))


def passing(*arguments, **options):
    done = run(*arguments, **options)
    assert done.result.problems == [], done.trace.ladder()
    return done


def write(path, text):
    path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return path


def rdmalab(*words, cwd, **options):
    options = {"capture_output": True, "text": True, "timeout": 120} | options
    return subprocess.run([*COMMAND, *map(str, words)], cwd=cwd, check=False, **options)


@contextmanager
def started(*words, cwd):
    """The command, running. It is killed when the block ends."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, *map(str, words)], cwd=cwd, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()
