"""wsd-iperf, and the backlog case that it drives."""

import pytest

from nodes.lab.scenario.model import load_scenario
from nodes.lab.scenario.run import run_scenario
from nodes.programs import wsd_iperf
from tests.support.tools import tshark


def run(name, *sets, out=None, **options):
    return run_scenario(load_scenario(name, sets=sets, virtual=True, **options), out).result


@pytest.mark.parametrize(("name", "flipped"), [("before", "true"), ("after", "false")])
@pytest.mark.parametrize("fabric", ["roce", "ib"])
def test_the_backlog_case_turns_on_its_one_option(name, flipped, fabric):
    assert run(f"wsd-backlog-{name}", fabric=fabric).ok
    result = run(f"wsd-backlog-{name}", f"settings.wsd.backlog_patch={flipped}", fabric=fabric)
    failed = [report.expect.split()[:2] for report in result.expectations if not report.ok]
    assert failed == [["client:", "REJECTED"], ["client:", "FD_CONNECT"], ["stray:", "FD_CONNECT"]]


@pytest.mark.parametrize(("name", "reason"), [("before", 28), ("after", 8)])
def test_tshark_sees_the_rejects_and_the_providers_timers(name, reason, tmp_path):
    run(f"wsd-backlog-{name}", out=tmp_path)
    timers = (
        "remoteresptout",
        "localresptout",
        "maxcmretr",
        "retrcount",
        "rnrretrcount",
        "responderres",
    )
    fields = ["infiniband.cm.rej.reason", *(f"infiniband.cm.req.{field}" for field in timers)]
    rows = tshark(tmp_path / "trace.pcapng", *fields, "_ws.malformed")
    assert sorted(int(row[0], 0) for row in rows if row[0]) == [8, reason, reason]
    assert {tuple(int(n, 0) for n in row[1:-1]) for row in rows if row[1]} == {(18, 18, 4, 6, 7, 4)}
    assert not any(row[-1] for row in rows)


def test_a_server_that_accepts_at_once_misses_the_late_connects():
    result = run("wsd-backlog-after", "nodes.server.args.accept_after=0")
    assert any("after=2s" in problem for problem in result.problems)


def test_the_server_counts_every_stream():
    result = run("wsd-iperf", "nodes.client.args.length=999", "nodes.server.args.length=1234")
    assert result.nodes["server"].result == {"connections": 4, "bytes": 280000}
    assert not any(report.leaks for report in result.nodes.values())


def test_tshark_takes_the_stream_for_no_other_protocol(tmp_path):
    run("wsd-iperf", out=tmp_path)
    rows = tshark(tmp_path / "trace.pcapng", "frame.protocols")
    assert set(rows) == {("erf:infiniband",), ("erf:infiniband:data",)}


def test_the_server_notices_wrong_data(monkeypatch):
    async def send_zeros(socket, size, length):
        await socket.send(bytes(size))
        return size

    monkeypatch.setattr(wsd_iperf, "_send", send_zeros)
    assert "DataMismatch: the stream is wrong" in run("wsd-iperf").nodes["server"].error
