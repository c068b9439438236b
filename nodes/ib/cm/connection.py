"""One RC or UC connection: the actions of its rows in the table."""

import errno
from typing import Any

from msgspec.structs import replace

from nodes.ib.cm.exchange import IP_HEADER_SIZE, Exchange, check_private
from nodes.ib.cm.states import Input, State
from nodes.ib.cm.timing import CA_ACK_DELAY, ack_timeout
from nodes.verbs.attributes import ATTRIBUTES_OF
from nodes.verbs.cm_interface import NO_PARAM, CmEventType, CmListener, ConnParam
from nodes.verbs.types import MAX_RD_ATOMIC, Access, QpState, QpType, VerbsError, invalid
from wire.codec.inet import TTL
from wire.ib.mtu import mtu_code
from wire.ib.opcodes import DEFAULT_PKEY
from wire.layers.cm import DREP, DREQ, MRA, REJ, REP, REQ, RTU, Answers, RejectReason

TRANSPORT_TYPES = (QpType.RC, QpType.UC)
"""By their number in a REQ."""

# What each step of a QP takes: on RC and UC, and on RC alone.
_STEPS = {
    QpState.RTR: (
        ("ah", "path_mtu", "dest_qp_num", "rq_psn"),
        ("max_dest_rd_atomic", "min_rnr_timer"),
    ),
    QpState.RTS: (("sq_psn",), ("timeout", "retry_cnt", "rnr_retry", "max_rd_atomic")),
}
_NO_FETCHES = Access.LOCAL_WRITE | Access.REMOTE_WRITE
_ENDING = State.IDLE, State.DREQ_SENT, State.DREQ_RCVD, State.TIMEWAIT
_UNANSWERED_REQ = State.REQ_SENT, State.MRA_REQ_RCVD


