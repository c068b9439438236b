"""rdmalab sweep, as a user types it."""

import csv
import json
import os
import shlex
import signal
import statistics
import time

import pytest

from nodes.lab.explore.workers import dask_workers, local_workers
from nodes.lab.scenario.model import load_scenario
from nodes.lab.scenario.run import run_scenario
from nodes.lab.sweep import grid, page, runs, tables
from tests.support.runs import rdmalab, started, write

PROGRAM = """
    import os
    import pathlib
    import time

    async def main(node, scale: float = 1, how: str = "well"):
        print("noise")
        draw = node.env.stream("score").random()
        if how == "exit":
            os._exit(3)
        if how == "end-worker":
            assert os.getppid() != TESTS, "the run has no process of its own"
            os.kill(os.getppid(), 9)
        if how == "slowly":
            pathlib.Path("began").touch()
            time.sleep(60)
        if how == "badly" and draw < 0.5:
            raise RuntimeError("<img src=x> \\x1b[2J broke")
        return {"score": scale * draw, "=fixed": 7}
"""
ARGS = "nodes.a.args"


@pytest.fixture
def scenario(tmp_path):
    write(tmp_path / "program.py", PROGRAM.replace("TESTS", str(os.getpid())))
    return write(tmp_path / "s.toml", 'hang_limit = 100\n[nodes.a]\nprogram = "program.py:main"')


def swept(source, *texts, seeds=1, executor=None):
    points = grid.points(source, [grid.parse_axis(text) for text in texts], virtual=True)
    return runs.sweep(str(source), points, seeds, executor)


def test_each_number_is_that_of_the_same_run_made_alone():
    found = swept("rping", "loss=0,5%", "fabric=roce,iwarp", seeds=3)
    assert found.ok and [row.passed for row in found.rows] == [3] * 4
    for row in found.rows[2:]:
        options = {"virtual": True, "fabric": row.values["fabric"]}
        alone = [
            run_scenario(
                load_scenario("rping", faults=["drop * probability=5%"], seed=seed, **options)
            ).result
            for seed in (1, 2, 3)
        ]
        times = [result.duration_ns for result in alone]
        assert [run.numbers["duration_ns"] for run in row.runs] == times
        spread = row.spreads["duration_ns"]
        assert [spread.min, spread.median, spread.max] == sorted(times) and spread.stdev > 0
    assert found.rows[0].spreads["counters.fault_dropped"].max == 0
    assert found.rows[0].spreads["client.pings"].median == 3


def test_flows_and_ports_of_a_timed_network_are_columns():
    small = "nodes.sender.args.size=256k", "expect=[]"
    found = swept("incast-dcqcn", "nodes.sender.copies=1,2", "congestion=none", *small)
    times = [row.spreads["network.flows.completion_ns.max"].median for row in found.rows]
    line_time_ns = (256 << 10) * 8 / 25  # of one sender's payload, at 25 Gbit/s
    assert times == pytest.approx([line_time_ns, 2 * line_time_ns], rel=0.15)
    assert tables.telling(found)[1] == "network.flows.completion_ns.max"
    assert found.rows[1].spreads["network.ports.drops.sum"].max == 0


def test_a_scenario_that_counts_packets_keeps_its_trace():
    assert swept("lost-req", seeds=2).ok


def test_failed_runs_are_shown_and_stay_out_of_the_figures(scenario, tmp_path):
    vary = "--vary", f"{ARGS}.how=well,badly", "--vary", f"{ARGS}.scale=1,-10"
    done = rdmalab(
        "sweep", "s.toml", *vary, "--seeds", 6, "--csv", "s.csv", "--html", "s.html", cwd=tmp_path
    )
    assert (done.returncode, done.stderr) == (1, "")
    with (tmp_path / "s.csv").open(newline="") as file:
        lines = list(csv.DictReader(file))
    assert len(lines) == 24 and lines[0]["a.=fixed"] == "7"
    scores = [float(line["a.score"]) for line in lines[:6]]
    kept = [score for score in scores if score >= 0.5]
    assert 0 < len(kept) < 6
    assert [line["ok"] == "true" for line in lines[12:18]] == [score in kept for score in scores]
    assert all("broke" in line["problems"] for line in lines if line["ok"] == "false")
    assert lines[-1][f"{ARGS}.scale"] == "-10"
    row = next(line for line in done.stdout.splitlines() if line.split()[:2] == ["badly", "1"])
    assert f"{len(kept)}/6 FAILED" in row and f" {statistics.median(kept):.4g}" in row
    assert f"FAILED: {2 * (6 - len(kept))} of 24 runs" in done.stdout
    assert "\x1b" not in done.stdout and "noise" not in done.stdout
    assert "<img" not in (tmp_path / "s.html").read_text()
    replay = next(line for line in done.stdout.splitlines() if "replay:" in line)
    again = rdmalab(*shlex.split(replay)[2:], cwd=tmp_path)
    assert again.returncode == 1 and "broke" in again.stdout


