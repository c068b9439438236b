"""UC and UD."""

import errno

import pytest
import trio
from scapy.layers.inet import IP
from scapy.layers.inet6 import IPv6

from nodes import api
from nodes.api import Access, Opcode, QpState, QpType, RecvWR, SendWR, Sge
from nodes.api import WcStatus as Wc
from tests.support.pairs import PORT, completions, fails_with, ib_fabrics, leaks
from tests.support.scripted import MTU, PEER_QPN, QPN, Rig, drops, packet, pattern, psn
from wire.ib.opcodes import UC, UD, Op
from wire.layers.transport import DETH, GRH, RETH, ImmDt

OK, FLUSHED = Wc.SUCCESS, Wc.WR_FLUSH_ERR
FULL, QKEY = pattern(MTU), 0x1234


def datagram(data, qkey=QKEY, **fields):
    return packet(UD | Op.SEND_ONLY, 77, DETH(qkey=qkey, sqpn=PEER_QPN), data, **fields)


def ud_rig(lab, **attributes):
    rig = Rig(lab, QpType.UD, qkey=QKEY, **attributes)
    return rig, {"ah": rig.node.create_ah("peer"), "remote_qpn": PEER_QPN}


async def test_uc_completes_as_it_sends_and_never_repeats(rdma_lab):
    rig = Rig(rdma_lab, QpType.UC)
    rig.post(Opcode.SEND, MTU + 1)
    rig.post(Opcode.RDMA_WRITE_WITH_IMM, imm_data=7)
    assert await rig.sent() == [(1, OK), (2, OK)]
    await rig.peer.gets("uc.send.first", opcode=0x20, psn=psn(0))
    await rig.peer.gets("uc.send.last", psn=psn(1), ackreq=0)
    await rig.peer.gets("uc.write.only", opcode=0x2B, psn=0, imm_data=7, length=8)
    await rig.peer.gets_nothing(60)


@pytest.mark.parametrize(
    ("qp_type", "opcode"),
    [
        (QpType.UC, Opcode.RDMA_READ),
        (QpType.UC, Opcode.ATOMIC_FETCH_AND_ADD),
        (QpType.UC, Opcode.SEND_WITH_INV),
        (QpType.UD, Opcode.RDMA_WRITE),
    ],
)
async def test_what_a_service_cannot_carry_is_refused(rdma_lab, qp_type, opcode):
    with fails_with(errno.EOPNOTSUPP, opcode.name):
        Rig(rdma_lab, qp_type).post(opcode)


@pytest.mark.parametrize("lost", [0, 1, 2])
async def test_uc_loses_the_whole_message_and_reuses_its_receive(rdma_lab, lost):
    rig = Rig(rdma_lab, QpType.UC)
    rig.post_recv(1)
    rig.post_recv(2)
    places = Op.SEND_FIRST, Op.SEND_MIDDLE, Op.SEND_LAST
    rig.peer.sends(*[packet(UC | op, n, FULL) for n, op in enumerate(places) if n != lost])
    rig.peer.sends(packet(UC | Op.SEND_ONLY, 3, b"next", ackreq=1))
    wc = await rig.recv_cq.wait()
    assert (wc.wr_id, wc.status, wc.byte_len, rig.memory[:4]) == (1, OK, 4, b"next")
    await rig.peer.gets_nothing()
    assert await rig.received() == []


async def test_uc_drops_what_rc_would_nak_and_carries_on(rdma_lab):
    rig = Rig(rdma_lab, QpType.UC)
    rig.peer.sends(packet(UC | Op.SEND_ONLY, 0, b"no receive"))
    rig.peer.sends(packet(UC | Op.WRITE_ONLY, 1, RETH(rkey=1, length=4), b"data"))
    await rig.peer.gets_nothing()
    rig.post_recv(1, 4)
    rig.peer.sends(packet(UC | Op.SEND_ONLY, 2, b"too long"))
    await rig.peer.gets_nothing()
    assert drops(rig.node) == {"no_receive": 1, "access": 1, "invalid_request": 1}
    assert not any(rig.memory)
    rig.peer.sends(packet(UC | Op.WRITE_ONLY_IMM, 50, rig.reth(4), ImmDt(), b"data"))
    assert (await rig.received(), rig.memory[:4]) == ([(1, OK)], b"data")


@pytest.mark.parametrize("qp_type", [QpType.UC, QpType.UD])
async def test_a_failed_send_stops_only_the_send_queue(rdma_lab, qp_type):
    rig = Rig(rdma_lab, qp_type, qkey=QKEY)
    to = {"ah": rig.node.create_ah("peer"), "remote_qpn": PEER_QPN}
    rig.post_recv(9)
    rig.post(**to)
    rig.qp.post_send(SendWR(50, Opcode.SEND, [Sge(0, 4, 0xBAD)], **to))
    rig.post(**to)
    assert await rig.sent() == [(1, OK), (50, Wc.LOC_PROT_ERR), (2, FLUSHED)]
    assert rig.qp.state == QpState.SQE
    rig.peer.sends(datagram(b"") if qp_type == QpType.UD else packet(UC | Op.SEND_ONLY, 0))
    assert await rig.received() == [(9, OK)]
    rig.qp.modify(QpState.RTS)
    rig.post(**to)
    assert [heard.psn for heard in await rig.peer.gets_all()] == [psn(0), psn(1)]


async def test_a_faulty_receive_fails_a_ud_qp(rdma_lab):
    rig, _ = ud_rig(rdma_lab)
    rig.qp.post_recv(RecvWR(1, [Sge(0, 100, 0xBAD)]))
    rig.peer.sends(datagram(b"data"))
    assert (await rig.received(), rig.qp.state) == ([(1, Wc.LOC_PROT_ERR)], QpState.ERR)


