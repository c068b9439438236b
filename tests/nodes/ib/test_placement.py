"""A SEND Only, placed the short way, must do just what it does the general way."""

from random import Random

import pytest
import trio

from nodes.api import Access, QpType, RecvWR, Sge
from nodes.ib.placement import Inbound
from nodes.lab import open_lab, run_virtually
from tests.support.memory import Foreign
from tests.support.scripted import MTU, QPN, Rig, drops, psn
from wire.ib.opcodes import RC, UC, Op

SIZE = 8 * MTU


def send(rng, service, opcode, index, length):
    pad, solicited = -length % 4, rng.choice([0, 0x80])
    bth = bytes([service | opcode, solicited | pad << 4, 0xFF, 0xFF]) + QPN.to_bytes(4)
    bth += bytes([rng.choice([0, 0x80])]) + psn(index).to_bytes(3)
    return bth + rng.randbytes(length) + bytes(pad)


def receive(rng, rig, region, wr_id):
    """Mostly a good one. It may be short, in two parts, or under a wrong key."""
    lengths = rng.choice([[2 * MTU]] * 6 + [[3, 2 * MTU], [64], []])
    key = region.lkey ^ (rng.random() < 0.05)
    entries = [Sge(region.addr + rng.randrange(6 * MTU), length, key) for length in lengths]
    rig.qp.post_recv(RecvWR(wr_id, entries))


def outcome(seed, qp_type):
    async def main():
        async with open_lab() as lab:
            rng, rig = Random(seed), Rig(lab, qp_type)
            memory = Foreign(SIZE, rng.choice([SIZE, SIZE, SIZE, rng.randrange(SIZE)]))
            region = rig.pd.reg_mr(memory, Access.ALL)
            service = RC if qp_type == QpType.RC else UC
            for index in range(6):
                if rng.random() < 0.95:
                    receive(rng, rig, region, index)
                length = rng.choice([0, 1, 63, 64, 64, 65, MTU, MTU, rng.randrange(MTU + 64)])
                if rng.random() < 0.1:
                    rig.peer.sends(send(rng, service, Op.SEND_FIRST, index, MTU))
                else:
                    rig.peer.sends(send(rng, service, Op.SEND_ONLY, index, length))
                await trio.sleep(0.0001)
                if rng.random() < 0.03:
                    region.destroy()
            heard = [packet.body for packet in await rig.peer.gets_all()]
            told = rig.qp.state, rig.async_events(), drops(rig.node)
            results.extend([rig.recv_cq.poll_nowait(), heard, told, memory.data])

    results = []
    run_virtually(main, 1)
    return results


@pytest.mark.parametrize("qp_type", [QpType.RC, QpType.UC])
@pytest.mark.pure
def test_the_short_way_and_the_general_way_agree(qp_type, monkeypatch):
    seeds = range(80)
    short = [outcome(seed, qp_type) for seed in seeds]
    monkeypatch.setattr(Inbound, "_accept_send_only", lambda *arguments: False)
    for seed in seeds:
        assert short[seed] == outcome(seed, qp_type), f"seed {seed}"
    statuses = {wc.status.name for completions, *_ in short for wc in completions}
    assert statuses >= {"SUCCESS", "LOC_PROT_ERR"}
    assert "LOC_LEN_ERR" in statuses or qp_type == QpType.UC  # which drops a SEND that is too long