class Connection(Exchange):
    remote_guid = 0
    remote_qpn = 0
    local_qpn = 0
    _active = False
    _disconnected = False
    _ack_timeout = 0
    _packet_lifetime = 0
    _mra_timeout: int | None = None
    _attributes: dict[str, Any]  # for the QP, as far as they are known

    # Calls

    def accept(self, param: ConnParam) -> None:
        self.require(Input.ACCEPT)
        check_private(param.private_data, REP)
        self._attributes.update(
            max_dest_rd_atomic=param.responder_resources, max_rd_atomic=param.initiator_depth
        )
        self._ready_qp()
        super().accept(param)

    def reject(self, private_data: bytes, reason: int = RejectReason.CONSUMER_DEFINED) -> None:
        check_private(private_data, REJ)
        super().reject(private_data, reason)

    def notify(self) -> None:
        if self.state == State.ESTABLISHED:
            raise VerbsError(errno.EISCONN, "the connection is established already")
        super().notify()

    def disconnect(self) -> None:
        self._fail_qp("disconnect")
        super().disconnect()

    @property
    def _qp_timeout(self) -> int:
        chosen = self._settings.ack_timeout
        return self._ack_timeout if chosen is None else chosen

    def qp_attributes(self) -> dict[str, object]:
        settings = self._settings
        known = self._attributes | {
            "ah": self.path,
            "dest_qp_num": self.remote_qpn,
            "access": Access.ALL if self._attributes["max_dest_rd_atomic"] else _NO_FETCHES,
            "min_rnr_timer": settings.min_rnr_timer,
            "timeout": self._qp_timeout,
        }
        wanted = ATTRIBUTES_OF[self.consumer.qp_type]
        return {name: known[name] for name in known if name in wanted}

    def modify_attributes(self, state: QpState) -> dict[str, object]:
        if self.state in _ENDING or (state != QpState.INIT and self.state in _UNANSWERED_REQ):
            raise invalid(f"a connection in {self.state.name} has no attributes for {state.name}")
        known: dict[str, Any] = self.qp_attributes()
        if state == QpState.INIT:
            return {"pkey": DEFAULT_PKEY, "access": known["access"] & ~Access.LOCAL_WRITE}
        names, reliable = _STEPS[state]
        wanted = names + reliable if self.consumer.qp_type == QpType.RC else names
        return {name: known[name] for name in wanted}

    # Helpers

    def _ready_qp(self) -> None:
        if qp := self.consumer.qp:
            attributes: dict[str, Any] = self.qp_attributes()
            qp.connect(**attributes)

    def _fail_qp(self, why: str) -> None:
        if qp := self.consumer.qp:
            qp.fail(why)

    def _starting_psn(self, chosen: int | None) -> int:
        """What a side advertises is the first PSN that it expects to receive."""
        return self._manager.env.rng.getrandbits(24) if chosen is None else chosen

    def _own_qp(self, param: ConnParam) -> dict[str, Any]:
        qp = self.consumer.qp
        self.local_qpn = qp.qp_num if qp else param.qp_num
        return {
            "local_comm_id": self.local_id,
            "local_ca_guid": self._manager.host.guid,
            "local_qpn": self.local_qpn,
            "starting_psn": self._attributes["rq_psn"],
            "rnr_retry_count": param.rnr_retry_count,
            "flow_control": int(bool(param.flow_control)),
            "srq": int(qp.srq is not None if qp else param.srq),
        }

    def _learn(self, message: REQ | REP) -> ConnParam:
        """Takes in the peer's half. Its initiator depth is what we must be able to respond to."""
        self.remote_id = message.local_comm_id
        self.remote_guid, self.remote_qpn = message.local_ca_guid, message.local_qpn
        self._manager.index(self)
        self._attributes.update(
            sq_psn=message.starting_psn,
            rnr_retry=message.rnr_retry_count,
            max_dest_rd_atomic=min(message.initiator_depth, MAX_RD_ATOMIC),
            max_rd_atomic=min(message.responder_resources, MAX_RD_ATOMIC),
        )
        start = IP_HEADER_SIZE if isinstance(message, REQ) else 0
        return ConnParam(
            private_data=message.private_data[start:],
            responder_resources=message.initiator_depth,
            initiator_depth=message.responder_resources,
            retry_count=message.retry_count if isinstance(message, REQ) else 0,
            rnr_retry_count=message.rnr_retry_count,
            srq=bool(message.srq),
            qp_num=message.local_qpn,
            flow_control=bool(message.flow_control),
        )

    def _ids(self) -> dict[str, Any]:
        return {"local_comm_id": self.local_id, "remote_comm_id": self.remote_id}

    def _closed(self) -> None:
        super()._closed()
        if self.state == State.TIMEWAIT:
            self._timer.start(self._duration(self._ack_timeout))

    def _arm_mra(self) -> None:
        if self._settings.mra:
            self.step(Input.ARM_MRA)

    # The active side's actions

    def send_req(self, param: ConnParam) -> None:
        settings, manager, route = self._settings, self._manager, self.route
        lifetime = (
            settings.packet_lifetime if route.packet_lifetime is None else route.packet_lifetime
        )
        self._active = True
        self._packet_lifetime = lifetime
        self._ack_timeout = ack_timeout(CA_ACK_DELAY, lifetime)
        self._interval = 2 * self._duration(lifetime) + self._duration(settings.response_timeout)
        self._max_retries = settings.max_retries
        self._attributes = {
            "path_mtu": route.mtu,
            "rq_psn": self._starting_psn(settings.starting_psn),
            "retry_cnt": param.retry_count,
            "max_dest_rd_atomic": param.responder_resources,
        }
        local_timeout = settings.local_response_timeout
        self._send_until_answered(
            REQ,
            **self._own_qp(param),
            service_id=self.consumer.port_space << 16 | self.remote.port,
            responder_resources=param.responder_resources,
            initiator_depth=param.initiator_depth,
            remote_response_timeout=settings.response_timeout,
            local_response_timeout=settings.response_timeout
            if local_timeout is None
            else local_timeout,
            transport_type=TRANSPORT_TYPES.index(self.consumer.qp_type),
            retry_count=param.retry_count,
            path_mtu=mtu_code(route.mtu),
            max_cm_retries=settings.max_retries,
            primary_local_lid=manager.lid,
            primary_remote_lid=self.path.lid,
            primary_local_gid=manager.gid,
            primary_remote_gid=route.gid,
            primary_flow_label=self.path.envelope.flow_label,
            primary_traffic_class=route.traffic_class,
            primary_hop_limit=TTL if manager.routed or self.path.gid else 0,
            primary_subnet_local=int(not (manager.routed or self.path.gid)),
            primary_sl=self.path.sl,
            primary_ack_timeout=self._qp_timeout,
            private_data=self._ip_header() + param.private_data,
        )

    def take_rep(self, reply: REP) -> None:
        param = self._learn(reply)
        self._ack_timeout = ack_timeout(reply.target_ack_delay, self._packet_lifetime)
        if self.consumer.qp is None:
            self._arm_mra()
            self.consumer.report(CmEventType.CONNECT_RESPONSE, 0, param)
            return
        try:
            self._ready_qp()
        except VerbsError as error:
            self._fail_qp(str(error))
            self.step(Input.REJECT)
            self.consumer.report(CmEventType.CONNECT_ERROR, -(error.errno or errno.EINVAL))
        else:
            self.step(Input.ESTABLISH)
            self.consumer.report(CmEventType.ESTABLISHED, 0, param)

    def send_rtu(self, repeated: REP | None = None) -> None:
        if repeated:
            self._log("retry", "the REP came again, so the RTU was lost", message="RTU")
        self._send(RTU, **self._ids())

    def send_timeout_rej(self) -> None:
        """The peer may not know our ID yet, so the GUID helps it find the connection."""
        guid = self._manager.host.guid.to_bytes(8)
        reason = RejectReason.TIMEOUT
        self._send(
            REJ, **self._ids(), message=Answers.OTHER, reason=reason, info_length=8, info=guid
        )

    # The passive side's actions

    def take_req(self, request: REQ, listener: CmListener) -> None:
        self._ack_timeout = request.primary_ack_timeout
        self._max_retries = request.max_cm_retries
        self._attributes = {
            "path_mtu": self.route.mtu,
            "rq_psn": self._starting_psn(listener.settings.starting_psn),
            "retry_cnt": request.retry_count,
        }
        self.consumer = listener.adopt(self, self._learn(request))
        self._interval = self._duration(request.local_response_timeout)
        self._arm_mra()

    def send_rep(self, param: ConnParam) -> None:
        self._send_until_answered(
            REP,
            **self._own_qp(param),
            remote_comm_id=self.remote_id,
            responder_resources=self._attributes["max_dest_rd_atomic"],
            initiator_depth=self._attributes["max_rd_atomic"],
            target_ack_delay=CA_ACK_DELAY,
            private_data=param.private_data,
        )

    def tell_established(self, rtu: RTU | None = None) -> None:
        self.consumer.report(CmEventType.ESTABLISHED)

    # Both sides' actions

    def send_mra(self, cause: int | REQ | REP) -> None:
        """`cause` is the timeout that a program asks for, or a message that came again."""
        if isinstance(cause, int):
            self._mra_timeout = cause
        timeout = self._settings.mra_timeout if self._mra_timeout is None else self._mra_timeout
        answers = Answers.REP if self._active else Answers.REQ
        self._send(MRA, **self._ids(), message=answers, service_timeout=timeout)

    def wait_longer(self, mra: MRA) -> None:
        self._await_answer(self._duration(mra.service_timeout) + self._duration(self._ack_timeout))

    def send_rej(self, private_data: bytes = b"", reason: int | None = None) -> None:
        answers = Answers.REP if self._active else Answers.OTHER if self.local_qpn else Answers.REQ
        reason = reason or self._settings.reject_reason
        self._send(REJ, **self._ids(), message=answers, reason=reason, private_data=private_data)

    def tell_rejected(self, rej: REJ) -> None:
        self._fail_qp("the connection was rejected")
        param = replace(NO_PARAM, private_data=rej.private_data)
        self.consumer.report(CmEventType.REJECTED, rej.reason, param)

    def tell_unreachable(self) -> None:
        if self._settings.reject_on_timeout:
            self.send_timeout_rej()
        super().tell_unreachable()

    def send_dreq(self) -> None:
        self.tid = self._manager.transaction(self.local_id)
        self._send_until_answered(DREQ, **self._ids(), remote_qpn=self.remote_qpn)

    def take_dreq(self, dreq: DREQ) -> None:
        self.tid = dreq.underlayer.tid if dreq.underlayer else 0
        self.tell_disconnected()

    def send_drep(self, repeated: DREQ | None = None) -> None:
        if repeated and repeated.underlayer:
            self.tid = repeated.underlayer.tid
        self._send(DREP, **self._ids())

    def tell_disconnected(self, drep: DREP | None = None, status: int = 0) -> None:
        if not self._disconnected:
            self._disconnected = True
            self.consumer.report(CmEventType.DISCONNECTED, status)

    def tell_no_drep(self) -> None:
        self.tell_disconnected(status=-errno.ETIMEDOUT)

    def tell_timewait_exit(self) -> None:
        if self._disconnected:
            self.consumer.report(CmEventType.TIMEWAIT_EXIT)
