"""The RC responder against a scripted requester."""

import sys

import pytest

from nodes.api import Access, QpState, RecvWR, Sge
from nodes.api import WcStatus as Wc
from tests.support.scripted import (
    FIRST_PSN,
    MTU,
    PEER_QPN,
    Rig,
    drops,
    packet,
    pattern,
    psn,
    request,
)
from wire.ib.opcodes import Op
from wire.layers.transport import IETH, RETH, AtomicETH, ImmDt

OK, FLUSHED = Wc.SUCCESS, Wc.WR_FLUSH_ERR
FULL = pattern(MTU)
LONG = 1000  # packets: a READ too long to be answered at once


def add(rig, index, amount=1, at=0):
    operands = AtomicETH(va=rig.region.addr + at, rkey=rig.region.rkey, swap_add=amount)
    return request(Op.FETCH_ADD, index, operands)


def read(rig, index, length, at=0):
    return request(Op.READ_REQUEST, index, rig.reth(length, at))


def write(rig, index, data, at=0):
    return request(Op.WRITE_ONLY, index, rig.reth(len(data), at), data)


async def test_acks_come_when_asked_for_and_count_messages(rdma_lab):
    rig = Rig(rdma_lab)
    rig.post_recv()
    rig.peer.sends(packet(Op.SEND_FIRST, 0, FULL))
    await rig.peer.gets_nothing()
    rig.peer.sends(request(Op.SEND_MIDDLE, 1, FULL), request(Op.SEND_LAST, 2, b"end"))
    await rig.peer.gets("rc.ack", dqpn=PEER_QPN, psn=0xFFFFFF, msn=0, syndrome=0x1F)
    await rig.peer.gets("rc.ack", psn=0, msn=1)
    assert (await rig.recv_cq.wait()).byte_len == 2 * MTU + 3
    assert rig.memory[: 2 * MTU + 4] == 2 * FULL + b"end\0"


async def test_one_ack_covers_a_burst(rdma_lab):
    rig = Rig(rdma_lab)
    rig.peer.sends_batch([write(rig, index, b"data", 4 * index) for index in range(5)])
    await rig.peer.gets("rc.ack", psn=psn(4), msn=5)
    await rig.peer.gets_nothing()
    assert rig.memory[:21] == b"data" * 5 + b"\0"


async def test_a_gap_gets_one_nak_and_then_silence_until_it_is_filled(rdma_lab):
    rig = Rig(rdma_lab)
    for expected in 0, 1:
        rig.peer.sends(*[write(rig, expected + ahead, b"late", 8) for ahead in (1, 2, 1, 0x7FFFFF)])
        await rig.peer.gets("rc.nak.sequence", psn=psn(expected))
        await rig.peer.gets_nothing(1)
        rig.peer.sends(write(rig, expected, b"next"))
        await rig.peer.gets("rc.ack", psn=psn(expected))
    assert rig.memory[:12] == b"next" + bytes(8)


async def test_a_gap_inside_a_batch_of_middles(rdma_lab):
    rig = Rig(rdma_lab)
    middles = [packet(Op.WRITE_MIDDLE, index, bytes([index]) * MTU) for index in range(7)]
    rig.peer.sends(packet(Op.WRITE_FIRST, 0, rig.reth(8 * MTU), bytes(MTU)))
    rig.peer.sends_batch(middles[1:3] + middles[4:])
    await rig.peer.gets("rc.nak.sequence", psn=psn(3))
    assert not any(rig.memory[3 * MTU :])
    rig.peer.sends_batch([*middles[2:], request(Op.WRITE_LAST, 7, b"\7" * MTU)])
    await rig.peer.gets("rc.ack", psn=psn(7))
    assert rig.memory[: 8 * MTU] == b"".join(bytes([index]) * MTU for index in range(8))


async def test_duplicates_are_acknowledged_with_the_newest_psn_and_not_carried_out(rdma_lab):
    rig = Rig(rdma_lab)
    rig.post_recv(1, 4)
    rig.post_recv(2, 4)
    rig.peer.sends(request(Op.SEND_ONLY, 0, b"once"), write(rig, 1, b"once", 4))
    await rig.peer.gets_all()
    half_a_turn_behind = 2 - 0x800000
    for index in 0, 1, half_a_turn_behind:
        rig.peer.sends(request(Op.SEND_ONLY, index, b"more"), write(rig, index, b"more", 4))
        for _ in range(2):
            await rig.peer.gets("rc.ack", psn=psn(1), msn=2)
    assert (await rig.received(), rig.memory[:8]) == ([(1, OK)], b"onceonce")


