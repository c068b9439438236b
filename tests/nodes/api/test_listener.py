"""`Listener.accept` among clients that are slow, or that never finish their handshake."""

import trio

from nodes import api
from tests.support.pairs import PORT, every_fabric, ib_fabrics, leaks, next_event, routed_id


async def half_open(node, number=0):
    """An id with no QP, which sends its RTU only when it is told to `establish`."""
    cm_id, channel = await routed_id(node, "server", qp=False)
    cm_id.connect(api.ConnParam(qp_num=0x100 + number, private_data=b"slow"))
    return cm_id, channel


def visit(lab, client, private_data=b"quick"):
    async def stay(node):
        await api.connect(node, "server", PORT, private_data)

    lab.start(client, stay)


@ib_fabrics
async def test_a_half_open_client_holds_up_nobody_and_is_kept_for_a_later_call(rdma_lab):
    server, slow, quick = rdma_lab.add_nodes("server", "slow", "quick")
    with api.listen(server, PORT) as listener:
        cm_id, _ = await half_open(slow)
        visit(rdma_lab, quick)
        with trio.fail_after(1):
            assert (await listener.accept()).peer.address == quick.address
        slow.env.later(10**9, "the test", cm_id.establish)
        with trio.fail_after(2):
            late = await listener.accept()
        assert (late.peer.address, late.connected) == (slow.address, True)


@ib_fabrics
async def test_a_client_that_was_told_other_private_data_is_not_handed_out(rdma_lab):
    server, slow, quick = rdma_lab.add_nodes("server", "slow", "quick")
    with api.listen(server, PORT) as listener:
        cm_id, channel = await half_open(slow)
        visit(rdma_lab, quick)
        await listener.accept(b"buffer 1")
        await next_event(channel, "CONNECT_RESPONSE")
        cm_id.establish()
        await trio.sleep(1)
        visit(rdma_lab, quick)
        assert (await listener.accept(b"buffer 2")).peer.address == quick.address
        await next_event(channel, "DISCONNECTED")


@every_fabric
async def test_clients_that_come_together_each_get_their_own_calls_private_data(rdma_lab):
    server, client = rdma_lab.add_nodes("server", "client")
    heard, told = {}, {}

    async def ask(name):
        heard[name] = (await api.connect(client, server, PORT, name)).private_data[:1]

    async def serve(*buffers):
        for buffer in buffers:
            told[(await listener.accept(buffer)).private_data[:1]] = buffer

    with api.listen(server, PORT) as listener, trio.fail_after(5):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(serve, b"1", b"2")
            nursery.start_soon(serve, b"3", b"4")
            for name in b"a", b"b", b"c", b"d":
                nursery.start_soon(ask, name)
    assert (heard, len(heard)) == (told, 4)


@ib_fabrics
async def test_only_so_many_are_answered_and_none_outlives_the_listener(rdma_lab):
    server, client = rdma_lab.add_nodes("server", "client", cm={"response_timeout": 24})
    with api.listen(server, PORT) as listener:
        for number in range(70):
            await half_open(client, number)
        with trio.move_on_after(30):
            await listener.accept()
        assert len(server.device.qps) == 64
    assert not leaks(server)


@ib_fabrics
async def test_a_handshake_that_fails_is_freed_while_accept_waits(rdma_lab):
    server, client = rdma_lab.add_nodes("server", "client", cm={"mra": False})
    with api.listen(server, PORT) as listener:
        await half_open(client)
        with trio.move_on_after(70):
            await listener.accept()
        assert (rdma_lab.trace.count("cm.rep"), leaks(server)) == (16, [repr(listener.id)])
