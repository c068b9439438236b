"""Seeded searches for an input that breaks the parsers, RC or the CM."""

import sys
from contextlib import suppress

import pytest
import trio
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nodes.api import Access, Opcode, QpState, QpType, RecvWR, SendFlags, SendWR, VerbsError
from nodes.api import WcStatus as Wc
from nodes.lab import run_virtually
from nodes.lab.lab import open_lab
from tests.support.cm_states import WAYS, reach
from tests.support.pairs import completions, leaks, listening_id
from tests.support.scripted import FIRST_PSN, MTU, PEER_QPN, QPN, Rig, drops, mad, pattern, psn
from wire.ib.opcodes import OPCODES, RC, SERVICE_MASK, UC, UD
from wire.layers.transport import HEADER_SIZES


def search(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def in_lab(exchange):
    async def main():
        async with open_lab() as lab:
            await exchange(lab)

    run_virtually(main, 1)


ADDRESS, RKEY, SIZE, GUARD = 0x10000, 0x4242, 4 * MTU, b"\xa5" * MTU
LENGTHS = [0, 4, 8, MTU - 4, MTU, MTU + 4, 2 * MTU, SIZE]
WORK = [Opcode.SEND, Opcode.RDMA_WRITE, Opcode.RDMA_READ]


def plausible_packet(rng, service, index):
    """Near enough to valid to get past the first checks, most of the time."""
    fitting = [opcode for opcode in OPCODES if opcode & SERVICE_MASK == service]
    opcode = rng.choice(fitting if rng.random() < 0.9 else list(OPCODES))
    info, length, pad = OPCODES[opcode], rng.choice(LENGTHS), rng.choice([0] * 7 + [3])
    offset = rng.choice([0, 0, 4, -8, SIZE - length, SIZE - length + 4, SIZE])
    place = (ADDRESS + offset).to_bytes(8) + RKEY.to_bytes(4)
    headers = {
        "RETH": place + length.to_bytes(4),
        "AtomicETH": place + (1).to_bytes(8) + bytes(8),
        "AETH": bytes([rng.choice([0x1F, 0x1F, 0x21, 0x60, 0x62, 0xFF]), 0, 0, 0]),
        "IETH": RKEY.to_bytes(4),
    }
    body = bytes([opcode, pad << 4, 0xFF, 0xFF]) + QPN.to_bytes(4) + bytes([0x80 * info.last])
    body += psn(index + rng.choice([0, 0, 0, 0, 1, -1])).to_bytes(3)
    body += b"".join(headers.get(name, b"") for name in info.headers)
    body = body.ljust(HEADER_SIZES[opcode], b"\0")
    if info.operation in ("send", "write", "read-response") or rng.random() < 0.1:
        body += b"x" * (length if info.last else MTU)
    return body[: rng.choice([8, 12, 16, 17, 24])] if rng.random() < 0.1 else body


@search(40)
@given(
    st.sampled_from([(QpType.RC, RC)] * 3 + [(QpType.UC, UC), (QpType.UD, UD)]),
    st.randoms(use_true_random=True),
    st.binary(max_size=60),
)
def test_no_packets_escape_a_region_or_lose_a_completion(transport, rng, noise):
    qp_type, service = transport

    async def exchange(lab):
        rig, memory = Rig(lab, qp_type), bytearray(GUARD + bytes(SIZE) + GUARD)
        ah, posted, sent = rig.node.create_ah("peer"), 0, 0
        for _ in range(25):  # few packets leave an RC QP alive, so start it afresh each time
            rig.qp.modify(QpState.RESET)
            rig.qp.connect(ah, PEER_QPN, path_mtu=MTU, sq_psn=FIRST_PSN, rq_psn=FIRST_PSN)
            where = {"addr": ADDRESS, "rkey": RKEY, "invalidatable": True}
            rig.region = rig.pd.reg_mr(memoryview(memory)[MTU:-MTU], Access.ALL, **where)
            for wr_id in 1, 2:
                rig.post_recv(wr_id, 2 * MTU, at=2 * MTU)
            requests = range(posted + 1, posted + 1 + rng.randrange(4) * (qp_type == QpType.RC))
            for _ in requests:
                rig.post(rng.choice(WORK), rng.choice(LENGTHS))
            rig.peer.sends(noise, *[plausible_packet(rng, service, n) for n in range(4)])
            posted, sent = posted + len(requests), sent + 5
            await trio.sleep(0.001)
            rig.qp.modify(QpState.ERR)
            assert memory[:MTU] == memory[-MTU:] == GUARD and not any(rig.memory)
            assert [wc.wr_id for wc in rig.send_cq.poll_nowait()] == list(requests)
            assert [wc.wr_id for wc in rig.recv_cq.poll_nowait()] == [1, 2]
            rig.region.destroy()
        taken = rig.qp.counters["rx_packets"] + rig.node.env.counters["rx_cnps"]
        assert taken + sum(drops(rig.node).values()) >= sent

    in_lab(exchange)


operations = st.tuples(
    st.sampled_from(
        [Opcode.SEND, Opcode.RDMA_WRITE_WITH_IMM, Opcode.RDMA_READ, Opcode.ATOMIC_FETCH_AND_ADD]
    ),
    st.integers(0, SIZE),
    st.booleans(),
)
mishaps = st.tuples(
    st.sampled_from(["drop", "drop", "duplicate", "reorder", "delay by=3ms", "delay by=20us"]),
    st.sampled_from("ab"),
    st.integers(1, 20),
)


@pytest.mark.parametrize("retransmission", ["go-back-n", "selective-repeat"])
@search(80)
@given(
    st.lists(operations, min_size=1, max_size=8),
    st.lists(mishaps, min_size=1, max_size=6),
    st.integers(1, 3),
    st.sampled_from([0, 0.002]),
)
def test_rc_does_each_thing_once_and_in_order_whatever_the_network_does(
    retransmission, script, faults, depth, receives_at
):
    async def exchange(lab):
        a, b = lab.add_nodes("a", "b", retransmission=retransmission)
        for action, sender, nth in faults:
            lab.fault(f"{action} from={sender} nth={nth}", optional=True)
        qp, peer = (node.alloc_pd().create_qp(node.create_cq()) for node in (a, b))
        same = {"path_mtu": MTU, "sq_psn": FIRST_PSN, "rq_psn": FIRST_PSN, "timeout": 8}
        same |= {"max_rd_atomic": depth, "max_dest_rd_atomic": depth}
        qp.connect(a.create_ah(b), peer.qp_num, **same)
        peer.connect(b.create_ah(a), qp.qp_num, **same)
        counter, moves, sums, receives = peer.pd.reg_mr(8, Access.ALL), [], [], []
        for number, (opcode, length, fenced) in enumerate(script):
            atomic = opcode == Opcode.ATOMIC_FETCH_AND_ADD
            ours = qp.pd.reg_mr(8 if atomic else length)
            theirs = counter if atomic else peer.pd.reg_mr(length, Access.ALL)
            if atomic:
                sums.append(ours)
            else:
                source, sink = (theirs, ours) if opcode == Opcode.RDMA_READ else (ours, theirs)
                source.view[:] = data = pattern(number + length)[number:]
                moves.append((sink, data))
                receives += [RecvWR(number, [theirs.sge()])] * (sink is theirs)
            flags = SendFlags.SIGNALED | SendFlags.FENCE * fenced
            qp.post_send(
                SendWR(number, opcode, [ours.sge()], flags, theirs.addr, theirs.rkey, compare_add=1)
            )
        await trio.sleep(receives_at)
        for wr in [*receives, RecvWR(-1)]:
            peer.post_recv(wr)
        done = await completions(qp.send_cq, len(script))
        await trio.sleep(1)
        assert [(wc.wr_id, wc.status) for wc in done] == [(n, Wc.SUCCESS) for n in range(len(done))]
        assert [wc.check().wr_id for wc in peer.recv_cq.poll_nowait()] == [
            wr.wr_id for wr in receives
        ]
        assert all(sink.view == data for sink, data in moves)
        values = [int.from_bytes(region.view, sys.byteorder) for region in (*sums, counter)]
        assert values == list(range(len(sums) + 1))

    in_lab(exchange)


MESSAGES = [
    "REQ", "MRA_REQ", "MRA_REP", "REJ", "REJ_STALE", "REP", "RTU", "DREQ", "DREP", "SIDR_REQ",
    "SIDR_REP",
]  # fmt: skip
CALLS = ["accept", "reject", "defer", "establish", "notify", "disconnect", "destroy_qp", "connect"]


async def close_all(call):
    for resource in list(call.node.device.resources):
        if hasattr(resource, "destroy_qp"):
            resource.destroy()
    await call.peer.gets_all()
    await call.peer.gets_nothing(10_000)
    assert not [leak for leak in leaks(call.node) if leak.lower().startswith("cm")]


@search(80)
@given(
    st.sampled_from(list(WAYS)), st.lists(st.sampled_from([*MESSAGES, *CALLS, 5, 70]), max_size=8)
)
def test_the_cm_survives_any_order_of_calls_messages_and_timeouts(state, steps):
    async def exchange(lab):
        call = await reach(lab, state, max_retries=2)
        for step in steps:
            if step in MESSAGES:
                call.sends(step)
            elif step in CALLS:
                with suppress(VerbsError):
                    getattr(call.id, step)()
            await trio.sleep(step if isinstance(step, int) else 10e-6)
        told = [
            event["event"]
            for event in lab.trace.events(node="node")
            if event["layer"] == "rdma_cm" and event["id"] == call.id.number
        ]
        assert len(told) == len(set(told)), "an event came twice"
        for ending in {"REJECTED", "UNREACHABLE", "CONNECT_ERROR", "DISCONNECTED"} & set(told):
            assert "ESTABLISHED" not in told[told.index(ending) :]
        await close_all(call)

    in_lab(exchange)


damage = st.dictionaries(st.integers(20, 130), st.integers(0, 255), min_size=1, max_size=6)


@search(60)
@given(
    st.sampled_from(["REQ_SENT", "REP_SENT", "ESTABLISHED", "SIDR_REQ_SENT"]),
    st.lists(st.tuples(st.sampled_from(["REQ", "REP"] * 4 + MESSAGES), damage), max_size=4),
)
def test_the_cm_survives_damaged_messages(state, messages):
    def accept(event):
        if event.listen_id:
            event.id.create_qp(event.id.node.alloc_pd(), event.id.node.create_cq())
            event.id.accept()

    async def exchange(lab):
        call = await reach(lab, state)
        if not call.listener:
            listening_id(call.node, accept)
        for name, changes in messages:
            body = bytearray(bytes(mad(call.message(name))))
            for offset, value in changes.items():
                body[offset] = value
            call.peer.sends(body)
        await trio.sleep(0.01)
        await close_all(call)

    in_lab(exchange)
