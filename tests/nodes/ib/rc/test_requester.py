"""The RC requester against a scripted responder."""

import sys
from itertools import pairwise

import pytest
import trio

from nodes.api import Opcode, QpState, SendFlags
from nodes.api import WcStatus as Wc
from tests.support.scripted import (
    ACK_TIMEOUT,
    MTU,
    PEER_QPN,
    Rig,
    about,
    ack,
    drops,
    packet,
    pattern,
    psn,
)
from wire.ib.opcodes import Nak, Op
from wire.layers.transport import AETH, AtomicAckETH

OK, FLUSHED = Wc.SUCCESS, Wc.WR_FLUSH_ERR
RNR = 0x20
RNR_MS = [
    655.36, 0.01, 0.02, 0.03, 0.04, 0.06, 0.08, 0.12, 0.16, 0.24, 0.32, 0.48, 0.64, 0.96, 1.28,
    1.92, 2.56, 3.84, 5.12, 7.68, 10.24, 15.36, 20.48, 30.72, 40.96, 61.44, 81.92, 122.88, 163.84,
    245.76, 327.68, 491.52,
]  # fmt: skip
DATA = pattern(4 * MTU)


def response(place, index, piece=None):
    """A READ response that carries the `piece`th MTU of DATA."""
    piece = index if piece is None else piece
    headers = [] if place == "MIDDLE" else [AETH()]
    return packet(Op[f"READ_RESPONSE_{place}"], index, *headers, DATA[piece * MTU :][:MTU])


def atomic_ack(index, original):
    return packet(Op.ATOMIC_ACK, index, AETH(), AtomicAckETH(original=original))


@pytest.mark.parametrize("mtu", [256, 512, 1024, 2048, 4096])
@pytest.mark.parametrize(("opcode", "name"), [(Opcode.SEND, "send"), (Opcode.RDMA_WRITE, "write")])
async def test_a_message_is_cut_at_the_mtu_across_the_psn_wrap(rdma_lab, mtu, opcode, name):
    rig = Rig(rdma_lab, size=2 * mtu + 1, path_mtu=mtu)
    rig.memory[:] = data = pattern(2 * mtu + 1)
    rig.post(opcode, mtu)
    rig.post(opcode, 2 * mtu + 1)
    gets = rig.peer.gets
    await gets(f"rc.{name}.only", psn=0xFFFFFE, dqpn=PEER_QPN, ackreq=1, load=data[:mtu])
    first = await gets(f"rc.{name}.first", psn=0xFFFFFF, padcount=0, load=data[:mtu])
    await gets(f"rc.{name}.middle", psn=0, load=data[mtu:-1])
    await gets(f"rc.{name}.last", psn=1, ackreq=1, padcount=3, load=data[-1:])
    if name == "write":
        assert (first.va, first.rkey, first.length) == (0x1000, 0x77, len(data))
    rig.peer.sends(ack(2))
    assert await rig.sent() == [(1, OK)]
    rig.peer.sends(ack(3))
    assert await rig.sent() == [(2, OK)]
    await rig.peer.gets_nothing(60)


@pytest.mark.parametrize(
    ("opcode", "only", "last", "fields"),
    [
        (Opcode.SEND_WITH_IMM, 0x05, 0x03, {"imm_data": 0xA1B2C3D4, "solicited": 1}),
        (Opcode.SEND_WITH_INV, 0x17, 0x16, {"rkey": 0x55, "solicited": 1}),
        (Opcode.RDMA_WRITE_WITH_IMM, 0x0B, 0x09, {"imm_data": 0xA1B2C3D4, "solicited": 1}),
        (Opcode.RDMA_WRITE, 0x0A, 0x08, {"solicited": 0}),  # it makes no completion to solicit
    ],
)
async def test_trailing_headers_and_the_solicited_bit_ride_on_the_last_packet(
    rdma_lab, opcode, only, last, fields
):
    rig = Rig(rdma_lab)
    for length in 0, 2 * MTU:
        rig.post(
            opcode, length, imm_data=0xA1B2C3D4, invalidate_rkey=0x55, flags=SendFlags.SOLICITED
        )
    await rig.peer.gets("rc", opcode=only, load=b"", **fields)
    await rig.peer.gets("rc.*.first", solicited=0)
    await rig.peer.gets("rc", opcode=last, load=bytes(MTU), **fields)