@pytest.mark.parametrize("code", [0, 12, 31])
async def test_no_receive_gets_an_rnr_nak_with_the_qps_timer(rdma_lab, code):
    rig = Rig(rdma_lab, min_rnr_timer=code)
    message = packet(Op.SEND_FIRST, 0, FULL), request(Op.SEND_LAST, 1, b"end")
    for _ in range(2):
        rig.peer.sends(*message)
        await rig.peer.gets("rc.nak.rnr", psn=psn(0), syndrome=0x20 | code)
        await rig.peer.gets_nothing()  # no sequence NAK for the packet behind it
    rig.post_recv()
    rig.peer.sends(*message)
    await rig.peer.gets("rc.ack", psn=psn(1))
    assert await rig.received() == [(1, OK)]


async def test_a_write_with_immediate_needs_a_receive_only_at_its_last_packet(rdma_lab):
    rig = Rig(rdma_lab)
    last = request(Op.WRITE_LAST_IMM, 1, ImmDt(imm_data=7), b"end")
    rig.peer.sends(packet(Op.WRITE_FIRST, 0, rig.reth(MTU + 3), FULL), last)
    await rig.peer.gets("rc.nak.rnr", psn=psn(1))
    rig.qp.post_recv(RecvWR(1))
    rig.peer.sends(last)
    await rig.peer.gets("rc.ack", psn=psn(1))
    wc = await rig.recv_cq.wait()
    assert (wc.imm_data, wc.byte_len, rig.memory[: MTU + 3]) == (7, MTU + 3, FULL + b"end")


def first(rig, length=3 * MTU):
    return packet(Op.WRITE_FIRST, 0, rig.reth(length), bytes(MTU))


SEND_FIRST = packet(Op.SEND_FIRST, 0, bytes(MTU))
# The packets, of which the last is refused, and how a receive that is under way completes
INVALID_REQUESTS = {
    "middle with no first": (lambda rig: [packet(Op.SEND_MIDDLE, 0, FULL)], None),
    "last with no first": (lambda rig: [packet(Op.WRITE_LAST, 0, FULL)], None),
    "first twice": (lambda rig: [SEND_FIRST, packet(Op.SEND_FIRST, 1, FULL)], 9),
    "write inside send": (lambda rig: [SEND_FIRST, packet(Op.WRITE_MIDDLE, 1, FULL)], 9),
    "read inside send": (lambda rig: [SEND_FIRST, read(rig, 1, 8)], 9),
    "atomic inside write": (lambda rig: [first(rig), add(rig, 1)], None),
    "send inside write": (lambda rig: [first(rig), packet(Op.SEND_LAST, 1, FULL)], None),
    "short first": (lambda rig: [packet(Op.SEND_FIRST, 0, FULL[4:])], None),
    "padded middle": (lambda rig: [first(rig), packet(Op.WRITE_MIDDLE, 1, FULL[1:])], None),
    "over the mtu": (lambda rig: [write(rig, 0, FULL + b"more")], None),
    "send over the buffer": (
        lambda rig: [SEND_FIRST, packet(Op.SEND_LAST, 1, FULL)],
        Wc.LOC_LEN_ERR,
    ),
    "write over its length": (lambda rig: [packet(Op.WRITE_ONLY, 0, rig.reth(4), FULL)], None),
    "write under its length": (lambda rig: [packet(Op.WRITE_ONLY, 0, rig.reth(9), b"four")], None),
    "data with length zero": (lambda rig: [packet(Op.WRITE_ONLY, 0, RETH(), FULL)], None),
    "first that is all": (lambda rig: [packet(Op.WRITE_FIRST, 0, rig.reth(MTU), FULL)], None),
    "early last": (lambda rig: [first(rig), packet(Op.WRITE_LAST, 1, FULL)], None),
    "read with data": (lambda rig: [read(rig, 0, 8) / FULL], None),
    "read over 2 GiB": (lambda rig: [read(rig, 0, 2**31 + 1)], None),
    "atomic with data": (lambda rig: [add(rig, 0) / FULL], None),
    "misaligned atomic": (lambda rig: [add(rig, 0, at=4)], None),
}


