"""A stage in front of a port, which finds MAC addresses for a stack that knows only IP's."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from nodes.base.path import Path
from nodes.base.timers import SECOND, Callback, Timer
from nodes.link.ethernet.interface import Interface
from nodes.link.port import Port
from wire.buffer import Buffer
from wire.codec.inet import PLAIN
from wire.codec.neighbours import Query, query_frame

_TRIES, _INTERVAL = 3, SECOND  # Linux's mcast_solicit and retrans_time
_MOST_HELD = 1024


@dataclass
class _Unresolved:
    timer: Timer
    tries: int = 0
    held: deque[Callback] = field(default_factory=lambda: deque(maxlen=_MOST_HELD))


class Resolution:
    """Packets wait ahead of faults and the capture, so the trace shows frames as they left."""

    def __init__(self, port: Port, interface: Interface, resolved: Callable[[str], None]) -> None:
        self._port, self._interface, self._resolved = port, interface, resolved
        self._unresolved: dict[str, _Unresolved] = {}
        interface.on_query, interface.on_neighbour = self._answer, self._release
        interface.resolve = self._resolve

    def send(self, path: Path, headers: Sequence[bytes], payloads: Sequence[Buffer]) -> None:
        address = path.address
        if self._interface.mac_of(address):
            self._port.send_resolved(path, headers, payloads)
            return
        self._resolve(address)
        held = self._unresolved[address].held
        held.append(partial(self.send, path, headers, list(map(bytes, payloads))))

    def _resolve(self, address: str) -> None:
        if address not in self._unresolved:
            timer = self._port.env.timer("an unanswered ARP request", partial(self._ask, address))
            self._unresolved[address] = _Unresolved(timer)
            self._ask(address)

    def _ask(self, address: str) -> None:
        waiting, interface = self._unresolved[address], self._interface
        if waiting.tries == _TRIES:
            del self._unresolved[address]
            if waiting.held:
                why = f"{address} answered none of {_TRIES} requests for its MAC address"
                self._port.env.drop("link", "no_route", why)
            return
        waiting.tries += 1
        waiting.timer.start(_INTERVAL)
        self._send_query(Query(True, interface.address, interface.mac, address))

    def _answer(self, query: Query, frame: memoryview) -> None:
        if self._is_up():
            self._record(query.sender, frame, traced=query.sender not in self._port.directory.own)
            if query.is_request:
                reply = Query(False, query.target, self._interface.mac, query.sender)
                self._send_query(reply, query.sender_mac)

    def _release(self, address: str) -> None:
        if address in self._unresolved and self._interface.mac_of(address):
            waiting = self._unresolved.pop(address)
            waiting.timer.stop()
            self._resolved(address)
            for send in waiting.held:
                send()

    def _is_up(self) -> bool:
        return self._port.powered and self._port.is_linked(self._port.host.name)

    def _send_query(self, query: Query, asker_mac: bytes = b"") -> None:
        if self._is_up():
            frame = query_frame(query, self._interface.tags_for(query.target), asker_mac)
            self._record(query.sender, frame, traced=True)
            self._interface.transmit(query.target, frame, len(frame), PLAIN)

    def _record(self, sender: str, frame: Buffer, traced: bool) -> None:
        if self._port.recorder:
            self._port.recorder.record(self._port.incoming(sender, PLAIN, 0, frame), traced=traced)
            self._port.recorder.flush()
