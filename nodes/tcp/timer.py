"""TCP's retransmission timer, which allows for a peer whose process is kept waiting.

A real host acknowledges whatever its program is doing. One of our nodes cannot while its program
computes or the machine is busy, and that silence is no loss.
"""

from nodes.base.env import Env
from nodes.base.timers import MS, SECOND, Callback
from nodes.link.liveness import LivenessProbe

_GRACE = 50 * MS  # after the peer has caught up: longer than it delays an ACK
_PATIENCE = 5 * SECOND


class RetransmissionTimer:
    def __init__(self, env: Env, expired: Callback) -> None:
        self.peer: tuple[LivenessProbe, str] | None = None
        """Set in real time, for one of the lab's own nodes."""
        self._expired = expired
        self._timer = env.timer("TCP retransmission", self._fired)
        self._timer.is_retry = True
        self._will_call = self._calling = False
        self._silent = False  # our patience has run out, and the peer has still not answered

    @property
    def armed(self) -> bool:
        return self._timer.armed

    def start(self, timeout: int) -> None:
        """It asks after the peer a little before the timeout, and so loses no time by that."""
        self._calling = False
        self._will_call = not self._silent and self.peer is not None and timeout > _GRACE
        self._timer.start(timeout - _GRACE if self._will_call else timeout)

    def stop(self) -> None:
        self._calling = False
        self._timer.stop()

    def _fired(self) -> None:
        if not (self._will_call and self.peer):
            self._silent, self._calling = self._silent or self._calling, False
            self._expired()
            return
        liveness, underlay = self.peer
        self._will_call, self._calling = False, liveness.is_up(underlay)
        self._timer.start(_PATIENCE if self._calling else _GRACE)
        if self._calling:
            liveness.call(underlay, self._answered)

    def _answered(self) -> None:
        self._silent = False
        if self._calling:
            self._calling = False
            self._timer.start(_GRACE)
