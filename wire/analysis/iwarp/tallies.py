"""What is kept of the troubles of one direction of a stream."""

from dataclasses import dataclass, field

from wire.analysis.congestion import Sign
from wire.analysis.evidence import Tally
from wire.iwarp.rdmap import Terminate


@dataclass(slots=True)
class Resends(Tally):
    what: str = ""  # the first segment that was resent
    seq: int = 0
    lost_frame: int | None = None  # that segment or its ACK, if the capture has it
    beside: set[Sign] = field(default_factory=set)


@dataclass(slots=True)
class Closes(Tally):
    """FINs, or resets. The numbers are those of the first."""

    seq: int = 0
    ack: int | None = None


@dataclass(slots=True)
class StreamErrors(Tally):
    why: str = ""  # of the first


@dataclass(slots=True)
class Terminates(Tally):
    first: Terminate | None = None  # None if the snap length cut it off