@pytest.mark.parametrize("case", INVALID_REQUESTS)
async def test_an_invalid_request_gets_nak_1(rdma_lab, case):
    rig, (script, status) = Rig(rdma_lab), INVALID_REQUESTS[case]
    rig.post_recv(1, 2 * MTU - 1)
    rig.post_recv(2)
    rig.peer.sends(*(packets := script(rig)))
    await rig.peer.gets("rc.nak.invalid-request", psn=packets[-1].psn, syndrome=0x61)
    assert await rig.received() == [(1, status or FLUSHED), (2, FLUSHED)]
    assert rig.async_events() == ([] if status else ["QP_REQ_ERR"])
    assert rig.qp.state == QpState.ERR and not any(rig.memory)
    rig.peer.sends(*packets)
    await rig.peer.gets_nothing()


async def test_a_key_that_cannot_be_invalidated_gets_no_nak(rdma_lab):
    rig = Rig(rdma_lab)
    rig.post_recv(1, 0)
    rig.post_recv(2)
    rig.peer.sends(request(Op.SEND_ONLY, 0), request(Op.SEND_ONLY_INV, 1, IETH(rkey=1), FULL))
    await rig.peer.gets("rc.ack", psn=psn(0))
    await rig.peer.gets_nothing()
    assert await rig.received() == [(1, OK), (2, Wc.MW_BIND_ERR)]
    assert rig.qp.state == QpState.ERR and not any(rig.memory)


OPERATIONS = {
    Access.REMOTE_WRITE: lambda rig: write(rig, 0, b"data"),
    Access.REMOTE_READ: lambda rig: read(rig, 0, 4),
    Access.REMOTE_ATOMIC: lambda rig: add(rig, 0),
}


@pytest.mark.parametrize("right", OPERATIONS, ids=lambda right: right.name)
@pytest.mark.parametrize(
    ("lacking", "syndrome", "event"), [("qp", 0x61, "QP_REQ_ERR"), ("mr", 0x62, "QP_ACCESS_ERR")]
)
async def test_a_right_that_the_qp_lacks_is_nak_1_and_one_that_the_region_lacks_nak_2(
    rdma_lab, right, lacking, syndrome, event
):
    rig = Rig(rdma_lab, access=Access.ALL & ~(right if lacking == "qp" else 0))
    if lacking == "mr":
        rig.region = rig.pd.reg_mr(rig.memory, Access.ALL & ~right)
    rig.peer.sends(OPERATIONS[right](rig))
    await rig.peer.gets("rc.nak", syndrome=syndrome)
    assert rig.async_events() == [event] and not any(rig.memory)


async def test_a_write_that_would_end_outside_is_refused_at_its_first_packet(rdma_lab):
    rig = Rig(rdma_lab)
    rig.peer.sends(packet(Op.WRITE_FIRST, 0, rig.reth(len(rig.memory) + 1), FULL))
    await rig.peer.gets("rc.nak.access", psn=psn(0))
    assert not any(rig.memory)


async def test_a_batch_of_middles_cannot_run_past_the_write(rdma_lab):
    rig = Rig(rdma_lab)
    rig.peer.sends(first(rig))
    rig.peer.sends_batch([packet(Op.WRITE_MIDDLE, index, FULL) for index in range(1, 6)])
    await rig.peer.gets("rc.nak.invalid-request", psn=psn(2))
    assert not any(rig.memory[2 * MTU :])


async def test_a_region_deregistered_in_mid_write_takes_no_more(rdma_lab):
    rig = Rig(rdma_lab)
    rig.peer.sends(first(rig, 4 * MTU))
    await rig.peer.gets_nothing()
    rig.region.destroy()
    rig.peer.sends_batch([packet(Op.WRITE_MIDDLE, index, FULL) for index in (1, 2)])
    await rig.peer.gets("rc.nak.access", psn=psn(1))
    assert not any(rig.memory)


