"""explore on compiled programs: four with a bug each, their fixes, and Debian's own."""

from pathlib import Path

import pytest

from nodes.lab.explore.diagnosis import Violation
from nodes.lab.explore.plan import Plan
from nodes.lab.explore.search import Space, explore
from nodes.lab.explore.trial import Outcome, attempt
from nodes.lab.scenario.model import build_scenario
from tests.support.commands import commands, compiled, stock
from tests.support.runs import rdmalab, write

slow = pytest.mark.slow


def pair(server, client, **top):
    return build_scenario("test", commands(server=server, client=client) | top, Path.cwd())


def ours(name, variant=""):
    program = compiled(name)
    return pair(*(f"{program} {role} {{server}} {variant}" for role in ("server", "client")))


BUGS = [
    ("late_receive", "program", "RNR retry counter exceeded", "cm.rtu"),
    pytest.param("short_timeout", "program", "rdma_connect", "cm.req", marks=slow),
    pytest.param("early_free", "program", "local protection error", "rc.ack", marks=slow),
    pytest.param("early_reuse", "misuse", "changed", "rc.send", marks=slow),
]


@pytest.mark.parametrize(("name", "kind", "text", "lost"), BUGS)
def test_finds_the_one_loss_that_shows_each_bug(name, kind, text, lost):
    found = explore(ours(name))
    assert found.complete and found.levels[0].failed == 0
    failure = next(failure for failure in found.failures if failure.kind == kind)
    assert text in failure.text
    (rule,) = failure.faults
    assert rule.startswith(f"drop {lost}")


@slow
@pytest.mark.parametrize("name", ["late_receive", "short_timeout", "early_free", "early_reuse"])
def test_passes_each_fix(name):
    found = explore(ours(name, "fixed"))
    assert (found.ok, found.complete, found.failures) == (True, True, [])
    assert found.runs > 5


@slow
def test_retries_that_run_out_after_the_peer_has_exited_break_a_connection():
    line = f"{stock('ibv_rc_pingpong')} -g 0 -n 1"
    reached = explore(pair(line, line + " {server}"), Space(only="rc.ack")).reached
    assert reached.broken_runs == reached.completions["RETRY_EXC_ERR"] > 0


@slow
def test_an_exit_after_a_break_is_clean_but_an_abort_is_not():
    line = f"{compiled('early_reuse')} {{}} {{{{server}}}} fixed"
    space = Space(only="rc.send*", breaks=("fail-qp",))
    found = explore(pair(line.format("server"), line.format("client")), space)
    assert found.ok and found.clean_errors, found.failures
    aborting = ["sh", "-c", f"{line.format('client')} || kill -ABRT $$"]
    found = explore(pair(line.format("server"), aborting), space)
    assert any("died of SIGABRT" in failure.text for failure in found.failures)


def test_a_failure_is_named_after_the_command_that_failed_first():
    late = {"command": ["sh", "-c", "echo up; sleep 2; exit 3"], "ready": "up"}
    nodes = commands(late=late, early=["sh", "-c", "sleep 1; exit 4"])
    outcome = attempt(build_scenario("test", nodes, Path.cwd()), Plan(1, ()))
    assert [violation.text.split()[0] for violation in outcome.violations] == ["early", "late"]


def test_a_connection_that_is_established_on_a_failed_qp_is_no_recovery():
    lines = (f"{compiled('established')} {role} {{server}}" for role in ("server", "client"))
    outcome = attempt(pair(*lines, faults=["fail-qp server on=cm.rep nth=1"]), Plan(1, ()))
    assert outcome.clean_error and not outcome.violations


@slow
def test_finds_the_one_loss_that_stock_rping_does_not_handle():
    line = stock("rping -a {server} -C 1 -V")
    found = explore(pair(f"{line} -s", f"{line} -c"), Space(races=False))
    assert found.complete and found.runs == found.frames + 1
    assert {failure.kind: failure.faults for failure in found.failures} == {
        # The client exits without waiting for DISCONNECTED, so nobody repeats the DREQ.
        "hang": ["drop cm.dreq from=client nth=1"],
    }


@slow
def test_a_saved_failure_replays_from_anywhere(tmp_path):
    (tmp_path / "program").symlink_to(compiled("late_receive"))
    write(
        tmp_path / "s.toml",
        """
        nodes.server.command = "./program server {server}"
        nodes.client.command = "./program client {server}"
        """,
    )
    explored = rdmalab("explore", "s.toml", "--workers", 2, "--out", "found/deep", cwd=tmp_path)
    assert explored.returncode == 1, explored.stderr
    replayed = rdmalab("run", "deep/failure-1.toml", cwd=tmp_path / "found")
    assert replayed.returncode == 1 and "RNR retry counter exceeded" in replayed.stdout


def test_the_order_of_stdout_and_stderr_makes_no_new_failure():
    def signature(*printed):
        text = "\n".join(["a failed", *(f"a | {line}" for line in printed)])
        return Outcome(Plan(1), (Violation("program", text),)).signature

    assert signature("out", "err") == signature("err", "out") != signature("out", "other")


def test_misuse_is_never_a_clean_error(tmp_path):
    """The second program exits with 1 when its retries run out, which alone would be excused."""
    memory = compiled("memory", debug=True)
    document = commands(node=["sh", "-c", f"{memory} unmapped; {memory} send_changed fixed"])
    scenario = build_scenario("test", document | {"faults": ["drop rc.send"]}, tmp_path)
    outcome = attempt(scenario, Plan(1, ()))
    assert not outcome.clean_error and outcome.violations[0].kind == "misuse"
    document["settings"] = {"checks": {"ignore": ["stale-region"]}}
    scenario = build_scenario("test", document | {"faults": ["drop rc.send"]}, tmp_path)
    assert attempt(scenario, Plan(1, ())).clean_error
