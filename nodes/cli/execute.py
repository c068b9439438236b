"""What `run`, `node` and `exec` do once they have a scenario."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import typer

from nodes.base.config import convert, within
from nodes.base.env import Event
from nodes.base.errors import InputError, on_os_error, printable
from nodes.base.units import parse_probability
from nodes.cli import report
from nodes.cli.streams import reserve_stdout
from nodes.host.node import Node
from nodes.lab.results import live
from nodes.lab.results.out_dir import Busy
from nodes.lab.results.recording import TRACE, Recording, encode_json
from nodes.lab.scenario.model import Scenario
from nodes.lab.scenario.run import Run, RunHooks, run_scenario
from nodes.lab.scenario.schema import Options
from nodes.link.directory import Directory
from nodes.link.faults.spec import loss_rule

T = TypeVar("T")
DEFAULT_OUT = Path("rdmalab-out")


@dataclass(frozen=True)
class Presentation:
    out: Path | None
    as_json: bool
    html: Path | None
    live: str | None
    wireshark: bool


def loss_rules(loss: str | None) -> list[str]:
    return [] if loss is None else [loss_rule(within("--loss", parse_probability, loss))]


def flag_options(
    seed: int | None,
    fabric: str | None,
    codec: str | None,
    no_batch: bool,
    no_capture: bool,
    capture: str | None = None,
    snaplen: str | None = None,
) -> dict[str, Any]:
    """Checked here, so that a complaint names the flag rather than the scenario."""
    flags = {"seed": seed, "fabric": fabric, "codec": codec, "capture": capture, "snaplen": snaplen}
    if no_capture and capture is not None:
        raise InputError("--capture and --no-capture contradict each other")
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        convert(given, Options)
    except InputError as error:
        raise InputError(f"--{error}") from None
    return given | {
        name: False for name, off in (("batch", no_batch), ("capture", no_capture)) if off
    }


def execute(scenario: Scenario, how: Presentation, directory: Directory | None = None) -> None:
    if how.as_json and how.live == "-":
        raise InputError("--json and --live - both want standard output")
    needs_capture = how.live or how.wireshark or (how.html and not scenario.options.network)
    if needs_capture and not scenario.options.capture:
        raise InputError("--live, --wireshark and --html need the capture")
    if how.live == "-" and sys.stdout.isatty():
        raise InputError("--live - writes a capture; pipe it, as in: | wireshark -k -i -")
    # Whatever can be refused is refused before the last run's files are replaced.
    viewer = live.find_wireshark() if how.wireshark else None
    if how.html:
        check_output("--html", how.html, how.out)
    reserved = reserve_stdout() if how.as_json or how.live == "-" else None
    pipes = []
    if how.live:
        pipes.append(reserved.buffer if reserved and how.live == "-" else live.open_fifo(how.live))
    command = next((spec.name for spec in scenario.nodes.values() if spec.terminal), None)
    narrated = directory is not None and not command
    with ExitStack() as stack:

        def began(recording: Recording) -> None:
            if viewer:
                pipes.append(live.start_wireshark(viewer))
            for pipe in pipes:
                follower = live.Follower(recording.open_capture(TRACE), pipe)
                follower.start()
                stack.callback(follower.finish)
            if not (how.as_json or command):
                show_lines(report.heading(scenario, directory))

        hooks = RunHooks(signals=True, began=began, directory=directory)
        hooks = replace(hooks, observers=[_narrate]) if narrated else hooks
        run = in_free_folder(how.out, scenario.name, lambda out: run_scenario(scenario, out, hooks))
        if command and not run.result.bad_input:
            reserve_stdout()  # until now it belonged to the command
            show_lines("", report.heading(scenario, directory).rstrip())
        if not how.as_json and not run.result.bad_input:
            show_lines(*report.summary(scenario, run, narrated))
        if how.html:
            _write_page(run, how.html)
        if reserved and how.as_json:  # last, since an error would print an object of its own
            print(encode_json(run.result).decode(), file=reserved, flush=True)
    if run.result.bad_input:
        print(f"rdmalab: {printable(run.result.bad_input)}", file=sys.stderr)
    status = run.result.nodes[command].exit if command in run.result.nodes else None
    raise typer.Exit(status or run.result.exit_status)


def in_free_folder(out: Path | None, name: str, use: Callable[[Path], T]) -> T:
    """Without --out, a run takes the next name if another holds the usual one."""
    folder, numbers = out or DEFAULT_OUT / name, count(2)
    while True:
        try:
            return use(folder)
        except Busy:  # as when a server and a client are started from one directory
            if out:
                raise
            folder = DEFAULT_OUT / f"{name}-{next(numbers)}"


def show_lines(*lines: str) -> None:
    print(printable("\n".join(lines)), flush=True)


def _narrate(node: Node) -> None:
    """A lone node may run for long, so it shows its events as they come."""
    narrator, flushed = report.Narrator(), False

    def show(event: Event) -> None:
        nonlocal flushed
        flush = event.get("name") == "WR_FLUSH_ERR"
        if (text := narrator.tell(event)) and not (flush and flushed):
            show_lines(report.timed(event, text))
            flushed = flush

    node.env.observers.append(show)


def check_output(flag: str, path: Path, out: Path | None = None) -> None:
    """For --html, --csv and --junit. The directory `out` is about to be made."""
    suffix = "xml" if flag == "--junit" else flag.lstrip("-")
    if path.suffix in (".pcapng", ".json", ".jsonl", ".toml", ".py"):
        raise InputError(f"{flag}: {path} would be overwritten; name it FILE.{suffix}")
    if path.is_dir():
        raise InputError(f"{flag}: cannot write {path}: it is a directory")
    if path.parent != out and not path.parent.is_dir():
        raise InputError(f"{flag}: cannot write {path}: there is no directory {path.parent}")


def _write_page(run: Run, page: Path) -> None:
    from nodes.lab.results.page import write_run_page

    with on_os_error(f"--html: cannot write {page}"):
        write_run_page(run.result, run.trace, page)
