"""The plugin as a project meets it: through its entry point, in a pytest of its own."""

import re
from pathlib import Path

import pytest

from wire.analysis.packets.packet import read_packets

TESTS = """
import pytest, trio
from nodes import api

async def talk(lab, patience=60):
    server, client = lab.add_nodes("server", "client")
    async def serve(node):
        with api.listen(node, 1) as listener:
            await (await listener.accept()).recv()
    lab.start(server, serve)
    connection = await api.connect(client, "server", 1)
    with trio.fail_after(patience):
        await connection.send(b"sixteen bytes...")
    return connection

async def test_asserts(rdma_lab):
    rdma_lab.fault("drop cm.req nth=1")
    await talk(rdma_lab)
    assert rdma_lab.trace.count("cm.req") == 1

async def test_stalls(rdma_lab):
    await (await talk(rdma_lab)).recv()

@pytest.mark.rdma_lab(time_limit="5s")
async def test_never_ends(rdma_lab):
    while True:
        await trio.sleep(1)

async def test_loses_nothing(rdma_lab):
    rdma_lab.fault("drop cm.rej")
    await talk(rdma_lab)

@pytest.mark.rdma_every_loss
async def test_impatient(rdma_lab):
    await talk(rdma_lab, patience=0.1)

@pytest.mark.rdma_every_loss
@pytest.mark.rdma_lab(virtual=False)
async def test_misuse(rdma_lab):
    pass

def test_scenario_fails(rdma_scenario):
    rdma_scenario("rping", virtual=True, sets=["nodes.client.args.port=1"])

made = []

@pytest.fixture(scope="module")
def shared():
    made.append("shared")

@pytest.fixture
def fresh(shared):
    made.append("fresh")
    return []

@pytest.mark.rdma_every_loss
async def test_patient(rdma_lab, fresh):
    assert not fresh
    fresh.append(await talk(rdma_lab))

def test_fixtures_were_made():
    # The plain run, one for each of REQ, REP, RTU, SEND and ACK, and the one that is reported.
    assert made == ["shared"] + ["fresh"] * 7

@pytest.mark.rdma_lab(virtual=False)
@pytest.mark.parametrize("turn", range(4))
async def test_over_udp(rdma_lab, turn):
    await talk(rdma_lab)
"""


