"""Keeps an exploration's failures as scenario files, each with its capture and its page."""

import os
import shlex
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from nodes.base.config import fold
from nodes.base.errors import on_os_error
from nodes.lab.explore.folders import with_moved_commands
from nodes.lab.explore.output.junit import junit
from nodes.lab.explore.output.pages import INDEX, write_failure_page, write_index
from nodes.lab.explore.plan import Plan
from nodes.lab.explore.report import Exploration, Failure
from nodes.lab.explore.search import MOST_GROUPS, scenario_for_breaks
from nodes.lab.explore.trial import attempt
from nodes.lab.explore.workers import WorkerDied, spread
from nodes.lab.results.out_dir import MANIFEST, claim
from nodes.lab.results.recording import TRACE, encode_json
from nodes.lab.scenario.files import BUNDLED, override
from nodes.lab.scenario.model import Scenario, load_scenario
from nodes.lab.scenario.schema import lookup

REPORT = "explore.json"
_NAMES = [f"failure-{number}" for number in range(1, MOST_GROUPS + 1)]
_AUDITED = ("data", "completion", "leak", "crash")  # which a plain run does not report


@contextmanager
def claim_directory(out: Path) -> Iterator[Path]:
    """Holds `out`, and clears away what an earlier exploration left there unchanged."""
    own = (f"{name}.{suffix}" for name in _NAMES for suffix in ("toml", "html"))
    with claim(out, [REPORT, INDEX, *own]):
        for folder in (out / name for name in _NAMES):
            if (folder / MANIFEST).exists():
                with claim(folder, []):
                    (folder / MANIFEST).unlink()
                with suppress(OSError):
                    folder.rmdir()
        yield out


def save(scenario: Scenario, found: Exploration, out: Path) -> None:
    save_report(scenario, found, out)
    add_captures(scenario, found, out)


def save_report(scenario: Scenario, found: Exploration, out: Path) -> None:
    """Writes the report and each failure's scenario, and fills in `scenario` and `replay`."""
    with on_os_error(f"cannot write to {out}"):
        if found.breaks:
            scenario = scenario_for_breaks(scenario)
        for name, failure in zip(_NAMES, found.failures, strict=False):
            _save_failure(scenario, failure, out / f"{name}.toml")
        _write_report(found, out)


def save_junit(found: Exploration, path: Path | None) -> None:
    if path:
        with on_os_error(f"cannot write to {path}"):
            path.write_bytes(junit(found))


def add_captures(
    scenario: Scenario, found: Exploration, out: Path, executor: Executor | None = None
) -> None:
    """Runs each saved file, and fills in `capture` and `repeats`. A signal skips the rest."""
    saved = {failure.scenario: failure for failure in found.failures if failure.scenario}
    with on_os_error(f"cannot write to {out}"):
        with suppress(KeyboardInterrupt, WorkerDied):
            for path, repeats in spread(executor, _replay, scenario, saved):
                saved[path].capture = str(Path(path).with_suffix("") / TRACE)
                saved[path].repeats = repeats
        _write_report(found, out)


def _replay(_: Scenario, path: str) -> tuple[str, bool]:
    saved, folder = load_scenario(path), Path(path).with_suffix("").absolute()
    repeats = bool(attempt(saved, Plan(saved.options.seed), out=folder).violations)
    write_failure_page(folder)
    return path, repeats


def _write_report(found: Exploration, out: Path) -> None:
    (out / REPORT).write_bytes(msgspec.json.format(encode_json(found)) + b"\n")
    write_index(found, out)


def _save_failure(scenario: Scenario, failure: Failure, path: Path) -> None:
    options = {
        "description": f"{scenario.name}, {failure.kind}: {failure.text.splitlines()[0]}",
        "virtual": True,
        "capture": True,
        "fabric": scenario.fabric.name,
        "seed": failure.seed,
        "time_limit": failure.time_limit_ns and f"{failure.time_limit_ns}ns",
    }
    from_file = partial(os.path.relpath, start=path.parent.resolve())
    document = with_moved_commands(scenario, from_file)
    document = override(document, (), failure.faults, options)
    _move_files(document, scenario.base, path.parent)
    path.write_text(tomli_w.dumps(document), encoding="utf-8", errors="replace")
    command = ["explore", "--depth", "0"] if failure.kind in _AUDITED else ["run"]
    failure.scenario = str(path)
    name = f"./{path}" if str(path).startswith("-") else str(path)  # or it is taken for a flag
    failure.replay = shlex.join(["rdmalab", *command, name])


def _move_files(document: dict[str, Any], old: Path, new: Path) -> None:
    """Programs, hooks and congestion controls are named from the scenario's own directory."""
    tables = [document, *lookup(document, "nodes").values()]
    tables += [settings for table in tables if (settings := lookup(table, "settings"))]
    for table in tables:
        for key, name in table.items():
            if fold(key) in ("program", "hook", "congestion") and ".py" in name:
                file, colon, function = name.rpartition(":") if ".py:" in name else (name, "", "")
                folder = Path.cwd() if old == BUNDLED and fold(key) == "congestion" else old
                whole = (folder / Path(file).expanduser()).resolve()
                moved = whole if old == BUNDLED else os.path.relpath(whole, new.resolve())
                table[key] = f"{moved}{colon}{function}"
