"""Checks a `[network]` table against the rest of a scenario or a lab."""

from collections.abc import Mapping
from functools import partial
from ipaddress import IPv4Address
from pathlib import Path

from msgspec.structs import replace

from nodes.base.config import at, within
from nodes.base.env import Env
from nodes.base.timers import US
from nodes.host.fabrics import Fabric
from nodes.host.settings import Settings
from nodes.lab.scenario.files import BUNDLED
from nodes.lab.scenario.loader import load_function
from nodes.link.congestion.control import ControlFactory
from nodes.link.congestion.dcqcn import Dcqcn
from nodes.link.congestion.timely import Timely
from nodes.link.congestion.users import UsersControl, check_class
from nodes.link.directory import Host
from nodes.link.network.link_layer import link_layer
from nodes.link.network.spec import NetworkSpec
from nodes.link.network.timed import TimedNetwork

_SPRAY_WINDOW = 20 * US


def mtu_of(fabric: Fabric, settings: Settings) -> int:
    return settings.iwarp.mtu if fabric.name == "iwarp" else settings.mtu


def check_virtual(virtual: bool) -> None:
    if not virtual:
        raise at("network", "a timed network runs only in virtual time, among a lab's own nodes")


def check_fabric(spec: NetworkSpec, fabric: Fabric) -> None:
    if spec.marking and fabric.name != "roce":
        why = f"only RoCE's packets are marked, and the fabric is {fabric.name}; set it to false"
        raise at("network.ecn", why)


def check_settings(settings: Settings, spec: NetworkSpec | None, fabric: Fabric) -> None:
    if (control := settings.congestion) != "none":
        name = control.__name__ if isinstance(control, type) else Path(control).name
        if fabric.name != "roce":
            raise at("congestion", f"{name} belongs to RoCE, and the fabric is {fabric.name}")
        if spec is None:
            raise at("congestion", f"{name} needs a link with a rate; add a [network] table")
        within("congestion", congestion_control, settings, Env("", lambda: 0))
    if settings.adapter.gids and fabric.name != "roce":
        raise at("adapter.gids", f"it belongs to RoCE, and the fabric is {fabric.name}")
    if (method := settings.retransmission) != "go-back-n" and fabric.name == "iwarp":
        raise at("retransmission", f"{method} belongs to RC, and on iwarp TCP retransmits")


def with_files_found(settings: Settings, base: Path) -> Settings:
    """A scenario names a user's congestion control from its own folder."""
    name = settings.congestion
    if isinstance(name, str) and ".py" in name:
        folder = Path.cwd() if base == BUNDLED else base
        return replace(settings, congestion=str(folder / Path(name).expanduser()))
    return settings


def for_network(settings: Settings, spec: NetworkSpec) -> Settings:
    """Sprayed packets overtake each other all the time, so that alone shows no loss."""
    selective = settings.selective_repeat
    if spec.routing == "spray" and selective.reorder_window is None:
        return replace(settings, selective_repeat=replace(selective, reorder_window=_SPRAY_WINDOW))
    return settings


def congestion_control(settings: Settings, env: Env) -> ControlFactory | None:
    kind = settings.congestion
    if kind == "none":
        return None
    if kind == "dcqcn":
        return partial(Dcqcn, settings.dcqcn)
    if kind == "timely":
        return partial(Timely, settings.timely)
    if isinstance(kind, str):
        _, kind = load_function(kind, Path.cwd(), "Control", "class")
    check_class(kind, settings.congestion_args)
    return partial(UsersControl, kind, settings.congestion_args, env.timers.fail)


def check_network(
    spec: NetworkSpec, fabric: Fabric, ipv6: bool, nodes: Mapping[str, Settings]
) -> TimedNetwork:
    """Builds the network once, so that a bad one is refused before anything runs."""
    check_fabric(spec, fabric)
    network = TimedNetwork(spec, link_layer(fabric.name, ipv6), Env("network", lambda: 0))
    network.topology.check_names(nodes)
    for index, (name, settings) in enumerate(nodes.items(), 1):
        host = Host(name, address := str(IPv4Address(index)), address)
        network.add(host, mtu_of(fabric, settings), name in fabric.services)
    network.check_buffers()
    return network
