"""What every kind of connection counts."""

from mypy_extensions import mypyc_attr

from wire.analysis.packets.packet import Packet
from wire.analysis.report import Connection
from wire.analysis.stalls import Stalls


@mypyc_attr(allow_interpreted_subclasses=True)
class Traffic:
    """The counts of one direction of a connection, or of its set-up."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Drops the record but not the protocol state, as the time window of interest opens."""
        self.packets = self.first_frame = self.last_frame = 0
        self.bytes_sent = self.bytes_read = self.retransmissions = 0
        self.stalls = Stalls()

    def count(self, packet: Packet) -> None:
        if not self.packets:
            self.first_frame = packet.number
        self.packets += 1
        self.last_frame = packet.number

    def add_to(self, connection: Connection, from_client: bool, stalls: Stalls) -> None:
        """`stalls` gathers those of the whole connection, whose parts may wait at one time."""
        if not self.packets:
            return
        connection.first_frame = min(connection.first_frame or self.first_frame, self.first_frame)
        connection.last_frame = max(connection.last_frame, self.last_frame)
        connection.packets += self.packets
        connection.bytes_to_server += self.bytes_sent if from_client else self.bytes_read
        connection.bytes_to_client += self.bytes_read if from_client else self.bytes_sent
        connection.retransmissions += self.retransmissions
        stalls.include(self.stalls)
        connection.stalled_ns = stalls.total_ns
