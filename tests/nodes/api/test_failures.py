"""What each side is told when work fails, on every fabric."""

import errno

import pytest
import trio

from nodes.api import Access, CompletionError, Opcode, QpState, RecvWR, SendFlags, SendWR, Sge
from nodes.api import WcStatus as Wc
from tests.support.pairs import every_fabric, fails_with, outcomes, pair

pytestmark = every_fabric
NO_WRITE, NO_READ = Access.ALL & ~Access.REMOTE_WRITE, Access.ALL & ~Access.REMOTE_READ


async def async_event(connection):
    with trio.fail_after(1):
        event = await connection.id.node.get_async_event()
    return event.type.name, event.element


@pytest.mark.parametrize("opcode", [Opcode.RDMA_WRITE, Opcode.RDMA_READ])
@pytest.mark.parametrize("flaw", ["key", "below", "beyond", "wrap", "rights", "pd", "deregistered"])
async def test_forbidden_access_touches_nothing_and_ends_both_qps(rdma_lab, opcode, flaw):
    passive, active = await pair(rdma_lab)
    memory, writing = bytearray(b"s" * 300), opcode == Opcode.RDMA_WRITE
    pd = passive.id.node.alloc_pd() if flaw == "pd" else passive.qp.pd
    access = Access.ALL if flaw != "rights" else NO_WRITE if writing else NO_READ
    region = pd.reg_mr(memoryview(memory)[100:200], access)
    if flaw == "deregistered":
        region.destroy()
    at = region.addr + {"below": -1, "beyond": 1, "wrap": 2**64 - 50 - region.addr}.get(flaw, 0)
    passive.qp.post_recv(RecvWR(7))
    ours = active.register(bytearray(b"c" * 100))
    rkey = region.rkey ^ (flaw == "key")
    active.qp.post_send(SendWR(1, opcode, [ours.sge()], remote_addr=at, rkey=rkey))

    # An iWARP WRITE has completed by the time that the peer objects.
    status = Wc.SUCCESS if writing and rdma_lab.fabric == "iwarp" else Wc.REM_ACCESS_ERR
    assert await outcomes(active.qp.send_cq, 1) == [(1, status)]
    assert await outcomes(passive.qp.recv_cq, 1) == [(7, Wc.WR_FLUSH_ERR)]
    assert await async_event(passive) == ("QP_ACCESS_ERR", passive.qp)
    await trio.sleep(1)
    assert passive.qp.state == active.qp.state == QpState.ERR
    assert (memory, bytes(ours.view)) == (b"s" * 300, b"c" * 100)
    # Only iWARP ties the connection to the QP.
    assert active.connected == passive.connected == (rdma_lab.fabric != "iwarp")


async def test_a_send_with_no_receive_waits_except_on_iwarp(rdma_lab):
    passive, active = await pair(rdma_lab)
    active.qp.post_send(SendWR(1, Opcode.SEND))
    await trio.sleep(30)
    passive.qp.post_recv(RecvWR(2))
    assert await outcomes(active.qp.send_cq, 1) == [(1, Wc.SUCCESS)]
    status = Wc.WR_FLUSH_ERR if rdma_lab.fabric == "iwarp" else Wc.SUCCESS
    assert await outcomes(passive.qp.recv_cq, 1) == [(2, status)]


@pytest.mark.parametrize("room", [0, 10, 5000])
async def test_an_oversized_send_stays_inside_the_receive(rdma_lab, room):
    passive, active = await pair(rdma_lab)
    sink = passive.register(10_000)
    passive.qp.post_recv(RecvWR(1, [sink.sge(0, room)]))
    passive.qp.post_recv(RecvWR(2, [sink.sge()]))
    active.qp.post_send(SendWR(3, Opcode.SEND, [active.register(b"x" * (room + 1), 0).sge()]))
    assert await outcomes(passive.qp.recv_cq, 2) == [(1, Wc.LOC_LEN_ERR), (2, Wc.WR_FLUSH_ERR)]
    status = Wc.SUCCESS if rdma_lab.fabric == "iwarp" else Wc.REM_INV_REQ_ERR
    assert await outcomes(active.qp.send_cq, 1) == [(3, status)]
    assert not any(sink.view[room:])


async def test_a_receive_into_read_only_memory_fails(rdma_lab):
    passive, active = await pair(rdma_lab)
    sink = passive.register(8, Access.NONE)
    passive.qp.post_recv(RecvWR(1, [sink.sge()]))
    active.qp.post_send(SendWR(2, Opcode.SEND, [active.register(b"x", 0).sge()]))
    iwarp = rdma_lab.fabric == "iwarp"
    here, there = Wc.SUCCESS if iwarp else Wc.REM_OP_ERR, Wc.LOC_PROT_ERR
    assert await outcomes(passive.qp.recv_cq, 1) == [(1, there)]
    assert await outcomes(active.qp.send_cq, 1) == [(2, here)]
    assert not any(sink.view)


