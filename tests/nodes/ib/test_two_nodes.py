"""RC between two real nodes, connected by hand."""

import sys

import pytest
import trio

from nodes.api import Access, Opcode, RecvWR, SendWR
from nodes.api import WcStatus as Wc
from tests.support.pairs import ib_fabrics, outcomes, pair
from tests.support.scripted import ACK_TIMEOUT, FIRST_PSN, pattern

OK = Wc.SUCCESS


class Link:
    """A QP on each node, with a region each."""

    def __init__(self, a, b, size=64, skew=0, **attributes):
        self.qp, self.peer = (node.alloc_pd().create_qp(node.create_cq()) for node in (a, b))
        self.ours, self.theirs = (qp.pd.reg_mr(size, Access.ALL) for qp in (self.qp, self.peer))
        attributes = {"rq_psn": FIRST_PSN, "path_mtu": 256} | attributes
        self.qp.connect(a.create_ah(b), self.peer.qp_num, sq_psn=FIRST_PSN + skew, **attributes)
        self.peer.connect(b.create_ah(a), self.qp.qp_num, sq_psn=FIRST_PSN, **attributes)

    def post(self, opcode, length=None, **fields):
        remote = {"remote_addr": self.theirs.addr, "rkey": self.theirs.rkey}
        self.qp.post_send(SendWR(0, opcode, [self.ours.sge(0, length)], **remote | fields))

    async def statuses(self, count=1):
        return [status for _, status in await outcomes(self.qp.send_cq, count)]


@pytest.fixture
def nodes(rdma_lab):
    return rdma_lab.add_nodes("a", "b")


@ib_fabrics
@pytest.mark.parametrize(("skew", "status"), [(0, OK), (1, Wc.RETRY_EXC_ERR), (-1, OK)])
async def test_a_psn_ahead_fails_and_one_behind_succeeds_but_writes_nothing(nodes, skew, status):
    link = Link(*nodes, skew=skew)
    link.ours.view[0] = 1
    link.post(Opcode.RDMA_WRITE)
    assert (await link.statuses(), link.theirs.view[0]) == ([status], skew == 0)


@ib_fabrics
async def test_mtus_that_differ_give_an_invalid_request(nodes):
    a, b = nodes
    link = Link(a, b, 2000)
    link.qp.modify(0)
    link.qp.connect(a.create_ah(b), link.peer.qp_num, sq_psn=FIRST_PSN, path_mtu=1024)
    link.post(Opcode.RDMA_WRITE)
    assert await link.statuses() == [Wc.REM_INV_REQ_ERR]


@ib_fabrics
async def test_atomics_count_once_each_under_loss_and_duplication(rdma_lab, nodes):
    link = Link(*nodes, 8, max_rd_atomic=4, max_dest_rd_atomic=4)
    rdma_lab.fault("drop rc 15% max_per_psn=3")
    rdma_lab.fault("duplicate rc 15%")
    for _ in range(100):
        link.post(Opcode.ATOMIC_FETCH_AND_ADD, compare_add=1)
    assert await link.statuses(100) == [OK] * 100
    await trio.sleep(1)
    values = [int.from_bytes(end.view, sys.byteorder) for end in (link.ours, link.theirs)]
    assert values == [99, 100] and link.peer.counters["duplicate_requests"] > 10


@pytest.mark.parametrize("rule", [None, "drop rc.read.response nth=300,2000"])
async def test_a_read_longer_than_the_ack_timeout_needs_no_timeout(rdma_lab, nodes, rule):
    link = Link(*nodes, 3000 * 256, timeout=11, retry_cnt=1)
    if rule:
        rdma_lab.fault(rule)
    link.theirs.view[:] = data = pattern(3000 * 256)
    link.post(Opcode.RDMA_READ)
    assert (await link.statuses(), link.ours.view == data) == ([OK], True)
    assert nodes[0].time() > 4.096e-6 * 2**11 and not link.qp.counters["timeouts"]
    assert link.qp.counters["tx_packets"] == (3 if rule else 1)


async def test_qps_share_one_window_in_turn(rdma_lab, nodes):
    size, window = 2000 * 256, nodes[0].port.medium.window
    links = [Link(*nodes, size) for _ in range(3)]
    for link in links:
        link.ours.view[:] = pattern(size)
        link.post(Opcode.RDMA_WRITE)
    assert window // 2 < sum(link.qp.counters["tx_packets"] for link in links) <= window
    assert await links[0].statuses() == [OK]
    assert all(link.qp.counters["tx_packets"] > 1000 for link in links)
    for link in links[1:]:
        assert await link.statuses() == [OK]
    assert all(link.theirs.view == link.ours.view for link in links)
    assert sum(link.qp.counters["tx_packets"] for link in links) == 6000


@pytest.mark.parametrize("opcode", [Opcode.RDMA_WRITE, Opcode.RDMA_READ])
@pytest.mark.parametrize("fate", ["black hole", "no timeout", "destroyed"])
async def test_a_stuck_qp_does_not_hold_up_the_others(nodes, opcode, fate):
    stuck = Link(*nodes, 2000 * 256, timeout=0 if fate == "no timeout" else 20)
    lively = Link(*nodes, retry_cnt=0)
    stuck.peer.destroy()
    stuck.post(opcode)
    lively.post(Opcode.RDMA_WRITE)
    if fate == "destroyed":
        stuck.qp.destroy()
    assert await lively.statuses() == [OK]
    assert nodes[0].time() < (0.001 if fate == "destroyed" else ACK_TIMEOUT)


async def test_an_rnr_stall_does_not_hold_up_the_others(nodes):
    stalled, lively = Link(*nodes, 2000 * 256, min_rnr_timer=0), Link(*nodes)
    stalled.post(Opcode.SEND)
    lively.post(Opcode.RDMA_WRITE)
    assert (await lively.statuses(), nodes[0].time() < 0.001) == ([OK], True)
    stalled.peer.post_recv(RecvWR(1, [stalled.theirs.sge()]))
    assert await stalled.statuses() == [OK]
    assert nodes[0].time() == pytest.approx(0.65536, abs=1e-3)


@pytest.mark.rdma_lab(ipv6=True)
async def test_rdma_cm_and_rc_over_ipv6(rdma_lab):
    rdma_lab.fault("corrupt rc.send.middle nth=1")
    passive, active = await pair(rdma_lab, lambda c: c.post_receives(1, 20_000))
    await active.send(pattern(20_000))
    assert await passive.recv() == pattern(20_000)
    assert (passive.peer.address, active.peer.address) == ("fd00::2", "fd00::1")
    assert passive.id.node.env.counters["drop_bad_icrc"] == 1
    assert {packet.data[12:14] for packet in rdma_lab.trace.packets()} == {b"\x86\xdd"}
