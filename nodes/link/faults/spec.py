"""Rules that choose packets to harm."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from nodes.base.errors import InputError, unknown
from nodes.base.timers import MS, NEVER
from nodes.base.units import Duration, Probability
from wire.iwarp.kinds import KINDS as IWARP_KINDS
from wire.kinds import IB_KINDS, PAUSE, matches

ALL_KINDS = (*IB_KINDS, *IWARP_KINDS, PAUSE)
Positive = Annotated[int, Meta(ge=1)]
Number24 = Annotated[int, Meta(ge=0, lt=1 << 24)]


def loss_rule(probability: float) -> str:
    return f"drop * probability={probability * 100:.12g}%"


def parse_pattern(value: object) -> str:
    parts = value if isinstance(value, list) else str(value).split(",")
    patterns = [str(part).strip().lower().replace("_", "-") for part in parts]
    for pattern in patterns:
        if not matches(pattern, ALL_KINDS):
            families = (kind.rpartition(".")[0] for kind in ALL_KINDS if kind.count(".") > 1)
            raise unknown("packet kind", pattern, (*ALL_KINDS, *families))
    return ",".join(patterns)


def parse_occurrences(value: object) -> tuple[tuple[int, int], ...]:
    """3, "1,4", "2-5" or "3-", as inclusive ranges."""
    ranges = []
    for part in value if isinstance(value, list) else str(value).split(","):
        found = re.fullmatch(r"(\d{1,18})(-(\d{0,18}))?", str(part).strip())
        first = int(found[1]) if found else 0
        last = int(found[3] or NEVER) if found and found[2] else first
        if not 1 <= first <= last:
            raise InputError(f"{value!r} is not a count from 1, such as 1, 1,4 or 2-5 or 3-")
        ranges.append((first, last))
    return tuple(ranges)


Pattern = Annotated[str, parse_pattern]
Occurrences = Annotated[Any, parse_occurrences]


class PacketFault(Struct, frozen=True, kw_only=True):
    action: Literal["drop", "duplicate", "delay", "reorder", "corrupt"]
    text: str = ""  # the rule as one line, for comments and reports
    packet: Pattern = "*"
    from_: str | None = None
    to: str | None = None
    over: str | None = None  # a link of a timed network, as A-B
    qp: Number24 | None = None
    psn: Number24 | None = None  # counted from the connection's first
    at: Duration = 0
    for_: Duration | None = None
    until: Duration | None = None
    nth: Occurrences = ()
    probability: Probability | None = None
    burst: Positive = 1
    lasting: Duration | None = None  # after a hit, the sender's link stays cut for so long
    times: Positive | None = None
    max_per_psn: Positive | None = None
    by: Duration | None = None
    behind: Positive = 1

    def __post_init__(self) -> None:
        if self.packet == PAUSE:
            raise InputError("pause frames are beyond the reach of rules")
        if self.action == "delay" and self.by is None:
            raise InputError("delay needs by=, as in 'delay rc.ack by=5ms'")
        if self.for_ is not None and self.until is not None:
            raise InputError("give for= or until=, not both")
        if self.end <= self.at:
            raise InputError("the time window is empty")

    @property
    def end(self) -> int:
        if self.for_ is not None:
            return self.at + self.for_
        return NEVER if self.until is None else self.until

    @property
    def wait(self) -> int:
        """How long a delayed packet is held, or at most a reordered one."""
        return MS if self.by is None else self.by

    @property
    def blind(self) -> bool:
        """Whether it picks by chance alone, so that most packets need not be looked at."""
        filters = self.packet, self.to, self.qp, self.psn, self.at, self.end, self.nth
        by_chance = self.probability is not None and self.lasting is None
        return by_chance and filters == ("*", None, None, None, 0, NEVER, ())
