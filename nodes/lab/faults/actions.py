"""The table of fault actions, which the parser and the injector both go by."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

from nodes.api.hotplug import change_address, remove_device
from nodes.base.events import EventName
from nodes.host.driver import Driver
from nodes.host.node import Node
from nodes.lab.faults.rules import (
    Fault,
    NetworkFault,
    NodeFault,
    PreemptFault,
    SocketFault,
    VerbFault,
    WorkFault,
)
from nodes.link.faults.spec import PacketFault
from nodes.link.network.host_port import NetworkMedium
from nodes.link.network.outages import Outages
from nodes.verbs.qp import QueuePair
from nodes.verbs.types import AsyncEventType, QpState


class Stage(Protocol):
    """What an action may use of the injector that carries it out."""

    node: Node

    def kill(self, restart_after: int | None) -> None:
        """With None, a restart rule that has no trigger of its own may still follow."""

    def missed(self, fault: Fault) -> None:
        """The rule found nothing to act on, so it has not fired."""


class Action(NamedTuple):
    """The link harms packets and the device fails verbs, so those rows need no `apply`."""

    target: type[Fault]  # what it acts on, as the structure that holds the keys for that
    keys: tuple[str, ...] = ()  # those of the target's keys that not every action takes
    apply: Callable[[Stage, Any], object] | None = None
    undo: Callable[[Stage, Any], object] | None = None  # after for=, or when it is healed
    shared: bool = False  # if it acts by the clock, every node carries it out
    places: tuple[str, ...] = ()  # "link" or "switch", if it can act on those of a timed network
    in_network: Callable[[Outages, NetworkFault], None] | None = None  # its `apply` for those


def connected_qps(node: Node) -> list[QueuePair]:
    connected = QpState.RTR, QpState.RTS, QpState.SQD
    return [qp for qp in node.device.qps.values() if qp.state in connected]


def _logged(event: EventName, act: Callable[[Stage, NodeFault], object]) -> Callable[..., None]:
    def apply(stage: Stage, fault: NodeFault) -> None:
        stage.node.env.log("fault", event, why=fault.text)
        act(stage, fault)

    return apply


def _soon(act: Callable[[Stage, NodeFault], object]) -> Callable[..., object]:
    """For what must not happen while the transport is in the middle of sending."""
    return lambda stage, fault: stage.node.env.soon(partial(act, stage, fault))


def _fail_qps(stage: Stage, fault: NodeFault) -> None:
    qps = [qp for qp in connected_qps(stage.node) if fault.qp in (None, qp.qp_num)]
    for qp in qps:
        stage.node.env.log("fault", "fail-qp", qp=qp.qp_num, why=fault.text)
        qp.fail(fault.text, AsyncEventType.QP_FATAL)
    if not qps:
        stage.missed(fault)


def update_port(node: Node, why: str) -> None:
    """It is active only while neither a node's rule nor the timed network has its link down."""
    medium = node.port.medium
    carrier = not isinstance(medium, NetworkMedium) or medium.linked
    if (active := carrier and node.port.is_linked(node.name)) == node.device.port_active:
        return
    node.device.port_active = active
    if not active:
        node.env.counters["link_downs"] += 1
    event = AsyncEventType.PORT_ACTIVE if active else AsyncEventType.PORT_ERR
    node.device.raise_event(event, None, why)


def _set_link(down: bool, stage: Stage, fault: NodeFault) -> None:
    """The other nodes only note it, so that as senders they can mark their losses."""
    node, links = stage.node, stage.node.port.intercept().faults.down
    if (fault.node in links) == down:
        return
    links ^= {fault.node}
    if fault.node == node.name:
        if down:
            node.env.log("fault", "link-down", for_ns=fault.for_, why=fault.text)
        else:
            node.env.log("fault", "link-up", why=fault.text)
        update_port(node, fault.text)
        if fault.at is None:
            node.port.liveness.announce()


def _drive(act: Callable[[Driver], None], stage: Stage, fault: NodeFault) -> None:
    for adapter in stage.node.adapters:
        act(adapter.driver)


def _begin_outage(outages: Outages, fault: NetworkFault) -> None:
    outages.begin(fault.place, fault.text, fault.lasts, fault.rate)


def _end_outages(outages: Outages, fault: NetworkFault) -> None:
    for outage in list(outages.active):
        if {*outage.ends} == {*fault.place}:
            outages.end(outage, fault.text)


_OF_SWITCH: dict[str, Any] = {"places": ("switch",), "in_network": _begin_outage}
_OF_LINK: dict[str, Any] = {"places": ("link",), "in_network": _begin_outage}
_kill = _logged("killed", lambda stage, _: stage.kill(None))
_restart = _logged("killed", lambda stage, fault: stage.kill(fault.after))
_pause = _logged("paused", partial(_drive, Driver.pause))
_resume = _logged("resumed", partial(_drive, Driver.resume))
_link_down, _link_up = partial(_set_link, True), partial(_set_link, False)
_remove = _logged("remove-device", _soon(lambda stage, f: remove_device(stage.node, f.text)))
_readdress = _logged("change-address", _soon(lambda stage, _: change_address(stage.node)))
_change_gids = _logged("change-gids", lambda stage, f: stage.node.gids.change(f.gids, f.text))

ACTIONS = {
    "drop": Action(PacketFault, ("lasting",)),
    "duplicate": Action(PacketFault),
    "delay": Action(PacketFault, ("by",)),
    "reorder": Action(PacketFault, ("by", "behind")),
    "corrupt": Action(PacketFault),
    "kill": Action(NodeFault, (), _kill, **_OF_SWITCH),
    "pause": Action(NodeFault, ("for_",), _pause, _resume),
    "restart": Action(NodeFault, ("after",), _restart, **_OF_SWITCH),
    "link-down": Action(NodeFault, ("for_",), _link_down, _link_up, shared=True, **_OF_LINK),
    "link-up": Action(
        NodeFault, (), _link_up, shared=True, places=("link",), in_network=_end_outages
    ),
    "slow": Action(NodeFault, ("for_", "rate"), **_OF_LINK),
    "fail-qp": Action(NodeFault, ("qp",), _soon(_fail_qps)),
    "remove-device": Action(NodeFault, (), _remove),
    "change-address": Action(NodeFault, (), _readdress),
    "preempt": Action(PreemptFault),
    "delay socket": Action(SocketFault, ("by",)),
    "reset socket": Action(SocketFault),
    "change-gids": Action(NodeFault, ("gids",), _change_gids),
    "fail-wr": Action(WorkFault),
    "fail-verb": Action(VerbFault),
}
