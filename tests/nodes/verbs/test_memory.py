"""Memory that is no buffer of ours: how it is copied, and what a failed copy does."""

import errno

import pytest
import trio

from nodes.api import Access, Opcode, QpState, QpType, RecvWR, SendFlags, SendWR
from nodes.api import WcStatus as Wc
from nodes.verbs.memory.backing import BufferMemory
from tests.support.memory import Foreign
from tests.support.pairs import every_fabric, fails_with, outcomes, pair
from tests.support.scripted import MTU, PEER_QPN, Rig, ack, pattern, psn, request
from wire.ib.opcodes import UC, UD, Op
from wire.layers.transport import DETH, IETH, AtomicETH

LONG = 20_000


def foreign_rig(lab, unmapped_from, qp_type=QpType.RC):
    rig = Rig(lab, qp_type)
    rig.memory = Foreign(pattern(4096), unmapped_from)
    rig.region = rig.pd.reg_mr(rig.memory, Access.ALL)
    return rig


@every_fabric
async def test_data_crosses_between_foreign_memories_and_their_scatter_lists(rdma_lab):
    server, client = (end.qp for end in await pair(rdma_lab))
    source, target = Foreign(pattern(LONG)), Foreign(LONG)
    ours, theirs = client.pd.reg_mr(source), server.pd.reg_mr(target)
    server.post_recv(RecvWR(1, [theirs.sge(0, 5), theirs.sge(5, 9000), theirs.sge(9005)]))
    client.post_send(SendWR(2, Opcode.SEND, [ours.sge(0, 4097), ours.sge(4097)]))
    assert await outcomes(server.recv_cq, 1) == [(1, Wc.SUCCESS)]
    assert target.data == source.data
    with fails_with(errno.EINVAL, "no view"):
        _ = ours.view


async def test_a_burst_is_one_read_of_just_its_bytes(rdma_lab):
    rig = foreign_rig(rdma_lab, None)
    rig.post(length=5 * MTU + 1, at=7)
    assert b"".join(p.load for p in await rig.peer.gets_all()) == pattern(4096)[7 : 5 * MTU + 8]
    assert rig.memory.copies == [("read", 7, 5 * MTU + 1)]


@every_fabric
@pytest.mark.parametrize("opcode", [Opcode.SEND, Opcode.RDMA_WRITE, Opcode.RDMA_READ])
async def test_a_request_whose_own_memory_fails_does_so_in_its_turn(rdma_lab, opcode):
    server, client = (end.qp for end in await pair(rdma_lab))
    ours, theirs = client.pd.reg_mr(Foreign(LONG, LONG - 1)), server.pd.reg_mr(LONG, Access.ALL)
    server.post_recv(RecvWR(0, [theirs.sge()]))
    where = {"remote_addr": theirs.addr, "rkey": theirs.rkey}
    client.post_send(SendWR(1, Opcode.RDMA_WRITE, [ours.sge(0, 8)], **where))
    client.post_send(SendWR(2, opcode, [ours.sge()], **where))
    client.post_send(SendWR(3, Opcode.RDMA_READ, [ours.sge(0, 8)], **where))
    expected = [(1, Wc.SUCCESS), (2, Wc.LOC_PROT_ERR), (3, Wc.WR_FLUSH_ERR)]
    assert await outcomes(client.send_cq, 3) == expected


@every_fabric
@pytest.mark.parametrize("opcode", [Opcode.SEND, Opcode.RDMA_WRITE, Opcode.RDMA_READ])
async def test_a_responder_whose_memory_fails_ends_the_connection(rdma_lab, rdma_fabric, opcode):
    server, client = (end.qp for end in await pair(rdma_lab))
    ours, theirs = client.pd.reg_mr(LONG), server.pd.reg_mr(Foreign(LONG, 9000), Access.ALL)
    server.post_recv(RecvWR(0, [theirs.sge()]))
    client.post_send(SendWR(1, opcode, [ours.sge()], remote_addr=theirs.addr, rkey=theirs.rkey))
    if opcode != Opcode.SEND:
        sent, received = Wc.REM_ACCESS_ERR, Wc.WR_FLUSH_ERR
    else:
        sent = Wc.REM_OP_ERR
        received = Wc.LOC_PROT_ERR
    if rdma_fabric == "iwarp" and opcode != Opcode.RDMA_READ:
        sent = Wc.SUCCESS  # once TCP has it
    assert await outcomes(client.send_cq, 1) == [(1, sent)]
    assert await outcomes(server.recv_cq, 1) == [(0, received)]
    await trio.sleep(0.1)
    assert client.state == server.state == QpState.ERR


async def test_a_request_that_cannot_be_read_uses_no_psn(rdma_lab):
    rig = foreign_rig(rdma_lab, 8)
    rig.post(length=8), rig.post(length=9)
    await rig.peer.gets("rc.send.only", psn=psn(0))
    await rig.peer.gets_nothing()
    assert await rig.sent() == []
    rig.peer.sends(ack(0))
    assert await rig.sent() == [(1, Wc.SUCCESS), (2, Wc.LOC_PROT_ERR)]


async def test_inline_data_that_cannot_be_read_fails_the_request(rdma_lab):
    rig = foreign_rig(rdma_lab, 0)
    rig.post(flags=SendFlags.INLINE)
    assert await rig.sent() == [(1, Wc.LOC_PROT_ERR)]


async def test_a_send_that_cannot_be_placed_invalidates_nothing(rdma_lab):
    rig = foreign_rig(rdma_lab, 0)
    other = rig.pd.reg_mr(8, Access.ALL, invalidatable=True)
    rig.post_recv()
    rig.peer.sends(request(Op.SEND_ONLY_INV, 0, IETH(rkey=other.rkey), b"data"))
    await rig.peer.gets("rc.nak.operational")
    assert other.valid


async def test_an_atomic_on_failing_memory_is_an_access_error(rdma_lab):
    rig = foreign_rig(rdma_lab, 0)
    rig.peer.sends(request(Op.FETCH_ADD, 0, AtomicETH(va=rig.region.addr, rkey=rig.region.rkey)))
    await rig.peer.gets("rc.nak.access", psn=psn(0))


@pytest.mark.parametrize("qp_type", [QpType.UC, QpType.UD])
async def test_unreliable_services_report_both_kinds_of_failed_copy(rdma_lab, qp_type):
    rig = foreign_rig(rdma_lab, 0, qp_type)
    rig.post(ah=rig.node.create_ah("peer"), remote_qpn=PEER_QPN)
    assert (await rig.sent(), rig.qp.state) == ([(1, Wc.LOC_PROT_ERR)], QpState.SQE)
    await rig.peer.gets_nothing()
    rig.post_recv()
    service, layers = (UC, []) if qp_type == QpType.UC else (UD, [DETH()])
    rig.peer.sends(request(service | Op.SEND_ONLY, 0, *layers, b"data"))
    assert (await rig.received(), rig.qp.state) == ([(1, Wc.LOC_PROT_ERR)], QpState.ERR)


def test_views_of_one_buffer_agree_on_where_a_byte_is():
    whole = memoryview(bytearray(100))
    part = BufferMemory(whole[30:].toreadonly()).place(5)
    assert part == BufferMemory(whole).place(35) != BufferMemory(whole).place(34)
