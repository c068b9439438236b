"""A scenario: nodes, their programs and settings, faults and expectations."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from nodes.base.config import at, convert, join, merge, within
from nodes.base.errors import InputError, unknown
from nodes.host.fabrics import Fabric, load_fabric
from nodes.host.settings import Settings
from nodes.kernel.command import Command, parse_command
from nodes.lab.faults.parse import parse_fault
from nodes.lab.faults.rules import Fault, NetworkFault, NodeFault
from nodes.lab.scenario.expectations import Expectation, check_expectation, check_measure
from nodes.lab.scenario.files import BUNDLED, find_scenario, override, read_document
from nodes.lab.scenario.loader import Program, load_hook, load_program, staying_in_place
from nodes.lab.scenario.measures import with_units
from nodes.lab.scenario.network import (
    check_network,
    check_settings,
    check_virtual,
    with_files_found,
)
from nodes.lab.scenario.schema import (
    FORMAT,
    MAX_NODES,
    Document,
    NodeTable,
    Options,
    as_list,
    lookup,
    settings_placed,
)
from nodes.link.network.topology import Topology

MAX_FAULTS = MAX_EXPECTATIONS = 1000
COMMAND_CAPTURE_LIMIT = 1 << 30
_TELLING_SNAPLEN = 128  # enough to tell a packet's kind, on every fabric
_EITHER = "give either 'program', for Python, or 'command', for anything else"
_NODE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")


@dataclass(frozen=True)
class NodeSpec:
    name: str
    load: Callable[[], Program] | None  # None for a command, and for a host with no program
    args: Mapping[str, Any] = field(default_factory=dict)
    settings: Settings = field(default_factory=Settings)
    start: int = 0
    daemon: bool = False
    load_hook: Callable[[], Callable[..., Any]] | None = None
    service: bool = False  # started for the user, by the fabric
    command: Command | None = None
    terminal: bool = False  # the command has ours, in place of files
    written_args: Mapping[str, Any] | None = None
    """For a user's file: each load defines its types anew, so `args` has to be converted again."""

    @property
    def names(self) -> list[str]:
        """The words in its arguments that may be the names of nodes."""
        words = self.command.names if self.command else _strings(self.args.values())
        return [word.partition("/")[0] for word in words]  # an adapter is ready with its host

    @property
    def is_adapter(self) -> bool:
        return "/" in self.name

    @property
    def adapters(self) -> list["NodeSpec"]:
        """Those after the first, each as a node that runs nothing."""
        last = 0 if self.is_adapter or self.service else self.settings.adapters
        names = (f"{self.name}/{number}" for number in range(2, last + 1))
        return [NodeSpec(name, None, {}, self.settings, load_hook=self.load_hook) for name in names]


@dataclass(frozen=True)
class Scenario:
    name: str
    options: Options
    fabric: Fabric
    nodes: dict[str, NodeSpec]
    faults: list[Fault]
    expectations: list[Expectation]
    document: dict[str, Any]  # what it was built from, overrides included
    base: Path  # that its file names are relative to

    @property
    def hosts(self) -> dict[str, NodeSpec]:
        """`nodes` also holds their further adapters."""
        return {name: node for name, node in self.nodes.items() if not node.is_adapter}

    @property
    def runs_python(self) -> bool:
        """As a program or a hook."""
        return any(not one.service and (one.load or one.load_hook) for one in self.nodes.values())

    def start_order(self) -> list[str]:
        """Services first, and each node after those that its arguments name."""
        order: dict[str, None] = {}
        waiting = [name for name in self.hosts if not self.nodes[name].service][::-1]
        order |= dict.fromkeys(name for name, node in self.nodes.items() if node.service)
        entered = set(order)
        while waiting:
            entered.add(name := waiting[-1])
            named = [other for other in self.nodes[name].names if other in self.nodes]
            if before := [other for other in named if other not in entered]:
                waiting.append(before[0])
            else:
                order[waiting.pop()] = None
        return list(order)


def _strings(values: Iterable[Any]) -> list[str]:
    flat = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [item for item in flat if isinstance(item, str)]


def load_scenario(
    name: str | Path, *, sets: Iterable[str] = (), faults: Iterable[str] = (), **options: Any
) -> Scenario:
    """Reads a bundled scenario or a file.

    `sets` are KEY=VALUE as for --set, `faults` are rules to add, and `options` replace top-level
    keys such as `virtual`, `seed` and `fabric`.
    """
    path = find_scenario(name)
    label = path.stem if path.parent == BUNDLED else str(path)
    document = within(label, read_document, path)
    document = override(document, sets, faults, options)
    return within(label, build_scenario, path.stem, document, path.parent.absolute())


