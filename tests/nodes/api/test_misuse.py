"""A caller's mistake raises libibverbs' errno, says what to do, and changes nothing."""

import errno

import pytest

from nodes import api
from nodes.api import Access, Opcode, QpState, QpType, RecvWR, SendFlags, SendWR, Sge
from tests.support.pairs import every_fabric, fails_with, leaks, pair, routed_id

pytestmark = every_fabric


@pytest.fixture
def node(rdma_lab):
    return rdma_lab.add_nodes("node")[0]


@pytest.mark.parametrize(
    ("buffer", "options", "number", "text"),
    [
        (b"frozen", {}, errno.EFAULT, "read-only"),
        ("text", {}, errno.EINVAL, "cannot register this str"),
        (1 << 70, {}, errno.ENOMEM, "no room"),
        (-1, {}, errno.EINVAL, "cannot register"),
        (memoryview(bytearray(8))[::2], {}, errno.EINVAL, "contiguous"),
        (8, {"access": Access.REMOTE_WRITE}, errno.EINVAL, "need LOCAL_WRITE"),
        (8, {"addr": 2**64 - 4}, errno.EINVAL, "addr must be"),
        (8, {"rkey": 2**32}, errno.EINVAL, "rkey must be"),
    ],
)
async def test_a_bad_registration(node, buffer, options, number, text):
    with node.alloc_pd() as pd, fails_with(number, text):
        pd.reg_mr(buffer, **options)
    assert not leaks(node)


async def test_a_chosen_number_or_key_must_be_free(node):
    pd, cq = node.alloc_pd(), node.create_cq()
    assert (pd.create_qp(cq, qp_num=0x11).qp_num, pd.create_qp(cq).qp_num) == (0x11, 0x12)
    with fails_with(errno.EEXIST):
        pd.create_qp(cq, qp_num=0x12)
    with fails_with(errno.EINVAL):
        pd.create_qp(cq, qp_num=1)
    with fails_with(errno.EEXIST):
        pd.reg_mr(8, rkey=pd.reg_mr(8).rkey)


async def test_what_is_in_use_cannot_be_destroyed(node):
    pd, cq = node.alloc_pd(), node.create_cq()
    srq = pd.create_srq()
    qp = pd.create_qp(cq, srq=srq)
    for resource in pd, cq, srq:
        with fails_with(errno.EBUSY):
            resource.destroy()
    for resource in (qp, srq, cq, pd) * 2:
        resource.destroy()
    assert not leaks(node)
    for use in lambda: qp.post_recv(RecvWR(1)), lambda: srq.post_recv(RecvWR(1)), pd.create_srq:
        with fails_with(errno.EINVAL):
            use()


@pytest.mark.parametrize(
    ("state", "attributes", "text"),
    [
        (QpState.RTS, {}, "cannot go from INIT to RTS"),
        (QpState.RTR, {}, "needs ah"),
        (QpState.RTR, {"path_mtu": 1500}, "path_mtu must be one of"),
        (QpState.RTR, {"path_mtu": 1024.0}, "path_mtu must be one of"),
        (QpState.RTR, {"rq_psn": 1 << 24}, "rq_psn must be"),
        (QpState.RTR, {"sq_psn": 0}, "sq_psn cannot be set"),
        (QpState.RTR, {"rq_pns": 0}, "rq_psn"),
        (QpState.ERR, {"qkey": 1}, "qkey cannot be set"),
    ],
)
async def test_a_bad_state_change(node, state, attributes, text):
    qp = node.alloc_pd().create_qp(node.create_cq())
    qp.modify(QpState.INIT)
    if text == "needs ah" and node.fabric == "iwarp":  # librdmacm takes a QP to RTR with no peer
        qp.modify(state)
        with fails_with(errno.EINVAL, "connect with rdma_cm"):
            qp.modify(QpState.RTS)
        return
    with fails_with(errno.EINVAL, text):
        qp.modify(state, **attributes)
    assert qp.state == QpState.INIT


async def test_a_qp_in_reset_cannot_be_put_in_error(node):
    """As in Linux's qp_state_table, where every other state can."""
    qp = node.alloc_pd().create_qp(node.create_cq())
    with fails_with(errno.EINVAL, "from RESET to ERR"):
        qp.modify(QpState.ERR)
    for state in QpState.RESET, QpState.INIT, QpState.ERR, QpState.ERR, QpState.RESET:
        qp.modify(state)
        assert qp.state == state


@pytest.mark.parametrize(
    ("mistake", "text"),
    [({"timeout": 99}, "timeout"), ({"rq_psn": -1}, "rq_psn"), ({"dest_qp_num": None}, "dest_qp")],
)
async def test_a_mistake_in_connecting_by_hand_leaves_the_qp_in_reset(node, mistake, text):
    qp = node.alloc_pd().create_qp(node.create_cq())
    refusal = (errno.EOPNOTSUPP,) if node.fabric == "iwarp" else (errno.EINVAL, text)
    with fails_with(*refusal):
        qp.connect(node.create_ah(node), **{"dest_qp_num": 0x99} | mistake)
    assert qp.state == QpState.RESET


