"""Tells which of a report's connections a packet belongs to."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter

from wire.analysis.packets.packet import CM_LAYERS, Packet
from wire.analysis.render.plot import flow_ends
from wire.analysis.report import Connection
from wire.ib.opcodes import GSI_QPN

NO_CONNECTION = 0
_first_frame = attrgetter("first_frame")


class Membership:
    """Show it the packets in order. QPs and ports are used again, so frame numbers count too."""

    def __init__(self, connections: Iterable[Connection]) -> None:
        self._users: defaultdict[tuple[object, ...], list[Connection]] = defaultdict(list)
        self._of_flow: dict[object, int] = {}
        self._of_comm_id: dict[tuple[str, str, int | None], int] = {}
        self._opened_by: dict[int, int] = {}
        for connection in sorted(connections, key=_first_frame):
            self._opened_by[connection.first_frame] = connection.id
            ends = connection.client, connection.server
            for src, dst in (ends, ends[::-1]):
                self._users[src.host, dst.host].append(connection)
                self._users[src.host, dst.host, src.port, dst.port or dst.qp].append(connection)

    def of(self, packet: Packet) -> int:
        """The connection's `id`."""
        hosts = packet.src, packet.dst
        if segment := packet.segment:
            return self._latest(packet, *hosts, segment.sport, segment.dport)
        if packet.flow is not None:
            if packet.flow not in self._of_flow:
                self._of_flow[packet.flow] = self._flow(packet)
            return self._of_flow[packet.flow]
        if packet.kinds[0] in CM_LAYERS:
            return self._message(packet)
        if packet.qp is None or packet.qp <= GSI_QPN:
            return NO_CONNECTION
        return self._latest(packet, *hosts, None, packet.qp) or self._only(packet)

    def of_comm_ids(self) -> dict[tuple[str, int | None], int]:
        """By the host that chose it, the connection of each communication ID seen so far."""
        return {(src, comm_id): found for (src, _, comm_id), found in self._of_comm_id.items()}

    def _flow(self, packet: Packet) -> int:
        src, dst = flow_ends(packet.flow)
        return (
            self._opened_by.get(packet.number)
            or self._latest(packet, src.host, dst.host, None, dst.qp)
            or self._only(packet)
        )

    def _message(self, packet: Packet) -> int:
        fields = packet.cm_fields()
        local = packet.src, packet.dst, fields.get("local_comm_id", fields.get("request_id"))
        remote = packet.dst, packet.src, fields.get("remote_comm_id")
        if packet.kinds[0] == "cm.sidr-rep":  # it repeats the ID of the request
            local, remote = (packet.src, packet.dst, None), (packet.dst, packet.src, local[2])
        found = (
            self._opened_by.get(packet.number)
            or self._of_comm_id.get(remote)
            or self._of_comm_id.get(local)
            or self._only(packet)
        )
        if local[2] is not None:
            self._of_comm_id[local] = found
        return found

    def _latest(self, packet: Packet, *key: object) -> int:
        users = self._users.get(key, ())
        begun = bisect_right(users, packet.number, key=_first_frame)
        return users[begun - 1].id if begun else NO_CONNECTION

    def _only(self, packet: Packet) -> int:
        """The connection between the packet's hosts, if there is just one."""
        users = self._users.get((packet.src, packet.dst), ())
        return users[0].id if users and users[0] is users[-1] else NO_CONNECTION
