"""The lab: nodes on a network, with their faults, observers and restarts.

A scenario, a test and a workbench are its clients.
"""

from __future__ import annotations

import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, closing
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import trio

from nodes.base.config import convert, fold
from nodes.base.errors import InputError, unknown
from nodes.base.timers import SECOND
from nodes.base.units import format_duration
from nodes.host.clock import Clock, real_clock
from nodes.host.fabrics import load_fabric
from nodes.host.node import Node
from nodes.host.settings import Settings
from nodes.kernel.command import parse_command
from nodes.lab.commands import Process, Started
from nodes.lab.faults.counts import FaultCounts, took_effect, total
from nodes.lab.faults.parse import parse_fault, placed
from nodes.lab.faults.rules import Fault, NodeFault
from nodes.lab.loop.step import virtual_clock
from nodes.lab.loop.watch import Watch
from nodes.lab.network import Network, ethernet_host, loopback_block, plan_host
from nodes.lab.node_handle import (
    LocalNode,
    NodeHandle,
    Notice,
    Nursery,
    Observer,
    Reports,
    RestartState,
)
from nodes.lab.results.captures import node_captures
from nodes.lab.results.recording import EVENTS, TRACE, MemoryRecording, Recording, encode_json
from nodes.lab.scenario.model import NodeSpec, check_node_name
from nodes.lab.scenario.network import check_settings
from nodes.lab.scenario.schema import Options
from nodes.link.directory import Directory, Host
from nodes.link.faults.hook import Hook
from wire.network_report import NetworkReport

if TYPE_CHECKING:
    from nodes.lab.results.trace import Trace

_NODES_NAMED = 8

HandleFactory = Callable[[str, Callable[[Notice], None]], NodeHandle]
"""Makes a node that is not in this process, from its name and where to send its notices."""


def lab_clock(options: Options, nursery: trio.Nursery) -> Clock:
    clock = virtual_clock(nursery) if options.virtual else real_clock()
    if clock is None:
        warnings.warn(
            "open_lab() was asked for virtual time, but trio runs on the wall's clock, so this lab "
            "does too; start it with run_virtually(main), or pass virtual=False",
            RuntimeWarning,
            stacklevel=4,
        )
    return clock or real_clock()


