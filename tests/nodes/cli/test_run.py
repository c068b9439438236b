"""rdmalab run and rdmalab scenarios, as a user types them."""

import gzip
import io
import json
import os
import resource
import subprocess
import sys

import pytest

from nodes.cli.main import main
from nodes.lab.scenario.files import bundled_scenarios
from tests.support.browser import page_data
from tests.support.runs import rdmalab, started, write
from tests.support.tools import ROOT
from wire.analysis.packets.packet import read_packets


@pytest.fixture
def here(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, which is quicker. Gives its status, output and errors."""

    def command(*words):
        monkeypatch.setattr(sys, "argv", ["rdmalab", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return command


def test_the_report_shows_the_loss_the_programs_and_the_files(here, tmp_path):
    status, out, errors = here("run", "lost-req", "--virtual", "--html", "run.html")
    assert (status, errors) == (0, "")
    for shown in (
        "dropped: drop cm.req nth=1",
        "4.608010  ESTABLISHED",
        "3 pings came back intact",
        "rdmalab-out/lost-req/trace.pcapng",
        "PASSED in 4.608",
    ):
        assert shown in out
    assert "FLUSH" not in out
    assert "drop cm.req nth=1" in str(page_data((tmp_path / "run.html").read_text("utf-8")))


def test_a_failure_exits_1_and_says_why(here):
    status, out, _ = here("run", "rping", "--virtual", "--fault", "drop rc.send")
    assert status == 1
    assert "IBV_WC_RETRY_EXC_ERR (12)" in out and "RECV on QP 0x11: IBV_WC_WR_FLUSH_ERR" in out
    assert "client failed: " in out.partition("FAILED after")[2]


def test_flags_reach_the_run(here, tmp_path):
    flags = "--virtual --seed 9 --fabric iWARP --loss 2% --set nodes.client.args.count=40 --out o"
    assert here("run", "rping", *flags.split())[0] == 0
    result = json.loads((tmp_path / "o" / "result.json").read_text())
    assert (result["seed"], result["fabric"]) == (9, "iwarp")
    assert result["nodes"]["server"]["result"] == {"pings": 40}
    assert result["faults"][0]["rule"] == "drop * probability=2%" and result["faults"][0]["fired"]


def test_a_printed_scenario_runs_from_a_file(here, tmp_path):
    listed = [line.split()[0] for line in here("scenarios")[1].splitlines()]
    assert listed == list(bundled_scenarios())
    write(tmp_path / "mine.toml", here("scenarios", "false-nak")[1])
    assert here("run", "mine.toml", "--virtual")[0] == 0


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ("scenarios lost-rq", "did you mean 'lost-req'"),
        ("run rping --fabric rocee", "--fabric: unknown value 'rocee'; did you mean 'roce'"),
        ("run rping --codec scapi", "--codec: unknown value 'scapi'; did you mean 'scapy'"),
        ("run rping --seed -1", "--seed: "),
        ("run rping --loss 5", "--loss: '5' is not a probability"),
        ("run rping --virtul", "--virtual"),
        ("run rping --fault drop\x1b[2J", "fault 'drop\\x1b[2J': unknown action"),
        ("run rping --no-capture --wireshark", "need the capture"),
        ("run lost-req --no-capture", "packets are counted in the capture"),
        ("run rping --wireshark", "no program called wireshark"),
        ("run rping --live .", "is not a FIFO"),
        ("run rping --html missing/run.html", "there is no directory missing"),
        ("run rping --html mine.toml", "would be overwritten"),
        ("run rping --set ipv6=true", "needs --virtual"),
        ("node rping --listen", "--address is missing"),
        ("node --address 0.0.0.0 rping --listen", "one host's own address"),
        ("node --address 127.0.0.1 rping --connect x", "--connect: 'x' is not an IP address"),
        ("node --address 127.0.0.1 rping --lisen", "did you mean '--listen'"),
        ("node --address 127.0.0.1 rping --listen --json", "go before the program's name"),
        ("node --address 127.0.0.1 rping --listen --count", "--count needs a value"),
        ("node --address 127.0.0.1 --set mut=1024 rping --listen", "did you mean 'mtu'"),
        ("node --address 127.0.0.1 --peer a=b rping --listen", "go with --fabric iwarp"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(here, tmp_path, monkeypatch, words, says):
    monkeypatch.setenv("PATH", str(tmp_path))
    status, out, errors = here(*words.split())
    assert (status, out) == (2, "") and says in errors
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ("run rping --json --live -", "both want standard output"),
        ("run nothing.toml --json", "there is no file nothing.toml"),
        ("run rping --virtul --json", "--virtul"),
        ("run --json", "SCENARIO"),
        ("node --json --address 0.0.0.0 rping --listen", "one host's own address"),
        ("explain --json nothing.pcap", "nothing.pcap"),
        ("explore --json nothing", "unknown scenario"),
    ],
)
def test_under_json_bad_input_gives_one_object(here, tmp_path, words, says):
    status, out, errors = here(*words.split())
    refusal = json.loads(out)
    assert (status, refusal["format"], refusal["ok"]) == (2, 1, False)
    assert says in refusal["error"] and says in errors
    assert list(tmp_path.iterdir()) == []


def test_a_file_that_prints_moves_and_starts_a_thread_as_it_loads_harms_nothing(tmp_path):
    program = """
        import os, threading, time
        print("noise")
        os.chdir("/")
        threading.Thread(target=time.sleep, args=[100]).start()
        async def main(node): ...
    """
    write(tmp_path / "p.py", program)
    write(tmp_path / "s.toml", "nodes.a.program = 'p.py'")
    write(tmp_path / "taken", "")
    done = rdmalab("run", "s.toml", "--json", "--out", "taken", cwd=tmp_path, timeout=60)
    assert done.returncode == 2
    assert json.loads(done.stdout)["error"] == "cannot write to taken: it is not a directory"


@pytest.mark.parametrize("name", ["x.pcapng", "dump", "x.pcap.gz"])
def test_running_a_capture_points_to_explain(here, tmp_path, name):
    capture = (ROOT / "tests/public/format-1/trace.pcapng").read_bytes()
    (tmp_path / name).write_bytes(gzip.compress(capture) if name.endswith(".gz") else capture)
    status, _, errors = here("run", name)
    assert status == 2 and errors.endswith(f"not a scenario; try: rdmalab explain {name}\n")


def test_a_programs_help_lists_its_options(here):
    status, out, _ = here("node", "rping", "--help")
    assert status == 0 and "--port VALUE" in out and "[default: 7174]" in out
    assert "(send, send-imm, write," in here("node", "mixed-ops", "--help")[1]


def test_a_seed_fixes_the_trace_in_fresh_interpreters(here, tmp_path):
    common = "run rping --virtual --loss 10% --set nodes.client.args.size=64,9000 --out"

    def trace(name):
        return (tmp_path / name / "trace.pcapng").read_bytes()

    for hashing in "12":
        environment = os.environ | {"PYTHONHASHSEED": hashing}
        assert rdmalab(*common.split(), hashing, cwd=tmp_path, env=environment).returncode == 0
    here(*common.split(), "scapy", "--codec", "scapy")
    here(*common.split(), "other", "--seed", 2)
    assert b"dropped" in trace("1")
    assert trace("1") == trace("2") == trace("scapy") != trace("other")


def test_json_is_alone_on_standard_output_and_wireshark_gets_the_trace(tmp_path):
    write(tmp_path / "noisy.py", "async def main(node):\n    print('noise')\n")
    write(tmp_path / "wireshark", '#!/bin/sh\necho "$@" > words; cat > stream\n').chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    words = "run rping --virtual --json --wireshark --out o --set nodes.third.program=noisy.py"
    done = rdmalab(*words.split(), cwd=tmp_path, env=environment)
    assert (done.returncode, done.stderr) == (0, "noise\n")
    assert json.loads(done.stdout) == json.loads((tmp_path / "o" / "result.json").read_text())
    assert (tmp_path / "words").read_text() == "-k -i -\n"
    assert (tmp_path / "stream").read_bytes() == (tmp_path / "o" / "trace.pcapng").read_bytes()


def test_live_to_standard_output_moves_the_report_aside(tmp_path):
    done = rdmalab(
        "run", "rping", "--virtual", "--live", "-", "--out", "o", cwd=tmp_path, text=False
    )
    assert done.stdout == (tmp_path / "o" / "trace.pcapng").read_bytes()
    assert b"PASSED" in done.stderr


def test_live_packets_come_while_the_run_lasts_and_a_reader_may_leave(tmp_path):
    endless = "--set nodes.client.args.count=0 --set nodes.client.args.interval=20ms"
    with started("run", "rping", "--live", "pipe", *endless.split(), cwd=tmp_path) as process:
        assert "wireshark -k -i pipe" in process.stderr.readline()
        with (tmp_path / "pipe").open("rb") as pipe:
            assert next(read_packets(io.BytesIO(pipe.read(3000)))).kinds == ("cm.req",)
        process.terminate()
        out, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (1, "") and "interrupted by SIGTERM" in out


@pytest.mark.parametrize("clock", ["--virtual", "--real"])
def test_a_full_disk_is_named_and_the_capture_stays_readable(tmp_path, clock):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    endless = "--set nodes.client.args.count=0 --set nodes.client.args.size=4k --out o"
    done = rdmalab("run", "rping", clock, *endless.split(), cwd=tmp_path, preexec_fn=limit)
    (message,) = done.stderr.splitlines()
    assert done.returncode == 2 and "cannot write " in message
    assert sum(1 for _ in read_packets(tmp_path / "o" / "trace.pcapng")) > 100


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import nodes.cli.main", {"scapy", "trio", "numpy"}),
        ("import nodes.cli.execute, nodes.lab.processes.child", {"pytest", "numpy"}),
    ],
    ids=["help", "run"],
)
def test_start_up_imports_nothing_heavy_without_need(code, unwanted):
    command = [sys.executable, "-c", f"{code}, sys; print(*sys.modules)"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    assert "nodes" in loaded.split() and unwanted.isdisjoint(loaded.split())


def test_a_description_shows_in_any_locale(tmp_path):
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    words = "run", "rping", "--virtual", "--set", "description=caf\u00e9\x1b[2J"
    assert "caf\\xe9\\x1b[2J" in rdmalab(*words, cwd=tmp_path, env=environment).stdout
