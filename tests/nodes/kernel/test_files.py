"""Copies of descriptors, edges of epoll, paths in sysfs, and datagrams to localhost."""

import pytest

from tests.support.commands import commands, compiled, succeeding

both_clocks = pytest.mark.parametrize(
    "clock", ["virtual", pytest.param("udp", marks=pytest.mark.slow)]
)


@both_clocks
@pytest.mark.parametrize("name", ["copies", "edges", "written_event", "paths"])
def test_a_program_finds_its_files_as_on_linux(name, clock):
    succeeding(commands(node=[compiled("files"), name]), clock)


@both_clocks
def test_each_node_gets_its_own_datagrams_to_localhost(clock):
    line = [compiled("files"), "datagrams"]
    succeeding(commands(a=line, b=line), clock)


@both_clocks
def test_a_shell_and_its_children_work_inside_sysfs(clock):
    script = (
        "ls -la /sys/class/infiniband /dev/infiniband >/dev/null"
        " && cd /sys/class/infiniband/*/ports && cat 1/state && find . -name lid"
        " && cd -P ../.. && env pwd -P"
    )
    done = succeeding(commands(node=["sh", "-c", script]), clock)
    assert done.trace.output("node").splitlines() == [
        "4: ACTIVE",
        "./1/lid",
        "/sys/class/infiniband",
    ]
