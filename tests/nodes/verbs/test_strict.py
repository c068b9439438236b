"""Each rule of adapter.strict: the same program passes without it, and is punished with it."""

import errno
from contextlib import nullcontext

import pytest
import trio

from nodes import api
from nodes.api import Access, Opcode, QpState, QpType, RecvWR, SendFlags, SendWR, WcOpcode
from nodes.api import WcStatus as Wc
from nodes.verbs.strict import Rule
from tests.support.pairs import (
    PORT,
    completions,
    connected,
    every_fabric,
    fails_with,
    ib_fabrics,
    outcomes,
)

pytestmark = pytest.mark.parametrize("strict", [False, True], ids=["forgiving", "strict"])
on_iwarp = pytest.mark.parametrize("rdma_fabric", ["iwarp"])


def two(lab, strict, **settings):
    return lab.add_nodes("server", "client", adapter={"strict": strict}, **settings)


async def two_qps(lab, strict, **options):
    ends = await connected(*two(lab, strict), lambda end: end.create_qp(**options))
    return [end.qp for end in ends]


def by_hand(lab, strict, server=(), client=()):
    nodes = two(lab, strict)
    qps = [node.alloc_pd().create_qp(node.create_cq()) for node in nodes]
    qps[0].connect(nodes[0].create_ah("client"), qps[1].qp_num, **dict(server))
    qps[1].connect(nodes[1].create_ah("server"), qps[0].qp_num, **dict(client))
    return qps


def refused(strict, number, rule):
    return fails_with(number, f"adapter.strict, rule {rule}") if strict else nullcontext()


def punished(lab, rule):
    events = [event for event in lab.trace.events("strict") if event["rule"] == rule]
    assert all(f"adapter.strict, rule {rule}" in event["why"] for event in events)
    return bool(events)


def write(qp, flags=SendFlags.SIGNALED):
    qp.post_send(SendWR(0, Opcode.RDMA_WRITE, flags=flags))


def read_all(server, client, count, size):
    theirs, ours = server.pd.reg_mr(size, Access.ALL), client.pd.reg_mr(size, Access.ALL)
    where = {"remote_addr": theirs.addr, "rkey": theirs.rkey}
    for wr_id in range(count):
        opcode = Opcode.ATOMIC_FETCH_AND_ADD if size == 8 else Opcode.RDMA_READ
        client.post_send(SendWR(wr_id, opcode, [ours.sge()], **where))


@every_fabric
@pytest.mark.parametrize("flags", [SendFlags.NONE, SendFlags.SIGNALED])
async def test_unpolled_sends_keep_their_slots(rdma_lab, strict, flags):
    _, qp = await two_qps(rdma_lab, strict, max_send_wr=8)
    for _ in range(8):
        write(qp, flags)
    await trio.sleep(60)
    with refused(strict, errno.ENOMEM, Rule.SEND_SLOTS):
        write(qp, flags)
    assert punished(rdma_lab, Rule.SEND_SLOTS) == strict


@pytest.mark.parametrize("sink", [False, True])
async def test_a_poll_frees_its_slot_and_the_unsignalled_ones_before_it(rdma_lab, strict, sink):
    _, qp = await two_qps(rdma_lab, strict, max_send_wr=8)
    if sink:
        qp.send_cq.sink = lambda wc: True
    for flags in [0, 0, SendFlags.SIGNALED, 0] * 2:
        write(qp, flags)
    await trio.sleep(1)
    qp.send_cq.note_polled() if sink else await qp.send_cq.wait()
    write(qp), write(qp), write(qp)
    with refused(strict, errno.ENOMEM, Rule.SEND_SLOTS):
        write(qp)


