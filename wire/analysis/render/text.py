"""A report as text that fits a screen, however large the capture."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from wire.analysis import formatting as fmt
from wire.analysis.report import SEVERITIES, Connection, Finding, Report

_CONNECTIONS = 5
_FINDINGS = 6  # beyond so many, only the first of each code is spelled out
_INDENT = "    "

Line = tuple[str, str]  # the text, and its role: a severity, "heading", "aside" or ""


def report_lines(report: Report, width: int = 100, everything: bool = False) -> Iterator[Line]:
    """Lines free of control characters. `everything` folds nothing, and dumps masked bytes."""
    for text, role in _lines(report, everything):
        text = fmt.plain(text)
        if role == "filter":  # unbroken, so that it can be copied
            yield text, "aside"
            continue
        indent = _INDENT if text.startswith(" ") else ""
        parts = textwrap.wrap(text, width, subsequent_indent=indent, break_on_hyphens=False)
        yield from ((part, role) for part in parts or [""])


def _lines(report: Report, everything: bool) -> Iterator[Line]:
    yield headline(report, report.files[0].name), "heading"
    yield from ((note, "aside") for note in report.notes)
    troubled = {finding.connection for finding in report.problems}
    shown = report.connections
    if not everything and len(shown) > _CONNECTIONS + 1:
        ranked = sorted(shown, key=lambda c: (c.id not in troubled, -c.stalled_ns, -c.packets))
        shown = sorted(ranked[:_CONNECTIONS], key=lambda connection: connection.id)
    if shown:
        yield "", ""
    for connection in shown:
        yield f"#{connection.id} {connection_title(connection)}", "heading"
        yield _INDENT + connection_counts(connection), ""
        if connection.parameters:
            yield _INDENT + parameter_text(connection.parameters), "aside"
    if len(shown) < len(report.connections):
        ids = {connection.id for connection in shown}
        rest = Counter(c.outcome for c in report.connections if c.id not in ids)
        outcomes = ", ".join(f"{number:,} {outcome}" for outcome, number in rest.most_common())
        yield f"... and {rest.total():,} more connections: {outcomes} (--all lists them)", "aside"
    yield from _finding_lines(report, everything)
    yield "", ""
    yield verdict(report), "heading"


def _finding_lines(report: Report, everything: bool) -> Iterator[Line]:
    groups: dict[object, list[Finding]] = {}
    folds = not everything and len(report.findings) > _FINDINGS
    for index, finding in enumerate(report.findings):
        groups.setdefault((finding.code, finding.severity) if folds else index, []).append(finding)
    for finding, *alike in groups.values():
        yield "", ""
        title = f"{finding.severity} {finding.code}{' (likely)' if finding.likely else ''}"
        where = "" if finding.connection is None else f" on #{finding.connection}"
        yield f"{title}{where}, {frames_text(report, finding)}", finding.severity
        yield _INDENT + finding.text, ""
        if "masked" in finding.details:
            yield from _masked_lines(finding.details, everything)
        yield f"{_INDENT}filter: {finding.filter}", "filter"
        if alike:
            events = fmt.count(sum(other.count for other in alike), "event")
            yield f"{_INDENT}... and {len(alike):,} more like it, {events} (see --all)", "aside"


def _masked_lines(details: dict[str, Any], everything: bool) -> Iterator[Line]:
    masked = bytes.fromhex(details["masked"])
    shown = masked if everything else masked[:64]
    intro = (
        f"The ICRC of frame {details['frame']} is the CRC-32 of these {len(masked)} masked bytes"
    )
    yield f"{_INDENT}{intro}{'' if shown == masked else ' (--all shows them all)'}:", "aside"
    for at in range(0, len(shown), 16):
        yield f"{_INDENT}{at:04x}  {shown[at : at + 16].hex(' ')}", "filter"


def headline(report: Report, first_file: str) -> str:
    name = first_file if len(report.files) == 1 else f"{len(report.files)} files"
    pauses = f"{fmt.count(report.pauses, 'pause frame')}, " if report.pauses else ""
    return (
        f"{name}: {fmt.count(report.frames, 'frame')} over {fmt.duration(report.duration_ns)}, "
        f"{fmt.count(report.packets, 'RDMA packet')}, {pauses}"
        f"{fmt.count(len(report.connections), 'connection')}"
    )


def verdict(report: Report) -> str:
    if not report.problems and not report.frames:
        return "No verdict: no packet was captured."
    if not report.problems and report.find("capture-truncated"):
        return "No verdict: the snap length hides too much."
    if not report.problems and report.find("mpa-closed-early"):
        return "No verdict: a connection closed before it carried anything, for no visible reason."
    if not report.problems:
        return "Nothing went wrong, as far as the capture shows."
    totals = Counter(finding.severity for finding in report.problems)
    return ", ".join(fmt.count(totals[name], name) for name in SEVERITIES if totals[name]) + "."


def connection_title(connection: Connection) -> str:
    service = f", {connection.service}" if connection.service and not connection.server.port else ""
    kind = (
        "iWARP" if connection.fabric == "iWARP" else f"{connection.fabric} {connection.transport}"
    )
    return f"{kind} {connection.client} -> {connection.server}{service}: {connection.outcome}"


def connection_counts(connection: Connection) -> str:
    text = (
        f"{fmt.count(connection.packets, 'packet')}, {fmt.size(connection.bytes_to_server)} "
        f"out, {fmt.size(connection.bytes_to_client)} back, "
        f"{fmt.count(connection.retransmissions, 'retransmission')}"
    )
    if connection.stalled_ns:
        text += f", {fmt.duration(connection.stalled_ns)} stalled"
    return text


def parameter_text(parameters: dict[str, Any]) -> str:
    def spell(name: str, value: Any) -> str:
        if isinstance(value, list):
            return "/".join(dict.fromkeys(spell(name, one) for one in value))
        if isinstance(value, bool):
            return "on" if value else "off"
        if name.endswith("_ns"):
            return fmt.duration(value) if value else "none"
        return "?" if value is None else hex(value) if name == "qkey" else str(value)

    return ", ".join(
        f"{name.removesuffix('_ns')} {spell(name, v)}" for name, v in parameters.items()
    )


def frames_text(report: Report, finding: Finding) -> str:
    """Such as `frames 4-9`; for rotated files, also where the first of them is."""
    frames = finding.frames
    runs = [[frames[0], frames[0]]]
    for frame in frames[1:]:
        if frame == runs[-1][1] + 1:
            runs[-1][1] = frame
        else:
            runs.append([frame, frame])
    spans = [str(low) if low == high else f"{low}-{high}" for low, high in runs]
    if len(spans) > 5 or finding.count > len(frames) > 32:
        spans = [*spans[:-1][:3], "...", str(frames[-1])]
    text = f"frame{'s' if len(frames) > 1 else ''} {', '.join(spans)}"
    if len(report.files) > 1:
        file = next(f for f in reversed(report.files) if f.first_frame <= frames[0])
        text += f" (from frame {frames[0] - file.first_frame + 1} of {PurePath(file.name).name})"
    return text
