"""Fault rules as users write them: one line, or a table with the same keys."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from nodes.base.config import (
    at,
    choose,
    convert_arguments,
    fold,
    join,
    struct_fields,
    within,
)
from nodes.base.errors import InputError, unknown
from nodes.lab.faults.actions import ACTIONS
from nodes.lab.faults.rules import Fault
from nodes.link.faults.spec import PacketFault


def _table_of(line: str) -> dict[str, Any]:
    action, *words = re.sub(r"\s*([=,])\s*", r"\1", line).split() or [""]
    table = {"action": action}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals:
            target = choose("action", action, ACTIONS).target
            subject = "packet" if target is PacketFault else "node"
            name, value = "probability" if word.endswith("%") else subject, word
        if name in table:
            raise InputError(f"{name} is given twice; write options as key=value")
        table[name] = value
    return table


def _line_of(table: Mapping[str, Any]) -> str:
    words = {
        fold(name): ",".join(map(str, value)) if isinstance(value, list) else str(value)
        for name, value in table.items()
    }
    first = [words.pop(name) for name in ("action", "packet", "node") if name in words]
    return " ".join([*first, *(f"{name}={value}" for name, value in words.items())])


def parse_fault(rule: object, key: str = "", names: Collection[str] | None = None) -> Fault:
    """`names`, if given, are the only nodes that the rule may mention."""
    if isinstance(rule, Mapping):
        return _build(rule, _line_of(rule), key, names)
    if not isinstance(rule, str):
        raise at(key, f"expected a rule such as 'drop cm.req nth=1', not {rule!r}")
    try:
        return _build(_table_of(rule), " ".join(rule.split()), "", names)
    except InputError as error:
        raise at(f"fault {rule!r}", error) from None


def _build(given: Mapping[str, Any], text: str, key: str, names: Collection[str] | None) -> Fault:
    action = next((value for name, value in given.items() if fold(name) == "action"), None)
    if action is None:
        raise at(key, f"'action' is missing (choices: {', '.join(ACTIONS)})")
    action = within(key, lambda: choose("action", action, {name: name for name in ACTIONS}))
    kind = ACTIONS[action].target
    keys = {name: parameter for name, parameter in struct_fields(kind).items() if name != "text"}
    values = convert_arguments(given, keys, key) | {"action": action}
    fault: Fault = within(key, lambda: kind(**values, text=text))
    rows = {other: row.keys for other, row in ACTIONS.items() if row.target is kind}
    for name in values:
        takers = [other for other in rows if name in rows[other]]
        if takers and action not in takers:
            raise at(key, f"{name.rstrip('_')}= goes with {' or '.join(takers)}, not {action}")
    for field in ("from_", "to", "node"):
        node = getattr(fault, field, None)
        if names is not None and node is not None and node not in names:
            raise at(join(key, field.rstrip("_")), unknown("node", node, names))
    return fault
