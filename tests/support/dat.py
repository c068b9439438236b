"""DAT endpoints for tests."""

from contextlib import contextmanager

import pytest
from msgspec.structs import replace

from nodes.api.dapl import KDAPL_2005, DatError, EvdFlags, EventNumber, Ia

QUAL = 7000


class Side:
    """An IA with one endpoint, and an EVD for each kind of event."""

    def __init__(self, node, attr=None, base=KDAPL_2005, **profile):
        self.node = node
        self.ia = ia = Ia(node, replace(base, cm_debug=True, **profile))
        self.pz = ia.pz_create()
        self.receives, self.requests = ia.evd_create(EvdFlags.DTO), ia.evd_create(EvdFlags.DTO)
        self.events, self.crs = ia.evd_create(EvdFlags.CONNECTION), ia.evd_create(EvdFlags.CR)
        self.ep = self.new_ep(attr)

    def new_ep(self, attr=None):
        return self.ia.ep_create(self.pz, self.receives, self.requests, self.events, attr)

    async def gets(self, name):
        event = await self.events.wait(86400)
        assert event.number == EventNumber[f"CONNECTION_EVENT_{name}"], event
        return event

    async def request(self):
        return (await self.crs.wait(86400)).cr

    def leaks(self):
        """What its node still holds once the IA is closed."""
        self.ia.close()
        return self.node.device.leaks() + self.node.device.stack.cm.leaks()


def sides(lab, attr=None, **profile):
    return [Side(node, attr, **profile) for node in lab.add_nodes("server", "client")]


async def join(server, client, timeout=float("inf")):
    with server.ia.psp_create(QUAL, server.crs):
        client.ep.connect(server.node, QUAL, timeout)
        (await server.request()).accept(server.ep)
        await client.gets("ESTABLISHED")
        await server.gets("ESTABLISHED")
    return server, client


@contextmanager
def returns(code):
    with pytest.raises(DatError) as caught:
        yield
    assert caught.value.code.name == code, caught.value
