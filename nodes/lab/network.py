"""Gives nodes their addresses, and builds them on a clock and a medium, which are chosen apart."""

import errno
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nodes.base.env import Env
from nodes.base.errors import InputError
from nodes.host.clock import Clock
from nodes.host.fabrics import Fabric
from nodes.host.node import Node
from nodes.host.settings import Settings
from nodes.lab.results.captures import make_recorder
from nodes.lab.results.recording import Recording
from nodes.lab.scenario.network import check_virtual
from nodes.lab.scenario.schema import Options
from nodes.link.directory import Directory, Host, parse_address, parse_hardware_address
from nodes.link.ethernet.interface import Interface
from nodes.link.framing import Framing
from nodes.link.media import Medium, MemoryMedium
from nodes.link.media.udp import UdpMedium, require_linux
from nodes.link.port import Port
from wire.codec.compiler import CODECS
from wire.codec.inet import ROCE_PORT

if TYPE_CHECKING:
    from nodes.lab.timed import TimedLab

MAX_REAL_NODES = 250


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
        while True:
            block = f"127.{secrets.randbelow(254) + 1}.{secrets.randbelow(256)}"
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
    timed: "TimedLab | None" = None

    def __post_init__(self) -> None:
        self._places: dict[str, MemoryMedium] = {}
        if self.options.network:
            check_virtual(self.clock.virtual and not self.directory.plug)
            from nodes.lab.timed import TimedLab  # which most runs need not load

            self.timed = TimedLab(self.fabric, self.options, self.recording, self.clock)

    def create_node(self, name: str, settings: Settings, restarts: int) -> Node:
        """A node that comes back draws new IDs and PSNs."""
        host, options = self.directory.by_name[name], self.options
        seed = f"{options.seed}.{restarts}"
        codec = CODECS[options.codec]
        env = Env(name, self.clock.now, seed, self.recording.event, codec, self.clock.heap)
        if self.timed:
            return self.timed.create_node(env, host, self.directory, settings)
        framing, medium = self._attach(env, host, settings)
        recorder = make_recorder(self.recording, options, name, framing, self.clock.wall)
        port = Port(env, host, self.directory, framing, medium, recorder)
        return Node(self.fabric, port, self.clock, settings)

    def _attach(self, env: Env, host: Host, settings: Settings) -> tuple[Framing, Medium]:
        fabric, directory = self.fabric, self.directory
        if directory.plug and fabric.ethernet:
            interface = Interface(env, host, directory, directory.plug, settings.ethernet)
            return fabric.ethernet(interface, settings), interface
        framing = fabric.framing(host, directory, settings)
        if self.options.virtual:
            return framing, MemoryMedium(self._places, env, host.underlay, self.options.batch)
        where = host.underlay, fabric.udp_port, self.options.batch
        return framing, UdpMedium(env, directory, *where, settings.socket_buffer)


def power_off(node: Node) -> None:
    """From now on the node sends, hears and logs nothing."""
    node.driver.halt()
    node.env.observers.clear()
