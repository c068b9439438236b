"""Runs a server and a client of one bundled program in virtual time."""

from pathlib import Path

from nodes.lab.scenario.model import build_scenario
from nodes.lab.scenario.run import run_scenario


def run_nodes(nodes, **top):
    return run_scenario(build_scenario("test", {"virtual": True, "nodes": nodes, **top}, Path()))


def pair(program, server=(), client=(), **both):
    if program == "peer":
        ends = {"client": {"remote": "server"}, "server": {"remote": "client"}}
    else:
        ends = {"server": {"listen": True}, "client": {"connect": "server"}}
    own = {"server": dict(server), "client": dict(client)}
    return {name: {"program": program, "args": ends[name] | both | own[name]} for name in ends}


def results(run):
    """What the server and the client returned, from a run that went well and leaked nothing."""
    assert run.result.problems == [], run.trace.ladder()
    assert [leak for node in run.result.nodes.values() for leak in node.leaks] == []
    return run.result.nodes["server"].result, run.result.nodes["client"].result
