"""The settings under `adapter.`: the device's limits, and how it behaves."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from nodes.base.errors import InputError
from nodes.base.units import Size
from nodes.verbs.types import MAX_CQE, MAX_RD_ATOMIC

_MANY = (1 << 24) - 3  # as many as there are QP numbers
_MAX_WR, _MAX_SGE, _MAX_INLINE, _MAX_SIZE = 1 << 20, 32, 1024, (1 << 63) - 1
_Count = Annotated[int, Meta(ge=0, le=_MANY)]
_Requests = Annotated[int, Meta(ge=1, le=_MAX_WR)]
_Entries = Annotated[int, Meta(ge=1, le=_MAX_SGE)]
_Depth = Annotated[int, Meta(ge=0, le=MAX_RD_ATOMIC)]
GidKind = Literal["link-local", "ipv6", "ipv4", "empty"]
Gids = list[GidKind]
_MOST_GIDS = 255  # an index is one byte


class DeviceAttr(Struct, frozen=True, kw_only=True):
    """The limits in ibv_device_attr, and the most inline data that a QP may ask for."""

    max_pd: _Count = _MANY
    max_mr: _Count = _MANY
    max_mr_size: Annotated[Size, Meta(ge=1, le=_MAX_SIZE)] = _MAX_SIZE
    max_mw: _Count = _MANY
    max_cq: _Count = _MANY
    max_cqe: Annotated[int, Meta(ge=1, le=MAX_CQE)] = MAX_CQE
    max_qp: _Count = _MANY
    max_qp_wr: _Requests = _MAX_WR
    max_sge: _Entries = _MAX_SGE
    max_sge_rd: _Entries = _MAX_SGE
    max_inline_data: Annotated[Size, Meta(ge=0, le=_MAX_INLINE)] = _MAX_INLINE
    max_qp_rd_atom: _Depth = MAX_RD_ATOMIC
    max_qp_init_rd_atom: _Depth = MAX_RD_ATOMIC
    max_srq: _Count = _MANY
    max_srq_wr: _Requests = _MAX_WR
    max_srq_sge: _Entries = _MAX_SGE


class AdapterSettings(DeviceAttr, frozen=True, kw_only=True):
    strict: bool | None = None  # by default, once the node runs a command
    placement: Literal["in-order", "any-order"] = "in-order"
    memlock: Annotated[Size, Meta(ge=0)] | None = None
    model: Literal["generic", "tavor", "memfree"] = "generic"
    prelink: bool = True  # false links the receive ring as libmthca 1.0.4 did
    check_completions: bool = False
    gids: Gids | None = None

    def __post_init__(self) -> None:
        if self.gids is not None and not 0 < len(self.gids) <= _MOST_GIDS:
            raise InputError(f"gids must have 1 to {_MOST_GIDS} entries")
