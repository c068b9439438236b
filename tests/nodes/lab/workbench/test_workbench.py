import asyncio
import gc
import os
import random
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest
import trio

import rdmalab
from nodes.base.timers import MS, SECOND, US
from nodes.lab.loop import stalls
from nodes.lab.loop.virtual_clock import VIRTUAL_EPOCH_NS
from rdmalab import InputError, Opcode, RecvWR, SendWR, StallError, Workbench

ACK_TIMEOUT = 4096 << 14


@pytest.fixture
def bench():
    with Workbench() as bench:
        yield bench


def wired(bench):
    """Two QPs, each with a region, and one receive posted on the second."""
    a, b = bench.add_nodes("a", "b")
    ours, theirs = (node.alloc_pd().create_qp(node.create_cq()) for node in (a, b))
    ours.connect(a.create_ah(b), theirs.qp_num)
    theirs.connect(b.create_ah(a), ours.qp_num)
    theirs.post_recv(RecvWR(2, [theirs.pd.reg_mr(8).sge()]))
    return ours, theirs, SendWR(1, Opcode.SEND, [ours.pd.reg_mr(bytearray(b"hi")).sge()])


def test_verbs_are_called_directly_and_time_moves_only_on_request(bench):
    ours, theirs, send = wired(bench)
    bench.fault("drop rc.send nth=1")
    ours.post_send(send)
    assert (bench.now_ns, bench.next_deadline_ns) == (0, ACK_TIMEOUT)
    bench.advance(ns=ACK_TIMEOUT - 1)
    assert bench.trace.count("rc.send") == 1
    bench.advance("1ns")
    assert bench.trace.count("rc.send") == 2
    assert bench.wait(theirs.recv_cq).byte_len == 2
    assert bench.now_ns == ACK_TIMEOUT + 5 * US
    assert bench.wait(ours.send_cq).check().wr_id == 1
    assert bench.next_deadline_ns is None
    bench.advance_to(10)
    assert bench.time() == 10


def test_a_failed_wait_loses_nothing_that_had_come(bench):
    ours, theirs, send = wired(bench)
    theirs.post_recv(RecvWR(3, [theirs.pd.reg_mr(8).sge()]))
    bench.fault("drop rc.ack lasting=1ms")
    ours.post_send(send)
    ours.post_send(send)
    with pytest.raises(TimeoutError):
        bench.wait(theirs.recv_cq, ours.send_cq, theirs.recv_cq, timeout="1ms")
    with pytest.raises(TimeoutError) as failed:
        bench.wait(ours.send_cq, theirs.recv_cq.wait(), timeout="1ms")
    assert [wc and wc.wr_id for wc in failed.value.results] == [None, 2]
    assert [wc.wr_id for wc in bench.wait(ours.send_cq, theirs.recv_cq)] == [1, 3]


def test_a_direct_call_wakes_a_program_and_sets_off_a_fault(bench):
    ours, theirs, send = wired(bench)
    flushed = bench.start("b", theirs.recv_cq.wait())
    theirs.modify(rdmalab.QpState.ERR)
    assert bench.wait(flushed).status == rdmalab.WcStatus.WR_FLUSH_ERR
    bench.fault("restart a on=rc.send after=1ms")
    before = bench.node("a")
    ours.post_send(send)
    bench.advance("2ms")
    assert bench.node("a") is not before


@pytest.mark.parametrize("fabric", ["roce", "ib", "iwarp"])
def test_a_connection_by_hand(fabric):
    with Workbench(fabric=fabric) as bench:
        server, client = bench.add_nodes("server", "client")
        listener = rdmalab.listen(server, 7000)
        theirs, ours = bench.wait(listener.accept(), rdmalab.connect(client, server, 7000))
        assert bench.wait(ours.send(b"hello"), theirs.recv())[1] == b"hello"
        assert repr(ours) == f"<connection of client with {server.address} port 7000, established>"
        assert len(bench.explain().connections) == 1


@pytest.mark.parametrize("fabric", ["roce", "iwarp"])
def test_next_packet_gives_each_packet_at_its_time(fabric):
    with Workbench(fabric=fabric) as bench:
        bench.add_nodes("server", "client")
        bench.fault("drop * nth=3 from=client")
        bench.start("server", "rping", listen=True)
        job = bench.start("client", "rping", connect="server", count=2, size="5k")
        stepped = []
        while packet := bench.next_packet():
            assert packet.time_ns - VIRTUAL_EPOCH_NS == bench.now_ns
            stepped.append((packet.number, packet.kinds, packet.fate))
        assert stepped == [(p.number, p.kinds, p.fate) for p in bench.trace.packets()]
        assert "dropped" in [fate for _, _, fate in stepped]
        assert job.result == {"pings": 2}


