"""Fault rules as users write them: one line, or a table with the same keys."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from msgspec.structs import asdict

from nodes.base.config import (
    at,
    choose,
    convert_arguments,
    fold,
    join,
    spelt,
    struct_fields,
    within,
)
from nodes.base.errors import InputError, unknown
from nodes.base.units import format_rate
from nodes.lab.faults.actions import ACTIONS
from nodes.lab.faults.rules import Fault, NetworkFault, NodeFault
from nodes.link.faults.spec import PacketFault
from nodes.link.network.topology import Topology


def _table_of(line: str) -> dict[str, Any]:
    action, *words = re.sub(r"\s*([=,])\s*", r"\1", line).split() or [""]
    if words and f"{action} {words[0]}".lower() in ACTIONS:
        action = f"{action} {words.pop(0)}".lower()
    table = {"action": action}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals:
            target = choose("action", action, ACTIONS).target
            subject = "packet" if target is PacketFault else "node"
            name, value = "probability" if word.endswith("%") else subject, word
        if name in table:
            link = "a link as A-B, and " if name == "node" else ""
            raise InputError(f"{name} is given twice; write {link}options as key=value")
        table[name] = value
    return table


def _line_of(table: Mapping[str, Any]) -> str:
    words = {
        fold(name): ",".join(map(str, value)) if isinstance(value, list) else str(value)
        for name, value in table.items()
    }
    first = [words.pop(name) for name in ("action", "packet", "node") if name in words]
    return " ".join([*first, *(f"{name}={value}" for name, value in words.items())])


def parse_fault(
    rule: object,
    key: str = "",
    names: Collection[str] | None = None,
    topology: Topology | None = None,
) -> Fault:
    """`names`, if given, are the only nodes that the rule may mention."""
    if isinstance(rule, Mapping):
        return _checked(_build(rule, _line_of(rule), key), key, names, topology)
    if not isinstance(rule, str):
        raise at(key, f"expected a rule such as 'drop cm.req nth=1', not {rule!r}")
    try:
        return _checked(_build(_table_of(rule), " ".join(rule.split()), ""), "", names, topology)
    except InputError as error:
        raise at(f"fault {rule!r}", error) from None


def placed(fault: Fault, names: Collection[str], topology: Topology | None) -> Fault:
    """Makes a rule the network's, if it names a link or a switch."""
    if topology is None or type(fault) is not NodeFault:
        return fault
    place = None if fault.node in names else topology.place_named(fault.node)
    if fault.node in topology.homes and not ACTIONS[fault.action].apply:
        place = fault.node, topology.homes[fault.node]  # it stands for its link
    return NetworkFault(**asdict(fault), place=place) if place else fault


def _build(given: Mapping[str, Any], text: str, key: str) -> Fault:
    if given.get("packet") == "socket":  # a table's way to write 'delay socket'
        given = {name: value for name, value in given.items() if name != "packet"}
        given["action"] = f"{given.get('action')} socket"
    action = next((value for name, value in given.items() if fold(name) == "action"), None)
    if action is None:
        raise at(key, f"'action' is missing (choices: {', '.join(ACTIONS)})")
    action = spelt("action", action, ACTIONS, key)
    kind = ACTIONS[action].target
    keys = {name: parameter for name, parameter in struct_fields(kind).items() if name != "text"}
    values = convert_arguments(given, keys, key)
    values["action"] = action
    fault: Fault = within(key, lambda: kind(**values, text=text))
    rows = {other: row.keys for other, row in ACTIONS.items() if row.target is kind}
    for name in values:
        takers = [other for other in rows if name in rows[other]]
        if takers and action not in takers:
            raise at(key, f"{name.rstrip('_')}= goes with {' or '.join(takers)}, not {action}")
    return fault


def _checked(
    fault: Fault, key: str, names: Collection[str] | None, topology: Topology | None
) -> Fault:
    fault = placed(fault, names or (), topology)
    if isinstance(fault, NetworkFault):
        within(key, _check_place, fault, topology)
        return fault
    row, over = ACTIONS[fault.action], getattr(fault, "over", None)
    if (over or (row.places and not row.apply)) and names is not None and not topology:
        raise at(key, f"{'over=' if over else fault.action} needs a [network] table")
    links = list(map(str, topology.links)) if topology else []
    if over and topology and len(topology.place_named(over) or ()) != 2:
        raise at(join(key, "over"), unknown("link", over, links))
    for field in ("from_", "to", "node"):
        name = getattr(fault, field, None)
        if names is not None and name is not None and name not in names:
            what, others = "node", []
            if topology and row.places:
                what = f"node or {row.places[0]}"
                others = links if "link" in row.places else list(topology.neighbours)
            raise at(join(key, field.rstrip("_")), unknown(what, name, [*names, *others]))
    if topology and row.places and not row.apply:  # before the lab has any node
        raise at(join(key, "node"), unknown("link", getattr(fault, "node", ""), links))
    return fault


def _check_place(fault: NetworkFault, topology: Topology | None) -> None:
    kind = "link" if len(fault.place) > 1 else "switch"
    if kind not in ACTIONS[fault.action].places:
        takers = ", ".join(action for action, row in ACTIONS.items() if kind in row.places)
        raise InputError(f"{fault.node} is a {kind}, which takes {takers}, and not {fault.action}")
    if not fault.triggered:
        raise InputError("a switch's restart needs at=TIME or on=PACKET, and no kill before it")
    for link in topology.links if topology and fault.rate else ():
        if {link.near, link.far} == {*fault.place} and fault.rate and fault.rate > link.rate:
            raise InputError(f"rate= is above the link's own {format_rate(link.rate)}")
