"""A buffer belongs to the adapter from its post to its completion, in a Python program too."""

import linecache

import pytest
import trio

from nodes.api import Access, Opcode, QpType, RecvWR, SendFlags, SendWR
from nodes.lab import open_lab, run_virtually
from nodes.verbs.misuse import buffers
from tests.support.pairs import pair

LOST = "drop rc.send,rc.write from=client nth=1"
UNACKNOWLEDGED = "drop rc.ack from=server nth=1"


def misuses(program, rule=None, prepare=lambda connection: connection.post_receives()):
    async def main():
        async with open_lab() as lab:
            passive, active = await pair(lab, prepare)
            if rule:
                lab.fault(rule)
            await program(passive, active)
            await trio.sleep(5)
            return lab.trace.events("misuse")

    return run_virtually(main, 1)


def changing(opcode, flags=SendFlags.SIGNALED, by_the_peer=False, answer=False, wait=0.001):
    """Changes the buffer's last byte some time after the post."""

    async def program(passive, active):
        target = passive.register(4, Access.ALL)
        source = active.register(bytearray(b"0000"), Access.ALL)
        flag = active.register(1, Access.ALL)
        active.qp.post_send(SendWR(7, opcode, [source.sge()], flags, target.addr, target.rkey))
        await trio.sleep(wait)
        if answer:
            await passive.write(b"1", flag.addr, flag.rkey)
        if by_the_peer:
            await passive.write(b"1", source.addr + 3, source.rkey)
        else:
            source.view[3:] = b"1"

    return program


@pytest.mark.parametrize("flags", [SendFlags.SIGNALED, 0])
@pytest.mark.parametrize("rule", [LOST, UNACKNOWLEDGED])
@pytest.mark.parametrize("opcode", [Opcode.SEND, Opcode.RDMA_WRITE])
def test_a_change_before_the_completion_is_caught_and_names_the_request(opcode, rule, flags):
    (misuse,) = misuses(changing(opcode, flags), rule)
    request = f"{opcode.name} with wr_id 7 on QP 0x11"
    assert misuse["why"].startswith(f"buffer-in-use: the buffer of the {request} (4 bytes at 0x")
    assert (misuse["check"], misuse["node"]) == ("buffer-in-use", "client")
    file, line = misuse["locations"][0].split(":")
    assert file == "test_buffers.py"
    assert "active.qp.post_send(" in linecache.getline(__file__, int(line))


def test_a_change_after_the_completion_is_allowed():
    assert misuses(changing(Opcode.SEND)) == []


def test_inline_data_may_change_at_once():
    assert misuses(changing(Opcode.SEND, SendFlags.INLINE), LOST) == []


def test_what_the_adapter_writes_into_the_buffer_is_not_the_programs_change():
    assert misuses(changing(Opcode.SEND, by_the_peer=True), UNACKNOWLEDGED) == []


def test_an_answer_frees_a_buffer_only_if_the_message_has_arrived():
    assert misuses(changing(Opcode.SEND, answer=True), UNACKNOWLEDGED) == []
    assert len(misuses(changing(Opcode.SEND, answer=True), LOST)) == 1


def test_a_message_that_has_arrived_may_change_while_its_ack_is_on_the_way():
    assert misuses(changing(Opcode.SEND, wait=7e-6)) == []
    assert len(misuses(changing(Opcode.SEND, wait=3e-6))) == 1


@pytest.mark.parametrize(("posts", "reports"), [(1, 1), (2, 0)])
def test_a_receives_buffer_may_change_only_if_it_is_shared(posts, reports):
    async def program(passive, active):
        inbox = passive.register(8, Access.ALL)
        for _ in range(posts):
            passive.qp.post_recv(RecvWR(1, [inbox.sge()]))
        inbox.view[:1] = b"x"
        await active.send(b"hello")

    assert len(misuses(program, prepare=lambda connection: None)) == reports


@pytest.mark.pure
@pytest.mark.parametrize(("changed", "reports"), [(0, 0), (1, 1), (3, 0), (6, 1)])
def test_a_receive_beyond_the_most_that_are_watched_still_shares_its_buffer(
    monkeypatch, changed, reports
):
    monkeypatch.setattr(buffers, "_MOST_RECEIVES", 4)

    async def program(passive, active):
        inbox = passive.register(64, Access.ALL)

        async def post_and_fill(*places):
            for place, length in places:
                passive.qp.post_recv(RecvWR(place, [inbox.sge(8 * place, length)]))
            if changed in dict(places):
                inbox.view[8 * changed] += 1
            for _ in range(4):
                await active.send(b"hi")

        await post_and_fill((0, 8), (1, 8), (2, 8), (7, 8), (0, 4), (3, 8))
        await post_and_fill((3, 4), (6, 8))

    assert len(misuses(program, prepare=lambda connection: None)) == reports


@pytest.mark.parametrize(("length", "found"), [(4000, 0), (4001, 1)])
def test_a_change_at_the_end_of_a_large_receive_counts_only_if_the_message_gets_there(
    length, found
):
    async def program(passive, active):
        target = passive.register(4096, Access.ALL)
        passive.qp.post_recv(RecvWR(9, [target.sge()]))
        target.view[4000] = 1
        source = active.register(length, Access.ALL)
        active.qp.post_send(SendWR(7, Opcode.SEND, [source.sge()], SendFlags.SIGNALED))

    assert len(misuses(program, prepare=lambda connection: None)) == found


@pytest.mark.parametrize(("changed", "found"), [(0, 0), (40, 1), (48, 1), (56, 0)])
def test_datagrams_that_share_the_place_of_their_grhs_are_watched(changed, found):
    async def program(passive, active):
        ends = active.qp, passive.qp
        ours, theirs = (qp.pd.create_qp(qp.recv_cq, None, QpType.UD) for qp in ends)
        ours.connect(), theirs.connect()
        inbox = theirs.pd.reg_mr(64, Access.ALL)
        for at in (40, 48, 56):
            theirs.post_recv(RecvWR(at, [inbox.sge(0, 40), inbox.sge(at, 8)]))
        inbox.view[changed] = 1
        to = {"ah": active.qp.attr.ah, "remote_qpn": theirs.qp_num}
        for at in (40, 48):
            ours.post_send(SendWR(1, Opcode.SEND, [ours.pd.reg_mr(8).sge()], **to))
            assert (await theirs.recv_cq.wait()).check().wr_id == at

    assert len(misuses(program, prepare=lambda connection: None)) == found


def test_a_header_of_a_grhs_size_is_watched_on_a_connection():
    async def program(passive, active):
        inbox = passive.register(48, Access.ALL)
        passive.qp.post_recv(RecvWR(1, [inbox.sge(0, 40), inbox.sge(40, 8)]))
        inbox.view[0] = 1
        await active.send(b"hello")

    assert len(misuses(program, prepare=lambda connection: None)) == 1


async def test_the_target_of_long_writes_stops_paying_for_the_watch(rdma_lab):
    passive, active = await pair(rdma_lab, lambda connection: connection.post_receives())
    target, watch = passive.register(17 << 20, Access.ALL), passive.qp.device.buffers
    for watching in (True, False):
        await active.write(bytes(17 << 20), target.addr, target.rkey)
        assert watch.active == watching
