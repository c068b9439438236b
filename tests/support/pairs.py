"""Two connected nodes, on any fabric."""

from contextlib import contextmanager

import pytest
import trio

from nodes import api

FABRICS = ["roce", "ib", "iwarp"]
every_fabric = pytest.mark.parametrize("rdma_fabric", FABRICS)
ib_fabrics = pytest.mark.parametrize("rdma_fabric", ["roce", "ib"])
PORT = 7000
PATIENCE = 2000  # seconds: longer than any of the protocols' timers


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


async def pair(lab, prepare=lambda connection: None, **param):
    """`connected`, on two new nodes named server and client."""
    return await connected(*lab.add_nodes("server", "client"), prepare, **param)


async def completions(cq, count):
    with trio.fail_after(PATIENCE):
        return [await cq.wait() for _ in range(count)]


async def outcomes(cq, count):
    """The wr_id and status of the next completions."""
    return [(wc.wr_id, wc.status) for wc in await completions(cq, count)]


async def next_event(channel, name, status=0):
    with trio.fail_after(PATIENCE):
        event = await channel.get()
    assert (event.type.name, event.status) == (name, status)
    return event


async def routed_id(node, peer, port=PORT, *, qp=True, **options):
    """An id that is ready to connect, and its channel."""
    channel = api.EventChannel()
    cm_id = api.CmId(node, channel, **options)
    cm_id.resolve_addr(peer, port)
    await next_event(channel, "ADDR_RESOLVED")
    cm_id.resolve_route()
    await next_event(channel, "ROUTE_RESOLVED")
    if qp:
        give_qp(cm_id)
    return cm_id, channel


def give_qp(cm_id):
    return cm_id.create_qp(cm_id.node.alloc_pd(), cm_id.node.create_cq())


def listening_id(node, target=None, backlog=0, port=PORT, **options):
    """A listening id, and its channel or callback."""
    target = target or api.EventChannel()
    cm_id = api.CmId(node, target, **options)
    cm_id.bind(port)
    cm_id.listen(backlog)
    return cm_id, target


def leaks(*nodes):
    return [leak for node in nodes for leak in node.device.leaks() + node.device.stack.cm.leaks()]


@contextmanager
def fails_with(number, match=None):
    """The block must raise VerbsError with that errno."""
    with pytest.raises(api.VerbsError, match=match) as caught:
        yield
    assert caught.value.errno == number