async def test_a_sequence_nak_goes_back_n_and_acknowledges_what_came_before(rdma_lab):
    rig = Rig(rdma_lab)
    rig.memory[: len(DATA)] = DATA
    rig.post()
    rig.post(Opcode.RDMA_WRITE, 3 * MTU)
    rig.post()
    assert len(await rig.peer.gets_all()) == 5
    rig.peer.sends(ack(2, Nak.SEQUENCE))
    assert await rig.sent() == [(1, OK)]
    again = await rig.peer.gets("rc.write.middle", psn=psn(2), load=DATA[MTU : 2 * MTU])
    await rig.peer.gets("rc.write.last", psn=psn(3))
    await rig.peer.gets("rc.send.only", psn=psn(4))
    assert again.time == about(0.001)
    rig.peer.sends(ack(4))
    assert await rig.sent() == [(2, OK), (3, OK)]
    assert rig.qp.counters["retransmitted_psns"] == 3
    assert [event["cause"] for event in rdma_lab.trace.events("retry")] == ["sequence_nak"]


@pytest.mark.parametrize(("timeout", "retries"), [(14, 0), (17, 3), (8, 7)])
async def test_a_black_hole_gets_retry_cnt_plus_one_sends(rdma_lab, timeout, retries):
    rig, interval = Rig(rdma_lab, timeout=timeout, retry_cnt=retries), 4.096e-6 * 2**timeout
    rig.post(flags=SendFlags.NONE)
    rig.post(flags=SendFlags.NONE)
    rig.post_recv(9)
    wc = await rig.send_cq.wait()
    assert (wc.wr_id, wc.status, rig.node.time()) == (1, 12, about((retries + 1) * interval))
    assert (await rig.sent(), await rig.received()) == ([(2, FLUSHED)], [(9, FLUSHED)])
    times = [heard.time for heard in await rig.peer.gets_all(60) if heard.psn == psn(0)]
    assert times == [about(n * interval) for n in range(retries + 1)]


async def test_timeout_zero_waits_for_ever(rdma_lab):
    rig = Rig(rdma_lab, timeout=0)
    rig.post()
    assert len(await rig.peer.gets_all(86_400)) == 1
    rig.peer.sends(ack(0))
    assert await rig.sent() == [(1, OK)]


async def test_posting_more_does_not_put_off_the_timeout(rdma_lab):
    rig = Rig(rdma_lab, retry_cnt=0)
    for _ in range(3):
        rig.post()
        await trio.sleep(ACK_TIMEOUT / 4)
    assert ((await rig.send_cq.wait()).status, rig.node.time()) == (12, about(ACK_TIMEOUT))


async def test_timeouts_sequence_naks_and_implicit_naks_spend_one_count(rdma_lab):
    rig = Rig(rdma_lab, retry_cnt=2)
    rig.post(Opcode.RDMA_READ, MTU)
    await rig.peer.gets("rc.read.request")
    for answer in ack(0), ack(0, Nak.SEQUENCE):
        rig.peer.sends(answer)
        assert (await rig.peer.gets("rc.read.request")).time < 0.001
    await rig.peer.gets_nothing(1)
    assert await rig.sent() == [(1, Wc.RETRY_EXC_ERR)]


async def test_progress_refills_both_counts(rdma_lab):
    rig = Rig(rdma_lab, retry_cnt=1, rnr_retry=1)
    for index in range(3):
        rig.post()
        for answer in ack(index, RNR | 1), ack(index, Nak.SEQUENCE), ack(index):
            await rig.peer.gets("rc.send.only", psn=psn(index))
            rig.peer.sends(answer)
        assert await rig.sent() == [(index + 1, OK)]


