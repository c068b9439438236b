"""The iWARP engines of one node."""

from nodes.base.path import Path
from nodes.base.timers import Callback
from nodes.iwarp.cm.manager import IwarpCm
from nodes.iwarp.overlay import Overlay
from nodes.iwarp.rdmap.stream import IwarpTransport, lacks
from nodes.iwarp.settings import IwarpSettings
from nodes.link.port import Port
from nodes.tcp.table import Tcp
from nodes.verbs.device import Device
from nodes.verbs.qp import QueuePair
from nodes.verbs.types import QpType


class IwarpStack:
    names_peers = False

    def __init__(self, device: Device, port: Port, settings: IwarpSettings) -> None:
        self.gid, self.lid = port.host.hardware_address.ljust(16, b"\0"), 0
        self._overlay = overlay = Overlay(port, settings)
        self.tcp = Tcp(port.env, overlay, settings.tcp)
        self.cm = IwarpCm(device, overlay, self.tcp, settings)

    def receive(self, path: Path, data: memoryview, size: int, stride: int) -> None:
        self._overlay.deliver(self.tcp, path, data, size, stride)

    def end_of_burst(self) -> None:
        self.tcp.end_of_burst()

    def start(self, ready: Callback) -> None:
        ready()

    def busy(self) -> bool:
        return any(connection.busy for connection in self.tcp.connections.values())

    def transport(self, qp: QueuePair) -> IwarpTransport:
        if qp.qp_type != QpType.RC:
            raise lacks(f"{qp.qp_type.name} QPs; use the roce or ib fabric")
        return IwarpTransport(qp)

    def path(self, address: str) -> Path:
        raise lacks("address handles; connect with rdma_cm")

    def path_to(self, dgid: bytes, dlid: int = 0, sl: int = 0, is_global: bool = True) -> Path:
        raise lacks("address handles; connect with rdma_cm")

    def peer_gid(self, path: Path) -> bytes:
        return b""

    def check_manual_setup(self) -> None:
        raise lacks("way to connect a QP by its number; connect with rdma_cm")