def build_scenario(
    name: str, document: dict[str, Any], base: Path, closed: bool = True
) -> Scenario:
    """Checks a whole document. One that is not `closed` may name peers by IP address."""
    if isinstance(written := document.get("format"), int) and written > FORMAT:
        raise InputError(f"format: {written} needs a newer rdmalab; this one reads up to {FORMAT}")
    for key, limit in (("faults", MAX_FAULTS), ("expect", MAX_EXPECTATIONS)):
        if len(as_list(lookup(document, key))) > limit:
            raise at(key, f"the limit is {limit}")
    parsed: Document = convert(settings_placed(_network_applied(document)), Document)
    fabric = load_fabric(parsed.fabric)
    if parsed.ipv6 and not fabric.ipv6:
        raise at("ipv6", f"the {fabric.name} fabric has IPv4 addresses only")
    convert(parsed.settings, Settings, "settings")
    nodes: dict[str, NodeSpec] = {}
    with staying_in_place():
        added = [
            _add_nodes(nodes, given, table, parsed, base) for given, table in parsed.nodes.items()
        ]
    programs = [program for program in added if program]
    if not nodes:
        raise at("nodes", "a scenario needs at least one, as in [nodes.server]")
    if not any(node.load or node.command for node in nodes.values()):
        raise at(join("nodes", next(iter(nodes))), f"no node has anything to run; {_EITHER}")
    if closed:
        _add_services(nodes, fabric, parsed)
    nodes = {one.name: one for node in nodes.values() for one in (node, *node.adapters)}
    _check_names(nodes)
    if not closed and any(node.is_adapter for node in nodes.values()):
        raise at("adapters", "among real peers a node has one")
    if len(nodes) > MAX_NODES + len(fabric.services):
        raise at("adapters", f"the limit is {MAX_NODES} in all")
    topology = _check_network(parsed, fabric, nodes, closed)
    devices = [*nodes, *topology.neighbours] if topology else []
    faults = [
        parse_fault(rule, f"faults[{index}]", nodes if closed else None, topology)
        for index, rule in enumerate(as_list(parsed.faults), 1)
    ]
    _check_restarts(faults)
    _check_link_ups(faults)
    if fabric.name != "roce" and (
        rule := next((f for f in faults if f.action == "change-gids"), None)
    ):
        raise at(f"fault {rule.text!r}", f"it belongs to RoCE, and the fabric is {fabric.name}")
    _check_commands(nodes, parsed)
    events = [*fabric.events, *(event for program in programs for event in program.events or ())]
    known = all(program.events is not None for program in programs)
    expectations = [
        check_measure(expectation, f"expect[{index}]", devices)
        if expectation.measure
        else check_expectation(expectation, f"expect[{index}]", nodes, events, known, not closed)
        for index, expectation in enumerate(parsed.expect, 1)
    ]
    if not parsed.capture and any(expectation.packet for expectation in expectations):
        raise at("capture", "packets are counted in the capture, so it cannot be off")
    if 0 < parsed.snaplen < _TELLING_SNAPLEN and any(one.packet for one in expectations):
        raise at("snaplen", f"packets are counted by their kind, which needs {_TELLING_SNAPLEN}")
    given = {key: getattr(parsed, key) for key in Options.__struct_fields__}
    given["commands"] = commands = parsed.commands or any(n.command for n in nodes.values())
    if parsed.capture_limit is None:  # a command may run for as long as it likes
        given["capture_limit"] = COMMAND_CAPTURE_LIMIT if commands else 0
    options = Options(**given)
    return Scenario(name, options, fabric, nodes, faults, expectations, document, base)


def _network_applied(document: dict[str, Any]) -> dict[str, Any]:
    """A network implies virtual time, and its expectations have bounds with units."""
    if lookup(document, "network") is not None:
        document = merge({"virtual": True}, document)
    if (written := lookup(document, "expect")) is None:
        return document
    tables = [with_units(table, f"expect[{n}]") for n, table in enumerate(as_list(written), 1)]
    return merge(document, {"expect": tables})


def _check_network(
    document: Document, fabric: Fabric, nodes: dict[str, NodeSpec], closed: bool
) -> Topology | None:
    for own in {id(node.settings): node.settings for node in nodes.values()}.values():
        check_settings(own, document.network, fabric)
    if document.network is None:
        return None
    check_virtual(document.virtual and closed)
    settings = {name: node.settings for name, node in nodes.items()}
    return check_network(document.network, fabric, document.ipv6, settings).topology


def _add_nodes(
    nodes: dict[str, NodeSpec], name: str, raw: dict[str, Any], document: Document, base: Path
) -> Program | None:
    """Gives their program, if they run one."""
    key = join("nodes", name)
    if "/" in name:
        within(key, check_node_name, name)
    table: NodeTable = convert(settings_placed(raw), NodeTable, key)
    settings = convert(merge(document.settings, table.settings), Settings, join(key, "settings"))
    settings, hook = with_files_found(settings, base), table.hook
    common = NodeSpec(name, None, {}, settings, table.start, table.daemon)
    program: Program | None = None
    if table.program is not None and table.command is not None:
        raise at(key, _EITHER)
    if table.program is not None:
        program, common = _with_program(common, table.program, table, key, base)
    elif table.command is not None:
        common = replace(common, command=_command(table, key, base))
    elif table.args or table.env or table.cwd or table.ready is not None:
        raise at(key, _EITHER)
    if hook is not None:
        within(join(key, "hook"), load_hook, hook, base)
        common = replace(common, load_hook=lambda: load_hook(hook, base))
    names = [name] if table.copies is None else [f"{name}{n + 1}" for n in range(table.copies)]
    for copy in names:
        if copy in nodes or len(nodes) == MAX_NODES:
            why = f"{copy} is named twice" if copy in nodes else f"the limit is {MAX_NODES} nodes"
            raise at(key, why)
        nodes[copy] = replace(common, name=copy)
    return program


