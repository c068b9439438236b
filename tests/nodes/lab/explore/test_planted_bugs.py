"""The checks can fail: each bug is planted in an engine, and a plain exploration must catch it."""

import inspect
import textwrap

import pytest

from nodes.ib.cm.exchange import Exchange
from nodes.ib.cm.manager import IbConnectionManager
from nodes.ib.cm.table import TABLE, Input, Row, State
from nodes.ib.rc.requester import Requester
from nodes.ib.rc.responder import Responder
from nodes.lab.explore.search import Space, explore
from nodes.lab.scenario.model import load_scenario
from nodes.tcp.sender import Sender
from nodes.verbs.qp import QueuePair

pytestmark = [pytest.mark.slow, pytest.mark.pure]


def edit(owner, name, old, new):
    """Changes a method's source. It fails loudly once the source has moved on."""

    def plant(monkeypatch):
        method = getattr(owner, name)
        source = textwrap.dedent(inspect.getsource(method))
        assert source.count(old) == 1, f"{owner.__name__}.{name} no longer has {old!r} once"
        defined = {}
        exec(source.replace(old, new), method.__globals__, defined)
        monkeypatch.setattr(owner, name, defined[name])
        for key, row in TABLE.items():
            if row.action is method:
                monkeypatch.setitem(TABLE, key, row._replace(action=defined[name]))

    return plant


def skip(owner, name):
    return lambda monkeypatch: monkeypatch.setattr(owner, name, lambda *arguments: None)


def ignore(state, message):
    row = Row(state, Exchange.drop)
    return lambda monkeypatch: monkeypatch.setitem(TABLE, (state, message), row)


def run_again(*operations):
    """The responder takes a request that came again for a new one."""

    def plant(monkeypatch):
        original = Responder._on_unexpected

        def on_unexpected(self, packet):
            expected = self._expected
            whole = packet.info.first and packet.info.last and not self._inbound.operation
            if whole and packet.info.operation in operations and packet.psn == expected - 1:
                self._expected = packet.psn
                self.on_request(packet)
            else:
                original(self, packet)

        monkeypatch.setattr(Responder, "_on_unexpected", on_unexpected)

    return plant


def mixed(*operations, window=4, count=4, size=3000):
    chosen = ", ".join(f'"{operation}"' for operation in operations)
    arguments = f"operations=[{chosen}]", f"window={window}", f"count={count}", f"size={size}"
    return "mixed-ops", {"sets": [f"nodes.client.args.{argument}" for argument in arguments]}


RPING = "rping", {"sets": ["nodes.client.args.count=1"]}
CONNECT = "connect", {}

BUGS = {
    "a duplicate atomic runs twice": (
        run_again("atomic"),
        mixed("fetch-add", window=1, count=2),
        "data: ATOMIC_FETCH_AND_ADD of 8 bytes at server was carried out twice",
    ),
    "a duplicate SEND is delivered twice": (
        run_again("send"),
        mixed("send", window=1),
        "arrived changed, twice or out of turn",
    ),
    "an ACK is taken for one packet more": (
        edit(Requester, "on_response", "(psn + 1)", "(min(psn + 2, self._fresh))"),
        mixed("send"),
        "SEND counts as done, but never arrived",
    ),
    "an ACK names the packet before": (
        edit(Responder, "_send_ack", "self._expected - 1", "self._expected - 2"),
        RPING,
        "RETRY_EXC_ERR",
    ),
    "the responder steps over a gap": (
        edit(
            Responder,
            "_on_unexpected",
            "self._discard(packet.psn, 1)",
            "self._expected = packet.psn",
        ),
        mixed("write", count=3, size=64),
        "counts as done, but its data is not there",
    ),
    "a READ resumes at its start": (
        edit(Requester, "_read_from", "wr.remote_addr + done", "wr.remote_addr"),
        mixed("write", "read", window=1, count=2),
        "brought back other data than is there",
    ),
    "a duplicate is not acknowledged": (
        edit(Responder, "_on_unexpected", "self._owe_ack()", "pass"),
        mixed("send", window=1, count=2),
        "RETRY_EXC_ERR",
    ),
    "the ACK timer does nothing": (skip(Requester, "_on_timeout"), RPING, "hang: the run stalled"),
    "the requester gives up with retries left": (
        edit(Requester, "_retry", "self._retries == 0", "self._retries == 7"),
        RPING,
        "RETRY_EXC_ERR",
    ),
    "the RTU is not repeated": (
        ignore(State.ESTABLISHED, Input.REP),
        CONNECT,
        "server failed: RDMA_CM_EVENT_UNREACHABLE",
    ),
    "the CM counts retries but sends none": (
        edit(Exchange, "resend", "self._manager.gsi.send(self.path, self._repeated)", "pass"),
        CONNECT,
        "client failed: RDMA_CM_EVENT_UNREACHABLE",
    ),
    "the CM never forgets a connection": (skip(IbConnectionManager, "forget"), CONNECT, "leak: "),
    "receives are not flushed": (
        skip(QueuePair, "_flush_receives"),
        RPING,
        "left its receive queue unflushed",
    ),
    "sends are not flushed": (
        skip(QueuePair, "_flush_sends"),
        RPING,
        "left its send queue unflushed",
    ),
    "a send completes twice": (
        edit(
            QueuePair,
            "complete_send",
            "self.send_cq.push(wc)",
            "all(map(self.send_cq.push, [wc] * 2))",
        ),
        RPING,
        "completions, not",
    ),
    "sends complete newest first": (
        edit(QueuePair, "complete_send", "self.sends.popleft()", "self.sends.pop()"),
        mixed("send"),
        "completed before an earlier request",
    ),
    "TCP's timer does nothing": (
        skip(Sender, "_expired"),
        ("rping", RPING[1] | {"fabric": "iwarp"}),
        "hang: the run stalled",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(bug, monkeypatch):
    plant, (name, options), symptom = BUGS[bug]
    scenario = load_scenario(name, **options)
    assert explore(scenario, Space(depth=0)).ok
    plant(monkeypatch)
    found = explore(scenario)
    symptoms = [text for one in found.failures for text in (f"{one.kind}: {one.text}", *one.also)]
    assert any(symptom in text for text in symptoms), symptoms
