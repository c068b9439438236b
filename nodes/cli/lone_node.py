"""Turns the command line of `rdmalab node` or `rdmalab exec` into a scenario of one node."""

import inspect
import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

import typer

from nodes.base.config import REQUIRED, described, fold, within
from nodes.base.errors import InputError, unknown
from nodes.base.units import MAX_DURATION
from nodes.kernel.command import literally, parse_command
from nodes.lab.scenario.expectation_line import expectation_table
from nodes.lab.scenario.files import override, parse_value
from nodes.lab.scenario.loader import Program, load_program, staying_in_place
from nodes.lab.scenario.model import Scenario, build_scenario
from nodes.lab.scenario.schema import Options
from nodes.link.directory import Directory, Host, parse_address, parse_hardware_address
from nodes.link.media.devices import parse_frames

NAME = "node"


class Wishes(NamedTuple):
    """What the flags ask of the scenario."""

    hook: str | None
    sets: Sequence[str]
    faults: Sequence[str]
    flags: dict[str, Any]
    expects: Sequence[str]


def lone_scenario(command: list[str], wishes: Wishes) -> Scenario:
    with staying_in_place():
        program = load_program(command[0], Path.cwd())
    if {"--help", "-h"} & set(command[1:]):
        print(program_help(program))
        raise typer.Exit
    args = parse_options(program, command[1:])
    if (
        isinstance(peer := program.arguments(args, program.name).get("connect"), str)
        and peer != NAME
    ):
        _address("--connect", peer)
    name = Path(program.name.partition(":")[0]).stem
    table = {"program": command[0], "args": args}
    return _one_node(name, table, wishes, among_peers=True)


def command_scenario(
    words: list[str], wishes: Wishes, among_peers: bool, hosts: int | None
) -> Scenario:
    """For `rdmalab exec`, whose command has the terminal and runs on the first of its `hosts`."""
    if hosts and among_peers:
        raise InputError("--nodes makes a lab of its own, so it cannot go with real peers")
    names = [f"{NAME}{number + 1}" for number in range(hosts)] if hosts else [NAME]
    table = {"command": [literally(word) for word in words]}
    parse_command(table["command"], {}, None, None).executable()
    name = Path(words[0]).name.lstrip(".") or "command"
    scenario = _one_node(name, table, wishes, among_peers, names)
    if any(expectation.output for expectation in scenario.expectations):
        raise InputError("--expect output: the output goes to the terminal, so pipe it to grep")
    nodes = scenario.nodes | {names[0]: replace(scenario.nodes[names[0]], terminal=True)}
    return replace(scenario, nodes=nodes)


def _one_node(
    name: str,
    table: dict[str, Any],
    wishes: Wishes,
    among_peers: bool,
    names: Sequence[str] = (NAME,),
) -> Scenario:
    """The other `names` are hosts with no program."""
    hook, sets, faults, flags, expects = wishes
    common = {"hook": hook} if hook else {}
    document: dict[str, Any] = {"nodes": {name: dict(common) for name in names}}
    document["nodes"][names[0]] |= table
    if among_peers:  # they remember our last run's IDs and PSNs, so draw new ones
        document["seed"] = secrets.randbits(32)
    if not (flags.get("virtual") or any(fold(item).startswith("network") for item in sets)):
        document["time_limit"] = f"{MAX_DURATION}ns"
    top_level = (*Options.__struct_fields__, "settings", "nodes", "network")
    placed = [
        item if fold(item.partition("=")[0].partition(".")[0]) in top_level else f"settings.{item}"
        for item in sets
    ]
    document = override(document, placed, faults, flags)
    if expects:
        document["expect"] = [expectation_table(line, names[0]) for line in expects]
    scenario = build_scenario(name, document, Path.cwd(), closed=not among_peers)
    if among_peers and scenario.options.virtual:
        raise InputError("a lone node talks to real peers, so it cannot run in virtual time")
    return scenario


def _is_flag(kind: Any) -> bool:
    return kind is bool or any(map(_is_flag, get_args(kind)[:1]))


