"""A lab that a test drives by hand: nodes in this process, with no scenario."""

from __future__ import annotations

import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import trio

from nodes.base.config import convert, fold
from nodes.base.errors import InputError, unknown
from nodes.base.units import format_duration
from nodes.host.clock import Clock, real_clock
from nodes.host.fabrics import load_fabric
from nodes.host.node import Node
from nodes.host.settings import Settings
from nodes.kernel.command import parse_command
from nodes.lab.commands import Process
from nodes.lab.faults.counts import FaultCounts, took_effect, total
from nodes.lab.faults.parse import Fault, NodeFault, parse_fault
from nodes.lab.lives import Lives
from nodes.lab.loop.virtual_clock import MockClock, VirtualClock
from nodes.lab.loop.watch import watched
from nodes.lab.network import Network, ethernet_host, loopback_block, plan_host
from nodes.lab.node_handle import LocalNode, Notice, Nursery
from nodes.lab.results.captures import node_captures
from nodes.lab.results.recording import EVENTS, TRACE, MemoryRecording, encode_json
from nodes.lab.results.trace import Trace
from nodes.lab.scenario.loader import Program
from nodes.lab.scenario.model import NodeSpec, check_node_name, service_spec
from nodes.lab.scenario.network import check_settings
from nodes.lab.scenario.schema import Options
from nodes.link.directory import Directory, Host
from nodes.link.faults.hook import Hook
from nodes.link.network.report import NetworkReport

Observer = Callable[[Node], object]
"""Is given each node as it is powered on, and again after each restart."""

_NODES_NAMED = 8


async def _no_program(node: Node) -> None:
    """The test itself is this node's program."""


def _choose_clock(options: Options, nursery: trio.Nursery) -> Clock:
    if not options.virtual:
        return real_clock()
    if isinstance(trio.lowlevel.current_clock(), MockClock):
        return VirtualClock(nursery)
    warnings.warn(
        "open_lab() was asked for virtual time, but trio runs on the wall's clock, so this lab "
        "does too; start it with run_virtually(main), or pass virtual=False",
        RuntimeWarning,
        stacklevel=6,
    )
    return real_clock()


