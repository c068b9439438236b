"""Commands as the programs of nodes: their start, their verdict, and the faults that reach them."""

import signal

import pytest

from nodes.api import WcStatus, listen
from nodes.base.errors import InputError
from nodes.base.timers import SECOND
from tests.support.commands import commands, compiled, is_running, stock, succeeding
from tests.support.runs import run

both_clocks = pytest.mark.parametrize(
    "clock", ["virtual", pytest.param("processes", marks=pytest.mark.slow)]
)


def shell(script, **keys):
    return {"command": ["sh", "-c", script], **keys}


def rping(count=3, **top):
    line = stock(f"rping -a {{server}} -C {count} -V")
    return commands(server=f"{line} -s", client=f"{line} -c") | top


@both_clocks
def test_output_goes_to_files_and_the_keys_reach_the_program(tmp_path, clock):
    (tmp_path / "sub").mkdir()
    script = "echo $RDMALAB_ADDRESS $PEER ${PWD##*/}; echo oops >&2"
    document = commands(a=shell(script, env={"PEER": "{a}"}, cwd="sub"))
    done = succeeding(document, clock, out=tmp_path / "out", base=tmp_path)
    address = done.result.nodes["a"].address
    assert address.startswith("127.") and {"a.out", "a.err"} <= set(done.result.files)
    assert (tmp_path / "out" / "a.out").read_text() == f"{address} {address} sub\n"
    assert (tmp_path / "out" / "a.err").read_text() == "oops\n"
    assert done.result.capture_limit == 1 << 30


@pytest.mark.parametrize("fabric", ["roce", "ib", "iwarp"])
def test_every_address_is_a_loopback_one(fabric):
    nodes = commands(a="true", b={"program": "rping", "args": {"listen": True}, "daemon": True})
    done = succeeding(nodes | {"fabric": fabric})
    assert all(report.address.startswith("127.") for report in done.result.nodes.values())


@pytest.mark.parametrize(
    ("script", "expect", "problems"),
    [
        ("exit 3", [], ["a failed: sh exited with status 3"]),
        ("exit 3", [{"exit": 3}], []),
        ("exit 0", [{"exit": 3}], ["expected a: exit=3, but found 0"]),
        ("kill -SEGV $$", [], ["a failed: sh died of SIGSEGV"]),
        ("kill -SEGV $$", [{"exit": 139}], []),
        ("echo x1; echo x2 >&2", [{"output": r"^x\d$", "count": 2}], []),
        (
            "echo x",
            [{"exit": 0, "output": "y"}],
            ["expected a: exit=0 output=y, but found 0\na | x"],
        ),
    ],
)
def test_the_verdict(script, expect, problems):
    document = commands(a=shell(script)) | {"expect": [{"node": "a", **one} for one in expect]}
    assert run(document).result.problems == problems


def test_expecting_an_event_does_not_excuse_an_exit_status():
    document = rping(faults=["drop cm.req"], expect=[{"node": "client", "event": "UNREACHABLE"}])
    assert run(document).result.problems == ["client failed: rping exited with status 255"]


def test_only_a_command_has_an_exit_status():
    document = {"nodes": {"a": {"program": "rping", "args": {"listen": True}}}}
    with pytest.raises(InputError, match="a runs no command"):
        run(document | {"expect": [{"node": "a", "exit": 0}]})


def started_at(done, name):
    return done.trace.events("started", name)[0]["time_ns"] // SECOND


def test_a_node_starts_once_the_one_that_it_names_is_ready():
    done = succeeding(
        commands(
            client=f"{stock('rping')} -c -a {{server}} -C 1",
            server=shell("sleep 3; exec rping -s -a {server} -C 1"),
            talker=shell("sleep 5; echo up now; sleep 2", ready="^up"),
            follower="true {talker}",
            quitter="sleep 9",
            heir="true {quitter}",
            loner="true",
        )
    )
    starts = [started_at(done, name) for name in ("client", "follower", "heir", "loner")]
    assert starts == [3, 5, 9, 0]


def test_a_server_that_never_listens_is_named():
    done = run(commands(server="sleep 5000", client="true {server}"))
    assert "client: has not started, since server has not listened" in done.result.problems[-1]


@both_clocks
def test_kill_and_restart_act_on_the_program(clock):
    document = commands(a=shell("echo $$; [ -e $MARK ] || { touch $MARK; sleep 100; }"))
    import tempfile

    with tempfile.TemporaryDirectory() as folder:
        document["nodes"]["a"]["env"] = {"MARK": f"{folder}/mark"}
        done = succeeding(document | {"faults": ["restart a at=2s"]}, clock)
    first, second = map(int, done.trace.output("a").split())
    assert first != second and not is_running(first)
    assert done.result.nodes["a"].restarts == 1


def test_a_paused_node_answers_no_call():
    done = succeeding(rping(faults=["pause server on=cm.req for=2s"]))
    assert done.trace.events("ESTABLISHED", "server")[0]["time_ns"] >= 2 * SECOND


@pytest.mark.parametrize(
    ("rule", "printed"),
    [
        ("fail-verb client verb=create_qp errno=ENOMEM", "Cannot allocate memory"),
        ("fail-verb client verb=post_send errno=EIO nth=2", "post send error 5"),
        ("fail-wr client status=11 nth=2", "cq completion failed status 11"),
        ("remove-device client on=rc.write", "cma detected device removal"),
    ],
)
def test_verb_faults_reach_the_program(rule, printed):
    done = run(rping(faults=[rule]))
    assert printed in done.trace.output("client")


@pytest.mark.rdma_lab(commands=True)
async def test_a_python_node_can_be_the_peer_of_a_command(rdma_lab):
    server, client = rdma_lab.add_nodes("server", "client")
    async with listen(server, 7471) as listener:
        process = rdma_lab.command(client, [compiled("late_receive"), "client", "{server}"])
        request = await listener.get_request()
        await request.accept(rnr_retry_count=0)  # and posts no receive
        assert await process.wait() == 1
        request.close()
    assert "RNR retry counter exceeded" in process.output
    assert rdma_lab.trace.events("completion", "client")[0]["status"] == WcStatus.RNR_RETRY_EXC_ERR


@pytest.mark.rdma_lab(commands=True)
async def test_a_test_can_signal_a_command(rdma_lab):
    (node,) = rdma_lab.add_nodes("node")
    process = rdma_lab.command(node, f"{stock('rping')} -s -a {{node}}")
    await process.ready()
    assert process.status is None
    process.signal(signal.SIGTERM)
    assert await process.wait() == 128 + signal.SIGTERM


async def test_a_lab_with_made_up_addresses_runs_no_command(rdma_lab):
    (node,) = rdma_lab.add_nodes("node")
    with pytest.raises(InputError, match="commands=True"):
        rdma_lab.command(node, "true")
