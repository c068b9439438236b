"""One iWARP connection as rdma_cm sees it: TCP's handshake, MPA start-up, and the close."""

from __future__ import annotations

import errno
import os
from dataclasses import asdict
from enum import Enum, auto
from typing import TYPE_CHECKING

from msgspec.structs import replace

from nodes.base.giving_up import DEADLINE_TRIES, GiveUp, log_giving_up
from nodes.iwarp.cm import negotiation
from nodes.iwarp.mpa import MpaStream
from nodes.iwarp.overlay import gid_of_mac
from nodes.iwarp.rdmap.stream import CONNECTED_ACCESS, IwarpTransport, RdmapStream
from nodes.tcp.connection import Connection as TcpConnection
from nodes.tcp.connection import State as TcpState
from nodes.verbs.cm_interface import NO_PARAM, CmEventType, ConnParam, Consumer, Endpoint, Route
from nodes.verbs.qp import QueuePair
from nodes.verbs.types import QpState, VerbsError, invalid
from wire.iwarp.startup import StartupFrame, parse_startup
from wire.iwarp.terminate import StreamError

if TYPE_CHECKING:
    from nodes.iwarp.cm.manager import IwarpCm


class State(Enum):
    CONNECTING = auto()
    AWAIT_REPLY = auto()
    AWAIT_REQUEST = auto()
    REQUESTED = auto()
    AWAIT_RTR = auto()
    ESTABLISHED = auto()
    CLOSED = auto()


# How Linux's rdma_cm reports the errno with which an attempt to connect ended.
_FAILURES = {
    errno.ECONNREFUSED: CmEventType.REJECTED,
    errno.ECONNRESET: CmEventType.REJECTED,
    errno.ETIMEDOUT: CmEventType.UNREACHABLE,
}
_AWAITED = {
    State.AWAIT_REQUEST: "MPA Request (iwarp.request_timeout)",
    State.AWAIT_REPLY: "MPA Reply (iwarp.reply_timeout)",
    State.AWAIT_RTR: "RTR message (iwarp.reply_timeout)",
}


