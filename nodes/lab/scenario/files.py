"""Reads scenario files as people save them, and applies --set and other flags to what they say."""

import codecs
import re
import shlex
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nodes.base.config import at, fold, merge
from nodes.base.errors import InputError, missing_file, on_os_error, unknown
from nodes.host.settings import Settings
from nodes.lab.scenario.schema import Document, as_list, lookup, settings_placed

BUNDLED = Path(__file__).parent / "bundled"
MAX_FILE_SIZE = 4 << 20

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CAPTURE_SUFFIXES = {".pcap", ".pcapng", ".cap", ".erf"}
_FENCED = re.compile(r"(\s*)```\w*[ \t]*(\n.*)```\s*", re.DOTALL)
_AS_TYPED = str.maketrans("\u00a0\u201c\u201d\u2018\u2019", " \"\"''")


def bundled_scenarios() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUNDLED.glob("*.toml"), key=lambda path: path.stem)}


def find_scenario(name: str | Path) -> Path:
    """A file, or else a bundled name."""
    path, bundled = Path(name).expanduser(), bundled_scenarios()
    with on_os_error(f"cannot read {name}"):
        if path.exists() and not path.is_dir():
            return path
    if found := bundled.get(str(name).lower().replace("_", "-")):
        return found
    if path.is_dir():
        raise InputError(f"{name} is a directory, not a scenario")
    if path.suffix or len(path.parts) > 1:
        raise missing_file(path)
    raise unknown("scenario", str(name), bundled)


def read_document(path: Path) -> dict[str, Any]:
    with on_os_error("cannot read it"), path.open("rb") as file:
        raw = file.read(MAX_FILE_SIZE + 1)
    if _is_capture(path, raw):
        raise InputError(
            f"it is a capture, not a scenario; try: rdmalab explain {shlex.quote(str(path))}"
        )
    if len(raw) > MAX_FILE_SIZE:
        raise InputError(f"it is larger than the limit of {MAX_FILE_SIZE >> 20} MiB")
    text = _decode(raw).replace("\r\n", "\n").replace("\r", "\n")
    if fenced := _FENCED.fullmatch(text):  # copied from Markdown; the lines keep their numbers
        text = fenced[1] + fenced[2]
    try:
        try:
            return tomllib.loads(text)
        except tomllib.TOMLDecodeError:
            # Pasted from a page or a word processor, with its spaces and quotes.
            return tomllib.loads(text.translate(_AS_TYPED))
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid TOML: {error}") from None


def _is_capture(path: Path, raw: bytes) -> bool:
    """By its first bytes, or by its name, since it may be compressed or in ERF."""
    from wire.capture import pcap, pcapng

    named = not _CAPTURE_SUFFIXES.isdisjoint(suffix.lower() for suffix in path.suffixes)
    return raw[:4] in (*pcap.MAGICS, pcapng.MAGIC) or (named and path.suffix != ".toml")


def _decode(raw: bytes) -> str:
    encoding = next((name for bom, name in _BOMS if raw.startswith(bom)), "utf-8-sig")
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def parse_value(text: str) -> Any:
    """A TOML value if it is one, so that 100 is a number; otherwise the text as it stands."""
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text
    return value if isinstance(value, str | int | float | list | dict) else text


def parse_assignment(assignment: str) -> dict[str, Any]:
    """`a.b=1` as nested tables."""
    key, equals, text = assignment.partition("=")
    names = key.strip().split(".")
    if not equals or not all(names):
        raise InputError(
            f"--set {assignment!r}: expected KEY=VALUE, as in nodes.client.args.count=100"
        )
    table: dict[str, Any] = {names.pop(): parse_value(text.strip())}
    while names:
        table = {names.pop(): table}
    return table


def override(
    document: Mapping[str, Any],
    sets: Iterable[str],
    faults: Iterable[str],
    options: Mapping[str, Any],
) -> dict[str, Any]:
    changed = merge(document, {name: value for name, value in options.items() if value is not None})
    for assignment in sets:
        changed = merge(changed, _change(assignment, lookup(changed, "nodes")))
    if added := list(faults):
        changed = merge(changed, {"faults": [*as_list(lookup(changed, "faults") or []), *added]})
    return changed


def _change(assignment: str, nodes: Any) -> dict[str, Any]:
    """What one --set lays over a document with these nodes."""
    change = settings_placed(parse_assignment(assignment))
    ((key, value),) = change.items()
    if fold(key) not in Document.__struct_fields__:
        why = unknown("key", key, (*Document.__struct_fields__, *Settings.__struct_fields__))
        raise at(f"--set {assignment}", f"{why} A program's arguments are under nodes.NAME.args")
    if fold(key) == "nodes" and isinstance(nodes, dict) and isinstance(value, dict):
        for name, table in value.items():
            if name not in nodes and not (
                isinstance(table, dict) and {"program", "command"} & set(table)
            ):
                raise at(f"--set {assignment}", unknown("node", name, nodes))
            if isinstance(table, dict):
                # On a command line, a file's name is relative to the working directory.
                files = {
                    k: v for k, v in table.items() if k in ("program", "hook") and ".py" in str(v)
                }
                found = {k: str(Path(str(v)).expanduser().absolute()) for k, v in files.items()}
                value[name] = settings_placed(table | found)
    return change
