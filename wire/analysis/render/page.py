"""One self-contained HTML page for a capture."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any

from wire.analysis import formatting as fmt
from wire.analysis.analyser import Analyser
from wire.analysis.explanation import Selection, add_events, analyse
from wire.analysis.packets.packet import Packet
from wire.analysis.render import text
from wire.analysis.render.document import document
from wire.analysis.render.packet_table import PacketTable
from wire.analysis.render.page_events import Event, Owners, event_row, sample_events
from wire.analysis.render.plot import network_data
from wire.analysis.render.stacks import stacks_of
from wire.analysis.report import Connection, Endpoint, Finding, Report
from wire.analysis.run_folder import RunFolder
from wire.capture.reader import Progress, Source
from wire.capture.rotation import Rotation
from wire.ib.opcodes import GSI_QPN

MAX_PACKETS = 1_000_000
_MAX_FINDINGS, _MAX_CONNECTIONS = 200, 2000
_MAX_NAMED = 8  # connections whose hosts' addresses are spelled out
_HINDSIGHT = 256  # the analysis may change its note on a packet when it sees the next ones
_SCRIPTS = (
    "capture.js", "fields.js", "search.js", "ladder.js", "plot.js", "charts.js", "topology.js",
    "network.js", "cards.js",
)  # fmt: skip
_ADDRESS = re.compile(r"(?<![\w.:])(?:\d+(?:\.\d+){3}|lid:\d+|[\da-f]*:[\da-f:]*:[\da-f]+)")


def write_page(
    capture: Path,
    out: Path,
    *,
    names: Mapping[str, str],
    events: Iterable[Event],
    epoch_ns: int,
    run: RunFolder | None = None,
) -> None:
    """The page of a run. Times of events count from `epoch_ns`, a capture's time."""
    report = analyse(Rotation([capture]), Analyser(), Selection())
    if not report.frames:
        report.start_ns = epoch_ns
    if run:
        add_events(report, run, Selection())
    page = render_page(report, [capture], names=names, events=events, epoch_ns=epoch_ns, run=run)
    out.write_text(page, encoding="utf-8")


def render_page(
    report: Report,
    sources: Sequence[Source],
    selection: Selection | None = None,
    *,
    names: Mapping[str, str] | None = None,
    events: Iterable[Event] = (),
    epoch_ns: int = 0,
    run: RunFolder | None = None,
    progress: Progress | None = None,
) -> str:
    """Reads the capture a second time, now that the report knows its connections."""
    selection, ports = selection or Selection(), run.network.ports if run else []
    names = {**(names or {}), **{port.mac: port.device for port in ports}}
    macs = {(port.device, port.peer): port.mac for port in ports}
    findings = report.findings[:_MAX_FINDINGS]
    connections = report.connections[:_MAX_CONNECTIONS]
    cited = {frame for finding in findings for frame in finding.frames}
    packets = _delayed(selection.packets(Rotation(sources, progress), Analyser()))
    paused = {port.mac: macs.get((port.peer, port.device), port.mac) for port in ports}
    table, left_out = PacketTable(report, paused), 0
    for packet in _relevant(packets, report, selection):
        if table.count < MAX_PACKETS or packet.number in cited:
            table.add(packet)
        else:
            left_out += 1
    kept, omitted = sample_events(events)
    owners = Owners(connections, names, table.membership.of_comm_ids())
    # In a run's page, every time counts from the start of the run, as in its events and results.
    origin_ns = epoch_ns if run and 0 < epoch_ns <= report.start_ns else report.start_ns
    problems = run.problems[:_MAX_FINDINGS] if run else []
    title, network = _title(report, run), network_data(run)
    data = {
        "headline": fmt.plain(text.headline(report, title) if report.frames else title),
        "verdict": "The run failed." if problems else text.verdict(report),
        "tone": "error" if problems else _tone(report, table),
        "problems": list(map(_problem, problems)),
        "notes": list(map(fmt.plain, _notes(report, names, left_out, omitted))),
        "left_out": left_out,
        "hosts": _lanes(table.hosts(), names, kept),
        "connections": [_connection(connection, names) for connection in connections],
        "findings": [_finding(report, finding, names) for finding in findings],
        "events": [event_row(event, epoch_ns - origin_ns, owners.of(event)) for event in kept],
        "network": network,
        "first_ns": report.start_ns - origin_ns,
        "packets": table.data(names),
    }
    own, charts = files(__package__) / "assets" / "capture", bool(table.count or network)
    return document(f"{title} - rdmalab", own, data, *_SCRIPTS, charts=charts)