class Connection:
    _request: StartupFrame
    _param: ConnParam

    def __init__(self, cm: IwarpCm, tcp: TcpConnection, local: Endpoint, remote: Endpoint) -> None:
        self.local, self.remote = local, remote
        self.route = Route(address=remote.address, gid=gid_of_mac(remote.address))
        self.state = State.AWAIT_REQUEST
        self.consumer: Consumer | None = None
        self._cm, self._env, self._settings, self._tcp = cm, cm.env, cm.settings, tcp
        self._timer = cm.env.timer("MPA start-up", self._timed_out)
        self._qp: QueuePair | None = None
        self._stream: RdmapStream | None = None
        self._unread = b""
        self._answered = False
        self._heard_at: int | None = None  # when bytes of an FPDU last came
        tcp.user = self

    def __repr__(self) -> str:
        return f"iWARP connection {self._tcp.name} in {self.state.name}"

    # For rdma_cm

    @property
    def unanswered(self) -> bool:
        return self.state is State.REQUESTED and not self._answered

    def connect(self, qp: QueuePair, request: StartupFrame, param: ConnParam) -> None:
        self._request, self._param = request, param
        self._answered = True
        self._bind(qp)
        self._enter(State.CONNECTING, "rdma_connect")
        self._tcp.connect()

    def accept(self, param: ConnParam) -> None:
        self._check_unanswered("accept")
        if self.state is State.CLOSED:
            raise VerbsError(errno.ECONNRESET, "the client closed before its request was accepted")
        assert self.consumer is not None
        qp = self._cm.idle_qp(self.consumer, param)
        reply, agreement = negotiation.make_reply(self._settings, self._request, param)
        self._answered = True
        self._bind(qp)
        self._tcp.write([frame := bytes(reply)])
        self._open(agreement, len(frame))
        if agreement.rtr:
            self._enter(State.AWAIT_RTR, "rdma_accept")
            self._timer.start(self._settings.reply_timeout)
        else:
            self._establish("rdma_accept", b"")
        self._read_on()

    def reject(self, private_data: bytes, reason: int) -> None:
        """MPA has no room for a reason."""
        self._check_unanswered("reject")
        frame = negotiation.make_reject(self._settings, self._request, private_data)
        self._answered = True
        if self.state is State.REQUESTED:
            self._tcp.write([bytes(frame)])
            self._pause_for_foreign_peer()
            self.close("rdma_reject")

    def defer(self, timeout: int) -> None:
        """MPA has no way to ask for patience; the client waits for its own timeout."""

    def notify(self) -> None:
        """No message of the handshake can be overtaken by data."""

    def establish(self) -> None:
        raise invalid("an iWARP connection is established by the MPA Reply, with no rdma_establish")

    def qp_attributes(self) -> dict[str, object]:
        raise invalid("on iWARP the connection manager readies the QP; name it with qp_num")

    def modify_attributes(self, state: QpState) -> dict[str, object]:
        """There are none for RTS: MPA's start-up takes the QP there."""
        if self.state is State.CLOSED:
            raise invalid(f"a connection in CLOSED has no attributes for {state.name}")
        return {} if state == QpState.RTS else {"access": CONNECTED_ACCESS}

    def disconnect(self) -> None:
        if self.state not in (State.AWAIT_RTR, State.ESTABLISHED, State.CLOSED):
            raise invalid(f"cannot disconnect in {self.state.name}; destroy the id to give up")
        self.close("rdma_disconnect", error=0 if self.state is State.ESTABLISHED else errno.EINVAL)

    def destroy(self) -> None:
        self.consumer = None
        if self.state is State.REQUESTED:
            self.reject(b"", 0)
        self.close("rdma_destroy_id")
        self._cm.release(self)

    def close(self, why: str, error: int = 0, data: bytes = b"", *, reset: bool = False) -> None:
        """The one way out of every state: ends TCP, flushes the QP and tells the program."""
        state = self.state
        if state is State.CLOSED:
            return
        self._enter(State.CLOSED, why)
        self._stream, self._unread = None, b""
        # A half-open connection must not wait for a FIN that its peer may never send.
        if reset or state is State.AWAIT_REQUEST:
            self._tcp.abort()
        else:
            if self._heard_at is not None and self._tcp.state is TcpState.ESTABLISHED:
                self._pause_for_foreign_peer(since=self._heard_at)
            self._tcp.close()
        if self._qp:
            self._qp.fail(why)
        if self.consumer is None:
            self._cm.release(self)
        elif state is State.ESTABLISHED:
            self.consumer.report(CmEventType.DISCONNECTED, -error)
        elif not (state is State.REQUESTED and self._answered):
            event = _FAILURES.get(error, CmEventType.CONNECT_ERROR)
            self.consumer.report(event, -error, replace(NO_PARAM, private_data=data))

    # For TCP

    def connected(self) -> None:
        if self.state is State.CONNECTING:
            self._enter(State.AWAIT_REPLY, "TCP has connected")
            self._tcp.write([bytes(self._request)])
            self._timer.start(self._settings.reply_timeout)
        else:
            self._timer.start(self._settings.request_timeout)

    def received(self, data: memoryview) -> None:
        if self._stream:
            self._heard_at = self._env.now()
            self._stream.receive(data)
            return
        self._unread += data
        initiator = self.state is State.AWAIT_REPLY
        try:
            parsed = parse_startup(self._unread)
            if parsed is None:
                return
            negotiation.check_frame(self._settings, parsed[0], reply=initiator)
        except StreamError as error:
            self._env.drop("mpa", "bad_startup_frame", str(error), connection=self._tcp.name)
            self.close(str(error), errno.EPROTO, reset=True)
            return
        frame, self._unread = parsed[0], self._unread[parsed[1] :]
        if initiator:
            self._take_reply(frame)
        else:
            self._take_request(frame)

    def writable(self) -> None:
        if self._stream:
            self._stream.pump()

    def ended(self, error: int) -> None:
        why = f"TCP failed: {os.strerror(error)}" if error else "the peer closed the connection"
        if self._stream and self._stream.mpa.mid_fpdu:
            why += ", in the middle of an FPDU"
        self.close(why, error or (0 if self.state is State.ESTABLISHED else errno.ECONNRESET))

    # For the QP's transport

    def heard(self) -> None:
        if self.state is State.AWAIT_RTR:
            self._establish("the RTR message has come", b"")

    def qp_stopped(self) -> None:
        self._qp = None
        self.close("the QP has stopped", 0 if self.state is State.ESTABLISHED else errno.EINVAL)

    def _take_request(self, request: StartupFrame) -> None:
        self._request = request
        self._enter(State.REQUESTED, "the MPA Request has come")
        self._tcp.pause()
        self._cm.offer(self, negotiation.requested(request))

    def _take_reply(self, reply: StartupFrame) -> None:
        if reply.reject:
            self.close("the MPA Reply rejects", errno.ECONNRESET, reply.private_data)
            return
        agreement, objection = negotiation.conclude(self._request, reply, self._param)
        stream = self._open(agreement, len(bytes(self._request)))
        if objection:
            stream.terminate(objection)
            return
        if agreement.rtr:
            stream.send_rtr(agreement.rtr)
        self._establish("the MPA Reply has come", reply.private_data)
        self._read_on()

    def _bind(self, qp: QueuePair) -> None:
        IwarpTransport.of(qp).bind(self)
        self._qp = qp

    def _open(self, agreement: negotiation.Agreement, startup_bytes: int) -> RdmapStream:
        assert self._qp is not None
        self._pause_for_foreign_peer()
        mpa = MpaStream(self._env, self._settings, self._tcp, agreement, startup_bytes)
        self._env.log("mpa", "mpa-negotiated", connection=self._tcp.name, **asdict(agreement))
        self._stream = IwarpTransport.of(self._qp).open(mpa, agreement)
        return self._stream

    def _pause_for_foreign_peer(self, since: int | None = None) -> None:
        """Linux's siw mishandles what closely follows the Reply, or a message of its own.

        It overlooks an FPDU, which for an RTR can crash its kernel. A FIN makes it lose a reject,
        or fail a Send that has already arrived.
        """
        pause = self._settings.foreign_pause - (0 if since is None else self._env.now() - since)
        if pause > 0 and self._cm.is_foreign(self.remote.address):
            self._tcp.sender.wait(pause)

    def _establish(self, why: str, private_data: bytes) -> None:
        assert self.consumer is not None and self._qp is not None
        self._enter(State.ESTABLISHED, why)
        param = replace(
            NO_PARAM,
            private_data=private_data,
            responder_resources=self._qp.attr.max_dest_rd_atomic,
            initiator_depth=self._qp.attr.max_rd_atomic,
        )
        self.consumer.report(CmEventType.ESTABLISHED, 0, param)

    def _read_on(self) -> None:
        """Takes up the bytes that followed the peer's start-up frame."""
        unread, self._unread = self._unread, b""
        if unread:
            self.received(memoryview(unread))
        self._tcp.resume()

    def _check_unanswered(self, verb: str) -> None:
        if self._answered:
            raise invalid(f"cannot {verb} in {self.state.name}; no request awaits an answer")

    def _timed_out(self) -> None:
        name = self._tcp.name
        log_giving_up(self._env, "mpa", GiveUp.MPA_TIMEOUT, DEADLINE_TRIES, connection=name)
        self.close(f"no {_AWAITED[self.state]} came in time", errno.ETIMEDOUT)

    def _enter(self, state: State, why: str) -> None:
        old, self.state = self.state, state
        self._timer.stop()
        names = {"old": "IDLE" if state is State.CONNECTING else old.name, "new": state.name}
        self._env.log("mpa", "mpa-state", why=why, connection=self._tcp.name, **names)
