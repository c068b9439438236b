"""An adapter's GID table. On RoCE each entry is one of its IP addresses."""

import errno
from collections.abc import Sequence

from nodes.base.errors import InputError
from nodes.base.path import Path
from nodes.link.framing.roce import RoceFraming
from nodes.link.port import Port
from nodes.verbs.device import Device
from nodes.verbs.settings import GidKind
from nodes.verbs.types import AsyncEventType, VerbsError, address_of, invalid
from wire.codec.inet import gid_of, ipv6_addresses

EMPTY = bytes(16)
_SMALLEST = 3  # the last entry is always empty, as most of a real table is


class GidTable:
    def __init__(self, port: Port, device: Device, usual: int) -> None:
        """By default it holds the adapter's one GID `usual` times."""
        self._port, self._device = port, device
        self.entries = [device.stack.gid] * usual
        if device.adapter.gids is not None:
            self._fill(device.adapter.gids)

    @property
    def size(self) -> int:
        return max(len(self.entries) + 1, _SMALLEST)

    def __getitem__(self, index: int) -> bytes:
        return self.entries[index] if index < len(self.entries) else EMPTY

    def _fill(self, kinds: Sequence[GidKind]) -> None:
        own, framing = self._port.host.address, self._port.framing
        if not isinstance(framing, RoceFraming):
            raise InputError("only on roce, and not on raw frames, can the GID table be chosen")
        if "ipv4" in kinds and ":" in own:
            raise InputError(f"the GID table cannot hold ipv4, since the node's address is {own}")
        link_local, routed = ipv6_addresses(own)
        addresses = {"link-local": link_local, "ipv6": routed, "ipv4": own, "empty": ""}
        held = [addresses[kind] for kind in kinds]
        self.entries = [gid_of(address) if address else EMPTY for address in held]
        framing.sealer.held = set(held)

    def change(self, kinds: Sequence[GidKind], why: str) -> None:
        """A QP keeps the addresses that it has. Packets to one that has gone are dropped."""
        before = len(self.entries)
        self._fill(kinds)
        self.entries += [EMPTY] * (before - len(kinds))  # programs remember the table's size
        self._device.raise_event(AsyncEventType.GID_CHANGE, None, why)

    def index_for(self, path: Path) -> int:
        own = gid_of(path.ends[0]) if path.ends else self._device.stack.gid
        if own not in self.entries:
            raise VerbsError(errno.EADDRNOTAVAIL, f"the GID table lacks {address_of(own)}")
        return self.entries.index(own)

    def check(self, index: int) -> None:
        if self[index] == EMPTY:
            filled = ", ".join(str(n) for n, gid in enumerate(self.entries) if gid != EMPTY)
            why = f"the port has no GID of index {index}; it has {filled or 'none'}"
            raise VerbsError(errno.ENODATA if index < self.size else errno.EINVAL, why)

    def route(self, index: int, path: Path) -> Path:
        """On RoCE: the path from that entry to `path.address`, by the socket of whoever has it."""
        own, port = str(address_of(self[index])), self._port
        if (":" in own) != (":" in path.address):
            why = f"GID {index} is {own} and the peer's is {path.address}: the IP versions differ"
            raise invalid(why)
        peer = port.directory.owner(path.address) if ":" in own else None
        socket = peer.address if peer else path.address
        if (own, path.address) == (port.host.address, socket):
            return path
        if not port.directory.closed:
            raise VerbsError(errno.ENETUNREACH, f"real peers are reached from {port.host.address}")
        return path._replace(address=socket, ends=(own, path.address))
