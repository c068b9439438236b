"""The `iwarp` table of a node's settings. Times are nanoseconds once parsed."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from nodes.base.timers import MS, SECOND
from nodes.base.units import parse_duration, parse_size
from nodes.tcp.settings import TcpSettings, Timeout


class IwarpSettings(Struct, frozen=True, kw_only=True):
    mtu: Annotated[int, parse_size, Meta(ge=576, le=65000)] = 1500
    vni: Annotated[int, Meta(ge=0, le=0xFFFFFF)] = 1
    mpa_revision: Literal[1, 2] = 2
    crc: bool = True
    markers: bool = False
    rtr: Literal["any", "write", "read", "send", "off"] = "any"
    startup_rule: Literal["hold", "send", "strict"] = "hold"
    request_timeout: Timeout = 5 * SECOND
    reply_timeout: Timeout = 10 * SECOND
    foreign_pause: Annotated[int, parse_duration] = 250 * MS
    max_half_open: Annotated[int, Meta(ge=1)] = 1024
    max_ulpdu: Annotated[int, parse_size, Meta(ge=128, le=64768)] | None = None
    align: bool = True
    tcp: TcpSettings = TcpSettings()
