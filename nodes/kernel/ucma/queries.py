"""What the library asks about an id: its addresses, its path, and the attributes for its QP."""

import socket
from functools import lru_cache
from typing import Any

from nodes.kernel import sockaddr
from nodes.kernel.layout import swap
from nodes.kernel.sockaddr import Address
from nodes.kernel.sysfs import PORT, SysfsDevice
from nodes.kernel.ucma import abi
from nodes.kernel.ucma.ids import Id
from nodes.kernel.uverbs.abi import QpAttr
from nodes.kernel.uverbs.memory_commands import ah_attr
from nodes.kernel.uverbs.qp_masks import Mask, mask_of
from nodes.verbs.cm_interface import Endpoint
from nodes.verbs.types import QpState, invalid, member
from wire.codec.inet import TTL
from wire.ib.mtu import mtu_code
from wire.ib.opcodes import DEFAULT_PKEY
from wire.layers.sa import PathRecord

_ADDR, _PATH, _GID = range(3)
_PRIMARY_BOTH_WAYS = 0x2B


def query(adapter: SysfsDevice, asked: Id, option: int) -> bytes:
    if option == _PATH:
        return _path(adapter, asked)
    if option not in (_ADDR, _GID):
        raise invalid(f"{option} is nothing that can be asked of an id")
    engine, response = asked.engine, abi.QueryAddrResp()
    if asked.family and not engine.wildcard:
        response.node_guid, response.port_num = swap(engine.node.port.host.guid, 8), PORT
        response.pkey = swap(DEFAULT_PKEY, 2)
    if option == _GID:
        gids = bytes(16) if engine.wildcard else engine.node.gid, engine.query_route().gid
        ports = engine.local.port, engine.remote.port if engine.remote else 0
        source, destination = (
            sockaddr.pack_ib(gid.ljust(16, b"\0"), DEFAULT_PKEY, engine.port_space << 16 | port)
            for gid, port in zip(gids, ports, strict=True)
        )
    else:
        local = engine.local._replace(port=asked.idle_port or engine.local.port)
        source = _packed(asked.family, local, engine.wildcard)
        destination = _packed(asked.family, engine.remote, False)
    response.src, response.src_size = source, len(source)
    response.dst, response.dst_size = destination, len(destination)
    return bytes(response)


def _packed(family: int, endpoint: Endpoint | None, wildcard: bool) -> bytes:
    if family == sockaddr.AF_IB:
        return sockaddr.pack_ib(bytes(16), 0, 0) if endpoint else b""
    if not (family and endpoint):
        return b""
    address = Address(
        family, sockaddr.parse_ip("0.0.0.0" if family == socket.AF_INET else "::"), endpoint.port
    )
    return (address if wildcard else address.at(endpoint.address)).pack()


@lru_cache(maxsize=64)
def _path_record(**fields: Any) -> bytes:
    return bytes(PathRecord(**fields))


def _path(adapter: SysfsDevice, asked: Id) -> bytes:
    route = asked.engine.query_route()
    if adapter.is_iwarp or route.path is None:
        return bytes(8)
    record = _path_record(
        dgid=route.gid.ljust(16, b"\0"),
        sgid=route.local_gid,
        dlid=route.path.lid if adapter.is_infiniband else 0,
        slid=route.local_lid,
        hop_limit=0 if adapter.is_infiniband else TTL,
        flow_label=route.path.envelope.flow_label,
        tclass=route.traffic_class,
        reversible=1,
        numb_path=1,
        sl=route.path.sl,
        mtu=mtu_code(route.mtu),
        packet_lifetime=route.packet_lifetime,
    )
    return bytes(abi.QueryPathResp(num_paths=1, flags=_PRIMARY_BOTH_WAYS, path_rec=record))


def qp_attributes(adapter: SysfsDevice, asked: Id, state: int) -> Any:
    engine = asked.engine
    if engine.wildcard:
        raise invalid(f"{engine} is bound to any address, and so to no device")
    attributes = engine.init_qp_attr(member(QpState, state))
    response = QpAttr(qp_state=state, port_num=PORT)
    mask = Mask.STATE if attributes else 0
    if adapter.is_iwarp:
        mask |= Mask.PORT
    for name, value in attributes.items():
        if name == "pkey":
            mask |= Mask.PKEY_INDEX | Mask.PORT
        elif name == "ah":
            response.ah_attr = ah_attr(engine.node, value)
        else:
            field = "qp_access_flags" if name == "access" else name
            setattr(response, field, mtu_code(value) if name == "path_mtu" else value)
    response.qp_attr_mask = mask | mask_of(engine.qp_type, set(attributes))
    return response
