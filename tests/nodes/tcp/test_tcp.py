"""The server's TCP against a script of segments. Numbers are relative, as in packetdrill."""

import errno
from random import Random

import pytest

from nodes.base.path import Path
from nodes.base.timers import MS, SECOND
from tests.nodes.iwarp.bench import CLIENT, PORT, SERVER, Bench, RawPeer
from wire.codec.inet import mac_address
from wire.iwarp.segment import (
    SegmentReader,
    SegmentWriter,
    link_header,
    parse_options,
    syn_options,
)
from wire.layers.overlay import ACK, FIN, PSH, RST, SYN

OURS, THEIRS = 0xFFFFFF00, 0xFFFFFFFD  # both wrap
DATA = PSH | ACK
OPTIONS = syn_options(100, 0)


class Script:
    def __init__(self, **tcp):
        self.bench = Bench(tcp={"initial_sequence": OURS, **tcp})
        self.bench.client.port.stack = self
        self.tcp = self.bench.server.stack.tcp
        self.tcp.listeners[PORT] = self.take
        self.seen = []

    def take(self, connection, syn):
        self.user = RawPeer(self.bench, connection)

    def receive(self, path, data, size, stride):
        for start in range(0, len(data), stride):
            self.seen.append(SegmentReader().read(memoryview(bytes(data[start : start + size]))))

    def end_of_burst(self):
        """The script acknowledges by hand."""

    def send(self, flags, seq, ack=1, data=b"", window=5000, options=b"", port=PORT):
        link = link_header(1, mac_address(CLIENT), mac_address(SERVER), 0x0800, self.codec)
        writer = SegmentWriter((CLIENT, 9), (SERVER, port))
        headers = writer.headers(link, THEIRS + seq, OURS + ack, flags, window, [data], options)
        self.bench.client.port.send(Path(SERVER), headers, [data])
        return self.wait(2 * MS)

    @property
    def codec(self):
        return self.bench.client.env.codec

    def wait(self, duration):
        """What the server has sent, as flags, seq, ack and length."""
        self.bench.run(duration)
        self.last, self.seen = self.seen, []
        return [
            (s.flags, (s.seq - OURS) % 2**32, (s.ack - THEIRS) % 2**32, len(s.payload))
            for s in self.last
        ]

    def open(self, options=OPTIONS, window=5000):
        assert self.send(SYN, 0, options=options) == [(SYN | ACK, 0, 1, 0)]
        self.options = parse_options(self.last[0].options)
        assert self.send(ACK, 1, window=window) == []
        return self

    def write(self, size):
        self.user.tcp.write([bytes(size)])
        return self.wait(2 * MS)


def data(*starts, size=100):
    return [(DATA, start, 1, size) for start in starts]


def test_the_peers_mss_cuts_the_data_and_its_scale_widens_the_window():
    script = Script().open(syn_options(100, 4), window=20)
    assert script.options == (1460, 7)
    assert script.write(1000) == data(1, 101, 201)
    assert script.last[0].window == (4 << 20) >> 7


def test_a_peer_with_no_options_gets_no_scaling_and_536_bytes():
    script = Script().open(b"")
    assert script.options == (1460, None)
    assert script.write(600) == [*data(1, size=536), *data(537, size=64)]
    assert script.last[0].window == 0xFFFF


def test_early_data_is_held_and_each_such_segment_is_acknowledged_at_once():
    script = Script().open()
    assert script.send(DATA, 7, data=b"ghi") == [(ACK, 1, 1, 0)]
    assert script.send(DATA | FIN, 10, data=b"j") == [(ACK, 1, 1, 0)]
    assert script.send(DATA, 1, data=b"abcd") == [(ACK, 1, 5, 0)]
    assert script.user.end is None
    assert script.send(DATA, 3, data=b"cdefg")[-1] == (ACK, 1, 12, 0)
    assert (script.user.data, script.user.end) == (b"abcdefghij", 0)


def test_the_timeout_doubles_until_the_retries_are_spent():
    script = Script(retries=3).open()
    assert script.write(250) == [*data(1, 101), *data(201, size=50)]
    for interval in (202, 404, 808):  # the handshake took 2 ms
        assert script.wait((interval - 6) * MS) == []
        assert script.wait(6 * MS) == data(1)
    assert script.wait(10 * SECOND) == []
    assert (script.user.end, script.tcp.connections) == (errno.ETIMEDOUT, {})


def test_three_duplicate_acks_resend_at_once_and_a_partial_ack_resends_the_next_hole():
    script = Script().open()
    assert len(script.write(800)) == 8
    assert script.send(ACK, 1, 101) == []
    assert script.send(ACK, 1, 101) == script.send(ACK, 1, 101) == []
    assert script.send(ACK, 1, 101) == data(101)
    assert script.send(ACK, 1, 101) == []
    assert script.send(ACK, 1, 501) == data(501)
    assert script.send(ACK, 1, 801) == script.wait(10 * SECOND) == []


def test_slow_start_begins_with_ten_segments():
    script = Script().open()
    assert len(script.write(4000)) == 10
    assert len(script.send(ACK, 1, 1001)) == 20


