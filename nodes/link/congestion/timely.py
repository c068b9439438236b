"""TIMELY (Mittal et al., SIGCOMM 2015), with the rules of HPCC's simulator."""

from typing import Annotated

from msgspec import Meta, Struct

from nodes.base.errors import InputError
from nodes.base.timers import US
from nodes.base.units import Duration, Probability, Rate, format_duration
from nodes.link.congestion.control import CongestionControl

_ADDITIVE_STEPS = 5  # in a row, after which the increase is hyperactive


class TimelySettings(Struct, frozen=True, kw_only=True):
    t_low: Duration = 50 * US
    t_high: Duration = 500 * US
    min_rtt: Annotated[Duration, Meta(ge=1)] = 20 * US
    # The authors' own, as eRPC cites it. With HPCC's 0.875 each cut overshoots, and the link idles.
    alpha: Probability = 0.02
    beta: Probability = 0.8
    min_rate: Rate = 1_000_000_000
    additive_increase: Rate | None = None  # 1/1,000 of the line's rate
    hyper_increase: Rate | None = None  # 1/200 of it

    def __post_init__(self) -> None:
        if self.t_low > self.t_high:
            low, high = format_duration(self.t_low), format_duration(self.t_high)
            raise InputError(f"t_low ({low}) is above t_high ({high})")


class Timely(CongestionControl):
    """Only delay moves its rate."""

    def __init__(self, settings: TimelySettings, line_rate: int) -> None:
        self._settings, self._line = settings, line_rate
        self.ack_interval = 1  # or a slow flow would update less often than a fast one
        self._rate = float(line_rate)
        self._updated_at = self._increases = 0
        self._last_rtt: int | None = None
        self._difference = 0.0  # between one RTT and the next, smoothed

    def on_send(self, now: int, size: int) -> float | None:
        return self._rate

    def on_ack(self, now: int, rtt: int) -> None:
        if now - rtt < self._updated_at:  # the packet left at the rate before
            return
        if self._last_rtt is not None:
            alpha = self._settings.alpha
            self._difference += alpha * (rtt - self._last_rtt - self._difference)
            self._update(rtt)
        self._updated_at, self._last_rtt = now, rtt

    def _update(self, rtt: int) -> None:
        settings, line = self._settings, self._line
        if rtt > settings.t_high:
            excess = 1 - settings.t_high / rtt
        elif rtt >= settings.t_low and self._difference > 0:
            excess = self._difference / settings.min_rtt
        else:
            step = settings.additive_increase or line / 1000
            if self._increases >= _ADDITIVE_STEPS:
                step = settings.hyper_increase or line / 200
            self._rate = min(self._rate + step, line)
            self._increases += 1
            return
        self._rate = max(self._rate * (1 - settings.beta * excess), min(settings.min_rate, line))
        self._increases = 0
