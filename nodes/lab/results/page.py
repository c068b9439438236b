"""A run's HTML page, with a timed network's rates, queue depths and pauses as charts."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from nodes.base.scratch import scratch_folder
from nodes.lab.results.model import Result
from nodes.lab.results.recording import TIMELINE, TRACE
from nodes.lab.results.trace import Trace
from nodes.link.network.timeline import Timeline
from wire.analysis.render.page import write_page
from wire.analysis.render.plot import Chart
from wire.capture.writer import LINKTYPE_ETHERNET, file_header


def write_run_page(result: Result, trace: Trace, page: Path) -> None:
    """Reads the run's files. With the capture off, the page holds its events and charts."""
    assert result.directory
    capture, charts = Path(result.directory, TRACE), []
    if result.network:
        stored = Path(result.directory, TIMELINE).read_bytes()
        charts = network_charts(msgspec.json.decode(stored, type=Timeline))
    with scratch_folder() as scratch:
        if TRACE not in result.files:
            capture = Path(scratch, TRACE)
            capture.write_bytes(file_header(LINKTYPE_ETHERNET, "trace"))
        events, epoch_ns = trace.recording.events(), result.epoch_ns
        write_page(
            capture, page, names=trace.names, events=events, epoch_ns=epoch_ns, charts=charts
        )


def network_charts(timeline: Timeline) -> list[Chart]:
    return [
        _chart("Sending rate", "Gbit/s", timeline.rates, 1e-9),
        _chart("Queue", "KiB", timeline.queues, 1 / 1024),
        _chart("Paused", "% of the time", timeline.pauses, 100),
    ]


def _chart(
    title: str, unit: str, series: Mapping[str, Sequence[tuple[int, float]]], scale: float
) -> Chart:
    lines = {
        name: [(time_ns, round(value * scale, 3)) for time_ns, value in points]
        for name, points in series.items()
    }
    return Chart(title, unit, lines)
