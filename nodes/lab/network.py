"""Gives nodes their addresses, and builds them on a clock and a medium, which are chosen apart."""

import errno
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from typing import TYPE_CHECKING

from nodes.base.env import Env, Event
from nodes.base.errors import InputError
from nodes.base.timers import MS, Timers
from nodes.host.clock import Clock
from nodes.host.fabrics import Fabric
from nodes.host.node import Node
from nodes.host.settings import Settings
from nodes.lab.faults.actions import update_port
from nodes.lab.faults.network_injector import NetworkInjector
from nodes.lab.remote_shell import RemoteShells
from nodes.lab.results.captures import make_recorder, node_captures
from nodes.lab.results.flows import FlowMeter
from nodes.lab.results.recording import TRACE, Recording
from nodes.lab.scenario.network import (
    check_fabric,
    check_virtual,
    congestion_control,
    for_network,
    mtu_of,
)
from nodes.lab.scenario.schema import Options
from nodes.link.directory import Directory, Host, parse_address, parse_hardware_address
from nodes.link.ethernet.interface import Interface
from nodes.link.framing import Framing
from nodes.link.media import Medium, MemoryMedium
from nodes.link.media.udp import UdpMedium, require_linux
from nodes.link.network.link_layer import link_layer
from nodes.link.network.timed import Capture, TimedNetwork
from nodes.link.network.topology import Topology
from nodes.link.port import Port
from nodes.verbs.device import Device
from wire.codec.compiler import CODECS
from wire.codec.inet import ROCE_PORT
from wire.network_report import NetworkReport

if TYPE_CHECKING:
    from nodes.kernel.tracer.tracer import Tracer

MAX_REAL_NODES = 250
COMMANDS_BLOCK = "127.0.10"
"""What commands see in virtual time, where the tracer puts a run's own block in its place."""
_BLOCKS, _BLOCK_TIME = 254 * 256, 2 * MS


def plan_host(
    name: str,
    index: int,
    fabric: Fabric,
    block: str | None = None,
    ipv6: bool = False,
    commands: bool = False,
) -> Host:
    """The `index`th host, from 0. `block` is from `loopback_block`; without it, all is virtual.

    `commands` open TCP connections of their own to the addresses, so none is made up for them.
    """
    high, low = divmod(index, MAX_REAL_NODES)
    if commands and high:
        raise InputError(f"a lab with commands has at most {MAX_REAL_NODES} nodes")
    block = block or (COMMANDS_BLOCK if commands else None)
    underlay = f"fd00::{index + 1:x}" if ipv6 else f"{block or f'10.0.{high}'}.{low + 1}"
    address = f"10.78.{high}.{low + 1}" if fabric.tunnelled and not commands else underlay
    return Host(name, address, underlay, lid=index + 1)


def ethernet_host(name: str, address: str, mac: str | None, fabric: Fabric) -> Host:
    """A host on raw frames, with the addresses that a user gave it."""
    address = parse_address(address)
    if ":" in address and not fabric.ipv6:
        raise InputError(f"the {fabric.name} fabric has IPv4 addresses only")
    return Host(name, address, address, mac=parse_hardware_address(mac) if mac else "")


