"""What a timed network adds to result.json, as a run writes it and `explain` reads it."""

from typing import Literal

from msgspec import Struct

Loss = Literal["buffer_full", "hop_limit", "closed"]
"""Why the network dropped a packet. A dead link or the watchdog closes a queue."""


class FlowReport(Struct, kw_only=True):
    """The work requests of one QP's send queue."""

    sender: str
    receiver: str
    qp: int
    bytes: int  # of the requests that succeeded
    start_ns: int  # when the first was posted
    completion_ns: int | None  # from then until the last completed; None unless all succeeded
    goodput_bps: int
    slowdown: float | None = None  # its time over what it would take alone; None if unfinished
    priority: int | None = None
    path: list[str] = []  # the switches that its requests last took; none if they were sprayed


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
    watchdog_trips: int = 0


class FlowName(Struct, frozen=True):
    """In the direction of the data, so a READ's is its responder's."""

    sender: str
    receiver: str
    qp: int | None  # the sender's; None on iWARP

    def __str__(self) -> str:
        return f"{self.sender} to {self.receiver}"


class VictimReport(Struct, kw_only=True):
    """A flow that PFC held up because of a congested port that it does not use."""

    sender: str
    receiver: str
    qp: int | None
    paused_ns: int  # at `held_at`
    held_at: tuple[str, str]  # the device and peer of the port where it waited longest
    congested: tuple[str, str]  # those of the port where the pauses began
    culprit: FlowName  # the flow that did most to fill that port's queue


class CollisionReport(Struct, kw_only=True):
    """Flows that ECMP put on one link, where they queued, although there were other ways."""

    device: str
    peer: str
    flows: list[FlowName]
    shared_ns: int  # for which at least two of them were sending


class OutageReport(Struct, kw_only=True):
    """What a fault rule did to a link or a switch."""

    name: str  # as in rules: leaf1-spine1, or spine1
    state: Literal["down", "slow"]
    ends: list[str]  # a link's two devices, or the switch alone
    rule: str
    start_ns: int
    end_ns: int | None = None  # None if it outlasted the run
    rate_bps: int | None = None  # of a slow link
    drops: int = 0

    def __str__(self) -> str:
        return f"the {'link' if len(self.ends) > 1 else 'switch'} {self.name}"


class NetworkReport(Struct, kw_only=True):
    flows: list[FlowReport]
    ports: list[PortReport]
    deadlock: list[str] = []  # the switches of a cycle that PFC has stopped
    victims: list[VictimReport] = []
    collisions: list[CollisionReport] = []
    outages: list[OutageReport] = []
    expired: list[str] = []  # for each pair of nodes, how its hop limit fell short


def describe_deadlock(switches: list[str]) -> str:
    cycle = " -> ".join([*switches, switches[0]])
    return f"a PFC deadlock holds the cycle {cycle}, where each switch is paused by the next"


class Timeline(Struct):
    """Times are nanoseconds. A value holds until the next point."""

    rates: dict[str, list[tuple[int, int]]]  # bits a second on the wire, from a node to a node
    queues: dict[str, list[tuple[int, int]]]  # the most bytes that waited at a port
    pauses: dict[str, list[tuple[int, float]]]  # the part of the time that a port was paused
    marks: dict[str, list[tuple[int, int]]] = {}  # the packets that a port has marked so far
    drops: dict[str, list[tuple[int, int]]] = {}  # and those that it has dropped