async def test_ud_names_its_sender_and_a_high_qkey_bit_means_its_own(rdma_lab):
    rig, to = ud_rig(rdma_lab)
    rig.post(length=3, remote_qkey=0x55, **to)
    rig.post(Opcode.SEND_WITH_IMM, MTU, remote_qkey=0x80000055, imm_data=9, **to)
    rig.post(length=MTU + 1, **to)
    await rig.peer.gets("ud.send.only", opcode=0x64, sqpn=QPN, qkey=0x55, padcount=1)
    await rig.peer.gets("ud.send.only", opcode=0x65, dqpn=PEER_QPN, qkey=QKEY, imm_data=9)
    assert await rig.sent() == [(1, OK), (2, OK), (3, Wc.LOC_LEN_ERR)]
    assert rig.qp.state == QpState.SQE
    await rig.peer.gets_nothing()
    with fails_with(errno.EINVAL, "needs ah"):
        rig.post()


async def test_ud_drops_and_counts_what_it_cannot_take(rdma_lab):
    rig, _ = ud_rig(rdma_lab)
    rig.peer.sends(datagram(b"none"))
    await rig.peer.gets_nothing()
    rig.post_recv(1, 44)
    rig.peer.sends(datagram(b"key!", QKEY + 1), datagram(b"fiver"), datagram(FULL + b"more"))
    await rig.peer.gets_nothing()
    assert drops(rig.node) == {"no_receive": 1, "bad_qkey": 1, "invalid_request": 2}
    assert not any(rig.memory)
    rig.peer.sends(datagram(b"fits", solicited=1))
    wc = await rig.recv_cq.wait()
    assert (wc.byte_len, wc.src_qp, wc.solicited, rig.memory[40:44]) == (44, 0x99, True, b"fits")


async def ud_echo(lab, **settings):
    """Finds a server by SIDR and has it echo. Gives the nodes, and the server's receive."""
    server, client = lab.add_nodes("server", "client", **settings)
    with api.listen(server, PORT, qp_type=QpType.UD) as listener:
        active = await api.resolve(client, server, PORT, qp_type=QpType.UD)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(active.connect)
            passive = await listener.get_request()
            await passive.accept()
    async with passive, active:
        theirs, ours = passive.register(44), active.register(bytearray(44) + b"ping")
        passive.qp.post_recv(RecvWR(1, [theirs.sge()]))
        active.qp.post_recv(RecvWR(2, [ours.sge(0, 44)]))
        to = {"ah": active.param.ah, "remote_qpn": active.param.qp_num}
        await active.execute(
            SendWR(0, Opcode.SEND, [ours.sge(44)], remote_qkey=active.param.qkey, **to)
        )
        (wc,) = await completions(passive.qp.recv_cq, 1)
        back = {"ah": wc.ah, "remote_qpn": wc.src_qp, "remote_qkey": 0x01234567}
        await passive.execute(SendWR(0, Opcode.SEND, [theirs.sge(40)], **back))
        await completions(active.qp.recv_cq, 1)
        assert ours.view[40:44] == b"ping"
    assert not leaks(server, client)
    return server, client, wc, bytes(theirs.view[:40])


async def test_on_roce_the_ipv4_header_ends_the_grh(rdma_lab):
    server, client, wc, grh = await ud_echo(rdma_lab)
    (sent,) = rdma_lab.trace.packets("ud.send", "client")
    assert (wc.grh, grh[20:]) == (True, sent.data[14:34])
    assert (IP(grh[20:]).src, IP(grh[20:]).dst) == (client.address, server.address)


@pytest.mark.rdma_lab(ipv6=True)
async def test_on_roce_the_ipv6_header_is_the_grh(rdma_lab):
    server, client, _, grh = await ud_echo(rdma_lab)
    assert grh == next(rdma_lab.trace.packets("ud.send", "client")).data[14:54]
    assert (IPv6(grh).src, IPv6(grh).dst) == (client.address, server.address)


@pytest.mark.rdma_lab(fabric="ib")
@pytest.mark.parametrize("routed", [False, True])
async def test_on_infiniband_there_is_a_grh_only_if_the_packet_had_one(rdma_lab, routed):
    *_, wc, grh = await ud_echo(rdma_lab, ib={"grh": routed})
    assert (wc.grh, GRH(grh).nexthdr) == (routed, 0x1B if routed else 0)


@ib_fabrics
async def test_uc_connects_through_the_cm_and_paces_a_long_write(rdma_lab):
    server, client = rdma_lab.add_nodes("server", "client", mtu=256)
    with api.listen(server, PORT, qp_type=QpType.UC) as listener:
        active = await api.resolve(client, server, PORT, qp_type=QpType.UC)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(active.connect)
            passive = await listener.get_request()
            passive.post_receives()
            await passive.accept()
    data = pattern(300_000)
    target, start = passive.register(len(data), Access.ALL), client.time()
    await active.write(data, target.addr, target.rkey)
    assert client.time() > start
    await active.send(b"done")
    assert (await passive.recv(), bytes(target.view)) == (b"done", data)
    assert rdma_lab.trace.count("rc") == 0


async def test_a_datagram_beyond_the_mtu_is_dropped_though_the_receive_would_hold_it(rdma_lab):
    rig = Rig(rdma_lab, QpType.UD)
    rig.post_recv()
    rig.peer.sends(packet(UD | Op.SEND_ONLY, 0, DETH(qkey=0), b"x" * 260))
    assert (await rig.received(), drops(rig.node)) == ([], {"invalid_request": 1})
