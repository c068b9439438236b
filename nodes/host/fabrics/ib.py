"""Native InfiniBand, with a node for the subnet administrator."""

from typing import get_args

import trio

from nodes.base.events import InfinibandEvent
from nodes.host.fabrics import Fabric
from nodes.ib.addressing.subnet import SA_NODE, IbAddressing
from nodes.ib.stack import IbStack
from nodes.link.framing.infiniband import InfinibandFraming


async def _administer(node: object) -> None:
    """The administrator is part of this node's stack, so it answers as soon as the port is up."""
    await trio.sleep_forever()


FABRIC = Fabric(
    name="ib",
    udp_port=InfinibandFraming.udp_port,
    linktype=InfinibandFraming.linktype,
    framing=lambda host, directory, settings: InfinibandFraming(host),
    stack=lambda env, port, device, settings: IbStack(
        env, port, device, IbAddressing(port, settings.mtu, settings.ib), settings.recovery
    ),
    events=get_args(InfinibandEvent),
    services={SA_NODE: _administer},
)
