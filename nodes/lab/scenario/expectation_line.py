"""An expectation on one line, as `--expect` takes it and as a report shows it."""

import shlex
from typing import Any

from nodes.base.config import fold, within
from nodes.base.errors import InputError, unknown
from nodes.lab.scenario.expectations import Expectation
from nodes.lab.scenario.files import parse_value
from nodes.link.faults.spec import parse_pattern

_KEYS = {name.rstrip("_") for name in Expectation.__struct_fields__} - {"where"}
_TEXT_KEYS = ("node", "event", "packet", "from", "to", "counter", "outcome")


def expectation_table(line: str, node: str) -> dict[str, Any]:
    """`KIND_OR_EVENT KEY=VALUE ...` as an [[expect]] table. Other keys are fields of the event.

    An outcome is that of `node`, unless the line names another.
    """
    table = within(f"--expect {line!r}", _table, line)
    return {"node": node} | table if "outcome" in table else table


def _table(line: str) -> dict[str, Any]:
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise InputError(str(error).lower()) from None
    if not words:
        raise InputError("expected a line such as 'cm.req count=2'")
    table: dict[str, Any] = {}
    if "=" not in words[0]:
        subject = words.pop(0)
        table["packet" if _is_packet_kind(subject) else "event"] = subject
    for word in words:
        key, equals, text = word.partition("=")
        if not (key and equals and text):
            raise InputError(f"expected KEY=VALUE, not {word!r}")
        if fold(key) in _KEYS:
            place, key = table, fold(key)
        else:
            place, key = table.setdefault("where", {}), key.removeprefix("where.")
        if key in place:
            raise InputError(f"{key} is given twice")
        place[key] = text if place is table and key in _TEXT_KEYS else parse_value(text)
    if "where" in table and not {"event", "status"} & set(table):
        raise unknown("key", next(iter(table["where"])), sorted(_KEYS))
    return table


def _is_packet_kind(word: str) -> bool:
    try:
        parse_pattern(word)
    except InputError:
        if "." in word:  # no event of ours has a dot, so this is a misspelt kind
            raise
        return False
    return True
