"""RoCEv2: the InfiniBand transport in UDP."""

from nodes.host.fabrics import Fabric
from nodes.ib.addressing.roce import RoceAddressing
from nodes.ib.stack import IbStack
from nodes.link.ethernet.roce import RoceFrames
from nodes.link.framing.roce import RoceFraming

FABRIC = Fabric(
    name="roce",
    udp_port=RoceFraming.udp_port,
    linktype=RoceFraming.linktype,
    framing=lambda host, directory, settings: RoceFraming(
        host.underlay, directory, settings.peer_ip_id
    ),
    stack=lambda env, port, device, settings: IbStack(
        env, port, device, RoceAddressing(port, settings.mtu), settings.recovery
    ),
    ipv6=True,
    ethernet=lambda interface, settings: RoceFrames(interface),
)
