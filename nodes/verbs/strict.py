"""What `adapter.strict` adds: rules that adapters enforce, and that rdmalab otherwise forgives."""

from __future__ import annotations

from collections.abc import Callable
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING

from nodes.base.env import Env
from nodes.base.timers import MS, US, Callback
from wire.ib.opcodes import timeout_ns

if TYPE_CHECKING:
    from nodes.verbs.qp import QueuePair

PROBES = 8
"""How often a QP trades speed in real time for showing that its peer's depth is too large."""
_LOGGED = 1000  # a program may retry a full queue in a loop


class Rule(StrEnum):
    SEND_SLOTS = "send-slots"
    RECEIVE_SLOTS = "receive-slots"
    RESPONDER_RESOURCES = "responder-resources"
    QP_ATTRIBUTES = "qp-attributes"
    READ_SINK = "read-sink"
    PRIVATE_DATA = "private-data"
    ACCEPT_DEPTHS = "accept-depths"
    CQ_CLEANUP = "cq-cleanup"
    ERROR_OPCODE = "error-opcode"


class Strictness:
    """A device has one only if it is strict."""

    def __init__(self, env: Env, virtual: bool) -> None:
        self._env = env
        self._logged = dict.fromkeys(Rule, 0)
        self.virtual = virtual
        self.response_time = 2 * US if virtual else 2 * MS
        """How long the answer to a READ or atomic waits: long enough for a peer's other posts."""

    def punish(self, rule: Rule, why: str, **fields: object) -> str:
        """Logs that a rule has made a difference. Returns `why`, with the rule named."""
        why = f"{why} (adapter.strict, rule {rule})"
        if self._logged[rule] < self._env.log_limit("strict", _LOGGED):
            self._logged[rule] += 1
            self._env.log("adapter", "strict", rule=rule.value, why=why, **fields)
        return why


class Slots:
    """The slots of a queue whose requests are done, but which no poll has freed yet."""

    __slots__ = ("_unsignalled", "held")

    def __init__(self) -> None:
        self.held = self._unsignalled = 0

    def hold_unsignalled(self) -> None:
        self.held += 1
        self._unsignalled += 1

    def hold(self) -> Callable[[], None]:
        """For a completion. Returns what its poll does, which frees the unsignalled ones too."""
        self.held += 1
        count, self._unsignalled = self._unsignalled + 1, 0
        return partial(self._free, count)

    def _free(self, count: int) -> None:
        self.held -= count


class ResponseTime:
    """Holds back a strict responder's answers, so that READs posted together are owed together."""

    __slots__ = ("_probes", "_qp", "_resume", "_timer", "armed", "strict")

    def __init__(self, qp: QueuePair, resume: Callback) -> None:
        self.strict = qp.device.strict
        self.armed = False
        self._probes = PROBES
        self._qp, self._resume = qp, resume
        self._timer = qp.device.env.timer("the time that a response takes", self._passed)

    def start(self) -> None:
        qp = self._qp
        # A peer with an adapter like ours cannot exceed the greatest depth.
        can_exceed = qp.attr.max_dest_rd_atomic < qp.device.adapter.max_qp_init_rd_atom
        if self.strict and not self.armed and can_exceed and self._probes:
            self._probes -= not self.strict.virtual
            delay, timeout = self.strict.response_time, self._qp.attr.timeout
            # The peer's ACK timeout is likely to be ours, and must not run out.
            self._timer.start(min(delay, timeout_ns(timeout) // 4) if timeout else delay)
            self.armed = True

    def stop(self) -> None:
        self.armed = False
        self._timer.stop()

    def _passed(self) -> None:
        self.armed = False
        self._resume()

    def blame(self, why: str) -> str:
        """For the refusal of one READ or atomic too many."""
        if not self.strict:
            return why
        return self.strict.punish(Rule.RESPONDER_RESOURCES, why, qp=self._qp.qp_num)
