"""A node's settings."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

from nodes.base.config import spelt
from nodes.base.errors import InputError
from nodes.base.units import Size
from nodes.ib.rc.settings import Recovery, Retransmission, SelectiveRepeatSettings
from nodes.ib.sa.settings import IbSettings
from nodes.iwarp.settings import IwarpSettings
from nodes.link.congestion.dcqcn_settings import DcqcnSettings
from nodes.link.congestion.timely import TimelySettings
from nodes.link.ethernet.settings import EthernetSettings
from nodes.verbs.cm_interface import CmSettings
from nodes.verbs.misuse.report import ChecksSettings
from nodes.verbs.settings import AdapterSettings
from wire.ib.mtu import MTUS


def _parse_congestion(value: object) -> object:
    """A bundled algorithm's name, a file's class, or from Python a class."""
    if isinstance(value, type) or (isinstance(value, str) and ".py" in value):
        return value
    return spelt("congestion control", value, ("none", "dcqcn", "timely", "FILE.py:CLASS"))


class WsdSettings(Struct, frozen=True, kw_only=True):
    """The `wsd` table, for Winsock Direct."""

    backlog_patch: bool = True  # a full backlog sends REJ 8, and REJ 8 means WSAECONNRESET


class Settings(Struct, frozen=True, kw_only=True):
    adapters: Annotated[int, Meta(ge=1, le=16)] = 1
    mtu: Size = 4096
    socket_buffer: Annotated[Size, Meta(ge=1, le=1 << 30)] = 4 << 20  # SO_RCVBUF, as requested
    peer_ip_id: Annotated[int, Meta(ge=0, le=0xFFFF)] | None = None
    congestion: Annotated[Any, _parse_congestion] = "none"
    congestion_args: dict[str, Any] = {}  # for a user's class
    dcqcn: DcqcnSettings = field(default_factory=DcqcnSettings)
    timely: TimelySettings = field(default_factory=TimelySettings)
    retransmission: Retransmission = "go-back-n"
    selective_repeat: SelectiveRepeatSettings = field(default_factory=SelectiveRepeatSettings)
    adapter: AdapterSettings = field(default_factory=AdapterSettings)
    checks: ChecksSettings = field(default_factory=ChecksSettings)
    cm: CmSettings = field(default_factory=CmSettings)
    ethernet: EthernetSettings = field(default_factory=EthernetSettings)
    ib: IbSettings = field(default_factory=IbSettings)
    wsd: WsdSettings = field(default_factory=WsdSettings)
    iwarp: IwarpSettings = field(default_factory=IwarpSettings)

    def __post_init__(self) -> None:
        if self.mtu not in MTUS:
            raise InputError(f"mtu must be one of {', '.join(map(str, MTUS))}, not {self.mtu}")

    @property
    def recovery(self) -> Recovery:
        return Recovery(self.retransmission, self.selective_repeat)