def parse_options(program: Program, words: list[str]) -> dict[str, Any]:
    """`--name VALUE`, `--name=VALUE`, `--flag` and `--no-flag`. A repeated option gives a list."""
    parameters = {name.rstrip("_"): parameter for name, parameter in program.parameters.items()}
    flags = {
        name for name, p in parameters.items() if _is_flag(p.type) or isinstance(p.default, bool)
    }
    given: dict[str, list[Any]] = {}
    rest = words[::-1]
    while rest:
        word = rest.pop()
        option, equals, text = word.partition("=")
        name = fold(option.removeprefix("--"))
        value: Any = True
        if name not in parameters and name.removeprefix("no_") in flags and not equals:
            name, value = name.removeprefix("no_"), False
        elif not word.startswith("--") or (name not in parameters and not program.takes_any):
            error = unknown(f"option of {program.name},", word, map(_spelling, parameters))
            raise InputError(f"{error}. Options of rdmalab node go before the program's name")
        elif equals or name not in flags:
            if not equals and rest and not rest[-1].startswith("--"):
                text = rest.pop()
            elif not equals and name in parameters:
                raise InputError(f"{program.name}: {option} needs a value")
            typed = name in parameters and parameters[name].type is not Any
            value = text if typed else parse_value(text or "true")
        given.setdefault(name, []).append(value)
    return {name: values[0] if len(values) == 1 else values for name, values in given.items()}


def _spelling(name: str) -> str:
    return f"--{name.rstrip('_').replace('_', '-')}"


def _choices(kind: Any) -> list[str]:
    if get_origin(kind) is Literal:
        return list(map(str, get_args(kind)))
    return [choice for inner in get_args(kind) for choice in _choices(inner)]


def program_help(program: Program) -> str:
    lines = [f"Usage: rdmalab node --address IP {program.name} [OPTIONS]", ""]
    lines += [inspect.getdoc(program.main) or inspect.getdoc(program.module) or "", "", "Options:"]
    for name, (kind, default) in program.parameters.items():
        usage = _spelling(name) + ("" if _is_flag(kind) else " VALUE")
        shown = ",".join(map(str, default)) if isinstance(default, list | tuple) else default
        unset = default is None or default is False or shown == ""
        note = "[required]" if default is REQUIRED else "" if unset else f"[default: {shown}]"
        text, choices = described(kind), _choices(kind)
        listed = "" if all(choice in text for choice in choices) else f"({', '.join(choices)})"
        lines.append(f"  {usage:26} {' '.join(filter(None, (text, listed, note)))}")
    return "\n".join(lines)


def _address(flag: str, text: str | None) -> str:
    if text is None:
        raise InputError(f"{flag} is missing")
    return within(flag, parse_address, text)


def lone_directory(
    scenario: Scenario,
    address: str | None,
    underlay: str | None,
    peers: list[str],
    frames: str | None = None,
    mac: str | None = None,
) -> Directory:
    """The node's place among real peers: on a UDP socket, or with `frames` on an Ethernet."""
    fabric = scenario.fabric
    own = _address("--address", address)
    if fabric.services:
        raise InputError(f"the {fabric.name} fabric needs a subnet, which `rdmalab run` sets up")
    if ":" in own and not fabric.ipv6:
        raise InputError(f"--address: the {fabric.name} fabric has IPv4 addresses only")
    if frames is not None:
        if underlay:
            raise InputError("--underlay is for VXLAN, and with --frames there is none")
        directory = _on_ethernet(own, frames, mac, peers)
    elif mac is not None:
        raise InputError("--mac goes with --frames; on a socket, the kernel makes the frames")
    elif not fabric.tunnelled and (underlay or peers):
        raise InputError("--underlay and --peer go with --fabric iwarp, and --peer with --frames")
    else:
        directory = _on_udp(own, underlay, peers)
    for fault in scenario.faults:
        for name in filter(None, (getattr(fault, key, None) for key in ("from_", "to", "node"))):
            if name != NAME:
                _address(f"{fault.text!r} names neither '{NAME}' nor a peer", name)
    return directory


def _on_ethernet(own: str, frames: str, mac: str | None, peers: list[str]) -> Directory:
    plug = within("--frames", parse_frames, frames)
    chosen = "" if mac is None else within("--mac", parse_hardware_address, mac)
    directory = Directory([Host(NAME, own, own, lid=1, mac=chosen)], closed=False, plug=plug)
    for peer in peers:
        within(f"--peer {peer!r}", _add_neighbour, directory, peer)
    return directory


def _add_neighbour(directory: Directory, peer: str) -> None:
    text, equals, mac = peer.partition("=")
    if not equals:
        raise InputError("with --frames, expected IP=MAC")
    address = parse_address(text)
    host = Host(address, address, address, mac=parse_hardware_address(mac))
    directory.check_new(host)
    directory.add(host, foreign=True)


def _on_udp(own: str, underlay: str | None, peers: list[str]) -> Directory:
    carrier = _address("--underlay", underlay) if underlay else own
    directory = Directory([Host(NAME, own, carrier, lid=1)], closed=False)
    for peer in peers:
        inner, equals, outer = peer.partition("=")
        if not equals:
            raise InputError(f"--peer {peer!r}: expected INNER_IP=UNDERLAY_IP")
        inner = _address("--peer", inner)
        directory.add(Host(inner, inner, _address("--peer", outer)), foreign=True)
    return directory
