"""Chooses, of all the calls of a run, those at which a preemption could change something."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from nodes.host.races import Place

SOCKET_DELAYS = "10ms", "1s"
"""Longer than any RDMA exchange, and longer than the usual retries of a QP."""

UNTRAPPED = "close", "epoll_ctl", "flock", "msgsnd"
"""Others can tell of these too, but a run stops at them only if it is asked to."""

# After these a bug is likeliest: the thread has yet to act on what it has done or learnt.
_LIKELY = "post_send", "get_cq_event", "get_cm_event", "get_async_event", "req_notify_cq"
# A job makes dozens of these as it starts and ends, and seldom to tell anybody anything.
_SELDOM_TELLING = frozenset(
    "shutdown timerfd_settime open openat creat mkdir mkdirat link linkat symlink "  # noqa: SIM905
    "symlinkat rename renameat renameat2 unlink unlinkat".split()
) | {*UNTRAPPED}
# Others can tell when these happen. A delay between two of them is a delay after the first.
_SEEN_BY_OTHERS = frozenset(
    "poll_cq post_recv post_srq_recv modify_qp destroy_qp dereg_mr attach_mcast "  # noqa: SIM905
    "connect accept accept4 listen disconnect reject notify destroy_id join_multicast "
    "read readv write writev recvfrom recvmsg sendto sendmsg poll ppoll select pselect6 "
    "epoll_wait epoll_pwait futex clone set_robust_list nanosleep clock_nanosleep sched_yield "
    "kill tkill tgkill rt_sigqueueinfo pidfd_send_signal sendmmsg recvmmsg sendfile semtimedop "
    "mq_timedsend".split()
) | {*_LIKELY, *_SELDOM_TELLING}
# These may only pass between two steps that other threads of the process could tell apart.
_SETTING_UP = frozenset(
    "reg_mr create_qp create_cq create_ah destroy_cq destroy_ah dealloc_pd create_id "  # noqa: SIM905
    "resolve_addr resolve_route bind_addr print".split()
)
_IN_A_ROW, _FEW_ENOUGH, _MOST_REPEATS = 4, 250, 16
AFFORDABLE_CALLS = 1_000_000
"""In all the runs that add one preemption to one run. They take a few minutes."""


class Returned(NamedTuple):
    """The `nth` return of a thread from a call, at which a rule can preempt it."""

    node: str
    nth: int
    thread: int
    call: str
    empty: bool
    place: Place
    could_differ: bool


def is_likely(site: Returned) -> bool:
    return site.call in _LIKELY or (site.empty and site.call == "poll_cq")


def is_candidate(call: str, alone: bool) -> bool:
    return call in _SEEN_BY_OTHERS or (not alone and call in _SETTING_UP)


def worth_trying(sites: Sequence[Returned]) -> set[Returned]:
    """A loop's first rounds and its last stand for the rest, the more so the longer the run is."""
    kept = [site for site in _ends_of_loops(sites) if site.could_differ]
    by_place: defaultdict[Hashable, list[Returned]] = defaultdict(list)
    for site in kept:
        by_place[site.node, site.thread, site.call, site.empty, site.place].append(site)
    chosen, repeats = set(kept), _MOST_REPEATS
    while len(chosen) > _FEW_ENOUGH and repeats:
        chosen = {site for same in by_place.values() for site in (*same[:repeats], same[-1])}
        repeats //= 2
    return chosen


def at_most(most: int, sites: Sequence[Returned]) -> set[Returned]:
    """Each place in the code stays, even beyond `most`, but one rank may stand for the others."""
    firsts = {(site.call, site.empty, site.place): site for site in reversed(sites)}
    chosen = {site for site in firsts.values() if site.call not in _SELDOM_TELLING}
    others = sorted((site for site in sites if site not in chosen), key=is_likely, reverse=True)
    return chosen | set(others[: max(most - len(chosen), 0)])


def _ends_of_loops(sites: Sequence[Returned]) -> list[Returned]:
    threads: defaultdict[Hashable, list[Returned]] = defaultdict(list)
    for site in sites:
        threads[site.node, site.thread].append(site)
    kept = {site for own in threads.values() for loop in _loops(own) for site in _ends(loop)}
    return [site for site in sites if site in kept]


def _loops(sites: list[Returned]) -> Iterator[list[Returned]]:
    """Runs of one call, and runs of calls that find nothing."""
    for _, loop in groupby(sites, key=lambda site: site.empty or site.call):
        yield list(loop)


def _ends(loop: list[Returned]) -> Iterator[Returned]:
    for call in {site.call for site in loop}:
        same = [site for site in loop if site.call == call]
        yield from (*same[: 1 if loop[0].empty else _IN_A_ROW], same[-1])
