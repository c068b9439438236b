"""Threads, forks, signals, descriptors and bad pointers, in both clocks."""

import re
import sys

import pytest

from tests.support.commands import CLOCKS, commands, compiled, is_running, stock, succeeding
from tests.support.pairs import FABRICS
from tests.support.runs import run

both_clocks = pytest.mark.parametrize(
    "clock", ["virtual", pytest.param("processes", marks=pytest.mark.slow)]
)


def case(name, **options):
    return commands(node=f"{compiled('process', **options)} {name} {{node}}")


@both_clocks
@pytest.mark.parametrize(
    "name", ["threads", "forks", "death", "interruptions", "storm", "descriptors", "bounds"]
)
def test_a_program_finds_linux_as_it_expects(name, clock):
    succeeding(case(name), clock)


@pytest.mark.slow
@pytest.mark.parametrize("clock", CLOCKS)
def test_a_static_binary(clock):
    done = succeeding(case("threads", static=True), clock)
    assert done.trace.count("rc.send") >= 100


@pytest.mark.slow
@pytest.mark.parametrize("fabric", ["roce", "iwarp"])
def test_a_request_between_two_listeners_is_rejected(fabric):
    succeeding(case("relisten") | {"fabric": fabric}, "udp")


@pytest.mark.parametrize("fabric", ["ib", "iwarp"])
def test_the_death_of_a_process_closes_its_connection_on_every_fabric(fabric):
    done = succeeding(case("death") | {"fabric": fabric})
    assert done.trace.count("tcp.fin,tcp.rst" if fabric == "iwarp" else "cm.dreq") >= 1


@both_clocks
def test_a_write_to_pages_that_were_unmapped_succeeds_and_is_misuse(clock):
    done = run(case("unmapped"), clock)
    assert done.trace.output("node") == "status 0"
    assert [event["check"] for event in done.trace.events("misuse")] == ["stale-region"]


@pytest.mark.parametrize(
    ("fabric", "seed", "count"),
    [
        ("roce", 1, 2000),
        *(pytest.param(f, n, 20_000, marks=pytest.mark.slow) for n, f in enumerate(FABRICS, 2)),
    ],
)
def test_random_commands_get_errors_and_the_node_lives_on(fabric, seed, count):
    script = f"{compiled('random_commands')} {seed} {count} && {compiled('process')} forks {{node}}"
    document = commands(node=["sh", "-c", script]) | {"fabric": fabric}
    met = dict(map(str.split, succeeding(document, "udp").trace.output("node").splitlines()))
    assert sum(map(int, met.values())) == count
    assert {"ok", "EFAULT", "EINVAL", "EOPNOTSUPP"} <= set(met)


def test_an_unknown_command_is_refused_and_reported_once():
    script = """
import errno, os, struct
device = os.open("/dev/infiniband/uverbs0", os.O_RDWR)
for _ in range(3):
    try:
        os.write(device, struct.pack("IHH8x", 37, 4, 0))
    except OSError as error:
        print(errno.errorcode[error.errno])
"""
    done = succeeding(commands(node=[sys.executable, "-I", "-S", "-c", script]))
    assert set(done.trace.output("node").split()) <= {"ENOTSUP", "EOPNOTSUPP"}
    assert [event["why"] for event in done.trace.events("note")] == [
        "open_xrcd is not supported, so the program got EOPNOTSUPP"
    ]


def test_a_low_limit_on_open_files_leaves_room_for_the_devices():
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    try:
        succeeding(case("descriptors"))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_a_program_that_lowers_its_own_limit_still_gets_the_devices():
    script = f"ulimit -n 64; {compiled('process')} forks {{node}}"
    succeeding(commands(node=["sh", "-c", script]))


@both_clocks
def test_nothing_outlives_the_command(clock):
    script = "(read pid rest </proc/self/stat; echo $pid; exec setsid sleep 500) &"
    done = succeeding(commands(node=["sh", "-c", script]), clock)
    assert not is_running(int(done.trace.output("node")))
    (note,) = done.trace.events("note")
    assert re.match("killed what the command left running: sleep waits for the end", note["why"])


@both_clocks
def test_two_nodes_use_one_tcp_port_and_each_has_its_own_localhost(clock):
    line = stock("ibv_rc_pingpong -g 0 -n 5")
    script = f"{line} >/dev/null & until {line} localhost 2>/dev/null; do sleep 0.1; done; wait"
    done = succeeding(commands(a=["sh", "-c", script], b=["sh", "-c", script]), clock)
    for name, report in done.result.nodes.items():
        assert f"GID ::ffff:{report.address}\n" in done.trace.output(name).split("remote")[1]


def test_sysfs_shows_the_one_device_even_with_no_environment():
    script = "ls /sys/class/infiniband /dev/infiniband; cat /sys/class/infiniband/*/ports/1/state"
    done = succeeding(commands(node=["env", "-i", "sh", "-c", script]))
    assert done.trace.output("node").split() == [
        *("/dev/infiniband:", "rdma_cm", "uverbs0", "/sys/class/infiniband:", "rxe0"),
        *("4:", "ACTIVE"),
    ]


def test_the_log_says_why_a_call_was_refused():
    line = stock("ibv_rc_pingpong -n 1")
    done = run(commands(server=line, client=f"{line} {{server}}"))
    refused = done.trace.events("refused", "server")[0]
    assert (refused["call"], refused["errno"]) == ("modify_qp", "EINVAL")
    assert "-g 0" in refused["why"]
