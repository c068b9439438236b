"""MPA start-up and the connection manager."""

import errno

import pytest

from nodes.base.path import Path
from nodes.base.timers import MS, SECOND
from nodes.verbs.cm_interface import ConnParam
from nodes.verbs.types import Opcode, QpState, VerbsError
from tests.nodes.iwarp.bench import CLIENT, PORT, SERVER, Bench, RawPeer
from wire.codec.inet import mac_address
from wire.iwarp.segment import SegmentWriter, link_header
from wire.iwarp.startup import Enhanced, StartupFrame, parse_startup
from wire.layers.cm import PortSpace
from wire.layers.iwarp import DDPUntagged
from wire.layers.overlay import SYN

REFUSED = [("REJECTED", -errno.ECONNRESET)]


def agreed(side, *keys):
    (line,) = side.logged("mpa-negotiated")
    return tuple(line[key] for key in keys)


def raw_server(bench):
    """Dials a bare TCP listener, which has read the Request."""
    peers = []
    bench.server.stack.tcp.listeners[PORT] = lambda tcp, syn: peers.append(RawPeer(bench, tcp))
    client = bench.dial()
    bench.run(MS)
    peers[0].data.clear()
    return client, peers[0]


@pytest.mark.parametrize(("revision", "room"), [(1, 512), (2, 508)])
def test_private_data_crosses_both_ways_up_to_the_limit(revision, room):
    bench = Bench(client={"mpa_revision": revision})
    with pytest.raises(VerbsError, match=f"exceed the {room}"):
        bench.dial(private_data=bytes(room + 1))
    client, server = bench.connect({"private_data": b"r" * room}, private_data=b"q" * room)
    assert (server.request.private_data, client.param.private_data) == (b"q" * room, b"r" * room)
    bench.settle(client, server)


@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.parametrize("theirs", [False, True])
def test_either_end_turns_the_crc_on_and_each_asks_for_its_own_markers(ours, theirs):
    bench = Bench({"crc": ours, "markers": ours}, {"crc": theirs, "markers": theirs})
    bench.connect()
    keys = "crc", "receive_markers", "send_markers"
    assert agreed(bench.client, *keys) == (ours or theirs, ours, theirs)
    assert agreed(bench.server, *keys) == (ours or theirs, theirs, ours)


def test_each_ord_ends_up_within_the_peers_ird():
    accept = {"responder_resources": 2, "initiator_depth": 9}
    client, server = Bench().connect(accept, responder_resources=5, initiator_depth=7)
    assert (server.request.responder_resources, server.request.initiator_depth) == (7, 5)
    assert (client.param.responder_resources, client.param.initiator_depth) == (5, 2)
    assert (server.param.responder_resources, server.param.initiator_depth) == (2, 5)


def test_a_peer_may_opt_out_of_negotiating_depths():
    bench = Bench()
    peer = bench.raw_client()
    peer.write(bytes(StartupFrame(False, 2, enhanced=Enhanced(0x3FFF, 0x3FFF))))
    bench.request().connection.accept(ConnParam(responder_resources=3, initiator_depth=4))
    bench.run()
    assert parse_startup(bytes(peer.data))[0].enhanced == Enhanced(0x3FFF, 0x3FFF)
    assert agreed(bench.server, "ird", "ord") == (3, 4)


def test_a_reject_carries_private_data_and_flushes_the_clients_receives():
    bench = Bench()
    client, server = bench.dial(), bench.request()
    client.receive()
    server.connection.reject(b"busy", 28)
    bench.run()
    assert (client.events, client.param.private_data) == (REFUSED, b"busy")
    assert (client.completions(), server.events) == ([("RECV", "WR_FLUSH_ERR")], [])
    with pytest.raises(VerbsError, match="no request awaits"):
        server.connection.accept(ConnParam())
    bench.settle(client, server)


def test_a_foreign_client_gets_to_close_first_after_a_reject():
    bench = Bench(foreign=True)
    peer = bench.raw_client()
    peer.write(bytes(StartupFrame(False)))
    bench.request().connection.reject(b"", 28)
    bench.run()
    assert (parse_startup(bytes(peer.data))[0].reject, peer.end) == (True, None)
    peer.tcp.close()
    bench.run(MS)
    assert not bench.server.stack.busy()


