"""rdma_cm's ids, channels and callbacks, on every fabric."""

import errno

import pytest
import trio

from nodes.api import CmEventType, CmId, ConnParam, Deadlock, EventChannel, QpState, QpType
from nodes.api import PortSpace as Space
from tests.support.pairs import (
    PORT,
    every_fabric,
    fails_with,
    give_qp,
    leaks,
    listening_id,
    next_event,
    routed_id,
)

pytestmark = every_fabric


@pytest.fixture
def nodes(rdma_lab):
    return rdma_lab.add_nodes("server", "client")


def refusal(lab):
    return -errno.ECONNRESET if lab.fabric == "iwarp" else 28


async def connecting(nodes, data=b""):
    cm_id, channel = await routed_id(nodes[1], nodes[0])
    cm_id.connect(ConnParam(private_data=data))
    await trio.sleep(0.01)
    return cm_id, channel


async def test_the_events_of_a_whole_connection(rdma_lab, nodes):
    listener, requests = listening_id(nodes[0], context="mine")
    active, channel = await connecting(nodes)
    event = await next_event(requests, "CONNECT_REQUEST")
    passive = event.id
    assert (event.listen_id, passive.context, passive.remote) == (listener, "mine", active.local)
    give_qp(passive)
    passive.accept()
    await next_event(channel, "ESTABLISHED")
    assert (await next_event(requests, "ESTABLISHED")).id is passive
    assert passive.qp.state == active.qp.state == QpState.RTS
    active.disconnect()
    await next_event(requests, "DISCONNECTED")
    # InfiniBand's CM leaves the QP alone until this side disconnects too.
    assert passive.qp.state == (QpState.ERR if rdma_lab.fabric == "iwarp" else QpState.RTS)
    passive.disconnect()
    await next_event(channel, "DISCONNECTED")
    await trio.sleep(100)
    exits = rdma_lab.trace.events("TIMEWAIT_EXIT")
    assert len(exits) == (0 if rdma_lab.fabric == "iwarp" else 2)


async def test_calls_out_of_order_name_the_state(nodes):
    cm_id = CmId(nodes[1], EventChannel())
    for call in cm_id.resolve_route, cm_id.connect, cm_id.accept, cm_id.reject, cm_id.disconnect:
        with fails_with(errno.EINVAL, "in IDLE"):
            call()
    cm_id.resolve_addr("server", PORT)
    with fails_with(errno.EINVAL, "in ADDR_QUERY"):
        cm_id.listen()
    cm_id.destroy()
    with fails_with(errno.EINVAL, "in DESTROYED"):
        cm_id.bind()


async def test_a_request_is_answered_once(nodes):
    _, requests = listening_id(nodes[0])
    await connecting(nodes)
    passive = (await next_event(requests, "CONNECT_REQUEST")).id
    give_qp(passive)
    with fails_with(errno.EINVAL, "private data"):
        passive.accept(ConnParam(private_data=bytes(600)))
    passive.accept()
    with fails_with(errno.EINVAL, "cannot accept"):
        passive.accept()


async def test_ports_are_per_space_and_free_again_after_destroy(nodes):
    first, second = CmId(nodes[0], EventChannel()), CmId(nodes[0], EventChannel())
    first.bind(PORT)
    CmId(nodes[0], EventChannel(), Space.UDP).bind(PORT)
    with fails_with(errno.EADDRINUSE):
        second.bind(PORT)
    first.destroy()
    second.bind(PORT)
    assert second.local == (nodes[0].address, PORT)


async def test_a_destroyed_id_reports_nothing(nodes):
    events = []
    cm_id = CmId(nodes[1], events.append)
    cm_id.resolve_addr("server", PORT)
    cm_id.destroy()
    await trio.sleep(10)
    assert not events and not leaks(*nodes)


async def test_callbacks_never_nest(nodes):
    log = []

    def on_event(event):
        log.append(f"enter {event.type.name}")
        if event.type == CmEventType.ADDR_RESOLVED:
            event.id.resolve_route()
        elif event.type == CmEventType.ROUTE_RESOLVED:
            give_qp(event.id)
            event.id.connect()
        log.append("leave")

    CmId(nodes[1], on_event).resolve_addr("server", PORT)
    assert not log
    await trio.sleep(1)
    assert log[::2] == ["enter ADDR_RESOLVED", "enter ROUTE_RESOLVED", "enter REJECTED"]
    assert log[1::2] == ["leave"] * 3


async def test_destroying_inside_a_callback_is_a_deadlock_and_returning_true_is_not(
    rdma_lab, nodes
):
    def on_request(event):
        for cm_id in event.id, event.listen_id:
            with pytest.raises(Deadlock, match="return True"):
                cm_id.destroy()
        return True

    listener, _ = listening_id(nodes[0], on_request)
    _, channel = await connecting(nodes)
    await next_event(channel, "REJECTED", refusal(rdma_lab))
    assert leaks(nodes[0]) == [repr(listener)]


async def test_a_callback_short_of_memory_lets_the_client_retry_except_on_iwarp(rdma_lab, nodes):
    verdicts = [-errno.ENOMEM, -errno.EPERM]
    listening_id(nodes[0], lambda event: verdicts.pop(0))
    _, channel = await connecting(nodes)
    await next_event(channel, "REJECTED", refusal(rdma_lab))
    assert verdicts == ([-errno.EPERM] if rdma_lab.fabric == "iwarp" else [])


async def test_migration_takes_waiting_events_and_requests_along(nodes):
    listener, old = listening_id(nodes[0])
    await connecting(nodes, b"early")
    listener.migrate(new := EventChannel())
    event = await next_event(new, "CONNECT_REQUEST")
    assert event.param.private_data.startswith(b"early")
    with pytest.raises(trio.TooSlowError), trio.fail_after(1):
        await old.get()


async def test_a_full_backlog_stalls_a_client_or_on_iwarp_resets_it(rdma_lab, nodes):
    _, requests = listening_id(nodes[0], backlog=1)
    await connecting(nodes, b"first")
    _, channel = await connecting(nodes, b"second")
    await next_event(requests, "CONNECT_REQUEST")  # fetching frees the slot, with no accept
    if rdma_lab.fabric == "iwarp":
        await next_event(channel, "REJECTED", -errno.ECONNRESET)
    else:
        event = await next_event(requests, "CONNECT_REQUEST")
        assert event.param.private_data.startswith(b"second")
        assert nodes[0].time() > 4 and rdma_lab.trace.count("cm.rej") == 0


async def test_a_uc_or_ud_listener_needs_infiniband(rdma_lab, nodes):
    for options in {"port_space": Space.UDP}, {"port_space": Space.IB, "qp_type": QpType.UC}:
        if rdma_lab.fabric == "iwarp":
            with fails_with(errno.EOPNOTSUPP):
                listening_id(nodes[0], **options)
        else:
            assert listening_id(nodes[0], **options)[0].state == "LISTEN"
