"""DCQCN's rules, and whole runs against the HPCC authors' simulator."""

from itertools import pairwise
from random import Random

import pytest

from nodes.link.congestion.dcqcn import ReactionPoint
from nodes.link.congestion.dcqcn_settings import DcqcnSettings
from scripts.benchmarks.network import CORRECTION, REFERENCE, last_flow_done
from tests.support.networks import incast, port, report
from tests.support.runs import passing

LINE, US = 100 * 10**9, 1000


def test_one_cnp_nearly_halves_the_rate_which_then_recovers_by_halves():
    point = ReactionPoint(DcqcnSettings(), LINE, 0)
    cut = LINE * (1 - (255 / 256) ** 4 / 2)
    assert point.rate(4 * US - 1) == LINE
    assert point.rate(4 * US) == point.rate(304 * US - 1) == pytest.approx(cut)
    assert point.rate(304 * US) == pytest.approx((cut + LINE) / 2)
    assert point.rate(3600 * 10**9) == LINE


@pytest.mark.parametrize("ecn", [False, True])
def test_a_run_warns_that_dcqcn_is_idle_without_marks(ecn):
    warnings = passing(incast(network={"ecn": ecn}, congestion="dcqcn")).result.warnings
    assert ["network.ecn" in text for text in warnings] == ([] if ecn else [True])


def by_the_microsecond(cnps, end):
    """The rules as written, with a tick for each timer. CNPs come between ticks, from time 0."""
    rate = target = LINE
    alpha, increases, last_cut = 1, 0, None
    for now in range(1, end):
        alpha = alpha * 255 / 256 + (1 / 256 if now - 1 in cnps and now > 1 else 0)
        if now % 4 == 0 and cnps & set(range(now - 4, now)):
            target = rate if increases else target
            rate, increases, last_cut = max(rate * (1 - alpha / 2), 1e9), 0, now
        elif last_cut and (now - last_cut) % 300 == 0:
            target = min(target + [0, LINE / 5000, LINE / 500][min(increases, 2)], LINE)
            rate, increases = (rate + target) / 2, increases + 1
        yield now, rate


@pytest.mark.parametrize("seed", range(8))
def test_catching_up_gives_what_running_timers_would(seed):
    rng, cnps = Random(seed), {0}
    for start in rng.sample(range(5000), 6):
        cnps |= {start + rng.randrange(40) for _ in range(rng.randint(1, 12))}
    point = ReactionPoint(DcqcnSettings(), LINE, 0)
    for now, rate in by_the_microsecond(cnps, 7000):
        if rng.random() < 0.05:
            assert point.rate(now * US) == pytest.approx(rate, rel=1e-6)
        if now in cnps:
            point.on_cnp(now * US + US // 2)


@pytest.mark.parametrize("interval", [0, 4000, 50_000])
def test_a_receiver_spaces_its_cnps(interval):
    settings = {"congestion": "dcqcn", "dcqcn": {"cnp_interval": f"{interval}ns"}}
    always = {"ecn": {"kmin": 0, "kmax": 0}}
    done = passing(incast(2, "512k", always, capture=True, settings=settings))
    times = [packet.time_ns for packet in done.trace.packets("cnp", receiver="sender1")]
    if interval:
        assert min(later - earlier for earlier, later in pairwise(times)) >= interval - 1
    else:
        assert done.trace.count("cnp") == port(done.result.network, "switch", "receiver").marks


def test_without_dcqcn_marks_go_unanswered():
    done = passing(incast(2, "128k", {"ecn": {"kmin": 0, "kmax": 0}}, capture=True))
    assert port(done.result.network, "switch", "receiver").marks > 0
    assert done.trace.count("cnp") == 0


def test_read_responses_are_slowed_too():
    def peak(congestion):
        slow = [{"between": ["sender1", "switch"], "rate": "25G"}]
        network = {"links": slow, "ecn": {"kmin": "10k", "kmax": "40k"}}
        found = report(incast(1, "2M", network, {"op": "read"}, congestion=congestion))
        return port(found, "switch", "sender1").peak_queue_bytes

    assert peak("dcqcn") < peak("none") / 4


@pytest.mark.slow
@pytest.mark.parametrize("case", REFERENCE, ids=lambda case: case.name)
def test_the_reference_results(case):
    microseconds, network = last_flow_done(case, seeds=3)
    assert microseconds == pytest.approx(case.microseconds * CORRECTION, rel=0.15)
    assert not any(one.drops for one in network.ports)
    assert any(one.pauses_sent for one in network.ports) == (case.control == "pfc")
    if case.control == "pfc":
        times = [flow.completion_ns for flow in network.flows]
        assert min(times) > 0.99 * max(times)


def test_a_flood_of_cnps_is_counted_but_not_all_logged():
    settings = {"congestion": "dcqcn", "dcqcn": {"cnp_interval": 0}, "mtu": 256}
    done = passing(incast(2, "64k", {"ecn": {"kmin": 0, "kmax": 0}}, settings=settings))
    counters = {name: node.counters for name, node in done.result.nodes.items()}
    heard = counters["sender1"]["rx_cnps"] + counters["sender2"]["rx_cnps"]
    assert heard == counters["receiver"]["tx_cnps"] > 400
    assert len(done.trace.events("cnp", "sender1")) == 100
