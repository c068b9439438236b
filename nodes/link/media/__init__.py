"""What carries datagrams: memory here, or the kernel in udp.py."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from nodes.base.env import Env
from nodes.base.path import Path
from nodes.base.timers import US, Callback
from wire.codec.inet import Envelope

MAX_SEGMENTS = 64  # the kernel's limit for one UDP_SEGMENT send
MAX_DATAGRAM = 65507
LATENCY = 5 * US

Deliver = Callable[[str, Envelope, memoryview, int], None]
"""Takes a batch: source address, envelope, bytes and stride."""


class Medium(ABC):
    """The defaults suit a medium whose datagrams arrive by timer."""

    window: int
    """How many 4 KiB packets may be on their way to one peer."""
    overflows = False
    """Whether too many packets at once are lost."""

    def attach(self, deliver: Deliver, end_of_burst: Callback) -> None:
        self._deliver = deliver
        self._end_of_burst = end_of_burst

    def batches_to(self, address: str) -> bool:
        return False

    def reaches(self, address: str) -> bool:
        return True

    @abstractmethod
    def has_node(self, address: str) -> bool:
        """Whether one of the lab's nodes is attached there now, even if it is not answering."""

    def finds_neighbour(self, address: str) -> bool:
        """Asks by ARP for a peer outside the lab. False while the question is unanswered."""
        return True

    def show_envelopes(self) -> None:  # noqa: B027
        """From now on all of an arrival's envelope matters, and not only its source port."""

    def stamp(self, path: Path, header: bytes) -> Path:
        """The path with the envelope that a packet will really get, before that is sealed."""
        return path

    @abstractmethod
    def transmit(self, address: str, batch: bytes, stride: int, envelope: Envelope) -> None: ...

    def fileno(self) -> int | None:
        """What to wait on before `drain`, if arrivals do not come by timer."""
        return None

    def drain(self) -> None:  # noqa: B027
        """Delivers what waits."""

    def linger(self) -> bool:
        """Waits a moment for a datagram without sleeping, since waking a process is slow."""
        return False

    def kernel_drops(self) -> int:
        return 0

    @abstractmethod
    def close(self) -> None: ...


class MemoryMedium(Medium):
    """One host's place on an in-memory network. A datagram arrives by the receiver's timer."""

    window = 512

    def __init__(
        self, network: dict[str, "MemoryMedium"], env: Env, address: str, batch: bool
    ) -> None:
        self._network = network
        self._env = env
        self._address = address
        self._batch = batch

    def attach(self, deliver: Deliver, end_of_burst: Callback) -> None:
        super().attach(deliver, end_of_burst)
        self._network[self._address] = self

    def batches_to(self, address: str) -> bool:
        return self._batch

    def has_node(self, address: str) -> bool:
        return address in self._network

    def transmit(self, address: str, batch: bytes, stride: int, envelope: Envelope) -> None:
        if peer := self._network.get(address):
            arrive = partial(peer._arrive, self._address, envelope, batch, stride)
            peer._env.later(LATENCY, "a packet's flight", arrive)

    def _arrive(self, source: str, envelope: Envelope, batch: bytes, stride: int) -> None:
        self._deliver(source, envelope, memoryview(batch), stride)
        self._end_of_burst()

    def close(self) -> None:
        if self._network.get(self._address) is self:
            del self._network[self._address]
