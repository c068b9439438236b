"""TIMELY's rules, as the HPCC authors' simulator has them, and what they do to an incast."""

import json
import statistics

import pytest

from nodes.link.congestion.timely import Timely, TimelySettings
from tests.support.networks import incast
from tests.support.runs import passing

LINE, US = 100 * 10**9, 1000


def rates(*rtts_us):
    """In Gbit/s, after each of a row of round trips."""
    timely, now, found = Timely(TimelySettings(alpha=0.875), LINE), 0, []
    for rtt in rtts_us:
        timely.on_ack(now := now + rtt * US, rtt * US)
        found.append(timely.on_send(now, 1000) / 1e9)
    return found


def test_above_t_high_it_cuts_by_the_excess_whatever_the_gradient():
    assert rates(2000, 1000) == pytest.approx([100, 60])


def test_between_the_thresholds_it_follows_the_smoothed_gradient():
    first = 100 * (1 - 0.8 * 0.875 * 10 / 20)
    second = first * (1 - 0.8 * 0.125 * 0.875 * 10 / 20)
    assert rates(100, 110, 110, 100) == pytest.approx([100, first, second, second + 0.1])


def test_below_t_low_it_rises_whatever_the_gradient_and_faster_after_five_steps():
    steps = [1, 1.1, 1.2, 1.3, 1.4, 1.5, 2, 2.5]
    assert rates(100, 200, 1, 5, 10, 15, 20, 25, 30)[1:] == pytest.approx(steps)


def test_it_updates_once_in_a_round_trip():
    timely = Timely(TimelySettings(), LINE)
    for now in (1000, 2000, 2001, 2999):
        timely.on_ack(now * US, 1000 * US)
    assert timely.on_send(0, 1000) == pytest.approx(0.6 * LINE)


@pytest.mark.slow
def test_four_flows_share_a_link_with_the_queue_between_the_thresholds(tmp_path):
    """On 10 Gbit/s, where t_low and t_high are 62.5 kB and 625 kB of queue."""
    args = {"messages": 1000, "duration": "30ms", "ack_timeout": 14}
    document = incast(4, "64k", {"rate": "10G"}, args, congestion="timely")
    shares = [
        flow.bytes * 8 / 0.030 for flow in passing(document, out=tmp_path).result.network.flows
    ]
    assert min(shares) > 0.95 * max(shares)
    points = json.loads((tmp_path / "timeline.json").read_text())["queues"]["switch to receiver"]
    depths = [depth for time, depth in points if 15_000 * US < time < 30_000 * US]
    assert 62_500 < statistics.median(depths) < max(depths) < 625_000
    assert sum(shares) > 9.3e9
