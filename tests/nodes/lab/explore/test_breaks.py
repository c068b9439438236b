"""Breaks reach the code that losses cannot, and only what they have to cause is excused."""

import json
import re
import shlex
from pathlib import Path

import pytest

from nodes.base.errors import InputError
from nodes.lab import load_scenario, run_scenario
from nodes.lab.explore import Space, explore, local_workers
from nodes.lab.explore.breaks import BREAKS, outage, parse_breaks
from nodes.lab.explore.plan import Choices, Plan, by_kind
from nodes.lab.explore.search import scenario_for_breaks
from nodes.lab.explore.trial import attempt
from nodes.lab.scenario.model import build_scenario
from tests.support.pairs import FABRICS
from tests.support.runs import rdmalab
from tests.support.tools import ROOT

ONE_PING = ["nodes.client.args.count=1"]
PROGRAMS = """
import trio
from contextlib import suppress
from nodes import api

async def server(node, forever=False):
    with api.listen(node, 1) as listener:
        if forever:
            node.serving()
        while True:
            with suppress(api.CmError, api.CompletionError):
                async with await listener.accept() as connection:
                    async for message in connection:
                        await connection.send(message)
            if not forever:
                return

async def client(node, on_error="raise", patience=1e9):
    try:
        async with await api.connect(node, "server", 1) as connection:
            with trio.fail_after(patience) if patience < 1e9 else suppress():
                await connection.send(b"hello")
                await connection.recv()
    except api.CompletionError:
        assert on_error != "assert", "the recovery is wrong"
        if on_error == "hang":
            await trio.sleep_forever()
        raise
"""


@pytest.fixture
def echo(tmp_path):
    (tmp_path / "p.py").write_text(PROGRAMS)

    def scenario(*faults, forever=False, **client):
        nodes = {
            "server": {"program": "p.py:server", "args": {"forever": forever}},
            "client": {"program": "p.py:client", "args": client},
        }
        return build_scenario("echo", {"nodes": nodes, "faults": list(faults)}, tmp_path)

    return scenario


@pytest.fixture
def journal(tmp_path):
    """The testing guide's example, as it stands before its cure."""
    guide = (ROOT / "docs/testing-guide.md").read_text()
    for name, text in re.findall(r"# file: (journal\S+)\n(.*?)```", guide, re.DOTALL):
        (tmp_path / name).write_text(text)
    return re.search(r"cat >> journal.py <<'END'\n(.*?)END", guide, re.DOTALL)[1]


FAIL_QP = "fail-qp client on=rc.send"
SILENT_RESTART = "restart server on=rc.ack after=1s"


@pytest.mark.parametrize(
    ("rule", "options", "verdict"),
    [
        (FAIL_QP, {}, "clean: client: "),
        (FAIL_QP, {"on_error": "assert"}, "program: client failed: AssertionError"),
        (FAIL_QP, {"on_error": "hang"}, "hang: "),
        ("drop rc.send from=client nth=1 lasting=82s", {"on_error": "hang"}, "hang: "),
        (SILENT_RESTART, {}, "clean: server was restarted, and client never heard of it"),
        (SILENT_RESTART, {"forever": True}, "hang: "),
        (SILENT_RESTART, {"forever": True, "patience": 5}, "clean: client: TooSlowError"),
        ("restart server on=cm.drep after=1s", {}, "clean: server was restarted when client"),
        ("drop rc.send from=client nth=1 lasting=82s", {"patience": 0.1}, "clean: client: TooSlow"),
        ("link-down client on=cm.rtu for=1s", {"patience": 0.1}, "program: client failed: TooSlow"),
    ],
)
def test_what_a_break_excuses(rule, options, verdict, echo):
    outcome = attempt(echo(rule, **options), Plan(1))
    assert (outcome.signature or f"clean: {outcome.clean_error}").startswith(verdict)


@pytest.mark.parametrize("fabric", FABRICS)
def test_an_outage_outlasts_the_retries_of_every_engine(fabric):
    scenario = load_scenario("rping", sets=ONE_PING, fabric=fabric, virtual=True)
    lasts = outage(attempt(scenario, Plan(1), frames=True, passages=True).retries_ns)
    for packet in ("cm.req,tcp.syn", "rc.read.request,rdmap.read.request"):
        rule = f"drop {packet} nth=1 lasting={lasts}ns"
        cut = load_scenario("rping", sets=ONE_PING, fabric=fabric, virtual=True, faults=[rule])
        assert run_scenario(cut).trace.events("gave-up")[0]["time_ns"] < lasts


def test_an_outage_follows_a_qp_that_is_more_patient_than_the_cm():
    scenario = load_scenario("rping", sets=[*ONE_PING, "settings.cm.ack_timeout=24"])
    found = attempt(scenario, Plan(1), frames=True, passages=True)
    assert found.retries_ns == 8 * 4096 * 2**24


@pytest.mark.parametrize("fabric", ["roce", "iwarp"])
def test_each_break_strikes_at_the_very_packet_that_it_names(fabric):
    sets = ["nodes.client.args.count=1", 'nodes.client.args.operations=["write"]']
    scenario = scenario_for_breaks(load_scenario("mixed-ops", sets=sets, fabric=fabric))
    sites = attempt(scenario, Plan(1), frames=True, passages=True).frames
    steps = Choices((), breaks=BREAKS, outage_ns=outage(0)).after(Plan(1), sites)
    assert {step.harm.action for step in steps} == {*BREAKS} - {"socket"}  # which needs commands
    for step in steps[::17]:
        plan = Plan(1, (step,))
        # Without the census, so that only the rule looks at single packets.
        assert attempt(scenario, plan).plan == plan
        named = attempt(scenario, by_kind(plan, sites))
        assert (len(named.plan.steps), named.met) == (1, attempt(scenario, plan).met)


