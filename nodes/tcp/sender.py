"""The sending half of a TCP connection: windows, retransmission and zero-window probes.

Sequence numbers here never wrap. The congestion window counts segments, as Linux's does.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from nodes.base.env import Env
from nodes.base.events import IwarpEvent
from nodes.base.timers import Callback
from nodes.link.scheduler.flow import AcknowledgedFlow
from nodes.tcp.settings import TcpSettings
from nodes.tcp.timer import RetransmissionTimer
from wire.layers.overlay import ACK, FIN, PSH

MAX_RTO_NS = 120_000_000_000
_INITIAL_CWND = 10
_DUPLICATE_ACKS = 3

OpenFlow = Callable[[Callback], AcknowledgedFlow]
"""Asks the port's scheduler for a flow to the peer."""


class Emit(Protocol):
    def __call__(self, seq: int, flags: int, payloads: Sequence[bytes] = (b"",)) -> None:
        """Sends consecutive segments, the first of which starts at `seq`."""


class Sender:
    def __init__(
        self,
        env: Env,
        settings: TcpSettings,
        name: str,
        first: int,
        open_flow: OpenFlow,
        emit: Emit,
        give_up: Callable[[], None],
    ) -> None:
        self.una = self._nxt = self.high = self._written = self._edge = first
        self.mss = 0
        self.unsent: deque[bytes] = deque()
        self._flight: deque[bytes] = deque()
        self._fin: int | None = None
        self._awaited: deque[tuple[int, Callback]] = deque()
        self._env, self._settings, self._name = env, settings, name
        self._emit, self._give_up = emit, give_up
        self.flow = open_flow(self.transmit)
        self._weight = 1
        self.timer = RetransmissionTimer(env, self._expired)
        self._barrier: int | None = None
        self._pause = 0
        self._pause_timer = env.timer("a pause in a TCP stream", self.go_on)
        self._cwnd: float = _INITIAL_CWND
        self._ssthresh: float = self.flow.ceiling
        self._duplicates = 0
        self._recover = first - 1
        self._recovering = False
        self._rto = settings.initial_rto
        self._srtt: int | None = None
        self._rttvar = 0
        self._timed: tuple[int, int] | None = None  # the ACK awaited, and when its data left
        self._backoff = 0
        self._unanswered = 0

    @property
    def idle(self) -> bool:
        """Whether all that was written, and the FIN if there is one, has been acknowledged."""
        return self.una == self._written + (self._fin is not None)

    def open(self, mss: int, window: int) -> None:
        self.mss = mss
        self._weight = self.flow.weight(mss)
        self._edge = self.una + window

    def write(self, pieces: Sequence[bytes], align: bool) -> None:
        mss = self.mss
        self._written += sum(map(len, pieces))
        if not align:
            pieces = [b"".join([self.unsent.pop(), *pieces] if self.unsent else pieces)]
        for piece in pieces:
            if len(piece) <= mss:
                self.unsent.append(piece)
            else:
                self.unsent.extend(piece[at : at + mss] for at in range(0, len(piece), mss))

    def when_acknowledged(self, callback: Callback) -> None:
        """Calls back once the peer has all that has been written so far."""
        self._awaited.append((self._written, callback))

    def finish(self) -> None:
        self._fin = self._written

    def wait(self, pause: int) -> None:
        """Sends nothing more until `pause` after all that is written has been acknowledged."""
        self._barrier, self._pause = self._written, pause
        self.transmit()

    def go_on(self) -> None:
        self._barrier = None
        self._pause_timer.stop()
        self.transmit()

    def stop(self) -> None:
        self._barrier = None
        self._pause_timer.stop()
        self.timer.stop()
        self._rewind()
        self.unsent.clear()
        self._fin = None

    def transmit(self) -> None:
        """Sends all that the peer's window, the congestion window and the port's allow."""
        if self.una == self._barrier:
            if not self._pause_timer.armed:
                self._pause_timer.start(self._pause)
            return
        if self.unsent:
            self._transmit_data()
        if self._nxt == self._fin and self._barrier is None:
            self._emit(self._nxt, FIN | ACK)
            self._nxt = self.high = self._nxt + 1
        waits_for_peer = self._nxt > self.una or (self.unsent and self._edge <= self._nxt)
        if waits_for_peer and not self.timer.armed:
            self._arm()

    def _transmit_data(self) -> None:
        unsent, weight = self.unsent, self._weight
        # Each duplicate ACK means that a segment has left the network (RFC 3042, RFC 5681).
        count = min(int(self._cwnd) + self._duplicates - len(self._flight), len(unsent))
        room = min(self._edge, self._barrier or self._edge) - self._nxt
        if not self._flight and 0 < room < len(unsent[0]):
            head = unsent.popleft()
            unsent.extendleft((head[room:], head[:room]))
        if count <= 0 or room < len(unsent[0]):
            return
        granted = self.flow.take(count * weight, weight)
        run, size = [], 0
        for _ in range(granted // weight):
            if size + len(unsent[0]) > room:
                break
            size += len(unsent[0])
            run.append(unsent.popleft())
        self.flow.release(granted - len(run) * weight)
        if not run:
            return
        seq = self._nxt
        if not self._flight:
            self._arm()
        self._nxt += size
        self._flight.extend(run)
        if seq < self.high:
            self._env.counters["tcp_retransmits"] += len(run)
        elif self._timed is None:
            self._timed = self._nxt, self._env.now()
        self.high = max(self.high, self._nxt)
        self._emit(seq, PSH | ACK, run)

    def acknowledged(self, ack: int, window: int, bare: bool) -> None:
        """Takes an ACK between `una` and `high`. A bare one came with no data and no FIN."""
        edge, self._edge = self._edge, ack + window
        if ack > self.una:
            self._advance(ack)
        elif self._nxt == ack:
            # The answer to a window probe. After a close, it no longer keeps us waiting.
            if window or self._fin is None:
                self._unanswered = 0
            if window and self.timer.armed:
                self._backoff = 0
                self.timer.stop()
        elif bare and edge == self._edge:
            self._duplicated()

    def _advance(self, ack: int) -> None:
        in_flight = len(self._flight)
        _discard(self.unsent, _discard(self._flight, ack - self.una))
        acked = in_flight - len(self._flight)
        self.flow.release(acked * self._weight)
        self.una, self._nxt = ack, max(self._nxt, ack)
        self._backoff = self._unanswered = 0
        while self._awaited and self._awaited[0][0] <= ack:
            self._awaited.popleft()[1]()
        if self._timed and ack >= self._timed[0]:
            self.measure(self._env.now() - self._timed[1])
        if self._recovering and ack < self._recover:
            self._duplicates = max(self._duplicates - acked + 1, 0)
            self._resend_first("a partial ACK shows another hole")
        else:
            self._duplicates = 0
            if not self._recovering:
                growth = acked if self._cwnd < self._ssthresh else acked / self._cwnd
                self._cwnd = min(self._cwnd + growth, self.flow.ceiling)
            self._recovering = False
        if self._nxt > ack:
            self._arm()
        else:
            self.timer.stop()

    def _duplicated(self) -> None:
        self._duplicates = min(self._duplicates + 1, len(self._flight) + _DUPLICATE_ACKS)
        fresh_loss = not self._recovering and self.una > self._recover
        if self._duplicates == _DUPLICATE_ACKS and fresh_loss:
            self._cwnd = self._ssthresh = max(len(self._flight) // 2, 2)
            self._recover, self._recovering = self.high, True
            self._env.counters["tcp_fast_retransmits"] += 1
            self._resend_first("three duplicate ACKs")

    def _resend_first(self, why: str) -> None:
        self._timed = None
        self._log("tcp-retransmit", why)
        self._env.counters["tcp_retransmits"] += 1
        if self._flight:
            self._emit(self.una, PSH | ACK, (self._flight[0],))
        else:
            self._emit(self.una, FIN | ACK)

    def _expired(self) -> None:
        if self._unanswered >= self._settings.retries:
            self._give_up()
            return
        self._unanswered += 1
        self._backoff += 1
        if self._nxt == self.una:
            self._log("tcp-window-probe", "the peer's window is closed")
            self._emit(self.una - 1, ACK)
            self._arm()
            return
        self._log("tcp-retransmit", "the retransmission timer expired")
        self._env.counters["tcp_timeouts"] += 1
        if self._backoff == 1:
            self._ssthresh = max(len(self._flight) // 2, 2)
        self._cwnd, self._duplicates, self._timed = 1, 0, None
        self._recover, self._recovering = self.high, False
        self._rewind()
        self.transmit()
        self.flow.serve()

    def _rewind(self) -> None:
        """Counts all that is in flight as lost."""
        self.flow.rewind()
        self.unsent.extendleft(reversed(self._flight))
        self._flight.clear()
        self._nxt = self.una

    def measure(self, rtt: int) -> None:
        """RFC 6298. No retransmitted segment is ever timed."""
        self._timed = None
        if self._srtt is None:
            self._srtt, self._rttvar = rtt, rtt // 2
        else:
            self._rttvar += (abs(self._srtt - rtt) - self._rttvar) // 4
            self._srtt += (rtt - self._srtt) // 8
        self._rto = self._srtt + max(4 * self._rttvar, self._settings.min_rto)

    def _arm(self) -> None:
        self.timer.start(min(self._rto << min(self._backoff, 32), MAX_RTO_NS))

    def _log(self, event: IwarpEvent, why: str) -> None:
        self._env.log("tcp", event, why=why, connection=self._name, seq=self.una & 0xFFFFFFFF)


def _discard(segments: deque[bytes], count: int) -> int:
    """Takes `count` bytes off the front, and returns how many were not there to take."""
    while segments and count >= len(segments[0]):
        count -= len(segments.popleft())
    if segments and count:
        segments[0] = segments[0][count:]
        return 0
    return count
