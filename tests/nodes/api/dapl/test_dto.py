"""The four data transfer operations, and EVDs."""

import pytest
import trio

from nodes.api.dapl import CompletionFlags, DtoStatus, EvdFlags, MemPriv, RmrTriplet
from tests.support.dat import join, returns, sides
from tests.support.pairs import every_fabric, ib_fabrics

DATA = bytes(range(251)) * 40


@every_fabric
async def test_send_gathers_and_receive_scatters(rdma_lab):
    server, client = await join(*sides(rdma_lab))
    source, sink = client.pz.lmr_create(DATA, MemPriv.LOCAL_READ), server.pz.lmr_create(20000)
    server.ep.post_recv([sink.segment(15000, 40), sink.segment(0, 15000)], "in")
    assert server.ep.get_status()[1:] == (False, True)
    client.ep.post_send([source.segment(5000), source.segment(0, 5000)], "out")
    sent, received = await client.requests.wait(), await server.receives.wait()
    assert (sent.ep, sent.cookie, sent.status) == (client.ep, "out", DtoStatus.SUCCESS)
    assert (received.ep, received.cookie, received.length) == (server.ep, "in", len(DATA))
    assert bytes(sink.view[15000:15040]) + sink.view[:10000] == DATA[5000:] + DATA[:5000]


@every_fabric
async def test_write_then_more_reads_than_responder_resources(rdma_lab):
    server, client = await join(*sides(rdma_lab))
    remote = server.pz.lmr_create(len(DATA), MemPriv.ALL)
    source, sink = client.pz.lmr_create(bytearray(DATA)), client.pz.lmr_create(len(DATA))
    client.ep.post_rdma_write(source, remote.rmr_triplet(), "quiet", CompletionFlags.SUPPRESS)
    offsets = range(0, len(DATA), 1004)
    for offset in offsets:
        client.ep.post_rdma_read(sink.segment(offset, 1004), remote.rmr_triplet(offset), offset)
    assert [(await client.requests.wait()).cookie for _ in offsets] == list(offsets)
    assert remote.view == sink.view == DATA
    assert client.ep.qp.attr.max_rd_atomic == 4


@ib_fabrics
async def test_a_barrier_fence_and_a_solicited_send_reach_the_wire(rdma_lab):
    server, client = await join(*sides(rdma_lab))
    remote, local = server.pz.lmr_create(bytearray(DATA), MemPriv.ALL), client.pz.lmr_create(16)
    server.ep.post_recv(sink := server.pz.lmr_create(16))
    solicited = []
    rdma_lab.hook("server", lambda packet, crossing: solicited.append(packet["BTH"].solicited))
    client.ep.post_rdma_read(local, remote.rmr_triplet())
    client.ep.post_send(local, flags=CompletionFlags.BARRIER_FENCE | CompletionFlags.SOLICITED_WAIT)
    await server.receives.wait()
    assert sink.view == DATA[:16]
    assert sum(solicited) == 1


@every_fabric
async def test_a_write_without_the_privilege_breaks_the_connection(rdma_lab):
    server, client = await join(*sides(rdma_lab))
    remote = server.pz.lmr_create(16, MemPriv.LOCAL | MemPriv.REMOTE_READ)
    client.ep.post_rdma_write(client.pz.lmr_create(bytearray(DATA[:16])), remote.rmr_triplet())
    await server.gets("BROKEN")
    await client.gets("BROKEN")
    assert server.ia.async_evd.dequeue().number.name == "ASYNC_ERROR_EP_BROKEN"
    assert remote.view == bytes(16)
    if rdma_lab.fabric != "iwarp":  # where a write completes once TCP has it
        assert client.requests.dequeue().status == DtoStatus.ERR_REMOTE_ACCESS
    client.ep.post_send([], "late")
    assert (await client.requests.wait(threshold=1 + (rdma_lab.fabric == "iwarp"))).ep is client.ep
    assert server.leaks() == client.leaks() == []


@ib_fabrics
@pytest.mark.parametrize(
    ("fault", "status", "sends"),
    [(None, "ERR_RECEIVER_NOT_READY", 7), ("drop rc.send", "ERR_TRANSPORT", 8)],
)
async def test_spent_retries_break_the_connection(rdma_lab, fault, status, sends):
    server, client = await join(*sides(rdma_lab))
    if fault:
        rdma_lab.fault(fault)
    client.ep.post_send(client.pz.lmr_create(16), flags=CompletionFlags.SUPPRESS)
    client.ep.post_rdma_write([], RmrTriplet(0, 0, 0))
    await client.gets("BROKEN")
    assert [client.requests.dequeue().status.name for _ in range(2)] == [status, "ERR_FLUSHED"]
    assert rdma_lab.trace.count("rc.send") == sends
    await server.gets("DISCONNECTED")


async def test_an_evd_overflows_into_the_async_evd(rdma_lab):
    _, client = await join(*sides(rdma_lab))
    client.requests.resize(2)
    for cookie in range(3):
        client.ep.post_rdma_write([], RmrTriplet(0, 0, 0), cookie)
    assert (await client.ia.async_evd.wait(1)).cookie is client.requests
    with returns("INVALID_STATE"):
        client.requests.resize(1)
    assert [client.requests.dequeue().cookie for _ in range(2)] == [0, 1]
    with returns("QUEUE_EMPTY"):
        client.requests.dequeue()


async def test_waiting_on_an_evd(rdma_lab):
    side, _ = sides(rdma_lab)
    evd = side.ia.evd_create(EvdFlags.SOFTWARE, qlen=2)
    evd.post_se("first")
    with returns("TIMEOUT_EXPIRED"):
        await evd.wait(3, threshold=2)
    assert side.node.time() == pytest.approx(3)
    evd.post_se("second")
    with returns("QUEUE_FULL"):
        evd.post_se()
    assert [(await evd.wait(0)).cookie for _ in range(2)] == ["first", "second"]

    async def waiter():
        with returns("ABORT"):
            await evd.wait()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(waiter)
        await trio.sleep(1)
        with returns("INVALID_STATE"):
            await evd.wait()
        evd.free()
