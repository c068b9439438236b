"""Decides when each sender of a node may transmit.

An engine asks before it makes packets, and is called back when it is refused. Over UDP and in
memory, socket_buffer.py answers. On a timed network the adapter's line does, with its congestion
control. Packets that no sender queues, such as ACKs and CM messages, leave without asking.
"""

from collections.abc import Callable
from typing import Protocol

from nodes.base.path import Path
from nodes.base.timers import Callback
from nodes.link.scheduler.flow import AcknowledgedFlow


class UnacknowledgedFlow(Protocol):
    """READ responses, UC or UD. A sender works in turns, from `begin` to `end`."""

    @property
    def waiting(self) -> bool:
        """Whether it will be called back for a turn."""

    def begin(self) -> int:
        """How many packets may leave in this turn, which may be none."""

    def end(self, more: bool) -> None: ...

    def overran(self) -> None:
        """The peer has asked again for what was sent."""

    def stop(self) -> None: ...


class Scheduler(Protocol):
    """`resume` calls a sender back. `qpn` ties a flow to the congestion control of that QP."""

    rate: int | None
    """The link's bits a second, if it has a rate."""
    send_cnp: Callable[[int], None]
    """The stack's way to answer a mark on a packet for a QP."""

    def acknowledged(
        self, path: Path, resume: Callback, qpn: int | None = None
    ) -> AcknowledgedFlow: ...

    def unacknowledged(self, resume: Callback, qpn: int) -> UnacknowledgedFlow: ...

    def round_trip(self, qpn: int, rtt: int) -> None:
        """A QP has had an ACK for a packet that it sent `rtt` ago. Only told if there is a rate."""

    def congested(self, qpn: int) -> None:
        """A CNP has come for a QP."""
