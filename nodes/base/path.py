"""The way to a peer, which is all that the verbs know of the link."""

from functools import lru_cache
from typing import NamedTuple

from wire.codec.inet import CE, PLAIN, Envelope


class Path(NamedTuple):
    """Engines pass it back to the link without looking inside."""

    address: str  # of the peer's UDP socket
    lid: int = 0
    gid: bytes = b""  # on InfiniBand, set only if packets carry a GRH
    sl: int = 0
    group: str = ""  # on the way back from a multicast packet, the address that it was sent to
    envelope: Envelope = PLAIN  # on the way back from a packet, as that packet arrived
    ends: tuple[str, str] | None = None
    """Our IP address and the peer's, where they are not the sockets': IPv6 GIDs on loopback."""

    def with_envelope(self, **fields: int | None) -> "Path":
        return self._replace(envelope=self.envelope._replace(**fields))  # type: ignore[arg-type]


@lru_cache(maxsize=4096)
def way_back(arrival: Path) -> Path:
    """The path for an answer, which keeps the DSCP and flow label, as ibv_init_ah_from_wc does."""
    _, traffic_class, label, _ = arrival.envelope
    envelope = Envelope(traffic_class=traffic_class & ~CE, flow_label=label)
    return arrival._replace(group="", envelope=envelope)
