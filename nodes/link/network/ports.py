"""One end of a link: what it sends, and the pause frames that it sends and obeys."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from typing import Protocol

from msgspec import Struct

from nodes.link.network.event_queue import BYTE_PS, PS, EventQueue, wire_time
from nodes.link.network.link_layer import LinkLayer
from nodes.link.network.timeline import PauseSeries, QueueSeries, RateSeries
from nodes.link.network.topology import Link
from wire.codec.inet import Envelope
from wire.layers.pfc import LONGEST_PAUSE, QUANTUM_BYTES

_MOST_IDLE_REFRESHES = 32


class Route(Struct):
    """One flow's way from a node to a node."""

    sender: str
    receiver: str
    source: str  # the sender's address
    ports: list[LinkPort]  # by which it leaves each switch
    rates: RateSeries
    envelope: Envelope  # as it arrives
    expires_at: int = -1  # the hop at which its hop limit runs out


class Frame(Struct, gc=False):
    datagram: bytes
    size: int  # in a buffer; on the wire a gap follows it
    route: Route
    urgent: bool  # a CNP: it goes first, takes no shared buffer and is never paused
    sent_ns: int
    ingress: LinkPort  # by which it entered the buffer that holds it
    hop: int = 0
    marked: bool = False


class Witness(Protocol):
    """What ports tell the network as a whole."""

    def dropped(self, port: LinkPort, frame: Frame, why: str) -> None: ...

    def marked(self, frame: Frame) -> None: ...

    def sent_pause(self, port: LinkPort, quanta: int) -> None: ...

    def stuck(self, port: LinkPort) -> None:
        """It has kept its peer paused for long, and none of its frames has moved on."""


class FrameBuffer(Protocol):
    """Holds the frames that have come in by a port, until they move on."""

    def admit(self, now: int, port: LinkPort, size: int) -> bool: ...

    def release(self, now: int, port: LinkPort, size: int) -> None: ...


class LinkPort(ABC):
    peer: LinkPort

    def __init__(
        self,
        events: EventQueue,
        layer: LinkLayer,
        witness: Witness,
        link: Link,
        device: str,
        mac: bytes,
        buffer: FrameBuffer,
    ) -> None:
        self.events = events
        self.device = device
        self.mac = mac
        self.rate = link.rate
        self.latency = link.latency * PS
        self.buffer = buffer
        self.layer = layer
        self._gap = layer.gap
        self._witness = witness
        # Sending
        self.queue: deque[Frame] = deque()
        self.urgent: deque[Frame] = deque()
        self.free_at = 0
        self.paused_at: int | None = None
        self.awake = False  # whether `_send_next` is due or under way
        # Receiving: the bytes of its frames in the shared buffer, and in its headroom
        self.held = self.overflow = self.headroom = 0
        self.pausing = False
        self._owes_pause = self._refreshing = False
        self._refresh_at = self._idle_refreshes = self._seen_holding = 0
        self.received: deque[Frame] = deque()  # at a node, those that it has not taken in yet
        self.tx_packets = self.tx_bytes = self.rx_packets = self.rx_bytes = 0
        self.drops = self.dropped_bytes = self.marks = self.pauses_sent = self.queued = 0
        self.depths, self.pauses = QueueSeries(), PauseSeries()
        self.marks_so_far, self.drops_so_far = QueueSeries(), QueueSeries()

    def __str__(self) -> str:
        return f"{self.device} to {self.peer.device}"

    @abstractmethod
    def receive(self, now: int, frame: Frame) -> None:
        """The last bit of a frame has arrived."""

    @abstractmethod
    def _take(self, now: int) -> Frame | None:
        """The next frame of the data priority."""

    @abstractmethod
    def _has_data(self) -> bool: ...

    def wake(self, now: int) -> None:
        """There may be something to send."""
        if not self.awake:
            self.awake = True
            self.events.at(max(now, self.free_at), self._send_next)

    def send_now(self, now: int) -> None:
        """As `wake`, but within the present event, which saves scheduling another."""
        if not self.awake and self.free_at <= now:
            self.awake = True
            self._send_next(now, None)
        else:
            self.wake(now)

    def _send_next(self, now: int, _: object) -> None:
        if self._owes_pause:
            self._send_pause(now)
        else:
            if self.urgent:
                frame: Frame | None = self.urgent.popleft()
            else:
                frame = self._take(now) if self.paused_at is None else None
            if frame is not None:
                self.transmit(now, frame)
        if (self.paused_at is None and self._has_data()) or self.urgent or self._owes_pause:
            self.events.then(self.free_at if self.free_at > now else now, self._send_next)
        else:
            self.awake = False

    def transmit(self, now: int, frame: Frame) -> None:
        self.tx_packets += 1
        self.tx_bytes += frame.size
        self.free_at = end = now - (-(frame.size + self._gap) * BYTE_PS // self.rate)
        self.events.then(end + self.latency, self.peer.receive, frame)

    def drop(self, now: int, frame: Frame, why: str) -> None:
        self.drops += 1
        self.drops_so_far.note(now, self.drops)
        self.dropped_bytes += frame.size
        self._witness.dropped(self, frame, why)

    # PFC

    def set_pausing(self, now: int, pausing: bool) -> None:
        """Tells the peer to stop or to go on, as soon as the frame on the wire has ended."""
        self.pausing, self._owes_pause, self._idle_refreshes = pausing, True, 0
        self.wake(now)

    def _send_pause(self, now: int) -> None:
        self._owes_pause = False
        self.free_at = now + wire_time(self.layer.smallest + self._gap, self.rate)
        self.events.at(self.free_at + self.latency, self.peer._on_pause, self.pausing)
        self._witness.sent_pause(self, LONGEST_PAUSE if self.pausing else 0)
        if self.pausing:
            self.pauses_sent += 1
            self._seen_holding = self.held + self.overflow
            self._refresh_at = now + wire_time(LONGEST_PAUSE * QUANTUM_BYTES // 2, self.rate)
            if not self._refreshing:
                self._refreshing = True
                self.events.at(self._refresh_at, self._refresh)

    def _refresh(self, now: int, _: object) -> None:
        """Repeats a pause before it runs out.

        The peer waits for the frame that lifts it, so where nothing moves the repeats can end.
        Otherwise a deadlock would fill the capture, and the run could never be seen to stall.
        """
        if self.pausing and now < self._refresh_at:
            self.events.at(self._refresh_at, self._refresh)
            return
        self._refreshing = False
        if not self.pausing:
            return
        if self.held + self.overflow != self._seen_holding:
            self._idle_refreshes = 0
        else:
            self._idle_refreshes += 1
            self._witness.stuck(self)
        if self._idle_refreshes <= _MOST_IDLE_REFRESHES:
            self._owes_pause = True
            self.wake(now)

    def time_paused(self, now: int) -> int:
        unlifted = 0 if self.paused_at is None else max(now - self.paused_at, 0)
        return self.pauses.total + unlifted

    def _on_pause(self, now: int, stop: bool) -> None:
        if stop and self.paused_at is None:
            self.paused_at = now
        elif not stop and self.paused_at is not None:
            self.pauses.add(self.paused_at, now)
            self.paused_at = None
            self.wake(now)
