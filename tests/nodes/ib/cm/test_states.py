"""Every message, and a destroy, in every state. The expectations are from Linux's cm.c."""

import pytest

from tests.support.cm_states import WAYS, reach
from tests.support.pairs import leaks
from tests.support.scripted import PEER_ID, QPN, Peer, drops, mad

REQUESTING = "REQ_SENT", "MRA_REQ_RCVD"
ASKED = "REQ_RCVD", "MRA_REQ_SENT"
REPLYING = "REP_SENT", "MRA_REP_RCVD"
REPLIED_TO = "REP_RCVD", "MRA_REP_SENT"
ESTABLISHED = "ESTABLISHED", "ESTABLISHED passive"
LEAVING = "DREQ_SENT", "DREQ_SENT passive"
UNPAIRED = *REQUESTING, "IDLE", "SIDR_REQ_SENT"  # the peer's ID is not known
MESSAGES = "REQ", "MRA_REQ", "MRA_REP", "REJ", "REJ_STALE", "REP", "RTU", "DREQ", "DREP", "SIDR_REP"

# states, message: the next state, the answer, the event. Whatever is not here is dropped.
ROWS = [
    (["MRA_REQ_SENT"], "REQ", None, "mra", None),
    (["REQ_SENT"], "MRA_REQ", "MRA_REQ_RCVD", None, None),
    (["REP_SENT"], "MRA_REP", "MRA_REP_RCVD", None, None),
    (REQUESTING, "REP", "ESTABLISHED", "rtu", ("ESTABLISHED", 0)),
    (ESTABLISHED, "REP", None, "rtu", None),
    (["MRA_REP_SENT"], "REP", None, "mra", None),
    (REPLYING, "RTU", "ESTABLISHED", None, ("ESTABLISHED", 0)),
    (REPLYING + ESTABLISHED + LEAVING, "DREQ", "DREQ_RCVD", None, ("DISCONNECTED", 0)),
    (["TIMEWAIT", *UNPAIRED], "DREQ", None, "drep", None),
    (LEAVING, "DREP", "TIMEWAIT", None, ("DISCONNECTED", 0)),
    (["DREQ_RCVD"], "DREP", "TIMEWAIT", None, None),
    (REQUESTING + ASKED + REPLYING, "REJ", "IDLE", None, ("REJECTED", 28)),
    (REPLIED_TO + ESTABLISHED + LEAVING, "REJ", "TIMEWAIT", None, ("REJECTED", 28)),
    (
        REQUESTING + ASKED + REPLYING + REPLIED_TO + ESTABLISHED + LEAVING,
        "REJ_STALE",
        "TIMEWAIT",
        None,
        ("REJECTED", 10),
    ),
    (["SIDR_REQ_SENT"], "SIDR_REP", "IDLE", None, ("ESTABLISHED", 0)),
    # With no listener, a REQ that is no duplicate is refused; in timewait it is a new request.
    ([*UNPAIRED, "SIDR_REQ_RCVD"], "REQ", None, "rej", None),
    (["TIMEWAIT"], "REQ", None, None, ("CONNECT_REQUEST", 0)),
]
EFFECTS = {(state, message): effect for states, message, *effect in ROWS for state in states}


@pytest.mark.parametrize(("state", "message"), EFFECTS)
async def test_a_message_that_matters(rdma_lab, state, message):
    call, (following, answer, event) = await reach(rdma_lab, state), EFFECTS[state, message]
    call.sends(message)
    assert await call.events() == [event] * bool(event)
    assert await call.answers() == [answer] * bool(answer)
    assert (call.state, drops(call.node)) == (following or state.split()[0], {})


@pytest.mark.parametrize("state", WAYS)
async def test_every_other_message_is_a_counted_drop(rdma_lab, state):
    call = await reach(rdma_lab, state)
    strays = [message for message in MESSAGES if (state, message) not in EFFECTS]
    for message in strays:
        call.sends(message)
    assert (await call.events(), await call.answers()) == ([], [])
    assert (call.state, drops(call.node)) == (state.split()[0], {"stray_cm": len(strays)})


@pytest.mark.parametrize("state", ["REQ_SENT", "REP_SENT", "ESTABLISHED", "DREQ_SENT"])
async def test_a_stranger_with_the_right_ids_changes_nothing(rdma_lab, state):
    call = await reach(rdma_lab, state)
    stranger = Peer(rdma_lab, call.node, "stranger")
    stranger.sends(*[mad(call.message(name)) for name in MESSAGES[1:]])
    assert (await call.events(), await call.answers(), call.state) == ([], [], state)


async def test_the_right_peer_with_a_wrong_id_or_qpn_changes_nothing(rdma_lab):
    call = await reach(rdma_lab, "ESTABLISHED")
    call.sends("DREQ", remote_qpn=QPN + 1)
    call.sends("REJ", local_comm_id=PEER_ID + 1)
    call.sends("REJ", remote_comm_id=0, reason=4)  # and no GUID
    await call.peer.gets_nothing()
    call.sends("DREQ", local_comm_id=5)
    await call.peer.gets("cm.drep", local_comm_id=call.comm_id, remote_comm_id=5, tid=0x7777)
    assert (await call.events(), call.state) == ([], "ESTABLISHED")


FAREWELLS = {
    **dict.fromkeys(REQUESTING, ("cm.rej", {"reason": 4, "message": 2, "remote_comm_id": 0})),
    **dict.fromkeys(ASKED, ("cm.rej", {"reason": 28, "message": 0})),
    **dict.fromkeys(REPLIED_TO, ("cm.rej", {"reason": 28, "message": 1})),
    **dict.fromkeys(REPLYING, ("cm.rej", {"reason": 28, "message": 2})),
    **dict.fromkeys(ESTABLISHED, ("cm.dreq", {"remote_comm_id": PEER_ID, "remote_qpn": 0x99})),
    "DREQ_RCVD": ("cm.drep", {"remote_comm_id": PEER_ID}),
    "SIDR_REQ_RCVD": ("cm.sidr-rep", {"status": 2, "request_id": PEER_ID}),
}


@pytest.mark.parametrize("state", WAYS)
async def test_destroy_says_farewell_once_and_leaves_nothing(rdma_lab, state):
    call = await reach(rdma_lab, state)
    for cm_id in filter(None, (call.id, call.listener)):
        cm_id.destroy()
    if state in FAREWELLS:
        kind, fields = FAREWELLS[state]
        farewell = await call.peer.gets(kind, **fields)
        if state in REQUESTING:
            assert farewell.info[: farewell.info_length] == call.node.port.host.guid.to_bytes(8)
    assert (await call.events(2000), await call.answers()) == ([], [])
    assert not [leak for leak in leaks(call.node) if leak.lower().startswith("cm")]
