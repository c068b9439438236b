"""A port of a switch that stores and forwards, with a queue at each output."""

from random import Random

from nodes.link.network.ports import Frame, LinkPort
from nodes.link.network.spec import Ecn, Thresholds
from wire.capture.amendments import EXPIRED


class SwitchPort(LinkPort):
    _ecn: Thresholds | None = None

    def mark_by(self, ecn: Ecn, rng: Random) -> None:
        self._ecn, self._rng = ecn.at_rate(self.rate), rng

    def receive(self, now: int, frame: Frame) -> None:
        size = frame.size
        self.rx_packets += 1
        self.rx_bytes += size
        route, hop = frame.route, frame.hop
        if hop == route.expires_at:
            needed = len(route.ports) + 1
            why = f"{EXPIRED} at {self.device}: it was {hop + 1}, and the path needs {needed}"
            self.drop(now, frame, why)
            return
        out, frame.hop = route.ports[hop], hop + 1
        if frame.urgent:
            out.urgent.append(frame)
        elif not (out.awake or self.pausing) and out.free_at <= now and out.paused_at is None:
            out.transmit(now, frame)  # nothing waits there
            return
        elif self.buffer.admit(now, self, size):
            frame.ingress = self
            out.queue.append(frame)
            out.queued += size
            out.depths.note(now, out.queued)
        else:
            out.drop(now, frame, f"the buffer was full at the port from {out}")
            return
        if not out.awake:
            out.wake(now)

    def _has_data(self) -> bool:
        return self.queued > 0

    def _take(self, now: int) -> Frame | None:
        if not self.queue:
            return None
        frame = self.queue.popleft()
        self.queued = behind = self.queued - frame.size
        self.depths.note(now, behind)
        self.buffer.release(now, frame.ingress, frame.size)
        if (ecn := self._ecn) and behind > ecn.kmin and self._marks(ecn, behind):
            self.marks += 1
            self.marks_so_far.note(now, self.marks)
            frame.marked = True
        return frame

    def _marks(self, ecn: Thresholds, behind: int) -> bool:
        if behind > ecn.kmax:
            return True
        return self._rng.random() < ecn.pmax * (behind - ecn.kmin) / (ecn.kmax - ecn.kmin)