async def test_each_rnr_code_gives_its_delay_and_seven_retries_never_end(rdma_lab):
    rig = Rig(rdma_lab, retry_cnt=0, rnr_retry=7)
    rig.post()
    last = await rig.peer.gets("rc.send.only")
    for code, milliseconds in enumerate(RNR_MS):
        rig.peer.sends(ack(0, RNR | code))
        again = await rig.peer.gets("rc.send.only", psn=psn(0))
        assert again.time - last.time - 10e-6 == pytest.approx(milliseconds / 1000, abs=1e-7)
        last = again


async def test_a_long_rnr_stall_doubles_the_wait_for_that_packet_alone(rdma_lab):
    rig = Rig(rdma_lab, rnr_retry=7)

    async def waits(number, count):
        rig.post()
        times = [(await rig.peer.gets("rc.send.only", psn=psn(number))).time]
        for _ in range(count):
            rig.peer.sends(ack(number, RNR | 12))
            times.append((await rig.peer.gets("rc.send.only", psn=psn(number))).time)
        rig.peer.sends(ack(number))
        return [round((later - time - 10e-6) * 1000, 2) for time, later in pairwise(times)]

    assert await waits(0, 257) == [0.64] * 256 + [1.28]
    assert await waits(1, 1) == [0.64]


@pytest.mark.parametrize("retries", [0, 2, 6])
async def test_rnr_retry_runs_out(rdma_lab, retries):
    rig = Rig(rdma_lab, rnr_retry=retries)
    rig.post()
    for attempt in range(retries + 1):
        assert (await rig.peer.gets("rc.send.only")).time == pytest.approx(
            attempt * 0.65536, abs=1e-3
        )
        rig.peer.sends(ack(0, RNR))
    assert await rig.sent() == [(1, 13)]
    await rig.peer.gets_nothing(10)


async def test_nothing_leaves_during_an_rnr_delay_and_a_repeated_nak_costs_nothing(rdma_lab):
    rig = Rig(rdma_lab, rnr_retry=1)
    rig.post()
    await rig.peer.gets("rc.send.only")
    rig.peer.sends(ack(0, RNR), ack(0, RNR))
    await trio.sleep(0.1)
    rig.post()
    await rig.peer.gets_nothing(0.5)
    await rig.peer.gets("rc.send.only", psn=psn(0))
    await rig.peer.gets("rc.send.only", psn=psn(1))


async def test_an_ack_during_an_rnr_delay_completes_the_request(rdma_lab):
    rig = Rig(rdma_lab)
    rig.post()
    await rig.peer.gets("rc.send.only")
    rig.peer.sends(ack(0, RNR), ack(0))  # a duplicate of the SEND found a receive
    assert await rig.sent() == [(1, OK)]
    await rig.peer.gets_nothing(1)


@pytest.mark.parametrize(("syndrome", "status"), [(0x61, 9), (0x62, 10), (0x63, 11)])
async def test_a_fatal_nak_completes_the_earlier_fails_its_own_and_flushes_the_rest(
    rdma_lab, syndrome, status
):
    rig = Rig(rdma_lab)
    rig.post()
    rig.post(Opcode.RDMA_WRITE, 3 * MTU, flags=SendFlags.NONE)
    rig.post(flags=SendFlags.NONE)
    await rig.peer.gets_all()
    rig.peer.sends(ack(2, syndrome))
    assert await rig.sent() == [(1, OK), (2, status), (3, FLUSHED)]
    assert rig.qp.state == QpState.ERR
    await rig.peer.gets_nothing(10)


async def test_an_unsignalled_send_frees_its_slot_when_acknowledged(rdma_lab):
    rig = Rig(rdma_lab, create={"max_send_wr": 1})
    for index in range(3):
        rig.post(flags=SendFlags.NONE)
        await rig.peer.gets("rc.send.only", psn=psn(index))
        rig.peer.sends(ack(index))
        assert await rig.sent() == []


async def test_answers_to_nothing_outstanding_are_dropped(rdma_lab):
    rig = Rig(rdma_lab)
    rig.post()
    rig.peer.sends(ack(-1), ack(1), ack(1, Nak.ACCESS), ack(0x800000), ack(0, 0x64), ack(0, 0x40))
    assert await rig.sent() == []
    rig.peer.sends(ack(0, 0x00), ack(0))  # any credit count acknowledges
    assert await rig.sent() == [(1, OK)]
    assert drops(rig.node) == {"stray_response": 5, "bad_syndrome": 2}