def test_a_timed_network_stops_between_any_two_nanoseconds():
    with Workbench(network={"rate": "8Gbps", "latency": "1us"}) as bench:
        ours, theirs, send = wired(bench)
        ours.post_send(send)
        # 86 bytes with preamble, FCS and gap, over each of the two links.
        bench.advance(ns=2 * (86 + 1000) - 1)
        assert len(theirs.recv_cq) == 0
        bench.advance(ns=1)
        assert len(theirs.recv_cq) == 1
        assert bench.network_report().ports


def test_closing_a_listener_from_outside_ends_its_accept(bench):
    listener = rdmalab.listen(bench.add_node("a"), 7000)
    job = bench.start("a", listener.accept())
    listener.destroy()
    with pytest.raises(trio.ClosedResourceError):
        bench.wait(job)


def test_next_packet_skips_other_kinds_and_what_a_wait_has_passed(bench):
    ours, _, send = wired(bench)
    ours.post_send(send)
    bench.wait(ours.send_cq)
    ours.post_send(send)
    assert bench.next_packet("rc.nak").number == 4
    assert bench.next_packet("cm.req", timeout="1ms") is None
    assert bench.now_ns == 15 * US + MS


def test_sleeps_end_on_the_nanosecond_and_output_shows(bench, capsys):
    async def ticker(node):
        for _ in range(3):
            await trio.sleep(1 / 3)
            node.print("tick\x1b")

    job = bench.start(bench.add_node("a"), ticker)
    bench.advance(ns=SECOND - 1)
    assert repr(job) == "<ticker on a: running>"
    bench.advance(ns=1)
    assert repr(job) == "<ticker on a: returned None>"
    assert capsys.readouterr().out == "a: tick\\x1b\n" * 3


def test_a_stall_and_a_timeout_are_told_and_leave_the_lab_usable(bench):
    ours, theirs, send = wired(bench)
    with pytest.raises(StallError, match=r"wait\(\) waits for a completion on CQ 1"):
        bench.wait(theirs.recv_cq)
    assert bench.now_ns == 0
    bench.fault("drop rc.send nth=1")
    ours.post_send(send)
    with pytest.raises(TimeoutError, match="within 1ms"):
        bench.wait(theirs.recv_cq, timeout="1ms")
    assert bench.now_ns == MS
    assert bench.wait(theirs.recv_cq).wr_id == 2  # the two earlier waits did not take it


def test_a_stopped_timer_is_no_deadline(bench):
    ours, theirs, send = wired(bench)
    bench.fault("drop rc.send")
    ours.post_send(send)
    assert bench.next_deadline_ns == ACK_TIMEOUT
    ours.destroy()
    assert bench.next_deadline_ns is None
    with pytest.raises(StallError):
        bench.wait(theirs.recv_cq)
    assert bench.now_ns == 0


def test_a_failure_stops_the_clock_and_is_raised_once(bench):
    async def fails(node):
        await trio.sleep(1)
        async with trio.open_nursery():
            raise KeyError("mine")

    job = bench.start(bench.add_node("a"), fails)
    with pytest.raises(KeyError) as raised:
        bench.advance(5)
    assert (bench.time(), raised.value.__notes__) == (1, ["raised by fails on a"])
    bench.advance(5)
    with pytest.raises(KeyError):
        bench.wait(job)


def test_a_hook_that_raises_takes_down_only_its_node(bench):
    ours, _, send = wired(bench)
    bench.hook("b", lambda packet, crossing: 1 // 0)
    ours.post_send(send)
    with pytest.raises(Exception, match="division"):
        bench.advance("1ms")
    assert "a, b (down)" in repr(bench)
    assert bench.wait(ours.send_cq).status == rdmalab.WcStatus.RETRY_EXC_ERR


def test_kill_and_restart(bench):
    job = bench.start(bench.add_node("a"), lambda node: trio.sleep_forever())
    bench.kill("a")
    with pytest.raises(RuntimeError, match="node killed"):
        bench.wait(job)
    assert bench.restart("a") is bench.node("a")
    assert bench.wait(bench.start("a", lambda node: trio.to_thread.run_sync(lambda: 7))) == 7


def test_a_spin_is_named(bench, monkeypatch):
    async def spins(node):
        while True:
            await trio.sleep(0)

    monkeypatch.setattr(stalls, "STILL_ROUNDS", 100)
    with pytest.raises(StallError, match="keeps busy"):
        bench.start(bench.add_node("a"), spins)


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_leaves_the_lab_whole(bench, presses):
    async def pressed(node):
        await trio.sleep(1)
        for _ in range(presses):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0)
        await trio.sleep(1)
        return "went on"

    job = bench.start(bench.add_node("a"), pressed)
    with pytest.raises(KeyboardInterrupt):
        bench.advance(5)
    assert bench.time() == 1
    bench.advance(5)
    assert job.result == ("went on" if presses == 1 else None)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def lossy_ping(bench):
    bench.add_nodes("server", "client")
    bench.fault("drop * probability=20%")
    bench.start("server", "rping", listen=True)
    return bench.start("client", "rping", connect="server", count=3)


