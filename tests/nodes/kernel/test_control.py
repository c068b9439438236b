"""Signals, deaths, sanitizers and debuggers, in both clocks."""

import errno
import os
import subprocess
import time

import pytest

from nodes.kernel.linux import ptrace
from nodes.lab.results.model import ProblemKind
from tests.support.commands import PROGRAMS, commands, compiled, need_compiler, stock, succeeding
from tests.support.runs import COMMAND, run
from tests.support.tools import need

both_clocks = pytest.mark.parametrize("clock", ["virtual", "udp"])


def deaths(document, clock):
    problems = run(document, clock).result.problem_details
    return [problem.text for problem in problems if problem.kind is ProblemKind.DIED]


@pytest.mark.parametrize("clock", ["linux", "virtual", pytest.param("udp", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name",
    [
        *("timeouts", "masks", "stops", "storm", "locks", "exec_from_a_thread"),
        *("late_timers", "identities", "orphans", "backlog", "hogged_locks", "whole_files"),
        *("local_backlog", "counted_spin", "wide_select", "odd_arguments", "file_signals"),
        *("undisturbed_epoll", "undisturbed_transfer", "peeks", "credentials", "pinned"),
        "exec_frees_a_robust_lock",
        pytest.param("odd_spins", marks=pytest.mark.slow),
    ],
)
def test_signals_and_timeouts_are_those_of_linux(name, clock):
    if clock == "linux":
        assert subprocess.run([compiled("waits"), name], timeout=60).returncode == 0
    else:
        succeeding(commands(node=[compiled("waits"), name]), clock)


@pytest.mark.parametrize("name", ["closed_under_a_call", "cpu_timers", "tcp_options"])
def test_what_depends_on_timing_in_linux_always_holds_in_virtual_time(name):
    succeeding(commands(node=[compiled("waits"), name]))


@pytest.mark.parametrize(
    "name",
    ["idle_spin", "spin_under_a_lock", "counts_in_data", "counts_in_thread", "counts_in_heap"],
)
def test_a_spin_that_counts_in_memory_is_said_not_to_repeat(name):
    notes = succeeding(commands(node=[compiled("waits"), name])).trace.events("note")
    assert ["may not repeat" in note["why"] for note in notes] == [True] * name.startswith("counts")


@both_clocks
@pytest.mark.parametrize(
    ("script", "found"),
    [
        ("sh -c 'kill -SEGV $$' | cat", ["node: sh died of SIGSEGV"]),
        ("(ulimit -f 0; exec yes >file); true", ["node: yes died of SIGXFSZ"]),
        ("yes | head -1", []),
        ("sleep 99 & kill $!; wait; sleep 99 & kill -KILL $!; wait", []),
        ("timeout -s KILL 0.05 sleep 99; timeout 0.05 sleep 99; true", []),
        ("echo '==1==ERROR: AddressSanitizer: an old log' >&2", []),
    ],
)
def test_a_death_is_a_problem_unless_the_command_meant_it(tmp_path, script, found, clock):
    node = {"command": ["sh", "-c", script], "cwd": str(tmp_path)}
    assert deaths(commands(node=node), clock) == found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sanitizer", "faults"),
    [
        ("address", {"overflow": "heap-buffer-overflow", "leak": "detected memory leaks"}),
        ("thread", {"race": "data race"}),
    ],
)
@both_clocks
def test_a_sanitizer_runs_and_its_report_counts_behind_a_shell(tmp_path, sanitizer, faults, clock):
    build = [need_compiler(), "-g", f"-fsanitize={sanitizer}", PROGRAMS / "sanitized.c"]
    subprocess.run([*build, "-o", tmp_path / "program", "-lrdmacm", "-libverbs"], check=True)
    # Older sanitizers fail at random where the kernel scatters mappings widely.
    line = f"setarch -R {tmp_path}/program"
    assert succeeding(commands(node=f"{line} none"), clock).trace.output("node") == ""
    for fault, report in faults.items():
        (death,) = deaths(commands(node=["sh", "-c", f"{line} {fault} 2>&1 | cat"]), clock)
        assert "program printed a report of" in death and report in death
    if clock == "virtual":
        script = f"{sanitizer[0].upper()}SAN_OPTIONS=log_path={tmp_path}/log {line} {fault}; true"
        (death,) = deaths(commands(node=["sh", "-c", script]), clock)
        assert report in death


TOOLS = {"gdb": "gdb -batch -nx -ex run", "strace": "strace -f", "valgrind": "valgrind -q"}


@pytest.mark.slow
@both_clocks
@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_in_front_works_or_says_what_to_do(tool, clock):
    need(tool)
    node = {"command": f"{TOOLS[tool]} {stock('ibv_devinfo')}", "env": {"DEBUGINFOD_URLS": ""}}
    done = run(commands(node=node), clock)
    if clock == "virtual" and tool != "valgrind":
        assert "run it in real time" in done.result.bad_input
    else:
        assert done.result.ok and "PORT_ACTIVE" in done.trace.output("node")


@pytest.mark.pure
def test_a_debuggers_child_is_let_go_although_it_runs_before_the_monitor_does(monkeypatch):
    def lingering(kind, *arguments, request=ptrace.request):
        result = request(kind, *arguments)
        if kind == ptrace.DETACH:
            time.sleep(0.2)  # for the child's next call to come first
        return result

    monkeypatch.setattr(ptrace, "request", lingering)
    succeeding(commands(node=[compiled("waits"), "asks_for_a_tracer"]), "udp")


@pytest.mark.pure
def test_where_ptrace_is_forbidden_real_time_works_and_virtual_time_says_why(monkeypatch):
    def forbidden(*arguments):
        raise PermissionError(errno.EPERM, "ptrace")

    monkeypatch.setattr(ptrace, "request", forbidden)
    line = stock("ibv_rc_pingpong -g 0 -n 3")
    document = commands(server=line, client=f"{line} {{server}}")
    succeeding(document, "udp")
    assert "virtual time needs ptrace" in run(document).result.bad_input


@pytest.mark.slow
def test_a_wait_for_standard_input_is_no_stall(tmp_path):
    command = [*COMMAND, "exec", "--virtual", "--", "sh", "-c", "echo ready; cat | cat"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as process:
        assert process.stdout.readline() == "ready\n"
        time.sleep(0.5)  # for a wrong verdict to come first
        assert (process.communicate("late\n", timeout=60)[0], process.returncode) == ("late\n", 0)


@both_clocks
def test_a_scenarios_command_inherits_no_stray_descriptor(clock):
    with open(os.devnull) as stray:
        os.set_inheritable(stray.fileno(), True)
        done = succeeding(commands(node="ls /proc/self/fd"), clock)
    assert done.trace.output("node").split() == ["0", "1", "2", "3"]
