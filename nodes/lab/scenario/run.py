"""Runs a scenario from start to verdict."""

import gc
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import trio

from nodes.base.errors import InputError, leaves
from nodes.base.progress import note_progress
from nodes.base.scratch import scratch_folder
from nodes.base.timers import SECOND
from nodes.host.clock import Clock, real_clock
from nodes.host.node import Node
from nodes.lab.lab import HandleFactory, Lab, lab_clock
from nodes.lab.loop.stalls import TICK, watchdog
from nodes.lab.loop.step import Loop, current_loop
from nodes.lab.network import MAX_REAL_NODES, loopback_block, plan_host
from nodes.lab.node_handle import Observer
from nodes.lab.processes.launcher import Launcher
from nodes.lab.processes.signals import Interrupts
from nodes.lab.processes.spawn import Started, fork
from nodes.lab.processes.worker import Beat, in_worker
from nodes.lab.results.captures import past_the_limit, run_captures
from nodes.lab.results.model import NodeReport, Result
from nodes.lab.results.out_dir import claim
from nodes.lab.results.recording import (
    EVENTS,
    RESULT,
    TIMELINE,
    FileRecording,
    MemoryRecording,
    Recording,
    encode_json,
    output_names,
)
from nodes.lab.results.trace import Trace
from nodes.lab.results.verdict import judge
from nodes.lab.scenario.expectations import counted_events
from nodes.lab.scenario.loader import staying_in_place
from nodes.lab.scenario.model import Scenario, load_scenario
from nodes.lab.scenario.supervisor import Ending, Supervisor
from nodes.link.directory import Directory, Host

_OBJECTS_BEFORE_GC = 20_000


class Run(NamedTuple):
    result: Result
    trace: Trace


@dataclass(frozen=True)
class RunHooks:
    """How a caller takes part in a run."""

    signals: bool = False  # only for the main thread of a process that does nothing else
    began: Callable[[Recording], object] = lambda recording: None
    observers: Sequence[Observer] = ()  # of each node in this process
    directory: Directory | None = None  # runs the nodes here, on these addresses, among real peers


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Nearly all that a run makes lives until its end, and none of it longer."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BEFORE_GC)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def run_scenario(
    scenario: Scenario | str | Path, out: str | Path | None = None, staging: RunHooks | None = None
) -> Run:
    """Writes its files to `out`. Without `out`, they are only in the returned trace."""
    if not isinstance(scenario, Scenario):
        scenario = load_scenario(scenario)
    hooks = staging or RunHooks()
    interrupts = Interrupts()
    with ExitStack() as stack:
        if scenario.options.virtual and not scenario.runs_python:
            stack.enter_context(collecting_seldom())
        if hooks.signals:
            has_terminal = any(spec.terminal for spec in scenario.nodes.values())
            stack.enter_context(interrupts.caught(ctrl_c=not has_terminal))
        hosts = hooks.directory.hosts if hooks.directory else plan_hosts(scenario, stack)
        captures = run_captures(scenario.options, scenario.nodes)
        outputs = _outputs(scenario)
        timeline = [TIMELINE] if scenario.options.network else []
        files = [*captures, *outputs, EVENTS, RESULT, *timeline]
        recording: Recording = MemoryRecording()
        if out is not None or not scenario.options.virtual:
            folder = Path(out or stack.enter_context(scratch_folder()))
            stack.enter_context(claim(folder, files))
            recording = FileRecording(folder.absolute())
            stack.callback(recording.close)
        for name in captures:
            recording.begin(name, scenario.fabric.linktype, scenario.options.snaplen)
        for name in outputs:
            recording.output(name)
        hooks.began(recording)
        with staying_in_place():
            ending = _perform(scenario, hosts, recording, hooks, interrupts)
        cut = past_the_limit(recording, scenario.options, captures)
        recording.settle()
        result = judge(scenario, ending, _trace(recording, hosts, ending))
        result.capture_limit, result.captures_cut = scenario.options.capture_limit or 0, cut
        if isinstance(recording, FileRecording) and out is None:
            recording = _in_memory(recording, captures + outputs)
        elif isinstance(recording, FileRecording):
            result.directory, result.files = str(out), files
            recording.capture(RESULT)(msgspec.json.format(encode_json(result)) + b"\n")
        return Run(result, _trace(recording, hosts, ending))


def _trace(recording: Recording, hosts: list[Host], ending: Ending) -> Trace:
    ports = ending.network.ports if ending.network else []
    return Trace(recording, hosts, {port.mac: port.device for port in ports})


def _outputs(scenario: Scenario) -> list[str]:
    printing = (spec for spec in scenario.nodes.values() if spec.command and not spec.terminal)
    return [name for spec in printing for name in output_names(spec.name)]


def _in_memory(files: FileRecording, captures: list[str]) -> MemoryRecording:
    memory = MemoryRecording()
    memory.captures = {name: bytearray((files.directory / name).read_bytes()) for name in captures}
    memory.log = list(files.events())
    return memory


