import asyncio
import os
import re
import signal
import subprocess
import sys
import threading

import pytest
import trio

from nodes import api
from nodes.base.errors import InputError
from nodes.lab import StallError, open_lab, run_virtually
from tests.support.pairs import connected, every_fabric


async def exchange(lab):
    server, client = lab.add_nodes(
        "server", "client", cm={"response_timeout": 12, "packet_lifetime": 10}
    )
    lab.fault("drop cm.req nth=1")
    passive, active = await connected(server, client, lambda c: c.post_receives(1, 100_000))
    message = client.rng.randbytes(99_999)
    await active.send(message)
    assert await passive.recv() == message
    assert lab.trace.count("cm.req") >= 2
    return client


async def test_connect_survives_a_lost_req_in_virtual_time(rdma_lab):
    client = await exchange(rdma_lab)
    assert rdma_lab.trace.count("cm.req") == 2
    assert client.time() == pytest.approx(0.024, abs=1e-4)


@pytest.mark.rdma_lab(virtual=False)
async def test_connect_survives_a_lost_req_over_udp(rdma_lab):
    client = await exchange(rdma_lab)
    assert client.address.startswith("127.")


@every_fabric
async def test_a_fault_is_added_and_healed_in_mid_test(rdma_lab):
    passive, active = await connected(
        *rdma_lab.add_nodes("server", "client"), lambda c: c.post_receives()
    )
    outage = rdma_lab.fault("drop * from=client")
    assert rdma_lab.unfired() == [outage]
    async with trio.open_nursery() as nursery:
        nursery.start_soon(active.send, b"through the outage")
        await trio.sleep(1)
        assert rdma_lab.fired(outage) >= 2
        assert not len(passive.qp.recv_cq)
        rdma_lab.heal(outage)
        assert await passive.recv() == b"through the outage"
    with pytest.raises(InputError, match="not in force"):
        rdma_lab.fired(outage)


@every_fabric
async def test_a_node_is_killed_and_restarted_in_mid_test(rdma_lab):
    server, client = rdma_lab.add_nodes("server", "client")
    await connected(server, client)
    await trio.sleep(1)
    sent = rdma_lab.trace.count(sender="server")
    rdma_lab.kill(server)
    with pytest.raises(api.CmError):
        await api.connect(client, "server", 1)
    assert rdma_lab.trace.count(sender="server") == sent
    again = await rdma_lab.restart("server")
    assert again is not server
    assert again.address == server.address
    again.alloc_pd().create_qp(again.create_cq())  # or its first QP number would be a stale one
    passive, _ = await connected(again, client)
    assert passive.connected


@every_fabric
@pytest.mark.rdma_every_loss
async def test_a_message_survives_every_single_loss(rdma_lab):
    passive, active = await connected(
        *rdma_lab.add_nodes("server", "client"), lambda c: c.post_receives()
    )
    rdma_lab.heal()  # leaves the imposed loss alone
    await active.send(b"exactly this, once")
    assert await passive.recv() == b"exactly this, once"


async def test_a_program_starts_on_the_node_as_it_is_now(rdma_lab):
    async def program(on, node):
        await started.send((on, node))

    started, starts = trio.open_memory_channel(0)
    (old,) = rdma_lab.add_nodes("server")
    rdma_lab.kill(old)
    with pytest.raises(InputError, match="server has been killed"):
        rdma_lab.start(old, program)
    new = await rdma_lab.restart(old)
    for named in (old, "server"):
        rdma_lab.start(named, program, node="an argument")
        assert await starts.receive() == (new, "an argument")


@pytest.mark.parametrize("options", [{}, {"time_limit": "1h"}])
def test_a_deadlock_gives_the_stall_report(options):
    async def main():
        async with open_lab(**options) as lab:
            (node,) = lab.add_nodes("a")
            await node.create_cq().wait()

    report = r"the lab stalled: .*\n  test_lab.py:\d+ in main waits for a completion on CQ 1"
    with pytest.raises(StallError, match=report):
        run_virtually(main)


