"""Memory windows. The rules of a bind are those of Linux's rxe_mw.c, apart from stale tags."""

import errno

import pytest
import trio

from nodes.api import Access, MwBind, MwType, Opcode, QpType, RecvWR, SendWR, Sge, WcOpcode
from nodes.api import WcStatus as Wc
from tests.support.pairs import completions, every_fabric, fails_with, outcomes, pair
from tests.support.scripted import FIRST_PSN, MTU, PEER_QPN, Rig, request
from wire.ib.opcodes import UC, Op
from wire.layers.transport import IETH, RETH

BINDABLE = Access.LOCAL_WRITE | Access.MW_BIND
WRITE = Access.REMOTE_WRITE
either_type = pytest.mark.parametrize("mw_type", MwType)


async def bound(lab, mw_type=MwType.TYPE_2, access=WRITE, qp_type=QpType.RC):
    """A rig with a window on bytes 100 to 1100 of a region that has no remote rights."""
    rig = Rig(lab, qp_type)
    rig.region = rig.pd.reg_mr(2000, BINDABLE)
    rig.window = rig.pd.alloc_mw(mw_type)
    rig.qp.bind_mw(rig.window, rig.region.sge(100, 1000), access)
    assert await rig.sent() == [(0, Wc.SUCCESS)]
    return rig


def write(rig, at, index=0, rkey=None, opcode=Op.WRITE_ONLY, **fields):
    reth = RETH(va=rig.region.addr + at, rkey=rkey or rig.window.rkey, length=4)
    rig.peer.sends(request(opcode, index, reth, b"data", **fields))


@every_fabric
@either_type
async def test_a_bind_and_the_send_that_tells_of_it_are_posted_together(rdma_lab, mw_type):
    server, client = (end.qp for end in await pair(rdma_lab))
    region, ours = server.pd.reg_mr(30_000, BINDABLE), client.pd.reg_mr(bytearray(b"x" * 20_000))
    window = server.pd.alloc_mw(mw_type)
    first = window.rkey
    client.post_recv(RecvWR(0))
    rkey = server.bind_mw(window, region.sge(5, 20_000), WRITE | Access.REMOTE_READ, wr_id=1)
    server.post_send(SendWR(2, Opcode.SEND))
    await outcomes(client.recv_cq, 1)
    for opcode in Opcode.RDMA_WRITE, Opcode.RDMA_READ:
        client.post_send(SendWR(3, opcode, [ours.sge()], remote_addr=region.addr + 5, rkey=rkey))
    assert await outcomes(client.send_cq, 2) == [(3, Wc.SUCCESS)] * 2
    assert bytes(region.view) == bytes(5) + b"x" * 20_000 + bytes(9995)
    assert rkey == window.rkey == first & ~0xFF | (first + 1) & 0xFF
    assert (await completions(server.send_cq, 1))[0].opcode == WcOpcode.BIND_MW


@either_type
@pytest.mark.parametrize(
    ("at", "answer"), [(1096, "rc.ack"), (1097, "rc.nak.access"), (99, "rc.nak.access")]
)
async def test_a_window_ends_where_its_range_does(rdma_lab, mw_type, at, answer):
    rig = await bound(rdma_lab, mw_type)
    write(rig, at)
    await rig.peer.gets(answer)
    assert any(rig.region.view) == (answer == "rc.ack")


async def test_a_window_grants_only_its_own_rights_and_is_no_lkey(rdma_lab):
    rig = await bound(rdma_lab, access=Access.REMOTE_READ)
    rig.qp.post_send(SendWR(1, Opcode.SEND, [Sge(rig.region.addr + 100, 4, rig.window.rkey)]))
    assert await rig.sent() == [(1, Wc.LOC_PROT_ERR)]
    rig.qp.modify(0)
    rig.qp.connect(rig.node.create_ah("peer"), PEER_QPN, rq_psn=FIRST_PSN)
    write(rig, 100)
    await rig.peer.gets("rc.nak.access")


async def test_a_zero_based_window_counts_from_its_own_start(rdma_lab):
    rig = await bound(rdma_lab, access=WRITE | Access.ZERO_BASED)
    write(rig, 8 - rig.region.addr)
    await rig.peer.gets("rc.ack")
    assert rig.region.view[108:112] == b"data"


async def test_a_window_serves_uc_too(rdma_lab):
    rig = await bound(rdma_lab, qp_type=QpType.UC)
    write(rig, 100, opcode=UC | Op.WRITE_ONLY)
    await trio.sleep(0.001)
    rig.qp.post_send(SendWR(1, Opcode.LOCAL_INV, invalidate_rkey=rig.window.rkey))
    write(rig, 104, 1, opcode=UC | Op.WRITE_ONLY)
    assert await rig.sent() == [(1, Wc.SUCCESS)]
    assert rig.region.view[100:108] == b"data" + bytes(4)


@pytest.mark.parametrize(("mw_type", "answer"), [(1, "rc.ack"), (2, "rc.nak.access")])
async def test_only_type_1_serves_the_pds_other_qps(rdma_lab, mw_type, answer):
    rig = await bound(rdma_lab, mw_type)
    other = rig.pd.create_qp(rig.send_cq)
    other.connect(rig.node.create_ah("peer"), PEER_QPN, rq_psn=FIRST_PSN)
    write(rig, 100, dqpn=other.qp_num)
    await rig.peer.gets(answer)


