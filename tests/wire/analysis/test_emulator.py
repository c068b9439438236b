"""The analysis and the nodes share no state machine, so each checks the other."""

import io

import pytest

from nodes.lab.results.recording import TRACE
from nodes.lab.scenario.model import load_scenario
from nodes.lab.scenario.run import run_scenario
from tests.support.commands import bundled
from tests.support.traffic import pcap
from wire.analysis import explain
from wire.capture.reader import read_frames

# Every finding that each bundled scenario's trace must give, and no other. "!" marks an error.
FINDINGS = {
    "allreduce": "",
    "backlog-overflow": "cm-retransmit",
    "bad-rkey": "rc-fatal-nak!",
    "bogus-completions-after": "",
    "bogus-completions-before": "",
    "bogus-completions-memfree": "",
    "connect": "",
    "consumer-reject": "cm-rejected!",
    "dapl-lost-req-after": "cm-retransmit",
    "dapl-lost-req-before": "cm-long-timeout capture-one-way",
    "dapl-single-req": "",
    "dapl-teardown-after": "",
    "dapl-teardown-before": "cm-unanswered! cm-rejected! cm-retransmit",
    "dapl-unreachable": "sa-retransmit",
    "dapltest-iwarp-after": "",
    "dapltest-iwarp-before": "mpa-closed-early",
    "dapltest-iwarp-on-the-wire": "iwarp-terminate! mpa-responder-sent-first",
    "false-nak": "rc-fatal-nak!",
    "go-back-0": "rc-livelock! rc-sequence-nak rc-retransmit",
    "go-back-n": "rc-sequence-nak rc-retransmit",
    "ib-rping": "",
    "incast": "rc-retransmit",
    "incast-dcqcn": "congestion",
    "incast-pfc": "pfc-pause",
    "iwarp-bad-crc": "mpa-bad-crc! iwarp-terminate!",
    "iwarp-lost-segment": "tcp-retransmit",
    "iwarp-no-receive": "iwarp-terminate!",
    "iwarp-rping": "",
    "iwarp-rtr": "",
    "iwarp-startup-hold": "",
    "iwarp-startup-send": "mpa-responder-sent-first",
    "iwarp-startup-strict": "mpa-closed-early",
    "lost-drep": "cm-unanswered cm-retransmit",
    "lost-drep-once": "cm-retransmit",
    "lost-req": "cm-retransmit",
    "lost-rtu": "cm-retransmit",
    "lost-write-middle": "rc-sequence-nak rc-retransmit",
    "mixed-ops": "",
    "no-listener": "cm-rejected!",
    "peer": "",
    "pfc-deadlock": "pfc-stuck! pfc-pause",
    "pfc-victim": "pfc-pause",
    "psn-behind": "",
    "psn-mismatch": "rc-unacknowledged! rc-sequence-nak rc-retransmit",
    "rc-pingpong": "",
    "retry-exceeded": "rc-unacknowledged! rc-retransmit",
    "rnr-no-retry": "rc-rnr!",
    "rnr-stall": "rc-rnr",
    "rping": "",
    "spine-dies": "rc-retransmit",
    "stale-connection": "cm-rejected!",
    "ucmatose": "",
    "udaddy": "",
    "unreachable": "cm-unanswered! cm-retransmit",
    "write-bw": "",
    "wsd-backlog-after": "cm-rejected! cm-retransmit",
    "wsd-backlog-before": "cm-rejected! cm-retransmit",
    "wsd-deferred-accept": "cm-retransmit",
    "wsd-iperf": "",
    "wsd-no-listener": "cm-rejected!",
    "wsd-slow-accept": "cm-unanswered! cm-rejected! cm-retransmit",
}
SHORTER = {"write-bw": ["nodes.client.args.iterations=20"]}
# A completion status, and the finding that must name it.
STATUSES = {9: "rc-fatal-nak", 10: "rc-fatal-nak", 11: "rc-fatal-nak"}
STATUSES |= {12: "rc-unacknowledged", 13: "rc-rnr"}
RECOVERIES = {"cm-retransmit", "rc-retransmit", "rc-sequence-nak", "tcp-retransmit"}


