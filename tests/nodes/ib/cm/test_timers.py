"""The CM's timers and retries."""

import errno
from itertools import pairwise

import pytest
import trio

from nodes.api import QpState
from tests.support.cm_states import Call, reach
from tests.support.scripted import about

TIMED_OUT = -errno.ETIMEDOUT


@pytest.mark.parametrize(
    ("state", "kind", "interval", "total", "event"),
    [
        ("REQ_SENT", "cm.req", 4.608, 73.728, "UNREACHABLE"),
        ("REP_SENT", "cm.rep", 4.096, 65.536, "UNREACHABLE"),
        ("DREQ_SENT", "cm.dreq", 4.608, 73.728, "DISCONNECTED"),
        ("DREQ_SENT passive", "cm.dreq", 4.096, 65.536, "DISCONNECTED"),
        ("SIDR_REQ_SENT", "cm.sidr-req", 4.096, 65.536, "UNREACHABLE"),
    ],
)
async def test_a_message_goes_16_times_without_backoff_and_no_rej_follows(
    rdma_lab, state, kind, interval, total, event
):
    call = await reach(rdma_lab, state)
    await call.told(event, TIMED_OUT)
    assert call.node.time() == pytest.approx(total, abs=1e-4)
    assert {heard.kinds[0] for heard in await call.peer.gets_all(100)} == {kind}
    sent = list(rdma_lab.trace.packets(kind))
    assert [b.time_ns - a.time_ns for a, b in pairwise(sent)] == [round(interval * 1e9)] * 15
    assert [b.psn - a.psn for a, b in pairwise(sent)] == [1] * 15
    assert len({packet.data[-260:-4] for packet in sent}) == 1  # the same MAD, with its TID


@pytest.mark.parametrize(
    ("settings", "total"),
    [
        ({"response_timeout": 14, "packet_lifetime": 10, "max_retries": 2}, 3 * 0.072),
        ({"response_timeout": 0, "packet_lifetime": 0, "max_retries": 0}, 0.003),
        ({"nominal_timers": True, "max_retries": 0}, 4.096e-6 * (2**20 + 2 * 2**16)),
    ],
)
async def test_the_timers_can_be_set(rdma_lab, settings, total):
    call = Call(rdma_lab, **settings)
    await call.connect()
    await call.told("UNREACHABLE", TIMED_OUT)
    assert call.node.time() == about(total)


async def test_reject_on_timeout_tells_the_peer(rdma_lab):
    call = await reach(rdma_lab, "REQ_SENT", reject_on_timeout=True, max_retries=0)
    assert (await call.peer.gets("cm.rej", reason=4)).time == about(4.608)


async def test_the_req_sets_the_passive_sides_timer_and_retries(rdma_lab):
    call = Call(rdma_lab)
    await call.be_asked(local_response_timeout=12, remote_response_timeout=25, max_cm_retries=2)
    call.id.accept()
    await call.told("UNREACHABLE", TIMED_OUT)
    assert (call.node.time(), await call.answers()) == (about(3 * 0.016), ["rep"] * 3)


@pytest.mark.parametrize(("state", "mra"), [("REQ_SENT", "MRA_REQ"), ("REP_SENT", "MRA_REP")])
async def test_the_first_mra_stretches_every_remaining_retry(rdma_lab, state, mra):
    call = await reach(rdma_lab, state)
    await call.peer.gets("cm")
    start = call.node.time()
    call.sends(mra)
    await trio.sleep(30)
    call.sends(mra, service_timeout=10)
    await call.told("UNREACHABLE", TIMED_OUT)
    times = [heard.time - start for heard in await call.peer.gets_all()]
    assert times == [about(n * (65.536 + 0.512)) for n in range(1, 15)]
    assert call.node.time() - start == pytest.approx(15 * 66.048, abs=0.01)


async def test_an_mra_does_not_stretch_the_dreq(rdma_lab):
    call = await reach(rdma_lab, "MRA_REQ_RCVD")
    call.sends("REP")
    await call.told("ESTABLISHED")
    call.id.disconnect()
    await call.told("DISCONNECTED", TIMED_OUT)
    assert call.node.time() == pytest.approx(73.728, abs=1e-3)


@pytest.mark.parametrize(
    ("state", "again", "answers"), [("MRA_REQ_SENT", "REQ", 0), ("MRA_REP_SENT", "REP", 1)]
)
async def test_an_mra_is_sent_only_for_a_duplicate_or_when_asked(rdma_lab, state, again, answers):
    call = await reach(rdma_lab, state)
    await call.peer.gets_nothing(1000)
    call.sends(again)
    await call.peer.gets("cm.mra", message=answers, service_timeout=24, local_comm_id=call.comm_id)
    call.id.defer(26)
    call.sends(again)
    for _ in range(2):
        await call.peer.gets("cm.mra", message=answers, service_timeout=26)


@pytest.mark.parametrize(
    ("lifetime", "delay", "exponent"),
    [
        (16, 0, 17),
        (16, 15, 17),
        (16, 16, 18),
        (16, 18, 19),
        (16, 19, 19),
        (18, 15, 19),
        (31, 0, 31),
    ],
)
async def test_the_ack_timeout_covers_the_path_and_the_peers_delay(
    rdma_lab, lifetime, delay, exponent
):
    call = Call(rdma_lab, packet_lifetime=lifetime)
    await call.connect()
    call.sends("REP", target_ack_delay=delay)
    await call.told("ESTABLISHED")
    assert call.id.qp.attr.timeout == exponent


@pytest.mark.parametrize(
    ("state", "message"), [("DREQ_SENT", "DREP"), ("DREQ_SENT passive", "DREQ")]
)
async def test_timewait_lasts_one_ack_timeout(rdma_lab, state, message):
    call = await reach(rdma_lab, state)
    assert call.id.qp.state == QpState.ERR
    call.sends(message)
    await call.told("DISCONNECTED")
    call.id.disconnect()
    start = call.node.time()
    await call.told("TIMEWAIT_EXIT")
    assert (call.node.time() - start, call.state) == (about(0.512), "IDLE")


async def test_timewait_after_a_rej_ends_in_silence(rdma_lab):
    call = await reach(rdma_lab, "ESTABLISHED")
    call.sends("REJ")
    assert (await call.events(10), call.state) == ([("REJECTED", 28)], "IDLE")
    assert call.id.qp.state == QpState.ERR
