import gzip
import json
import os
import pty
import shutil
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from nodes.cli.main import main
from nodes.lab.scenario.model import load_scenario
from nodes.lab.scenario.run import run_scenario
from tests.support.browser import page_data
from tests.support.tools import LINUX_CAPTURES
from tests.support.traffic import SECOND, Rc, pcap, recording

RNR, CLEAN = LINUX_CAPTURES / "rxe-rnr.pcap", LINUX_CAPTURES / "rxe-rping.pcap"
COMMAND = [sys.executable, "-m", "nodes.cli.main", "explain"]


@pytest.fixture
def explain(monkeypatch, capsys):
    """Gives the exit status, standard output and standard error."""

    def explain(*arguments):
        monkeypatch.setattr(sys, "argv", ["rdmalab", "explain", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return explain


def test_an_error_finding_exits_with_1(explain):
    status, out, err = explain(RNR)
    assert (status, err) == (1, "")
    assert "error rc-rnr on #1, frames 4-9" in out
    assert "filter: ip.addr == 10.77.0.3 && ip.addr == 10.77.0.2 && infiniband.bth.destqp" in out


def test_warnings_do_not(explain):
    assert explain(LINUX_CAPTURES / "rxe-lost-req.pcap")[0] == 0
    status, out, _ = explain(CLEAN)
    assert status == 0 and "Nothing went wrong" in out


def test_json(explain):
    report = json.loads(explain(RNR, "--json")[1])
    assert report["format"] == 1
    assert report["connections"][0]["server"] == {"host": "10.77.0.2", "qp": 0x2A, "port": None}
    (finding,) = report["findings"]
    assert (finding["code"], finding["severity"]) == ("rc-rnr", "error")
    assert finding["frames"] == [4, 5, 6, 7, 8, 9] and "655 ms" in finding["text"]


def test_each_flag_narrows(explain):
    late = datetime.fromtimestamp(recording("rxe-rnr")[0][0] / SECOND + 2, UTC).isoformat()
    for flags, status in (
        (["--qp", "0x2a"], 1),
        (["--qp", "45"], 1),
        (["--qp", "7"], 2),
        (["--host", "::ffff:10.77.0.2"], 1),
        (["--host", "10.77.0.9"], 2),
        (["--until", "700ms"], 0),
        (["--since", "0.5"], 1),
        (["--since", "2"], 0),
        (["--since", late], 0),
    ):
        assert explain(RNR, *flags)[0] == status, flags


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([__file__], "is not a capture"),
        (["absent.pcap"], "cannot read absent.pcap"),
        ([RNR, RNR], "is given twice"),
        ([RNR, "--qp", "many"], "--qp: 'many' is not a QP number"),
        ([RNR, "--host", "server"], "--host: 'server' is not an IP address"),
        ([RNR, "--since", "noon"], "--since: 'noon' is not seconds"),
        ([RNR, "--since", "2", "--until", "1"], "is after --until"),
        ([RNR, "--html", "absent/page.html"], "not a file in an existing directory"),
    ],
)
def test_bad_input_exits_with_2(explain, arguments, message):
    status, out, err = explain(*arguments)
    assert (status, out) == (2, "") and message in err


def test_a_page_never_overwrites_a_capture(explain, tmp_path):
    other = shutil.copy(CLEAN, tmp_path)
    assert "would be overwritten" in explain("--html", other, RNR)[2]
    assert (tmp_path / CLEAN.name).read_bytes() == CLEAN.read_bytes()


def test_a_bad_icrc_shows_the_masked_bytes(explain, tmp_path):
    rc = Rc()
    rc.send(0)
    rc.tap.change_last(-1)
    (tmp_path / "bad.pcap").write_bytes(pcap(rc.tap.records))
    assert "0000  ff ff ff ff ff ff ff ff 45 ff" in explain(tmp_path / "bad.pcap")[1]
    assert "0120  " in explain(tmp_path / "bad.pcap", "--all")[1]


def test_a_file_name_stays_text(explain, tmp_path):
    out = explain(shutil.copy(CLEAN, tmp_path / "[bold]\x1b[2J\udcff.pcap"))[1]
    assert r"[bold]\x1b[2J\udcff.pcap" in out.replace("\n", "")


def test_rotated_files_say_where_a_finding_starts(explain, tmp_path):
    records = recording("rxe-rnr")
    (tmp_path / "a").write_bytes(pcap(records[:2]))
    (tmp_path / "b").write_bytes(pcap(records[2:]))
    assert "frames 4-9 (from frame 2 of b)" in explain(tmp_path / "b", tmp_path / "a")[1]


@pytest.mark.slow
def test_gzip_on_standard_input_with_a_page_and_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    done = subprocess.run(
        [*COMMAND, "-", "--json", "--html", tmp_path / "page.html"],
        input=gzip.compress(RNR.read_bytes()),
        stdout=subprocess.PIPE,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
        timeout=60,
    )
    drawn = os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert done.returncode == 1 and b"Reading" in drawn
    assert json.loads(done.stdout)["files"][0]["name"] == "standard input"
    assert page_data((tmp_path / "page.html").read_text())["packets"]["count"] == 11


def test_a_runs_folder_with_a_page(explain, tmp_path):
    run_scenario(load_scenario("psn-behind", virtual=True, capture=True), tmp_path)
    status, out, _ = explain(tmp_path, "--html", tmp_path / "page.html")
    assert status == 1 and "error rc-taken-for-duplicate on #1, frame 1" in out
    assert (tmp_path / "page.html").stat().st_size
    assert "belongs to the run" in explain(tmp_path, "--html", tmp_path / "events.jsonl")[2]
