"""One RDMA adapter of a host."""

from functools import partial

from nodes.host.clock import Clock
from nodes.host.driver import Driver
from nodes.host.fabrics import Fabric
from nodes.host.gid_table import GidTable
from nodes.host.polling import TrioPollers
from nodes.host.settings import Settings
from nodes.link.port import Port
from nodes.verbs.device import Device
from nodes.verbs.models.selection import receive_queues
from nodes.verbs.placement import AnyOrder
from nodes.verbs.strict import Strictness


class Adapter:
    """Plugs a fabric's engines in between a verbs device and a port, and drives them."""

    def __init__(self, fabric: Fabric, port: Port, clock: Clock, settings: Settings) -> None:
        env = port.env
        self.port = port
        self.driver = Driver(port, clock)
        pollers = partial(TrioPollers, virtual=clock.virtual, linger_for=self.driver.linger_for)
        self.device = device = Device(env, settings.mtu, pollers, settings.adapter)
        if settings.adapter.strict:
            device.strict = Strictness(env, clock.virtual)
        device.misuses.ignored = settings.checks.ignore
        device.buffers.start()
        if settings.adapter.placement == "any-order":
            device.placement = AnyOrder(device, clock.virtual)
        device.receive_queue = receive_queues(settings.adapter, env)
        device.stack = port.stack = fabric.stack(env, port, device, settings)
        # Twice, since users of Soft-RoCE pass index 1.
        self.gids = GidTable(port, device, usual=1 if fabric.name == "iwarp" else 2)
