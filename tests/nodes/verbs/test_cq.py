"""Which completions notify."""

import trio

from nodes.api import QpState, WcStatus
from tests.support.scripted import Rig


async def test_an_error_wakes_a_cq_that_is_armed_for_solicited_messages(rdma_lab):
    rig = Rig(rdma_lab)
    rig.post_recv()
    rig.recv_cq.req_notify(solicited_only=True)
    rig.qp.modify(QpState.ERR)
    with trio.fail_after(1):
        await rig.recv_cq.get_event()
    assert await rig.received() == [(1, WcStatus.WR_FLUSH_ERR)]
