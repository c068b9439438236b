"""An exploration as HTML: one page that lists its failures, and one for the run of each."""

from importlib.resources import files
from pathlib import Path

from nodes.base.stacks import with_stacks
from nodes.lab.explore.report import Exploration, Failure
from wire.analysis import formatting as fmt
from wire.analysis.render.document import document
from wire.analysis.render.page import write_page
from wire.analysis.run_folder import RunFolder

INDEX = "index.html"


def write_failure_page(folder: Path) -> None:
    """Beside the folder of its run. A run that crashed may have left nothing to show."""
    run = RunFolder.read(folder)
    if run.epoch_ns is not None and run.trace.is_file():
        page, events = folder.with_suffix(".html"), run.whole_events()
        write_page(run.trace, page, names=run.names, events=events, epoch_ns=run.epoch_ns, run=run)


def write_index(found: Exploration, out: Path) -> None:
    failures = fmt.count(len(found.failures), "failure") if found.failures else "no failure"
    title = f"{found.scenario} on {found.fabric}, seed {found.seed}"
    data = {
        "headline": fmt.plain(title),
        "verdict": f"{failures} in {fmt.count(found.runs, 'run')}",
        "tone": "error" if not found.ok else "warning" if found.stopped else "good",
        "stopped": fmt.plain(found.stopped),
        "failures": [_failure(failure) for failure in found.failures],
    }
    page = document(f"{title} - rdmalab explore", files(__package__) / "assets", data, charts=False)
    (out / INDEX).write_text(page, encoding="utf-8")


def _failure(failure: Failure) -> dict[str, object]:
    def lines(text: str) -> str:
        return "\n".join(map(fmt.plain, text.splitlines()))

    saved = [Path(failure.scenario)] if failure.scenario else []
    beside = (path.with_suffix(suffix) for path in saved for suffix in (".html", ".toml"))
    return {
        "kind": failure.kind,
        "runs": failure.runs,
        "text": lines("\n".join(with_stacks(failure.text, failure.stacks))),
        "also": list(map(lines, failure.also)),
        "faults": list(map(fmt.plain, failure.faults)),
        "replay": fmt.plain(failure.replay or ""),
        "repeats": failure.repeats,
        "files": [path.name for path in beside if path.exists()],
    }
