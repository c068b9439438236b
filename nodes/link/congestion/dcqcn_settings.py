"""DCQCN's settings, with the defaults of ConnectX adapters."""

from typing import Annotated

from msgspec import Meta, Struct

from nodes.base.timers import US
from nodes.base.units import Duration, Probability, Rate

_Interval = Annotated[Duration, Meta(ge=1)]


class DcqcnSettings(Struct, frozen=True, kw_only=True):
    cnp_interval: Duration = 4 * US
    alpha_interval: _Interval = US
    g: Probability = 1 / 256
    decrease_interval: _Interval = 4 * US
    min_rate: Rate = 1_000_000_000
    increase_interval: _Interval = 300 * US
    fast_recovery_steps: Annotated[int, Meta(ge=0, le=1000)] = 1
    additive_increase: Rate | None = None  # 1/5,000 of the line's rate
    hyper_increase: Rate | None = None  # 1/500 of it
