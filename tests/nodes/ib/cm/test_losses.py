"""Two real nodes, with each CM message lost."""

import errno

import pytest
import trio

from nodes import api
from tests.support.pairs import PORT, connected, ib_fabrics, leaks, pair

pytestmark = ib_fabrics


def exchange(lab):
    return " ".join(packet.kinds[0].removeprefix("cm.") for packet in lab.trace.packets("cm"))


@pytest.mark.parametrize(
    ("lost", "expected"),
    [
        ("req", "req req rep rtu dreq drep"),
        ("rep", "req rep rep rtu dreq drep"),  # the REP's timer is the shorter
        ("rtu", "req rep rtu rep rtu dreq drep"),
        ("dreq", "req rep rtu dreq dreq drep"),
        ("drep", "req rep rtu dreq drep dreq drep"),
    ],
)
async def test_one_loss_costs_one_timeout(rdma_lab, lost, expected):
    rdma_lab.fault(f"drop cm.{lost} nth=1")
    passive, active = await pair(rdma_lab)
    async with passive, active:
        assert (await active.disconnect(), await passive.wait_disconnected()) == (0, 0)
    assert exchange(rdma_lab) == expected
    assert 4.096 <= active.id.node.time() < 6.2
    assert not leaks(passive.id.node, active.id.node)


async def test_with_every_drep_lost_only_the_caller_times_out(rdma_lab):
    passive, active = await pair(rdma_lab)
    rdma_lab.fault("drop cm.drep")
    assert (await active.disconnect(), await passive.wait_disconnected()) == (-errno.ETIMEDOUT, 0)
    assert rdma_lab.trace.count("cm.drep") == 16


async def test_crossing_dreqs_each_get_a_drep(rdma_lab):
    for end in await pair(rdma_lab):
        end.id.disconnect()
    await trio.sleep(100)
    assert exchange(rdma_lab) == "req rep rtu dreq dreq drep drep"
    assert [event["status"] for event in rdma_lab.trace.events("DISCONNECTED")] == [0, 0]


async def test_every_message_twice_makes_one_connection(rdma_lab):
    rdma_lab.fault("duplicate cm")
    passive, active = await pair(rdma_lab)
    assert (await active.disconnect(), await passive.wait_disconnected()) == (0, 0)
    await trio.sleep(100)
    told = [e["event"] for e in rdma_lab.trace.events(node="server") if e["layer"] == "rdma_cm"]
    assert told == ["CONNECT_REQUEST", "ESTABLISHED", "DISCONNECTED", "TIMEWAIT_EXIT"]


async def test_a_brief_client_whose_rtu_is_lost_is_still_served(rdma_lab):
    async def visit(node):
        async with await api.connect(node, "server", PORT) as connection:
            await connection.send(b"brief")

    server, client = rdma_lab.add_nodes("server", "client")
    rdma_lab.fault("drop cm.rtu")
    with api.listen(server, PORT) as listener:
        rdma_lab.start(client, visit)
        async with await listener.accept() as connection:
            assert [message async for message in connection] == [b"brief"]
    assert not rdma_lab.trace.events("ESTABLISHED", "server")


async def test_the_mra_lets_a_server_think_for_longer_than_the_clients_retries(rdma_lab):
    async def serve(node, listener):
        request = await listener.get_request()
        await trio.sleep(100)
        await request.accept()

    server, client = rdma_lab.add_nodes("server", "client")
    rdma_lab.start(server, serve, listener=api.listen(server, PORT))
    await api.connect(client, server, PORT)
    assert exchange(rdma_lab) == "req req mra req mra rep rtu"


async def test_a_restarted_client_is_stale_once(rdma_lab):
    server, client = rdma_lab.add_nodes("server", "client")
    old, _ = await connected(server, client)
    client = await rdma_lab.restart(client)
    with api.listen(server, PORT), pytest.raises(api.CmError, match=r"status 10 \(STALE_CONN\)"):
        await api.connect(client, server, PORT)
    assert await old.wait_disconnected() == 0
    client = await rdma_lab.restart(client)
    passive, _ = await connected(server, client)
    assert passive.param.qp_num == old.param.qp_num


async def test_settings_given_to_one_id_leave_the_others_alone(rdma_lab):
    _, client = rdma_lab.add_nodes("server", "client")
    rdma_lab.fault("drop cm.req")
    for settings, total in ({"max_retries": 1}, 2), (None, 18):
        with pytest.raises(api.CmError, match="UNREACHABLE"):
            await api.connect(client, "server", PORT, settings=settings)
        assert rdma_lab.trace.count("cm.req") == total


async def test_a_failed_answer_to_a_dreq_is_made_good_by_closing(rdma_lab):
    passive, active = await pair(rdma_lab)
    rdma_lab.fault("fail-verb server verb=disconnect")
    active.id.disconnect()
    async with passive:
        assert await passive.wait_disconnected() == 0
        assert rdma_lab.trace.count("cm.drep") == 0
    assert await active.wait_disconnected() == 0
