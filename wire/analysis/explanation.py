"""From capture files to a report."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from ipaddress import ip_address

from wire.analysis import formatting as fmt
from wire.analysis.analyser import Analyser
from wire.analysis.network_findings import name_pauses, network_findings
from wire.analysis.packets.packet import Packet, address_text, packets_of
from wire.analysis.report import SEVERITIES, Connection, Finding, Report
from wire.analysis.run_findings import run_findings
from wire.analysis.run_folder import RunFolder, open_run
from wire.capture.encapsulation import LINK_TYPES
from wire.capture.frame import CutOffError
from wire.capture.reader import CaptureError, Progress, Source
from wire.capture.rotation import Rotation
from wire.kinds import PAUSE

Moment = float | datetime
_ENOUGH_SNAP = 256
# These explain other findings, so they come first.
_CAUSES = frozenset({"pfc-deadlock", "pfc-victim", "link-down", "buffer-overflow"})


class NoRdmaError(CaptureError):
    """The capture is sound, but holds nothing to explain."""


@dataclass(frozen=True)
class Selection:
    """Which part of a capture to report. Times are seconds from its first frame, or dates."""

    host: str | None = None
    qp: int | None = None
    since: Moment | None = None
    until: Moment | None = None

    def packets(self, rotation: Rotation, analyser: Analyser) -> Iterator[Packet]:
        """Feeds the analyser, and yields the packets of this host within the times.

        Earlier packets are analysed too: they hold the connections' parameters and state.
        """
        host = self.host and canonical_host(self.host)
        waiting, window = self.since is not None, None
        for packet in packets_of(rotation.frames()):
            if host and host not in (packet.src, packet.dst) and packet.kinds[0] != PAUSE:
                continue
            window = window or self.window(rotation.start_ns)
            if packet.time_ns > window[1]:
                continue
            if waiting and packet.time_ns >= window[0]:
                waiting = False
                analyser.report_from(packet.number)
            analyser.feed(packet)
            if not waiting:
                yield packet
        if waiting:
            analyser.report_from(rotation.count + 1)

    def window(self, start_ns: int) -> tuple[int, int]:
        """The two times, in nanoseconds since the epoch."""

        def resolve(moment: Moment | None, default: int) -> int:
            if isinstance(moment, datetime):
                return round(moment.timestamp() * 10**6) * 1000
            return default if moment is None else start_ns + round(moment * 10**9)

        return resolve(self.since, -(1 << 200)), resolve(self.until, 1 << 200)


def canonical_host(host: str) -> str:
    """An IP address, a GID or `lid:N`, spelled as reports spell it."""
    try:
        if host.lower().startswith("lid:"):
            return f"lid:{int(host[4:], 0)}"
        return address_text(ip_address(host).packed)
    except ValueError:
        raise ValueError(f"{host!r} is not an IP address, a GID or lid:N") from None


def explain(
    *sources: Source,
    host: str | None = None,
    qp: int | None = None,
    since: Moment | None = None,
    until: Moment | None = None,
    progress: Progress | None = None,
) -> Report:
    """Analyses a capture, or the files of a rotated one. Each is a path or a binary file.

    Given the folder of a run, it analyses the run's trace and its events.

    Raises CaptureError if one is no capture, and NoRdmaError if they hold nothing to explain.
    """
    if not sources:
        raise TypeError("explain() needs a capture")
    selection = Selection(host, qp, since, until)
    run = open_run(sources)
    rotation, analyser = Rotation([run.trace] if run else sources, progress), Analyser()
    report = analyse(rotation, analyser, selection)
    if run:
        add_events(report, run, selection)
    if not (report.packets or report.pauses):
        failures = "".join(f". {error.text}" for error in report.find("run-program-failed"))
        raise NoRdmaError(_why_nothing(rotation, analyser, selection) + failures)
    return report


def add_events(report: Report, run: RunFolder, selection: Selection) -> None:
    host = selection.host and canonical_host(selection.host)
    by_id = {connection.id: connection for connection in report.connections}
    hosts = {end.host for c in report.connections for end in (c.client, c.server)}
    whole = selection.since is None and selection.until is None
    name_pauses(report, run, whole)
    added = list(run_findings(run, report, selection.window(report.start_ns)))
    for finding in [*added, *(network_findings(run, report) if whole else ())]:
        if host in run.names and not hosts.issuperset(finding.hosts):
            continue
        if selection.qp is None or _concerns(finding, selection.qp, by_id):
            report.findings.append(finding)
    report.findings.sort(key=lambda f: (SEVERITIES.index(f.severity), f.code not in _CAUSES))
    if run.epoch_ns is None:
        report.notes.append("The run left no result.json, so the frames of its events are guesses.")


def analyse(rotation: Rotation, analyser: Analyser, selection: Selection) -> Report:
    """The report, even if it is empty."""
    if selection == Selection(qp=selection.qp):
        analyser.consume(rotation.frames())
    else:
        deque(selection.packets(rotation, analyser), maxlen=0)
    until_ns = selection.window(rotation.start_ns)[1]
    connections, findings = analyser.finish(min(rotation.end_ns, until_ns))
    packets = analyser.packets
    if selection.qp is not None:
        connections = [c for c in connections if selection.qp in (c.client.qp, c.server.qp)]
        by_id = {connection.id: connection for connection in connections}
        findings = [f for f in findings if _concerns(f, selection.qp, by_id)]
        packets = sum(connection.packets for connection in connections)
    notes = list(analyser.notes())
    for file, error in rotation.damage:
        if isinstance(error, CutOffError):
            notes.append(f"The last record of {file.name} is cut off, and was left out.")
        else:
            last = max(file.first_frame + file.frames - 1, 1)
            text = f"{error}. The rest of that file was not read."
            selects = f"frame.number == {last}"
            findings.insert(0, Finding("capture-damaged", "error", [last], text, selects))
    duration = max(rotation.end_ns - rotation.start_ns, 0)
    return Report(
        rotation.files, rotation.count, packets, rotation.start_ns, duration,
        connections, findings, notes, analyser.pauses,
    )  # fmt: skip


def _concerns(finding: Finding, qp: int, connections: dict[int, Connection]) -> bool:
    """Findings about a host or a link stay if one of the QP's connections uses it."""
    if finding.connection is not None:
        return finding.connection in connections
    ends = [end for c in connections.values() for end in (c.client, c.server)]
    if finding.qps:
        return qp in finding.qps or any(end.qp in finding.qps for end in ends)
    return not finding.hosts or any(end.host in finding.hosts for end in ends)


