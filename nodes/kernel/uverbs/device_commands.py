"""Opening a context, and asking about the device and its port."""

from typing import Any

from msgspec.structs import asdict

from nodes.base.events import DROP_COUNTERS
from nodes.kernel.layout import swap
from nodes.kernel.sysfs import PORT
from nodes.kernel.uverbs import abi
from nodes.kernel.uverbs.context import Command, Context, Request
from nodes.verbs.multicast import MAX_GROUPS, MAX_QPS_IN_GROUP
from nodes.verbs.types import invalid
from wire.ib.mtu import mtu_code

COMP_VECTORS = 1
_VENDOR = 0xFFFFFF  # as rxe has it, so that no program takes us for an adapter that it tunes for
_PAGE_SIZES = 0xFFFFF000
_ATOMIC_HCA, _ACK_DELAY, _LARGEST_MESSAGE = 1, 15, 1 << 31
_COUNTERS, _PORT_EVENTS, _SYSTEM_GUID, _RNR_NAKS, _SRQ_RESIZE = (
    6,
    1 << 10,
    1 << 11,
    1 << 12,
    1 << 13,
)
_WINDOWS, _INVALIDATION, _WINDOWS_2B = 1 << 17, 1 << 21, 1 << 24
_FLUSH, _ATOMIC_WRITE = 3 << 38, 1 << 40
_GRH_REQUIRED = 1
_DOWN, _ACTIVE, _POLLING, _LINK_UP = 1, 4, 2, 5
_INFINIBAND, _ETHERNET = 1, 2


def get_context(request: Request) -> Any:
    context = request.context
    if context.events:
        raise invalid("this descriptor has a context already")
    context.node.env.counters["device_opens"] += 1
    number = context.open_events(request.call)
    return abi.GetContextResp(async_fd=number, num_comp_vectors=COMP_VECTORS)


def _capabilities(context: Context) -> int:
    flags = _PORT_EVENTS | _SYSTEM_GUID | _SRQ_RESIZE | _INVALIDATION | _WINDOWS | _WINDOWS_2B
    if not context.adapter.is_iwarp:
        flags |= _COUNTERS | _RNR_NAKS | _FLUSH | _ATOMIC_WRITE
    return flags


def query_device(request: Request) -> Any:
    context = request.context
    adapter, limits = context.adapter, context.node.query_device()
    known = {name for name, _ in abi.QueryDeviceResp._fields_}
    response = abi.QueryDeviceResp(**{k: v for k, v in asdict(limits).items() if k in known})
    response.node_guid = response.sys_image_guid = swap(adapter.guid, 8)
    response.page_size_cap, response.vendor_id = _PAGE_SIZES, _VENDOR
    response.device_cap_flags = _capabilities(context)
    response.max_res_rd_atom = min(limits.max_qp * limits.max_qp_rd_atom, (1 << 31) - 1)
    response.max_pkeys = response.phys_port_cnt = 1
    if not adapter.is_iwarp:
        response.atomic_cap, response.local_ca_ack_delay = _ATOMIC_HCA, _ACK_DELAY
        response.max_ah = limits.max_qp
        response.max_mcast_grp, response.max_mcast_qp_attach = MAX_GROUPS, MAX_QPS_IN_GROUP
        response.max_total_mcast_qp_attach = MAX_GROUPS * MAX_QPS_IN_GROUP
    return response


def query_device_ex(request: Request) -> Any:
    if request.fields.comp_mask or request.fields.reserved:
        raise invalid("comp_mask must be 0")
    return abi.ExQueryDeviceResp(
        base=query_device(request),
        device_cap_flags_ex=_capabilities(request.context),
    )


def check_port(number: int) -> None:
    if number != PORT:
        raise invalid(f"the device has no port {number}; its one port is {PORT}")


def query_port(request: Request) -> Any:
    check_port(request.fields.port_num)
    context = request.context
    adapter, up = context.adapter, context.device.port_active
    roce = not (adapter.is_infiniband or adapter.is_iwarp)
    counters = context.node.env.counters
    return abi.QueryPortResp(
        port_cap_flags=adapter.capabilities,
        max_msg_sz=_LARGEST_MESSAGE,
        gid_tbl_len=context.node.gids.size,
        pkey_tbl_len=1,
        bad_pkey_cntr=counters[DROP_COUNTERS["bad_pkey"]],
        qkey_viol_cntr=counters[DROP_COUNTERS["bad_qkey"]],
        lid=context.node.lid,
        sm_lid=adapter.sm_lid,
        state=_ACTIVE if up else _DOWN,
        phys_state=_LINK_UP if up else _POLLING,
        max_mtu=mtu_code(4096),
        active_mtu=mtu_code(context.device.mtu),
        max_vl_num=1,
        active_width=adapter.link.active_width,
        active_speed=adapter.link.active_speed,
        link_layer=_INFINIBAND if adapter.is_infiniband else _ETHERNET,
        flags=_GRH_REQUIRED if roce else 0,
    )


COMMANDS: dict[int, Command] = {
    0: Command("get_context", get_context, abi.OnlyResponse, abi.GetContextResp),
    1: Command("query_device", query_device, abi.OnlyResponse, abi.QueryDeviceResp),
    2: Command("query_port", query_port, abi.QueryPort, abi.QueryPortResp, only_looks=True),
    abi.EXTENDED | 1: Command(
        "query_device_ex", query_device_ex, abi.ExQueryDevice, abi.ExQueryDeviceResp
    ),
}
