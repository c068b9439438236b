"""What TCP needs of the layer under it."""

from collections.abc import Sequence
from typing import Protocol

from nodes.base.timers import Callback
from nodes.link.liveness import LivenessProbe
from nodes.link.scheduler.flow import AcknowledgedFlow


class Flow(Protocol):
    """Carries the segments of one connection."""

    liveness: tuple[LivenessProbe, str] | None
    """The probe and the peer's address for it, if the peer's process may be kept waiting."""

    def schedule(self, resume: Callback) -> AcknowledgedFlow: ...

    def send(
        self, seq: int, ack: int, flags: int, window: int, payloads: Sequence[bytes], options: bytes
    ) -> None:
        """Sends consecutive segments, the first of which starts at `seq`."""

    def set_tos(self, tos: int) -> None:
        """As IP_TOS does, which leaves the ECN bits to TCP."""

    def close(self) -> None: ...


class Ip(Protocol):
    address: str
    mss: int

    def flow(self, sport: int, peer: str, dport: int) -> Flow: ...
