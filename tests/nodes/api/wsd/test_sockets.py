"""Winsock Direct, call by call."""

import random
from contextlib import contextmanager

import pytest
import trio

from nodes import api
from nodes.api.wsd import (
    Condition,
    NetworkEvent,
    Socket,
    SocketState,
    Wsa,
    WsaError,
    wait_for_events,
)
from nodes.api.wsd.stream import HEADER, MAGIC, MAX_PAYLOAD, SEND_BUFFER, WINDOW, Kind
from tests.support.pairs import ib_fabrics

PORT = 5001
FD = NetworkEvent


@contextmanager
def fails(code):
    with pytest.raises(WsaError) as caught:
        yield
    assert caught.value.code == code


async def quiet():
    await trio.sleep(0.01)  # virtual time, in which all that is under way happens


def listening(node, backlog=8):
    listener = Socket(node)
    listener.bind(PORT)
    listener.listen(backlog)
    return listener


async def connecting(node, peer="server"):
    socket = Socket(node)
    socket.event_select(FD.FD_CONNECT)
    with fails(Wsa.WSAEWOULDBLOCK):
        await socket.connect(peer, PORT)
    await quiet()
    return socket


async def outcome(socket):
    await wait_for_events([socket])
    return socket.enum_network_events()[FD.FD_CONNECT]


async def pair(lab):
    server, client = lab.add_nodes("server", "client")
    active = Socket(client)
    async with listening(server) as listener, trio.open_nursery() as nursery:
        nursery.start_soon(active.connect, server, PORT)
        passive = await listener.accept()
    return passive, active


async def read_all(socket, sizes=(65536,)):
    data = bytearray()
    while part := await socket.recv(sizes[len(data) % len(sizes)]):
        data += part
    return data


def reasons(lab):
    return [event["status"] for event in lab.trace.events("REJECTED")]


def leaks(lab):
    devices = [lab.node(name).device for name in ("server", "client")]
    return [leak for device in devices for leak in device.leaks() + device.stack.cm.leaks()]


# Connecting


@ib_fabrics
async def test_a_request_and_its_answer(rdma_lab):
    passive, active = await pair(rdma_lab)
    assert passive.getpeername() == active.getsockname()
    assert active.getpeername() == passive.getsockname() == (passive.node.address, PORT)
    async with passive, active:
        assert await active.send(b"question") == 8
        active.shutdown()
        assert await read_all(passive) == b"question"
        await passive.send(b"answer")
        assert (await active.recv(2), await active.recv(9)) == (b"an", b"swer")
    assert not leaks(rdma_lab)


@ib_fabrics
@pytest.mark.parametrize(
    ("patched", "reason", "code"), [(False, 28, Wsa.WSAECONNREFUSED), (True, 8, Wsa.WSAECONNRESET)]
)
async def test_a_full_backlog_looks_like_no_listener(rdma_lab, patched, reason, code):
    server, client = rdma_lab.add_nodes("server", "client", wsd={"backlog_patch": patched})
    assert await outcome(await connecting(client)) == code
    listener = listening(server, backlog=1)
    queued, refused = await connecting(client), await connecting(client)
    assert await outcome(refused) == code
    assert reasons(rdma_lab) == [8, reason]
    assert (queued.state, refused.state) == (SocketState.CONNECT, SocketState.BIND)
    await listener.accept()  # which frees the slot
    assert await outcome(queued) == Wsa.NO_ERROR
    port = refused.getsockname().port
    with fails(Wsa.WSAEWOULDBLOCK):
        await refused.connect(server, PORT)
    assert (await listener.accept()).getpeername().port == port
    assert await outcome(refused) == Wsa.NO_ERROR


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize(
    ("reason", "code"), [(4, Wsa.WSAETIMEDOUT), (3, Wsa.WSAECONNREFUSED), (28, Wsa.WSAECONNREFUSED)]
)
async def test_the_patch_leaves_other_rejects_alone(rdma_lab, patched, reason, code):
    server, client = rdma_lab.add_nodes("server", "client", wsd={"backlog_patch": patched})
    listener = api.CmId(server, lambda event: event.id.reject(reason=reason))
    listener.bind(PORT)
    listener.listen()
    socket = Socket(client)
    with fails(code):
        await socket.connect(server, PORT)
    assert (socket.state, reasons(rdma_lab)) == (SocketState.BIND, [reason])