async def test_a_value_of_the_wrong_kind_is_refused_by_the_call_that_gave_it(rdma_lab):
    passive, active = await pair(rdma_lab, lambda connection: connection.post_receives(1))
    qp, region = active.qp, active.register(8)
    for entries in [bytearray(8)], region.sge(), [region.sge(0, 8 / 2)]:
        with fails_with(errno.EINVAL, "list of Sge"):
            qp.post_recv(RecvWR(1, entries))
        with fails_with(errno.EINVAL, "list of Sge"):
            qp.post_send(SendWR(1, Opcode.SEND, entries))
    for call, text in [
        (lambda: qp.post_send(RecvWR(1)), "give a SendWR"),
        (lambda: qp.post_recv(RecvWR(1, [Sge(0, -1, 0)])), "negative"),
        (lambda: qp.modify(7), "not a member of QpState"),
        (lambda: qp.pd.create_qp(qp.send_cq, qp_type=9), "RC, UC, UD"),
        (lambda: qp.pd.create_qp(None), "must be CQs"),
        (lambda: passive.id.reject(8), "must be bytes"),
        (lambda: api.listen(active.id.node, backlog="8"), "backlog"),
    ]:
        with fails_with(errno.EINVAL, text):
            call()
    for waiting, text in [
        (active.send(5), "not int"),  # which bytes() would take for five zeros
        (active.write("text", 0, 0), "not str"),
        (active.read(-1, 0, 0), "length"),
        (api.connect(active.id.node, "server", 1, retry_cnt=3), "retry_count"),
    ]:
        with fails_with(errno.EINVAL, text):
            await waiting
    await active.send(region.view[:2])
    assert await passive.recv() == bytes(2)


async def test_a_setting_assigned_out_of_range_is_refused_before_it_is_used(node):
    listening, (connecting, _) = api.CmId(node, print), await routed_id(node, node)
    for cm_id, call in (listening, listening.listen), (connecting, connecting.connect):
        cm_id.settings.max_retries = 16
        with fails_with(errno.EINVAL, "<= 15.*max_retries"):
            call()


async def test_posting_too_early_or_too_much(node):
    qp = node.alloc_pd().create_qp(node.create_cq(), max_recv_wr=1, max_recv_sge=1)
    with fails_with(errno.EINVAL, "while in RESET"):
        qp.post_recv(RecvWR(1))
    qp.modify(QpState.INIT)
    with fails_with(errno.EINVAL, "cannot send while in INIT"):
        qp.post_send(SendWR(1, Opcode.SEND))
    with fails_with(errno.EINVAL, "2 entries"):
        qp.post_recv(RecvWR(1, [qp.pd.reg_mr(1).sge()] * 2))
    qp.post_recv(RecvWR(1))
    with fails_with(errno.ENOMEM, "full at 1"):
        qp.post_recv(RecvWR(2))
    qp.modify(QpState.RESET)
    assert not qp.recv_cq.poll_nowait()  # a reset discards without completions


async def test_a_bad_send_request_leaves_the_qp_working(rdma_lab):
    def prepare(connection):
        connection.create_qp(max_send_wr=2, max_send_sge=1, max_inline_data=4)

    passive, active = await pair(rdma_lab, prepare)
    ours, theirs = active.register(5), passive.register(5, Access.ALL)
    for wr, text in [
        (SendWR(0, Opcode.SEND, [ours.sge()] * 2), "max_send_sge"),
        (SendWR(0, Opcode.SEND, [ours.sge()], SendFlags.INLINE), "max_inline_data"),
        (SendWR(0, Opcode.RDMA_READ, flags=SendFlags.INLINE), "can be inline"),
        (SendWR(0, Opcode.RDMA_WRITE, rkey=-1), "negative or too large"),
        (SendWR(0, Opcode.RDMA_WRITE, remote_addr=1 << 64), "negative or too large"),
        (SendWR(0, 99), "not an Opcode"),
    ]:
        with fails_with(errno.EINVAL, text):
            active.qp.post_send(wr)
    read = SendWR(1, Opcode.RDMA_READ, [ours.sge()], remote_addr=theirs.addr, rkey=theirs.rkey)
    active.qp.post_send(read)
    active.qp.post_send(read)
    with fails_with(errno.ENOMEM, "full at 2"):
        active.qp.post_send(read)
    (await active.qp.send_cq.wait()).check()
    active.qp.post_send(read)


async def test_iwarp_has_only_rc_and_only_through_rdma_cm(node):
    pd, cq = node.alloc_pd(), node.create_cq()
    for attempt in [
        lambda: pd.create_qp(cq, qp_type=QpType.UD),
        lambda: pd.create_qp(cq, qp_type=QpType.UC),
        lambda: pd.create_qp(cq).connect(node.create_ah(node), 0x99),
    ]:
        if node.fabric == "iwarp":
            with fails_with(errno.EOPNOTSUPP):
                attempt()
        else:
            attempt()
    states = [qp.state for qp in node.device.qps.values()]
    assert (QpState.RTS in states) == (node.fabric != "iwarp")
