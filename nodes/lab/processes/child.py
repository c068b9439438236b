"""A node process: one node, which does what the launcher asks over an inherited socket."""

import gc
import os
import signal
import socket
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import trio

from nodes.base.errors import InputError, leaves
from nodes.host.clock import real_clock
from nodes.lab.lab import Lab
from nodes.lab.node_handle import RestartState
from nodes.lab.processes.channel import Channel
from nodes.lab.processes.stack_dump import answer_on
from nodes.lab.results.recording import FileRecording
from nodes.lab.scenario.expectations import counted_events
from nodes.lab.scenario.model import build_scenario
from nodes.link.directory import Directory, Host

_PR_SET_PDEATHSIG = 1


def _die_with_launcher() -> None:
    """A closed socket ends a healthy node. This ends one that is stuck, too."""
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):  # the terminal has gone, or a program closed it
            stream.flush()


async def _serve(channel: Channel) -> None:
    _, order = await channel.receive()
    scenario = build_scenario(order["scenario"], order["document"], Path(order["base"]))
    directory = Directory(Host(**host) for host in order["hosts"])
    recording = FileRecording(Path(order["out"]))
    gc.freeze()  # what imports made never goes, so no collection need look at it
    channel.send("reply")
    _, (epoch, state) = await channel.receive()
    async with trio.open_nursery() as nursery:
        lab = Lab(
            nursery,
            scenario.options,
            real_clock(*epoch),
            scenario.faults,
            directory=directory,
            recording=recording,
        )
        lab.network.counted = counted_events(scenario.expectations)
        lab.on_notice = partial(channel.send, "notice")
        spec = replace(scenario.nodes[order["node"]], terminal=order["node"] == order["terminal"])
        if spec.terminal:  # it shares the launcher's group, which `timeout` signals as a whole
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        handle = lab.add_planned(spec)

        async def boot() -> None:
            handle.power_on(msgspec.convert(state, RestartState))
            await handle.until_up()
            channel.send("booted")

        if order["sockets"]:
            shells = lab.network.shells
            listener = shells.listen(order["node"], Path(order["sockets"]))
            nursery.start_soon(shells.serve, order["node"], listener)
        nursery.start_soon(boot)
        while True:
            call, _ = await channel.receive()
            reply = await getattr(handle, call)()
            flush_output()  # once it has its report, the launcher ends this process
            channel.send("reply", reply)


def main(descriptor: int, stack: int) -> None:
    _die_with_launcher()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if callable(signal.getsignal(number)):  # a fork has the launcher's handlers
            signal.signal(number, signal.SIG_DFL)
    answer_on(stack)
    channel = Channel(socket.socket(fileno=descriptor))
    try:
        trio.run(_serve, channel)
    except Exception as group:
        error = leaves(group)[0]
        if isinstance(error, InputError):
            channel.send("bad-input", str(error))
        elif not isinstance(error, EOFError | BrokenPipeError):
            raise
    flush_output()
    os._exit(0)  # a thread that a program left behind must not keep the process