@pytest.mark.parametrize("patched", [False, True])
async def test_a_queued_connect_times_out_unanswered(rdma_lab, patched):
    server, client = rdma_lab.add_nodes("server", "client", wsd={"backlog_patch": patched})
    async with listening(server) as listener, Socket(client) as socket:
        with fails(Wsa.WSAETIMEDOUT):
            await socket.connect(server, PORT)
        assert client.time() == pytest.approx(5 * 4.096e-6 * (2**18 + 2 * 2**16), abs=0.01)
        await quiet()
        assert [packet.kinds[0] for packet in rdma_lab.trace.packets()] == (
            ["cm.req"] * 5 + ["cm.rej"]
        )
        with fails(Wsa.WSAECONNRESET):
            await listener.accept()
    assert not leaks(rdma_lab)


async def test_a_condition_defers_rejects_and_accepts(rdma_lab):
    server, client = rdma_lab.add_nodes("server", "client")
    listener = listening(server)
    first, second = await connecting(client), await connecting(client)
    asked = []
    for _ in range(2):
        with fails(Wsa.WSATRY_AGAIN):
            await listener.accept(lambda peer: asked.append(peer) or Condition.CF_DEFER)
    assert asked == [first.getsockname()] * 2
    assert rdma_lab.trace.count("cm.mra") == 1
    with fails(Wsa.WSAEINVAL):
        await listener.accept(lambda peer: None)
    with fails(Wsa.WSAECONNREFUSED):
        await listener.accept(lambda peer: Condition.CF_REJECT)
    await listener.accept(lambda peer: Condition.CF_ACCEPT)
    assert [await outcome(first), await outcome(second)] == [Wsa.WSAECONNREFUSED, Wsa.NO_ERROR]
    assert reasons(rdma_lab) == [28]


async def test_a_lower_backlog_rejects_the_newest_and_closing_rejects_all(rdma_lab):
    server, client = rdma_lab.add_nodes("server", "client")
    listener = listening(server)
    oldest, newest = await connecting(client), await connecting(client)
    listener.listen(1)
    assert await outcome(newest) == Wsa.WSAECONNREFUSED
    assert oldest.state == SocketState.CONNECT
    await listener.close()
    assert await outcome(oldest) == Wsa.WSAECONNREFUSED
    assert reasons(rdma_lab) == [28, 28]


@ib_fabrics
@pytest.mark.parametrize("peer", ["10.9.9.9", "nobody"])
async def test_no_path(rdma_lab, peer):
    socket = Socket(*rdma_lab.add_nodes("client"))
    with fails(Wsa.WSAEADDRNOTAVAIL):
        await socket.connect(peer, PORT)
    assert socket.state == SocketState.BIND


async def test_data_stands_in_for_a_lost_rtu(rdma_lab):
    rdma_lab.fault("drop cm.rtu")
    passive, active = await pair(rdma_lab)
    await passive.send(b"held until the peer is known to be ready")
    await active.send(b"hello")
    assert await active.recv(4) == b"held"
    assert active.node.time() < 0.1


async def test_a_reject_after_accept_aborts_the_connection(rdma_lab):
    server, client = rdma_lab.add_nodes("server", "client")
    listener, active = listening(server), await connecting(client)
    rdma_lab.fault("drop cm.rep")
    async with await listener.accept() as passive:
        active.abort()
        with fails(Wsa.WSAECONNABORTED):
            await passive.recv(1)
    await listener.close()
    assert not leaks(rdma_lab)


@pytest.mark.parametrize("name", ["server", "client"])
async def test_an_adapter_without_resources(rdma_lab, name):
    server, client = rdma_lab.add_nodes("server", "client")
    rdma_lab.fault(f"fail-verb {name} verb=create_qp")
    async with listening(server) as listener, await connecting(client) as active:
        if name == "server":
            with fails(Wsa.WSAENOBUFS):
                await listener.accept()
        expected = Wsa.WSAENOBUFS if name == "client" else Wsa.WSAECONNREFUSED
        assert await outcome(active) == expected
    assert not leaks(rdma_lab)


# The stream