async def test_a_read_takes_one_psn_for_each_response_and_at_least_one(rdma_lab):
    rig = Rig(rdma_lab)
    for length in 0, MTU, 2 * MTU + 1:
        rig.post(Opcode.RDMA_READ, length)
    rig.post()
    assert [heard.psn for heard in await rig.peer.gets_all()] == [psn(n) for n in (0, 1, 2, 5)]


async def test_a_read_response_acknowledges_earlier_sends(rdma_lab):
    rig = Rig(rdma_lab)
    rig.post()
    rig.post(Opcode.RDMA_WRITE)
    rig.post(Opcode.RDMA_READ, MTU)
    rig.peer.sends(response("ONLY", 2, piece=0))
    assert await rig.sent() == [(1, OK), (2, OK), (3, OK)]
    assert rig.memory[:MTU] == DATA[:MTU]


@pytest.mark.parametrize("resumed_with", ["FIRST", "MIDDLE"])  # the rules, and rxe
async def test_a_read_resumes_at_the_gap_with_one_request(rdma_lab, resumed_with):
    rig = Rig(rdma_lab)
    rig.post(Opcode.RDMA_READ, 4 * MTU)
    await rig.peer.gets("rc.read.request", psn=psn(0), va=0x1000, rkey=0x77, length=4 * MTU)
    rig.peer.sends(response("FIRST", 0), response("MIDDLE", 2), response("LAST", 3))
    await rig.peer.gets("rc.read.request", psn=psn(1), va=0x1000 + MTU, length=3 * MTU)
    await rig.peer.gets_nothing()
    rig.peer.sends(response(resumed_with, 1), response("MIDDLE", 2), response("LAST", 3))
    assert await rig.sent() == [(1, OK)]
    assert rig.memory[: len(DATA)] == DATA


@pytest.mark.parametrize("resumed_with", ["ONLY", "LAST"])
async def test_a_lost_last_response_is_asked_for_after_the_timeout(rdma_lab, resumed_with):
    rig = Rig(rdma_lab)
    rig.post(Opcode.RDMA_READ, 4 * MTU)
    await rig.peer.gets("rc.read.request")
    rig.peer.sends(response("FIRST", 0))
    rig.peer.sends_batch([response("MIDDLE", 1), response("MIDDLE", 2)])
    again = await rig.peer.gets("rc.read.request", psn=psn(3), length=MTU)
    assert again.time == about(ACK_TIMEOUT)
    rig.peer.sends(response(resumed_with, 3))
    assert await rig.sent() == [(1, OK)]
    assert rig.memory[: len(DATA)] == DATA


@pytest.mark.parametrize("opcode", [Opcode.RDMA_READ, Opcode.ATOMIC_FETCH_AND_ADD])
@pytest.mark.parametrize("syndrome", [0x1F, Nak.ACCESS, RNR])
async def test_an_answer_beyond_a_fetch_restarts_it(rdma_lab, opcode, syndrome):
    rig = Rig(rdma_lab)
    rig.post(opcode)
    rig.post()
    first = [heard.body for heard in await rig.peer.gets_all()]
    rig.peer.sends(ack(1, syndrome))
    assert [heard.body for heard in await rig.peer.gets_all()] == first
    assert await rig.sent() == []
    assert rig.qp.counters["implicit_naks"] == 1


async def test_atomics_carry_their_operands_and_return_the_original(rdma_lab):
    rig = Rig(rdma_lab)
    rig.post(Opcode.ATOMIC_FETCH_AND_ADD, compare_add=5)
    rig.post(Opcode.ATOMIC_CMP_AND_SWP, at=8, compare_add=6, swap=7)
    await rig.peer.gets("rc.atomic.fetch-add", va=0x1000, rkey=0x77, swap_add=5)
    await rig.peer.gets("rc.atomic.compare-swap", psn=psn(1), swap_add=7, compare=6)
    rig.peer.sends(atomic_ack(0, 0x0102), atomic_ack(0, 0xBAD), atomic_ack(1, 0x0304))
    assert await rig.sent() == [(1, OK), (2, OK)]
    assert rig.memory[:16] == b"".join(n.to_bytes(8, sys.byteorder) for n in (0x0102, 0x0304))


