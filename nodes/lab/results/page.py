"""A run's HTML page."""

from pathlib import Path

from nodes.base.scratch import scratch_folder
from nodes.lab.results.model import Result
from nodes.lab.results.recording import TRACE
from nodes.lab.results.trace import Trace
from wire.analysis.render.page import write_page
from wire.analysis.run_folder import RunFolder
from wire.capture.writer import LINKTYPE_ETHERNET, file_header


def write_run_page(result: Result, trace: Trace, page: Path) -> None:
    """Reads the run's files. With the capture off, the page holds its events and its network."""
    assert result.directory
    run = RunFolder.read(Path(result.directory))
    with scratch_folder() as scratch:
        capture = run.trace
        if TRACE not in result.files:
            capture = Path(scratch, TRACE)
            capture.write_bytes(file_header(LINKTYPE_ETHERNET, "trace"))
        events, epoch_ns = trace.recording.events(), result.epoch_ns
        write_page(capture, page, names=trace.names, events=events, epoch_ns=epoch_ns, run=run)