def test_a_closed_window_is_probed_for_as_long_as_the_peer_answers():
    script = Script(retries=2).open(window=30)
    assert script.write(100) == data(1, size=30)
    assert script.send(ACK, 1, 31, window=0) == []
    for _ in range(6):
        script.bench.run(200 * SECOND, until=lambda: script.seen)
        assert script.wait(0) == [(ACK, 30, 1, 0)]
        assert script.send(ACK, 1, 31, window=0) == []
    assert script.send(ACK, 1, 31) == data(31, size=70)


def test_a_peer_cannot_keep_a_closed_connection_alive_by_never_opening_its_window():
    script = Script(retries=2).open(window=0)
    assert script.write(100) == []
    script.user.tcp.close()
    for _ in range(2):
        script.bench.run(200 * SECOND, until=lambda: script.seen)
        assert script.wait(0) == [(ACK, 0, 1, 0)]
        assert script.send(ACK, 1, window=0) == []
    assert script.wait(200 * SECOND) == []
    assert script.tcp.connections == {}


def test_our_window_closes_while_the_user_does_not_read():
    script = Script(receive_buffer=256).open()
    script.user.tcp.pause()
    assert script.send(DATA, 1, data=bytes(300)) == [(ACK, 1, 257, 0)]
    assert script.last[0].window == 0
    assert script.send(ACK, 256) == script.send(DATA, 257, data=b"x") == [(ACK, 1, 257, 0)]
    script.user.tcp.resume()
    assert script.wait(MS) == [(ACK, 1, 257, 0)]
    assert (script.last[0].window, len(script.user.data)) == (256, 256)


def test_only_an_exact_reset_counts_and_a_stray_syn_or_ack_is_challenged():
    script = Script().open()
    challenge = [(ACK, 1, 1, 0)]
    assert script.send(RST, 50) == script.send(SYN, 9000) == challenge
    assert script.send(DATA, 1, ack=999, data=b"x") == challenge
    assert script.send(RST, 1 << 30) == []
    assert (script.user.end, script.user.data) == (None, b"")
    assert script.send(RST, 1) == []
    assert (script.user.end, script.tcp.connections) == (errno.ECONNRESET, {})


def test_a_closed_port_and_an_unknown_connection_get_resets_but_a_reset_gets_nothing():
    script = Script()
    assert script.send(SYN, 0, port=1) == [(RST | ACK, -OURS % 2**32, 1, 0)]
    assert script.send(DATA, 1, 77, b"x")[0][:2] == (RST, 77)
    assert script.send(RST, 1) == []


def test_the_side_that_closes_first_answers_a_repeated_fin_from_timewait():
    script = Script().open()
    script.user.tcp.close()
    assert script.wait(MS) == script.wait(300 * MS) == [(FIN | ACK, 1, 1, 0)]
    assert script.send(FIN | ACK, 1, 2) == script.send(FIN | ACK, 1, 2) == [(ACK, 2, 2, 0)]
    assert script.user.tcp.state.name == "TIME_WAIT"
    script.wait(60 * SECOND)
    assert script.tcp.connections == {}


def test_both_ends_may_close_at_once_and_a_later_syn_reuses_the_ports():
    script = Script().open()
    script.user.tcp.close()
    assert script.send(FIN | ACK, 1, 1) == [(FIN | ACK, 1, 1, 0), (ACK, 2, 2, 0)]
    assert script.user.tcp.state.name == "CLOSING"
    assert script.send(ACK, 2, 2) == []
    assert script.send(SYN, 5000) == [(SYN | ACK, 0, 5001, 0)]


def test_a_repeated_syn_gets_the_same_answer_and_silence_ends_the_attempt():
    script = Script(syn_retries=2)
    assert script.send(SYN, 0) == script.send(SYN, 0) == [(SYN | ACK, 0, 1, 0)]
    assert script.wait(8 * SECOND) == [(SYN | ACK, 0, 1, 0)] * 2
    assert script.tcp.connections == {}


def test_connections_to_one_peer_share_the_ports_window():
    bench = Bench(size=200_000, mtu=9000)
    bench.client.medium.window = 12  # four jumbo segments
    pairs = [bench.connect() for _ in range(3)]
    bench.run()
    before = bench.client.env.counters["tx_packets"]
    for client, server in pairs:
        server.receive()
        client.post()
    assert bench.client.env.counters["tx_packets"] - before == 4
    bench.run()
    assert [server.completions() for _, server in pairs] == [[("RECV", "SUCCESS")]] * 3
    assert not bench.client.env.counters["tcp_retransmits"]


@pytest.mark.parametrize("seed", range(5))
def test_random_segments_raise_nothing_and_leave_nothing(seed):
    rng, script = Random(seed), Script(receive_buffer=300).open()
    for _ in range(600):
        if not script.tcp.connections:
            script.open()
        tcp = script.user.tcp
        if rng.random() < 0.2 and tcp.state.name in ("ESTABLISHED", "CLOSE_WAIT"):
            tcp.close() if rng.random() < 0.1 else tcp.write([bytes(rng.randrange(1, 300))])
        flags = rng.choice([ACK] * 12 + [FIN | ACK, rng.randrange(256)])
        seq, ack = (max(rng.randrange(-100, 400), 1) for _ in range(2))
        payload, window = rng.randbytes(rng.choice([0, 90])), rng.choice([0, 50, 5000])
        script.send(flags, seq, ack, payload, window, rng.randbytes(4 * rng.randrange(3)))
        script.wait(rng.choice([0, 0, SECOND]))
    script.user.tcp.close()
    script.bench.settle()