def failures(result):
    parts = re.split(r"^_+ (test_\w+) _+$", result.stdout.str(), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def test_failures_come_with_their_evidence(pytester):
    pytester.makepyfile(test_it=TESTS)
    result = pytester.runpytest_subprocess("--rdma-seed=42", "--strict-markers", timeout=120)
    result.assert_outcomes(passed=6, failed=7)
    told = failures(result)
    assert re.search(r" x-+ REQ.*dropped: drop cm.req nth=1", told["test_asserts"])
    assert "fabric roce, seed 42" in told["test_asserts"]
    with Path(re.search(r"capture: (.*)", told["test_asserts"])[1]).open("rb") as capture:
        assert [packet.kinds[0] for packet in read_packets(capture)][:3] == [
            *("cm.req", "cm.req", "cm.rep")
        ]
    assert "in test_stalls waits for a completion on CQ" in told["test_stalls"]
    assert "time_limit of 5s" in told["test_never_ends"]
    assert "the rule 'drop cm.rej' never fired" in told["test_loses_nothing"]
    assert "TooSlowError" in told["test_impatient"]
    assert (
        "it failed in 2 of 6 runs, shown under the first:\n"
        "  drop rc.send.only from=client nth=1\n  drop rc.ack from=server nth=1"
    ) in told["test_impatient"]
    assert "it needs virtual time" in told["test_misuse"]
    assert re.search("REJECTED.*REJ.*seed 42.*capture: ", told["test_scenario_fails"], re.DOTALL)


MISTAKES = """
import pytest, trio
from nodes import api
from nodes.lab.loop import stalls
stalls.STILL_ROUNDS = 500

async def knock(lab):
    with pytest.raises(api.CmError):
        await api.connect(lab.add_nodes("server", "client")[1], "server", 1)

def test_not_async(rdma_lab):
    pass

@pytest.mark.rdma_lab("ib")
async def test_no_keyword(rdma_lab):
    pass

@pytest.mark.rdma_every_loss(only="rc.ack")
async def test_nothing_to_lose(rdma_lab):
    await knock(rdma_lab)

async def test_spins(rdma_lab):
    while True:
        await trio.sleep(0)

@pytest.mark.rdma_lab(virtual=False, time_limit="50ms")
async def test_waits_over_udp(rdma_lab):
    await trio.Event().wait()

async def test_polls_and_waits_for_a_thread(rdma_lab):
    for _ in range(1000):
        await trio.sleep(0.001)
    await trio.to_thread.run_sync(sum, range(3_000_000))

async def test_heals_too_soon(rdma_lab):
    rdma_lab.fault("drop cm.req")
    rdma_lab.fault("drop cm.rep", optional=True)
    rdma_lab.heal()
    await knock(rdma_lab)

async def test_cleans_up_for_ever(rdma_lab):
    with trio.CancelScope(shield=True):
        await trio.Event().wait()

class TestInAClass:
    @pytest.fixture(autouse=True)
    def prepare(self):
        self.prepared = True

    @pytest.mark.rdma_every_loss
    async def test_has_a_fresh_self(self, rdma_lab):
        assert vars(self) == {"prepared": True}
        self.used = True
        await knock(rdma_lab)
"""


def test_a_mistake_is_named_and_harms_no_other_test(pytester):
    pytester.makepyfile(test_it=MISTAKES)
    result = pytester.runpytest_subprocess(timeout=120)
    result.assert_outcomes(passed=2, failed=5, errors=2)
    assert "must be declared `async def`" in result.stdout.str()
    assert "marker takes keywords" in result.stdout.str()
    told = failures(result)
    assert "no packet of the kinds rc.ack to lose" in told["test_nothing_to_lose"]
    assert re.search("stood still.*\n.* in test_spins waits for sleep", told["test_spins"])
    assert re.findall("'(.*)' never fired", told["test_heals_too_soon"]) == ["drop cm.req"]
    assert "the test stalled" in told["test_cleans_up_for_ever"]
    assert "time_limit of 50ms" in told["test_waits_over_udp"]


@pytest.mark.slow
def test_it_is_safe_under_xdist(pytester):
    pytester.makepyfile(test_it=TESTS)
    chosen = "over_udp or patient or asserts"
    result = pytester.runpytest_subprocess("-n2", "-k", chosen, timeout=120)
    result.assert_outcomes(passed=5, failed=2)
    captures = set(re.findall(r"^capture: (.*)", result.stdout.str(), re.MULTILINE))
    assert len(captures) == 2
    assert all(Path(capture).is_file() for capture in captures)


def test_a_project_with_its_own_nodes_and_wire_is_left_alone(pytester):
    pytester.makepyfile(
        nodes="mine = True",
        wire="mine = True",
        test_it="""
        import sys

        def test_nothing_was_imported(request):
            assert request.config.pluginmanager.has_plugin("rdmalab_pytest")
            assert not {"nodes", "wire", "scapy", "msgspec"} & set(sys.modules)
            import nodes, wire
            assert nodes.mine and wire.mine

        async def test_wants_a_lab(rdma_lab):
            pass
        """,
    )
    result = pytester.runpytest_subprocess(timeout=120)
    result.assert_outcomes(passed=1, failed=1)
    assert "nodes.py hides rdmalab's package 'nodes'; rename it" in result.stdout.str()


@pytest.mark.parametrize("rdma_fabric", ["iwarp"])
def test_a_scenario_runs_as_node_processes(rdma_scenario, rdma_fabric):
    result, trace = rdma_scenario("rping")
    assert (result.virtual, result.nodes["client"].result) == (False, {"pings": 3})
    assert trace.count("rdmap.read.request") >= 3


BREAKS = """
import pytest, trio
from nodes import api

lives = []

async def serve(node):
    lives.append(node)
    with api.listen(node, 1) as listener:
        while True:
            await listener.accept()

async def talk(lab):
    lives.clear()
    server, client = lab.add_nodes("server", "client")
    lab.start(server, serve)
    await (await api.connect(client, "server", 1)).send(b"hello")

@pytest.mark.rdma_every_loss(only="rc.send")
async def test_losses_only(rdma_lab):
    await talk(rdma_lab)

@pytest.mark.rdma_every_loss(only="rc.send", breaks=True)
async def test_passes_the_error_on(rdma_lab):
    await talk(rdma_lab)

@pytest.mark.rdma_every_loss(only="rc.send", breaks=["cut"])
async def test_hangs_after_the_error(rdma_lab):
    try:
        await talk(rdma_lab)
    except api.CompletionError:
        await trio.sleep_forever()

@pytest.mark.rdma_every_loss(only="cm.req", breaks="restart")
async def test_counts_lives(rdma_lab):
    await talk(rdma_lab)
    assert len(lives) == 1

@pytest.mark.rdma_every_loss(breaks=["reboot"])
async def test_misspelt(rdma_lab):
    pass
"""


def test_the_marker_breaks_connections_and_says_what_was_reached(pytester):
    pytester.makepyfile(test_it=BREAKS)
    result = pytester.runpytest_subprocess("-rP", timeout=120)
    result.assert_outcomes(passed=2, failed=3)
    told = failures(result)
    assert "No run broke a connection" in told["test_losses_only"]
    assert "in 1 of the tests that passed, no run broke a connection" in result.stdout.str()
    assert re.search("of which [1-9] ended in a clean error", told["test_passes_the_error_on"])
    assert "RETRY_EXC_ERR" in told["test_passes_the_error_on"]
    assert "the test stalled" in told["test_hangs_after_the_error"]
    assert "drop rc.send.only from=client nth=1 lasting=82s" in told["test_hangs_after_the_error"]
    # Only the server has a program to start again.
    assert "assert 2 == 1" in told["test_counts_lives"]
    assert "1 of 3 runs, shown under the first:\n  restart server" in told["test_counts_lives"]
    assert "unknown kind of break 'reboot'" in told["test_misspelt"]


REUSE = """
import pytest, trio
from nodes.api import Opcode, SendWR

@pytest.mark.parametrize("ignore", [[], ["buffer-in-use"]])
async def test_reuses(rdma_lab, ignore):
    a, b = rdma_lab.add_nodes("a", "b", checks={"ignore": ignore})
    ours, theirs = (node.alloc_pd().create_qp(node.create_cq()) for node in (a, b))
    ours.connect(a.create_ah(b), theirs.qp_num)
    theirs.connect(b.create_ah(a), ours.qp_num)
    source, target = ours.pd.reg_mr(4), theirs.pd.reg_mr(4, 3)
    wr = SendWR(1, Opcode.RDMA_WRITE, [source.sge()], remote_addr=target.addr, rkey=target.rkey)
    ours.post_send(wr)
    source.view[0] = 1
    await trio.sleep(1)
"""


def test_misuse_fails_a_plain_test_unless_it_is_ignored(pytester):
    pytester.makepyfile(test_it=REUSE)
    result = pytester.runpytest_subprocess(timeout=120)
    result.assert_outcomes(passed=1, failed=1)
    assert re.search(r"a: buffer-in-use: .* at test_it.py:12", result.stdout.str())
