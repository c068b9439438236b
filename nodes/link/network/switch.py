"""A port of a switch that stores and forwards, with a queue for each priority at each output."""

from random import Random

from nodes.link.network.event_queue import Call, wire_time
from nodes.link.network.ports import Cause, Frame, Lane, LinkPort
from nodes.link.network.spec import Ecn, Thresholds
from wire.capture.amendments import EXPIRED


class SwitchPort(LinkPort):
    watchdog = 0  # the longest pause that it puts up with, if there is a limit
    _ecn: Thresholds | None = None

    def mark_by(self, ecn: Ecn, rng: Random) -> None:
        self._ecn, self._rng = ecn.at_rate(self.rate), rng

    def receive(self, now: int, frame: Frame) -> None:
        size = frame.size
        self.rx_packets += 1
        self.rx_bytes += size
        route, hop = frame.route, frame.hop
        if hop == route.expires_at:
            needed = len(route.lanes)
            why = f"{EXPIRED} at {self.device}: it was {hop + 1}, and the path needs {needed}"
            self.drop(now, frame, "hop_limit", why)
            return
        ingress = route.lanes[hop].peer
        frame.hop = hop = hop + 1
        lane = route.lanes[hop]
        out = lane.port
        if lane.closed:
            out.drop(now, frame, "closed", lane.closed)
            return
        if route.urgent:
            lane.queue.append(frame)
        elif not (out.awake or ingress.pausing) and out.free_at <= now and lane.paused_at is None:
            out.transmit(now, frame)  # nothing waits there
            return
        elif self.buffer.admit(now, ingress, size):
            lane.queue.append(frame)
            lane.queued += size
            out.queued += size
            out.depths.note(now, out.queued)
            if ingress.pausing and not ingress.blames:
                ingress.blames = self._cause(now, ingress, lane)
        else:
            out.drop(now, frame, "buffer_full", f"the buffer was full at the port from {out}")
            return
        if not out.awake:
            out.wake(now)

    def _cause(self, now: int, ingress: Lane, lane: Lane) -> Cause:
        """A frame for `lane` has made `ingress` pause. A queue that pauses built is no cause."""
        if lane.queued * 2 < ingress.held:  # most of what it holds waits elsewhere
            lanes = (port.lanes[lane.priority] for port in self.buffer.ports)
            lane = max(lanes, key=lambda one: one.queued)
        draining = now < lane.lifted_at + wire_time(lane.queued, lane.port.rate)
        if lane.paused_by and (lane.paused_at is not None or draining):
            return lane.paused_by
        return Cause(lane, lane.queue[-1].route)

    def _leave_queue(self, now: int, lane: Lane) -> Frame:
        frame = lane.queue.popleft()
        size = frame.size
        lane.queued -= size
        self.queued -= size
        self.depths.note(now, self.queued)
        self.buffer.release(now, frame.route.lanes[frame.hop - 1].peer, size)
        return frame

    def _take(self, now: int, lane: Lane) -> Frame | None:
        if not lane.queue:
            return None
        frame = self._leave_queue(now, lane)
        if (ecn := self._ecn) and lane.queued > ecn.kmin and self._marks(ecn, lane.queued):
            self.marks += 1
            self.marks_so_far.note(now, self.marks)
            frame.marked = True
        return frame

    def _marks(self, ecn: Thresholds, behind: int) -> bool:
        if behind > ecn.kmax:
            return True
        return self._rng.random() < ecn.pmax * (behind - ecn.kmin) / (ecn.kmax - ecn.kmin)

    def _on_pause(self, now: int, lane: Lane) -> None:
        LinkPort._on_pause(self, now, lane)
        if self.watchdog and not lane.watched:
            self._watch(now, lane)

    def _watch(self, now: int, lane: Lane) -> None:
        """A lane that stays paused drops all its frames, until the pause is lifted."""
        lane.watched = False
        if lane.paused_at is None or lane.closed:
            return
        if now < (due := lane.paused_at + self.watchdog):
            lane.watched = True
            self.events.at(due, Call(self._watch, lane))
            return
        self.watchdog_trips += 1
        self._witness.tripped(lane)
        self._close(now, lane, f"the PFC watchdog closed the port from {self}")
