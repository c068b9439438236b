"""One end of a link: what it sends, and the pause frames that it sends and obeys."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from nodes.link.network.event_queue import PS, Call, Event, EventQueue, wire_time
from nodes.link.network.link_layer import LinkLayer
from nodes.link.network.timeline import PauseSeries, QueueSeries, RateSeries
from nodes.link.network.topology import Link
from wire.codec.inet import Envelope
from wire.kinds import Summary
from wire.layers.pfc import LONGEST_PAUSE, QUANTUM_BYTES
from wire.network_report import FlowName, Loss, OutageReport, PortReport

if TYPE_CHECKING:
    from nodes.link.network.buffer import SharedBuffer
    from nodes.link.network.line_rate import LineFlow

# It lies beside the eight priorities, goes first, takes no buffer and is never paused.
CNP_LANE = 8
_MOST_IDLE_REFRESHES = 32


@dataclass(eq=False)
class Route:
    """One flow's way from an adapter to an adapter."""

    sender: str
    receiver: str
    source: str  # the sender's address
    destination: str
    flow: FlowName | None  # None for ACKs, CNPs and CM messages
    lanes: list[Lane]  # by which it leaves the sender, and then each switch
    rates: RateSeries
    envelope: Envelope  # as it arrives
    urgent: bool
    expires_at: int = -1  # the hop at which its hop limit runs out
    spells: list[list[int]] = field(default_factory=list)  # from when to when it was sending
    spell_ends: int = -1  # unless another frame follows by then


class Frame(Event):
    __slots__ = (
        "datagram", "hop", "marked", "note", "original", "route", "sent_ns", "size", "summary",
    )  # fmt: skip

    def __init__(self, datagram: bytes, size: int, route: Route, sent_ns: int) -> None:
        self.datagram = datagram
        self.size = size  # in a buffer; on the wire a gap follows it
        self.route = route
        self.sent_ns = sent_ns
        self.hop = 0  # of the lane that holds it, or has sent it
        self.marked = False
        self.note = ""  # what fault rules have done to it on the way
        self.original = b""  # if they have corrupted it
        self.summary: Summary | None = None  # once one of them has looked at it

    def altered(self, datagram: bytes, original: bytes, note: str) -> Frame:
        copy = Frame(datagram, self.size, self.route, self.sent_ns)
        copy.hop, copy.marked, copy.summary = self.hop, self.marked, self.summary
        copy.original, copy.note = original, note
        return copy

    def happen(self, now: int) -> None:
        """It has crossed a link."""
        self.route.lanes[self.hop].peer.port.receive(now, self)


class Cause(NamedTuple):
    """Where a pause began: the lane that was sent too much, and a flow that sent it."""

    lane: Lane
    route: Route


class Lane:
    """One priority at one port."""

    peer: Lane

    def __init__(self, port: LinkPort, priority: int, lossless: bool) -> None:
        self.port, self.priority, self.lossless = port, priority, lossless
        # Sending
        self.queue: deque[Frame] = deque()
        self.senders: deque[LineFlow] = deque()  # at an adapter, those that wait for a turn
        self.queued = self.served = self.lifted_at = 0
        self.paused_at: int | None = None
        self.paused_by: Cause | None = None
        self.closed = port.closed  # why it drops all that comes, if it does
        self.watched = False  # whether the watchdog is due to look at it
        self.routes: list[Route] = []  # of the flows that have used it
        # Receiving: the bytes of its frames in the shared buffer, and in its headroom
        self.held = self.overflow = self.headroom = 0
        self.pausing = self.refreshing = False
        self.blames: Cause | None = None
        self.refresh_at = self.idle_refreshes = self.seen_holding = 0


class Witness(Protocol):
    """What ports tell the network as a whole."""

    def dropped(self, port: LinkPort, frame: Frame, reason: Loss, why: str) -> None: ...

    def altered(self, frame: Frame) -> None:
        """It has arrived with a mark or a note."""

    def sent_pause(self, lane: Lane, quanta: int) -> None: ...

    def pause_ends(self, now: int, lane: Lane) -> None: ...

    def stuck(self, port: LinkPort) -> None:
        """It has kept its peer paused for long, and none of its frames has moved on."""

    def tripped(self, lane: Lane) -> None:
        """The watchdog has closed it."""