def test_a_seed_fixes_the_run_whatever_else_shares_the_thread():
    with Workbench(seed=3) as alone:
        alone.wait(lossy_ping(alone))
    random.seed(5)
    expected = random.Random(5).random()

    async def under_asyncio():
        hooks = sys.get_asyncgen_hooks()
        with Workbench(seed=3) as shared, Workbench(seed=4) as other:
            job, _ = lossy_ping(shared), lossy_ping(other)
            while not job.done:
                shared.next_packet()
                other.advance("10ms")
                await asyncio.sleep(0)
                assert rdmalab.run_virtually(lambda: trio.sleep(1)) is None
        assert sys.get_asyncgen_hooks() == hooks
        return shared

    shared = asyncio.run(under_asyncio())
    assert [p.data for p in shared.trace.packets()] == [p.data for p in alone.trace.packets()]
    assert random.random() == expected


async def test_it_works_inside_a_trio_task_and_an_abandoned_one_harms_nothing():
    task, open_files = trio.lowlevel.current_task(), []
    for _ in range(3):
        bench = Workbench()
        assert bench.wait(lossy_ping(bench)) == {"pings": 3}
        del bench
        gc.collect(0)
        await trio.sleep(0)
        open_files.append(len(os.listdir("/dev/fd")))
    assert trio.lowlevel.current_task() is task
    assert open_files[2] <= open_files[0]


@pytest.mark.parametrize(
    ("misuse", "text"),
    [
        (lambda bench: bench.advance(), "give one time"),
        (lambda bench: bench.advance(-1), "is not a time"),
        (lambda bench: (bench.advance(1), bench.advance_to(0.5)), "cannot go back"),
        (lambda bench: bench.wait(trio.sleep), "a job, a CQ or an async call"),
        (lambda bench: bench.start(bench.add_node("a"), "rpign"), "did you mean 'rping'"),
        (lambda bench: bench.next_packet("cm.rqe"), "did you mean"),
        (lambda bench: bench.frames, "frames=True"),
        (lambda bench: bench.add_node("a", address="192.0.2.1"), "frames=True"),
        (lambda bench: (bench.close(), bench.advance(1)), "has been closed"),
        (lambda bench: bench.start(bench.add_node("a"), lambda _: bench.advance(1)), "use await"),
        (lambda bench: bench.add_nodes("twin", "twin"), "has a node named twin already"),
        (lambda bench: bench.add_nodes(["x", "y"]), "is no node name"),
        (lambda bench: Workbench(virtual=False), "use open_lab"),
        (lambda bench: Workbench(fabric="ib", frames=True), "no Ethernet frames"),
        (lambda bench: Workbench(network={"rate": "1Gbps"}, frames=True), "not both"),
    ],
)
def test_misuse_is_named(bench, misuse, text):
    with pytest.raises(InputError, match=text):
        misuse(bench)


def test_reprs_the_inline_ladder_and_the_saved_files(bench, tmp_path):
    assert repr(bench.trace) == "<trace of no packets>"
    ours, _, send = wired(bench)
    bench.fault("drop rc.send nth=1")
    ours.post_send(send)
    bench.wait(ours.send_cq)
    assert repr(bench) == "<workbench on roce at 67.1189ms: a, b; drop rc.send nth=1>"
    assert "dropped: drop rc.send nth=1" in repr(bench.trace)
    assert "1 retransmission" in repr(bench.explain())
    picture = ElementTree.fromstring(bench.trace.picture(caption="<b>&"))
    texts = [element.text for element in picture.iter() if element.text]
    assert texts[:3] == ["<b>&", "a", "b"]
    assert sum(text.startswith("SEND Only") for text in texts) == 2
    bench.close()
    saved = bench.save(str(tmp_path / "new"))
    assert rdmalab.explain(saved / "trace.pcapng").codes == bench.explain().codes


def test_importing_rdmalab_loads_nothing_until_a_name_is_used(tmp_path):
    code = "import sys, rdmalab; assert not {'nodes', 'trio', 'scapy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
    assert rdmalab.Connection is rdmalab.api.Connection
    assert {"Workbench", "connect", "explain", "explore", "dapl"} <= set(dir(rdmalab))
    assert all(getattr(rdmalab, name) for name in rdmalab.__all__)
    assert not hasattr(rdmalab, "Workbnech")
    (tmp_path / "nodes.py").touch()
    code = "import rdmalab; rdmalab.Workbench"
    hidden = subprocess.run([sys.executable, "-c", code], capture_output=True, cwd=tmp_path)
    assert b"nodes.py hides rdmalab's package" in hidden.stderr
