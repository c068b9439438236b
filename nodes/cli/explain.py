"""`rdmalab explain`. The analysis loads scapy, so it is imported only once the command runs."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import datetime
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated

import typer

from nodes.base.errors import InputError, on_os_error
from nodes.base.scratch import scratch_folder
from nodes.base.units import parse_seconds

if TYPE_CHECKING:
    from wire.analysis.explanation import Selection
    from wire.analysis.report import Report

_STDIN = "-"
_MAX_QP = 0xFFFFFF
_MAX_WIDTH = 110
_TIME = "seconds from the first frame (1.5, 250ms), or a date and time in ISO form"
_STYLES = {
    "error": "bold red",
    "warning": "bold yellow",
    "info": "bold cyan",
    "heading": "bold",
    "aside": "dim",
}


def explain(
    captures: Annotated[
        list[str],
        typer.Argument(
            metavar="CAPTURE...",
            help="A pcap, pcapng or ERF file, compressed or not; the files of a rotated "
            "capture; the folder of a run; or - for standard input.",
            show_default=False,
        ),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a page with a ladder diagram.")
    ] = None,
    host: Annotated[
        str | None, typer.Option(metavar="IP", help="Only this IP address, GID or lid:N.")
    ] = None,
    qp: Annotated[
        str | None, typer.Option(metavar="N", help="Only connections with this QP at either end.")
    ] = None,
    since: Annotated[str | None, typer.Option(metavar="T", help=f"Start at {_TIME}.")] = None,
    until: Annotated[str | None, typer.Option(metavar="T", help="Stop at such a time.")] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="List every connection and finding, however many.")
    ] = False,
) -> None:
    """Say what went wrong in an RDMA capture. Exits with 1 if a finding is an error."""
    from wire.analysis import CaptureError

    selection = _selection(host, qp, since, until)
    _check_files(captures, html)
    try:
        report = _analyse(captures, selection, html)
    except CaptureError as error:
        raise InputError(str(error)) from None
    if as_json:
        print(json.dumps(report.as_json(), indent=2))
    else:
        _print(report, everything)
    raise typer.Exit(1 if report.errors else 0)


def _selection(
    host: str | None, qp: str | None, since: str | None, until: str | None
) -> "Selection":
    from wire.analysis.explanation import Selection, canonical_host

    try:
        host = None if host is None else canonical_host(host)
    except ValueError as error:
        raise InputError(f"--host: {error}") from None
    selection = Selection(host, _qp(qp), _moment("--since", since), _moment("--until", until))
    start, end = selection.window(0)
    if type(selection.since) is type(selection.until) and start > end:
        raise InputError(f"--since {since} is after --until {until}")
    return selection


def _qp(text: str | None) -> int | None:
    if text is None:
        return None
    try:
        number = int(text, 16 if text.lower().startswith("0x") else 10)
    except ValueError:
        number = -1
    if not 0 <= number <= _MAX_QP:
        raise InputError(f"--qp: {text!r} is not a QP number such as 42 or 0x2a")
    return number


def _moment(flag: str, text: str | None) -> float | datetime | None:
    if text is None:
        return None
    try:
        return parse_seconds(text)
    except InputError:
        pass
    try:
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        raise InputError(f"{flag}: {text!r} is not {_TIME}") from None


def _check_files(captures: list[str], html: Path | None) -> None:
    """Fails now, rather than after minutes of reading."""
    real = [os.path.realpath(name) if name != _STDIN else name for name in captures]
    if twice := next((name for name in real if real.count(name) > 1), None):
        raise InputError(f"{captures[real.index(twice)]} is given twice")
    if _STDIN in captures and sys.stdin.isatty():
        raise InputError("- reads a capture from standard input, which is a terminal")
    if html is None:
        return
    if os.path.isdir(html) or not os.path.isdir(html.parent):
        raise InputError(f"--html: {html} is not a file in an existing directory")
    in_run = os.path.realpath(html.parent) in real and html.suffix in (".json", ".jsonl")
    if in_run and html.exists():
        raise InputError(f"--html: {html} belongs to the run, and would be overwritten")
    if os.path.isfile(html) and _is_capture(html):
        raise InputError(f"--html: {html} is a capture, and would be overwritten")


def _is_capture(path: Path) -> bool:
    from wire.capture.reader import CaptureError, read_frames

    try:
        next(read_frames(path, on_damage=lambda _: None), None)
    except CaptureError:
        return False
    return True


def _analyse(captures: list[str], selection: "Selection", html: Path | None) -> "Report":
    from wire.analysis import explanation as api
    from wire.analysis.run_folder import open_run
    from wire.capture.reader import source_name

    with ExitStack() as stack:
        sources: list[str | IO[bytes]] = [
            sys.stdin.buffer if name == _STDIN else name for name in captures
        ]
        names = {}
        if html:
            copies = [_rereadable(source, stack) for source in sources]
            names = dict(zip(copies, map(source_name, sources), strict=True))
            sources = list(copies)
        run = open_run(sources)
        files = [str(run.trace)] if run else sources
        sizes = [
            os.path.getsize(f) if isinstance(f, str) and os.path.isfile(f) else 0 for f in files
        ]
        total = sum(sizes) * (2 if html else 1) if all(sizes) else None
        progress = stack.enter_context(_progress_bar(total))
        report = api.explain(*sources, **vars(selection), progress=progress)
        for file in report.files:
            file.name = names.get(file.name, file.name)
        if html:
            from wire.analysis.render.page import render_page

            page = render_page(
                report, files, selection, progress=progress,
                names=run.names if run else None, events=run.whole_events() if run else (),
                epoch_ns=(run and run.epoch_ns) or report.start_ns, run=run,
            )  # fmt: skip
            with on_os_error(f"--html: cannot write {html}"):
                html.write_text(page, encoding="utf-8")
    return report


def _rereadable(source: str | IO[bytes], stack: ExitStack) -> str:
    """The page takes a second pass, so a pipe is copied to a file first."""
    if isinstance(source, str) and not Path(source).is_fifo():
        return source
    name = Path(source).name if isinstance(source, str) else "standard input"
    copy = Path(stack.enter_context(scratch_folder()), name)
    with (
        on_os_error(f"cannot keep a copy of {name} for --html"),
        open(source, "rb") if isinstance(source, str) else nullcontext(source) as pipe,
        copy.open("wb") as spool,
    ):
        shutil.copyfileobj(pipe, spool)
    return str(copy)


@contextmanager
def _progress_bar(total: int | None) -> Iterator[Callable[[int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    console = Console(stderr=True)
    with progress.Progress(
        "Reading", *columns, console=console, transient=True, refresh_per_second=4
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda count: bar.advance(task, count)


def _print(report: "Report", everything: bool) -> None:
    from rich.console import Console

    from wire.analysis.render.text import report_lines

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    for line, role in report_lines(report, min(max(console.width, 40), _MAX_WIDTH), everything):
        console.print(line, style=_STYLES.get(role))