def test_losses_miss_the_replay_bug_and_the_report_says_why(journal, tmp_path):
    done = rdmalab("explore", "journal.toml", "--workers", 1, cwd=tmp_path)
    assert done.returncode == 0
    assert "completions:  SUCCESS 18, WR_FLUSH_ERR 18\n" in done.stdout
    assert "No run broke a connection" in done.stdout
    assert "Add --breaks" in done.stdout


def test_breaks_find_the_replay_bug_and_its_cure_passes(journal, tmp_path):
    words = "explore", "journal.toml", "--breaks", "--only", "rc.send", "--json", "--workers", 1
    found = json.loads(rdmalab(*words, cwd=tmp_path).stdout)
    first = found["failures"][0]
    assert "the journal holds b'aabc'" in first["text"]
    assert all(failure["repeats"] for failure in found["failures"])
    assert found["reached"]["completions"]["RETRY_EXC_ERR"] > 0 < found["reached"]["broken_runs"]
    replayed = rdmalab(*shlex.split(first["replay"])[1:], cwd=tmp_path)
    assert (replayed.returncode, "b'aabc'" in replayed.stdout) == (1, True)
    with (tmp_path / "journal.py").open("a") as source:
        source.write(journal)
    cured = explore(load_scenario(tmp_path / "journal.toml"), Space(only="rc.send", breaks=True))
    assert (cured.failures, cured.clean_errors) == ([], [])


def test_a_second_fault_hits_the_recovery_from_a_break(journal, tmp_path):
    space = Space(depth=2, only="cm.rep", breaks=("restart",))
    found = explore(load_scenario(tmp_path / "journal.toml"), space)
    # A restart of either node at the one REP, or its loss, leads to another REP.
    assert [level.runs for level in found.levels][:2] == [1, 3]
    assert found.levels[2].runs > 3 and found.complete


def test_random_mixes_take_breaks_and_do_not_depend_on_the_workers():
    scenario, space = load_scenario("rping", sets=ONE_PING), Space(0, random=12, breaks=True)
    alone = explore(scenario, space)
    assert alone.ok and alone.reached.broken_runs
    with local_workers(2) as executor:
        assert explore(scenario, space, executor) == alone


def test_what_a_node_gave_up_on_in_an_earlier_life_makes_no_hang():
    faults = [
        "link-down server on=sa.service.request nth=2 for=82s",
        "restart server on=rc.ack nth=9 after=1s",
    ]
    outcome = attempt(load_scenario("rping", fabric="ib", faults=faults, batch=False), Plan(1))
    assert outcome.clean_error == "server was restarted, and client never heard of it"


def test_a_write_may_land_in_the_next_life_of_a_peer_with_fixed_numbers():
    sets = ["nodes.client.args.size=64", "nodes.server.args.verify=false", "expect=[]"]
    found = explore(load_scenario("peer", sets=sets), Space(breaks=("restart",)))
    assert (found.failures, found.reached.broken_runs) == ([], 16)


def test_kinds_of_break_are_read_as_people_type_them():
    assert parse_breaks(["Restart, link_down", "cut"]) == ("cut", "link-down", "restart")
    with pytest.raises(InputError, match="did you mean 'restart'"):
        parse_breaks("restrat")


_ON_IB = "roce", "ib"
PROGRAM_ARGUMENTS = [
    ("rping", FABRICS, {}, {"count": 1}),
    ("mixed-ops", FABRICS, {}, {"count": 1, "size": 16}),
    ("ucmatose", FABRICS, {"count": 1}, {"count": 1}),
    ("udaddy", _ON_IB, {"count": 1}, {"count": 1}),
    ("rc-pingpong", _ON_IB, {"count": 1, "size": 64}, {"count": 1, "size": 64}),
    ("perftest", FABRICS, {}, {"size": 64, "iterations": 2}),
    ("recv-order", FABRICS, {}, {"bursts": [2], "rounds": 1}),
    ("errors", FABRICS, {"path": "bad-rkey"}, {"path": "bad-rkey"}),
    ("wsd-iperf", _ON_IB, {}, {"size": 100}),
    ("dapl-ping", FABRICS, {}, {}),
    ("dapltest", ("roce", "iwarp"), {"clients": 1}, {"iterations": 1, "test": "performance"}),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "fabric", "server", "client"),
    [
        pytest.param(program, fabric, server, client, id=f"{program}-{fabric}")
        for program, fabrics, server, client in PROGRAM_ARGUMENTS
        for fabric in fabrics
    ],
)
def test_the_bundled_programs_survive_every_break(program, fabric, server, client):
    nodes = {
        "server": {"program": program, "args": {"listen": True, **server}},
        "client": {"program": program, "args": {"connect": "server", **client}},
    }
    scenario = build_scenario(program, {"fabric": fabric, "nodes": nodes}, Path())
    found = explore(scenario, Space(breaks=True))
    assert (found.failures, found.complete) == ([], True)
    assert found.reached.broken_runs
