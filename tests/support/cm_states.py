"""Brings an id to any state of the InfiniBand CM, against a scripted peer."""

import trio

from nodes.api import ConnParam, PortSpace
from tests.support.pairs import PORT, give_qp, listening_id, next_event, routed_id
from tests.support.scripted import FIRST_PSN, PEER_GUID, PEER_ID, PEER_QPN, QPN, Peer, ip_header
from tests.support.scripted import mad as in_mad
from tests.support.scripted import req as linux_req
from wire.layers.cm import DREP, DREQ, MRA, REJ, REP, RTU, SIDR_REP, SIDR_REQ


class Call:
    """One id, its channel, and the peer at the other end. Messages are named as in `sends`."""

    def __init__(self, lab, mtu=4096, **settings):
        self.lab = lab
        (self.node,) = lab.add_nodes("node", mtu=mtu, cm=settings)
        self.peer = Peer(lab, self.node)
        self.id = self.listener = self.channel = None
        self.comm_id = 0

    def message(self, name, **fields):
        ids = {"local_comm_id": PEER_ID, "remote_comm_id": self.comm_id}
        if name == "REQ":
            return linux_req(self.peer, **fields)
        service = PortSpace.UDP << 16 | PORT
        layer, usual = {
            "MRA_REQ": (MRA, ids | {"message": 0, "service_timeout": 24}),
            "MRA_REP": (MRA, ids | {"message": 1, "service_timeout": 24}),
            "REJ": (REJ, ids | {"reason": 28}),
            "REJ_STALE": (REJ, ids | {"reason": 10}),
            "REP": (REP, ids | _REP),
            "RTU": (RTU, ids),
            "DREQ": (DREQ, ids | {"remote_qpn": QPN}),
            "DREP": (DREP, ids),
            "SIDR_REQ": (SIDR_REQ, {"request_id": PEER_ID, "service_id": service}),
            "SIDR_REP": (SIDR_REP, {"request_id": self.comm_id, "service_id": service}),
        }[name]
        if layer is SIDR_REQ:
            usual["private_data"] = ip_header(self.peer)
        return layer(**usual | fields)

    def sends(self, name, **fields):
        self.peer.sends(in_mad(self.message(name, **fields)))

    async def connect(self, qp=True, port_space=PortSpace.TCP, **param):
        """Gives the REQ or SIDR_REQ."""
        self.id, self.channel = await routed_id(self.node, "peer", qp=qp, port_space=port_space)
        self.id.connect(ConnParam(**{"qp_num": QPN} | param))
        first = await self.peer.gets("cm.req,cm.sidr-req")
        self.comm_id = first.local_comm_id if port_space == PortSpace.TCP else first.request_id
        return first

    async def be_asked(self, name="REQ", **fields):
        """Gives the CONNECT_REQUEST."""
        space = PortSpace.TCP if name == "REQ" else PortSpace.UDP
        self.listener, self.channel = listening_id(self.node, port_space=space)
        self.sends(name, **fields)
        event = await self.told("CONNECT_REQUEST")
        self.id, self.comm_id = event.id, self.lab.trace.events("cm-state")[-1]["comm_id"]
        give_qp(self.id)
        return event

    async def told(self, name, status=0):
        return await next_event(self.channel, name, status)

    async def events(self, seconds=0.001):
        """The name and status of all that the program is told in that time."""
        told = []
        with trio.move_on_after(seconds):
            while True:
                event = await self.channel.get()
                told.append((event.type.name, event.status))
        return told

    async def answers(self, seconds=0.001):
        return [heard.kinds[0].removeprefix("cm.") for heard in await self.peer.gets_all(seconds)]

    @property
    def state(self):
        """By the event log."""
        changes = [e for e in self.lab.trace.events("cm-state") if e["comm_id"] == self.comm_id]
        return changes[-1]["new"]


_REP = {
    "local_qpn": PEER_QPN,
    "local_ca_guid": PEER_GUID,
    "starting_psn": FIRST_PSN,
    "target_ack_delay": 15,
    "responder_resources": 1,
    "initiator_depth": 1,
}

# Lower case is a call on the id, and upper case a message from the peer.
WAYS = {
    "REQ_SENT": "connect",
    "MRA_REQ_RCVD": "connect MRA_REQ",
    "REP_RCVD": "connect REP",
    "MRA_REP_SENT": "connect REP",
    "REQ_RCVD": "REQ",
    "MRA_REQ_SENT": "REQ",
    "REP_SENT": "REQ accept",
    "MRA_REP_RCVD": "REQ accept MRA_REP",
    "ESTABLISHED": "connect REP",
    "ESTABLISHED passive": "REQ accept RTU",
    "DREQ_SENT": "connect REP disconnect",
    "DREQ_SENT passive": "REQ accept RTU disconnect",
    "DREQ_RCVD": "REQ accept RTU DREQ",
    "TIMEWAIT": "REQ accept RTU DREQ disconnect",
    "IDLE": "connect REJ",
    "SIDR_REQ_SENT": "connect",
    "SIDR_REQ_RCVD": "SIDR_REQ",
}


async def reach(lab, state, **settings):
    """A call in that state, with its events and packets so far taken."""
    # The MRA is armed as the message arrives, so only an id without one rests in these two.
    call = Call(lab, **{"mra": state not in ("REQ_RCVD", "REP_RCVD")} | settings)
    opening, *steps = WAYS[state].split()
    if opening == "connect":
        space = PortSpace.UDP if state.startswith("SIDR") else PortSpace.TCP
        await call.connect(state not in ("REP_RCVD", "MRA_REP_SENT"), space)
    else:
        await call.be_asked(opening)
    for step in steps:
        call.sends(step) if step.isupper() else getattr(call.id, step)()
        await call.events(10e-6)
    await call.answers(10e-6)
    assert call.state == state.split()[0]
    return call
