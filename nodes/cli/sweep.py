"""rdmalab sweep"""

from __future__ import annotations

import io
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer
from typer import Option

from nodes.base.errors import InputError, printable, unknown
from nodes.cli import options

if TYPE_CHECKING:
    from nodes.lab.sweep.model import Sweep

_PLOTS = 12


def sweep(
    scenario: options.ScenarioName,
    vary: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B,C", help="Try each value. KEY is a key of --set, or loss."),
    ] = None,
    seeds: Annotated[
        int, Option(metavar="N", min=1, max=1_000_000, help="Run each under N seeds.")
    ] = 1,
    show: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="What the table and the plots show: 'client.*'."),
    ] = None,
    csv: Annotated[
        Path | None, Option(metavar="FILE", readable=False, help="Write a line for each run.")
    ] = None,
    html: Annotated[
        Path | None, Option(metavar="FILE", readable=False, help="Write the plots as a page.")
    ] = None,
    as_json: options.Json = False,
    virtual: Annotated[
        bool, Option("--virtual/--real", help="In real time, runs go one at a time by default.")
    ] = True,
    workers: options.Workers = None,
    dask: options.Dask = None,
    seed: options.Seed = None,
    fabric: options.Fabric = None,
    loss: options.Loss = None,
    faults: options.Faults = None,
    sets: options.Sets = None,
) -> None:
    """Run a scenario over values and seeds, and plot its numbers.

    \b
    rdmalab sweep rping --vary loss=0,1%,5% --vary mtu=1024,4096 --seeds 5 --html sweep.html
    """
    from nodes.cli.execute import flag_options, loss_rules
    from nodes.cli.json_output import prints_aside
    from nodes.cli.streams import Progress, reserve_stdout
    from nodes.lab.explore.workers import (
        INTERRUPTED,
        cores,
        dask_workers,
        interruptible,
        local_workers,
    )
    from nodes.lab.sweep import grid, runs

    axes = [grid.parse_axis(text) for text in vary or ()]
    rules = [*(faults or ()), *loss_rules(loss)]
    flags = flag_options(seed, fabric, None, False, False)
    with prints_aside(as_json):
        points = grid.points(scenario, axes, sets or (), rules, virtual=virtual, **flags)
    _check_outputs({"--csv": csv, "--html": html}, Path(scenario))
    reserved = reserve_stdout() if as_json else None
    # Runs in real time would slow each other down, and so change their own numbers.
    number = workers or (cores() if all(p.scenario.options.virtual for p in points) else 1)
    planned = len(points) * seeds
    number = min(number, planned)
    pool = dask_workers(dask, number) if dask else local_workers(number)
    with interruptible() as stops, pool as executor:
        progress = Progress()

        def advance(ended: int, failed: int) -> None:
            progress.show(
                ended, planned, lambda: f"{ended:,} of {planned:,} runs, {failed:,} failed"
            )

        with progress:
            found = runs.sweep(scenario, points, seeds, executor, advance)
        _present(found, show or [], reserved, csv, html)
    raise typer.Exit(stops.status if found.stopped == INTERRUPTED else 0 if found.ok else 1)


def _present(
    found: Sweep, show: list[str], reserved: TextIO | None, csv: Path | None, html: Path | None
) -> None:
    from nodes.cli.execute import show_lines
    from nodes.lab.results.recording import encode_json
    from nodes.lab.sweep import page, tables

    chosen, complaints = _chosen(found, show)
    columns = chosen or tables.telling(found)
    if reserved:
        print(encode_json(found).decode(), file=reserved, flush=True)
    else:
        width = shutil.get_terminal_size((120, 0)).columns
        show_lines(*tables.report_lines(found, chosen or tables.fitting(found, columns, width)))
    if csv:
        tables.write_csv(found, text := io.StringIO())
        complaints += _write("--csv", csv, text.getvalue())
    if html:
        complaints += _write("--html", html, page.render_page(found, chosen or columns[:_PLOTS]))
    if complaints:  # known only now, and no reason to lose the runs
        print(*(f"rdmalab: {printable(one)}" for one in complaints), sep="\n", file=sys.stderr)
        raise typer.Exit(2)


def _chosen(found: Sweep, show: list[str]) -> tuple[list[str], list[str]]:
    """The columns that --show names, and a complaint for each name that fits none."""
    from nodes.lab.sweep.tables import matching

    patterns = filter(None, (one.strip() for listed in show for one in listed.split(",")))
    fits = {pattern: matching(found, pattern) for pattern in patterns}
    unfit = [pattern for pattern, columns in fits.items() if found.columns and not columns]
    complaints = [f"--show: {unknown('column', pattern, found.columns)}" for pattern in unfit]
    return list(dict.fromkeys(name for columns in fits.values() for name in columns)), complaints


def _check_outputs(outputs: dict[str, Path | None], scenario: Path) -> None:
    from nodes.cli.execute import check_output

    taken = {scenario.resolve()}
    for flag, path in outputs.items():
        if path:
            check_output(flag, path)
            if path.resolve() in taken:
                raise InputError(f"{flag}: {path} would be overwritten; choose another name")
            taken.add(path.resolve())


def _write(flag: str, path: Path, text: str) -> list[str]:
    """Gives its complaint, if it has one."""
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        return [f"{flag}: cannot write {path}: {error.strerror}"]
    return []
