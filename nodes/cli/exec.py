"""rdmalab exec"""

from typing import Annotated

from typer import Argument, Option

from nodes.cli import options


def exec_command(
    command: Annotated[
        list[str], Argument(metavar="-- COMMAND...", help="Any program, with its arguments.")
    ],
    virtual: Annotated[
        bool, Option("--virtual", help="Skip the waiting: its clocks follow the lab's.")
    ] = False,
    nodes: Annotated[
        int | None,
        Option(metavar="N", min=1, max=250, help="Hosts node1 to nodeN, which ssh reaches."),
    ] = None,
    address: Annotated[
        str | None, Option(metavar="IP", help="Bind this address, and talk to real peers.")
    ] = None,
    hook: options.Hook = None,
    underlay: options.Underlay = None,
    peers: options.Peers = None,
    frames: options.Frames = None,
    mac: options.Mac = None,
    out: options.Out = None,
    seed: options.NodeSeed = None,
    fabric: options.Fabric = None,
    loss: options.Loss = None,
    faults: options.Faults = None,
    expects: options.Expects = None,
    sets: options.NodeSets = None,
    html: options.Html = None,
    live: options.Live = None,
    wireshark: options.Wireshark = False,
    no_batch: options.NoBatch = False,
    no_capture: options.NoCapture = False,
    capture: options.Capture = None,
    snaplen: options.Snaplen = None,
) -> None:
    """Run an unmodified libibverbs or librdmacm program.

    The command and all that it starts see one RDMA device, whose address is in $RDMALAB_ADDRESS.
    The report goes to standard error. The exit status is the command's, or 1 if that is 0 and the
    run failed. With --nodes it runs on the first host, and $RDMALAB_HOSTFILE lists them all.

    \b
    rdmalab exec -- ibv_devinfo
    rdmalab exec --loss 1% -- ./my_rdma_test
    rdmalab exec --nodes 2 -- ssh node2 hostname
    """
    from contextlib import ExitStack

    from nodes.base.errors import InputError
    from nodes.cli.execute import Presentation, execute, flag_options, loss_rules
    from nodes.cli.lone_node import Wishes, command_scenario, lone_directory
    from nodes.lab.scenario.run import plan_hosts
    from nodes.link.directory import Directory

    among_peers = any((address, underlay, peers, frames, mac))
    if live == "-":
        raise InputError("standard output is the command's, so --live needs a FIFO")
    flags = flag_options(seed, fabric, None, no_batch, no_capture, capture, snaplen)
    flags |= {"virtual": True} if virtual else {}
    wishes = Wishes(hook, sets or (), [*(faults or ()), *loss_rules(loss)], flags, expects or ())
    scenario = command_scenario(command, wishes, among_peers, nodes)
    with ExitStack() as stack:
        directory = None
        if among_peers:
            directory = lone_directory(scenario, address, underlay, peers or [], frames, mac)
        elif not nodes:
            directory = Directory(plan_hosts(scenario, stack))
        execute(scenario, Presentation(out, False, html, live, wireshark), directory)
