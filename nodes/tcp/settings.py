"""TCP's settings. Times are nanoseconds once parsed."""

from typing import Annotated

from msgspec import Meta, Struct

from nodes.base.timers import MS, SECOND
from nodes.base.units import parse_duration, parse_size

Timeout = Annotated[int, parse_duration, Meta(ge=MS)]
_Retries = Annotated[int, Meta(ge=0, le=127)]


class TcpSettings(Struct, frozen=True, kw_only=True):
    """The timers and limits are Linux's."""

    receive_buffer: Annotated[int, parse_size, Meta(ge=256, le=1 << 29)] = 4 << 20
    initial_rto: Timeout = SECOND
    min_rto: Timeout = 200 * MS
    syn_retries: _Retries = 6
    retries: _Retries = 15
    time_wait: Timeout = 60 * SECOND
    initial_sequence: Annotated[int, Meta(ge=0, le=0xFFFFFFFF)] | None = None