async def test_a_bad_lkey_fails_in_its_turn_and_flushes_the_rest_in_order(rdma_lab):
    passive, active = await pair(rdma_lab)
    for slot in range(3):
        passive.qp.post_recv(RecvWR(slot))
    active.qp.post_recv(RecvWR(9))
    active.qp.post_send(SendWR(1, Opcode.SEND))
    active.qp.post_send(SendWR(2, Opcode.SEND, [Sge(0x1000, 4, 0xBAD)], SendFlags.NONE))
    active.qp.post_send(SendWR(3, Opcode.SEND, flags=SendFlags.NONE))
    active.qp.post_send(SendWR(4, Opcode.SEND))
    assert await outcomes(active.qp.send_cq, 4) == [
        (1, Wc.SUCCESS),
        (2, Wc.LOC_PROT_ERR),
        (3, Wc.WR_FLUSH_ERR),
        (4, Wc.WR_FLUSH_ERR),
    ]
    assert await outcomes(active.qp.recv_cq, 1) == [(9, Wc.WR_FLUSH_ERR)]
    await trio.sleep(1)
    assert [wc.wr_id for wc in passive.qp.recv_cq.poll_nowait() if not wc.status] == [0]


async def test_a_read_into_read_only_memory_fails_locally(rdma_lab):
    passive, active = await pair(rdma_lab)
    source, sink = passive.register(b"data", Access.REMOTE_READ), active.register(4, Access.NONE)
    wr = SendWR(0, Opcode.RDMA_READ, [sink.sge()], remote_addr=source.addr, rkey=source.rkey)
    with pytest.raises(CompletionError, match=r"IBV_WC_LOC_PROT_ERR \(4\)"):
        await active.execute(wr)
    assert not any(sink.view)


async def test_memory_deregistered_under_a_read_is_left_alone(rdma_lab):
    passive, active = await pair(rdma_lab)
    source, sink = passive.register(b"x" * 20_000, Access.REMOTE_READ), active.register(20_000)
    active.qp.post_send(
        SendWR(1, Opcode.RDMA_READ, [sink.sge()], remote_addr=source.addr, rkey=source.rkey)
    )
    sink.destroy()
    assert await outcomes(active.qp.send_cq, 1) == [(1, Wc.LOC_PROT_ERR)]
    assert not any(sink.view)


async def test_a_key_that_was_not_lent_for_it_cannot_be_invalidated(rdma_lab):
    passive, active = await pair(rdma_lab)
    kept = passive.register(8, Access.ALL)
    passive.qp.post_recv(RecvWR(1))
    active.qp.post_send(SendWR(2, Opcode.SEND_WITH_INV, invalidate_rkey=kept.rkey))
    status = Wc.WR_FLUSH_ERR if rdma_lab.fabric == "iwarp" else Wc.MW_BIND_ERR
    assert await outcomes(passive.qp.recv_cq, 1) == [(1, status)]
    assert kept.valid


async def test_no_responder_resources_forbid_reads(rdma_lab):
    passive, active = await pair(rdma_lab, responder_resources=0, initiator_depth=0)
    source = passive.register(b"data", Access.REMOTE_READ)
    if rdma_lab.fabric == "iwarp":
        expected = fails_with(errno.EINVAL, "ORD is 0")
    else:
        expected = pytest.raises(CompletionError, match="REM_INV_REQ_ERR")
    with expected:
        await active.read(4, source.addr, source.rkey)


async def test_work_posted_in_the_error_state_is_flushed(rdma_lab):
    _, active = await pair(rdma_lab)
    active.qp.modify(QpState.ERR)
    active.qp.post_send(SendWR(1, Opcode.SEND, flags=SendFlags.NONE))
    active.qp.post_recv(RecvWR(2))
    assert await outcomes(active.qp.send_cq, 1) == [(1, Wc.WR_FLUSH_ERR)]
    assert await outcomes(active.qp.recv_cq, 1) == [(2, Wc.WR_FLUSH_ERR)]


async def test_a_cq_overrun_loses_the_completion_and_ends_the_qp(rdma_lab):
    def prepare(connection):
        connection.create_qp(recv_cq=connection.id.node.create_cq(2))
        connection.post_receives(4)

    passive, active = await pair(rdma_lab, prepare)
    for _ in range(3):
        await active.send(b"x")
    assert await async_event(passive) == ("CQ_ERR", passive.qp.recv_cq)
    assert await async_event(passive) == ("QP_FATAL", passive.qp)
    assert passive.qp.state == QpState.ERR
    assert [wc.wr_id for wc in passive.qp.recv_cq.poll_nowait()] == [0, 1]
    with fails_with(errno.EOVERFLOW):
        await passive.qp.recv_cq.wait()


async def test_a_dead_peer_is_noticed_only_by_sending_to_it(rdma_lab):
    passive, active = await pair(rdma_lab)
    client, source = active.id.node, passive.register(4, Access.ALL)
    await trio.sleep(1)
    rdma_lab.kill("server")
    await trio.sleep(3600)
    assert active.connected
    start = client.time()
    with pytest.raises(CompletionError) as caught:
        await active.read(4, source.addr, source.rkey)
    if rdma_lab.fabric == "iwarp":  # TCP gives up after 15 retries with backoff
        assert (caught.value.status, round(client.time() - start)) == (Wc.WR_FLUSH_ERR, 925)
        assert await active.wait_disconnected() == -errno.ETIMEDOUT
    else:
        assert caught.value.status == Wc.RETRY_EXC_ERR
        assert client.time() - start == pytest.approx(8 * 4.096e-6 * 2 ** active_timeout(rdma_lab))


def active_timeout(lab):
    """The ack timeout that the REQ announced."""
    return next(lab.trace.packets("cm.req")).cm_fields()["primary_ack_timeout"]