@pytest.mark.parametrize(
    ("foreign", "idle", "closed"),
    [(True, 0, 250), (True, 100, 250), (True, 400, 400), (False, 0, 0)],
)
def test_a_fin_does_not_closely_follow_a_foreign_peers_send(foreign, idle, closed):
    bench = Bench(foreign=foreign)
    client, server = bench.connect()
    client.receive(), server.post(length=32)
    bench.run(until=lambda: len(client.cq))
    arrived = bench.now
    bench.run(idle * MS)
    client.connection.disconnect()
    assert client.events == [("DISCONNECTED", 0)]
    bench.run(SECOND, until=lambda: server.events)
    assert (server.events, (bench.now - arrived) // MS) == ([("DISCONNECTED", 0)], closed)
    bench.settle(client, server)


def test_a_foreign_peers_own_fin_is_answered_at_once():
    bench = Bench(client={"foreign_pause": 0}, foreign=True)
    client, server = bench.connect()
    server.receive(), client.post(length=32), client.connection.disconnect()
    bench.run(MS)
    assert server.events == [("DISCONNECTED", 0)]
    assert not bench.server.stack.tcp.connections


def test_destroying_a_request_rejects_it_and_a_full_backlog_refuses():
    bench = Bench()
    bench.server.backlog = 1
    first, second = bench.dial(), bench.dial()
    bench.run()
    assert (first.events, second.events) == ([], REFUSED)
    bench.request().connection.destroy()
    bench.run()
    assert first.events == REFUSED
    bench.settle(first, second)


def test_no_listener_is_a_refused_connection():
    bench = Bench()
    bench.server.stack.cm.unlisten(PortSpace.TCP, PORT)
    client = bench.dial()
    bench.run()
    assert client.events == [("REJECTED", -errno.ECONNREFUSED)]
    bench.settle(client)


def test_a_revision_1_server_closes_on_a_revision_2_request():
    bench = Bench(server={"mpa_revision": 1})
    client = bench.dial()
    bench.run()
    assert (client.events, bench.server.requests) == (REFUSED, [])


@pytest.mark.parametrize(("lost", "seconds"), [("arp.*", 127), ("tcp.syn", 127), (None, 10)])
def test_silence_makes_the_server_unreachable(lost, seconds):
    bench = Bench()
    if lost:
        bench.client.fault("drop", lost)
    client = bench.dial()
    bench.run(200 * SECOND, until=lambda: client.events)
    assert (client.events, bench.now // SECOND) == ([("UNREACHABLE", -errno.ETIMEDOUT)], seconds)
    bench.run()
    for late in bench.server.requests:
        assert late.events == REFUSED
        with pytest.raises(VerbsError, match="closed before"):
            late.connection.accept(ConnParam())
    bench.settle(client, *bench.server.requests)


def test_a_client_that_never_finishes_its_request_is_closed_after_five_seconds():
    bench = Bench()
    peer = bench.raw_client()
    peer.write(b"MPA ID Req")
    bench.run(60 * SECOND, until=lambda: peer.end is not None)
    assert (bench.now // SECOND, peer.data, bench.server.requests) == (5, b"", [])
    assert bench.server.stack.tcp.connections == {}


def test_a_client_that_closes_before_its_request_leaves_nothing_even_if_it_then_falls_silent():
    bench = Bench()
    bench.raw_client().tcp.close()
    bench.client.port.powered = False
    bench.run(MS)
    assert bench.server.stack.tcp.connections == {}


def test_an_rtr_that_never_comes_fails_the_accept():
    bench = Bench()
    _, server = bench.rogue(revision=2, enhanced=Enhanced(1, 1, True, ("write",)))
    bench.run(11 * SECOND)
    assert server.events == [("UNREACHABLE", -errno.ETIMEDOUT)]


@pytest.mark.parametrize(
    "frame",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        b"MPA ID Req Frame\x00\x01\x02\x01",
        bytes(StartupFrame(reply=True)),
        bytes(StartupFrame(False, revision=3)),
    ],
)
def test_a_bad_request_is_reset_and_no_program_hears_of_it(frame):
    bench = Bench()
    peer = bench.raw_client()
    peer.write(frame)
    assert (peer.end, bench.server.requests) == (errno.ECONNRESET, [])
    assert bench.server.env.counters["drop_bad_startup_frame"] == 1
    bench.settle()


@pytest.mark.parametrize("frame", [b"SSH-2.0", bytes(StartupFrame(reply=False))])
def test_a_bad_reply_is_a_connect_error(frame):
    client, peer = raw_server(Bench())
    peer.write(frame)
    assert (client.events, peer.end) == ([("CONNECT_ERROR", -errno.EPROTO)], errno.ECONNRESET)


def test_a_responder_that_wants_too_many_reads_gets_a_terminate():
    client, peer = raw_server(Bench())
    peer.write(bytes(StartupFrame(True, 2, enhanced=Enhanced(1, 200))))
    assert (peer.terminate(), client.events[0][0]) == ((2, 0, 6), "CONNECT_ERROR")


def test_no_common_rtr_fails_both_ends():
    bench = Bench({"rtr": "send"}, {"rtr": "read"})
    client, server = bench.dial(), bench.request()
    server.connection.accept(ConnParam())
    bench.run()
    assert [event for event, _ in client.events + server.events] == ["CONNECT_ERROR"] * 2
    assert bench.server.logged("terminate-received")[0]["cause"] == [2, 0, 7]


def test_a_request_may_come_a_byte_at_a_time_and_data_behind_it_waits_for_the_accept():
    bench = Bench(crc=False)
    peer = bench.raw_client()
    send = b"\x00\x16" + bytes(DDPUntagged()) + b"data" + bytes(4)
    request = bytes(StartupFrame(False, private_data=b"hello"))
    peer.write(*(bytes([byte]) for byte in request[:-1]), request[-1:] + send[:9], send[9:])
    server = bench.request()
    server.receive()
    server.connection.accept(ConnParam())
    assert (server.completions(), server.mr.view[:4]) == ([("RECV", "SUCCESS")], b"data")


@pytest.mark.parametrize("how", ["disconnect", "error state", "destroy the QP"])
def test_closing_delivers_what_had_completed_and_then_flushes_both_ends(how):
    bench = Bench()
    client, server = bench.connect()
    bench.client.fault("drop", "rdmap.send", nth=1)
    server.receive(), server.receive(), client.post(Opcode.SEND)
    assert client.completions() == [("SEND", "SUCCESS")]
    {
        "disconnect": client.connection.disconnect,
        "error state": lambda: client.qp.modify(QpState.ERR),
        "destroy the QP": client.qp.destroy,
    }[how]()
    assert bench.client.stack.busy()
    bench.run(SECOND)
    assert server.completions() == [("RECV", "SUCCESS"), ("RECV", "WR_FLUSH_ERR")]
    assert client.events == server.events == [("DISCONNECTED", 0)]
    assert not bench.client.stack.busy()
    bench.settle(client, server)


def test_a_peer_that_dies_is_noticed_when_tcp_gives_up():
    bench = Bench()
    client, _ = bench.connect()
    bench.server.port.powered = False
    client.post(Opcode.RDMA_READ)
    bench.run(3600 * SECOND, until=lambda: client.events)
    assert client.events == [("DISCONNECTED", -errno.ETIMEDOUT)]
    assert (client.completions(), bench.now // SECOND) == ([("RDMA_READ", "WR_FLUSH_ERR")], 924)


def test_half_open_connections_are_bounded_and_a_real_client_still_gets_in():
    bench = Bench(max_half_open=50)
    link = link_header(1, mac_address(CLIENT), mac_address(SERVER), 0x0800, bench.client.env.codec)
    for number in range(1000):
        writer = SegmentWriter((f"10.9.{number // 250}.{number % 250}", 1), (SERVER, PORT))
        bench.client.port.send(Path(SERVER), writer.headers(link, 0, 0, SYN, 100, [b""]), [b""])
    bench.run()
    assert len(bench.server.stack.tcp.connections) == 50
    bench.settle(*bench.connect())


def test_a_client_that_floods_before_the_accept_meets_a_closed_window():
    bench = Bench()
    peer = bench.raw_client()
    peer.write(bytes(StartupFrame(False)), bytes(1 << 20))
    bench.run(5 * SECOND)
    assert peer.tcp.acknowledged <= 20 + 0xFFFF
    assert bench.client.logged("tcp-window-probe")