def _with_program(
    spec: NodeSpec, name: str, table: NodeTable, key: str, base: Path
) -> tuple[Program, NodeSpec]:
    if table.env or table.cwd or table.ready is not None:
        raise at(key, "env, cwd and ready go with a command, and not with a program")
    program = within(join(key, "program"), load_program, name, base)
    return program, replace(
        spec,
        load=lambda: program if program.bundled else load_program(name, base),
        args=program.arguments(table.args, join(key, "args")),
        written_args=None if program.bundled else table.args,
    )


def _command(table: NodeTable, key: str, base: Path) -> Command:
    if table.args:
        raise at(join(key, "args"), "a command's arguments are part of the command")
    cwd = (Path.cwd() if base == BUNDLED else base) / (table.cwd or "")
    given = table.command or ()
    command = within(join(key, "command"), parse_command, given, table.env, cwd, table.ready)
    within(join(key, "command"), command.executable)
    return command


def _check_commands(nodes: dict[str, NodeSpec], document: Document) -> None:
    for name, node in nodes.items():
        if node.command and document.ipv6:
            raise at("ipv6", "commands need loopback addresses, and IPv6 has only one")
        if node.command:
            within(f"nodes.{name}.command", node.command.check_names, nodes)
    for index, expectation in enumerate(document.expect, 1):
        node_spec = nodes.get(expectation.node or "")
        if expectation.of_command and node_spec and not node_spec.command:
            raise at(f"expect[{index}]", f"{node_spec.name} runs no command; use outcome or event")


def _add_services(nodes: dict[str, NodeSpec], fabric: Fabric, document: Document) -> None:
    settings = convert(document.settings, Settings)
    for name, main in fabric.services.items():
        if name in nodes:
            raise at(join("nodes", name), f"the {fabric.name} fabric starts a node of this name")
        nodes[name] = service_spec(name, main, settings)


def service_spec(name: str, main: Callable[..., Any], settings: Settings) -> NodeSpec:
    return NodeSpec(name, lambda: Program(name, main), settings=settings, daemon=True, service=True)


def check_node_name(name: str, taken: Iterable[str] = ()) -> None:
    """Each node's capture is a file of its name, beside trace.pcapng."""
    if not (isinstance(name, str) and _NODE_NAME.fullmatch(name)):
        raise InputError(f"{name!r} is no node name: use up to 64 letters, digits, - and _")
    if name.lower() == "trace" or name.lower() in taken:
        raise InputError(f"{name}.pcapng is another capture's name; choose another")


def _check_names(nodes: dict[str, NodeSpec]) -> None:
    taken: set[str] = set()
    for name, node in nodes.items():
        if not node.is_adapter:
            within(join("nodes", name), check_node_name, name, taken)
        taken.add(name.lower())
        peer = node.args.get("connect")
        if isinstance(peer, str) and peer not in nodes and not _is_address(peer):
            raise at(f"nodes.{name}.args.connect", unknown("node or IP address", peer, nodes))


def _is_address(text: str) -> bool:
    try:
        ip_address(text)
    except ValueError:
        return False
    return True


def _check_link_ups(faults: list[Fault]) -> None:
    """`link-down a` is the node's to end, and `link-down a-leaf1` the network's."""
    downs = [f for f in faults if isinstance(f, NodeFault) and f.action == "link-down"]
    for up in (f for f in faults if isinstance(f, NodeFault) and f.action == "link-up"):
        related = [down for down in downs if _ends(down) <= _ends(up) or _ends(up) <= _ends(down)]
        if related and all(_ends(down) != _ends(up) for down in related):
            why = f"to end '{related[0].text}', name the link as that does: {related[0].node}"
            raise at(f"fault {up.text!r}", why)


def _ends(fault: NodeFault) -> set[str]:
    return set(fault.place if isinstance(fault, NetworkFault) else [fault.node])


def _check_restarts(faults: list[Fault]) -> None:
    node_faults = [fault for fault in faults if isinstance(fault, NodeFault)]
    killed = {fault.node for fault in node_faults if fault.action == "kill"}
    for fault in node_faults:
        if not fault.triggered and fault.node not in killed:
            why = f"no rule kills {fault.node}; add one, or give at= or on="
            raise at(f"fault {fault.text!r}", why)