def test_a_users_file_named_as_pytest_trios_is_in_the_stall_report():
    names = {"trio": trio}
    exec(compile("async def main(): await trio.Event().wait()", "plugin.py", "exec"), names)
    with pytest.raises(StallError, match=r"plugin\.py:1 in main"):
        run_virtually(names["main"])


def test_a_wait_for_the_programs_own_thread_is_no_stall():
    async def main():
        done, token = trio.Event(), trio.lowlevel.current_trio_token()
        threading.Timer(0.1, token.run_sync_soon, [done.set]).start()
        await done.wait()
        return "woken"

    assert run_virtually(main) == "woken"


def test_a_wait_for_a_signal_is_no_stall():
    sender = threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGUSR1])
    listening = threading.Event()
    outsider = threading.Thread(target=lambda: listening.wait(60) and sender.run())
    outsider.start()

    async def main():
        with trio.open_signal_receiver(signal.SIGUSR1) as signals:
            listening.set()
            try:
                return await anext(signals)
            finally:
                sender.cancel()

    assert run_virtually(main) == signal.SIGUSR1


def test_a_thread_call_that_has_returned_hides_no_stall():
    async def main():
        await trio.to_thread.run_sync(int)
        await trio.Event().wait()

    with pytest.raises(StallError):
        run_virtually(main)


@pytest.mark.parametrize("virtual", [True, False])
def test_time_limit_stops_a_lab_that_polls_for_ever(virtual):
    async def main():
        await trio.sleep(5 if virtual else 0)
        async with open_lab(virtual, time_limit="50ms") as lab:
            (node,) = lab.add_nodes("a")
            cq = node.create_cq()
            while not await cq.poll():
                times.append(node.time())

    times = []
    with pytest.raises(StallError, match="reached its time_limit of 50ms"):
        (run_virtually if virtual else trio.run)(main)
    assert not virtual or times[-1] == pytest.approx(0.05, abs=0.0011)


def test_the_time_limit_ends_with_its_lab_and_there_is_none_unless_given():
    async def main():
        async with open_lab(time_limit="1s"):
            pass
        async with open_lab():
            await trio.sleep(7200)
        return trio.current_time()

    assert run_virtually(main) == 7200


def test_under_asyncio_open_lab_names_the_workbench():
    async def main():
        async with open_lab():
            pass

    with pytest.raises(RuntimeError, match="Workbench"):
        asyncio.run(main())


async def test_a_rule_may_kill_a_node_as_it_is_added(rdma_lab):
    rdma_lab.fault("restart a at=0ms after=1ms")
    (first,) = rdma_lab.add_nodes("a")
    await trio.sleep(0.002)
    assert not first.port.powered
    assert rdma_lab.node("a").port.powered


async def test_a_restart_by_hand_overtakes_a_rules_and_takes_the_rules_added_meanwhile(rdma_lab):
    rdma_lab.add_nodes("a", "b")
    restart = rdma_lab.fault("restart a at=1ms after=10ms")
    await trio.sleep(0.002)
    pause = rdma_lab.fault("pause a at=20ms for=1ms")
    node = await rdma_lab.restart("a")
    await trio.sleep(0.1)
    assert rdma_lab.node("a") is node
    assert node.port.powered
    assert (rdma_lab.fired(restart), rdma_lab.fired(pause)) == (1, 1)


@pytest.mark.parametrize("name", ["api", "dapl", "wsd", "analysis"])
def test_rdmalabs_modules_can_be_imported(name):
    code = (
        f"import rdmalab.{name} as module, rdmalab; from rdmalab.{name} import *; "
        f"assert module is rdmalab.{name}; print(module.__name__)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert re.fullmatch(rf"(nodes|nodes\.api|wire)\.{name}\n", printed)