@contextmanager
def loopback_block() -> Iterator[str]:
    """Reserves 127.x.y.0/24 against other runs, by holding a socket at its top."""
    require_linux()
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as holder:
        # By the clock, so that a block's sockets have left TIME_WAIT before its next turn.
        for turn in count(time.monotonic_ns() // _BLOCK_TIME):
            high, low = divmod(turn % _BLOCKS, 256)
            block = f"127.{high + 1}.{low}"
            try:
                holder.bind((f"{block}.254", ROCE_PORT))
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE or not _only_this_block(block):
                    break  # the nodes will meet the same trouble, and name it
        yield block


def _only_this_block(block: str) -> bool:
    """False if something holds the port on every address, so that no block would be free."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.bind((f"{block}.253", ROCE_PORT))
        except OSError:
            return False
    return True


@dataclass
class Network:
    """All that the nodes in one process share."""

    fabric: Fabric
    options: Options
    directory: Directory
    recording: Recording
    clock: Clock
    timed: TimedNetwork | None = None
    injector: NetworkInjector | None = None  # of the timed network
    counted: frozenset[str] = frozenset()  # for each node's Env
    runs_python = True  # a user's, as a program or a hook

    def __post_init__(self) -> None:
        self._places: dict[str, MemoryMedium] = {}
        self.shells = RemoteShells(self.directory)
        self._devices: dict[str, Device] = {}  # by address
        self._meters: list[FlowMeter] = []
        self._stalled_at: int | None = None
        options, clock, recording = self.options, self.clock, self.recording
        if options.network:
            check_virtual(clock.virtual)
            check_fabric(options.network, self.fabric)
            env = Env("network", clock.now, options.seed, self._log, heap=clock.heap)
            capture = Capture(clock.epoch_ns, self._write, recording.amend)
            layer = link_layer(self.fabric.name, options.ipv6)
            self.timed = TimedNetwork(
                options.network, layer, env, capture if options.capture else None
            )
            self.injector = NetworkInjector(self.timed)

    @property
    def topology(self) -> Topology | None:
        return self.timed.topology if self.timed else None

    @cached_property
    def tracer(self) -> "Tracer | None":
        """Runs the threads of all the commands, in virtual time."""
        from nodes.kernel.tracer.tracer import Tracer  # slow to import, and only for Linux

        clock = self.clock
        if not clock.virtual:
            return None
        timers = Timers(clock.now, clock.heap)
        return Tracer(timers, clock.epoch_ns, loopback_block, bool(self.timed), self.runs_python)

    def _log(self, event: Event) -> None:
        if self._stalled_at is not None:
            event["time_ns"] = self._stalled_at + 1  # which tells the teardown from the run
        if self.timed and event["layer"] == "fault":
            self.timed.outages.follow(event)
        self.recording.event(event)

    def date_stall(self) -> int:
        """When a virtual run stalled. Its clock has leapt on, which the log is not to show."""
        now, times = self.clock.now(), (event["time_ns"] for event in self.recording.events())
        self._stalled_at = at = max((time for time in times if time < now), default=0)
        return int(at)

    def _write(self, block: bytes, nodes: list[str]) -> None:
        for name in (TRACE, *node_captures(self.options, nodes)):
            self.recording.capture(name)(block)

    def place(self, host: Host, settings: Settings) -> None:
        """Once for each node, in the order in which they take their places on a timed network."""
        if self.timed:
            self.timed.add(host, mtu_of(self.fabric, settings), host.name in self.fabric.services)

    def report(self, now: int) -> NetworkReport:
        if self.timed is None:
            raise InputError("only a lab that was opened with network={...} has flows and ports")
        flows = [flow for meter in self._meters for flow in meter.reports(now)]
        flows.sort(key=lambda flow: self.directory.by_name[flow.sender].lid)
        return self.timed.report(now, flows)

    def create_node(self, name: str, settings: Settings, restarts: int) -> Node:
        """A node that comes back draws new IDs and PSNs."""
        host, options = self.directory.by_name[name], self.options
        seed, codec = f"{options.seed}.{restarts}", CODECS[options.codec]
        env = Env(name, self.clock.now, seed, self._log, codec, self.clock.heap)
        env.counted = self.counted
        timed = None
        if self.timed and options.network:
            settings = for_network(settings, options.network)
            timed = self.timed.medium(env, host, congestion_control(settings, env))
        framing, medium = self._attach(env, host, settings, timed)
        recorder = make_recorder(self.recording, options, name, framing, self.clock.wall)
        line = timed.line if timed else None
        port = Port(env, host, self.directory, framing, medium, recorder, line)
        node = Node(self.fabric, port, self.clock, settings)
        if self.clock.virtual:
            self._devices[host.address], node.device.buffers.neighbours = node.device, self._devices
        if timed and self.timed and self.injector:
            self._meters.append(FlowMeter(node, self.timed, mtu_of(self.fabric, settings)))
            self.injector.attach(node, partial(self.fabric.framing, host, self.directory, settings))
            timed.on_carrier = partial(update_port, node)
            timed.watch_network = self.injector.add_watcher
            node.device.port_active = timed.linked
        return node

    def _attach(
        self, env: Env, host: Host, settings: Settings, timed: Medium | None
    ) -> tuple[Framing, Medium]:
        fabric, directory = self.fabric, self.directory
        if directory.plug and fabric.ethernet:
            interface = Interface(env, host, directory, directory.plug, settings.ethernet)
            return fabric.ethernet(interface, settings), interface
        framing = fabric.framing(host, directory, settings)
        if timed:
            return framing, timed
        if self.options.virtual:
            return framing, MemoryMedium(self._places, env, host.underlay, self.options.batch)
        where = host.underlay, fabric.udp_port, self.options.batch
        return framing, UdpMedium(env, directory, *where, settings.socket_buffer)
