"""A timed network's flows and ports in words, for the terminal."""

from collections.abc import Iterator, Sequence

from nodes.base.units import format_duration, format_rate
from wire.analysis import formatting as fmt
from wire.network_report import (
    CollisionReport,
    FlowReport,
    NetworkReport,
    OutageReport,
    PortReport,
    VictimReport,
    describe_deadlock,
)

_ROWS, _LINES, _FLOWS_NAMED = 10, 5, 3


def summary(network: NetworkReport) -> Iterator[str]:
    """The largest flows, and the ports at which most happened."""
    flows = sorted(network.flows, key=lambda flow: (flow.completion_ns is not None, -flow.bytes))
    heading: Sequence[str] = "flow", "QP", "bytes", "completion time", "slowdown", "goodput"
    yield from _table(heading, [_flow_row(flow) for flow in flows], "flows")
    busy = [port for port in network.ports if any(_trouble(port))]
    heading = "port", "bytes", "drops", "marks", "paused", "peak queue"
    rows = [_port_row(port) for port in sorted(busy, key=_trouble, reverse=True)]
    yield from _table(heading, rows, "ports")
    yield from _lines(list(map(_outage, network.outages)), "outages")
    yield from _lines(list(map(_victim, network.victims)), "victims")
    yield from _lines(list(map(_collision, network.collisions)), "collisions")
    tripped = [f"{port.device} to {port.peer}" for port in network.ports if port.watchdog_trips]
    yield from _lines([f"the PFC watchdog closed the port from {one}" for one in tripped], "ports")
    if network.deadlock:
        yield from (describe_deadlock(network.deadlock), "")


def _outage(outage: OutageReport) -> str:
    until = "on" if outage.end_ns is None else f"to {format_duration(outage.end_ns)}"
    when = f"from {format_duration(outage.start_ns)} {until}"
    if outage.rate_bps:
        return f"{outage} ran at {format_rate(outage.rate_bps)} {when}"
    return f"{outage} was down {when}, and lost {fmt.count(outage.drops, 'packet')}"


def _victim(victim: VictimReport) -> str:
    return (
        f"victim: {victim.sender} to {victim.receiver} was paused for "
        f"{format_duration(victim.paused_ns)} at {victim.held_at[0]}, because {victim.culprit} "
        f"congested the port from {' to '.join(victim.congested)}"
    )


def _collision(collision: CollisionReport) -> str:
    names = list(map(str, collision.flows[:_FLOWS_NAMED]))
    if more := len(collision.flows) - len(names):
        names.append(f"{more:,} more")
    return (
        f"ECMP collision: {', '.join(names[:-1])} and {names[-1]} shared the port from "
        f"{collision.device} to {collision.peer} for {format_duration(collision.shared_ns)}"
    )


def _lines(lines: list[str], what: str) -> Iterator[str]:
    yield from lines[:_LINES]
    if len(lines) > _LINES:
        yield f"and {len(lines) - _LINES:,} more {what} in result.json"
    if lines:
        yield ""


def _trouble(port: PortReport) -> tuple[int, ...]:
    deep = port.peak_queue_bytes > port.tx_bytes // 100
    return port.drops, port.marks, port.paused_ns, port.peak_queue_bytes if deep else 0


def _flow_row(flow: FlowReport) -> tuple[str, ...]:
    took = "unfinished" if flow.completion_ns is None else format_duration(flow.completion_ns)
    slowdown = "" if flow.slowdown is None else f"{flow.slowdown:.2f}"
    name = f"{flow.sender} to {flow.receiver}"
    return name, f"{flow.qp:#x}", f"{flow.bytes:,}", took, slowdown, format_rate(flow.goodput_bps)


def _port_row(port: PortReport) -> tuple[str, ...]:
    counts = (f"{count:,}" for count in (port.tx_bytes, port.drops, port.marks))
    name = f"{port.device} to {port.peer}"
    return name, *counts, format_duration(port.paused_ns), f"{port.peak_queue_bytes:,}"


def _table(heading: Sequence[str], rows: list[tuple[str, ...]], what: str) -> Iterator[str]:
    if not rows:
        return
    shown = [heading, *rows[:_ROWS]]
    first, *widths = (max(map(len, column)) for column in zip(*shown, strict=True))
    for name, *cells in shown:
        yield "  ".join([name.ljust(first), *map(str.rjust, cells, widths)])
    if len(rows) > _ROWS:
        yield f"and {len(rows) - _ROWS:,} more {what} in result.json"
    yield ""
