"""Two connected nodes, on any fabric."""

import pytest
import trio

from nodes import api

FABRICS = ["roce", "ib", "iwarp"]
every_fabric = pytest.mark.parametrize("rdma_fabric", FABRICS)
ib_fabrics = pytest.mark.parametrize("rdma_fabric", ["roce", "ib"])
PORT = 7000


async def connected(server, client, prepare=lambda connection: None, **param):
    """The server's and the client's Connection. `prepare` sees each before it connects."""
    with api.listen(server, PORT) as listener:
        active = await api.resolve(client, server, PORT)
        prepare(active)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: active.connect(**param))
            passive = await listener.get_request()
            prepare(passive)
            await passive.accept(**param)
    return passive, active