class Lab:
    """`imposed` rules stay in force whatever a test heals.

    A scenario brings a `directory` of all its hosts, whose captures it has begun. Without one, the
    lab plans each host as it is added, and starts the fabric's services.
    """

    def __init__(
        self,
        nursery: Nursery,
        options: Options,
        clock: Clock,
        imposed: Iterable[Fault] = (),
        observers: Iterable[Observer] = (),
        *,
        directory: Directory | None = None,
        recording: Recording | None = None,
        make_handle: HandleFactory | None = None,
    ) -> None:
        self.options = options
        self._nursery = nursery
        self._recording = recording or MemoryRecording()
        fabric = load_fabric(options.fabric)
        self.network = Network(fabric, options, directory or Directory(), self._recording, clock)
        self.handles: dict[str, NodeHandle] = {}
        self.programs: dict[str, list[Callable[[Node], Awaitable[object]]]] = {}
        """By node, what `start` has run in its present life."""
        self.on_notice: Callable[[Notice], None] = self._follow_up
        """A client that follows its nodes itself sets this before it adds any."""
        self._make_handle = make_handle
        self._specs: dict[str, NodeSpec] = {}
        self._stopped: dict[str, tuple[NodeHandle, Reports]] = {}
        self.observers = list(observers)
        self._rules: list[Fault] = []  # the imposed ones, and after these the test's own
        for fault in imposed:
            self._add_rule(placed(fault, self.network.directory.by_name, self.network.topology))
        self._imposed = len(self._rules)
        self._optional: list[Fault] = []
        self.started = Started()
        self._healed_unfired: list[Fault] = []
        self._held, self._block = ExitStack(), None
        if directory is None:
            if not options.virtual:
                self._block = self._held.enter_context(loopback_block())
            self._recording.begin(TRACE, fabric.linktype, options.snaplen)
            for name, main in fabric.services.items():
                self.start(self.add_station(name, {}), main)

    @cached_property
    def trace(self) -> Trace:
        from nodes.lab.results.trace import Trace  # slow to import, and a node process has no need

        network = self.network
        return Trace(
            network.recording, network.directory.hosts, network.timed.names if network.timed else {}
        )

    def __repr__(self) -> str:
        return f"<lab {self.describe()}>"

    def _repr_html_(self) -> str:
        return self.trace.picture(caption=f"lab {self.describe()}")

    def describe(self) -> str:
        nodes = [
            name if self.node(name).port.powered else f"{name} (down)" for name in self.handles
        ]
        if len(nodes) > _NODES_NAMED:
            nodes[_NODES_NAMED:] = [f"{len(nodes) - _NODES_NAMED} more"]
        rules = "".join(f"; {fault.text}" for fault in self._faults)
        time = format_duration(self.network.clock.now())
        return f"on {self.fabric} at {time}: {', '.join(nodes) or 'no nodes'}{rules}"

    @property
    def fabric(self) -> str:
        return self.options.fabric

    def add_nodes(self, *names: str, **settings: Any) -> list[Node]:
        """The keywords are settings, as in `mtu=1024, cm={"response_timeout": 14}`."""
        return [self.add_station(name, settings) for name in names]

    def add_foreign(self, name: str, address: str, mac: str | None) -> None:
        """Gives a name to a host on the lab's Ethernet that is no node of the lab."""
        self.network.directory.add(self._plan(name, address, mac), foreign=True)

    def _plan(self, name: str, address: str | None, mac: str | None) -> Host:
        fabric, directory = self.network.fabric, self.network.directory
        check_node_name(name)
        if name in directory.by_name:
            raise InputError(f"the lab has a node named {name} already")
        check_node_name(name, [name.lower() for name in directory.by_name])
        host = self._next_host(name)
        if directory.plug:
            host = ethernet_host(name, address or host.address, mac, fabric)
            directory.check_new(host)
        return host

    def _next_host(self, name: str) -> Host:
        options, index = self.options, len(self.network.directory.own)
        fabric = self.network.fabric
        return plan_host(name, index, fabric, self._block, options.ipv6, options.commands)

    def add_station(
        self,
        name: str,
        settings: dict[str, Any],
        address: str | None = None,
        mac: str | None = None,
    ) -> Node:
        """The addresses count only on an Ethernet."""
        network = self.network
        spec = NodeSpec(name, None, settings=convert(settings, Settings, "settings"))
        host = self._plan(name, address, mac)
        check_settings(spec.settings, self.options.network, network.fabric)
        if spec.adapters and network.directory.plug:
            raise InputError("on an Ethernet a node has one adapter")
        for one in (spec, *spec.adapters):
            host = self._next_host(one.name) if one.is_adapter else host
            network.place(host, spec.settings)
            if network.timed:
                network.timed.check_buffers()
            network.directory.add(host)
            for capture in node_captures(self.options, [one.name]):
                self._recording.begin(capture, network.fabric.linktype, self.options.snaplen)
        self._specs[name] = spec
        self._power_on(name, self._new_handle(name))
        return self.node(name)

    def add_planned(self, spec: NodeSpec) -> NodeHandle:
        """For a host that is in the directory already. The caller loads it and powers it on."""
        for one in (spec, *spec.adapters):
            self.network.place(self.network.directory.by_name[one.name], spec.settings)
        self._specs[spec.name] = spec
        handle = self.handles[spec.name] = self._new_handle(spec.name)
        return handle

    def _new_handle(self, name: str) -> NodeHandle:
        spec, notify = self._specs[name], self.on_notice
        if self._make_handle:
            return self._make_handle(name, notify)
        return LocalNode(self.network, self._nursery, spec, self._rules, notify, self.observers)

    def _power_on(self, name: str, handle: NodeHandle) -> None:
        state = RestartState()
        if name in self._stopped:
            last, reports = self._stopped[name]
            state = RestartState(reports[name].restarts + 1, last.fault_counts())
        self.handles[name], self.programs[name] = handle, []
        handle.power_on(state)

    async def stop(self, name: str) -> Reports:
        """Reports on all the node's lives. Stopping one life twice counts once."""
        handle = self.handles[name]
        with trio.CancelScope(shield=True):
            reports = await handle.stop()
        if name in self._stopped:
            last, earlier = self._stopped[name]
            if last is handle:
                return earlier
            for one, report in reports.items():
                report.absorb(earlier[one])
        self._stopped[name] = handle, reports
        return reports

    async def bring_back(self, name: str, delay: int | None = None) -> NodeHandle | None:
        """Every restart. Gives the new life, unless another restart has overtaken this one."""
        due, last = trio.current_time() + (delay or 0) / SECOND, self.handles[name]
        await self.stop(name)
        handle = self._new_handle(name)
        await handle.load()
        if delay is not None:
            await trio.sleep_until(due)
        if self.handles[name] is not last:
            return None
        self._power_on(name, handle)
        return handle

    def _follow_up(self, notice: Notice) -> None:
        name, error = notice.node, self._handle(notice.node).error

        async def follow_up() -> None:
            if error:
                raise error
            if notice.restart_after is not None:
                programs = self.programs[name] if self._imposes_restart(name) else []
                if await self.bring_back(name, notice.restart_after):
                    for program in programs:
                        self.start(name, program)

        self._nursery.start_soon(follow_up)

    def _imposes_restart(self, name: str) -> bool:
        """The test knows nothing of such a restart, so the lab starts its programs again."""
        rules = (fault for fault in self._rules[: self._imposed] if isinstance(fault, NodeFault))
        return any(rule.action == "restart" and rule.node == name for rule in rules)

    # The calls of a test, for nodes in this process

    @property
    def _faults(self) -> list[Fault]:
        return self._rules[self._imposed :]

    def _local_nodes(self) -> list[LocalNode]:
        return [one for host in map(self._handle, self.handles) for one in (*host.adapters, host)]

    def _handle(self, node: Node | str) -> LocalNode:
        name = node if isinstance(node, str) else node.name
        if name not in self.handles:
            known = {one.node.name: one for one in self._local_nodes()}
            if name not in known:
                raise unknown("node", name, known)
            return known[name]
        handle = self.handles[name]
        assert isinstance(handle, LocalNode)
        return handle

    def _host(self, node: Node | str) -> LocalNode:
        return self._handle(self._handle(node).node.port.host.host)

    def node(self, name: str) -> Node:
        """The node of that name as it is now, which after a restart is a new one."""
        return self._handle(name).node

    def start(
        self, node: Node | str, program: Callable[..., Awaitable[object]], /, **args: Any
    ) -> None:
        """Runs `program(node, **args)` until the node is killed or the test ends."""
        handle = self._host(node)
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
        may_die: bool = False,
    ) -> Process:
        """Starts an unmodified program, with the keys that a scenario's node has for one."""
        parsed = parse_command(command, env or {}, None if cwd is None else Path(cwd), ready)
        parsed.check_names(self.network.directory.by_name)
        parsed.executable()
        process = Process(self.network, self._host(node).node, parsed)
        first = [process]
        if may_die:
            self.started.may_die.add(self._host(node).node.name)

        async def run(node: Node) -> None:
            """A rule that restarts the node runs this again."""
            await self.started.run(first.pop() if first else Process(self.network, node, parsed))

        self.start(node, run)
        return process

    def fault(self, rule: str, optional: bool = False) -> Fault:
        """Its counts start now, and its times with the test. Unless `optional`, it must fire."""
        fault = parse_fault(rule, "", self.network.directory.by_name or None, self.network.topology)
        self._add_rule(fault)
        if optional:
            self._optional.append(fault)
        for handle in self._local_nodes():
            handle.injector.add([fault])
        return fault

    def _add_rule(self, fault: Fault) -> None:
        self._rules.append(fault)
        if self.network.injector:
            self.network.injector.add(fault)

    def network_counts(self) -> list[FaultCounts]:
        """What each rule has done at links and switches."""
        injector = self.network.injector
        return [injector.counts(rule) if injector else FaultCounts() for rule in self._rules]

    def heal(self, fault: Fault | None = None) -> None:
        """Takes one rule out of force, or all."""
        healed = self._faults if fault is None else [fault]
        for rule in healed:
            if self._owes_firing(rule):
                self._healed_unfired.append(rule)
            del self._rules[self._index(rule)]
            if self.network.injector:
                self.network.injector.remove(rule)
            for handle in self._local_nodes():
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
        for index, known in enumerate(self._faults, self._imposed):
            if known is fault:
                return index
        raise InputError(f"the rule '{fault.text}' is not in force")

    def _counts(self, fault: Fault) -> FaultCounts:
        index = self._index(fault)
        sources = [*(one.injector.counts() for one in self._local_nodes()), self.network_counts()]
        return total(source[index] for source in sources)

    def hook(self, node: Node | str, hook: Hook | None) -> None:
        self._handle(node).node.port.intercept().hook = hook

    def kill(self, node: Node | str) -> None:
        handle = self._host(node)
        handle.node.env.log("fault", "killed", why="the test killed it")
        handle.kill()

    async def restart(self, node: Node | str) -> Node:
        """Kills the node if it lives, and gives a new one with its address and GUID."""
        self.kill(node)
        name = self._host(node).node.name
        await self.bring_back(name)
        return self.node(name)

    def network_report(self) -> NetworkReport:
        """The flows and ports of the lab's timed network, so far."""
        return self.network.report(self.network.clock.now())

    def save(self, folder: str | Path) -> Path:
        """Writes the captures and the events so far, under the names that a run gives them."""
        folder = Path(folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        assert isinstance(self._recording, MemoryRecording)
        self._recording.settle()
        for name, capture in self._recording.captures.items():
            (folder / name).write_bytes(capture)
        lines = (encode_json(event) + b"\n" for event in self._recording.events())
        (folder / EVENTS).write_bytes(b"".join(lines))
        return folder

    def close(self) -> None:
        for name in self.handles:
            self._handle(name).kill()
        self._nursery.cancel_scope.cancel()
        self._held.close()


@asynccontextmanager
async def open_lab(virtual: bool = True, **options: Any) -> AsyncIterator[Lab]:
    """Takes a scenario's top-level keys. For virtual time, run it under `run_virtually`."""
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError(
            "open_lab() works only under trio: give your async function to run_virtually(). In a "
            "notebook, at the REPL or under asyncio, use rdmalab.Workbench()"
        )
    chosen = convert({"virtual": virtual, **options}, Options)
    with ExitStack() as stack:
        if "time_limit" in map(fold, options):
            watch = Watch("the lab")
            stack.enter_context(watch.watching())
            stack.callback(watch.limit(chosen.time_limit))
        async with trio.open_nursery() as nursery:
            with closing(Lab(nursery, chosen, lab_clock(chosen, nursery))) as lab:
                yield lab
