"""A node's settings."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from nodes.base.errors import InputError
from nodes.base.units import Size
from nodes.ib.sa.settings import IbSettings
from nodes.iwarp.settings import IwarpSettings
from nodes.link.ethernet.settings import EthernetSettings
from nodes.link.network.dcqcn import Dcqcn, DcqcnSettings
from nodes.link.network.line_rate import CongestionControl
from nodes.verbs.cm_interface import CmSettings
from nodes.verbs.settings import AdapterSettings
from wire.ib.mtu import MTUS


class WsdSettings(Struct, frozen=True, kw_only=True):
    """The `wsd` table, for Winsock Direct."""

    backlog_patch: bool = True  # a full backlog sends REJ 8, and REJ 8 means WSAECONNRESET


class Settings(Struct, frozen=True, kw_only=True):
    mtu: Size = 4096
    socket_buffer: Annotated[Size, Meta(ge=1, le=1 << 30)] = 4 << 20  # SO_RCVBUF, as requested
    peer_ip_id: Annotated[int, Meta(ge=0, le=0xFFFF)] | None = None
    congestion: Literal["none", "dcqcn"] = "none"
    dcqcn: DcqcnSettings = field(default_factory=DcqcnSettings)
    retransmission: Literal["go-back-n", "go-back-0"] = "go-back-n"
    adapter: AdapterSettings = field(default_factory=AdapterSettings)
    cm: CmSettings = field(default_factory=CmSettings)
    ethernet: EthernetSettings = field(default_factory=EthernetSettings)
    ib: IbSettings = field(default_factory=IbSettings)
    wsd: WsdSettings = field(default_factory=WsdSettings)
    iwarp: IwarpSettings = field(default_factory=IwarpSettings)

    def __post_init__(self) -> None:
        if self.mtu not in MTUS:
            raise InputError(f"mtu must be one of {', '.join(map(str, MTUS))}, not {self.mtu}")

    @property
    def congestion_control(self) -> Callable[[int], CongestionControl] | None:
        """Makes an adapter's, given the rate of its link."""
        return partial(Dcqcn, self.dcqcn) if self.congestion == "dcqcn" else None

    @property
    def go_back_0(self) -> bool:
        return self.retransmission == "go-back-0"
