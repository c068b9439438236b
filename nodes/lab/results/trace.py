"""Looks at what a run recorded."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from nodes.base.env import Event
from nodes.lab.results.recording import TRACE, Recording, output_names
from nodes.link.directory import Host
from nodes.link.faults.spec import parse_pattern
from wire.analysis import Report, explain
from wire.analysis.packets.packet import Packet, read_packets
from wire.analysis.render.inline import ladder_picture
from wire.analysis.render.ladder import ladder
from wire.codec.inet import ipv6_addresses
from wire.kinds import matches


def host_names(hosts: Iterable[Host]) -> dict[str, str]:
    """Node names by every address under which a capture may show them."""
    return {
        key: host.name
        for host in hosts
        for key in (*ipv6_addresses(host.address), host.address, host.underlay, f"lid:{host.lid}")
    }


class Trace:
    """Every packet of a run once, lost ones included, and the nodes' events."""

    def __init__(
        self, recording: Recording, hosts: list[Host], stations: Mapping[str, str] = {}
    ) -> None:
        self.recording = recording
        self.hosts = hosts
        self.stations = stations
        """On a timed network, the switch or node that has each MAC address."""

    def __repr__(self) -> str:
        try:
            return self.ladder() or "<trace of no packets>"
        except (KeyError, OSError):
            return "<trace with no capture>"

    def _repr_html_(self) -> str:
        return self.picture()

    @property
    def names(self) -> dict[str, str]:
        return {**host_names(self.hosts), **self.stations}

    def packets(
        self, pattern: str = "*", sender: str | None = None, receiver: str | None = None
    ) -> Iterator[Packet]:
        pattern, names = parse_pattern(pattern), self.names
        with self.recording.open_capture(TRACE) as capture:
            for packet in read_packets(capture):
                if (
                    matches(pattern, packet.kinds)
                    and sender in (None, names.get(packet.src))
                    and receiver in (None, names.get(packet.dst))
                ):
                    yield packet

    def count(
        self, pattern: str = "*", sender: str | None = None, receiver: str | None = None
    ) -> int:
        return sum(1 for _ in self.packets(pattern, sender, receiver))

    def output(self, node: str) -> str:
        """What a node's commands have printed: standard output, and then standard error."""
        from nodes.kernel.output import as_text

        parts = []
        for name in output_names(node):
            with suppress(KeyError, FileNotFoundError), self.recording.open_capture(name) as file:
                parts.append(as_text(file.read()))
        return "\n".join(part.removesuffix("\n") for part in parts if part)

    def events(self, event: str | None = None, node: str | None = None) -> list[Event]:
        every = self.recording.events()
        return [
            one for one in every if event in (None, one["event"]) and node in (None, one["node"])
        ]

    def ladder(self, limit: int = 40) -> str:
        return "\n".join(ladder(self.packets(), self.names, limit=limit))

    def picture(self, limit: int = 60, caption: str = "") -> str:
        """The ladder as HTML, which is how a notebook shows a trace."""
        try:
            return ladder_picture(self.packets(), self.names, caption, limit)
        except (KeyError, OSError):
            return ladder_picture((), {}, caption or "no capture")

    def explain(self) -> Report:
        """What `rdmalab explain` finds in it."""
        with self.recording.open_capture(TRACE) as capture:
            report = explain(capture)
        report.files[0].name = TRACE  # a trace in memory has no name of its own
        return report
