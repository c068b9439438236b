"""`run --debug`: one run finds the failure, and its replay stops there for gdb."""

import os
import shlex
import shutil
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from nodes.base.descendants import Descendants
from nodes.base.errors import InputError, unknown
from nodes.base.stacks import Stack
from nodes.host.node import Node
from nodes.lab.explore.folders import own_folder
from nodes.lab.results.model import Result
from nodes.lab.scenario.model import Scenario
from nodes.lab.scenario.run import Run, RunHooks, run_scenario


def gdb_command() -> list[str]:
    try:
        words = shlex.split(os.environ.get("RDMALAB_GDB", "")) or ["gdb"]
    except ValueError as error:
        raise InputError(f"RDMALAB_GDB: {error}") from None
    if not shutil.which(words[0]):
        raise InputError(f"--debug needs {words[0]}; install it, or name another in RDMALAB_GDB")
    return words


def rehearse(scenario: Scenario, node: str | None) -> Run:
    """In a copy of the commands' folders, so that the replay finds them as they were."""
    if node and node not in scenario.nodes:
        raise unknown("node", node, scenario.nodes)
    if not any(spec.command for spec in scenario.nodes.values()):
        raise InputError("--debug is for commands; use breakpoint() in a Python program")
    with own_folder(scenario) as (moved, _):
        return run_scenario(moved)


def failure_in(result: Result, node: str | None) -> tuple[str, Stack]:
    """The first that has a stack, with its host."""
    found: dict[str, Stack] = {}
    for problem in result.problem_details:
        for stack in problem.stacks[:1]:
            if problem.node and all(frame.library for frame in stack.frames):  # Python's have none
                found.setdefault(problem.node.partition("/")[0], stack)
    if not found:
        raise InputError("--debug: no command crashed, stalled, misused the verbs or exited badly")
    if node and node not in found:
        raise InputError(f"--debug: {node} has no failure to stop at; try {' or '.join(found)}")
    return (node, found[node]) if node else next(iter(found.items()))


def replay_into_gdb(scenario: Scenario, host: str, target: Stack, gdb: Sequence[str]) -> int:
    """Gives gdb's exit status."""
    sys.stdout.flush()
    with Descendants() as descendants:
        if (pid := os.fork()) == 0:
            descendants.add()
            _replay(scenario, host, target, gdb)
        before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for gdb
        try:
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        finally:
            signal.signal(signal.SIGINT, before)
    return code if code >= 0 else 128 - code


def _replay(scenario: Scenario, host: str, target: Stack, gdb: Sequence[str]) -> NoReturn:
    from nodes.kernel.stacks.debugger import Debugger  # only for Linux

    def aim(node: Node) -> None:
        if node.name == host:
            (debugger := node.part(Debugger)).aim(target, gdb)
            for adapter in node.adapters:
                adapter.env.observers.append(debugger.hear)

    try:
        run_scenario(scenario, None, RunHooks(observers=[aim]))
        why = "the run did not repeat, or the process had ended when its failure was found"
        print(f"rdmalab: --debug has nothing to stop: {why}", file=sys.stderr, flush=True)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(2)
