"""Letting go of CM ids, inside the CM's callback and outside it."""

import pytest
import trio

from nodes.api.dapl import EventNumber, Ia
from tests.support.dat import QUAL, join, sides
from tests.support.pairs import every_fabric


def logged(lab, event, node, field):
    return [(line["id"], line[field]) for line in lab.trace.events(event, node)]


@every_fabric
async def test_outside_a_callback_the_id_goes_at_once(rdma_lab):
    server, client = await join(*sides(rdma_lab))
    cm_id = client.ep.cm.id
    client.ep.free()
    assert (cm_id.state, client.ep.cm) == ("DESTROYED", None)
    assert logged(rdma_lab, "dapl-cm-destroy", "client", "deferred") == [(cm_id.number, False)]
    await server.gets("DISCONNECTED")


@every_fabric
@pytest.mark.parametrize("close", ["ep", "ia"])
async def test_in_its_own_callback_the_id_stays_until_that_returns(rdma_lab, close):
    server, client = sides(rdma_lab)
    seen = []

    def upcall(event):
        cm_id = event.ep.cm.id
        event.ep.free() if close == "ep" else client.ia.close()
        seen.extend([cm_id, cm_id.state])

    client.events.upcall = upcall
    server.ia.psp_create(QUAL, server.crs)
    client.ep.connect("server", QUAL)
    (await server.request()).accept(server.ep)
    await server.gets("ESTABLISHED")
    await server.gets("DISCONNECTED")
    cm_id, state_in_callback = seen
    assert (state_in_callback, cm_id.state) == ("CONNECT", "DESTROYED")
    assert logged(rdma_lab, "dapl-cm-destroy", "client", "deferred") == [(cm_id.number, True)]
    assert (client.leaks() if close == "ep" else client.node.device.leaks()) == []


@every_fabric
async def test_an_upcall_can_reset_and_connect_again(rdma_lab):
    server, client = sides(rdma_lab)
    numbers = []

    def upcall(event):
        numbers.append(event.number)
        if len(numbers) == 1:
            event.ep.reset()
            event.ep.connect("server", QUAL)

    client.events.upcall = upcall
    server.ia.psp_create(QUAL, server.crs)
    client.ep.connect("server", QUAL + 1)
    (await server.request()).accept(server.ep)
    await server.gets("ESTABLISHED")
    assert numbers == [
        EventNumber.CONNECTION_EVENT_NON_PEER_REJECTED,
        EventNumber.CONNECTION_EVENT_ESTABLISHED,
    ]
    assert len(rdma_lab.trace.events("dapl-ep-reinit")) == 1


@every_fabric
async def test_a_service_point_freed_in_its_upcall_goes_through_the_work_queue(rdma_lab):
    server, client = sides(rdma_lab)

    def upcall(event):
        event.cr.sp.free()
        event.cr.accept(server.ep)

    server.crs.upcall = upcall
    server.ia.psp_create(QUAL, server.crs)
    client.ep.connect("server", QUAL)
    client.new_ep().connect("server", QUAL)
    await server.gets("ESTABLISHED")
    await trio.sleep(1)
    outcomes = sorted(client.events.dequeue().number.name for _ in range(2))
    assert outcomes[0].endswith("ESTABLISHED") and outcomes[1].endswith("REJECTED")
    assert logged(rdma_lab, "dapl-remove-listener", "server", "context") == [(1, "work-queue")]
    assert server.leaks() == client.leaks() == []


async def test_outside_a_callback_the_old_removal_is_harmless(rdma_lab):
    await join(*sides(rdma_lab, listener_removal="in-callback"))
    assert logged(rdma_lab, "dapl-remove-listener", "server", "context") == [(1, "caller")]


async def test_the_debug_log_is_off_unless_asked_for(rdma_lab):
    server, client = sides(rdma_lab)
    client.ia.profile = Ia(client.node).profile
    await join(server, client)
    server.ep.disconnect()
    await server.gets("DISCONNECTED")
    assert {line["node"] for line in rdma_lab.trace.events("dapl-cm-destroy")} == {"server"}


@every_fabric
@pytest.mark.parametrize("provider", [False, True])
async def test_closing_an_ia_frees_what_is_pending(rdma_lab, provider):
    server, client = sides(rdma_lab)
    server.ia.rsp_create(QUAL, server.ep, server.crs)
    server.ia.rsp_create(QUAL + 1, server.new_ep(), server.crs)
    server.ia.psp_create(QUAL + 2, server.crs, provider)
    client.ep.connect("server", QUAL)
    client.new_ep().connect("server", QUAL + 2)
    await server.crs.wait(threshold=2)
    assert server.leaks() == []
    for _ in range(2):
        assert (await client.events.wait(1)).number.name.endswith("REJECTED")
