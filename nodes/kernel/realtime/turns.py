"""Serves a command's calls, and its node's packets and timers, while they follow closely.

A round of trio costs as much as several messages, so trio gets one only when it has work.
"""

import os
import select
from collections.abc import Callable

from nodes.base.timers import MS, SECOND, US
from nodes.base.trio_internals import io_descriptor, runnable_tasks, seconds_to_deadline
from nodes.host.node import Node
from nodes.kernel.scheduler import Poller

_AWAKE = 300 * US  # for which it looks for the next, since waking a core is slow
_IN_DOUBT = 5 * MS  # for which packets may hide that trio has other work
_LONGEST = 0.05  # seconds


def stay_awake(node: Node, poller: Poller, listener: int, receive: Callable[[int], None]) -> bool:
    """False if it has waited in vain. `receive` takes the listener's events."""
    medium, timers, runnable = node.port.medium, node.env.timers, runnable_tasks()
    heap, clock, socket = timers.heap, timers.now, medium.fileno()
    ours, trios, descriptors = poller.epoll.fileno(), io_descriptor(), select.poll()
    for watched in (trios, ours, listener, socket):  # trio's first, which holds the socket too
        if watched is not None:
            descriptors.register(watched, select.POLLIN)
    poll, give_way = descriptors.poll, os.sched_yield
    now = busy = calm = clock()
    end = now + int(max(min(seconds_to_deadline(), _LONGEST), 0.0) * SECOND)
    paid = direct = False
    while timers.running and not runnable and now < min(end, calm + _IN_DOUBT):
        has_call = has_other = has_packet = for_trio = False
        ready: list[tuple[int, int]] = poll(0)
        for descriptor, events in ready:
            has_call |= descriptor == listener and events == select.POLLIN
            has_other |= descriptor == ours
            has_packet |= descriptor == socket
            for_trio |= descriptor == trios
        if direct := has_call and not direct:  # in turns, or calls could starve the rest
            receive(select.POLLIN)
        elif has_other:
            poller.serve_ready()
        try:
            if has_packet and timers.running:
                medium.drain()
                paid, now = True, clock()
            fired = heap.fire_next(now)  # none whose answer may still be in the socket
        except BaseException as error:
            node.driver.fail(error)
            break
        now = clock()
        if not for_trio:
            calm = now
        elif not has_packet:
            return True
        if ready or fired:
            busy = now
        elif now - busy > _AWAKE:
            return paid
        if fired or not ready:  # a thread that has been woken may need this core
            give_way()
    return True