@pytest.mark.parametrize("shared", [False, True])
async def test_unpolled_receives_keep_their_slots(rdma_lab, strict, shared):
    def prepare(end):
        pd = end.id.node.alloc_pd()
        end.create_qp(pd, max_recv_wr=1, srq=pd.create_srq(1) if shared else None)

    server, client = await connected(*two(rdma_lab, strict), prepare)
    queue = server.qp.srq or server.qp
    queue.post_recv(RecvWR(1))
    await client.send(b"")
    with refused(strict, errno.ENOMEM, Rule.RECEIVE_SLOTS):
        queue.post_recv(RecvWR(2))
    assert punished(rdma_lab, Rule.RECEIVE_SLOTS) == strict
    if strict:
        await server.qp.recv_cq.wait()
        queue.post_recv(RecvWR(2))


@ib_fabrics
@pytest.mark.parametrize("size", [8, 64, 64 << 10])
async def test_the_ninth_read_exceeds_a_depth_of_eight(rdma_lab, strict, size):
    server, client = by_hand(rdma_lab, strict, server={"max_dest_rd_atomic": 8})
    read_all(server, client, 16, size)
    rest = [Wc.REM_INV_REQ_ERR] + [Wc.WR_FLUSH_ERR] * 7 if strict else [Wc.SUCCESS] * 8
    assert await outcomes(client.send_cq, 16) == list(enumerate([Wc.SUCCESS] * 8 + rest))
    assert punished(rdma_lab, Rule.RESPONDER_RESOURCES) == strict


@pytest.mark.rdma_lab(virtual=False)
async def test_the_depth_bites_in_real_time_too(rdma_lab, strict):
    server, client = by_hand(rdma_lab, strict, server={"max_dest_rd_atomic": 8})
    read_all(server, client, 16, 64 << 10 if strict else 64)
    ninth = (await completions(client.send_cq, 16))[8]
    assert ninth.status == (Wc.REM_INV_REQ_ERR if strict else Wc.SUCCESS)


@pytest.mark.parametrize("size", [8, 9000])
async def test_a_requester_that_keeps_to_the_depth_is_never_refused(rdma_lab, strict, size):
    depth = {"max_dest_rd_atomic": 3, "max_rd_atomic": 3, "timeout": 8}
    server, client = by_hand(rdma_lab, strict, depth, depth)
    for rule in "drop rc.* 5%", "duplicate rc.* 20%", "delay rc.* by=9us 20%":
        rdma_lab.fault(rule)
    read_all(server, client, 120, size)
    assert await outcomes(client.send_cq, 120) == [(n, Wc.SUCCESS) for n in range(120)]


@on_iwarp
async def test_reads_beyond_an_ird_that_nobody_negotiated_end_the_stream(rdma_lab, strict):
    nodes = two(rdma_lab, strict, iwarp={"mpa_revision": 1})
    ends = await connected(*nodes, responder_resources=2, initiator_depth=3)
    server, client = (end.qp for end in ends)
    read_all(server, client, 3, 64)
    assert all(wc.status == Wc.SUCCESS for wc in await completions(client.send_cq, 3)) != strict
    assert punished(rdma_lab, Rule.RESPONDER_RESOURCES) == strict


@pytest.mark.parametrize(
    ("qp_type", "name"),
    [
        (QpType.RC, "qkey"),
        (QpType.UC, "timeout"),
        (QpType.UC, "max_dest_rd_atomic"),
        (QpType.UD, "access"),
    ],
)
async def test_an_attribute_of_another_type_of_qp(rdma_lab, strict, qp_type, name):
    node, _ = two(rdma_lab, strict)
    qp = node.alloc_pd().create_qp(node.create_cq(), qp_type=qp_type)
    with refused(strict, errno.EINVAL, Rule.QP_ATTRIBUTES):
        qp.connect(node.create_ah("client"), 5, **{name: 1})
    assert qp.state == (QpState.RESET if strict else QpState.RTS)
    assert punished(rdma_lab, Rule.QP_ATTRIBUTES) == strict


