"""Each mistake gives DAT's own return code, and leaves everything usable."""

import math

import pytest
import trio

from nodes.api.dapl import DatError, EpAttr, EvdFlags, Ia, MemPriv, Profile, RmrTriplet
from tests.support.dat import QUAL, Side, join, returns, sides
from tests.support.pairs import every_fabric


def freed(handle):
    handle.free()
    return handle


def ep_with(s, **handles):
    usual = {"pz": s.pz, "recv_evd": s.receives, "request_evd": s.requests}
    return s.ia.ep_create(**usual | {"connect_evd": s.events} | handles)


UNCONNECTED = {
    "INVALID_PARAMETER": [
        *(lambda s, t=t: s.ep.connect("server", QUAL, t) for t in (0, -1, math.nan, "1", 1e30)),
        lambda s: s.ep.connect("server", 1 << 16),
        lambda s: s.ep.connect("server", QUAL, private_data="text"),
        lambda s: s.ia.psp_create(-1, s.crs),
        lambda s: s.ia.evd_create(0),
        lambda s: s.ia.evd_create(0x4000),
        lambda s: s.ia.evd_create(EvdFlags.DTO, qlen=0),
        lambda s: s.ia.evd_create(EvdFlags.CR, upcall="on_request"),
        lambda s: s.ia.evd_create(EvdFlags.CR, upcall=trio.sleep),
        lambda s: s.events.post_se(),
        lambda s: s.new_ep({"max_recv_iov": 1}),
        lambda s: s.new_ep(EpAttr(max_recv_iov=33)),
        lambda s: s.new_ep(EpAttr(max_rdma_read_in=-1)),
        lambda s: s.pz.lmr_create(0),
        lambda s: s.pz.lmr_create(1 << 40),
        lambda s: s.pz.lmr_create("text"),
        lambda s: s.pz.lmr_create(b"read-only"),
        lambda s: s.pz.lmr_create(8, 0x4),
        lambda s: s.pz.lmr_create(8).segment(4, 5),
        lambda s: s.ep.post_recv([s.pz.lmr_create(8)] * 5),
        lambda s: Ia(s.node, Profile(max_cm_retries=16)),
        lambda s: Ia(s.node, Profile(connect_policy="twice")),
    ],
    "INVALID_ADDRESS": [lambda s: s.ep.connect("nobody", QUAL)],
    "INVALID_STATE": [
        lambda s: s.ep.post_send([]),
        lambda s: s.ep.disconnect(),
        lambda s: s.pz.free(),
        lambda s: s.events.free(),
        lambda s: s.ia.async_evd.free(),
        lambda s: s.ia.close(graceful=True),
        lambda s: (s.ia.rsp_create(0, ep := s.new_ep(), s.crs), ep.free()),
        lambda s: (s.ia.rsp_create(0, ep := s.new_ep(), s.crs), ep.connect("server", QUAL)),
    ],
    "INVALID_HANDLE": [
        lambda s: freed(s.new_ep()).free(),
        lambda s: freed(s.new_ep()).connect("server", QUAL),
        lambda s: freed(s.new_ep()).post_recv([]),
        lambda s: freed(s.new_ep()).get_status(),
        lambda s: freed(s.ia.pz_create()).lmr_create(8),
        lambda s: freed(s.ia.evd_create(EvdFlags.DTO)).dequeue(),
        lambda s: freed(s.ia.psp_create(0, s.crs)).free(),
        lambda s: s.ep.post_recv(freed(s.pz.lmr_create(8))),
        lambda s: s.ep.post_recv(bytearray(8)),
        lambda s: s.ia.psp_create(QUAL, s.events),
        lambda s: ep_with(s, recv_evd=s.events),
        lambda s: ep_with(s, pz=None),
        lambda s: ep_with(s, pz=Ia(s.node).pz_create()),
        lambda s: ((ia := Ia(s.node)).close(), ia.pz_create()),
    ],
    "CONN_QUAL_IN_USE": [lambda s: [s.ia.psp_create(QUAL, s.crs) for _ in range(2)]],
    "PROTECTION_VIOLATION": [lambda s: s.ep.post_recv(s.ia.pz_create().lmr_create(8))],
    "PRIVILEGES_VIOLATION": [lambda s: s.ep.post_recv(s.pz.lmr_create(8, MemPriv.LOCAL_READ))],
    "INSUFFICIENT_RESOURCES": [
        lambda s: [(ep := s.new_ep(EpAttr(max_recv_dtos=1))).post_recv([]), ep.post_recv([])]
    ],
}
CONNECTED = {
    "INVALID_STATE": [
        lambda s: s.ep.connect("server", QUAL),
        lambda s: s.ep.reset(),
        lambda s: s.ia.rsp_create(QUAL, s.ep, s.crs),
        lambda s: s.ep.modify(s.pz, s.receives, s.requests, s.events),
    ],
    "LENGTH_ERROR": [lambda s: s.ep.post_rdma_write(s.pz.lmr_create(9), RmrTriplet(1, 0, 8))],
    "PRIVILEGES_VIOLATION": [lambda s: s.ep.post_send(s.pz.lmr_create(8, MemPriv.LOCAL_WRITE))],
    "INVALID_PARAMETER": [
        lambda s: s.ep.post_rdma_read([], None),
        lambda s: s.ep.post_rdma_read([], RmrTriplet(-1, 0, 8)),
        lambda s: s.ep.post_rdma_read([], RmrTriplet(1, 0, None)),
        lambda s: s.ep.post_send([], flags=0x100),
    ],
}


