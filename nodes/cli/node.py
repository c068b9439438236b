"""rdmalab node"""

from typing import Annotated

from typer import Argument, Option

from nodes.cli import options
from nodes.cli.json_output import prints_aside


def node(
    program: Annotated[
        list[str],
        Argument(
            metavar="PROGRAM [ITS OPTIONS]",
            help="A bundled program or file.py:function. PROGRAM --help lists its options.",
        ),
    ],
    address: Annotated[str | None, Option(metavar="IP", help="The one address to bind.")] = None,
    hook: options.Hook = None,
    underlay: options.Underlay = None,
    peers: options.Peers = None,
    frames: options.Frames = None,
    mac: options.Mac = None,
    peer_ip_id: Annotated[
        int | None, Option(metavar="N", help="The peer's IPv4 ID, for a full 32-bit ICRC check.")
    ] = None,
    out: options.Out = None,
    seed: options.NodeSeed = None,
    fabric: options.Fabric = None,
    loss: options.Loss = None,
    faults: options.Faults = None,
    expects: options.Expects = None,
    sets: options.NodeSets = None,
    as_json: options.Json = False,
    html: options.Html = None,
    live: options.Live = None,
    wireshark: options.Wireshark = False,
    codec: options.Codec = None,
    no_batch: options.NoBatch = False,
    no_capture: options.NoCapture = False,
    capture: options.Capture = None,
    snaplen: options.Snaplen = None,
) -> None:
    """Run one node against Linux, hardware or another node.

    \b
    rdmalab node --address 127.0.0.2 rping --listen
    rdmalab node --address 127.0.0.3 rping --connect 127.0.0.2 --count 3
    """
    from nodes.cli.execute import Presentation, execute, flag_options, loss_rules
    from nodes.cli.lone_node import Wishes, lone_directory, lone_scenario

    settings = [*(sets or ()), *([] if peer_ip_id is None else [f"peer_ip_id={peer_ip_id}"])]
    rules = [*(faults or ()), *loss_rules(loss)]
    flags = flag_options(seed, fabric, codec, no_batch, no_capture, capture, snaplen)
    with prints_aside(as_json):
        scenario = lone_scenario(program, Wishes(hook, settings, rules, flags, expects or ()))
    directory = lone_directory(scenario, address, underlay, peers or [], frames, mac)
    execute(scenario, Presentation(out, as_json, html, live, wireshark), directory)
