"""The flags that several commands share, and how --help groups them."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

_GROUPS = {
    "Options": "",  # those that no other group names
    "What to try": "depth random duplicates delays breaks some_breaks races orders",
    "What to leave out": "only after max_runs",
    "What to keep": "host qp since until",
    "Faults and checks": "loss faults hook expects",
    "Real peers": "address underlay peers frames mac peer_ip_id",
    "Results": "out as_json html junit csv show everything",
    "Packets and captures": "live wireshark capture no_capture snaplen no_batch codec",
    "Workers": "workers dask",
}


class Grouped(TyperCommand):
    """typer groups options only in its boxed help."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {name: [] for name in ("Arguments", *_GROUPS)}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                named = (group for group in _GROUPS if parameter.name in _GROUPS[group].split())
                rest = "Arguments" if parameter.param_type_name == "argument" else "Options"
                groups[next(named, rest)].append(record)
        for group, records in groups.items():
            if records:
                with formatter.section(group):
                    formatter.write_dl(records)


ScenarioName = Annotated[
    str, Argument(metavar="SCENARIO", help="A TOML file, or a name from `rdmalab scenarios`.")
]
Out = Annotated[
    Path | None,
    Option(metavar="DIR", readable=False, help="Where the files go; by default rdmalab-out/NAME."),
]
Seed = Annotated[int | None, Option(metavar="N", help="Fixes every random choice.  [default: 1]")]
NodeSeed = Annotated[int | None, Option(metavar="N", help="Fixes every random choice.")]
Fabric = Annotated[str | None, Option(metavar="roce|ib|iwarp", help="The fabric to run on.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Html = Annotated[
    Path | None, Option(metavar="FILE", readable=False, help="Write the run as a page to browse.")
]
Loss = Annotated[
    str | None, Option(metavar="5%", help="Drop this share of all packets, as 5% or 0.05.")
]
Faults = Annotated[
    list[str] | None, Option("--fault", metavar="RULE", help="Add a rule: 'drop cm.req nth=1'.")
]
Expects = Annotated[
    list[str] | None,
    Option("--expect", metavar="WHAT", help="Fail unless it happens: 'cm.req count=2'."),
]
Frames = Annotated[
    str | None,
    Option(metavar="unix:OURS,THEIRS|tap:NAME", help="Send whole Ethernet frames there, not UDP."),
]
Mac = Annotated[str | None, Option(metavar="M", help="With --frames: the node's MAC address.")]
Peers = Annotated[
    list[str] | None,
    Option(
        "--peer",
        metavar="IP=WHERE",
        help="iwarp: the IP address where a peer's VXLAN ends. With --frames: its MAC address.",
    ),
]
Hook = Annotated[
    str | None,
    Option(metavar="FILE.py:FUNCTION", help="Sees and may change each packet. Or a bundled name."),
]
Underlay = Annotated[
    str | None, Option(metavar="IP", help="iwarp: the address that carries the VXLAN.")
]
NodeSets = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="A setting: mtu=1024, cm.response_timeout=18."),
]
Sets = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change the scenario: nodes.client.args.count=100."),
]
Live = Annotated[str | None, Option(metavar="FIFO|-", help="Stream the trace as it happens.")]
Wireshark = Annotated[bool, Option("--wireshark", help="Start Wireshark on that stream.")]
Codec = Annotated[
    str | None, Option(metavar="fast|scapy", help="scapy builds every header through its layer.")
]
NoBatch = Annotated[bool, Option("--no-batch", help="One packet to a send, for a sniffer's sake.")]
NoCapture = Annotated[bool, Option("--no-capture", help="Write no captures.")]
Capture = Annotated[
    str | None, Option(metavar="all|trace", help="trace writes no capture for each node.")
]
Snaplen = Annotated[
    str | None,
    Option(metavar="N", help="Capture each packet's first N bytes; 256 has all headers."),
]
Workers = Annotated[
    int | None, Option(metavar="N", min=1, max=1024, help="Processes.  [default: one a core]")
]
Dask = Annotated[
    str | None, Option(metavar="ADDRESS|local", help="Hand the runs to a Dask cluster.")
]
