"""A node's TCP: hands each segment to its connection or listener, and resets the rest."""

from collections.abc import Callable
from functools import partial

from nodes.base.path import Path
from nodes.iwarp.overlay import Flow, Neighbour, Overlay
from nodes.iwarp.settings import TcpSettings
from nodes.iwarp.tcp.connection import Connection
from nodes.verbs.cm_interface import Relistening
from wire.iwarp.segment import Segment
from wire.layers.overlay import ACK, FIN, RST, SYN

Acceptor = Callable[[Connection, Segment], None]
"""Gives a user to the connection that a SYN has just made."""


class Tcp:
    def __init__(self, overlay: Overlay, settings: TcpSettings) -> None:
        self.listeners: dict[int, Acceptor] = {}
        self.connections: dict[tuple[int, str, int], Connection] = {}
        self.overlay = overlay
        self._settings = settings
        self._env = overlay.port.env
        self.relistening = Relistening(self._env)
        self._touched: dict[Connection, None] = {}

    def create(self, port: int, neighbour: Neighbour, peer_port: int) -> Connection:
        """A connection that has sent nothing yet. One that lingers on the same ports ends."""
        overlay, key = self.overlay, (port, neighbour.address, peer_port)
        if old := self.connections.get(key):
            old.abort()
        flow = Flow(overlay, neighbour, port, peer_port)

        def forget() -> None:
            flow.close()
            del self.connections[key]

        name = f"{overlay.address}:{port} > {neighbour.address}:{peer_port}"
        open_flow = partial(overlay.port.scheduler.acknowledged, neighbour.path)
        self.connections[key] = connection = Connection(
            self._env, self._settings, name, overlay.mss, open_flow, flow.send, forget
        )
        link, underlay = overlay.port, neighbour.path.address
        if link.medium.overflows and underlay in link.directory.own:
            connection.sender.timer.peer = link.roll_call, underlay
        return connection

    def receive(self, path: Path, data: memoryview, size: int, stride: int) -> None:
        while data:
            datagram, taken = data[:size], 1
            if segment := self.overlay.open(path, datagram):
                connection = self.connections.get((segment.dport, segment.source, segment.sport))
                if connection and not (segment.flags & SYN and connection.yields_to(segment)):
                    if len(data) >= 2 * stride:
                        segment = self.overlay.reader.merge(segment, data, stride)
                        taken = segment.merged
                    self._touched[connection] = None
                    connection.receive(segment)
                elif not segment.flags & RST:
                    self._receive_stray(segment, self.overlay.sender_of(path, segment, datagram))
            data = data[taken * stride :]

    def end_of_burst(self) -> None:
        touched, self._touched = self._touched, {}
        for connection in touched:
            connection.end_burst()

    def _receive_held(self, syn: Segment, neighbour: Neighbour) -> None:
        if (syn.dport, syn.source, syn.sport) not in self.connections:
            self._receive_stray(syn, neighbour)

    def _receive_stray(self, segment: Segment, neighbour: Neighbour) -> None:
        port, flags = segment.dport, segment.flags
        acceptor = self.listeners.get(port)
        if acceptor and flags & (SYN | ACK | FIN) == SYN:
            connection = self.create(port, neighbour, segment.sport)
            acceptor(connection, segment)
            connection.answer(segment)
            return
        if flags & (SYN | ACK | FIN) == SYN:
            # Its bytes lie in the receive buffer, which the next packet overwrites.
            syn = segment._replace(options=bytes(segment.options), payload=memoryview(b""))
            if self.relistening.holds(port, partial(self._receive_held, syn, neighbour)):
                return
        why = "no such connection" if flags & ACK or acceptor else f"nothing listens on port {port}"
        self._env.drop("tcp", "no_connection", why, sender=f"{segment.source}:{segment.sport}")
        flow = Flow(self.overlay, neighbour, port, segment.sport)
        if flags & ACK:
            flow.send(segment.ack, 0, RST, 0, (b"",), b"")
        elif not acceptor:
            end = segment.seq + len(segment.payload) + bool(flags & SYN) + bool(flags & FIN)
            flow.send(0, end, RST | ACK, 0, (b"",), b"")
