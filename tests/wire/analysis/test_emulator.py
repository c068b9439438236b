"""The analysis and the nodes share no state machine, so each checks the other."""

import io

import pytest

from nodes.lab.documents import BUNDLED
from nodes.lab.recording import TRACE
from nodes.lab.run import run_scenario
from nodes.lab.scenario import load_scenario
from tests.support.traffic import pcap
from wire.analysis import explain
from wire.capture.reader import read_frames

# Every finding that each bundled scenario's trace must give, and no other. "!" marks an error.
FINDINGS = {
    "lost-req": "cm-retransmit",
    "rping": "",
    "write-bw": "",
}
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
    assert set(FINDINGS) == {path.stem for path in BUNDLED.glob("*.toml")}


@pytest.mark.slow
@pytest.mark.parametrize("name", FINDINGS)
def test_bundled_scenario(name):
    trace = run(name)
    report = report_of(trace)
    found = {finding.code + "!" * (finding.severity == "error") for finding in report.findings}
    assert found == set(FINDINGS[name].split())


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
