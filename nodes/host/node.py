"""What a program is given."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from random import Random
from typing import Any, TypeVar

from nodes.base.errors import InputError
from nodes.base.path import Path
from nodes.base.timers import SECOND
from nodes.base.waiting import Mailbox
from nodes.host.adapter import Adapter
from nodes.host.clock import Clock
from nodes.host.fabrics import Fabric
from nodes.host.settings import Settings
from nodes.link.port import Port
from nodes.verbs.pd import ProtectionDomain
from nodes.verbs.queues.cq import CompletionQueue
from nodes.verbs.settings import DeviceAttr
from nodes.verbs.types import AsyncEvent, check_range, invalid
from wire.codec.inet import FLOW_LABEL_MASK, TTL, Envelope

T = TypeVar("T")
_UNREAD_EVENTS = 4096
_UNTIMED_RATE = 100 * 10**9


class Node:
    """One host, with its first adapter. Each further adapter is a Node too, in `adapters`.

    `env`, `port`, `device`, `driver` and `gids` are not for programs.
    """

    def __init__(self, fabric: Fabric, port: Port, clock: Clock, settings: Settings) -> None:
        self.name = port.host.name
        self.address = port.host.address
        self.fabric = fabric.name
        self.settings = settings
        self.virtual = clock.virtual
        self.env = port.env
        self.clock = clock
        first = Adapter(fabric, port, clock, settings)
        self.adapters = [self]
        self.port, self.device, self.driver = first.port, first.device, first.driver
        self.gids = first.gids
        self.cleanups = ExitStack()
        """For when the node goes down."""
        self.device.on_event = self._keep_event
        self._events: Mailbox[AsyncEvent] = Mailbox("an asynchronous event")
        self.on_serving: Callable[[], object] = lambda: None
        self._services = fabric.services
        self._parts: dict[object, Any] = {}

    def __repr__(self) -> str:
        return f"node {self.name}"

    @cached_property
    def rng(self) -> Random:
        return self.env.stream("program")

    @property
    def peers(self) -> list[str]:
        """The names of the lab's other nodes, apart from those that the fabric runs."""
        others = self.port.host.host, *self._services
        hosts = dict.fromkeys(host.host for host in self.port.directory.hosts)
        return [name for name in hosts if name not in others]

    @property
    def rate(self) -> int:
        """Of its link, in bits a second."""
        return self.port.scheduler.rate or _UNTIMED_RATE

    @property
    def in_lab(self) -> bool:
        """False where peers are not the lab's own, as under `rdmalab node` or on raw frames."""
        return self.port.directory.closed

    @property
    def sockets_reach_peers(self) -> bool:
        """Whether the machine's own TCP gets to this node's peers."""
        return not self.in_lab and self.port.directory.plug is None

    def time(self) -> float:
        """Seconds since the run began."""
        return self.env.now() / SECOND

    def address_of(self, peer: "str | Node") -> str:
        """The IP address of a node, given itself, its name or its address."""
        address = peer.address if isinstance(peer, Node) else self.port.directory.resolve(peer)
        if (":" in address) != (":" in self.address):
            raise InputError(f"{self.address} cannot reach {address}: the IP versions differ")
        return address

    def query_device(self) -> DeviceAttr:
        return self.device.query()

    def alloc_pd(self) -> ProtectionDomain:
        return self.device.alloc_pd()

    def create_cq(self, cqe: int | None = None) -> CompletionQueue:
        return self.device.create_cq(cqe)

    @property
    def gid(self) -> bytes:
        return self.device.stack.gid

    @property
    def lid(self) -> int:
        """0 unless the fabric is InfiniBand."""
        return self.device.stack.lid

    def create_ah(
        self,
        peer: "str | Node | None" = None,
        *,
        gid: bytes = b"",
        lid: int = 0,
        sl: int = 0,
        hop_limit: int = TTL,
        traffic_class: int = 0,
        flow_label: int = 0,
    ) -> Path:
        """For a peer, or for the GID and LID of a port or of a multicast group."""
        self.device.begin("create_ah")
        if (peer is None) != bool(gid or lid):
            raise invalid("create_ah takes either a peer, or a gid and a lid")
        check_range("hop_limit", hop_limit, 0, 0xFF)
        check_range("traffic_class", traffic_class, 0, 0xFF)
        check_range("flow_label", flow_label, 0, FLOW_LABEL_MASK)
        if peer is None:
            path = self.device.stack.path_to(gid or bytes(16), lid, sl, is_global=bool(gid))
        else:
            path = self.device.stack.path(self.address_of(peer))
        return path._replace(envelope=Envelope(hop_limit, traffic_class, flow_label))

    async def get_async_event(self) -> AsyncEvent:
        return await self._events.get()

    def _keep_event(self, event: AsyncEvent) -> None:
        if len(self._events.items) < _UNREAD_EVENTS:
            self._events.put(event)

    def print(self, text: object) -> None:
        """Shows a line in the run's report, and keeps it in events.jsonl."""
        self.env.log("program", "output", text=str(text))

    def record(self, event: str, **fields: Any) -> None:
        """Logs an event of the program's own, which a scenario can expect."""
        if taken := {"time_ns", "node", "layer"} & set(fields):
            raise ValueError(f"every event has the field {taken.pop()!r} already")
        self.env.record("program", event, fields)

    def serving(self) -> None:
        """Says that this program runs until it is stopped, so that a run need not wait for it."""
        self.on_serving()

    def part(self, kind: Callable[["Node"], T]) -> T:
        """This node's one instance of `kind`, for state that an API keeps per host."""
        if kind not in self._parts:
            self._parts[kind] = kind(self)
        part: T = self._parts[kind]
        return part
