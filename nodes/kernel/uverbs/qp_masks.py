"""Translates between the mask of ibv_modify_qp and the names of a QP's attributes."""

from enum import IntEnum

from nodes.verbs.attributes import ATTRIBUTES_OF, step_of
from nodes.verbs.qp import QueuePair
from nodes.verbs.types import QpState, QpType, invalid


class Mask(IntEnum):
    """ibv_qp_attr_mask. With an IntFlag, each test of a bit would cost several calls."""

    STATE = 1 << 0
    CUR_STATE = 1 << 1
    EN_SQD_ASYNC_NOTIFY = 1 << 2
    ACCESS_FLAGS = 1 << 3
    PKEY_INDEX = 1 << 4
    PORT = 1 << 5
    QKEY = 1 << 6
    AV = 1 << 7
    PATH_MTU = 1 << 8
    TIMEOUT = 1 << 9
    RETRY_CNT = 1 << 10
    RNR_RETRY = 1 << 11
    RQ_PSN = 1 << 12
    MAX_QP_RD_ATOMIC = 1 << 13
    ALT_PATH = 1 << 14
    MIN_RNR_TIMER = 1 << 15
    SQ_PSN = 1 << 16
    MAX_DEST_RD_ATOMIC = 1 << 17
    PATH_MIG_STATE = 1 << 18
    CAP = 1 << 19
    DEST_QPN = 1 << 20


FIELDS = {
    Mask.ACCESS_FLAGS: "qp_access_flags",
    Mask.PKEY_INDEX: "pkey_index",
    Mask.PORT: "port_num",
    Mask.QKEY: "qkey",
    Mask.PATH_MTU: "path_mtu",
    Mask.TIMEOUT: "timeout",
    Mask.RETRY_CNT: "retry_cnt",
    Mask.RNR_RETRY: "rnr_retry",
    Mask.RQ_PSN: "rq_psn",
    Mask.MAX_QP_RD_ATOMIC: "max_rd_atomic",
    Mask.MIN_RNR_TIMER: "min_rnr_timer",
    Mask.SQ_PSN: "sq_psn",
    Mask.MAX_DEST_RD_ATOMIC: "max_dest_rd_atomic",
    Mask.PATH_MIG_STATE: "path_mig_state",
    Mask.DEST_QPN: "dest_qp_num",
}
"""The field that each bit stands for, where that is one number."""

_BITS = {name: bit for bit, name in FIELDS.items()} | {
    "cur_qp_state": Mask.CUR_STATE,
    "en_sqd_async_notify": Mask.EN_SQD_ASYNC_NOTIFY,
    "access": Mask.ACCESS_FLAGS,
    "ah": Mask.AV,
    "alt_ah": Mask.ALT_PATH,
}


def mask_of(qp_type: QpType, names: set[str]) -> int:
    """The bits for those of the attributes that this type of QP has."""
    return sum(_BITS.get(name, 0) for name in names & ATTRIBUTES_OF[qp_type])


def _names(mask: int) -> str:
    return " | ".join(f"IBV_QP_{bit.name}" for bit in Mask if mask & bit)


def check_mask(qp: QueuePair, old: QpState, new: QpState, mask: int) -> None:
    required, optional = (mask_of(qp.qp_type, names) for names in step_of(qp, old, new))
    change = f"a {qp.qp_type.name} QP that goes from {old.name} to {new.name}"
    if old == new == QpState.SQD and qp.qp_type != QpType.RC:
        optional &= ~(Mask.PORT | Mask.AV)  # Linux adds PORT to a mask that has AV
    if missing := required & ~mask:
        raise invalid(f"{change} needs {_names(missing)} in its mask")
    if extra := mask & ~(required | optional | Mask.STATE):
        raise invalid(f"{change} cannot have {_names(extra) or hex(extra)} in its mask")
