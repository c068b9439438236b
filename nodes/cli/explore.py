"""rdmalab explore"""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from nodes.cli import options
from nodes.cli.streams import Progress

if TYPE_CHECKING:
    from nodes.lab.explore.report import Exploration, Failure, Level

_UNREPEATABLE = (
    "the replay passed: does a program keep state between runs, or use the real time or os.urandom?"
)


def explore(
    scenario: options.ScenarioName,
    depth: Annotated[
        int | None,
        Option(metavar="N", min=0, help="Try every set of up to N faults.  [default: 1]"),
    ] = None,
    random: Annotated[
        int, Option(metavar="RUNS", min=0, help="Try seeded mixes of all faults instead.")
    ] = 0,
    duplicates: Annotated[bool, Option("--duplicates", help="Also duplicate each packet.")] = False,
    delays: Annotated[
        list[str] | None,
        Option("--delay", metavar="TIME", help="Also delay each packet by this much."),
    ] = None,
    breaks: Annotated[
        bool, Option("--breaks", help="Also cut the link, fail the QP and restart each node.")
    ] = False,
    some_breaks: Annotated[
        list[str] | None,
        Option(
            "--break",
            metavar="KIND",
            help="Only these: cut, link-down, fail-qp, restart, socket, link, switch.",
        ),
    ] = None,
    races: Annotated[
        bool | None,
        Option(
            "--races/--no-races",
            help="Preempt threads and delay sockets too.  [default: for commands]",
            show_default=False,
        ),
    ] = None,
    after: Annotated[
        str | None,
        Option(metavar="REGEX", help="Add faults only once some node's output has matched."),
    ] = None,
    orders: Annotated[
        int, Option(metavar="N", min=1, help="Repeat it all under N seeds, each a task order.")
    ] = 1,
    only: Annotated[
        str, Option(metavar="PACKET", help="Harm only packets of these kinds: 'cm.*'.")
    ] = "*",
    max_runs: Annotated[int | None, Option(metavar="N", min=1, help="Stop after N runs.")] = None,
    workers: options.Workers = None,
    dask: options.Dask = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Where failures go.  [default: rdmalab-out/NAME-explore]"),
    ] = None,
    junit: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the result as JUnit XML, for CI.")
    ] = None,
    seed: options.Seed = None,
    fabric: options.Fabric = None,
    faults: options.Faults = None,
    sets: options.Sets = None,
    as_json: options.Json = False,
) -> None:
    """Try a scenario under every loss and race, and shrink failures."""
    from nodes.base.config import within
    from nodes.base.units import parse_duration
    from nodes.cli.execute import check_output, flag_options, in_free_folder, show_lines
    from nodes.cli.json_output import prints_aside
    from nodes.cli.streams import reserve_stdout
    from nodes.lab.explore import search
    from nodes.lab.explore.breaks import parse_breaks
    from nodes.lab.explore.output import saving
    from nodes.lab.explore.plan import Harm
    from nodes.lab.explore.workers import (
        INTERRUPTED,
        WorkerDied,
        cores,
        dask_workers,
        interruptible,
        local_workers,
    )
    from nodes.lab.results.recording import encode_json
    from nodes.lab.scenario.model import load_scenario
    from nodes.link.faults.spec import parse_pattern

    within("--delay", lambda: [parse_duration(delay) for delay in delays or ()])
    harms = [Harm(), Harm("duplicate")] if duplicates else [Harm()]
    harms += [Harm("delay", "".join(delay.split())) for delay in dict.fromkeys(delays or ())]
    space = search.Space(
        int(not random) if depth is None else depth,
        tuple(harms),
        orders,
        within("--only", parse_pattern, only),
        random,
        max_runs,
        within("--break", parse_breaks, some_breaks) if some_breaks else breaks,
        races,
        after,
    )
    flags = flag_options(seed, fabric, None, False, False)
    with prints_aside(as_json):
        loaded = load_scenario(
            scenario, sets=sets or (), faults=faults or (), virtual=True, **flags
        )
    if junit:
        check_output("--junit", junit, out)
    reserved = reserve_stdout() if as_json else None
    with interruptible() as stops, ExitStack() as stack:
        name, number = f"{loaded.name}-explore", workers or cores()
        out = in_free_folder(out, name, lambda at: stack.enter_context(saving.claim_directory(at)))
        pool = dask_workers(dask, number) if dask else local_workers(number)
        with pool as executor, Progress() as progress:

            def advance(level: Level) -> None:
                progress.show(level.runs, level.planned, lambda: _coverage(level))

            try:
                found = search.explore(loaded, space, executor, advance)
            except WorkerDied as error:
                saving.save_report(loaded, error.found, out)
                saving.save_junit(error.found, junit)
                raise
            saving.save_report(loaded, found, out)  # at once, since a SIGKILL may follow
            saving.save_junit(found, junit)
        with local_workers(min(number, len(found.failures)) or 1) as executor:
            saving.add_captures(loaded, found, out, executor)
        if reserved:
            print(encode_json(found).decode(), file=reserved, flush=True)
        else:
            show_lines(*_summary(found, out))
    raise typer.Exit(1 if not found.ok else stops.status if found.stopped == INTERRUPTED else 0)


