"""The faults that no retry can hide, and how long a cut has to last to be one."""

import math
from collections.abc import Iterable

from nodes.base.errors import InputError, unknown
from nodes.base.timers import SECOND
from nodes.host.node import Node
from nodes.ib.cm.timing import duration
from nodes.tcp.sender import MAX_RTO_NS
from nodes.verbs.qp import QueuePair
from nodes.verbs.types import QpType
from wire.ib.opcodes import timeout_ns

BREAKS = ("cut", "link-down", "fail-qp", "restart", "socket")
NETWORK_BREAKS = ("link", "switch")
"""Between the nodes of a timed network, where routes may avoid them."""
RESTART_AFTER = "1s"
"""Sooner than a peer's retries end, so that the new life meets the old one's connections."""

LONG_OUTAGE = 10 * SECOND
"""A link that is out for less is a burst of losses, which the default retries should survive."""


def parse_breaks(breaks: bool | str | Iterable[str], network: bool = True) -> tuple[str, ...]:
    """True stands for all kinds that apply."""
    kinds = (*BREAKS, *NETWORK_BREAKS)
    if isinstance(breaks, bool):
        return (kinds if network else BREAKS) if breaks else ()
    if not isinstance(breaks, Iterable):
        raise InputError(f"breaks must be True or some of {', '.join(kinds)}, not {breaks!r}")
    parts = [breaks] if isinstance(breaks, str) else map(str, breaks)
    given = [name.strip().lower().replace("_", "-") for part in parts for name in part.split(",")]
    for name in given:
        if name not in kinds:
            raise unknown("kind of break", name, kinds)
        if name in NETWORK_BREAKS and not network:
            raise InputError(f"to break a {name}, the run needs a [network] table")
    return tuple(name for name in kinds if name in given)


def longest_retries(node: Node) -> int:
    """How long the node's connection manager, or its TCP, goes on with a silent peer."""
    if node.fabric == "iwarp":
        tcp = node.settings.iwarp.tcp
        first, tries = max(tcp.initial_rto, tcp.min_rto), max(tcp.retries, tcp.syn_retries) + 1
        return sum(min(first << attempt, MAX_RTO_NS) for attempt in range(tries))
    cm = node.settings.cm
    answer = max(cm.response_timeout, cm.local_response_timeout or 0)
    flight = max(cm.packet_lifetime, node.settings.ib.packet_lifetime)
    return (cm.max_retries + 1) * (duration(answer, cm) + 2 * duration(flight, cm))


def rc_retries(qp: QueuePair) -> int:
    return (qp.attr.retry_cnt + 1) * timeout_ns(qp.attr.timeout) if qp.qp_type == QpType.RC else 0


def outage(retries_ns: int) -> int:
    """How long a cut lasts: whole seconds, and a tenth more than the retries."""
    return max(math.ceil(1.1 * retries_ns / SECOND) * SECOND, LONG_OUTAGE)


def time_for_breaks(count: int, outage_ns: int) -> int:
    """What breaks add to a time limit: for each, its outage and as long again for retries."""
    return 2 * count * outage_ns
