"""One TCP connection: its states, its handshakes and its receiving half."""

import errno
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Protocol

from nodes.base.env import Env
from nodes.base.giving_up import GiveUp, log_giving_up
from nodes.tcp.ip import Flow
from nodes.tcp.sender import Sender
from nodes.tcp.settings import TcpSettings
from wire.iwarp.reassembly import SEQ_MASK, Reassembly, unwrap
from wire.iwarp.segment import Segment, parse_options, syn_options
from wire.layers.overlay import ACK, FIN, RST, SYN

_MAX_WINDOW = 0xFFFF
_MAX_SCALE = 14
_DEFAULT_MSS = 536
_MIN_MSS = 64
_SEND_BUFFER_SEGMENTS = 64
_HALF_OPEN_PIECES, _OPEN_PIECES = 64, 4096  # segments held out of order
_MAX_SYN_INTERVAL_NS = 120_000_000_000
# Long enough for a prompt answer to carry the ACK, too short to hold a sender up.
_ACK_DELAY_NS = 1_000_000


class State(Enum):
    SYN_SENT = auto()
    SYN_RECEIVED = auto()
    ESTABLISHED = auto()
    FIN_WAIT_1 = auto()
    FIN_WAIT_2 = auto()
    CLOSE_WAIT = auto()
    CLOSING = auto()
    LAST_ACK = auto()
    TIME_WAIT = auto()
    CLOSED = auto()


ON_CLOSE = {State.ESTABLISHED: State.FIN_WAIT_1, State.CLOSE_WAIT: State.LAST_ACK}
ON_FIN = {
    State.ESTABLISHED: State.CLOSE_WAIT,
    State.FIN_WAIT_1: State.CLOSING,
    State.FIN_WAIT_2: State.TIME_WAIT,
}
ON_FIN_ACKNOWLEDGED = {
    State.FIN_WAIT_1: State.FIN_WAIT_2,
    State.CLOSING: State.TIME_WAIT,
    State.LAST_ACK: State.CLOSED,
}


class User(Protocol):
    """What a connection tells the layer above, until that layer closes or aborts it."""

    def connected(self) -> None: ...

    def received(self, data: memoryview) -> None:
        """The view is good only during the call."""

    def writable(self) -> None: ...

    def ended(self, error: int) -> None:
        """With 0 the peer has sent all it will; with an errno the connection is gone."""


