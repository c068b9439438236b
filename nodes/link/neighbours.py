"""Which peers have lately been heard from, as a host's neighbour table knows it."""

from collections.abc import Callable
from functools import partial

from nodes.base.giving_up import GiveUp, log_giving_up
from nodes.base.timers import MS, NEVER, SECOND, Callback, Timer
from nodes.link.port import Port

REACHABLE_TIME = 30 * SECOND  # Linux's base_reachable_time
ASK_INTERVAL = 500 * MS  # half of Linux's, so that a lookup of 2 s outlasts three losses
_MOST_KNOWN = 4096

Found = Callable[[bool], object]


class Neighbours:
    """Each is known by the address of its UDP socket."""

    def __init__(self, port: Port, lifetime: int = REACHABLE_TIME) -> None:
        self._port, self._env, self._lifetime = port, port.env, lifetime
        self._heard: dict[str, int] = {}
        self._searches: dict[str, dict[Timer, Found]] = {}

    def known(self, underlay: str) -> bool:
        fresh = self._env.now() - self._heard.get(underlay, -NEVER) < self._lifetime
        return fresh and self._port.is_linked(self._port.host.name)

    def look_up(self, underlay: str) -> bool:
        """Whether one of the lab's nodes has been heard from, or is up now. It sends nothing."""
        if not self.known(underlay) and self._port.liveness.is_up(underlay):
            self.confirm(underlay)
        return self.known(underlay)

    def confirm(self, underlay: str) -> None:
        if underlay not in self._heard and len(self._heard) >= _MOST_KNOWN:
            del self._heard[next(iter(self._heard))]
        self._heard[underlay] = self._env.now()
        for timer, found in self._searches.pop(underlay, {}).items():
            timer.stop()
            self._env.soon(partial(found, True))

    def find(self, underlay: str, timeout: int, found: Found, ask: Callback) -> None:
        """Calls `found` once, and never before it has returned. `ask` leads to `confirm`."""
        if self.known(underlay):
            self._env.soon(partial(found, True))
            return
        tries, deadline = 0, self._env.now() + timeout

        def step() -> None:
            nonlocal tries
            left = deadline - self._env.now()
            if tries and left <= 0:
                self._give_up(underlay, timer, tries)
                return
            tries += 1
            timer.start(max(min(left, ASK_INTERVAL), 0))
            if tries > 1:
                self._call(underlay)
            ask()

        timer = self._env.timer("a neighbour's answer", step)
        self._searches.setdefault(underlay, {})[timer] = found
        step()

    def _call(self, underlay: str) -> None:
        if underlay in self._port.directory.own:
            self._port.liveness.call(underlay)

    def _give_up(self, underlay: str, timer: Timer, tries: int) -> None:
        found = self._searches[underlay].pop(timer)
        if not self._searches[underlay]:
            del self._searches[underlay]
        # A real host's kernel would have answered, however busy its program was.
        there = self._port.liveness.is_held_up(underlay)
        if not there:
            self._call(underlay)  # for a caller that tries again
            peer = self._port.directory.name(underlay)
            log_giving_up(self._env, "link", GiveUp.NO_NEIGHBOUR, tries, peer=peer)
        found(there)
