"""A search forks a program that has started, and that must give what an exec would."""

import os
import secrets
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from nodes.base.scratch import guarded
from nodes.kernel.linux import ptrace
from nodes.kernel.linux.launch import adopting_orphans
from nodes.kernel.tracer.start import startup
from nodes.kernel.tracer.start.templates import Template, Templates, sight
from nodes.lab.explore import Space, explore
from nodes.lab.explore.folders import own_folder
from nodes.lab.explore.workers import local_workers
from nodes.lab.scenario.model import build_scenario
from nodes.lab.scenario.run import RunHooks, run_scenario
from tests.support.commands import PROGRAMS, commands, compiled, is_running, stock
from tests.support.runs import passing, run
from tests.support.tools import missing


@pytest.fixture
def templates():
    with guarded(), closing(Templates()) as made:
        yield made


@pytest.fixture
def lent(monkeypatch):
    """What a search in this process has lent its runs, and the IDs of all that it has kept."""
    seen, lend = SimpleNamespace(templates=None, kept=set()), Templates.lend

    def watched(self, node):
        seen.templates = self
        seen.kept |= {one.puppet.pid for one in self.kept.values()}
        lend(self, node)

    monkeypatch.setattr(Templates, "lend", watched)
    return seen


def everything(document, templates=None):
    scenario = build_scenario("test", document | {"virtual": True}, Path())
    done = run_scenario(scenario, None, RunHooks(observers=[templates.lend] if templates else []))
    assert done.result.problems == []
    files = {name: bytes(data) for name, data in done.trace.recording.captures.items()}
    return files | {"events": done.trace.events()}


def forks_in_five_runs(document, templates):
    fresh = everything(document)
    for _ in range(5):
        assert everything(document, templates) == fresh
    return templates.forks


@pytest.mark.parametrize("case", ["plain", "recursive", "robust", "thread", "fork"])
def test_a_fork_has_what_its_start_has_done(case, templates):
    assert forks_in_five_runs(commands(node=[compiled("start"), case]), templates) == 3


@pytest.mark.parametrize("case", ["shared", "wiped", "nonblocking", "redirected", "open"])
def test_a_start_that_a_fork_would_not_have_is_made_again(case, templates):
    document = commands(node=[compiled("start"), case, "/etc/passwd"])
    assert forks_in_five_runs(document, templates) == 0


@pytest.mark.parametrize("line", ["rping -C 3 -v {} -a {{server}}", "ucmatose -C 3 {} {{server}}"])
def test_stock_programs_under_loss_give_the_same_bytes(line, templates):
    roles = ("-s", "-c") if "rping" in line else ("-b", "-s")
    lines = dict(zip(("server", "client"), (stock(line.format(one)) for one in roles), strict=True))
    assert forks_in_five_runs(commands(**lines) | {"faults": ["drop * nth=2"]}, templates) == 6


@pytest.mark.slow
def test_so_do_static_programs_and_python(templates):
    if not os.path.exists("/usr/lib/python3/dist-packages/pyverbs"):
        missing("python3-pyverbs is not installed")
    python = ["/usr/bin/python3", "-sP", str(PROGRAMS / "racy.py")]
    assert forks_in_five_runs(commands(node=python), templates) == 3
    assert forks_in_five_runs(commands(node=[compiled("start", True), "recursive"]), templates) == 6


@pytest.mark.parametrize("name", ["plugin.so", "port"])
def test_a_file_that_changes_between_runs_is_read_again(name, tmp_path, templates):
    document = commands(node=[compiled("start"), "read", str(tmp_path / name)])
    for text in ("a", None, "b"):
        (tmp_path / name).write_text(text) if text else (tmp_path / name).unlink()
        for _ in range(3):
            assert f"byte={text or '-'}".encode() in everything(document, templates)["node.out"]
    assert templates.forks == (1 if name.endswith(".so") else 7)


def test_another_seed_gets_another_start(templates):
    document = commands(node=[compiled("start"), "read", "/etc/hosts"])
    assert forks_in_five_runs(document, templates) == 3
    assert forks_in_five_runs(document | {"seed": 2}, templates) == 6


@pytest.mark.parametrize(("times", "forks"), [([1, 0], 3), ([0, 1], 3), ([1, 1], 0)])
def test_an_id_in_a_register_once_is_chance(times, forks, templates, monkeypatch):
    """The flags are 514 as a rule, and so is the ID of one process in 32,768."""
    holds = iter(times)

    def with_the_id(pid, copier):
        was, regs = ptrace.registers(pid), ptrace.registers(pid)
        regs.r15 = pid * next(holds)
        ptrace.set_registers(pid, regs)
        seen = sight(pid, copier)
        ptrace.set_registers(pid, was)
        return seen._replace(is_in_register=False) if not regs.r15 else seen

    monkeypatch.setattr(startup, "sight", with_the_id)
    assert forks_in_five_runs(commands(node=[compiled("start"), "plain"]), templates) == forks


