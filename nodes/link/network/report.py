"""What a timed network adds to result.json."""

from msgspec import Struct

from nodes.link.network.event_queue import PS
from nodes.link.network.ports import LinkPort


class FlowReport(Struct, kw_only=True):
    """The work requests of one QP's send queue."""

    sender: str
    receiver: str
    qp: int
    bytes: int  # of the requests that succeeded
    start_ns: int  # when the first was posted
    completion_ns: int | None  # from then until the last completed; None unless all succeeded
    goodput_bps: int


class PortReport(Struct, kw_only=True):
    """Bytes are those of whole frames, without the gaps between them and without pause frames."""

    device: str  # a switch or a node
    peer: str
    mac: str
    rate_bps: int
    tx_packets: int
    tx_bytes: int
    rx_packets: int
    rx_bytes: int
    drops: int
    dropped_bytes: int
    marks: int
    pauses_sent: int
    paused_ns: int  # for which its peer kept it from sending
    peak_queue_bytes: int
    queued_bytes: int  # when the run ended


class NetworkReport(Struct, kw_only=True):
    flows: list[FlowReport]
    ports: list[PortReport]
    deadlock: list[str] = []  # the switches of a cycle that PFC has stopped


def port_report(port: LinkPort, now: int) -> PortReport:
    return PortReport(
        device=port.device,
        peer=port.peer.device,
        mac=port.mac.hex(":"),
        rate_bps=port.rate,
        tx_packets=port.tx_packets,
        tx_bytes=port.tx_bytes,
        rx_packets=port.rx_packets,
        rx_bytes=port.rx_bytes,
        drops=port.drops,
        dropped_bytes=port.dropped_bytes,
        marks=port.marks,
        pauses_sent=port.pauses_sent,
        paused_ns=port.time_paused(now) // PS,
        peak_queue_bytes=port.depths.peak,
        queued_bytes=port.queued + sum(frame.size for frame in port.urgent),
    )


def describe_deadlock(switches: list[str]) -> str:
    cycle = " -> ".join([*switches, switches[0]])
    return f"a PFC deadlock holds the cycle {cycle}, where each switch is paused by the next"
