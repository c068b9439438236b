"""The order of the network's events."""

from random import Random

import pytest

from nodes.base.timers import NEVER, SECOND, Timers
from nodes.link.network.event_queue import PS, Call, EventQueue


@pytest.mark.parametrize("start", [0, 86400 * SECOND])
def test_events_go_by_time_and_then_as_asked_however_many_there_have_been(start):
    now, rng, asked, happened = start, Random(1), [], []
    timers = Timers(lambda: now)
    events = EventQueue(timers)

    def ask(time):
        asked.append((time + 250 * rng.randrange(20), len(asked)))
        events.at(asked[-1][0], Call(happen, asked[-1][1]))

    def happen(time, number):
        happened.append((time, number))
        if len(asked) < 30_000:
            ask(time)

    for _ in range(5000):
        ask(start * PS)
    while (now := timers.heap.next_deadline()) != NEVER:
        timers.heap.fire()
    assert happened == sorted(asked)