def _why_nothing(rotation: Rotation, analyser: Analyser, selection: Selection) -> str:
    name = rotation.files[0].name if len(rotation.files) == 1 else "the capture"
    damage = next((e for _, e in rotation.damage if not isinstance(e, CutOffError)), None)
    if damage:
        return f"{damage}; no RDMA comes before that"
    if not rotation.count:
        return f"{name} is a capture, but has no {'whole ' if rotation.damage else ''}frames"
    frames = fmt.count(rotation.count, "frame")
    if selection != Selection():
        span = fmt.duration(rotation.end_ns - rotation.start_ns)
        return f"{name} holds no RDMA for that host, QP or time ({frames} over {span})"
    if not rotation.linktypes & LINK_TYPES:
        return f"{name} is a capture of link type {min(rotation.linktypes)}, which carries no RDMA"
    hint = "adapters bypass the kernel, so capture on the RDMA device or at a switch"
    if rotation.snap_length is not None and rotation.snap_length < _ENOUGH_SNAP:
        hint = f"its snap length of {rotation.snap_length} may hide it, so use {_ENOUGH_SNAP}"
    elif failed := analyser.failed_tcp_attempts():
        hint = f"{fmt.count(failed, 'TCP connection')} failed to open, which may have been iWARP"
    return f"{name} is a capture, but holds no RDMA in its {frames}; {hint}"