class Connection:
    def __init__(
        self,
        env: Env,
        settings: TcpSettings,
        name: str,
        mss: int,
        flow: Flow,
        forget: Callable[[], None],
    ) -> None:
        self.name = name
        self.flow = flow
        self.state = State.CLOSED
        self.user: User | None = None
        self._env, self._settings = env, settings
        self._output, self._forget = flow.send, forget
        fixed = settings.initial_sequence
        self._iss = env.rng.getrandbits(32) if fixed is None else fixed
        self.sender = Sender(
            env, settings, name, self._iss + 1, flow.schedule, self._emit, self._give_up
        )
        self.sender.timer.peer = flow.liveness
        self._state_timer = env.timer("a TCP handshake or timewait", self._state_expired)
        self._ack_timer = env.timer("a delayed TCP ACK", self._acknowledge)
        self._syns = 0
        self._born = env.now()
        self._own_mss = mss
        self._scaling = True
        self._own_scale = min((settings.receive_buffer >> 16).bit_length(), _MAX_SCALE)
        self._peer_scale = 0
        # Small until the user shows interest, so that a half-open connection can hold little.
        self._stream = Reassembly(max_pieces=_HALF_OPEN_PIECES)
        self._buffer = min(settings.receive_buffer, _MAX_WINDOW)
        self._held: bytearray | None = None
        self._peer_fin: int | None = None
        self._finished = False
        self._window_seq = 0
        self._unacknowledged = 0

    @property
    def mss(self) -> int:
        return self.sender.mss

    @property
    def room(self) -> int:
        """How many more segments the send buffer wants."""
        return _SEND_BUFFER_SEGMENTS - len(self.sender.unsent)

    @property
    def busy(self) -> bool:
        """Whether the peer would miss something if this node stopped now."""
        return not self.sender.idle or self._ack_timer.armed

    @property
    def acknowledged(self) -> int:
        """How many of our bytes the peer has acknowledged."""
        return self.sender.una - self._iss - 1

    def connect(self) -> None:
        self.state = State.SYN_SENT
        self._send_syn()

    def answer(self, syn: Segment) -> None:
        self.state = State.SYN_RECEIVED
        self._take_syn(syn)
        self._send_syn()

    def write(self, pieces: Sequence[bytes], align: bool = True) -> None:
        """With `align`, each piece starts a segment. Bulk writers keep within `room`."""
        self.sender.write(pieces, align)
        self.sender.transmit()

    def pause(self) -> None:
        """Keeps what arrives from now on, which closes the window as it fills."""
        self._held = bytearray()

    def resume(self) -> None:
        """Delivers what was kept, and opens the window to the whole receive buffer."""
        held, self._held = self._held, None
        self._buffer, self._stream.max_pieces = self._settings.receive_buffer, _OPEN_PIECES
        if held:
            self._acknowledge()
            self._deliver(memoryview(held))
            if self._finished and self.user:
                self.user.ended(0)

    def close(self) -> None:
        """Sends a FIN after what was written. What still arrives is acknowledged and dropped."""
        self.user = self._held = None
        if self.state in ON_CLOSE:
            self._enter(ON_CLOSE[self.state])
            self.sender.finish()
            self.sender.transmit()
        elif self.state in (State.SYN_SENT, State.SYN_RECEIVED):
            self.abort()

    def abort(self) -> None:
        self.user = None
        if self.state not in (State.SYN_SENT, State.TIME_WAIT, State.CLOSED):
            self._emit(self.sender.high, RST | ACK)
        self.discard()

    def discard(self) -> None:
        """Forgets the connection without a word to the peer."""
        if self.state is not State.CLOSED:
            self._enter(State.CLOSED)

    def yields_to(self, syn: Segment) -> bool:
        """Whether a SYN may reuse this connection's ports (RFC 1122, 4.2.2.13)."""
        beyond = unwrap(syn.seq, self._stream.next) > self._stream.next
        return self.state is State.TIME_WAIT and beyond

    def receive(self, segment: Segment) -> None:
        """Takes one segment of a burst, after which `end_burst` must follow."""
        if self.state is State.SYN_SENT:
            self._receive_in_syn_sent(segment)
            return
        flags, payload, expected = segment.flags, segment.payload, self._stream.next
        seq = unwrap(segment.seq, expected)
        edge = expected + self._window()
        if flags & (RST | SYN):
            self._receive_control(flags, seq, edge)
            return
        if seq > edge or seq + len(payload) + (flags & FIN) < expected + self._finished:
            self._acknowledge()
            return
        if not flags & ACK or not self._receive_ack(segment, seq):
            return
        if self._finished:
            if flags & FIN:
                self._acknowledge()
            return
        if flags & FIN and self._peer_fin is None and expected <= seq + len(payload) <= edge:
            self._peer_fin = seq + len(payload)
        if payload:
            self._receive_data(seq, payload, edge, segment.merged)
        elif seq < expected or (flags & FIN and seq > expected):
            self._acknowledge()
        if self._stream.next == self._peer_fin and self.state in ON_FIN:
            self._receive_fin()

    def end_burst(self) -> None:
        """Uses the room that the burst's ACKs made, and acknowledges its data once."""
        if self.state is State.CLOSED:
            return
        self.sender.flow.serve()
        self.sender.transmit()
        if self.user and self.room > 0:
            self.user.writable()
        if self._unacknowledged > 1:
            self._acknowledge()
        elif self._unacknowledged and not self._ack_timer.armed:
            self._ack_timer.start(_ACK_DELAY_NS)

    def _receive_in_syn_sent(self, segment: Segment) -> None:
        flags = segment.flags
        if flags & ACK and segment.ack != self.sender.una & SEQ_MASK:
            if not flags & RST:
                self._output(segment.ack, 0, RST, 0, (b"",), b"")
        elif flags & RST:
            if flags & ACK:
                self._fail(errno.ECONNREFUSED, "the peer answered the SYN with a reset")
        elif flags & SYN and flags & ACK:
            self._take_syn(segment)
            self._acknowledge()
            self._establish()
        elif flags & SYN:
            self.answer(segment)

    def _receive_control(self, flags: int, seq: int, edge: int) -> None:
        """RFC 5961: only a reset with the very next number counts, and a SYN is challenged."""
        expected = self._stream.next
        if not flags & RST:
            if self.state is State.SYN_RECEIVED and seq == expected - 1 and not flags & ACK:
                self._emit_syn()
            else:
                self._acknowledge()
        elif self.state is State.TIME_WAIT:
            return
        elif expected <= seq <= expected + self._finished:
            self._fail(errno.ECONNRESET, "the peer sent a reset")
        elif expected < seq <= edge:
            self._acknowledge()

    def _receive_ack(self, segment: Segment, seq: int) -> bool:
        """Whether the rest of the segment is to be processed."""
        sender = self.sender
        ack = unwrap(segment.ack, sender.una)
        if self.state is State.SYN_RECEIVED:
            if ack != sender.una:
                self._output(segment.ack, 0, RST, 0, (b"",), b"")
                return False
            self._establish()
        if ack > sender.high:
            self._acknowledge()
            return False
        # A segment that was overtaken must not bring an old window back.
        if ack > sender.una or (ack == sender.una and seq >= self._window_seq):
            self._window_seq = seq
            bare = not segment.payload and not segment.flags & FIN
            sender.acknowledged(ack, segment.window << self._peer_scale, bare)
            if self.user is None and self.state in ON_FIN_ACKNOWLEDGED and sender.idle:
                self._enter(ON_FIN_ACKNOWLEDGED[self.state])
        return self.state is not State.CLOSED

    def _receive_data(self, seq: int, payload: memoryview, edge: int, segments: int) -> None:
        stream = self._stream
        limit = edge if self._peer_fin is None else min(edge, self._peer_fin)
        ordinary = seq == stream.next and not stream.early
        if seq + len(payload) > limit:
            payload, ordinary = payload[: max(limit - seq, 0)], False
        self._unacknowledged += segments
        for data in stream.add(seq, payload):
            self._deliver(data)
        if not ordinary and self.state is not State.CLOSED:
            # At once, and for each segment beyond a gap, since the peer counts them to find a loss.
            for _ in range(segments if seq > stream.next else 1):
                self._acknowledge()

    def _deliver(self, data: memoryview) -> None:
        if self._held is not None:
            self._held += data
        elif self.user:
            self.user.received(data)

    def _receive_fin(self) -> None:
        self._finished = True
        self._enter(ON_FIN[self.state])
        self._unacknowledged = 2
        self.sender.go_on()
        if self.user and not self._held:
            self.user.ended(0)

    def _take_syn(self, syn: Segment) -> None:
        mss, scale = parse_options(syn.options)
        self._scaling = scale is not None
        if scale is None:
            self._own_scale = 0
        self._peer_scale = min(scale or 0, _MAX_SCALE)
        self._stream.next = self._window_seq = syn.seq + 1
        self.sender.open(min(max(mss or _DEFAULT_MSS, _MIN_MSS), self._own_mss), syn.window)

    def _send_syn(self) -> None:
        interval = self._settings.initial_rto << self._syns
        self._state_timer.start(min(interval, _MAX_SYN_INTERVAL_NS))
        self._syns += 1
        self._emit_syn()

    def _emit_syn(self) -> None:
        flags = SYN if self.state is State.SYN_SENT else SYN | ACK
        options = syn_options(self._own_mss, self._own_scale if self._scaling else None)
        window = min(self._buffer, _MAX_WINDOW)
        self._output(self._iss, self._stream.next, flags, window, (b"",), options)

    def _establish(self) -> None:
        if self._syns == 1:
            self.sender.measure(self._env.now() - self._born)
        self._enter(State.ESTABLISHED)
        if self.user:
            self.user.connected()

    def _window(self) -> int:
        return self._buffer - len(self._held) if self._held else self._buffer

    def _emit(self, seq: int, flags: int, payloads: Sequence[bytes] = (b"",)) -> None:
        if self._unacknowledged:
            self._unacknowledged = 0
            self._ack_timer.stop()
        window = min(self._window() >> self._own_scale, _MAX_WINDOW)
        self._output(seq, self._stream.next + self._finished, flags, window, payloads, b"")

    def _acknowledge(self) -> None:
        self._emit(self.sender.high, ACK)

    def _enter(self, state: State) -> None:
        self.state = state
        self._state_timer.stop()
        if state in (State.FIN_WAIT_2, State.TIME_WAIT):
            self._state_timer.start(self._settings.time_wait)
        elif state is State.CLOSED:
            self._unacknowledged = 0
            self._ack_timer.stop()
            self.sender.stop()
            self._forget()
            self.sender.flow.serve()

    def _state_expired(self) -> None:
        if self.state in (State.FIN_WAIT_2, State.TIME_WAIT):
            self.discard()
        elif self._syns > self._settings.syn_retries:
            log_giving_up(self._env, "tcp", GiveUp.SYN_RETRIES, self._syns, connection=self.name)
            self._fail(errno.ETIMEDOUT, f"{self._syns} SYNs went unanswered")
        else:
            self._env.counters["tcp_retransmits"] += 1
            self._env.log(
                "tcp", "tcp-retransmit", why="the SYN was not answered", connection=self.name
            )
            self._send_syn()

    def _give_up(self) -> None:
        tries = self._settings.retries + 1
        log_giving_up(self._env, "tcp", GiveUp.TCP_RETRIES, tries, connection=self.name)
        self._fail(errno.ETIMEDOUT, f"no answer to {self._settings.retries} retries")

    def _fail(self, error: int, why: str) -> None:
        self._env.log("tcp", "tcp-failed", why=why, connection=self.name, state=self.state.name)
        user, self.user = self.user, None
        self.discard()
        if user:
            user.ended(error)