def test_two_starts_with_one_id_do_not_show_where_it_is_stored(templates, monkeypatch):
    spawn, spawned = startup.spawn, []

    def with_the_last_id(how, copier):
        spawned.append(child := spawn(how, copier))
        if len(spawned) == 3:  # the second of the search
            ((key, seen),) = templates.seen.items()
            templates.note(key, seen._replace(pid=child.pid))
        return child

    monkeypatch.setattr(startup, "spawn", with_the_last_id)
    assert forks_in_five_runs(commands(node=[compiled("start"), "plain"]), templates) == 2


@pytest.mark.parametrize("case", ["plain", "thread", "fork"])
def test_a_start_can_be_delayed(case):
    rule = "preempt node thread=1 call=set_robust_list for=5ms"
    done = passing(commands(node=[compiled("start"), case]) | {"faults": [rule]})
    assert done.trace.events("ended")[0]["time_ns"] > 5_000_000


@pytest.mark.parametrize("case", ["thread", "fork"])
def test_a_rule_meets_each_clone_once(case):
    rules = [f"preempt node thread=1 call=clone nth={nth} for=1ms" for nth in (2, 3)]
    done = run(commands(node=[compiled("start"), case]) | {"faults": rules})
    assert len(done.trace.events("preempted")) == 1  # in system()


def test_a_start_that_never_ends_meets_the_time_limit():
    done = run(commands(node=[compiled("start"), "churn"]) | {"time_limit": "100us"})
    assert "time_limit" in done.result.problems[0]


def test_a_start_may_wait_for_another_commands_shared_memory():
    key = str(secrets.randbits(31))
    passing(commands(a=[compiled("start"), "join", key], b=[compiled("start"), "offer", key]))


def test_no_run_finds_the_mode_that_another_gave_its_tmpdir():
    line = ["sh", "-c", "test $(stat -c %a $TMPDIR) = 700 && chmod 755 $TMPDIR"]
    scenario = build_scenario("test", commands(a=line, b="true"), Path())
    assert explore(scenario, Space(depth=0, orders=3)).ok


def test_a_delayed_start_lists_a_folder_late(tmp_path):
    line = f"cd {tmp_path}; echo >peer; echo ready; sleep 0.002; rm peer"
    owner = {"command": ["sh", "-c", line], "ready": "ready"}
    document = commands(owner=owner, node=[compiled("start"), "list", str(tmp_path), "{owner}"])
    passing(document)
    late = run(document | {"faults": ["preempt node call=set_robust_list for=5ms"]})
    assert "byte == 3" in late.trace.output("node")


def test_a_searchs_copy_of_a_system_folder_starts_as_the_folder_does():
    node = {"command": [compiled("start"), "read", "passwd"], "cwd": "/etc"}
    scenario = build_scenario("test", commands(node=node) | {"virtual": True}, Path())
    with own_folder(scenario) as (moved, _):
        assert run_scenario(moved).trace.events() == run_scenario(scenario).trace.events()


def test_a_kept_copy_gets_no_program_accused(tmp_path):
    shutil.copy(compiled("start"), tmp_path / "old")
    upgrade = ["sh", "-c", "sleep 1; cp /bin/true old"]
    scenario = build_scenario("test", commands(old="./old plain", new=upgrade), tmp_path)
    assert explore(scenario, Space(orders=1)).ok


def rping():
    line = stock("rping -C 1 -a {server}")
    return build_scenario("test", commands(server=f"{line} -s", client=f"{line} -c"), Path())


def test_a_search_forks_and_leaves_no_process(lent):
    found = explore(rping(), Space(only="cm.req,cm.rep,cm.rtu"))
    assert found.ok and lent.templates.forks >= 2 * (found.runs - 2) > 0 and len(lent.kept) == 2
    assert not any(map(is_running, lent.kept))


def programs_below(pid):
    """Zombies too."""
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    for child in (child for one in lists for child in one.read_text().split()):
        yield Path(f"/proc/{child}/comm").read_text().strip()
        yield from programs_below(child)


@pytest.mark.parametrize("pool", [ThreadPoolExecutor, ProcessPoolExecutor])
def test_a_users_own_pool_serves_twice_and_keeps_no_process(pool):
    with pool(1) as executor:
        for _ in range(2):
            assert explore(rping(), Space(only="cm.req,cm.rep"), executor).ok
            assert "rping" not in programs_below(os.getpid())


def test_a_worker_reaps_what_it_has_kept():
    with adopting_orphans():
        with local_workers(1) as executor:
            assert explore(rping(), Space(only="cm.req,cm.rep"), executor).ok
            assert "rping" in programs_below(os.getpid())
        assert "rping" not in programs_below(os.getpid())


def test_a_failure_that_only_a_fork_has_is_not_believed(monkeypatch, lent):
    fork = Template.fork

    def spoilt(self, streams, copier):
        pid = fork(self, streams, copier)
        os.kill(pid, 11)
        return pid

    monkeypatch.setattr(Template, "fork", spoilt)
    assert explore(rping(), Space(only="cm.req,cm.rep,cm.rtu")).ok
    assert lent.templates.forks and lent.templates.is_off
