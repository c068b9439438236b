"""Which of a device's QPs are attached to which multicast group."""

from __future__ import annotations

import errno
from typing import TYPE_CHECKING

from nodes.verbs.types import QpType, VerbsError, address_of, check_gid, check_range, invalid
from wire.ib.multicast import MULTICAST_LIDS

if TYPE_CHECKING:
    from nodes.verbs.qp import QueuePair

MAX_GROUPS, MAX_QPS_IN_GROUP = 8192, 56  # as on rxe


class Attachments:
    def __init__(self) -> None:
        self.qps: dict[str, dict[QueuePair, int]] = {}
        """By the group's address, each with the LID that it gave."""

    def attach(self, qp: QueuePair, gid: bytes, lid: int) -> None:
        group = _checked(qp, gid, lid)
        members = self.qps.get(group, {})
        if qp in members:
            return
        if len(members) >= MAX_QPS_IN_GROUP:
            raise VerbsError(errno.ENOMEM, f"group {group} is full at {MAX_QPS_IN_GROUP} QPs")
        if not members and len(self.qps) >= MAX_GROUPS:
            raise VerbsError(errno.ENOMEM, f"the device is in {MAX_GROUPS} groups already")
        self.qps[group] = members | {qp: lid}

    def detach(self, qp: QueuePair, gid: bytes, lid: int) -> None:
        group = _checked(qp, gid, lid)
        if self.qps.get(group, {}).get(qp) != lid:
            raise invalid(f"{qp} is not attached to {group} with LID {lid:#x}")
        self.remove(qp, group)

    def groups_of(self, qp: QueuePair) -> list[str]:
        return [group for group, members in self.qps.items() if qp in members]

    def remove(self, qp: QueuePair, group: str) -> None:
        del self.qps[group][qp]
        if not self.qps[group]:
            del self.qps[group]


def _checked(qp: QueuePair, gid: bytes, lid: int) -> str:
    stack = qp.device.stack
    if not stack.names_peers:
        raise VerbsError(errno.EOPNOTSUPP, "iWARP has no multicast; use the roce or ib fabric")
    check_gid(gid)
    check_range("lid", lid, 0, 0xFFFF)
    group = address_of(gid)
    if qp.qp_type != QpType.UD:
        raise invalid(f"only a UD QP can be in a multicast group, and {qp} is {qp.qp_type.name}")
    if not group.is_multicast:
        raise invalid(f"{group} is not a multicast GID")
    if stack.lid and lid not in MULTICAST_LIDS:
        raise invalid(f"{lid:#x} is not a multicast LID, which is from 0xc000 to 0xfffe")
    return str(group)
