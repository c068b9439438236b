"""A node's TCP: hands each segment to its connection or listener, and resets the rest."""

from collections.abc import Callable

from nodes.base.env import Env
from nodes.tcp.connection import Connection
from nodes.tcp.ip import Ip
from nodes.tcp.settings import TcpSettings
from wire.iwarp.segment import Segment
from wire.layers.overlay import ACK, FIN, RST, SYN

Acceptor = Callable[[Connection, Segment], None]
"""Gives a user to the connection that a SYN has just made."""


class Tcp:
    def __init__(self, env: Env, ip: Ip, settings: TcpSettings) -> None:
        self.listeners: dict[int, Acceptor] = {}
        self.connections: dict[tuple[int, str, int], Connection] = {}
        self._env, self._ip, self._settings = env, ip, settings
        self._touched: dict[Connection, None] = {}

    def create(self, port: int, peer: str, peer_port: int) -> Connection:
        """A connection that has sent nothing yet. One that lingers on the same ports ends."""
        ip, key = self._ip, (port, peer, peer_port)
        if old := self.connections.get(key):
            old.abort()
        flow = ip.flow(*key)

        def forget() -> None:
            flow.close()
            del self.connections[key]

        name = f"{ip.address}:{port} > {peer}:{peer_port}"
        self.connections[key] = Connection(self._env, self._settings, name, ip.mss, flow, forget)
        return self.connections[key]

    def owner(self, segment: Segment) -> Connection | None:
        """The connection that must be given a segment. Without one, `receive_stray` takes it."""
        connection = self.connections.get((segment.dport, segment.source, segment.sport))
        if not connection or (segment.flags & SYN and connection.yields_to(segment)):
            return None
        self._touched[connection] = None
        return connection

    def end_of_burst(self) -> None:
        touched, self._touched = self._touched, {}
        for connection in touched:
            connection.end_burst()

    def receive_stray(self, segment: Segment) -> None:
        port, flags = segment.dport, segment.flags
        acceptor = self.listeners.get(port)
        if acceptor and flags & (SYN | ACK | FIN) == SYN:
            connection = self.create(port, segment.source, segment.sport)
            acceptor(connection, segment)
            connection.answer(segment)
            return
        why = "no such connection" if flags & ACK or acceptor else f"nothing listens on port {port}"
        self._env.drop("tcp", "no_connection", why, sender=f"{segment.source}:{segment.sport}")
        flow = self._ip.flow(port, segment.source, segment.sport)
        if flags & ACK:
            flow.send(segment.ack, 0, RST, 0, (b"",), b"")
        elif not acceptor:
            end = segment.seq + len(segment.payload) + bool(flags & SYN) + bool(flags & FIN)
            flow.send(0, end, RST | ACK, 0, (b"",), b"")
