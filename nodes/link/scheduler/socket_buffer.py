"""Keeps what is on its way to a peer within that peer's socket buffer.

RDMA expects a lossless fabric. This stands in for its link-level flow control.
What runs for each message does without min() and max(), which cost several times a comparison.
"""

from collections import deque
from collections.abc import Callable

from nodes.base.env import Env
from nodes.base.path import Path
from nodes.base.timers import MS, US, Callback
from nodes.link.media import Medium
from nodes.link.scheduler.flow import AcknowledgedFlow

_PATIENCE = 50 * MS
_SMALLEST, _MILD_FLOOR = 2, 32
_LONGEST_BURST, _SHORTEST_BURST = 60, 16  # packets between requests for an ACK
_WINDOW_UNIT = 4096  # a window counts packets of this size
_PACE = 8 * US  # for each packet, where no acknowledgement paces a long message
_SLOWEST_PACE = 64 * _PACE


class Window:
    """Packets in flight to one peer, shared in turn by all who send there."""

    def __init__(self, env: Env, ceiling: int, adaptive: bool) -> None:
        self.ceiling = self.limit = ceiling
        self.used = 0
        self.waiting: deque[Share] = deque()
        self.serving: Share | None = None
        self.epoch = 0
        self.stall = env.timer("a full window", self._write_off)
        self.adaptive = adaptive

    def serve(self) -> None:
        """Lets waiting senders go on, as far as there is room."""
        waiting = self.waiting
        if not waiting or self.serving:
            return
        while waiting and (not self.used or self.limit - self.used >= waiting[0].wanted):
            self.serving = share = waiting.popleft()
            share.waiting = False
            share.resume()
        self.serving = None
        if waiting:
            self.stall.start(_PATIENCE)
        else:
            self.stall.stop()

    def _write_off(self) -> None:
        """Packets unanswered for so long are in no buffer, and must not hold up other QPs."""
        self.epoch += 1
        self.used = 0
        self.serve()


class Share(AcknowledgedFlow):
    """One sender's part of a window. `resume` is called when a refused `take` may succeed."""

    __slots__ = (
        "_charged", "_epoch", "ack_interval", "ceiling", "held", "resume", "waiting", "wanted",
        "window",
    )  # fmt: skip

    def __init__(self, window: Window, resume: Callback) -> None:
        self.window = window
        self.resume = resume
        self.held = self.wanted = self._charged = 0
        self._epoch = window.epoch
        self.ceiling = window.ceiling
        self.ack_interval = 1
        self.waiting = False

    def weight(self, size: int) -> int:
        return min(-(-size // _WINDOW_UNIT), self.ceiling)

    def take_burst(self, packets: int) -> int:
        window = self.window
        has_room = window.used + self.held + 2 * packets <= window.limit and not window.waiting
        if has_room and packets <= _LONGEST_BURST and self._epoch == window.epoch:
            self.held += packets
            self._charged += packets
            window.used += packets
            return packets
        most = min(packets, _LONGEST_BURST, (window.limit + 1) // 2)
        return self.take(most, most if most < _SHORTEST_BURST else _SHORTEST_BURST)

    def take_responses(self, packets: int) -> bool:
        """They come to our own buffer, which is taken to be the size of the peer's."""
        granted = self.take(packets, packets)
        if granted:
            self._charge(packets - granted)
        return granted > 0

    def take(self, most: int, least: int) -> int:
        window = self.window
        limit = window.limit
        if least > limit:
            least = limit
        if self.waiting or self.held + least > limit:
            return 0  # its turn, or an answer to its own packets, will wake it
        room = limit - (window.used if window.used > self.held else self.held)
        if room < least or (window.waiting and window.serving is not self):
            self.waiting, self.wanted = True, least
            window.waiting.append(self)
            if not window.stall.armed:
                window.stall.start(_PATIENCE)
            return 0
        granted = most if most < room else room
        self._charge(granted)
        return granted

    def _charge(self, packets: int) -> None:
        window = self.window
        if self._epoch != window.epoch:
            self._epoch, self._charged = window.epoch, 0
        self.held += packets
        self._charged += packets
        window.used += packets

    def release(self, packets: int) -> None:
        window = self.window
        self.held -= packets
        if self._epoch == window.epoch and self._charged > self.held:
            window.used -= self._charged - self.held
            self._charged = self.held

    def acknowledged(self, packets: int) -> None:
        window = self.window
        self.release(packets if packets < self.held else self.held)
        if window.limit < window.ceiling:
            window.limit = min(window.limit + packets // 8 + 1, window.ceiling)

    def rewind(self) -> None:
        self.release(self.held)

    def back_off(self, severe: bool) -> None:
        """A loss may mean that several hosts share the peer's buffer."""
        window = self.window
        if window.adaptive:
            floor = _SMALLEST if severe else _MILD_FLOOR
            window.limit = min(window.limit, max(window.limit // 2, floor))

    def serve(self) -> None:
        if self.window.waiting:
            self.window.serve()

    def stop(self) -> None:
        self.rewind()
        self.serve()


class Pacer:
    """Lets half a window go at a time, and gives the peer time to take it in."""

    def __init__(self, env: Env, window: int, resume: Callback) -> None:
        self._burst = (window + 1) // 2
        self._pace = _PACE
        self._timer = env.timer("the pace of unacknowledged packets", resume)

    @property
    def waiting(self) -> bool:
        return self._timer.armed

    def begin(self) -> int:
        return self._burst

    def end(self, more: bool) -> None:
        if more:
            self._timer.start(self._burst * self._pace)
        if self._pace > _PACE:
            self._pace = max(self._pace * 31 // 32, _PACE)

    def overran(self) -> None:
        self._pace = min(2 * self._pace, _SLOWEST_PACE)

    def stop(self) -> None:
        self._timer.stop()


class SocketBufferScheduler:
    def __init__(self, env: Env, medium: Medium) -> None:
        self.rate: int | None = None
        self.send_cnp: Callable[[int], None] = lambda qpn: None
        self.windows: dict[str, Window] = {}
        self._env = env
        self._medium = medium

    def acknowledged(self, path: Path, resume: Callback, qpn: int | None = None) -> Share:
        if path.address not in self.windows:
            medium = self._medium
            self.windows[path.address] = Window(self._env, medium.window, medium.overflows)
        return Share(self.windows[path.address], resume)

    def unacknowledged(self, resume: Callback, qpn: int) -> Pacer:
        return Pacer(self._env, self._medium.window, resume)

    def round_trip(self, qpn: int, rtt: int) -> None:
        """There is no rate to set."""

    def congested(self, qpn: int) -> None:
        """There is no rate to cut."""
