"""A buffer that ports share, with tail drop or PFC."""

from nodes.base.config import at
from nodes.link.network.event_queue import BYTE_PS
from nodes.link.network.link_layer import LinkLayer
from nodes.link.network.ports import Lane, LinkPort

SWITCH_SHARE = 8  # a port may hold an eighth of what is free


def headroom(port: LinkPort, layer: LinkLayer, largest: int) -> int:
    """What can still arrive once a port has decided to pause its peer.

    That is the frame that made it decide, a round trip of the link, the pause frame, and the
    frames that each end has just begun to send.
    """
    in_flight = -(-2 * port.latency * port.rate // BYTE_PS)
    return in_flight + 3 * (largest + layer.gap) + layer.smallest + layer.gap


class SharedBuffer:
    """Headroom is set aside for each lossless priority of each port, and the rest is shared."""

    def __init__(self, owner: str, size: int, pfc: bool, share: int, key: str) -> None:
        self.owner = owner
        self.size = self.free = size
        self.ports: list[LinkPort] = []
        self._pfc = pfc
        self._share = share
        self._key = key  # of the setting that gave its size
        self._reserved = self._hysteresis = 0

    def resize(self, size: int) -> None:
        self.free += size - self.size
        self.size = size

    def fit(self, layer: LinkLayer, largest: int, port: LinkPort) -> None:
        """Makes room at one of its ports for frames of up to `largest` bytes."""
        self._hysteresis = 2 * largest
        for lane in (lane for lane in port.lanes.values() if lane.lossless):
            more = headroom(port, layer, largest) - lane.headroom
            lane.headroom += more
            self._reserved += more
            self.free -= more

    def check(self, largest: int) -> None:
        if self.size >= self._reserved + largest:
            return
        why = f"{self.size:,} bytes at {self.owner} cannot hold a frame of {largest:,}"
        if self._pfc:
            ports = f"{len(self.ports)} ports" if len(self.ports) > 1 else "port"
            why += f" beside the {self._reserved:,} of headroom that PFC needs for its {ports}"
        raise at(self._key, why)

    def admit(self, now: int, lane: Lane, size: int) -> bool:
        """Finds room for a frame that has come in by `lane`."""
        if lane.lossless:
            if lane.pausing or (lane.held + size) * self._share > self.free:
                if not lane.pausing:
                    lane.port.set_pausing(now, lane, True)
                if lane.overflow + size > lane.headroom:
                    self.release(now, lane, 0)  # it may hold no frame to lift the pause later
                    return False
                lane.overflow += size
                return True
        elif size + (lane.held if self._pfc else 0) > self.free:  # it leaves the lossless ones room
            return False
        lane.held += size
        self.free -= size
        return True

    def release(self, now: int, lane: Lane, size: int) -> None:
        if not lane.pausing:
            lane.held -= size
            self.free += size
            return
        shared = max(size - lane.overflow, 0)  # the headroom empties first
        lane.overflow -= size - shared
        lane.held -= shared
        self.free += shared
        if not lane.overflow and (
            not lane.held or (lane.held + self._hysteresis) * self._share <= self.free
        ):
            lane.port.set_pausing(now, lane, False)
