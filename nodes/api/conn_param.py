"""What librdmacm and Linux make of the parameters of a connect or an accept."""

from msgspec.structs import replace

from nodes.verbs.cm_interface import ConnParam, Depth
from nodes.verbs.device import Device
from nodes.verbs.qp import QueuePair
from nodes.verbs.strict import Rule, Strictness
from nodes.verbs.types import QpState, check_range, invalid

MAX_DEPTH = 255
"""As a depth, RDMA_MAX_RESP_RES and RDMA_MAX_INIT_DEPTH: as many as are possible."""

_MOST_RETRIES = 7
MOST_PRIVATE = 255  # rdma_conn_param's private_data_len is one byte


def checked(param: ConnParam, private_room: int, device: Device) -> ConnParam:
    """With depths and retry counts that fit the device and the messages."""
    if not isinstance(param.private_data, bytes):
        raise invalid(f"private_data must be bytes, not {type(param.private_data).__name__}")
    if (size := len(param.private_data)) > private_room:
        raise invalid(f"{size} bytes of private data exceed the {private_room} that rdma_cm takes")
    check_private(param.private_data, device)
    check_range("retry_count", param.retry_count, 0, 0xFF)
    check_range("rnr_retry_count", param.rnr_retry_count, 0, 0xFF)
    check_range("qp_num", param.qp_num, 0, 0xFFFFFF)
    check_range("qkey", param.qkey, 0, 0xFFFFFFFF)
    limits = device.adapter
    return replace(
        param,
        responder_resources=_depth(
            "responder_resources", param.responder_resources, limits.max_qp_rd_atom
        ),
        initiator_depth=_depth(
            "initiator_depth", param.initiator_depth, limits.max_qp_init_rd_atom
        ),
        srq=bool(param.srq),
        flow_control=bool(param.flow_control),
        retry_count=min(param.retry_count, _MOST_RETRIES),
        rnr_retry_count=min(param.rnr_retry_count, _MOST_RETRIES),
    )


def check_private(data: bytes, device: Device) -> None:
    if device.strict and len(data) > MOST_PRIVATE:
        why = f"{len(data)} bytes of private data exceed the {MOST_PRIVATE} that librdmacm can pass"
        raise invalid(device.strict.punish(Rule.PRIVATE_DATA, why))


def _is_chosen(depth: int) -> bool:
    return depth is not Depth.USUAL and depth != MAX_DEPTH


def _depth(name: str, depth: int, limit: int) -> int:
    if not _is_chosen(depth):
        return min(int(depth), limit)
    check_range(name, depth, 0, limit)
    return depth


def lowered(param: ConnParam, request: ConnParam, qp: QueuePair | None) -> ConnParam:
    """An accept's depths go down to the request's, but not below those of a QP that is ready.

    librdmacm readies its QP before it accepts, and the peer must be told what that QP will do.
    """
    responder, initiator = request.responder_resources, request.initiator_depth
    if qp and qp.state == QpState.RTS:
        responder = max(responder, qp.attr.max_dest_rd_atomic)
        initiator = max(initiator, qp.attr.max_rd_atomic)
    return replace(
        param,
        responder_resources=min(param.responder_resources, responder),
        initiator_depth=min(param.initiator_depth, initiator),
    )


def unlowered(answer: ConnParam, given: ConnParam, strict: Strictness) -> ConnParam:
    """With the depths that the program chose put back, since librdmacm uses those as given."""
    for name in ("responder_resources", "initiator_depth"):
        depth, offered = getattr(given, name), getattr(answer, name)
        if _is_chosen(depth) and depth > offered:
            why = f"accept's {name} of {depth} is used, though the request allows only {offered}"
            strict.punish(Rule.ACCEPT_DEPTHS, why)
            answer = replace(answer, **{name: depth})
    return answer
