"""Benchmarks are not tests. These only show that each one runs and gives its figures."""

import json
import subprocess
import sys

import pytest

from scripts.benchmarks.rows import GROUPS
from tests.support.commands import stock
from tests.support.tools import ROOT, need

pytestmark = pytest.mark.slow


def bench(*arguments):
    command = [sys.executable, "-m", "scripts.benchmarks", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)


def briefly(*arguments):
    done = bench("--json", "--runs", "1", "--seconds", "0.004", *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("group", GROUPS)
def test_every_row_gives_its_figures(group):
    need("iperf3"), need("tshark"), need("mpicc"), stock("ib_write_bw"), stock("ibv_rc_pingpong")
    rows = briefly(group)
    assert list(rows) == list(GROUPS[group])
    for name, row in rows.items():
        assert row["runs"]["value"] == [row["value"]]
        if GROUPS[group][name].baseline:
            assert row["ratio"] == row["value"] / row["baseline"] > 0


def test_a_speedup_is_above_one_for_a_higher_rate_or_a_shorter_time():
    rate, time = briefly("network", "ns3-1x4m-none", "--against", "0432a13").values()
    assert rate["speedup"] == rate["value"] / rate["against"]
    assert time["speedup"] == pytest.approx(time["against"] / time["value"])


@pytest.mark.parametrize("words", [["wrote"], ["write", "--against", "wrote"]])
def test_an_unknown_row_or_revision_is_refused(words):
    done = bench(*words)
    assert (done.returncode, "wrote" in done.stderr) == (2, True)
