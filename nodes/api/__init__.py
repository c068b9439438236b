"""What programs call: verbs and rdma_cm. DAPL and Winsock Direct are in `dapl` and `wsd`."""

from nodes.api.cm_id import CmEvent, CmId, Deadlock, EventChannel
from nodes.api.connection import CmError, Connection, connect, resolve
from nodes.api.listener import Listener, listen
from nodes.api.membership import Membership
from nodes.base.units import Seconds, Size
from nodes.host.node import Node
from nodes.link.faults.hook import Crossing
from nodes.verbs.cm_interface import CmEventType, ConnParam
from nodes.verbs.memory import MemoryRegion
from nodes.verbs.memory.window import MemoryWindow
from nodes.verbs.pd import ProtectionDomain
from nodes.verbs.qp import QueuePair
from nodes.verbs.queues.cq import CompletionQueue
from nodes.verbs.queues.srq import SharedReceiveQueue
from nodes.verbs.settings import DeviceAttr
from nodes.verbs.types import (
    Access,
    AsyncEvent,
    AsyncEventType,
    CompletionError,
    Flush,
    MwBind,
    MwType,
    Opcode,
    QpState,
    QpType,
    RecvWR,
    SendFlags,
    SendWR,
    Sge,
    VerbsError,
    WcOpcode,
    WcStatus,
    WorkCompletion,
)
from wire.ib.multicast import MULTICAST_QPN
from wire.layers.cm import PortSpace, RejectReason

__all__ = [
    "MULTICAST_QPN",
    "Access",
    "AsyncEvent",
    "AsyncEventType",
    "CmError",
    "CmEvent",
    "CmEventType",
    "CmId",
    "CompletionError",
    "CompletionQueue",
    "ConnParam",
    "Connection",
    "Crossing",
    "Deadlock",
    "DeviceAttr",
    "EventChannel",
    "Flush",
    "Listener",
    "Membership",
    "MemoryRegion",
    "MemoryWindow",
    "MwBind",
    "MwType",
    "Node",
    "Opcode",
    "PortSpace",
    "ProtectionDomain",
    "QpState",
    "QpType",
    "QueuePair",
    "RecvWR",
    "RejectReason",
    "Seconds",
    "SendFlags",
    "SendWR",
    "Sge",
    "SharedReceiveQueue",
    "Size",
    "VerbsError",
    "WcOpcode",
    "WcStatus",
    "WorkCompletion",
    "connect",
    "listen",
    "resolve",
]
