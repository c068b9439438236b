import pytest

from tests.support.pairs import connected


async def exchange(lab):
    server, client = lab.add_nodes(
        "server", "client", cm={"response_timeout": 12, "packet_lifetime": 10}
    )
    lab.fault("drop cm.req nth=1")
    passive, active = await connected(server, client, lambda c: c.post_receives(1, 100_000))
    message = client.rng.randbytes(99_999)
    await active.send(message)
    assert await passive.recv() == message
    assert lab.trace.count("cm.req") >= 2
    return client


async def test_connect_survives_a_lost_req_in_virtual_time(rdma_lab):
    client = await exchange(rdma_lab)
    assert rdma_lab.trace.count("cm.req") == 2
    assert client.time() == pytest.approx(0.024, abs=1e-4)


@pytest.mark.rdma_lab(virtual=False)
async def test_connect_survives_a_lost_req_over_udp(rdma_lab):
    client = await exchange(rdma_lab)
    assert client.address.startswith("127.")
