"""Each packet fault and selector, seen in what the receiver's port really got."""

from functools import partial

import pytest

from nodes.base.timers import MS
from tests.support.pairs import connected
from tests.support.runs import CLOCKS, passing, pings, run
from wire.analysis.packets.packet import read_packets
from wire.kinds import matches

both_clocks = pytest.mark.parametrize("clock", CLOCKS)
# Five packets to each WRITE. The timer is long, so that only NAKs cause retransmissions.
bulk = partial(
    pings,
    client={"args": {"count": 1, "size": 5 * 256}},
    settings={"mtu": 256, "cm": {"starting_psn": 0xFFFFFE, "ack_timeout": 18}},
)


def seen(done, node, pattern):
    with done.trace.recording.open_capture(f"{node}.pcapng") as capture:
        return [packet for packet in read_packets(capture) if matches(pattern, packet.kinds)]


def writes(done):
    """The places in the message of the WRITE packets that reached the client."""
    first = next(done.trace.packets("rc.write.first")).psn
    return [(packet.psn - first) % (1 << 24) for packet in seen(done, "client", "rc.write")]


def touched(done):
    return [packet for packet in done.trace.packets() if packet.fate]


@both_clocks
@pytest.mark.parametrize(
    ("rule", "arrivals"),
    [
        ("drop rc.write nth=2", [0, 2, 3, 4, 1, 2, 3, 4]),
        ("drop rc.write nth=2,4", [0, 2, 4, 1, 2, 3, 4]),
        ("drop rc.write nth=2-3", [0, 3, 4, 1, 2, 3, 4]),
        ("drop rc.write nth=2 burst=3", [0, 4, 1, 2, 3, 4]),
        ("drop rc.write nth=3- times=2", [0, 1, 4, 2, 3, 4]),
        ("drop rc.write.middle max_per_psn=1", [0, 4, 1, 2, 3, 4]),
        ("duplicate rc.write nth=2", [0, 1, 1, 2, 3, 4]),
        ("delay rc.write.last by=30ms", [0, 1, 2, 3, 4]),
        ("reorder rc.write nth=2 by=1s", [0, 2, 1, 3, 4]),
        ("reorder rc.write nth=2 behind=2 by=1s", [0, 2, 3, 1, 4]),
    ],
)
def test_what_arrives(clock, rule, arrivals):
    done = passing(bulk(rule), clock)
    assert writes(done)[: len(arrivals)] == arrivals
    assert {packet.comment.partition(": ")[2] for packet in touched(done)} == {rule}
    assert done.result.faults[0].fired == len(touched(done))


@both_clocks
def test_a_delayed_packet_arrives_late(clock):
    done = passing(bulk("delay cm.rep by=30ms"), clock)
    late = seen(done, "client", "cm.rep")[0].time_ns - seen(done, "server", "cm.rep")[0].time_ns
    assert late == 30 * MS + 5000 if clock == "virtual" else late >= 30 * MS


@both_clocks
def test_a_corrupted_packet_is_caught_and_sent_again(clock):
    done = passing(bulk("corrupt rc.write nth=2"), clock)
    assert done.result.nodes["client"].counters["drop_bad_icrc"] == 1
    sent, got = (seen(done, node, "rc.write")[1].data for node in ("server", "client"))
    assert (int.from_bytes(sent) ^ int.from_bytes(got)).bit_count() == 1


@both_clocks
def test_psn_counts_from_the_first_across_the_wrap(clock):
    # The READ takes PSNs 0 to 4 and the SEND 5, so the WRITE starts at 6.
    done = passing(bulk("drop rc.write psn=7 times=1"), clock)
    assert [packet.psn for packet in touched(done)] == [5]
    assert writes(done)[:5] == [0, 2, 3, 4, 1]


@both_clocks
@pytest.mark.parametrize(
    ("selector", "senders"),
    [
        ("", ["client", "server"]),
        ("from=server", ["server"]),
        ("to=server", ["client"]),
        ("qp=0x11 from=client", ["client"]),
    ],
)
def test_rules_count_per_sender(clock, selector, senders):
    done = passing(pings(f"duplicate rc.send nth=1 {selector}"), clock)
    assert [done.trace.names[packet.src] for packet in touched(done)] == senders


