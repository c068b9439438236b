"""What every capture format yields, and how reading one can fail."""

from collections.abc import Callable
from dataclasses import dataclass

# Above any real frame (BIG TCP reaches 512 KiB), so a corrupt length cannot exhaust memory.
MAX_FRAME = 1 << 20

Read = Callable[[int], bytes]


@dataclass(slots=True, init=False)
class Frame:
    """One record of a capture. `number` is the one Wireshark shows."""

    number: int
    time_ns: int
    linktype: int
    data: bytes
    original_length: int
    comment: str
    interface: int

    # Written out, since mypyc does not compile the one that a dataclass generates.
    def __init__(
        self,
        number: int,
        time_ns: int,
        linktype: int,
        data: bytes,
        original_length: int,
        comment: str = "",
        interface: int = 0,
    ) -> None:
        self.number, self.time_ns, self.linktype = number, time_ns, linktype
        self.data, self.original_length = data, original_length
        self.comment, self.interface = comment, interface


class CaptureError(ValueError):
    """The input is not a capture that can be read."""


class DamagedCaptureError(CaptureError):
    """The capture began well, but nothing past this point can be trusted."""


class CutOffError(DamagedCaptureError):
    """The capture ends in the middle of a record, as it does when its writer is killed."""

    def __init__(self) -> None:
        super().__init__("the last record is cut off")


def exactly(read: Read, count: int) -> bytes:
    """Read `count` bytes that the format says must be there."""
    data = read(count)
    if len(data) < count:
        raise CutOffError
    return data
