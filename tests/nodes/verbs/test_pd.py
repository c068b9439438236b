"""Which protection domain vouches for a key, and with what rights."""

import errno

from nodes.api import Access, RecvWR, WcStatus
from tests.support.pairs import fails_with
from tests.support.scripted import FIRST_PSN, PEER_QPN, Rig, request
from wire.ib.opcodes import Op
from wire.layers.transport import IETH


async def test_a_peer_cannot_invalidate_a_key_of_another_pd(rdma_lab):
    rig = Rig(rdma_lab)
    other = rig.node.alloc_pd().reg_mr(8, Access.ALL, invalidatable=True)
    rig.post_recv()
    rig.peer.sends(request(Op.SEND_ONLY_INV, 0, IETH(rkey=other.rkey)))
    assert await rig.received() == [(1, WcStatus.MW_BIND_ERR)]
    assert other.valid


async def test_an_srqs_receives_are_checked_against_its_own_pd(rdma_lab):
    rig = Rig(rdma_lab)
    srq = rig.node.alloc_pd().create_srq()
    qp = rig.pd.create_qp(rig.send_cq, rig.recv_cq, srq=srq)
    qp.connect(rig.node.create_ah("peer"), PEER_QPN, rq_psn=FIRST_PSN)
    for wr_id, region in enumerate([srq.pd.reg_mr(8), rig.region]):
        srq.post_recv(RecvWR(wr_id, [region.sge()]))
        rig.peer.sends(request(Op.SEND_ONLY, wr_id, b"data", dqpn=qp.qp_num))
    assert await rig.received() == [(0, WcStatus.SUCCESS), (1, WcStatus.LOC_PROT_ERR)]


async def test_a_region_is_registered_again_with_other_rights_or_in_another_pd(rdma_lab):
    rig = Rig(rdma_lab)
    first = rig.node.alloc_pd()
    rig.region = first.reg_mr(8, Access.NONE)
    with fails_with(errno.EINVAL, "LOCAL_WRITE"):
        rig.region.rereg(pd=rig.pd, access=Access.REMOTE_WRITE)
    assert rig.region.pd is first
    rig.region.rereg(pd=rig.pd, access=Access.ALL)
    first.destroy()
    rig.peer.sends(request(Op.WRITE_ONLY, 0, rig.reth(4), b"data"))
    await rig.peer.gets("rc.ack")
    rig.region.rereg(access=Access.LOCAL_WRITE)
    rig.peer.sends(request(Op.WRITE_ONLY, 1, rig.reth(4), b"more"))
    await rig.peer.gets("rc.nak.access")
    assert rig.region.view[:4] == b"data"


async def test_optional_access_flags_are_taken_and_unknown_ones_are_not(rdma_lab):
    rig = Rig(rdma_lab, access=Access.ALL | Access.RELAXED_ORDERING)
    rig.region = rig.pd.reg_mr(
        8, Access.ALL | Access.RELAXED_ORDERING | Access.ZERO_BASED | 1 << 29
    )
    rig.peer.sends(request(Op.WRITE_ONLY, 0, rig.reth(4, at=4), b"data"))
    await rig.peer.gets("rc.ack")
    assert (rig.region.addr, rig.region.view[4:]) == (0, b"data")
    for flag, number in (1 << 30, errno.EINVAL), (1 << 10, errno.EINVAL), (64, errno.EOPNOTSUPP):
        with fails_with(number):
            rig.pd.reg_mr(8, flag)
