"""What a lab's nodes know of each other, where the fabric has no packet that would ask.

It stands in for ARP on RoCE and for a subnet manager's sweep on InfiniBand, and it tells a peer
whose process is kept waiting from one that has lost a packet. Its datagrams are shorter than any
packet of a fabric. They are not captured, no packet fault touches them, and they are sent only
once a link has failed or an answer is overdue.
"""

from collections.abc import Callable
from functools import partial

from nodes.base.env import Env
from nodes.base.timers import Callback
from nodes.link.directory import Directory, Host
from wire.buffer import Buffer

CALL, _UP, _DOWN = b"who?", b"up", b"down"
LONGEST = max(map(len, (CALL, _UP, _DOWN)))


class LivenessProbe:
    def __init__(
        self,
        env: Env,
        host: Host,
        directory: Directory,
        is_linked: Callable[[str], bool],
        has_node: Callable[[str], bool],
        transmit: Callable[[str, bytes, int], None],
    ) -> None:
        self._env, self._host, self._directory = env, host, directory
        self._is_linked, self._has_node, self._transmit = is_linked, has_node, transmit
        self._waiting: dict[str, dict[Callback, None]] = {}
        self._down: set[str] = set()

    def is_up(self, underlay: str) -> bool:
        """Whether one of the lab's nodes is running, and both its link and ours are up."""
        if underlay in self._down:
            self.call(underlay)  # a node that restarts comes up without saying so
            return False
        linked = self._is_linked(self._host.name) and self._is_linked(
            self._directory.name(underlay)
        )
        return linked and self._has_node(underlay)

    def announce(self) -> None:
        """Tells the others that this node's link has gone down, or come up."""
        for underlay in sorted(self._directory.own - {self._host.underlay}):
            self._answer(underlay)

    def call(self, underlay: str, answered: Callback | None = None) -> None:
        """The answer comes once that node has dealt with all that was sent to it before."""
        waiting = self._waiting.setdefault(underlay, {})
        if answered:
            waiting[answered] = None
        self._transmit(underlay, CALL, len(CALL))

    def is_held_up(self, underlay: str) -> bool:
        """Whether a node that owes an answer is there all the same: paused, or computing."""
        return underlay in self._waiting and self.is_up(underlay)

    def take(self, source: str, datagram: Buffer) -> bool:
        """False for a datagram that is not the probe's."""
        if source not in self._directory.own:
            return datagram == CALL  # another machine's node, probing to make its kernel send ARP
        if datagram not in (CALL, _UP, _DOWN):
            return False
        if datagram == CALL:
            self._env.soon(partial(self._answer, source))
            return True
        if datagram == _DOWN:
            self._down.add(source)
        else:
            self._down.discard(source)
        for answered in self._waiting.pop(source, ()):
            answered()
        return True

    def _answer(self, underlay: str) -> None:
        answer = _UP if self._is_linked(self._host.name) else _DOWN
        self._transmit(underlay, answer, len(answer))
