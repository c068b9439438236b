"""The keys that a scenario's file may have, and the ways in which they may be written."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from nodes.base.config import fold, merge
from nodes.base.errors import InputError
from nodes.base.timers import MS, SECOND
from nodes.base.units import Duration, Size, parse_size
from nodes.host.fabrics import FabricName
from nodes.host.settings import Settings
from nodes.lab.scenario.expectations import Expectation
from nodes.link.network.spec import NetworkSpec

FORMAT = 1
MAX_NODES = 4096
_SHORTEST_SNAPLEN, _LONGEST_SNAPLEN = 64, 1 << 18


def _parse_snaplen(value: object) -> int:
    snaplen = parse_size(value)
    if snaplen and not _SHORTEST_SNAPLEN <= snaplen <= _LONGEST_SNAPLEN:
        raise InputError(
            f"{value!r} is not from {_SHORTEST_SNAPLEN} to {_LONGEST_SNAPLEN:,}, or 0 for whole "
            "packets; 256 keeps every header"
        )
    return snaplen


class NodeTable(Struct, kw_only=True):
    program: str | None = None
    command: str | list[str] | None = None
    env: dict[str, str] = {}
    cwd: Path | None = None
    ready: str | None = None
    args: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    start: Duration = 0
    daemon: bool = False
    hook: str | None = None
    copies: Annotated[int, Meta(ge=1, le=MAX_NODES)] | None = None


class Options(Struct, frozen=True, kw_only=True):
    """The top-level keys that a scenario shares with a lab."""

    format: Literal[1] = 1
    description: str = ""
    fabric: FabricName = "roce"
    virtual: bool = False
    seed: Annotated[int, Meta(ge=0, le=(1 << 63) - 1)] = 1
    time_limit: Annotated[Duration, Meta(ge=1)] = 3600 * SECOND
    grace: Duration = 2 * SECOND  # for the other programs, once one has failed
    hang_limit: Annotated[Duration, Meta(ge=250 * MS)] = 10 * SECOND  # by the wall, in both clocks
    ipv6: bool = False
    commands: bool = False  # gives the nodes loopback addresses; a node with a command implies it
    capture: bool | Literal["all", "trace"] = True  # "trace" writes no file for each node
    snaplen: Annotated[int, _parse_snaplen] = 0  # 0 keeps packets whole
    capture_limit: Size | None = None  # of each file; 0 for none, None for the default
    batch: bool = True
    codec: Literal["fast", "scapy"] = "fast"
    network: NetworkSpec | None = None


class Document(Options, frozen=True, kw_only=True):
    settings: dict[str, Any] = {}
    nodes: dict[str, dict[str, Any]]
    faults: Any = ()
    expect: list[Expectation] = []


def lookup(table: Mapping[str, Any], name: str) -> Any:
    return next((value for key, value in table.items() if fold(key) == name), None)


def settings_placed(table: Mapping[str, Any]) -> dict[str, Any]:
    """A setting may stand beside the `settings` table too, as in cm.response_timeout = 14."""
    loose = {key: value for key, value in table.items() if fold(key) in Settings.__struct_fields__}
    rest = {key: value for key, value in table.items() if key not in loose}
    return _migrated(merge({"settings": loose}, rest) if loose else rest)


def _migrated(table: dict[str, Any]) -> dict[str, Any]:
    """Format 1 once had adapter.provider. Commands now always use rxe."""
    settings = table.get("settings")
    adapter = settings.get("adapter") if isinstance(settings, dict) else None
    if isinstance(adapter, dict) and adapter.get("provider") in ("rxe", "hfi1"):
        kept = {key: value for key, value in adapter.items() if key != "provider"}
        return {**table, "settings": {**table["settings"], "adapter": kept}}
    return table


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
