import json
import random
import shlex
import subprocess
import sys

import pytest

from nodes.base.timers import SECOND
from nodes.lab.explore import trial
from nodes.lab.explore.output.saving import claim_directory, save
from nodes.lab.explore.plan import Harm, Plan, Step
from nodes.lab.explore.search import Space, explore
from nodes.lab.loop import stalls
from nodes.lab.scenario.model import load_scenario
from wire.analysis.packets.packet import read_packets

PROGRAMS = """
import os, random, sys, trio
from nodes import api

async def server(node):
    with api.listen(node, 1) as listener:
        async with await listener.accept() as connection:
            await connection.wait_disconnected()

async def client(node, flaw):
    print("chatter")
    async with await api.connect(node, "server", 1):
        if node.time() < 1:
            return
        if flaw == "leak":
            node.alloc_pd()
        elif flaw == "hang":
            await trio.Event().wait()
        elif flaw == "exit":
            os._exit(3)
        while flaw in ("spin", "poll"):
            await trio.sleep(0.001 if flaw == "poll" else 0)
        assert flaw != "dice", random.random()
        if flaw == "once" and vars(sys).pop("rdmalab_test_trap", None):
            raise ValueError

async def echo(node):
    with api.listen(node, 1) as listener:
        async with await listener.accept() as connection:
            await connection.send(await connection.recv())

async def impatient(node):
    async with await api.connect(node, "server", 1) as connection:
        await connection.send(b"hello")
        with trio.fail_after(0.1):
            await connection.recv()
"""
SCENARIO = """
[nodes.server]
program = "programs.py:server"
[nodes.client]
program = "programs.py:client"
args = { flaw = "hang" }
"""


@pytest.fixture
def slow_connect(tmp_path):
    """A scenario whose client has a flaw that shows only if connecting takes long."""
    (tmp_path / "programs.py").write_text(PROGRAMS)
    (tmp_path / "s.toml").write_text(SCENARIO)
    return lambda flaw: load_scenario(tmp_path / "s.toml", sets=[f"nodes.client.args.flaw={flaw}"])


@pytest.fixture
def rdmalab(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "nodes.cli.main", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    return run


@pytest.mark.parametrize(
    ("flaw", "kind", "text"),
    [
        ("hang", "hang", "client: programs.py:18 in client waits for Event.wait()"),
        ("leak", "leak", "client never freed PD"),
    ],
)
def test_a_failure_is_saved_and_its_command_replays_it(
    flaw, kind, text, slow_connect, rdmalab, tmp_path
):
    sets = "--set", f"nodes.client.args.flaw={flaw}"
    done = rdmalab("explore", "s.toml", *sets, "--json", "--out", "deep/my finds")
    assert done.returncode == 1
    found = json.loads(done.stdout)
    assert found == json.loads((tmp_path / "deep/my finds/explore.json").read_text())
    (failure,) = found["failures"]
    assert (found["format"], failure["kind"], failure["runs"]) == (1, kind, 2)
    assert failure["faults"] == ["drop cm.req from=client nth=1"]
    assert text in failure["text"]
    assert failure["repeats"]
    with (tmp_path / failure["capture"]).open("rb") as capture:
        assert [packet.number for packet in read_packets(capture) if packet.fate] == [1]
    replayed = rdmalab(*shlex.split(failure["replay"])[1:])
    assert replayed.returncode == 1
    assert text in replayed.stdout


def test_a_clean_exploration_says_what_it_covered(rdmalab):
    done = rdmalab("explore", "connect", "--duplicates", "--delay", "1ms", "--fabric", "roce")
    assert done.returncode == 0
    assert "depth 1: 15 of 15 runs (100%)" in done.stdout
    assert "ok: no failure in 16 runs" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--delay", "soon"], "--delay: 'soon' is not a time"),
        (["--only", "cm.rqe"], "--only: unknown packet kind"),
        (["--only", "tcp.syn"], "no packet of the kinds tcp.syn"),
        (["--set", "nodes.client.args.flaw=exit"], "a worker died"),
    ],
)
def test_bad_input_is_named(arguments, complaint, slow_connect, rdmalab):
    done = rdmalab("explore", "s.toml", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr


def test_a_run_that_spins_is_cut_off_and_so_is_its_replay(slow_connect, tmp_path, monkeypatch):
    monkeypatch.setattr(stalls, "STILL_ROUNDS", 500)
    scenario = slow_connect("spin")
    found = explore(scenario, Space(only="cm.req"))
    (failure,) = found.failures
    assert failure.kind == "time-limit"
    assert "kept busy without end" in failure.text
    save(scenario, found, tmp_path)
    assert explore(load_scenario(failure.scenario), Space(depth=0)).failures[0].text == failure.text


def test_a_run_that_polls_for_ever_is_cut_off_by_its_budget(slow_connect):
    lost = Plan(1, (Step(Harm(), "client", 1),))
    outcome = trial.attempt(slow_connect("poll"), lost, budget=1000)
    assert "kept busy without end" in outcome.signature
    assert 4 * SECOND < outcome.cut_off_ns < 6 * SECOND


def test_a_later_exploration_clears_old_failures_but_not_the_users_files(slow_connect, tmp_path):
    out, scenario = tmp_path / "out", slow_connect("hang")
    with claim_directory(out):
        save(scenario, explore(scenario, Space(only="cm.req")), out)
    (out / "failure-1/notes.txt").write_text("mine")
    with claim_directory(out):
        assert sorted(path.name for path in out.rglob("[!.]*")) == ["failure-1", "notes.txt"]


def test_a_failure_is_named_after_its_cause_and_not_the_peers_flush(slow_connect, tmp_path):
    (tmp_path / "e.toml").write_text(
        'nodes.server.program = "programs.py:echo"\nnodes.client.program = "programs.py:impatient"'
    )
    found = explore(load_scenario(tmp_path / "e.toml"), Space(only="rc.send"))
    (failure,) = found.failures
    assert failure.text.startswith("client failed: TooSlowError")
    assert "WR_FLUSH_ERR" in failure.also[0]


def test_the_seed_fixes_what_a_program_draws_from_random(slow_connect):
    def drawn(seed):
        return trial.attempt(slow_connect("dice"), Plan(seed, (Step(Harm(), "client", 1),)))[1]

    state = random.getstate()
    assert drawn(1) == drawn(1) != drawn(2)
    assert random.getstate() == state


def test_a_failure_that_does_not_replay_is_marked(slow_connect, tmp_path):
    sys.rdmalab_test_trap = True
    scenario = slow_connect("once")
    found = explore(scenario, Space(only="cm.req"))
    save(scenario, found, tmp_path)
    assert [failure.repeats for failure in found.failures] == [False]
