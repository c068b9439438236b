"""What the kernel keeps for each rdma_cm id and multicast join, beside the node's own CmId."""

from __future__ import annotations

import errno
from dataclasses import dataclass, field
from ipaddress import ip_address
from itertools import count

from nodes.api.cm_id import CmId, IdState
from nodes.api.membership import Membership
from nodes.host.node import Node
from nodes.kernel import sockaddr
from nodes.kernel.descriptors import DeviceFile
from nodes.kernel.sockaddr import Address
from nodes.kernel.stacks.history import Takes
from nodes.verbs.types import VerbsError

BY_GID = "rdma_cm takes IP addresses here, and not the GIDs of AF_IB"


@dataclass(eq=False)
class Id:
    number: int
    engine: CmId
    file: DeviceFile
    uid: int = 0  # the library's pointer; a request has none until it is accepted
    family: int = 0  # of the addresses that the program gave
    ipv6_only: bool = False
    idle_port: int = 0
    """What an id for IPv6 alone is bound to, on an IPv4 node. Its engine has another port."""
    takes: Takes = field(default_factory=lambda: Takes("rdma_cm event"))
    twins: list[CmId] = field(default_factory=list)
    """With which a listener on any address hears the host's other adapters."""

    def move_to(self, adapter: Node) -> None:
        if adapter is not self.engine.node and self.engine.state == IdState.IDLE:
            first, self.engine = self.engine, self.engine.on_adapter(adapter)
            first.destroy()


@dataclass(eq=False)
class Join:
    owner: Id
    uid: int
    membership: Membership
    takes: Takes = field(default_factory=lambda: Takes("rdma_cm event"))


@dataclass
class Table:
    """One for each command, since an id can move between channels."""

    ids: dict[int, Id] = field(default_factory=dict)
    joins: dict[int, Join] = field(default_factory=dict)
    numbers: count[int] = field(default_factory=count)

    def add(self, engine: CmId, file: DeviceFile) -> Id:
        made = engine.context = Id(next(self.numbers), engine, file)
        self.ids[made.number] = made
        return made

    def remove(self, gone: Id) -> None:
        for engine in (gone.engine, *gone.twins):
            engine.destroy()
        del self.ids[gone.number]
        self.joins = {n: join for n, join in self.joins.items() if join.owner is not gone}


def read_address(data: bytes, size: int) -> Address:
    family = sockaddr.family_of(data)
    if size != sockaddr.SIZES.get(family):
        raise VerbsError(errno.EINVAL, f"{size} bytes are no address of family {family}")
    if (address := sockaddr.parse(data)) is None:
        raise VerbsError(errno.EAFNOSUPPORT, BY_GID)
    return address


def is_own(node: Node, address: Address) -> bool:
    return address.means_this_host or address.ip == ip_address(node.address)
