"""However a command ends, and wherever its output goes, it keeps its results and leaves no mess."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.runs import COMMAND, write

PROGRAM = """
    import pathlib, time

    async def main(node):
        here = pathlib.Path(__file__).parent
        try:
            (here / "slow").mkdir()
            time.sleep(60)
        except FileExistsError:
            with (here / "tally").open("a") as tally:
                tally.write("x")
            raise RuntimeError("broke")
"""


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def start(*words, cwd, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*COMMAND, *words], cwd=cwd, start_new_session=True, **pipes, **options)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("words", ["explore --orders 4 --out found", "sweep --seeds 4"])
def test_signals_lose_no_run_that_finished_behind_a_slow_one(words, number, tmp_path):
    write(tmp_path / "p.py", PROGRAM)
    write(tmp_path / "s.toml", 'hang_limit = 100\n[nodes.a]\nprogram = "p.py:main"')
    tally = tmp_path / "tally"
    with start(*words.split(), "s.toml", "--workers", "2", "--json", cwd=tmp_path) as process:
        until(lambda: tally.exists() and tally.stat().st_size == 3)
        time.sleep(0.7)  # for the last outcome to cross the pipe
        for _ in range(2):
            os.killpg(process.pid, number)
            time.sleep(0.07)
        found = json.loads(process.communicate(timeout=30)[0])
    assert found["stopped"] == "it was interrupted" and not found["ok"]
    if "rows" in found:
        assert (process.returncode, found["rows"][0]["failed"]) == (128 + number, 3)
    else:
        assert (process.returncode, found["runs"], found["complete"]) == (1, 3, False)
        assert found == json.loads((tmp_path / "found/explore.json").read_text())
        assert (tmp_path / found["failures"][0]["scenario"]).exists()


@pytest.mark.parametrize(
    ("words", "written"),
    [
        ("run rping --virtual --json --out o", "o/result.json"),
        pytest.param("explore connect --depth 0 --out o", "o/explore.json", marks=pytest.mark.slow),
        pytest.param("sweep connect --csv s.csv", "s.csv", marks=pytest.mark.slow),
        pytest.param("scenarios", "", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("redirection", ["<&- >&- 2>&-", ">/dev/full", ""])
def test_output_that_cannot_be_written_loses_no_file(words, written, redirection, tmp_path):
    reader, abandoned = os.pipe()
    os.close(reader)
    shell = ["sh", "-c", f'exec "$@" {redirection}', "sh", *COMMAND, *words.split()]
    done = subprocess.run(shell, cwd=tmp_path, stdout=abandoned, stderr=subprocess.PIPE, text=True)
    os.close(abandoned)
    full = 2, "rdmalab: cannot write to standard output: No space left on device\n"
    assert (done.returncode, done.stderr) == (full if "full" in redirection else (0, ""))
    assert (tmp_path / written).stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "number"),
    [
        ("explore s.toml", signal.SIGTERM),
        ("explore s.toml", signal.SIGKILL),
        ("sweep s.toml", signal.SIGKILL),
        ("run s.toml", signal.SIGKILL),
        ("exec sh busy.sh", signal.SIGKILL),
    ],
)
def test_no_scratch_file_outlives_a_signal(words, number, tmp_path):
    scratch, began = tmp_path / "tmp", tmp_path / "began"
    scratch.mkdir()
    busy = "i=0; while [ $i -lt 30000000 ]; do i=$((i+1)); done"
    write(tmp_path / "busy.sh", f"[ -e /sys/class/infiniband ]; : >{began}; {busy}")
    write(tmp_path / "s.toml", '[nodes.a]\ncommand = "sh busy.sh"')
    with start(*words.split(), cwd=tmp_path, env=os.environ | {"TMPDIR": str(scratch)}) as process:
        until(began.exists)
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        guard = Path(f"/proc/{children[0]}/cmdline").read_text()
        prefix = guard.rstrip("\0").rpartition("/")[2]
        assert prefix.startswith("rdmalab-") and list(Path("/dev/shm").glob(f"{prefix}*"))
        os.killpg(process.pid, number)
        process.communicate(timeout=30)
    until(lambda: not [*scratch.iterdir(), *Path("/dev/shm").glob(f"{prefix}*")])
