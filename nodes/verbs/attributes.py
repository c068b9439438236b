"""A QP's sizes and attributes, and which state change may set which."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from nodes.base.errors import unknown
from nodes.base.path import Path
from nodes.verbs.settings import DeviceAttr
from nodes.verbs.strict import Rule
from nodes.verbs.types import (
    Access,
    QpState,
    QpType,
    check_access,
    check_range,
    invalid,
)
from wire.ib.mtu import MTUS
from wire.ib.opcodes import DEFAULT_PKEY, PSN_MASK

if TYPE_CHECKING:
    from nodes.verbs.qp import QueuePair


@dataclass(frozen=True, slots=True)
class QpCaps:
    max_send_wr: int
    max_recv_wr: int
    max_send_sge: int
    max_recv_sge: int
    max_inline_data: int


@dataclass(slots=True)
class QpAttr:
    """The fields of ibv_qp_attr. path_mtu is in bytes, and pkey is the key, not an index."""

    path_mtu: int
    access: int = Access.ALL.value
    pkey: int = DEFAULT_PKEY
    qkey: int = 0
    ah: Path | None = None
    dest_qp_num: int = 0
    rq_psn: int = 0
    max_dest_rd_atomic: int = 16
    min_rnr_timer: int = 12
    sq_psn: int = 0
    max_rd_atomic: int = 16
    timeout: int = 14
    retry_cnt: int = 7
    rnr_retry: int = 7
    en_sqd_async_notify: int = False
    sq_draining: bool = False  # in SQD, until the requests posted before it have completed
    # These are kept for a query, and change nothing: there is one port, and no path migration.
    port_num: int = 1
    pkey_index: int = 0
    path_mig_state: int = 0
    alt_ah: Path | None = None
    alt_port_num: int = 0
    alt_pkey_index: int = 0
    alt_timeout: int = 0


def default_attributes(mtu: int, limits: DeviceAttr) -> QpAttr:
    attr = QpAttr(mtu)
    attr.max_dest_rd_atomic = min(attr.max_dest_rd_atomic, limits.max_qp_rd_atom)
    attr.max_rd_atomic = min(attr.max_rd_atomic, limits.max_qp_init_rd_atom)
    return attr


_HIGHEST = {
    "pkey": 0xFFFF,
    "qkey": 0xFFFFFFFF,
    "dest_qp_num": PSN_MASK,
    "rq_psn": PSN_MASK,
    "sq_psn": PSN_MASK,
    "min_rnr_timer": 31,
    "timeout": 31,
    "retry_cnt": 7,
    "rnr_retry": 7,
    "en_sqd_async_notify": 0xFF,
    "port_num": 1,
    "pkey_index": 0xFFFF,
    "path_mig_state": 2,
    "alt_port_num": 1,
    "alt_pkey_index": 0xFFFF,
    "alt_timeout": 31,
}

_RIGHTS = {"access", "qkey"}
_PLACE = {"pkey_index", "port_num"}
_PEER = {"ah", "path_mtu", "dest_qp_num", "rq_psn"}
_RESPONDER = {"max_dest_rd_atomic", "min_rnr_timer"}
_REQUESTER = {"timeout", "retry_cnt", "rnr_retry", "max_rd_atomic"}
_ALT_PATH = {"alt_ah", "alt_port_num", "alt_pkey_index", "alt_timeout"}
_MIGRATION = _ALT_PATH | {"path_mig_state"}
_RUNNING = _RIGHTS | _MIGRATION | {"cur_qp_state", "min_rnr_timer"}


class Step(NamedTuple):
    """A command must give what is `required`. For a Python program, that too has defaults."""

    required: set[str]
    optional: set[str]


# As in Linux, for all types of QP together. ATTRIBUTES_OF says which of these a type has.
_STEPS: dict[tuple[QpState, QpState], Step] = {
    (QpState.RESET, QpState.INIT): Step(_PLACE | _RIGHTS, {"pkey"}),
    (QpState.INIT, QpState.INIT): Step(set(), _PLACE | _RIGHTS | {"pkey"}),
    (QpState.INIT, QpState.RTR): Step(
        _PEER | _RESPONDER, _RIGHTS | _ALT_PATH | {"pkey", "pkey_index"}
    ),
    (QpState.RTR, QpState.RTS): Step(_REQUESTER | {"sq_psn"}, _RUNNING),
    (QpState.RTS, QpState.RTS): Step(set(), _RUNNING),
    (QpState.RTS, QpState.SQD): Step(set(), {"en_sqd_async_notify"}),
    (QpState.SQD, QpState.SQD): Step(
        set(), _PLACE | _RIGHTS | _MIGRATION | _RESPONDER | _REQUESTER | {"pkey", "ah"}
    ),
    (QpState.SQD, QpState.RTS): Step(set(), _RUNNING),
    (QpState.SQE, QpState.RTS): Step(set(), _RIGHTS | {"cur_qp_state"}),
    **{(state, QpState.RESET): Step(set(), set()) for state in QpState},
    **{(state, QpState.ERR): Step(set(), set()) for state in QpState if state != QpState.RESET},
}
RTS_ONLY = _STEPS[QpState.RTR, QpState.RTS].required | {"path_mig_state"}

_ANY_TYPE = _PLACE | {"pkey", "sq_psn", "en_sqd_async_notify", "cur_qp_state"}
_CONNECTED = _ANY_TYPE | _PEER | _MIGRATION | {"access"}
ATTRIBUTES_OF = {
    QpType.RC: _CONNECTED | _RESPONDER | _REQUESTER,
    QpType.UC: _CONNECTED,
    QpType.UD: _ANY_TYPE | {"qkey"},
}


def step_of(qp: QueuePair, old: QpState, new: QpState) -> Step:
    if (old, new) not in _STEPS:
        order = "the order is RESET, INIT, RTR, RTS"
        raise invalid(f"{qp} cannot go from {old.name} to {new.name}; {order}")
    return _STEPS[old, new]


def check_change(qp: QueuePair, old: QpState, new: QpState, changes: dict[str, Any]) -> None:
    limits = qp.device.adapter
    step = f"{old._name_} to {new._name_}"
    required, optional = step_of(qp, old, new)
    for name, value in changes.items():
        if name not in QpAttr.__dataclass_fields__:
            raise invalid(str(unknown("QP attribute", name, QpAttr.__dataclass_fields__)))
        if name not in required and name not in optional:
            raise invalid(f"{name} cannot be set as {qp} goes from {step}")
        if qp.device.strict and name not in ATTRIBUTES_OF[qp.qp_type]:
            why = f"{qp} is {qp.qp_type.name}, which has no {name}"
            raise invalid(qp.device.strict.punish(Rule.QP_ATTRIBUTES, why, qp=qp.qp_num))
        if name in _HIGHEST:
            check_range(name, value, 0, _HIGHEST[name])
        elif name == "access":
            check_access(value)
        elif name == "max_dest_rd_atomic":
            check_range(name, value, 0, limits.max_qp_rd_atom)
        elif name == "max_rd_atomic":
            check_range(name, value, 0, limits.max_qp_init_rd_atom)
        elif name == "ah" and new == QpState.SQD and not isinstance(value, Path):
            raise invalid("ah must come from node.create_ah")
        elif name == "path_mtu" and not (isinstance(value, int) and value in MTUS):
            raise invalid(f"path_mtu must be one of {MTUS}, not {value!r}")
    connecting = new == QpState.RTR and qp.has_peer
    if connecting and not (isinstance(changes.get("ah"), Path) and "dest_qp_num" in changes):
        raise invalid(f"{qp} needs ah (from node.create_ah) and dest_qp_num to go from {step}")