@pytest.mark.slow
def test_a_run_that_passed_replays_with_the_flags_of_its_sweep(tmp_path):
    flags = "--set", "nodes.client.args.count=7", "--fault", "drop cm.req nth=1", "--seed", 5
    done = rdmalab("sweep", "rping", *flags, "--vary", "loss=9%", "--json", cwd=tmp_path)
    (run,) = json.loads(done.stdout)["rows"][0]["runs"]
    again = json.loads(rdmalab(*shlex.split(run["replay"])[1:], "--json", cwd=tmp_path).stdout)
    assert again["duration_ns"] == run["numbers"]["duration_ns"] and run["ok"]
    assert again["nodes"]["client"]["result"]["pings"] == 7 and len(again["faults"]) == 2


def test_csv_holds_no_formula(scenario, tmp_path):
    with (tmp_path / "s.csv").open("w") as file:
        tables.write_csv(swept(scenario, f"{ARGS}.how==1+1,@x,-2,-a"), file)
    lines = (tmp_path / "s.csv").read_text().splitlines()
    assert [line.split(",")[0] for line in lines[1:]] == ["'=1+1", "'@x", "-2", "'-a"]


def test_a_crash_is_one_failed_run_and_a_dead_worker_loses_no_earlier_one(scenario):
    with local_workers(1) as executor:
        found = swept(scenario, f"{ARGS}.how=exit,well,end-worker", seeds=2, executor=executor)
    assert [(row.passed, row.failed) for row in found.rows] == [(0, 2), (2, 0), (0, 0)]
    assert "crashed" in found.rows[0].runs[0].problems[0] and not found.ok
    text = "\n".join(tables.report_lines(found, ["a.score"]))
    assert "not run" in text and "STOPPED after 4 of 6 runs, 2 failed: a worker died" in text


@pytest.mark.slow
def test_ctrl_c_keeps_the_runs_so_far_and_does_not_wait_for_a_long_one(scenario, tmp_path):
    words = "sweep", "s.toml", "--vary", f"{ARGS}.how=well,slowly", "--seeds", 3, "--workers", 1
    with started(*words, "--json", cwd=tmp_path) as process:
        while not (tmp_path / "began").exists():
            assert process.poll() is None
            time.sleep(0.05)
        time.sleep(0.5)  # for the last outcome to cross the pipe
        process.send_signal(signal.SIGINT)
        out, errors = process.communicate(timeout=30)
    assert (process.returncode, errors) == (130, "")
    assert [row["passed"] for row in json.loads(out)["rows"]] == [3, 0]


@pytest.mark.slow
def test_real_time_and_a_column_that_does_not_exist(scenario, tmp_path):
    done = rdmalab("sweep", "s.toml", "--real", "--json", "--show", "scor", cwd=tmp_path)
    assert json.loads(done.stdout)["rows"][0]["spreads"]["a.=fixed"]["median"] == 7
    assert done.returncode == 2 and "--show: unknown column 'scor'" in done.stderr


@pytest.mark.slow
def test_dask_gives_the_same():
    with dask_workers("local", 2) as executor:
        spread = swept("rping", "loss=0,5%,60%", seeds=4, executor=executor)
    assert spread == swept("rping", "loss=0,5%,60%", seeds=4) and spread.rows[2].failed


@pytest.mark.parametrize(
    ("axis", "amounts"),
    [
        ("loss=0,1%,0.05", [0, 0.01, 0.05]),
        ("size=512,4k,1M", [512, 4096, 1 << 20]),
        ("network.rate=500M,25G,100Gbps", [5e8, 25e9, 1e11]),
        ("network.latency=500ns,1us,2ms", [500, 1000, 2e6]),
        ("scale=-1,2.5", [-1, 2.5]),
        ("fabric=roce,ib", None),
        ("size=1k,1024", None),
        ("scale=1,nan", None),
    ],
)
def test_where_values_lie_on_the_x_axis(axis, amounts):
    assert page.amounts(*grid.parse_axis(axis)) == amounts


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--csv s.toml", "would be overwritten"),
        ("--csv a.txt --html a.txt", "would be overwritten"),
        ("--html absent/s.html", "there is no directory absent"),
    ],
)
def test_outputs_are_checked_before_any_run(scenario, tmp_path, words, complaint):
    vary = "--vary", f"{ARGS}.how=slowly"
    done = rdmalab("sweep", "s.toml", *vary, *words.split(), cwd=tmp_path)
    assert done.returncode == 2 and complaint in done.stderr
    assert not (tmp_path / "began").exists()