@pytest.mark.parametrize("how", ["local", "remote", "destroy", "rebind", "unbind"])
async def test_a_key_that_was_taken_back_is_refused(rdma_lab, how):
    rig = await bound(rdma_lab, MwType.TYPE_1 if "bind" in how else MwType.TYPE_2)
    rkey, index = rig.window.rkey, 0
    if how == "local":
        rig.qp.post_send(SendWR(1, Opcode.LOCAL_INV, invalidate_rkey=rkey))
    elif how == "remote":
        rig.post_recv()
        rig.peer.sends(request(Op.SEND_ONLY_INV, 0, IETH(rkey=rkey)))
        await rig.peer.gets("rc.ack")
        assert (await rig.recv_cq.wait()).invalidated_rkey == rkey
        index = 1
    elif how == "destroy":
        rig.window.destroy()
    else:
        rig.qp.bind_mw(rig.window, rig.region.sge(100, 1000 if how == "rebind" else 0), WRITE)
    assert all(status == Wc.SUCCESS for _, status in await rig.sent())
    write(rig, 100, index, rkey)
    await rig.peer.gets("rc.nak.access")
    assert rig.window.bound == (how == "rebind")


async def test_a_write_under_way_stops_when_its_window_goes(rdma_lab):
    rig = await bound(rdma_lab)
    reth = RETH(va=rig.region.addr + 100, rkey=rig.window.rkey, length=MTU + 4)
    rig.peer.sends(request(Op.WRITE_FIRST, 0, reth, bytes(MTU)))
    await rig.peer.gets("rc.ack")
    rig.window.destroy()
    rig.peer.sends(request(Op.WRITE_LAST, 1, b"late"))
    await rig.peer.gets("rc.nak.access")
    assert not any(rig.region.view)


async def test_type_1_cannot_be_invalidated(rdma_lab):
    rig = await bound(rdma_lab, MwType.TYPE_1)
    rig.qp.post_send(SendWR(1, Opcode.LOCAL_INV, invalidate_rkey=rig.window.rkey))
    assert await rig.sent() == [(1, Wc.MW_BIND_ERR)]


async def test_type_2_is_bound_again_only_once_invalidated(rdma_lab):
    rig = await bound(rdma_lab)
    rig.qp.post_send(SendWR(1, Opcode.LOCAL_INV, invalidate_rkey=rig.window.rkey))
    by_key = MwBind(rig.window.rkey, rig.region.sge(), WRITE)
    rig.qp.post_send(SendWR(2, Opcode.BIND_MW, rkey=0x42, bind=by_key))
    rig.qp.bind_mw(rig.window, rig.region.sge(), WRITE, wr_id=3)
    assert await rig.sent() == [(1, Wc.SUCCESS), (2, Wc.SUCCESS), (3, Wc.MW_BIND_ERR)]
    assert rig.window.rkey == by_key.window & ~0xFF | 0x42


@pytest.mark.parametrize(("change", "status"), [(0x80, Wc.SUCCESS), (0x8000, Wc.MW_BIND_ERR)])
async def test_a_bind_finds_its_window_by_the_index_alone(rdma_lab, change, status):
    rig = await bound(rdma_lab)
    rig.qp.post_send(SendWR(1, Opcode.LOCAL_INV, invalidate_rkey=rig.window.rkey))
    stale = MwBind(rig.window.rkey ^ change, rig.region.sge(), WRITE)
    rig.qp.post_send(SendWR(2, Opcode.BIND_MW, rkey=0x42, bind=stale))
    assert await rig.sent() == [(1, Wc.SUCCESS), (2, status)]


BAD_BINDS = {
    "lacks MW_BIND": {"rights": Access.ALL},
    "lacks LOCAL_WRITE": {"rights": Access.MW_BIND},
    "is ZERO_BASED": {"rights": BINDABLE | Access.ZERO_BASED},
    "outside": {"length": 65},
    "to no bytes": {"length": 0},
    "cannot be ZERO_BASED": {"type": 1, "access": Access.ZERO_BASED},
    "unknown flags": {"access": 1 << 12},
    "another PD": {"foreign": "window"},
    "no region of the PD": {"foreign": "region"},
}


@pytest.mark.parametrize("why", BAD_BINDS)
async def test_a_bad_bind_completes_in_error(rdma_lab, why):
    rig, case = Rig(rdma_lab), BAD_BINDS[why]
    pds = {"window": rig.pd, "region": rig.pd, case.get("foreign"): rig.node.alloc_pd()}
    region = pds["region"].reg_mr(64, case.get("rights", BINDABLE))
    window = pds["window"].alloc_mw(case.get("type", 2))
    sge = Sge(region.addr, case.get("length", 64), region.lkey)
    rig.qp.bind_mw(window, sge, case.get("access", WRITE))
    assert (await rig.sent(), window.bound) == ([(0, Wc.MW_BIND_ERR)], False)
    assert why in rdma_lab.trace.events("qp-state")[-1]["why"]


async def test_a_region_stays_while_a_window_is_bound_to_it(rdma_lab):
    rig = await bound(rdma_lab)
    with fails_with(errno.EBUSY, "a window is bound"):
        rig.region.destroy()
    with fails_with(errno.EBUSY, "a window is bound"):
        rig.region.rereg(access=Access.NONE)
    with fails_with(errno.EEXIST):
        rig.pd.reg_mr(8, rkey=rig.window.rkey ^ 0x80)
    assert repr(rig.window) in rig.node.device.leaks()
    with rig.pd:
        rig.qp.bind_mw(rig.pd.alloc_mw(), rig.pd.reg_mr(8, BINDABLE).sge(), WRITE)
    assert rig.node.device.leaks() == ["CQ 1", "CQ 2"]
