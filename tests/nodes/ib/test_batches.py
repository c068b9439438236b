"""A run of Middle packets, taken at once, must do just what its packets do one by one."""

from itertools import groupby
from random import Random

import pytest
import trio

from nodes.api import Access, Opcode, QpType
from nodes.ib.stack import IbStack
from nodes.lab import run_virtually
from nodes.lab.lab import open_lab
from tests.support.memory import Foreign
from tests.support.scripted import MTU, QPN, Rig, psn
from wire.ib.opcodes import RC, UC, Op

SIZE = 24 * MTU
AETH = bytes([0x1F, 0, 0, 0])


def message(rng, rig, service, operation, index):
    """The packets of a message of 4 to 12, which may claim a length that it lacks."""
    count = rng.randrange(4, 13)
    claimed = count * MTU - rng.choice([0, 0, 0, 0, 2 * MTU])
    if operation == "write":
        place = rig.region.addr + rng.randrange(12 * MTU)
        reth = place.to_bytes(8) + rig.region.rkey.to_bytes(4) + claimed.to_bytes(4)
        first, after = Op.WRITE_FIRST, {0: reth}
    elif operation == "send":
        rig.post_recv(index, claimed, at=rng.randrange(12 * MTU))
        first, after = Op.SEND_FIRST, {}
    else:
        rig.post(Opcode.RDMA_READ, claimed, at=rng.randrange(12 * MTU))
        first, after = Op.READ_RESPONSE_FIRST, {0: AETH, count - 1: AETH}
    packets = []
    for n, opcode in enumerate([first, *[first + 1] * (count - 2), first + 2]):
        bth = bytes([service | opcode, 0, 0xFF, 0xFF]) + QPN.to_bytes(4)
        bth += bytes([0x80 if n == count - 1 else 0]) + psn(index + n).to_bytes(3)
        packets.append(bth + after.get(n, b"") + rng.randbytes(MTU))
    return packets


def tries(rng, packets):
    """Some damaged tries at sending the packets, and then a whole one."""
    for _ in range(rng.randrange(3)):
        cut = rng.randrange(len(packets))
        yield rng.choice([packets[:cut] + packets[cut + 1 :], packets[:cut], packets[cut:]])
    yield packets


def outcome(seed, qp_type, operations):
    async def main():
        async with open_lab() as lab:
            rng, rig = Random(seed), Rig(lab, qp_type)
            memory = Foreign(SIZE, rng.choice([SIZE, SIZE, rng.randrange(SIZE)]))
            rig.region, index = rig.pd.reg_mr(memory, Access.ALL), 0
            for _ in range(3):
                service = RC if qp_type == QpType.RC else UC
                packets = message(rng, rig, service, rng.choice(operations), index)
                index += len(packets)
                for sent in tries(rng, packets):
                    for _, batch in groupby(sent, len):
                        rig.peer.sends_batch(list(batch))
                        await trio.sleep(0.0001)
            heard = [packet.body for packet in await rig.peer.gets_all()]
            completions = rig.send_cq.poll_nowait() + rig.recv_cq.poll_nowait()
            results.append((heard, completions, rig.qp.state, rig.async_events(), memory.data))
            results.append(max((length for *_, length in memory.copies), default=0))

    results = []
    run_virtually(main, 1)
    return results


@pytest.mark.parametrize(
    ("qp_type", "operations"),
    [(QpType.RC, ["send", "write"]), (QpType.RC, ["read"]), (QpType.UC, ["send", "write"])],
)
@pytest.mark.pure
def test_batches_and_single_packets_agree(qp_type, operations, monkeypatch):
    seeds = range(40)
    batched = [outcome(seed, qp_type, operations) for seed in seeds]
    monkeypatch.setattr(IbStack, "_run_length", lambda *arguments: 1)
    for seed in seeds:
        single, longest_copy = outcome(seed, qp_type, operations)
        assert longest_copy <= MTU
        assert batched[seed][0] == single, f"seed {seed}"
    assert sum(longest_copy > MTU for _, longest_copy in batched) > len(seeds) / 2