@both_clocks
def test_a_wildcard_and_a_qp(clock):
    by_kind, by_qp = (passing(pings(f"duplicate {what}"), clock) for what in ("cm.*", "qp=1"))
    for done in (by_kind, by_qp):
        assert {packet.kinds[0] for packet in touched(done)} >= {"cm.req", "cm.rep", "cm.dreq"}
        assert {packet.qp for packet in touched(done)} == {1}


@both_clocks
@pytest.mark.parametrize("window", ["at=200ms for=800ms", "at=0.2 until=1"])
def test_a_time_window(clock, window):
    client = {"args": {"count": 6, "interval": "200ms"}}
    done = passing(pings(f"duplicate rc.read.request {window}", client=client), clock)
    times = [event["time_ns"] / MS for event in done.trace.events("duplicated")]
    assert 1 <= len(times) < done.trace.count("rc.read.request") and min(times) >= 200
    if clock == "virtual":
        assert [int(time) for time in times] == [200, 400, 600, 800]


def test_chance_picks_the_same_packets_in_both_clocks():
    client = {"args": {"count": 60}}
    document = pings("delay rc.write 25% by=1us", client=client, cm={"ack_timeout": 20})
    virtual, real = ([p.psn for p in touched(passing(document, clock))] for clock in CLOCKS)
    assert virtual == real and 6 <= len(real) <= 26


@pytest.mark.parametrize(
    ("rule", "problem"),
    [
        ("drop cm.rej", "nothing matched it"),
        ("drop cm.rej 50%", "nothing matched it"),
        ("drop rc.ack qp=0x99", "nothing matched it"),
        ("drop cm.req nth=2", "only 1 matched it"),
        ("kill server at=1h", "nothing matched it"),
    ],
)
def test_a_rule_that_never_fires_fails_the_run(rule, problem):
    result = run(pings(rule)).result
    assert result.problems == [f"the rule '{rule}' never fired: {problem} before the run ended"]
    assert result.exit_status == 1


def test_chance_only_needs_a_candidate():
    assert passing(pings("drop cm.req 0.0001%")).result.faults[0].fired == 0


@pytest.mark.parametrize("clock", ["virtual", pytest.param("processes", marks=pytest.mark.slow)])
def test_a_thousand_mixed_pings_survive_ten_per_cent_loss(clock):
    """Both ends of rping check each ping's number and every byte."""
    document = pings(
        "drop rc 10% max_per_psn=2",
        server={"args": {"count": 1000}},
        client={"args": {"count": 1000, "size": [24, 64, 1000, 4096, 4097, 20000]}},
        cm={"ack_timeout": 12},
        capture=False,
    )
    result = run(document, clock).result
    assert result.problems == []
    assert [node.result for node in result.nodes.values()] == [{"pings": 1000}] * 2
    sent, lost = (
        sum(node.counters[name] for node in result.nodes.values())
        for name in ("tx_packets", "fault_dropped")
    )
    assert sent > 15_000 and 0.09 < lost / sent < 0.11


@both_clocks
@pytest.mark.parametrize("fabric", ["roce", "ib", "iwarp"])
def test_packets_lost_on_their_way_in_are_marked(clock, fabric):
    trigger = "rdmap.write" if fabric == "iwarp" else "cm.rtu"
    done = passing(pings(f"link-down server on={trigger} for=100ms", fabric=fabric), clock)
    lost = [packet for packet in done.trace.packets() if packet.fate == "dropped"]
    assert len(lost) == len(done.trace.events("dropped"))
    assert "dropped: on arrival, the link of server is down" in {p.comment for p in lost}
    names = done.trace.names
    got = [p.data for p in seen(done, "server", "*") if names[p.dst] == "server"]
    unmarked = [p.data for p in done.trace.packets(receiver="server") if not p.fate]
    # InfiniBand's records start with their time, and the last packets may still be on their way.
    assert [data[16:] for data in got] == [data[16:] for data in unmarked[: len(got)]]


async def test_a_packet_that_a_hook_drops_on_arrival_is_marked(rdma_lab):
    server, client = rdma_lab.add_nodes("server", "client")
    assert server.port.interceptor is None
    requests = []

    def lose_the_first(packet, crossing):
        if crossing.matches("cm.req"):
            requests.append(packet)
            if len(requests) == 1:
                crossing.drop()

    rdma_lab.hook(server, lose_the_first)
    await connected(server, client)
    comments = [packet.comment for packet in rdma_lab.trace.packets("cm.req")]
    assert comments == ["dropped: on arrival, by the hook", ""]
    assert client.port.interceptor is None