async def test_a_reader_that_stops_holds_the_sender_back_without_rnr(rdma_lab):
    passive, active = await pair(rdma_lab)
    active.set_blocking(False)
    data, sent = random.Random(1).randbytes(1 << 19), 0
    with fails(Wsa.WSAEWOULDBLOCK):
        while sent < len(data):
            sent += await active.send(data[sent : sent + MAX_PAYLOAD])
            await quiet()
    assert sent == WINDOW * MAX_PAYLOAD + SEND_BUFFER
    async with trio.open_nursery() as nursery:
        nursery.start_soon(active.close)
        assert await read_all(passive) == data[:sent]
    assert not rdma_lab.trace.count("rc.nak")


@ib_fabrics
@pytest.mark.parametrize("rule", [None, "drop rc probability=5%"])
async def test_both_ways_at_once_in_odd_sizes(rdma_lab, rule):
    sockets = await pair(rdma_lab)
    fault = rule and rdma_lab.fault(rule)
    rng = random.Random(2)
    pieces = [rng.randbytes(rng.choice([1, 1, 7, 300, 9000, 70000])) for _ in range(60)]

    async def write(socket):
        for piece in pieces:
            await socket.send(piece)
        socket.shutdown()

    async def talk(socket):
        async with socket, trio.open_nursery() as nursery:
            nursery.start_soon(write, socket)
            assert await read_all(socket, (1, 5000, 33, 40000, 977)) == b"".join(pieces)

    async with trio.open_nursery() as nursery:
        for socket in sockets:
            nursery.start_soon(talk, socket)
    assert not fault or rdma_lab.fired(fault)
    assert not rdma_lab.trace.count("rc.nak.rnr")
    assert not leaks(rdma_lab)


async def test_two_closes_with_full_windows_do_not_wait_for_each_other(rdma_lab):
    sockets = await pair(rdma_lab)
    for socket in sockets:
        await socket.send(bytes(WINDOW * MAX_PAYLOAD + 100))
    with trio.fail_after(1):
        async with trio.open_nursery() as nursery:
            for socket in sockets:
                nursery.start_soon(socket.close)
    assert not leaks(rdma_lab)


async def test_data_outlives_a_graceful_close(rdma_lab):
    passive, active = await pair(rdma_lab)
    await active.send(b"last words")
    await active.close()
    assert passive.state == SocketState.DISCONNECTED
    assert await read_all(passive) == b"last words"
    with fails(Wsa.WSAECONNRESET):
        await passive.send(b"?")


async def test_an_abort_resets_the_peer(rdma_lab):
    passive, active = await pair(rdma_lab)
    passive.event_select(FD.FD_CLOSE)
    active.abort()
    await wait_for_events([passive])
    assert passive.enum_network_events() == {FD.FD_CLOSE: Wsa.WSAECONNRESET}
    with fails(Wsa.WSAECONNRESET):
        await passive.recv(1)


async def test_a_dead_peer_aborts_after_six_retries(rdma_lab):
    _, active = await pair(rdma_lab)
    rdma_lab.kill("server")
    await active.send(b"anyone?")
    with fails(Wsa.WSAECONNABORTED):
        await active.recv(1)
    assert rdma_lab.trace.count("rc.send") == 7


@pytest.mark.parametrize(
    "messages",
    [
        [b"short"],
        [b"not this protocol at all"],
        [HEADER.pack(MAGIC, 5, Kind.DATA, 0) + b"gap"],
        [HEADER.pack(MAGIC, 0, Kind.CREDIT, 1)],
        [HEADER.pack(MAGIC, n, Kind.DATA, 0) + b"x" for n in range(WINDOW + 1)],
    ],
)
async def test_a_peer_that_breaks_the_protocol_is_cut_off(rdma_lab, messages):
    server, client = rdma_lab.add_nodes("server", "client")
    listener, peer = listening(server), await api.resolve(client, server, PORT)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(peer.connect)
        passive = await listener.accept()
    for message in messages:
        await peer.send(message)
    await quiet()
    with fails(Wsa.WSAECONNABORTED):
        await passive.recv(1)


# Events and misuse