async def test_a_faulty_receive_gets_nak_3(rdma_lab):
    rig = Rig(rdma_lab)
    rig.qp.post_recv(RecvWR(1, [Sge(rig.region.addr, 8, 0xBAD)]))
    rig.peer.sends(request(Op.SEND_ONLY, 0, b"data"))
    await rig.peer.gets("rc.nak.operational", syndrome=0x63)
    assert await rig.received() == [(1, Wc.LOC_PROT_ERR)]


@pytest.mark.parametrize("mtu", [256, 512, 1024, 2048, 4096])
async def test_read_responses_take_consecutive_psns(rdma_lab, mtu):
    rig = Rig(rdma_lab, size=3 * mtu, path_mtu=mtu)
    rig.memory[:] = data = pattern(3 * mtu)
    rig.peer.sends(read(rig, 0, 2 * mtu + 2), request(Op.READ_REQUEST, 3, RETH(rkey=0xBAD)))
    await rig.peer.gets("rc.read.response.first", psn=psn(0), load=data[:mtu], syndrome=0x1F)
    await rig.peer.gets("rc.read.response.middle", psn=psn(1), load=data[mtu : 2 * mtu])
    await rig.peer.gets("rc.read.response.last", psn=psn(2), load=data[2 * mtu :][:2], msn=1)
    await rig.peer.gets("rc.read.response.only", psn=psn(3), load=b"", msn=2)


async def test_a_duplicate_read_reads_memory_again_from_mid_message(rdma_lab):
    rig = Rig(rdma_lab)
    rig.peer.sends(read(rig, 0, 3 * MTU))
    await rig.peer.gets_all()
    rig.memory[MTU : 2 * MTU] = FULL
    rig.peer.sends(read(rig, 1, 2 * MTU, at=MTU), write(rig, 3, b""))
    await rig.peer.gets("rc.read.response.first", psn=psn(1), load=FULL)
    await rig.peer.gets("rc.read.response.last", psn=psn(2))
    await rig.peer.gets("rc.ack", psn=psn(3), msn=2)


async def test_a_duplicate_read_must_fit_a_remembered_one(rdma_lab):
    rig = Rig(rdma_lab)
    rig.peer.sends(read(rig, 0, 8, at=8), add(rig, 1))
    await rig.peer.gets_all()
    other_key = RETH(va=rig.region.addr + 8, rkey=rig.pd.reg_mr(8).rkey, length=8)
    rig.peer.sends(read(rig, 0, 9, at=8), read(rig, 0, 8, at=7), read(rig, -1, 8, at=8))
    rig.peer.sends(request(Op.READ_REQUEST, 0, other_key), read(rig, 1, 8), add(rig, 0))
    await rig.peer.gets_nothing()
    assert (drops(rig.node), rig.qp.state) == ({"forgotten_duplicate": 6}, QpState.RTS)


async def test_a_duplicate_read_cannot_reach_a_deregistered_region(rdma_lab):
    rig = Rig(rdma_lab)
    rig.peer.sends(read(rig, 0, 8))
    await rig.peer.gets("rc.read.response.only")
    rig.region.destroy()
    rig.peer.sends(read(rig, 0, 8))
    await rig.peer.gets("rc.nak.access")


async def test_a_duplicate_atomic_repeats_its_result_or_is_dropped_but_never_runs(rdma_lab):
    rig = Rig(rdma_lab, max_dest_rd_atomic=2)
    for index in 0, 1, 0, 2, 1, 2:
        rig.peer.sends(add(rig, index, 10))
        await rig.peer.gets("rc.atomic-ack", psn=psn(index), original=10 * index)
    rig.peer.sends(add(rig, 0, 10))
    await rig.peer.gets_nothing()
    assert int.from_bytes(rig.memory[:8], sys.byteorder) == 30


