"""What an algorithm is told about its QP, and what it decides."""

from collections.abc import Callable

from mypy_extensions import mypyc_attr

USUAL_ACK_INTERVAL = 16


@mypyc_attr(allow_interpreted_subclasses=True)
class CongestionControl:
    """Governs one QP. Times are nanoseconds, and rates are bits a second on the wire.

    An algorithm overrides only the events that it acts on.
    """

    ack_interval = USUAL_ACK_INTERVAL
    """RC asks for an ACK after this many packets, and at the end of a message."""

    def on_send(self, now: int, size: int) -> float | None:
        """A packet of `size` bytes has left. Returns the rate, or None for the line's."""
        return None

    def on_ack(self, now: int, rtt: int) -> None:
        """An ACK has come for a packet that was sent once, `rtt` ago."""

    def on_loss(self, now: int) -> None:
        """A NAK or a timeout has shown that a packet was lost."""

    def on_mark(self, now: int) -> bool:
        """A marked packet has come. Returns whether to answer with a CNP."""
        return False

    def on_cnp(self, now: int) -> None: ...


ControlFactory = Callable[[int], CongestionControl]
"""Makes a QP's control, given the rate of its link."""