def run(name, **options):
    return run_scenario(load_scenario(name, virtual=True, capture=True, **options)).trace


def report_of(trace, capture=TRACE):
    """From the frames alone: plain pcap has no room for the comments that give their fates."""
    frames = list(read_frames(io.BytesIO(trace.recording.captures[capture])))
    return explain(io.BytesIO(pcap(((f.time_ns, f.data) for f in frames), frames[0].linktype)))


def failed_statuses(trace):
    completions = (event for event in trace.events() if "wr_id" in event)
    return {event["status"] for event in completions} & STATUSES.keys()


def test_every_bundled_scenario_has_an_entry():
    assert set(FINDINGS) == set(bundled(with_commands=False))


@pytest.mark.slow
@pytest.mark.parametrize("name", FINDINGS)
def test_bundled_scenario(name):
    trace = run(name, sets=SHORTER.get(name, ()))
    report = report_of(trace)
    found = {finding.code + "!" * (finding.severity == "error") for finding in report.findings}
    assert found == set(FINDINGS[name].split())
    if trace.count("rc.*"):
        for status in failed_statuses(trace):
            assert any(f"({status})" in finding.text for finding in report.find(STATUSES[status]))


@pytest.mark.parametrize("fabric", ["roce", "ib", "iwarp"])
@pytest.mark.parametrize("seed", range(3))
def test_random_loss_is_told_as_recovery_wherever_it_is_captured(fabric, seed):
    faults = ["drop rc.*,tcp.* 10%"]
    trace = run(
        "rping", fabric=fabric, seed=seed, faults=faults, sets=["nodes.client.args.size=30k"]
    )
    for capture in (TRACE, "client.pcapng", "server.pcapng"):
        report = report_of(trace, capture)
        assert report.codes and report.codes <= RECOVERIES
        (connection,) = report.connections
        each_way = 3 * (30 * 1024 + 2 * 16)
        assert (connection.bytes_to_server, connection.bytes_to_client) == (each_way, each_way)


@pytest.mark.parametrize("sender", ["client", "server"])
@pytest.mark.parametrize("nth", range(1, 7))
def test_the_status_that_a_dead_path_gives_the_program_is_the_one_reported(sender, nth):
    trace = run("rping", faults=[f"drop rc.* from={sender} nth={nth}-"])
    assert failed_statuses(trace) == {12}
    findings = report_of(trace).find("rc-unacknowledged")
    assert findings and all("IBV_WC_RETRY_EXC_ERR (12)" in finding.text for finding in findings)


@pytest.mark.parametrize(("pause", "statuses"), [("4s", set()), ("5s", {12})])
def test_an_ack_that_comes_after_the_last_timeout_is_no_recovery(pause, statuses):
    trace = run("rping", faults=[f"pause server on=rc.send nth=1 for={pause}"])
    assert failed_statuses(trace) == statuses
    report = report_of(trace)
    assert ["RETRY_EXC_ERR (12)" in error.text for error in report.errors] == [True] * len(statuses)
    assert ("They got through" in report.find("rc-retransmit")[0].text) == (not statuses)


@pytest.mark.parametrize(
    ("fabric", "kind"),
    [
        *(
            ("roce", f"rc.{kind}")
            for kind in ("write.middle", "write.last", "read.response.middle")
        ),
        ("roce", "cm.req"),
        ("roce", "cm.rep"),
        ("iwarp", "rdmap.write from=server"),
    ],
)
def test_the_frame_that_a_fault_dropped_is_the_one_linked(fabric, kind):
    sets = ["nodes.client.args.size=20k"]
    trace = run("rping", fabric=fabric, faults=[f"drop {kind} nth=1"], sets=sets)
    (dropped,) = (packet.number for packet in trace.packets() if packet.fate == "dropped")
    finding = next(f for f in report_of(trace).findings if f.code.endswith("-retransmit"))
    assert finding.details["lost_frame"] == dropped and dropped in finding.frames
