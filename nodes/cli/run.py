"""rdmalab run"""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from nodes.base.errors import InputError
from nodes.cli import options
from nodes.cli.json_output import prints_aside

if TYPE_CHECKING:
    from nodes.lab.scenario.model import Scenario


def run(
    scenario: options.ScenarioName,
    node: Annotated[
        str | None, Argument(metavar="[NODE]", help="With --debug, the node to debug.")
    ] = None,
    debug: Annotated[
        bool, Option("--debug", help="Replay up to a command's failure, and hand it to gdb.")
    ] = False,
    out: options.Out = None,
    virtual: Annotated[
        bool | None,
        Option("--virtual/--real", help="One process in virtual time, or a process for each node."),
    ] = None,
    seed: options.Seed = None,
    fabric: options.Fabric = None,
    loss: options.Loss = None,
    faults: options.Faults = None,
    sets: options.Sets = None,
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
    """Run a scenario, check its expectations and keep its captures.

    \b
    rdmalab run lost-req --virtual
    rdmalab run rping --fault 'drop rc.ack nth=2' --set nodes.client.args.count=100
    """
    from nodes.cli.execute import Presentation, execute, flag_options, loss_rules
    from nodes.lab.scenario.model import load_scenario

    if node and not debug:
        raise InputError(f"run takes one scenario; '{node}' can only be the NODE of --debug")
    if debug and (virtual is False or any((out, as_json, html, live, wireshark))):
        raise InputError(
            "--debug runs in virtual time and keeps no output, "
            "so leave out --real, --out, --json, --html, --live and --wireshark"
        )
    with prints_aside(as_json):
        loaded = load_scenario(
            scenario,
            sets=sets or (),
            faults=[*(faults or ()), *loss_rules(loss)],
            virtual=debug or virtual,
            **flag_options(seed, fabric, codec, no_batch, no_capture, capture, snaplen),
        )
    if debug:
        raise Exit(_debug(loaded, node))
    execute(loaded, Presentation(out, as_json, html, live, wireshark))


def _debug(scenario: "Scenario", node: str | None) -> int:
    from nodes.cli import report
    from nodes.cli.execute import show_lines
    from nodes.lab.scenario import debugging

    gdb = debugging.gdb_command()
    done = debugging.rehearse(scenario, node)
    if done.result.bad_input:
        raise InputError(done.result.bad_input)
    show_lines(report.heading(scenario, None), *report.summary(scenario, done, False))
    if done.result.ok:
        return 0
    host, target = debugging.failure_in(done.result, node)
    show_lines("", f"Replaying on {host} for gdb, up to: {target.title}", "")
    return debugging.replay_into_gdb(scenario, host, target, gdb)
