"""What counts as a clean error, and what each engine says when it gives up."""

import pytest

from nodes.lab import load_scenario, run_scenario
from nodes.lab.explore.history import really_spent
from nodes.lab.explore.plan import Plan
from nodes.lab.explore.trial import attempt

PROGRAMS = """
from contextlib import suppress
from nodes import api
from nodes.api.wsd import Socket
from nodes.programs._dapl import DaplFailure

async def server(node):
    node.serving()

async def client(node, then):
    with suppress(api.CmError):
        await api.connect(node, "server", 1)
    async with Socket(node) as socket:
        if then == "wsa-misuse":
            socket.listen(1)
        elif then == "wsa-timeout":
            await socket.connect("server", 1)
    raise DaplFailure("the peer's parameters make no sense")
"""


@pytest.mark.parametrize(
    ("name", "fabric", "rule", "cause", "tries"),
    [
        ("rping", "roce", "drop rc.send", "rc-retries", 8),
        ("rnr-no-retry", "roce", None, "rnr-retries", 1),
        ("rping", "roce", "drop cm.req", "cm-retries", 16),
        ("rping", "ib", "drop sa.path", "sa-timeout", 2),
        ("rping", "iwarp", "drop tcp.syn", "syn-retries", 7),
        ("mixed-ops", "iwarp", "drop rdmap.send,rdmap.write from=client nth=2-", "tcp-retries", 16),
        ("rping", "iwarp", "drop mpa.reply", "mpa-timeout", 2),
        ("dapl-single-req", "iwarp", "drop tcp.syn", "dat-timeout", 2),
    ],
)
def test_each_engine_says_why_it_gave_up(name, fabric, rule, cause, tries):
    sets = ["nodes.client.args.timeout=5s"] if cause == "dat-timeout" else []
    faults = [rule] if rule else []
    scenario = load_scenario(name, fabric=fabric, faults=faults, sets=sets, virtual=True)
    first = run_scenario(scenario).trace.events("gave-up", "client")[0]
    assert (first["cause"], first["tries"]) == (cause, tries)


@pytest.mark.parametrize(("pause", "spent"), [("3us", set()), ("1s", {"client"})])
def test_a_pause_that_tcp_retransmits_into_excuses_giving_up_later(pause, spent):
    faults = [f"pause server on=rdmap.send for={pause}"]
    run = run_scenario(load_scenario("rping", fabric="iwarp", faults=faults, virtual=True))
    later = {"time_ns": 10**12, "node": "client", "layer": "tcp", "event": "gave-up"}
    later |= {"cause": "tcp-retries", "tries": 16}
    assert really_spent([*run.trace.events(), later]) == spent


@pytest.mark.parametrize(
    ("then", "failure"), [("wsa-timeout", ""), ("wsa-misuse", "WsaError"), ("dapl", "DaplFailure")]
)
def test_spent_retries_excuse_only_an_error_that_came_from_the_network(then, failure, tmp_path):
    (tmp_path / "p.py").write_text(PROGRAMS)
    (tmp_path / "s.toml").write_text(
        'nodes.server.program = "p.py:server"\nnodes.client.program = "p.py:client"'
    )
    sets = [f"nodes.client.args.then={then}"]
    outcome = attempt(load_scenario(tmp_path / "s.toml", sets=sets, faults=["drop *"]), Plan(1))
    if failure:
        assert outcome.signature.startswith(f"program: client failed: {failure}")
    else:
        assert not outcome.violations
        assert "WSAETIMEDOUT" in outcome.clean_error
