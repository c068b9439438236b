"""What a reliable sender asks of its scheduler."""

from abc import abstractmethod

from mypy_extensions import trait


@trait  # not a Protocol, whose methods compiled code would look up for each packet
class AcknowledgedFlow:
    """RC requests or TCP segments, whose answers show what has left the network."""

    __slots__ = ()
    ceiling: int
    """The most packets that it may ever have in flight."""
    ack_interval: int
    """A grant asks for an ACK if it ends a message, or ends at a multiple of this many PSNs."""
    waiting: bool
    """Whether it waits for its turn. It will be resumed, so there is no need to ask again."""

    @abstractmethod
    def weight(self, size: int) -> int:
        """How many packets a datagram of `size` bytes counts as."""

    @abstractmethod
    def take(self, most: int, least: int) -> int:
        """Grants up to `most` packets, or none rather than fewer than `least`."""

    @abstractmethod
    def take_burst(self, packets: int) -> int:
        """Grants the next part of a message that has `packets` packets left."""

    @abstractmethod
    def take_responses(self, packets: int) -> bool:
        """Grants a request that will bring `packets` packets back."""

    @abstractmethod
    def back_off(self, severe: bool) -> None:
        """A packet was lost."""

    # Only a window needs to know these. On a line, a sender that has stopped lets its turn pass.

    def release(self, packets: int) -> None:
        """Gives back what was granted, and is not in flight."""

    def acknowledged(self, packets: int) -> None: ...

    def rewind(self) -> None:
        """Nothing is in flight any more."""

    def serve(self) -> None:
        """Lets others use what was given back. The caller's own state must be whole."""

    def stop(self) -> None: ...