@every_fabric
async def test_a_reads_sink_without_remote_write(rdma_lab, rdma_fabric, strict):
    server, client = await two_qps(rdma_lab, strict)
    theirs, ours = server.pd.reg_mr(64, Access.ALL), client.pd.reg_mr(64, Access.LOCAL_WRITE)
    where = {"remote_addr": theirs.addr, "rkey": theirs.rkey}
    client.post_send(SendWR(1, Opcode.RDMA_READ, [ours.sge()], **where))
    fails = strict and rdma_fabric == "iwarp"
    assert await outcomes(client.send_cq, 1) == [(1, Wc.LOC_PROT_ERR if fails else Wc.SUCCESS)]
    assert punished(rdma_lab, Rule.READ_SINK) == fails


@on_iwarp
async def test_private_data_beyond_255_bytes(rdma_lab, strict):
    nodes = two(rdma_lab, strict)
    await connected(*nodes, private_data=bytes(255))
    with refused(strict, errno.EINVAL, Rule.PRIVATE_DATA), pytest.raises(api.CmError):
        await api.connect(nodes[1], "server", PORT, bytes(256))  # where nobody listens now
    assert punished(rdma_lab, Rule.PRIVATE_DATA) == strict


@on_iwarp
async def test_no_rule_is_blamed_where_mpa_settles_the_depths(rdma_lab, strict):
    server, client = two(rdma_lab, strict)
    with api.listen(server, PORT) as listener:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: api.connect(client, server, PORT, responder_resources=2))
            accepted = await listener.accept(initiator_depth=16)
    assert accepted.qp.attr.max_rd_atomic == 2
    assert not punished(rdma_lab, Rule.ACCEPT_DEPTHS)


@ib_fabrics
@pytest.mark.parametrize("chosen", [{}, {"initiator_depth": 16}])
async def test_an_accept_that_asks_more_than_the_client_can_give(rdma_lab, strict, chosen):
    (server,) = rdma_lab.add_nodes("server", adapter={"strict": strict})
    (client,) = rdma_lab.add_nodes("client", adapter={"max_qp_rd_atom": 4})
    fails = strict and bool(chosen)
    with api.listen(server, PORT) as listener:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: listener.accept(**chosen))
            with pytest.raises(api.CmError, match="CONNECT_ERROR") if fails else nullcontext():
                await api.connect(client, server, PORT)
            nursery.cancel_scope.cancel()
    assert punished(rdma_lab, Rule.ACCEPT_DEPTHS) == fails


async def test_destroying_a_qp_takes_its_completions_along(rdma_lab, strict):
    node, _ = two(rdma_lab, strict)
    pd, cq = node.alloc_pd(), node.create_cq()
    leaving, staying = (pd.create_qp(cq, max_recv_wr=2) for _ in range(2))
    for qp in leaving, staying:
        qp.modify(QpState.INIT), qp.modify(QpState.ERR)
    for wr_id, qp in enumerate([leaving, staying] * 2):
        qp.post_recv(RecvWR(wr_id))
    leaving.destroy()
    assert (await cq.wait()).wr_id == (1 if strict else 0)
    assert punished(rdma_lab, Rule.CQ_CLEANUP) == strict
    staying.post_recv(RecvWR(4))
    with refused(strict, errno.ENOMEM, Rule.RECEIVE_SLOTS):
        staying.post_recv(RecvWR(5))


async def test_a_failed_completion_has_no_opcode(rdma_lab, strict):
    qp, _ = await two_qps(rdma_lab, strict)
    qp.post_recv(RecvWR(7))
    qp.modify(QpState.ERR)
    wc = await qp.recv_cq.wait()
    assert (wc.wr_id, wc.status, wc.qp_num) == (7, Wc.WR_FLUSH_ERR, qp.qp_num)
    assert wc.opcode == (WcOpcode.UNDEFINED if strict else WcOpcode.RECV)
    assert punished(rdma_lab, Rule.ERROR_OPCODE) == strict
