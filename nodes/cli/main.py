"""The command's entry point."""

import os
import sys
import threading
import time
from typing import Annotated

import typer

from nodes.base.errors import InputError, printable
from nodes.base.scratch import guarded
from nodes.cli import streams
from nodes.cli.exec import exec_command
from nodes.cli.explain import explain
from nodes.cli.explore import explore
from nodes.cli.json_output import describe, refusals_as_json
from nodes.cli.node import node
from nodes.cli.options import Grouped
from nodes.cli.run import run
from nodes.cli.scenarios import scenarios
from nodes.cli.sweep import sweep
from wire.build import IS_COMPILED

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"rdmalab {version('rdmalab')} ({'compiled' if IS_COMPILED else 'pure Python'})")
        raise typer.Exit


@app.callback()
def rdmalab(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and build.")
    ] = False,
) -> None:
    """An RDMA network in ordinary processes. Start with: rdmalab run lost-req

    Exit status: 0 all is as expected, 1 it is not, 2 bad input.
    """


app.command()(scenarios)
app.command(cls=Grouped)(run)
# What follows the program's name belongs to the program.
app.command(cls=Grouped, context_settings={"allow_interspersed_args": False})(node)
app.command("exec", cls=Grouped, context_settings={"allow_interspersed_args": False})(exec_command)
app.command(cls=Grouped)(explain)
app.command(cls=Grouped)(explore)
app.command(cls=Grouped)(sweep)


def main() -> None:
    streams.protect()
    earlier = threading.enumerate()
    try:
        with refusals_as_json(app, sys.argv[1:]):
            try:
                with guarded():
                    app(prog_name="rdmalab")
            except (InputError, OSError) as error:  # a full disk, say, is an OSError
                print(f"rdmalab: {printable(describe(error))}", file=sys.stderr)
                sys.exit(2)
    except SystemExit as ending:
        sys.stdout.flush()
        for failure in streams.failures[:1]:
            print(f"rdmalab: cannot write to standard output: {describe(failure)}", file=sys.stderr)
            ending.code = 2
        left = [t for t in threading.enumerate() if not t.daemon and t not in earlier]
        if left and isinstance(ending.code, int):
            threading.Thread(target=_exit_despite, args=(left, ending.code), daemon=True).start()
        raise


def _exit_despite(threads: list[threading.Thread], status: int) -> None:
    """Python would wait for ever for a thread that a program's file has left behind."""
    threading.main_thread().join()
    time.sleep(1)
    if any(thread.is_alive() for thread in threads):
        os._exit(status)


if __name__ == "__main__":
    main()
