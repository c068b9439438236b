"""DCQCN, with the rules that model ConnectX adapters."""

from nodes.base.timers import NEVER
from nodes.link.congestion.control import CongestionControl
from nodes.link.congestion.dcqcn_settings import DcqcnSettings


class Dcqcn(CongestionControl):
    """Only CNPs and time move its rate. As a receiver, it answers marks with a CNP at intervals."""

    def __init__(self, settings: DcqcnSettings, line_rate: int) -> None:
        self._settings, self._line_rate = settings, line_rate
        self._quiet_until = 0
        self._reaction: ReactionPoint | None = None

    def on_send(self, now: int, size: int) -> float | None:
        return float(self._reaction.rate(now)) if self._reaction else None

    def on_mark(self, now: int) -> bool:
        if now < self._quiet_until:
            return False
        self._quiet_until = now + self._settings.cnp_interval
        return True

    def on_cnp(self, now: int) -> None:
        if self._reaction:
            self._reaction.on_cnp(now)
        else:
            self._reaction = ReactionPoint(self._settings, self._line_rate, now)


class ReactionPoint:
    """The sender: one QP's rate, from its first CNP on.

    An adapter runs three timers for this. Here they are caught up with when the rate is needed,
    so that a quiet QP costs nothing.
    """

    def __init__(self, settings: DcqcnSettings, line_rate: int, now: int) -> None:
        self._settings = settings
        self._line = self._rate = self._target = float(line_rate)
        self._began = self._alpha_at = now
        self._alpha = 1.0
        self._heard = False  # a CNP since alpha's last update
        self._increases = 0  # since the last cut
        self._cut_at = now + settings.decrease_interval
        self._increase_at = NEVER

    def on_cnp(self, now: int) -> None:
        self.rate(now)
        self._update_alpha(now)
        self._heard = True
        period = self._settings.decrease_interval
        self._cut_at = now + period - (now - self._began) % period

    def rate(self, now: int) -> int:
        """Bits a second."""
        while now >= self._cut_at or now >= self._increase_at:
            if self._increase_at < self._cut_at:
                self._increase()
            else:
                self._cut()
        return int(self._rate)

    def _update_alpha(self, now: int) -> None:
        period, g = self._settings.alpha_interval, self._settings.g
        if updates := (now - self._alpha_at) // period:
            first = (1 - g) * self._alpha + (g if self._heard else 0.0)
            self._alpha = first * (1 - g) ** (updates - 1)
            self._alpha_at += updates * period
            self._heard = False

    def _cut(self) -> None:
        now, settings = self._cut_at, self._settings
        self._update_alpha(now)
        if self._increases:
            self._target = self._rate
        least = min(float(settings.min_rate), self._line)
        self._rate = max(self._rate * (1 - self._alpha / 2), least)
        self._increases = 0
        self._cut_at, self._increase_at = NEVER, now + settings.increase_interval

    def _increase(self) -> None:
        settings, line = self._settings, self._line
        if self._increases == settings.fast_recovery_steps:
            self._target = min(self._target + (settings.additive_increase or line / 5000), line)
        elif self._increases > settings.fast_recovery_steps:
            self._target = min(self._target + (settings.hyper_increase or line / 500), line)
        self._rate = (self._rate + self._target) / 2
        self._increases += 1
        self._increase_at += settings.increase_interval
        if line - self._rate < 1:
            self._rate, self._increase_at = line, NEVER
