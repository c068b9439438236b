from itertools import pairwise
from random import Random

import pytest

from nodes.api import RecvWR, VerbsError
from nodes.lab.scenario.model import load_scenario
from nodes.lab.scenario.run import run_scenario
from nodes.verbs.models.mthca import Ring
from tests.support.pairs import connected

UNFIXED = {"model": "tavor", "prelink": False}


async def play(lab, script, **adapter):
    """`+` posts the next receive, `m` sends a message, `p` polls. Gives the wr_ids and the QP."""
    server, client = lab.add_nodes(
        "server", "client", adapter=adapter | {"check_completions": True}
    )
    passive, active = await connected(
        server, client, lambda c: c.create_qp(max_recv_wr=8, max_recv_sge=1)
    )
    buffer, wr_ids, posted = passive.register(16), [], 0
    for step in script.replace(" ", ""):
        if step == "+":
            passive.qp.post_recv(RecvWR(posted, [buffer.sge()]))
            posted += 1
        elif step == "m":
            await active.send(bytes(16))
        else:
            wr_ids += [wc.wr_id for wc in passive.qp.recv_cq.poll_nowait()]
    return wr_ids, passive.qp


def addresses(wr_ids):
    return [wr_id % 8 * 0x40 for wr_id in wr_ids]


def test_the_ring_has_the_reported_shape():
    ring = Ring(8, 1, memfree=False, prelink=False)
    assert (ring.stride, ring.slots * ring.stride) == (0x40, 0x200)
    assert Ring(5, 4, memfree=True, prelink=False).slots == 8
    assert Ring(5, 4, memfree=False, prelink=False).stride == 0x80


@pytest.mark.parametrize(
    ("script", "reported"),
    [
        ("+++++ mmmm + mm p", (0x100, 0)),
        ("++++ mmm + mm + m p", (0, 0x140)),
        ("++mm +m+m+m p ++m +m +m +mm +m p", (0x80, 0x80)),
    ],
)
async def test_the_unfixed_library_gives_each_reported_sequence(rdma_lab, script, reported):
    wr_ids, _ = await play(rdma_lab, script, **UNFIXED)
    assert reported in pairwise(addresses(wr_ids))
    assert wr_ids != list(range(len(wr_ids)))
    (report,) = rdma_lab.trace.events("bad-completion")
    assert report["actual_address"] == 0 != report["expected_address"]


async def test_a_wrong_address_corrupts_the_count_of_posted_receives(rdma_lab):
    _, qp = await play(rdma_lab, "+++++ mmmm + mm p", **UNFIXED)
    with pytest.raises(VerbsError, match="full"):  # though none is posted
        qp.post_recv(RecvWR(0))


@pytest.mark.parametrize(
    ("model", "prelink"), [("tavor", True), ("memfree", False), ("generic", False)]
)
async def test_a_linked_ring_completes_in_order_whatever_the_timing(rdma_lab, model, prelink):
    rng, script, level = Random(1), "", 0
    for _ in range(300):
        step = rng.choice(["+"] * (level < 8) + ["mp"] * (level > 0))
        script, level = script + step, level + (1 if step == "+" else -1)
    wr_ids, _ = await play(rdma_lab, script, model=model, prelink=prelink)
    assert wr_ids == list(range(script.count("m")))
    assert not rdma_lab.trace.events("bad-completion")


@pytest.mark.parametrize(
    ("name", "flip"),
    [("before", "prelink=true"), ("after", "prelink=false"), ("memfree", "model=tavor")],
)
def test_each_scenario_fails_with_its_option_flipped(name, flip):
    name, sets = f"bogus-completions-{name}", [f"nodes.server.settings.adapter.{flip}"]
    assert run_scenario(load_scenario(name, virtual=True)).result.ok
    flipped = run_scenario(load_scenario(name, virtual=True, sets=sets)).result
    assert not flipped.expectations[0].ok


def test_the_checker_fails_a_run_that_does_not_expect_it():
    sets = ["nodes.server.settings.adapter.prelink=false", "expect=[]"]
    result = run_scenario(load_scenario("bogus-completions-after", virtual=True, sets=sets)).result
    assert any("at 0x0 (wr_id 16), where 0x140 (wr_id 13) was due" in p for p in result.problems)
