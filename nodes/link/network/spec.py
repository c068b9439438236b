"""A scenario's `[network]` table."""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from nodes.base.errors import InputError
from nodes.base.timers import US
from nodes.base.units import Duration, Probability, Rate, Size
from nodes.link.network.link_layer import DATA_PRIORITY

MAX_SWITCHES, MAX_LINKS = 1024, 16384
_LARGEST_K = 28  # of a fat tree within MAX_SWITCHES
_LAYOUT_KEYS = {
    "leaves": ("leaf-spine",),
    "spines": ("leaf-spine",),
    "k": ("fat-tree",),
    "nodes_per_leaf": ("leaf-spine", "fat-tree"),
    "uplink_rate": ("leaf-spine", "fat-tree"),
}

_Switches = Annotated[int, Meta(ge=1, le=MAX_SWITCHES)]


class Thresholds(NamedTuple):
    kmin: int
    kmax: int
    pmax: float


class Ecn(Struct, frozen=True, kw_only=True):
    """Bytes in a port's queue, and the chance of a mark at `kmax`."""

    kmin: Size | None = None
    kmax: Size | None = None
    pmax: Probability = 0.2

    def __post_init__(self) -> None:
        if self.kmin is not None and self.kmax is not None and self.kmin > self.kmax:
            raise InputError(f"kmin ({self.kmin:,}) is above kmax ({self.kmax:,})")

    def at_rate(self, rate: int) -> Thresholds:
        """HPCC's defaults are 100 kB and 400 kB for each 25 Gbit/s. They yield to a given value."""
        usual_kmin, usual_kmax = (size * rate // 25_000_000_000 for size in (100_000, 400_000))
        kmax = max(usual_kmax, self.kmin or 0) if self.kmax is None else self.kmax
        return Thresholds(
            min(usual_kmin, kmax) if self.kmin is None else self.kmin, kmax, self.pmax
        )


class LinkSpec(Struct, frozen=True, kw_only=True):
    between: list[str]
    rate: Rate | None = None
    latency: Duration | None = None


class ReceiverSpec(Struct, frozen=True, kw_only=True):
    """An adapter that takes packets in more slowly than its link brings them."""

    rate: Rate
    buffer: Size | None = None


class NetworkSpec(Struct, frozen=True, kw_only=True):
    rate: Rate = 100_000_000_000
    latency: Duration = US
    buffer: Size = 32 << 20
    pfc: bool | None = None
    lossless: list[Annotated[int, Meta(ge=0, le=7)]] | None = None
    pfc_watchdog: Duration | None = None
    ecn: bool | Ecn = False
    topology: Literal["star", "leaf-spine", "fat-tree"] | None = None
    k: Annotated[int, Meta(ge=2, le=_LARGEST_K)] | None = None
    leaves: _Switches | None = None
    spines: _Switches | None = None
    nodes_per_leaf: Annotated[int, Meta(ge=1)] | None = None
    uplink_rate: Rate | None = None
    routing: Literal["ecmp", "spray"] = "ecmp"
    reroute: Duration = 50 * US
    switches: list[str] = []
    links: list[list[str] | LinkSpec] = []
    receivers: dict[str, ReceiverSpec] = {}

    def __post_init__(self) -> None:
        if self.switches and self.topology:
            raise InputError(f"give switches and links, or topology = {self.topology!r}, not both")
        for key, layouts in _LAYOUT_KEYS.items():
            if getattr(self, key) is not None and self.topology not in layouts:
                raise InputError(f"{key} goes with topology = {' or '.join(map(repr, layouts))}")
        if self.k and self.k % 2:
            raise InputError(f"k is a switch's number of ports and must be even, not {self.k}")
        if self.pfc_watchdog and self.pfc is None and self.lossless is None:
            raise InputError("pfc_watchdog needs pfc = true, or lossless")

    @property
    def protected(self) -> list[int]:
        """The priorities that PFC makes lossless."""
        if self.lossless is None:
            return [DATA_PRIORITY] if self.pfc else []
        return [] if self.pfc is False else sorted(set(self.lossless))

    @property
    def marking(self) -> Ecn | None:
        if isinstance(self.ecn, Ecn):
            return self.ecn
        return Ecn() if self.ecn else None