async def test_an_event_is_recorded_again_only_after_its_call(rdma_lab):
    passive, active = await pair(rdma_lab)

    async def events():
        await quiet()
        return set(passive.enum_network_events())

    passive.event_select(FD.FD_ALL_EVENTS)
    assert await events() == {FD.FD_WRITE}
    await active.send(b"a")
    assert await events() == {FD.FD_READ}
    await active.send(b"b")
    assert await events() == set()
    await passive.recv(1)
    assert await events() == {FD.FD_READ}
    await passive.recv(1)
    with fails(Wsa.WSAEWOULDBLOCK):
        await passive.recv(1)
    with fails(Wsa.WSAEWOULDBLOCK):
        while True:
            await passive.send(bytes(SEND_BUFFER))
            await events()
    assert await events() == set()
    await active.recv(1 << 20)
    assert await events() == {FD.FD_WRITE}
    active.shutdown()
    assert await events() == {FD.FD_CLOSE}
    assert await passive.recv(1) == b""


async def test_fd_accept_comes_again_while_requests_wait(rdma_lab):
    server, client = rdma_lab.add_nodes("server", "client")
    listener = listening(server)
    listener.event_select(FD.FD_ACCEPT | FD.FD_WRITE)
    for _ in range(2):
        await connecting(client)
    for _ in range(2):
        assert listener.enum_network_events() == {FD.FD_ACCEPT: Wsa.NO_ERROR}
        assert (await listener.accept()).enum_network_events() == {FD.FD_WRITE: Wsa.NO_ERROR}
    assert not listener.enum_network_events()
    with fails(Wsa.WSAEWOULDBLOCK):
        await listener.accept()


async def test_closing_interrupts_a_blocking_call(rdma_lab):
    server, client = rdma_lab.add_nodes("server", "client")
    listener, socket = listening(server), Socket(client)

    async def connect():
        with fails(Wsa.WSAEINTR):
            await socket.connect(server, PORT)

    async with listener, trio.open_nursery() as nursery:
        nursery.start_soon(connect)
        await quiet()
        await socket.close()
    assert not leaks(rdma_lab)


async def test_misuse_gives_winsocks_errors(rdma_lab):
    passive, active = await pair(rdma_lab)
    node = active.node
    fresh, closed, listener = Socket(node), Socket(node), listening(node)
    pending = await connecting(node, node)
    await closed.close()
    passive.shutdown()
    for code, call in [
        (Wsa.WSAEINVAL, fresh.listen),
        (Wsa.WSAEINVAL, fresh.accept),
        (Wsa.WSAEINVAL, fresh.getsockname),
        (Wsa.WSAEINVAL, lambda: fresh.bind(65536)),
        (Wsa.WSAEINVAL, lambda: fresh.event_select(4)),
        (Wsa.WSAEADDRINUSE, lambda: fresh.bind(PORT)),
        (Wsa.WSAENOTCONN, lambda: fresh.send(b"x")),
        (Wsa.WSAENOTCONN, lambda: listener.recv(1)),
        (Wsa.WSAENOTCONN, pending.getpeername),
        (Wsa.WSAEINVAL, listener.bind),
        (Wsa.WSAEINVAL, lambda: listener.listen("many")),
        (Wsa.WSAEINVAL, lambda: listener.connect("server", PORT)),
        (Wsa.WSAEALREADY, lambda: pending.connect("server", PORT)),
        (Wsa.WSAEINVAL, lambda: pending.set_blocking(True)),
        (Wsa.WSAEISCONN, lambda: active.connect("server", PORT)),
        (Wsa.WSAEISCONN, active.listen),
        (Wsa.WSAEFAULT, lambda: active.send("text")),
        (Wsa.WSAEINVAL, lambda: active.recv(-1)),
        (Wsa.WSAESHUTDOWN, lambda: passive.send(b"x")),
        (Wsa.WSAENOTSOCK, closed.close),
        (Wsa.WSAENOTSOCK, closed.bind),
        (Wsa.WSAENOTSOCK, lambda: wait_for_events([closed])),
        (Wsa.WSAEINVAL, lambda: wait_for_events([])),
    ]:
        with fails(code):
            if waiting := call():
                await waiting


@pytest.mark.rdma_lab(fabric="iwarp")
async def test_there_is_no_provider_for_iwarp(rdma_lab):
    with fails(Wsa.WSAEPROTONOSUPPORT):
        Socket(*rdma_lab.add_nodes("node"))