class LinkPort(Event, ABC):
    # CPython is slow with this many attributes in a dictionary.
    __slots__ = (
        "_data_lanes",
        "_gap",
        "_only",
        "_owed",
        "_served",
        "_timed_rate",
        "_timed_size",
        "_wire_time",
        "_witness",
        "awake",
        "buffer",
        "closed",
        "depths",
        "device",
        "dropped_bytes",
        "drops",
        "drops_so_far",
        "events",
        "free_at",
        "lanes",
        "latency",
        "layer",
        "link",
        "mac",
        "marks",
        "marks_so_far",
        "outage",
        "paused_at",
        "pauses",
        "pauses_sent",
        "peer",
        "queued",
        "rate",
        "rx_bytes",
        "rx_packets",
        "tap",
        "tx_bytes",
        "tx_packets",
        "urgent",
        "watchdog_trips",
    )  # fmt: skip
    peer: LinkPort
    tap: Callable[[int, Frame], None] | None
    """Takes the frames that it has sent, if a fault rule stands in front of the peer."""

    def __init__(
        self,
        events: EventQueue,
        layer: LinkLayer,
        witness: Witness,
        link: Link,
        device: str,
        mac: bytes,
        buffer: SharedBuffer,
    ) -> None:
        self.events = events
        self.link = link
        self.device = device
        self.mac = mac
        self.rate = link.rate
        self.latency = link.latency * PS
        self.buffer = buffer
        self.layer = layer
        self._gap = layer.gap
        self._witness = witness
        self.outage: OutageReport | None = None  # that has taken its link down
        self.closed = ""
        self.lanes: dict[int, Lane] = {}
        self._data_lanes: list[Lane] = []
        self._only: Lane | None = None  # while there is just one of those
        self._served = 0  # of the lane whose turn came last, before that turn
        self.urgent: deque[Frame] = deque()
        self.free_at = 0
        self.paused_at: int | None = None  # since when some priority has been paused
        self.awake = False  # whether `happen` is due or under way
        self._timed_size = self._timed_rate = self._wire_time = 0  # of the last frame
        self._owed: list[Lane] = []  # those with a pause frame to send
        self.tx_packets = self.tx_bytes = self.rx_packets = self.rx_bytes = 0
        self.drops = self.dropped_bytes = self.marks = self.pauses_sent = self.queued = 0
        self.watchdog_trips = 0
        self.depths, self.pauses = QueueSeries(), PauseSeries()
        self.marks_so_far, self.drops_so_far = QueueSeries(), QueueSeries()

    def __str__(self) -> str:
        return f"{self.device} to {self.peer.device}"

    def lane(self, priority: int, lossless: bool = False) -> Lane:
        """Makes it at both ends of the link, when it is first needed."""
        if priority not in self.lanes:
            near, far = (port._add_lane(priority, lossless) for port in (self, self.peer))
            near.peer, far.peer = far, near
        return self.lanes[priority]

    def _add_lane(self, priority: int, lossless: bool) -> Lane:
        lane = self.lanes[priority] = Lane(self, priority, lossless)
        if priority == CNP_LANE:
            lane.queue = self.urgent
        else:
            self._only = None if self._data_lanes else lane
            self._data_lanes.append(lane)
        return lane

    @abstractmethod
    def receive(self, now: int, frame: Frame) -> None:
        """The last bit of a frame has arrived."""

    @abstractmethod
    def _take(self, now: int, lane: Lane) -> Frame | None: ...

    def _runs(self) -> bool:
        """Whether its senders can take their turns."""
        return False

    def _leave_queue(self, now: int, lane: Lane) -> Frame:
        return lane.queue.popleft()

    def wake(self, now: int) -> None:
        """There may be something to send."""
        if not self.awake:
            self.awake = True
            self.events.at(max(now, self.free_at), self)

    def send_now(self, now: int) -> None:
        """As `wake`, but within the present event, which saves scheduling another."""
        if not self.awake and self.free_at <= now:
            self.awake = True
            self.happen(now)
        else:
            self.wake(now)

    def happen(self, now: int) -> None:
        """The link is free for the next frame."""
        if self._owed:
            self._send_pause(now, self._owed.pop(0))
        elif self.urgent:
            self.transmit(now, self.urgent.popleft())
        elif lane := self._only:
            if lane.paused_at is None and (frame := self._take(now, lane)) is not None:
                self.transmit(now, frame)
        elif (lane := self._next_lane()) and (frame := self._take(now, lane)) is not None:
            self._served = max(self._served, lane.served)  # an idle lane saves nothing up
            lane.served = self._served + frame.size + self._gap
            self.transmit(now, frame)
        lane = self._only
        more = (
            lane.paused_at is None and (lane.queue or (lane.senders and self._runs()))
            if lane
            else self._next_lane()
        )
        if more or self.urgent or self._owed:
            self.events.at(self.free_at if self.free_at > now else now, self)
        else:
            self.awake = False

    def _next_lane(self) -> Lane | None:
        """Busy priorities share the link equally, by bytes."""
        best = None
        for lane in self._data_lanes:
            if lane.paused_at is None and (best is None or lane.served < best.served):
                best = lane if lane.queue or (lane.senders and self._runs()) else best
        return best

    def transmit(self, now: int, frame: Frame) -> None:
        self.tx_packets += 1
        self.tx_bytes += frame.size
        if frame.size != self._timed_size or self.rate != self._timed_rate:
            self._timed_size, self._timed_rate = frame.size, self.rate
            self._wire_time = wire_time(frame.size + self._gap, self.rate)
        self.free_at = end = now + self._wire_time
        self.events.at(end + self.latency, frame if self.tap is None else Call(self.tap, frame))

    def drop(self, now: int, frame: Frame, reason: Loss, why: str) -> None:
        self.count_drop(now, frame)
        self._witness.dropped(self, frame, reason, why)

    def count_drop(self, now: int, frame: Frame) -> None:
        self.drops += 1
        self.drops_so_far.note(now, self.drops)
        self.dropped_bytes += frame.size

    def _close(self, now: int, lane: Lane, why: str) -> None:
        lane.closed = why
        while why and lane.queue:
            frame = (
                lane.queue.popleft() if lane.queue is self.urgent else self._leave_queue(now, lane)
            )
            self.drop(now, frame, "closed", why)

    def set_outage(self, now: int, outage: OutageReport | None) -> None:
        """A link that goes down loses what waits for it, and forgets its pauses."""
        self.outage, self.closed = outage, ""
        if outage:
            self.closed = f"the link {self.link} is down"
            if len(outage.ends) == 1:
                self.closed += f", with {outage}"
        self._owed.clear()
        for lane in self.lanes.values():
            self._lift(now, lane)
            self._close(now, lane, self.closed)
            if lane.pausing:
                self.set_pausing(now, lane, True)

    # PFC

    def set_pausing(self, now: int, lane: Lane, pausing: bool) -> None:
        """Tells the peer to stop or to go on, as soon as the frame on the wire has ended."""
        lane.pausing, lane.idle_refreshes, lane.blames = pausing, 0, None
        self._owe_pause(now, lane)

    def _owe_pause(self, now: int, lane: Lane) -> None:
        if not (self.outage or lane in self._owed):
            self._owed.append(lane)
            self.wake(now)

    def _send_pause(self, now: int, lane: Lane) -> None:
        self.free_at = now + wire_time(self.layer.smallest + self._gap, self.rate)
        arrival = self.peer._on_pause if lane.pausing else self.peer._lift
        self.events.at(self.free_at + self.latency, Call(arrival, lane.peer))
        self._witness.sent_pause(lane, LONGEST_PAUSE if lane.pausing else 0)
        if lane.pausing:
            self.pauses_sent += 1
            lane.peer.paused_by = lane.blames or lane.peer.paused_by
            lane.seen_holding = lane.held + lane.overflow
            lane.refresh_at = now + wire_time(LONGEST_PAUSE * QUANTUM_BYTES // 2, self.rate)
            if not lane.refreshing:
                lane.refreshing = True
                self.events.at(lane.refresh_at, Call(self._refresh, lane))

    def _refresh(self, now: int, lane: Lane) -> None:
        """Repeats a pause before it runs out.

        The peer waits for the frame that lifts it, so where nothing moves the repeats can end.
        Otherwise a deadlock would fill the capture, and the run could never be seen to stall.
        """
        if lane.pausing and now < lane.refresh_at:
            self.events.at(lane.refresh_at, Call(self._refresh, lane))
            return
        lane.refreshing = False
        if not lane.pausing:
            return
        if lane.held + lane.overflow != lane.seen_holding:
            lane.idle_refreshes = 0
        else:
            lane.idle_refreshes += 1
            self._witness.stuck(self)
        if lane.idle_refreshes <= _MOST_IDLE_REFRESHES:
            self._owe_pause(now, lane)

    def _on_pause(self, now: int, lane: Lane) -> None:
        if lane.paused_at is None and not self.outage:
            lane.paused_at = now
            if self.paused_at is None:
                self.paused_at = now

    def _lift(self, now: int, lane: Lane) -> None:
        if lane.paused_at is None or self.paused_at is None:
            return
        self._witness.pause_ends(now, lane)
        lane.paused_at, lane.lifted_at, lane.closed = None, now, self.closed
        if self._only or all(other.paused_at is None for other in self._data_lanes):
            self.pauses.add(self.paused_at, now)
            self.paused_at = None
        self.wake(now)

    # Results

    def time_paused(self, now: int) -> int:
        unlifted = 0 if self.paused_at is None else max(now - self.paused_at, 0)
        return self.pauses.total + unlifted

    def report(self, now: int) -> PortReport:
        return PortReport(
            device=self.device,
            peer=self.peer.device,
            mac=self.mac.hex(":"),
            rate_bps=self.link.rate,
            tx_packets=self.tx_packets,
            tx_bytes=self.tx_bytes,
            rx_packets=self.rx_packets,
            rx_bytes=self.rx_bytes,
            drops=self.drops,
            dropped_bytes=self.dropped_bytes,
            marks=self.marks,
            pauses_sent=self.pauses_sent,
            paused_ns=self.time_paused(now) // PS,
            peak_queue_bytes=self.depths.peak,
            queued_bytes=self.queued + sum(frame.size for frame in self.urgent),
            watchdog_trips=self.watchdog_trips,
        )