def _coverage(level: Level) -> str:
    from wire.analysis.formatting import count

    name = "random mixes" if level.faults is None else f"depth {level.faults}"
    share = f"{level.runs * 100 // level.planned}%"
    parts = [f"{name}: {level.runs:,} of {count(level.planned, 'run')} ({share})"]
    if level.failed:
        parts.append(f"{level.failed:,} failed")
    if level.clean_errors:
        parts.append(count(level.clean_errors, "clean error"))
    return ", ".join(parts)


def _summary(found: Exploration, out: Path) -> list[str]:
    from nodes.lab.explore.output.pages import INDEX
    from nodes.lab.explore.report import describe
    from nodes.lab.explore.workers import INTERRUPTED
    from wire.analysis.formatting import count

    frames = count(found.frames, "frame")
    lines = [f"{found.scenario} on {found.fabric}, seed {found.seed}: {frames} with no fault added"]
    lines += [f"  {_coverage(level)}" for level in found.levels]
    if found.spared:
        spared = count(found.spared, "race")
        lines.append(f"  the runs are long, so it left out {spared}; --races tries those too")
    if found.stopped:
        lines.append(f"  not all was tried, since {found.stopped}")
    lines += ["", *describe(found.reached, "" if found.breaks else "--breaks")]
    if found.clean_errors:
        lines += ["", "Clean errors, which the faults had to cause:"]
        lines += [f"  {count(error.runs, 'run')}: {error.text}" for error in found.clean_errors]
    if found.leaks:
        lines += ["", "Leaks, which fail no run:"]
    for leak in found.leaks:
        under = f", first under '{'; '.join(leak.faults)}'" if leak.faults else ""
        lines.append(f"  {count(leak.runs, 'run')}{under}: {leak.node}: {leak.refusal}")
    for number, failure in enumerate(found.failures, 1):
        lines += ["", f"Failure {number} ({failure.kind}), in {count(failure.runs, 'run')}:"]
        lines += _failure(failure)
    if found.failures:
        lines += ["", f"{out / INDEX} lists them, with a page for each."]
    verdict = "ok: no failure" if found.ok else f"FAILED: {count(len(found.failures), 'failure')}"
    if found.ok and found.stopped == INTERRUPTED:
        verdict = "STOPPED: no failure"
    return [*lines, "", f"{verdict} in {count(found.runs, 'run')}"]


def _failure(failure: Failure) -> list[str]:
    from nodes.base.stacks import with_stacks

    rows = [("fault", rule) for rule in failure.faults or ["none is needed"]]
    rows += [("also", other.splitlines()[0]) for other in failure.also]
    rows += [("seed", str(failure.seed))]
    rows += [("capture", failure.capture or ""), ("replay", failure.replay or "")]
    if failure.repeats is False:
        rows += [("warning", _UNREPEATABLE)]
    first, *waits = with_stacks(failure.text, failure.stacks)
    return [
        f"  {first}",
        *(f"    {wait}" for wait in waits),
        *(f"  {label + ':':<9}{value}" for label, value in rows if value),
    ]
