"""Tells a packet that the capture shows twice from one that was sent twice."""

from wire.analysis.ib.rc.recovery import TIMER_SLACK, Recovery
from wire.analysis.ib.rc.requests import FETCHES, Requests
from wire.analysis.packets.mirror_duplicates import MirrorDuplicates
from wire.analysis.packets.packet import Packet


class Sightings:
    """A quick repeat is the mirror's doing, unless its sender had reason to send it again."""

    def __init__(self, requests: Requests, recovery: Recovery, mirror: MirrorDuplicates) -> None:
        self._requests, self._recovery, self._mirror = requests, recovery, mirror
        self._mirrored = False  # the capture has doubled a packet of this flow before

    def is_second_request(self, packet: Packet, psn: int, lag_ns: int) -> bool:
        """Of a request that showed `lag_ns` ago."""
        second = not (self._mirror.ruled_out or self._provoked(packet, psn, lag_ns))
        self._mirrored |= second
        return second

    def _provoked(self, packet: Packet, psn: int, lag_ns: int) -> bool:
        nak, timeout = self._recovery.nak, self._requests.limits.timeout_ns
        if self._mirror.certain and (self._mirrored or not nak):
            return False
        if self._recovery.selective or (timeout and lag_ns >= timeout):
            return True
        if nak and nak.wait_ns:
            return packet.time_ns - nak.time_ns >= nak.wait_ns * TIMER_SLACK
        if nak:
            return psn <= nak.psn or not self._mirrored
        # A mirror doubles packets from the start, not only once a recovery is under way.
        overtaken = packet.opcode in FETCHES and self._requests.acked > psn + 1
        return (overtaken or self._recovery.is_under_way(packet.time_ns)) and not self._mirrored

    def is_second_response(self, packet: Packet, is_nak: bool) -> bool:
        """Of a response that acknowledges nothing new."""
        if self._mirror.since(packet) is None or self._mirror.ruled_out:
            return False
        if is_nak:
            second = self._recovery.failed or self._recovery.nak is not None
        else:  # a resent request draws the same answer
            second = self._mirrored or not self._recovery.has_resent
        second = self._mirror.certain or (second and not self._recovery.selective)
        self._mirrored |= second
        return second
