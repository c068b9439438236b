"""What a timed network's results add to the findings: names, rates, victims and collisions."""

import re
from collections.abc import Iterator
from itertools import permutations

from wire.analysis import formatting as fmt
from wire.analysis.congestion import LONG_PAUSE_NS, QUANTUM_BITS
from wire.analysis.report import Finding, Report, Severity
from wire.analysis.run_folder import RunFolder
from wire.network_report import FlowName, VictimReport

_MAC = re.compile(r"\b(?:[0-9a-f]{2}:){5}[0-9a-f]{2}\b")
_MOST = 100  # findings of each kind
_NAMED_FLOWS = 4


def name_pauses(report: Report, run: RunFolder, whole: bool) -> None:
    """A capture shows only who sent a pause. `whole` says that the report covers all of the run."""
    by_mac = {port.mac: port for port in run.network.ports}
    by_ends = {(port.device, port.peer): port for port in run.network.ports}
    names = {mac: f"the port from {port.device} to {port.peer}" for mac, port in by_mac.items()}
    for finding in report.find("pfc-stuck"):
        finding.text = fmt.plain(_MAC.sub(lambda mac: names.get(mac[0], mac[0]), finding.text))
    for finding in report.find("pfc-pause"):
        details = finding.details
        port = by_mac.get(details["port"])
        if port is None or (held := by_ends.get((port.peer, port.device))) is None:
            continue
        if whole:  # which counts a pause that was never lifted too
            details["paused_ns"] = held.paused_ns
        paused_ns = details["paused_ns"]
        longest = fmt.duration(details["quanta"] * QUANTUM_BITS * 10**9 // port.rate_bps)
        total = f" for {fmt.duration(paused_ns)} in all" if paused_ns else ""
        finding.text = fmt.plain(
            f"{port.device} kept {port.peer} paused{total}, because its buffer was filling. It "
            f"sent {fmt.count(finding.count, 'pause')} for {details['paused']}, each good for up "
            f"to {longest} at the link's {port.rate_bps / 1e9:g} Gbit/s."
        )
        if paused_ns >= LONG_PAUSE_NS:
            finding.severity = "warning"


def network_findings(run: RunFolder, report: Report) -> Iterator[Finding]:
    for victim in run.network.victims[:_MOST]:
        held_at, congested = (" to ".join(port) for port in (victim.held_at, victim.congested))
        text = (
            f"The flow from {_named(victim)} was a victim of PFC. It does not cross the congested "
            f"link from {congested}, which the flow from {_named(victim.culprit)} filled. But the "
            f"pauses spread back, and held it for {fmt.duration(victim.paused_ns)} at the port "
            f"from {held_at}. "
        )
        own = [port for port in run.network.ports if port.device == victim.sender]
        if victim.held_at[0] != victim.sender and len(own) == 1 and own[0].paused_ns:
            text += f"Its sender was paused for {fmt.duration(own[0].paused_ns)} in all. "
        text += "Slow the other flow with congestion control, or give the two different priorities."
        details: dict[str, object] = {
            "paused_ns": victim.paused_ns,
            "culprit": victim.culprit.sender,
        }
        yield _finding(run, report, "pfc-victim", "warning", victim, text, details)
    for collision in run.network.collisions[:_MOST]:
        flows = collision.flows
        more = f" and {len(flows) - _NAMED_FLOWS:,} more" if len(flows) > _NAMED_FLOWS else ""
        text = (
            f"ECMP put {len(flows):,} flows on the link from {collision.device} to "
            f"{collision.peer}, which they shared for {fmt.duration(collision.shared_ns)}: "
            f"{', '.join(map(_named, flows[:_NAMED_FLOWS]))}{more}. Another flow label or UDP "
            "source port can move one of them."
        )
        details = {"shared_ns": collision.shared_ns}
        yield _finding(run, report, "ecmp-collision", "info", flows[0], text, details)


def _named(flow: FlowName | VictimReport) -> str:
    on_qp = "" if flow.qp is None else f" (QP {flow.qp:#x})"
    return f"{flow.sender} to {flow.receiver}{on_qp}"


def _finding(
    run: RunFolder,
    report: Report,
    code: str,
    severity: Severity,
    flow: FlowName | VictimReport,
    text: str,
    details: dict[str, object],
) -> Finding:
    """It cites the start of the flow's connection, if the capture has that."""
    hosts = tuple(run.nodes[n].host for n in (flow.sender, flow.receiver) if n in run.nodes)
    owners = (
        connection
        for connection in report.connections
        for own, other in permutations((connection.client, connection.server))
        if (own.host, other.host) == hosts and own.qp in (flow.qp, None)
    )
    owner = next(owners, None)
    frame = owner.first_frame if owner else 1
    return Finding(
        code, severity, [frame], fmt.plain(text), f"frame.number == {frame}", hosts=hosts,
        qps=() if flow.qp is None else (flow.qp,),
        connection=owner.id if owner else None,
        details={"sender": flow.sender, "receiver": flow.receiver, **details},
    )  # fmt: skip