def plan_hosts(scenario: Scenario, stack: ExitStack) -> list[Host]:
    options, block = scenario.options, None
    if not options.virtual:
        if options.ipv6:
            raise InputError("loopback has one IPv6 address, so ipv6 = true needs --virtual")
        if len(scenario.nodes) > MAX_REAL_NODES:
            raise InputError(f"more than {MAX_REAL_NODES} nodes need --virtual")
        block = stack.enter_context(loopback_block())
    return [
        plan_host(name, index, scenario.fabric, block, options.ipv6, options.commands)
        for index, name in enumerate(scenario.nodes)
    ]


def _perform(
    scenario: Scenario,
    hosts: list[Host],
    recording: Recording,
    hooks: RunHooks,
    interrupts: Interrupts,
) -> Ending:
    options = scenario.options

    def here(beat: Beat = lambda clock: None) -> Ending:
        # The stack is outside the main task, which never ends if the run has to be left.
        with _plain_errors(), ExitStack() as stack:
            if isinstance(recording, FileRecording):
                stack.callback(recording.close)
            loop = Loop(partial(in_this_process, beat, stack), options.virtual, options.seed)
            ending: Ending = loop.complete()
            return ending

    def supervise(
        nursery: trio.Nursery, clock: Clock, make_handle: HandleFactory | None = None
    ) -> tuple[Lab, Supervisor]:
        lab = Lab(
            nursery,
            options,
            clock,
            scenario.faults,
            hooks.observers,
            directory=hooks.directory or Directory(hosts),
            recording=recording,
            make_handle=make_handle,
        )
        lab.network.counted = counted_events(scenario.expectations)
        lab.network.runs_python = scenario.runs_python
        supervisor = Supervisor(scenario, lab)
        if hooks.signals:
            interrupts.tell(supervisor.interrupt)
        return lab, supervisor

    async def in_this_process(beat: Beat, stack: ExitStack) -> Ending:
        loop = current_loop()
        assert loop
        async with trio.open_nursery() as nursery:
            clock = lab_clock(options, nursery)
            lab, supervisor = supervise(nursery, clock)
            beat(clock)
            if hooks.signals and clock.virtual:
                lab.observers.append(_note_each_event)
                patience = options.hang_limit / SECOND
                stack.enter_context(watchdog(clock.now, patience, partial(beat, clock)))
            elif hooks.signals:
                trio.lowlevel.spawn_system_task(_keep_beating, beat, clock)
            ending = await supervisor.run(clock)
            clock.stop()
            if timed := lab.network.timed:
                now = ending.duration_ns
                ending = ending._replace(
                    network=lab.network.report(now), network_faults=lab.network_counts()
                )
                if isinstance(recording, FileRecording):
                    recording.capture(TIMELINE)(encode_json(timed.timeline(now)))
            loop.leave(options.grace, ending)
        return ending

    async def as_processes(out: Path, ready: list[Started]) -> Ending:
        with ExitStack() as stack:
            async with trio.open_nursery() as nursery:
                launcher = Launcher(scenario, hosts, out, nursery, ready, interrupts)
                stack.callback(launcher.close)
                _, supervisor = supervise(nursery, real_clock(), launcher.make_handle)
                await supervisor.load()
                launcher.epoch = time.monotonic_ns(), time.time_ns()
                ending = await supervisor.run(real_clock(*launcher.epoch))
                nursery.cancel_scope.cancel()
        return ending

    if not options.virtual and not hooks.directory:
        assert isinstance(recording, FileRecording)
        terminals = [spec.terminal for spec in scenario.hosts.values()]
        ready = fork(terminals) if hooks.signals and threading.active_count() == 1 else []
        with _plain_errors():
            return trio.run(as_processes, recording.directory, ready)
    if not (hooks.signals and isinstance(recording, FileRecording) and sys.platform == "linux"):
        return here()
    recording.close()
    ending = in_worker(here, options, interrupts)
    if ending.lost:
        ending.reports.update(_from_events(scenario, hosts, recording))
    return ending


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except BaseExceptionGroup as group:
        for error in leaves(group):
            if isinstance(error, InputError | KeyboardInterrupt):
                raise error from None
        raise


def _from_events(
    scenario: Scenario, hosts: list[Host], recording: Recording
) -> dict[str, NodeReport]:
    """What the log tells of nodes whose process was lost."""
    reports = {h.name: NodeReport(address=h.address) for h in hosts if h.name in scenario.nodes}
    for event in recording.events():
        report, name = reports.get(event["node"]), event["event"]
        if report and event["layer"] == "program" and name == "ended" and "outcome" in event:
            report.outcome, report.error = event["outcome"], event.get("why", "")
    return reports


def _note_each_event(node: Node) -> None:
    node.env.observers.append(lambda event: note_progress())


async def _keep_beating(beat: Beat, clock: Clock) -> None:
    while True:
        beat(clock)
        await trio.sleep(TICK)
