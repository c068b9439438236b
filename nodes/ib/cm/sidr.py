"""Service ID resolution: how a UD client learns a server's QP number and Q_Key."""

from typing import Any

from msgspec.structs import replace

from nodes.ib.cm.exchange import IP_HEADER_SIZE, Exchange, check_private
from nodes.verbs.cm_interface import NO_PARAM, RDMA_UDP_QKEY, CmEventType, CmListener, ConnParam
from wire.layers.cm import SIDR_REP, SIDR_REQ, RejectReason, SidrStatus


class Resolution(Exchange):
    _service_id = 0

    def accept(self, param: ConnParam) -> None:
        check_private(param.private_data, SIDR_REP)
        super().accept(param)

    def reject(self, private_data: bytes, reason: int = RejectReason.CONSUMER_DEFINED) -> None:
        check_private(private_data, SIDR_REP)
        super().reject(private_data, reason)

    def send_sidr_req(self, param: ConnParam) -> None:
        self._interval = self._duration(self._settings.response_timeout)
        self._max_retries = self._settings.max_retries
        self._send_until_answered(
            SIDR_REQ,
            request_id=self.local_id,
            service_id=self.consumer.port_space << 16 | self.remote.port,
            private_data=self._ip_header() + param.private_data,
        )

    def take_sidr_rep(self, reply: SIDR_REP) -> None:
        param = replace(
            NO_PARAM,
            private_data=reply.private_data,
            qp_num=reply.qpn,
            qkey=reply.qkey,
            ah=self.path,
        )
        event = CmEventType.UNREACHABLE if reply.status else CmEventType.ESTABLISHED
        self.consumer.report(event, reply.status, param)

    def take_sidr_req(self, request: SIDR_REQ, listener: CmListener) -> None:
        self.remote_id, self._service_id = request.request_id, request.service_id
        self._manager.index(self)
        param = replace(NO_PARAM, private_data=request.private_data[IP_HEADER_SIZE:], ah=self.path)
        self.consumer = listener.adopt(self, param)

    def _reply(self, **fields: Any) -> None:
        self._send(SIDR_REP, request_id=self.remote_id, service_id=self._service_id, **fields)

    def send_sidr_rep(self, param: ConnParam) -> None:
        qp = self.consumer.qp
        qpn, qkey = (qp.qp_num, qp.attr.qkey) if qp else (param.qp_num, param.qkey or RDMA_UDP_QKEY)
        self._reply(qpn=qpn, qkey=qkey, private_data=param.private_data)

    def send_sidr_reject(self, private_data: bytes = b"", reason: int = 0) -> None:
        self._reply(status=SidrStatus.REJECT, private_data=private_data)
