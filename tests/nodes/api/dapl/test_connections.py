"""Endpoints through their states."""

import trio

from nodes.api.dapl import DtoStatus, EpState, EvdFlags, MemPriv
from tests.support.dat import QUAL, Side, join, returns, sides
from tests.support.pairs import every_fabric, ib_fabrics


@every_fabric
async def test_connect_disconnect_reset_and_again(rdma_lab):
    server, client = sides(rdma_lab)
    server.ia.psp_create(QUAL, server.crs)
    for active, passive in ((client, server), (server, client)):
        client.ep.connect("server", QUAL, 5, b"hello")
        assert client.ep.state == EpState.ACTIVE_CONNECTION_PENDING
        request = await server.request()
        assert request.private_data.rstrip(b"\0") == b"hello"
        assert request.remote.address == client.node.address
        request.accept(server.ep, b"welcome")
        assert server.ep.state == EpState.COMPLETION_PENDING
        assert (await client.gets("ESTABLISHED")).private_data.rstrip(b"\0") == b"welcome"
        await server.gets("ESTABLISHED")
        assert client.ep.get_status() == server.ep.get_status() == (EpState.CONNECTED, True, True)

        passive.ep.post_recv(passive.pz.lmr_create(8), "unused")
        active.ep.disconnect()
        assert active.ep.state == EpState.DISCONNECT_PENDING
        for side in (passive, active):
            await side.gets("DISCONNECTED")
            assert (side.ep.state, side.ep.cm) == (EpState.DISCONNECTED, None)
            side.ep.reset()
            assert side.ep.state == EpState.UNCONNECTED
        flushed = passive.receives.dequeue()
        assert (flushed.status, flushed.cookie) == (DtoStatus.ERR_FLUSHED, "unused")
    assert server.leaks() == client.leaks() == []


@every_fabric
async def test_a_consumers_reject_differs_from_no_listener(rdma_lab):
    server, client = sides(rdma_lab)
    client.ep.connect("server", QUAL)
    await client.gets("NON_PEER_REJECTED")
    assert client.ep.state == EpState.DISCONNECTED
    server.ia.psp_create(QUAL, server.crs)
    for data in (b"", b"busy"):
        client.ep.reset()
        client.ep.connect("server", QUAL)
        (await server.request()).reject(data)
        assert (await client.gets("PEER_REJECTED")).private_data.rstrip(b"\0") == data
    assert server.leaks() == client.leaks() == []


@every_fabric
async def test_accepting_a_request_that_has_timed_out(rdma_lab):
    server, client = sides(rdma_lab)
    server.ia.psp_create(QUAL, server.crs)
    client.ep.connect("server", QUAL, 2)
    request = await server.request()
    await client.gets("TIMED_OUT")
    assert round(client.node.time(), 2) == 2
    await trio.sleep(1)
    request.accept(server.ep)
    await server.gets("ACCEPT_COMPLETION_ERROR")
    assert server.leaks() == client.leaks() == []


@every_fabric
async def test_disconnect_withdraws_a_connect(rdma_lab):
    server, client = sides(rdma_lab)
    server.ia.psp_create(QUAL, server.crs)
    client.ep.connect("server", QUAL, 2)
    await server.request()
    client.ep.disconnect()
    await client.gets("DISCONNECTED")
    with returns("TIMEOUT_EXPIRED"):
        await client.events.wait(10)
    assert server.leaks() == client.leaks() == []


@every_fabric
async def test_a_reserved_service_point_takes_one_request(rdma_lab):
    server, client = sides(rdma_lab)
    with server.ia.rsp_create(QUAL, server.ep, server.crs):
        assert server.ep.state == EpState.RESERVED
    assert server.ep.state == EpState.UNCONNECTED
    server.ia.rsp_create(QUAL, server.ep, server.crs)
    client.ep.connect("server", QUAL)
    request = await server.request()
    assert (request.ep, server.ep.state) == (server.ep, EpState.PASSIVE_CONNECTION_PENDING)
    client.new_ep().connect("server", QUAL)
    await client.gets("NON_PEER_REJECTED")
    with returns("INVALID_PARAMETER"):
        request.accept(server.new_ep())
    request.accept()
    assert (await client.gets("ESTABLISHED")).ep is client.ep


@every_fabric
async def test_a_provider_service_point_brings_the_endpoint(rdma_lab):
    server, client = sides(rdma_lab)
    server.ia.psp_create(QUAL, server.crs, provider=True)
    client.ep.connect("server", QUAL)
    request = await server.request()
    unwanted = request.ep
    request.reject()
    assert unwanted.freed
    await client.gets("PEER_REJECTED")
    client.ep.reset()
    client.ep.connect("server", QUAL)
    request = await server.request()
    ep = request.ep
    assert ep.state == EpState.TENTATIVE_CONNECTION_PENDING
    with returns("INVALID_STATE"):
        request.accept()
    ep.modify(server.pz, server.receives, server.requests, server.events)
    request.accept()
    assert (await server.gets("ESTABLISHED")).ep is ep


@ib_fabrics
async def test_graceful_waits_for_a_request_that_abrupt_flushes(rdma_lab):
    server, client = sides(rdma_lab)
    for graceful, status, seen in ((True, "SUCCESS", b"data"), (False, "ERR_FLUSHED", bytes(4))):
        await join(server, client)
        target = server.pz.lmr_create(4, MemPriv.ALL)
        rdma_lab.fault("drop rc.write nth=1")
        client.ep.post_rdma_write(client.pz.lmr_create(bytearray(b"data")), target.rmr_triplet())
        client.ep.disconnect(graceful)
        for side in (client, server):
            await side.gets("DISCONNECTED")
            side.ep.reset()
        assert (client.requests.dequeue().status.name, bytes(target.view)) == (status, seen)


async def test_an_abrupt_disconnect_cuts_a_graceful_one_short(rdma_lab):
    server, client = await join(*sides(rdma_lab))
    client.ep.post_send(client.pz.lmr_create(16))
    client.ep.disconnect(graceful=True)
    with returns("TIMEOUT_EXPIRED"):
        await server.events.wait(0.1)
    with returns("INVALID_STATE"):
        client.ep.disconnect(graceful=True)
    client.ep.disconnect()
    await server.gets("DISCONNECTED")
    await client.gets("DISCONNECTED")
    assert client.requests.dequeue().status == DtoStatus.ERR_FLUSHED


@ib_fabrics
async def test_a_client_that_dies_leaves_the_accept_unreachable(rdma_lab):
    server, client = sides(rdma_lab)
    server.ia.psp_create(QUAL, server.crs)
    client.ep.connect("server", QUAL)
    request = await server.request()
    rdma_lab.kill("client")
    request.accept(server.ep)
    await server.gets("UNREACHABLE")
    assert rdma_lab.trace.count("cm.rep") == 5


@every_fabric
async def test_a_request_that_finds_its_evd_full_is_refused(rdma_lab):
    server, client = sides(rdma_lab)
    small = server.ia.evd_create(EvdFlags.CR, qlen=1)
    server.ia.psp_create(QUAL, small)
    client.ep.connect("server", QUAL)
    await trio.sleep(0.1)
    second = Side(client.node)
    second.ep.connect("server", QUAL)
    assert "REJECTED" in (await second.events.wait(1)).number.name
    overflow = server.ia.async_evd.dequeue()
    assert (overflow.number.name, overflow.cookie) == ("ASYNC_ERROR_EVD_OVERFLOW", small)
    assert server.leaks() == []
