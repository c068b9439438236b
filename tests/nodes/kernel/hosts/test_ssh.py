"""The ssh that starts a command on another host of the run."""

import pytest

from tests.support.commands import cluster, succeeding
from tests.support.runs import rdmalab, run

both_clocks = pytest.mark.parametrize(
    "clock", ["virtual", pytest.param("processes", marks=pytest.mark.slow)]
)


def printed(script, clock="virtual", **keys):
    return succeeding(cluster(script, **keys), clock).trace.output("node1")


@both_clocks
def test_it_passes_on_the_streams_and_the_status(clock):
    script = """
        echo abc | ssh -x -o BatchMode=yes me@node2 -T 'tr a-z A-Z; exit 3'; echo $?
        ssh {node2} 'echo "a  b" >&2; ssh node3 hostname' 2>&1 | cat
        echo hostname | ssh node3; echo unread | ssh -n node2 cat"""
    assert printed(script, clock, hosts=3).splitlines() == ["ABC", "3", "a  b", "node3", "node3"]


@both_clocks
def test_what_a_command_leaves_running_goes_on(clock, tmp_path):
    script = f"""
        mkfifo {tmp_path}/fifo
        ssh node2 '(sleep 1.2; hostname > {tmp_path}/fifo) > /dev/null 2>&1 &'
        cat {tmp_path}/fifo"""
    assert printed(script, clock) == "node2"


@both_clocks
def test_a_command_ends_with_its_ssh(clock):
    assert printed("timeout 0.3 ssh node2 sleep 100 | cat; echo over", clock) == "over"


@pytest.mark.parametrize(
    ("words", "why"),
    [
        ("node9 true", "unknown host 'node9'"),
        ("127.0.10.200 true", "reaches only the hosts of this run"),
        ("-J node2 node1 true", "has no -J"),
        ("-Z node2", "option -Z not recognized"),
        ("", "usage: ssh HOST COMMAND"),
    ],
)
def test_it_refuses_all_else(words, why):
    message, status = printed(f"ssh {words} 2>&1; echo $?").splitlines()
    assert (why in message, status) == (True, "255")


@both_clocks
def test_the_machines_own_ssh_is_not_reached_by_its_path(clock):
    assert printed("/usr/bin/ssh -V 2>&1", clock).startswith("rdmalab's ssh")


@both_clocks
def test_a_host_that_dies_ends_its_ssh_and_takes_no_other(clock):
    script = "ssh node2 sleep 100 2>&1; echo $?; ssh node2 true 2>&1; echo $?"
    assert printed(script, clock, faults=["kill node2 at=1.5s"]).splitlines() == [
        *("ssh: the connection was closed by the remote host", "255"),
        *("ssh: connect to host node2: it is down", "255"),
    ]


def test_a_stall_shows_what_the_other_hosts_wait_for():
    result = run(cluster("ssh node2 'exec tail -f /dev/null --pid=1 -s 1e9'", time_limit=5)).result
    assert any(problem.startswith("node2: tail waits for") for problem in result.problems)


@pytest.mark.slow
@pytest.mark.parametrize("clock", [[], ["--virtual"]])
def test_exec_gives_the_first_host_the_terminal(clock, tmp_path):
    script = "ssh node3 'read word; echo $word $(hostname)'; exit 7"
    done = rdmalab(
        "exec", "--nodes", 3, *clock, "--", "sh", "-c", script, cwd=tmp_path, input="hi\n"
    )
    assert (done.returncode, done.stdout) == (7, "hi node3\n")
    assert "WARNING: 2 hosts ran commands, but no RDMA packet moved" in done.stderr


@pytest.mark.rdma_lab(commands=True)
async def test_a_test_has_it_too(rdma_lab):
    first, _ = rdma_lab.add_nodes("a", "b")
    process = rdma_lab.command(first, "ssh b hostname")
    assert (await process.wait(), process.output) == (0, "b\n")


def test_a_report_leaves_no_file_open_for_later_commands():
    assert run(cluster("exec sleep 9", time_limit=1)).result.problem_details[1].stacks[0].frames
    assert ".so" not in printed("ssh node2 ls -l /proc/self/fd/")