async def test_answers_keep_their_order_behind_a_long_read(rdma_lab):
    rig = Rig(rdma_lab, size=LONG * MTU)
    rig.peer.sends(read(rig, 0, LONG * MTU), write(rig, LONG, b""), add(rig, LONG + 1))
    heard = await rig.peer.gets_all(1)
    assert [one.body[9:12] for one in heard] == [psn(n).to_bytes(3) for n in range(LONG + 2)]
    assert [one.kinds[0] for one in heard[-2:]] == ["rc.ack", "rc.atomic-ack"]
    assert heard[0].time < heard[LONG // 2].time < heard[-1].time  # paced


async def test_resuming_a_long_read_abandons_the_responses_not_yet_sent(rdma_lab):
    rig = Rig(rdma_lab, size=LONG * MTU)
    rig.peer.sends(read(rig, 0, LONG * MTU), read(rig, 5, (LONG - 5) * MTU, at=5 * MTU))
    kinds = [one.kinds[0] for one in await rig.peer.gets_all(1)]
    assert (kinds.count("rc.read.response.first"), kinds.count("rc.read.response.last")) == (2, 1)


async def test_more_fetches_than_max_dest_rd_atomic_get_nak_1(rdma_lab):
    rig = Rig(rdma_lab, size=LONG * MTU, max_dest_rd_atomic=1)
    rig.peer.sends(read(rig, 0, LONG * MTU), read(rig, LONG, 8))
    last = (await rig.peer.gets_all(1))[-1]
    assert (last.syndrome, last.psn, rig.qp.state) == (0x61, psn(LONG), QpState.ERR)


async def test_a_late_duplicate_of_a_long_read_does_not_count_against_the_depth(rdma_lab):
    rig = Rig(rdma_lab, size=LONG * MTU, max_dest_rd_atomic=1)
    rig.peer.sends(read(rig, 0, LONG * MTU))
    assert len(await rig.peer.gets_all(1)) == LONG
    rig.peer.sends(read(rig, 0, LONG * MTU), read(rig, LONG, 8))
    last = (await rig.peer.gets_all(1))[-1]
    assert (last.kinds[0], last.psn) == ("rc.read.response.only", psn(LONG))


async def test_a_fatal_nak_does_not_overtake_the_read_before_it(rdma_lab):
    rig = Rig(rdma_lab, size=LONG * MTU)
    rig.peer.sends(read(rig, 0, LONG * MTU), request(Op.WRITE_ONLY, LONG, RETH(length=4), b"data"))
    heard = await rig.peer.gets_all(1)
    assert (len(heard), heard[-1].syndrome) == (LONG + 1, 0x62)


async def test_a_nak_waiting_behind_a_long_read_is_not_lost_to_a_duplicate(rdma_lab):
    rig = Rig(rdma_lab, size=LONG * MTU)
    rig.peer.sends(write(rig, 0, b""), read(rig, 1, LONG * MTU))
    rig.peer.sends(request(Op.SEND_ONLY, LONG + 1), write(rig, 0, b""))
    assert "rc.nak.rnr" in [one.kinds[0] for one in await rig.peer.gets_all(1)]


async def test_a_region_deregistered_in_mid_read_gives_no_more(rdma_lab):
    rig = Rig(rdma_lab, size=LONG * MTU)
    rig.peer.sends(read(rig, 0, LONG * MTU))
    await rig.peer.gets("rc.read.response.first")
    rig.region.destroy()
    heard = await rig.peer.gets_all(1)
    assert (heard[-1].syndrome, heard[-1].psn) == (0x62, psn(len(heard)))
    assert len(heard) < LONG


async def test_a_qp_serves_from_rtr_on_and_says_comm_est_once(rdma_lab):
    rig = Rig(rdma_lab)
    for state in QpState.RESET, QpState.INIT:
        rig.qp.modify(state)
        rig.peer.sends(write(rig, 0, b"soon"))
        await rig.peer.gets_nothing()
    assert drops(rig.node) == {"wrong_state": 2}
    ah = rig.node.create_ah("peer")
    rig.qp.modify(QpState.RTR, ah=ah, dest_qp_num=PEER_QPN, rq_psn=FIRST_PSN)
    for index in 0, 1:
        rig.peer.sends(write(rig, index, b"data"))
        await rig.peer.gets("rc.ack", psn=psn(index))
    assert rig.async_events() == ["COMM_EST"]
    rig.qp.modify(QpState.RTS)
    rig.peer.sends(write(rig, 2, b"data"))
    await rig.peer.gets("rc.ack", psn=psn(2), msn=3)
