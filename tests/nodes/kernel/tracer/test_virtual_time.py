"""Unmodified programs on the lab's clock."""

import subprocess
import sys
from contextlib import ExitStack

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


def lossy_pingpong():
    line = stock("ibv_rc_pingpong -g 0 -n 40 -s 2000")
    document = commands(server=line, client=f"{line} {{server}}")
    done = run(document | {"faults": ["drop * probability=10%"], "seed": 5})
    names, epoch = done.trace.names, done.result.epoch_ns
    return [(p.time_ns - epoch, names[p.src], p.kinds) for p in done.trace.packets()]


@pytest.mark.parametrize(
    ("runs", "busy_loops"),
    [
        (2, 0),
        pytest.param(20, 0, marks=pytest.mark.slow),
        pytest.param(20, 2, marks=pytest.mark.slow),
    ],
)
def test_a_seed_gives_the_same_packets_at_the_same_times(runs, busy_loops):
    first = lossy_pingpong()
    assert len(first) > 240 and first[-1][0] > SECOND // 2
    loop = "import time\nend = time.time() + 300\nwhile time.time() < end: pass"
    with ExitStack() as stack:
        for _ in range(busy_loops):
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-S", "-c", loop]))
            stack.callback(busy.kill)
        assert all(lossy_pingpong() == first for _ in range(runs - 1))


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
    done = run(document | {"fabric": "iwarp", "time_limit": 600}, base=tmp_path)
    # dapltest exits with 0 either way.
    assert done.result.ok and ("Test Error" not in outputs(done)) == passes, outputs(done)
    assert ("Test completed successfully" in done.trace.output("client")) == passes
    assert bool(done.trace.events("mpa-startup-rule", "server")) != passes