class Lab:
    """`imposed` rules stay in force whatever the test heals."""

    def __init__(
        self,
        nursery: Nursery,
        options: Options,
        block: str | None,
        imposed: Iterable[str] = (),
        observers: Iterable[Observer] = (),
        *,
        clock: Clock,
        directory: Directory | None = None,
        recording: MemoryRecording | None = None,
    ) -> None:
        self.options = options
        self._nursery = nursery
        self._block = block
        self._recording = recording or MemoryRecording()
        fabric = load_fabric(options.fabric)
        self._network = Network(fabric, options, directory or Directory(), self._recording, clock)
        self._specs: dict[str, NodeSpec] = {}
        self._handles: dict[str, LocalNode] = {}
        self._lives = Lives()
        self._faults: list[Fault] = []
        self._optional: list[Fault] = []
        self._healed_unfired: list[Fault] = []
        self._imposed = [parse_fault(rule) for rule in imposed]
        self._observers = list(observers)
        self.programs: dict[str, list[Callable[[Node], Awaitable[object]]]] = {}
        """By node, what `start` has run in its present life."""
        self.trace = Trace(self._recording, self._network.directory.hosts)
        if self._network.timed:
            self.trace.stations = self._network.timed.network.names
        self._recording.begin(TRACE, fabric.linktype, options.snaplen)
        for name, main in fabric.services.items():
            node = self._add(service_spec(name, main, Settings()))
            self.start(node, main)

    def __repr__(self) -> str:
        return f"<lab {self.describe()}>"

    def _repr_html_(self) -> str:
        return self.trace.picture(caption=f"lab {self.describe()}")

    def describe(self) -> str:
        nodes = [
            name if handle.node.port.powered else f"{name} (down)"
            for name, handle in self._handles.items()
        ]
        if len(nodes) > _NODES_NAMED:
            nodes[_NODES_NAMED:] = [f"{len(nodes) - _NODES_NAMED} more"]
        rules = "".join(f"; {fault.text}" for fault in self._faults)
        time = format_duration(self._network.clock.now())
        return f"on {self.fabric} at {time}: {', '.join(nodes) or 'no nodes'}{rules}"

    @property
    def fabric(self) -> str:
        return self.options.fabric

    def add_nodes(self, *names: str, **settings: Any) -> list[Node]:
        """The keywords are settings, as in `mtu=1024, cm={"response_timeout": 14}`."""
        return [self.add_station(name, None, None, settings) for name in names]

    def add_station(
        self, name: str, address: str | None, mac: str | None, settings: dict[str, Any]
    ) -> Node:
        """The addresses count only on an Ethernet."""
        chosen = convert(settings, Settings, "settings")
        program = Program("test", _no_program)
        return self._add(NodeSpec(name, lambda: program, settings=chosen), address, mac)

    def add_foreign(self, name: str, address: str, mac: str | None) -> None:
        """Gives a name to a host on the lab's Ethernet that is no node of the lab."""
        self._network.directory.add(self._plan(name, address, mac), foreign=True)

    def _plan(self, name: str, address: str | None, mac: str | None) -> Host:
        fabric, directory = self._network.fabric, self._network.directory
        check_node_name(name)
        if name in directory.by_name:
            raise InputError(f"the lab has a node named {name} already")
        check_node_name(name, [name.lower() for name in directory.by_name])
        host = plan_host(
            name, len(self._specs), fabric, self._block, self.options.ipv6, self.options.commands
        )
        if directory.plug:
            host = ethernet_host(name, address or host.address, mac, fabric)
            directory.check_new(host)
        return host

    def _add(self, spec: NodeSpec, address: str | None = None, mac: str | None = None) -> Node:
        network = self._network
        host = self._plan(spec.name, address, mac)
        check_settings(spec.settings, self.options.network, network.fabric)
        if network.timed:
            network.timed.add(host, spec.settings)
            network.timed.network.check_buffers()
        network.directory.add(host)
        for name in node_captures(self.options, [spec.name]):
            self._recording.begin(name, network.fabric.linktype, self.options.snaplen)
        self._specs[spec.name] = spec
        return self._power_on(spec.name)

    def _power_on(self, name: str) -> Node:
        life = self._lives.next(name)
        faults, spec = [*self._imposed, *self._faults], self._specs[name]
        self.programs[name] = []
        handle = LocalNode(
            self._network, self._nursery, spec, faults, self._on_notice, life, self._prepare
        )
        self._handles[name] = handle
        handle.power_on()
        return handle.node

    def observe(self, observer: Observer) -> None:
        """Gives it the nodes that there are, and all that come."""
        self._observers.append(observer)
        for handle in self._handles.values():
            observer(handle.node)

    def _prepare(self, node: Node) -> None:
        for observer in self._observers:
            observer(node)

    def _on_notice(self, notice: Notice) -> None:
        error = self._handles[notice.node].error

        async def follow_up() -> None:
            if error:
                raise error
            if notice.restart_after is not None:
                await trio.sleep(notice.restart_after / 1e9)
                programs = self.programs[notice.node] if self._imposes_restart(notice.node) else []
                node = await self.restart(notice.node)
                for program in programs:
                    self.start(node, program)

        self._nursery.start_soon(follow_up)

    def _imposes_restart(self, name: str) -> bool:
        """The test knows nothing of such a restart, so the lab starts its programs again."""
        rules = (fault for fault in self._imposed if isinstance(fault, NodeFault))
        return any(rule.action == "restart" and rule.node == name for rule in rules)

    def _handle(self, node: Node | str) -> LocalNode:
        name = node if isinstance(node, str) else node.name
        if name not in self._handles:
            raise unknown("node", name, self._handles)
        return self._handles[name]

    def node(self, name: str) -> Node:
        """The node of that name as it is now, which after a restart is a new one."""
        return self._handle(name).node

    def start(
        self, node: Node | str, program: Callable[..., Awaitable[object]], /, **args: Any
    ) -> None:
        """Runs `program(node, **args)` until the node is killed or the test ends."""
        handle = self._handle(node)
        node = handle.node  # the caller's may be from before a restart
        if not node.port.powered:
            raise InputError(f"{node.name} has been killed; restart it before it runs a program")
        self.programs[node.name].append(partial(program, **args))
        handle.spawn(partial(program, node, **args), f"program of {node.name}")

    def command(
        self,
        node: Node | str,
        command: str | Sequence[object],
        /,
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | Path | None = None,
        ready: str | None = None,
    ) -> Process:
        """Starts an unmodified program, with the keys that a scenario's node has for one."""
        parsed = parse_command(command, env or {}, None if cwd is None else Path(cwd), ready)
        parsed.check_names(self._handles)
        parsed.executable()
        limit = self.options.hang_limit
        process = Process(self._handle(node).node, parsed, self._recording, limit)
        first = [process]

        async def run(node: Node) -> None:
            """A rule that restarts the node runs this again."""
            await (first.pop() if first else Process(node, parsed, self._recording, limit)).run()

        self.start(node, run)
        return process

    def fault(self, rule: str, optional: bool = False) -> Fault:
        """Its counts start now, and its times with the test. Unless `optional`, it must fire."""
        fault = parse_fault(rule, names=self._network.directory.by_name or None)
        self._faults.append(fault)
        if optional:
            self._optional.append(fault)
        for handle in self._handles.values():
            handle.injector.add([fault])
        return fault

    def heal(self, fault: Fault | None = None) -> None:
        """Takes one rule out of force, or all."""
        healed = list(self._faults) if fault is None else [fault]
        for rule in healed:
            if self._owes_firing(rule):
                self._healed_unfired.append(rule)
            del self._faults[self._index(rule)]
            for handle in self._handles.values():
                handle.injector.remove(rule)

    def fired(self, fault: Fault) -> int:
        """How often a rule in force has fired."""
        return self._counts(fault).fired

    def unfired(self) -> list[Fault]:
        """The rules that should have fired by now, or by the time that they were healed."""
        return self._healed_unfired + list(filter(self._owes_firing, self._faults))

    def _owes_firing(self, fault: Fault) -> bool:
        return fault not in self._optional and not took_effect(fault, self._counts(fault))

    def _index(self, fault: Fault) -> int:
        for index, known in enumerate(self._faults):
            if known is fault:
                return index
        raise InputError(f"the rule '{fault.text}' is not in force")

    def _counts(self, fault: Fault) -> FaultCounts:
        index = len(self._imposed) + self._index(fault)
        return total(handle.injector.counts()[index] for handle in self._handles.values())

    def hook(self, node: Node | str, hook: Hook | None) -> None:
        self._handle(node).node.port.intercept().hook = hook

    def kill(self, node: Node | str) -> None:
        handle = self._handle(node)
        handle.node.env.log("fault", "killed", why="the test killed it")
        handle.kill()

    async def restart(self, node: Node | str) -> Node:
        """Kills the node if it lives, and gives a new one with its address and GUID."""
        self.kill(node)
        handle = self._handle(node)
        await self._lives.end(handle.node.name, handle)
        return self._power_on(handle.node.name)

    def network_report(self) -> NetworkReport:
        """The flows and ports of the lab's timed network, so far."""
        if self._network.timed is None:
            raise InputError("only a lab that was opened with network={...} has flows and ports")
        return self._network.timed.report(self._network.clock.now())

    def save(self, folder: str | Path) -> Path:
        """Writes the captures and the events so far, under the names that a run gives them."""
        folder = Path(folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        self._recording.settle()
        for name, capture in self._recording.captures.items():
            (folder / name).write_bytes(capture)
        lines = (encode_json(event) + b"\n" for event in self._recording.events())
        (folder / EVENTS).write_bytes(b"".join(lines))
        return folder

    def close(self) -> None:
        for handle in self._handles.values():
            handle.kill()
        self._nursery.cancel_scope.cancel()


@asynccontextmanager
async def open_lab(
    virtual: bool = True,
    **options: Any,
) -> AsyncIterator[Lab]:
    """Takes a scenario's top-level keys. For virtual time, run it under `run_virtually`."""
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError(
            "open_lab() works only under trio: give your async function to run_virtually(). In a "
            "notebook, at the REPL or under asyncio, use rdmalab.Workbench()"
        )
    chosen = convert({"virtual": virtual, **options}, Options)
    with ExitStack() as stack:
        if "time_limit" in map(fold, options):
            leaps = isinstance(trio.lowlevel.current_clock(), MockClock)
            stack.enter_context(watched(leaps, chosen.time_limit))
        async with running_lab(chosen) as lab:
            yield lab


@asynccontextmanager
async def running_lab(
    options: Options,
    imposed: Iterable[str] = (),
    observers: Iterable[Observer] = (),
) -> AsyncIterator[Lab]:
    """For a caller who sees to the time limit itself."""
    with ExitStack() as stack:
        on_loopback = options.commands or not options.virtual
        block = stack.enter_context(loopback_block()) if on_loopback else None
        async with trio.open_nursery() as nursery:
            clock = _choose_clock(options, nursery)
            lab = Lab(nursery, options, block, imposed, observers, clock=clock)
            try:
                yield lab
            finally:
                lab.close()
