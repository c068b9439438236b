"""What the stack and its three transport services ask of each other."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from nodes.base.env import Env
from nodes.base.path import Path
from nodes.ib.headers import Headers, Incoming
from nodes.ib.rc.settings import Recovery
from nodes.link.port import Port
from nodes.verbs.provider import Transport
from wire.ib.opcodes import Operation

GlobalRoute = Callable[[Path, int], bytes | None]
"""The 40 bytes that a UD receive starts with, given the sender and the packet's length."""


@dataclass
class Adapter:
    env: Env
    port: Port
    headers: Headers
    global_route: GlobalRoute
    recovery: Recovery
    due: list[Callable[[], None]] = field(default_factory=list)  # run at the end of the burst


class Service(Transport, Protocol):
    bits: int  # the top three bits of its opcodes

    def on_packet(self, packet: Incoming) -> None: ...

    def on_middles(
        self, operation: Operation, psn: int, data: memoryview, starts: range, size: int
    ) -> bool:
        """Takes Middle packets with consecutive PSNs at once, or returns False to get each."""