async def test_max_rd_atomic_holds_back_a_fetch_and_all_behind_it(rdma_lab):
    rig = Rig(rdma_lab, max_rd_atomic=2)
    for opcode in Opcode.RDMA_READ, Opcode.ATOMIC_FETCH_AND_ADD, Opcode.RDMA_READ, Opcode.SEND:
        rig.post(opcode, MTU if opcode == Opcode.RDMA_READ else 8)
    assert len(await rig.peer.gets_all()) == 2
    assert len(await rig.peer.gets_all(ACK_TIMEOUT)) == 2  # going back keeps to the depth
    rig.peer.sends(response("ONLY", 0))
    assert [heard.psn for heard in await rig.peer.gets_all()] == [psn(2), psn(3)]


async def test_a_fence_waits_for_fetches_but_not_for_sends(rdma_lab):
    rig = Rig(rdma_lab)
    rig.post()
    rig.post(Opcode.RDMA_READ, MTU, flags=SendFlags.FENCE)
    rig.post(flags=SendFlags.FENCE)
    assert len(await rig.peer.gets_all()) == 2
    rig.peer.sends(response("ONLY", 1, piece=0))
    await rig.peer.gets("rc.send.only", psn=psn(2), load=DATA[:8])


@pytest.mark.parametrize(
    ("opcode", "length", "answer", "status"),
    [
        (Opcode.SEND, MTU, response("ONLY", 0), Wc.BAD_RESP_ERR),
        (Opcode.SEND, 8, atomic_ack(0, 1), Wc.BAD_RESP_ERR),
        (Opcode.RDMA_READ, 8, atomic_ack(0, 1), Wc.BAD_RESP_ERR),
        (Opcode.ATOMIC_FETCH_AND_ADD, 8, response("ONLY", 0), Wc.BAD_RESP_ERR),
        (Opcode.RDMA_READ, 2 * MTU, response("ONLY", 0), Wc.BAD_RESP_ERR),
        (Opcode.RDMA_READ, MTU, response("MIDDLE", 0), Wc.BAD_RESP_ERR),
        (Opcode.RDMA_READ, MTU - 1, response("ONLY", 0), Wc.LOC_LEN_ERR),
        (Opcode.RDMA_READ, 9, packet(Op.READ_RESPONSE_ONLY, 0, AETH(), DATA[:8]), Wc.LOC_LEN_ERR),
    ],
    ids=lambda value: getattr(value, "name", None),
)
async def test_a_response_that_does_not_fit_writes_nothing(
    rdma_lab, opcode, length, answer, status
):
    rig = Rig(rdma_lab)
    rig.post(opcode, length)
    rig.peer.sends(answer)
    assert await rig.sent() == [(1, status)]
    assert not any(rig.memory)


async def test_a_batch_of_middles_cannot_run_past_the_read(rdma_lab):
    rig = Rig(rdma_lab)
    rig.post(Opcode.RDMA_READ, 2 * MTU + 1)
    rig.peer.sends_batch([response("MIDDLE", index) for index in range(4)])
    assert await rig.sent() == [(1, Wc.BAD_RESP_ERR)]
    assert not any(rig.memory[2 * MTU :])


async def test_a_reset_qp_starts_afresh(rdma_lab):
    rig = Rig(rdma_lab)
    rig.post()
    await rig.peer.gets("rc.send.only")
    rig.qp.modify(QpState.RESET)
    await rig.peer.gets_nothing(1)
    rig.qp.connect(rig.node.create_ah("peer"), 0x42, sq_psn=psn(100))
    rig.post()
    await rig.peer.gets("rc.send.only", dqpn=0x42, psn=psn(100))
    rig.peer.sends(ack(100))
    assert await rig.sent() == [(2, OK)]
