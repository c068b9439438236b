"""Unmodified programs on the lab's clock."""

import sys

import pytest

from nodes.base.timers import MS, SECOND
from tests.support.commands import commands, compiled, dapl_environment, outputs, stock, succeeding
from tests.support.pairs import FABRICS
from tests.support.runs import run


def test_each_way_of_waiting_follows_the_lab():
    printed = succeeding(commands(node=compiled("clocks"))).trace.output("node")
    assert dict(map(str.split, printed.splitlines())) == {
        "epoch": "1700000000",
        "time": "1700000000",
        "sleep": "100.00",
        "absolute": "30.00",
        "poll": "40.00",
        "select": "50.00",
        "epoll": "60.00",
        "condition": "70.00",
        "alarm": "80.00",
        "interrupted": "3.00",
        "timerfd": "90.00",
        "posix": "20.00",
        "posix-thread": "20.00",
        "reading": "2.00",
        "posted": "2.00",
        "readable": "2.00",
        "memory": "2.00",
        "clock": "0.01",
        "computing": "0.00",
    }


def test_the_timeout_command_follows_the_lab():
    result = run(commands(node="timeout 600 sleep 3000")).result
    assert (result.nodes["node"].exit, result.duration_ns // SECOND) == (124, 600)


def test_rping_with_every_req_lost_is_unreachable_after_the_last_retry():
    line = stock("rping -a {server} -C 1")
    document = commands(server={"command": f"{line} -s", "daemon": True}, client=f"{line} -c")
    done = run(document | {"faults": ["drop cm.req"]})
    (event,) = done.trace.events("UNREACHABLE", "client")
    first_req = done.trace.events("dropped", "client")[0]["time_ns"]
    assert event["time_ns"] - first_req == 73_728 * MS
    assert "RDMA_CM_EVENT_UNREACHABLE, error -110" in done.trace.output("client")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fabric", "server", "client", "printed"),
    [
        ("roce", "fi_pingpong -p verbs -e msg", "fi_pingpong -p verbs -e msg {server}", "1m"),
        ("roce", "rstream -S 1024 -b {server}", "rstream -S 1024 -s {server}", "custom"),
        ("ib", "qperf", "qperf {server} -t 1 rc_lat quit", "latency"),
    ],
)
def test_programs_that_poll_or_run_by_the_clock_finish(fabric, server, client, printed):
    document = commands(server=stock(server), client=client) | {"fabric": fabric, "capture": False}
    assert printed in succeeding(document).trace.output("client")


@pytest.mark.parametrize("fabric", FABRICS)
@pytest.mark.parametrize("stock_side", ["server", "client"])
def test_a_command_talks_to_a_python_node(fabric, stock_side):
    nodes = {
        "server": {"program": "rping", "args": {"listen": True}},
        "client": {"program": "rping", "args": {"connect": "server", "count": 3}},
    }
    flag = "-s" if stock_side == "server" else "-c"
    nodes[stock_side] = {"command": stock(f"rping {flag} -a {{server}} -C 3 -V -v")}
    done = succeeding({"nodes": nodes, "fabric": fabric})
    assert "rdma-ping-2" in done.trace.output(stock_side)


def test_a_thread_that_spins_on_memory_lets_time_pass():
    line = stock("ib_write_lat -F -n 30")
    document = commands(server=line, client=f"{line} {{server}}")
    done = succeeding(document | {"faults": ["drop rc.write from=client nth=9"]})
    assert done.trace.count("rc.write") >= 61, outputs(done)
    assert 60 * MS < done.result.duration_ns < 2 * SECOND


def test_a_stall_says_what_each_thread_waits_for_and_what_was_printed():
    done = run(commands(node=f"{compiled('process')} hang {{node}}"))
    report = done.result.nodes["node"]
    assert (report.outcome, report.last_output) == ("stalled", ["about to wait"])
    assert done.result.problems[1:] == [
        "node: thread 1 of process waits for a completion, polling CQ 1",
        "node: thread 2 of process waits for an rdma_cm event",
        "node: thread 3 of process waits for an asynchronous event",
    ]


@pytest.mark.parametrize("provider", ["hfi1", "rxe"])
def test_a_stored_scenario_that_names_a_provider_still_runs(provider):
    node = {
        "command": f"{compiled('process')} extended {{node}}",
        "adapter": {"provider": provider},
    }
    succeeding(commands(node=node) | {"settings": {"adapter": {"provider": provider}}})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("test", "passes"),
    [("-T T -i 2 client SR 256 server RW 1024 server SR 256", True), ("-T P -i 5 RW 1024", False)],
)
def test_stock_dapltest_on_a_strict_iwarp_adapter_with_no_rtr(tmp_path, test, passes):
    env = dapl_environment(tmp_path)
    kind, options = test[:4], test[4:]
    document = commands(
        server={"command": stock("dapltest -T S -D lab"), "env": env, "daemon": True},
        client={"command": f"dapltest {kind} -D lab -s {{server}} {options}", "env": env},
    )
    document["settings"] = {"iwarp": {"mpa_revision": 1, "rtr": "off", "startup_rule": "strict"}}
    document["settings"]["adapter"] = {"strict": False}  # DAPL reads a failed completion's opcode
    done = run(document | {"fabric": "iwarp", "time_limit": 600}, base=tmp_path)
    # dapltest exits with 0 either way.
    assert done.result.ok and ("Test Error" not in outputs(done)) == passes, outputs(done)
    assert ("Test completed successfully" in done.trace.output("client")) == passes
    assert bool(done.trace.events("mpa-startup-rule", "server")) != passes


def test_a_name_made_of_a_process_id_meets_no_other_run(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (work := tmp_path / "work").mkdir()
    script = f"""
        set -Ce; echo kept >own.$$; cd {shared}
        echo new >lock.$$; mkdir {shared}/folder.$$; mkfifo folder.$$/pipe
        echo through >folder.$$/pipe & cat {shared}/folder.$$/pipe lock.*$$
        printf '#!/bin/sh\\necho ran' >run.$$; chmod +x run.$$; mv run.$$ script.$$; ./script.$$
        {sys.executable} -Sc "from socket import *; a, b = socket(AF_UNIX), socket(AF_UNIX)
a.bind('socket.$$'); a.listen(); b.connect('{shared}/socket.$$')"
    """
    for _ in range(2):
        done = succeeding(commands(node=["sh", "-c", script]), base=work)
        assert done.trace.output("node").split() == ["through", "new", "ran"]
        (work / "own.5000001").unlink()