def _title(report: Report, run: RunFolder | None) -> str:
    """The captures of all runs have the same names, so a page takes that of its run."""
    path = Path(report.files[0].name)
    if run:
        return run.title or run.path.resolve().name
    beside = RunFolder.read(path.parent).title if path.is_file() else ""
    return f"{beside}, {path.name}" if beside else path.name


def _delayed(packets: Iterable[Packet]) -> Iterator[Packet]:
    waiting: deque[Packet] = deque()
    for packet in packets:
        waiting.append(packet)
        if len(waiting) > _HINDSIGHT:
            yield waiting.popleft()
    yield from waiting


def _relevant(packets: Iterable[Packet], report: Report, selection: Selection) -> Iterator[Packet]:
    """Leaves out TCP that is not iWARP's and, with a QP chosen, other QPs' packets."""
    ends = {end for c in report.connections for end in (c.client, c.server)}
    hosts = {end.host for end in ends}
    for packet in packets:
        if segment := packet.segment:
            sender = Endpoint(packet.src, port=segment.sport)
            wanted = sender in ends and Endpoint(packet.dst, port=segment.dport) in ends
        elif packet.qp is None:
            wanted = packet.src in hosts or not packet.overlay
        elif selection.qp is None:
            wanted = True
        elif packet.qp == GSI_QPN:
            wanted = packet.src in hosts and packet.dst in hosts
        else:
            wanted = Endpoint(packet.dst, packet.qp) in ends
        if wanted:
            yield packet


def _tone(report: Report, table: PacketTable) -> str:
    if report.problems:
        return "error" if report.errors else "warning"
    return "info" if report.findings or table.has_drops or not report.frames else "good"


def _notes(report: Report, names: Mapping[str, str], packets: int, events: int) -> Iterator[str]:
    """`packets` and `events` are how many of each the page leaves out."""
    if packets:
        yield (
            f"This page leaves out {fmt.count(packets, 'packet')}: past the first "
            f"{MAX_PACKETS:,} it holds only those that the findings cite. To see the others, run "
            "explain with --since, --host or --qp."
        )
    ends = (end.host for c in report.connections[:_MAX_NAMED] for end in (c.client, c.server))
    if named := dict.fromkeys(f"{names[host]} is {host}" for host in ends if host in names):
        yield ", ".join(named) + "."
    yield from report.notes
    for left, noun in (
        (events, "repeated node event"),
        (len(report.findings) - _MAX_FINDINGS, "more finding"),
        (len(report.connections) - _MAX_CONNECTIONS, "more connection"),
    ):
        if left > 0:
            yield f"This page leaves out {fmt.count(left, noun)}."


def _lanes(hosts: list[str], names: Mapping[str, str], events: list[Event]) -> list[str]:
    """The hosts that have packets or events, the named ones first."""
    seen = [names.get(host, host) for host in hosts]
    active = {*seen, *(str(event.get("node")) for event in events)}
    return [fmt.plain(name) for name in dict.fromkeys((*names.values(), *seen)) if name in active]


def _connection(connection: Connection, names: Mapping[str, str]) -> dict[str, Any]:
    ends = connection.client, connection.server
    return {
        "id": connection.id,
        "title": f"#{connection.id} {_named(text.connection_title(connection), names)}",
        "counts": text.connection_counts(connection),
        "parameters": text.parameter_text(connection.parameters),
        "hosts": [fmt.plain(names.get(end.host, end.host)) for end in ends],
    }


def _problem(problem: Mapping[str, Any]) -> dict[str, Any]:
    lines = map(fmt.plain, str(problem.get("text")).splitlines())
    return {"text": "\n".join(lines), "stacks": [stack.lines() for stack in stacks_of(problem)]}


def _finding(report: Report, finding: Finding, names: Mapping[str, str]) -> dict[str, Any]:
    shown = {"where": text.frames_text(report, finding), "text": _named(finding.text, names)}
    return asdict(finding) | shown


def _named(sentence: str, names: Mapping[str, str]) -> str:
    """With the names that the ladder and the charts use, in place of addresses."""
    return _ADDRESS.sub(lambda address: fmt.plain(names.get(address[0], address[0])), sentence)
