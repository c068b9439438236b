"""What happens to a node's programs when its adapter goes away, or its link address changes."""

from nodes.api.cm_id import CmId
from nodes.api.events import IdState
from nodes.base.path import Path
from nodes.host.node import Node
from nodes.verbs.cm_interface import CmEventType


class _NoStack:
    def receive(self, path: Path, data: memoryview, size: int, stride: int) -> None:
        """Nothing answers for an adapter that has gone."""

    def end_of_burst(self) -> None:
        pass


def _ids_on_device(node: Node) -> list[CmId]:
    ids = [resource for resource in node.device.resources if isinstance(resource, CmId)]
    return [one for one in ids if one.state not in (IdState.IDLE, IdState.DEVICE_REMOVAL)]


def remove_device(node: Node, why: str) -> None:
    """As in Linux, rdma_cm lets go first, so that each peer is still told once."""
    if node.device.removed:
        return
    for cm_id in _ids_on_device(node):
        cm_id.lose_device()
    node.device.remove(why)
    if node.fabric != "iwarp":  # iWARP's TCP is the host's, so it still closes and refuses
        node.port.stack = _NoStack()
    if node.fabric == "ib":  # an InfiniBand port goes with its adapter
        node.port.intercept().faults.down.add(node.name)
        node.port.liveness.announce()


def change_address(node: Node) -> None:
    """As after a bond's failover. It is for the program to reconnect, and nothing else changes."""
    for cm_id in _ids_on_device(node):
        if not cm_id.wildcard:
            cm_id.report(CmEventType.ADDR_CHANGE)