@pytest.mark.parametrize("code", UNCONNECTED)
async def test_before_connecting(rdma_lab, code):
    server, client = sides(rdma_lab)
    for mistake in UNCONNECTED[code]:
        with returns(code):
            mistake(client)
    await join(server, client)


@pytest.mark.parametrize("code", CONNECTED)
async def test_while_connected(rdma_lab, code):
    _, client = await join(*sides(rdma_lab))
    for mistake in CONNECTED[code]:
        with returns(code):
            mistake(client)
    assert client.ep.get_status()[1:] == (True, True)
    assert client.leaks() == []


async def test_of_two_tasks_that_begin_to_wait_together_the_second_is_refused(rdma_lab):
    side, codes = Side(*rdma_lab.add_nodes("client")), []

    async def wait():
        with pytest.raises(DatError) as caught:
            await side.events.wait(1)
        codes.append(caught.value.code.name)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(wait)
        nursery.start_soon(wait)
    await wait()
    assert codes == ["INVALID_STATE", "TIMEOUT_EXPIRED", "TIMEOUT_EXPIRED"]


@every_fabric
async def test_private_data_fits_exactly_what_the_ia_says(rdma_lab):
    server, client = sides(rdma_lab)
    attr = client.ia.attr
    sizes = attr.max_private_data_size, attr.max_accept_data_size, attr.max_reject_data_size
    assert sizes == ((508, 508, 504) if rdma_lab.fabric == "iwarp" else (56, 196, 144))
    asking, accepting, rejecting = (b"x" * size for size in sizes)
    server.ia.psp_create(QUAL, server.crs)
    with returns("INVALID_PARAMETER"):
        client.ep.connect("server", QUAL, private_data=asking + b"!")
    for answer, data, outcome in (
        (lambda cr, data: cr.reject(data), rejecting, "PEER_REJECTED"),
        (lambda cr, data: cr.accept(server.ep, data), accepting, "ESTABLISHED"),
    ):
        client.ep.reset()
        client.ep.connect("server", QUAL, private_data=asking)
        request = await server.request()
        assert request.private_data == asking
        with returns("INVALID_PARAMETER"):
            answer(request, data + b"!")
        answer(request, data)
        assert (await client.gets(outcome)).private_data == data
        with returns("INVALID_HANDLE"):
            answer(request, b"")


@pytest.mark.parametrize("verb", ["alloc_pd", "create_cq", "create_qp", "modify_qp"])
async def test_a_verb_that_fails_gives_a_return_code(rdma_lab, verb):
    (node,) = rdma_lab.add_nodes("client")
    rdma_lab.fault(f"fail-verb client verb={verb} errno=ENOMEM")
    with returns("INSUFFICIENT_RESOURCES"):
        Side(node)
    assert node.device.qps == {}
