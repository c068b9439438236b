"""Debian's Open MPI over UCX, and libfabric, on several hosts."""

import json
import re
from collections import Counter

import pytest
import tomli_w

from tests.support.commands import CLOCKS, PROGRAMS, allreduce, cluster, commands, stock, succeeding
from tests.support.runs import rdmalab, run
from tests.support.tools import tshark

pytestmark = pytest.mark.slow
DOUBLE = 8


def payload(capture):
    """The bytes that each address has sent to another."""
    sent = Counter()
    for source, length in tshark(capture, "ip.src", "udp.length", where="ip.src != ip.dst"):
        sent[source] += int(length)
    return sent


@pytest.mark.parametrize("loss", [[], ["--loss", "1%"]])
@pytest.mark.parametrize("clock", [[], ["--virtual"]])
def test_four_hosts_get_the_right_sums_over_the_wire(clock, loss, tmp_path):
    words = "exec", "--nodes", 4, *clock, *loss, "--out", "out", "--", "sh", "-c", allreduce(16384)
    done = rdmalab(*words, cwd=tmp_path, input="")
    assert (done.returncode, "WARNING" in done.stderr) == (0, False), done.stderr
    assert "4 ranks, 0 wrong sums" in done.stdout
    assert sorted(re.findall(r"on (\w+)", done.stdout)) == ["node1", "node2", "node3", "node4"]
    sent = payload(tmp_path / "out" / "trace.pcapng")
    assert len(sent) == 4
    assert min(sent.values()) > 3 * 16384 * DOUBLE


def test_a_seed_gives_one_trace(tmp_path):
    document = cluster(allreduce(16384), hosts=4, faults=["drop * 1%"])
    traces = []
    for index, seed in enumerate((5, 5, 6)):
        succeeding(document | {"seed": seed}, out=tmp_path / str(index))
        traces.append((tmp_path / str(index) / "trace.pcapng").read_bytes())
    assert traces[0] == traces[1] != traces[2]


@pytest.mark.parametrize("clock", CLOCKS)
def test_ranks_may_share_a_host_and_leave_the_transport_to_ucx(clock):
    line = allreduce(1024).replace("-N 1", "-N 2 --oversubscribe").replace("-x UCX_TLS=rc,self", "")
    done = succeeding(cluster(line), clock)
    assert "4 ranks, 0 wrong sums" in done.trace.output("node1")
    assert done.result.warnings == []


def test_a_rank_may_print_more_than_its_terminal_holds():
    line = allreduce(0).rpartition("/")[0].rpartition(" ")[0] + " head -c 100000 /dev/zero | wc -c"
    assert succeeding(cluster(line)).trace.output("node1") == "200000"


def test_mpi_wtime_agrees_with_the_links_rate():
    """An allreduce must send 2 (N - 1) / N of the vector from each host."""
    doubles, rate = 65536, 10e9
    network = {"topology": "leaf-spine", "rate": "10Gbps", "uplink_rate": "40Gbps", "ecn": True}
    document = cluster(allreduce(doubles, 2), hosts=8, network=network, congestion="dcqcn")
    output = succeeding(document | {"capture": False}).trace.output("node1")
    took = float(re.search(r"8 ranks, 0 wrong sums, .* ([\d.]+) us", output)[1]) / 1e6
    assert 1 < took / (2 * 7 / 8 * doubles * DOUBLE * 8 / rate) < 1.3


@pytest.mark.parametrize("clock", CLOCKS)
def test_ucx_stripes_a_large_message_over_two_rails(clock, tmp_path):
    succeeding(cluster(allreduce(262144, 1), adapters=2), clock, out=tmp_path)
    sent = payload(tmp_path / "trace.pcapng").values()
    assert len(sent) == 4
    assert all(0.45 < one / (262144 * DOUBLE) < 0.55 for one in sent)


def test_a_failed_rail_ends_the_job_with_ucxs_error():
    rule = "link-down node2/2 on=rc.read nth=2"
    done = run(cluster(allreduce(262144, 1), adapters=2, faults=[rule]))
    assert "transport retry counter exceeded" in done.trace.output("node1")
    failed = {name for name, one in done.result.nodes.items() if "RETRY_EXC_ERR" in one.completions}
    assert not done.result.ok
    assert failed and failed <= {"node1/2", "node2/2"}


@pytest.mark.parametrize(
    "rule", ["link-down node2/2 on=rc.read nth=2 for=100ms", "link-down node2/2 at=0"]
)
def test_ucx_outlasts_a_short_outage_and_avoids_a_rail_that_is_down_at_its_start(rule):
    done = succeeding(cluster(allreduce(262144, 1), adapters=2, faults=[rule]))
    assert "2 ranks, 0 wrong sums" in done.trace.output("node1")


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("endpoint", ["msg", "rdm"])
def test_fi_pingpong(endpoint, clock):
    line = stock(f"fi_pingpong -p verbs -e {endpoint} -c -I 10 -S 65536")
    done = succeeding(commands(server=line, client=f"{line} {{server}}"), clock)
    assert re.search(r"^64k +10 +=10 ", done.trace.output("client"), re.MULTILINE)
    assert done.result.nodes["client"].counters["tx_bytes"] > 10 * 65536


def test_explore_takes_a_job_from_where_its_ranks_have_started(tmp_path):
    (tmp_path / "job.toml").write_text(tomli_w.dumps(cluster(allreduce(1024, 1))))
    words = "explore", "job.toml", "--after", "(?s)rank.*rank", "--max-runs", 6, "--json"
    found = json.loads(rdmalab(*words, cwd=tmp_path, timeout=300).stdout)
    assert (found["runs"], found["failures"]) == (6, [])
    assert 100 < found["levels"][1]["planned"] < 200 and found["spared"] > 50


@pytest.mark.parametrize("clock", CLOCKS)
def test_a_report_begins_with_the_rank_that_failed_on_another_host(clock):
    line = allreduce(16).replace("mpirun", "mpirun -x ABORT=1", 1)
    problem = run(cluster(line), clock).result.problem_details[0]
    first, source = problem.stacks[0], (PROGRAMS / "allreduce.c").read_text().splitlines()
    assert (first.program, first.what) == ("allreduce on node2", "exited with status 3")
    assert "MPI_Abort" in source[int(first.location.removeprefix("allreduce.c:")) - 1]
