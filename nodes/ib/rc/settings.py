"""How RC recovers from a loss."""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from nodes.base.units import Duration

Retransmission = Literal["go-back-n", "go-back-0", "selective-repeat"]


class SelectiveRepeatSettings(Struct, frozen=True, kw_only=True):
    window: Annotated[int, Meta(ge=1, le=1 << 20)] = 16384  # packets from the oldest unanswered
    reorder_window: Duration | None = None  # how long an overtaken packet may take to come


class Recovery(NamedTuple):
    method: Retransmission = "go-back-n"
    selective: SelectiveRepeatSettings = SelectiveRepeatSettings()
