"""Debian's programs, unchanged, as an ordinary user, with a process for each node."""

import gzip
import re
import shutil
from pathlib import Path

import pytest

from tests.support.commands import (
    as_user,
    commands,
    dapl_environment,
    need_providers,
    stock,
    succeeding_as_user,
)
from tests.support.pairs import FABRICS
from tests.support.runs import passing, run
from tests.support.tools import missing, tshark

pytestmark = pytest.mark.slow
losses = pytest.mark.parametrize("lossy", [False, True], ids=["clean", "lossy"])
BANDWIDTH = [f"ib_{verb}_bw" for verb in ("send", "write", "read", "atomic")]
LATENCY = [f"ib_{verb}_lat" for verb in ("send", "write", "read")]
# With -R, perftest's second REQ races with its server's second listen.
LATE_SECOND_REQ = "delay cm.req nth=2 by=400ms"


def exchange(folder, server, client, lossy=False, packets=400, faults=(), **top):
    """Loss spares each node's last packets. These programs exit at their last completion, so on
    any adapter a lost last ACK leaves the peer repeating its request to a QP that has gone.
    """
    document = commands(server=stock(server), client=stock(client)) | top
    document["settings"] = {"cm": {"response_timeout": 17}}
    document["faults"] = [f"drop * probability=1% nth=1-{packets}"] if lossy else []
    document["faults"] += faults
    result, printed = succeeding_as_user(document, folder)
    assert all(fault["fired"] for fault in result["faults"])
    return result, printed["client.out"]


@pytest.mark.parametrize(
    ("fabric", "facts"),
    [
        ("roce", ["InfiniBand (0)", "link_layer: Ethernet", "port_lid: 0", "RoCE v2"]),
        ("ib", ["InfiniBand (0)", "link_layer: InfiniBand", "port_lid: 1", "sm_lid: 2", "fe80:"]),
        ("iwarp", ["iWARP (1)", "link_layer: Ethernet", "port_lid: 0"]),
    ],
)
def test_devinfo_shows_each_fabric(tmp_path, fabric, facts):
    done = as_user("exec", "--fabric", fabric, "--", stock("ibv_devinfo"), "-v", cwd=tmp_path)
    shown = re.sub(r"\s+", " ", done.stdout)
    assert done.returncode == 0, done.stderr
    assert [fact for fact in ["PORT_ACTIVE", *facts] if fact not in shown] == []


@pytest.mark.parametrize("events", ["", "-e"])
@pytest.mark.parametrize(
    ("service", "lossy"),
    [("rc", False), ("uc", False), ("ud", False), ("srq", False), ("rc", True), ("srq", True)],
)
def test_pingpong(tmp_path, service, events, lossy):
    line = f"ibv_{service}_pingpong -g 0 -n 320 -s 1024 -c {events}"
    _, printed = exchange(tmp_path, line, f"{line} {{server}}", lossy)
    assert "320 iters in" in printed and "invalid data" not in printed


def test_pingpong_needs_only_a_lid_on_infiniband(tmp_path):
    line = "ibv_rc_pingpong -n 20"
    exchange(tmp_path, line, f"{line} {{server}}", fabric="ib")


def test_pingpong_with_the_extended_verbs(tmp_path):
    line = "ibv_rc_pingpong -g 1 -n 20 --new_send"
    exchange(tmp_path, line, f"{line} {{server}}")


@losses
@pytest.mark.parametrize("fabric", FABRICS)
def test_rping(tmp_path, fabric, lossy):
    line = "rping -a {server} -C 100 -V -v"
    _, printed = exchange(tmp_path, f"{line} -s", f"{line} -c", lossy, fabric=fabric)
    assert "ping data: rdma-ping-99: " in printed
    reads = "iwarp_rdma.opcode == 1" if fabric == "iwarp" else "infiniband.bth.opcode == 12"
    if not lossy:
        assert len(tshark(tmp_path / "out" / "trace.pcapng", "frame.number", where=reads)) >= 100


@losses
@pytest.mark.parametrize("fabric", FABRICS)
def test_ucmatose(tmp_path, fabric, lossy):
    """On iWARP its server sends first, which needs the RTR message that is on by default."""
    line = "ucmatose -c 2 -C 150 -S 9000 -m"
    _, printed = exchange(tmp_path, line, f"{line} -s {{server}}", lossy, fabric=fabric)
    assert "data transfers complete" in printed


@pytest.mark.parametrize("fabric", ["roce", "ib"])
def test_udaddy(tmp_path, fabric):
    _, printed = exchange(tmp_path, "udaddy", "udaddy -s {server}", fabric=fabric)
    assert "data transfers complete" in printed


@pytest.mark.parametrize("fabric", ["roce", "ib"])
def test_mckey(tmp_path, fabric):
    line = stock("mckey -m 239.1.2.3")
    document = commands(
        receiver={"command": f"{line} -b {{receiver}}", "ready": "joined dgid"},
        sender={"command": f"{line} -b {{sender}} -s", "env": {"AFTER": "{receiver}"}},
    )
    result, _ = succeeding_as_user(document | {"fabric": fabric}, tmp_path)
    assert result["nodes"]["receiver"]["completions"]["SUCCESS"] == 10


def test_the_synchronous_calls_of_rdma_cm(tmp_path):
    _, printed = exchange(tmp_path, "rdma_server", "rdma_client -s {server}")
    assert "end 0" in printed


@losses
@pytest.mark.parametrize("cm", ["", "-R"])
@pytest.mark.parametrize("program", BANDWIDTH + LATENCY)
def test_perftest(tmp_path, program, cm, lossy):
    line = f"{program} -F -n 500 {cm} {'' if 'atomic' in program else '-s 4096'}"
    faults = [LATE_SECOND_REQ] if cm else []
    result, printed = exchange(tmp_path, line, f"{line} {{server}}", lossy, faults=faults)
    assert re.search(r"^ \d+ +500 ", printed, re.MULTILINE), printed
    assert result["nodes"]["client"]["counters"]["tx_packets"] >= 500


def test_perftests_client_crashes_if_its_server_listens_again_too_late():
    line = stock("ib_write_lat -F -n 5 -R")
    document = commands(server=line, client=f"{line} {{server}}")
    slow = "preempt server call=bind_addr nth=3 for=50ms"
    done = run(document | {"faults": [slow]})
    assert [event["reason"] for event in done.trace.events("reject")] == [8]
    assert done.result.problems == ["client failed: ib_write_lat died of SIGSEGV"]
    passing(document | {"faults": [slow, LATE_SECOND_REQ]})


@losses
def test_dapltest_transaction(tmp_path, lossy):
    env = dapl_environment(tmp_path)
    ops = "client SR 4096 server RW 9000 client RR 3000 server SR 256"
    document = commands(
        server={"command": stock("dapltest -T S -D lab"), "env": env, "daemon": True},
        client={"command": f"dapltest -T T -D lab -s {{server}} -i 150 -V {ops}", "env": env},
    )
    document["settings"] = {"cm": {"response_timeout": 17}}
    document["faults"] = ["drop * probability=1% nth=1-400"] if lossy else []
    _, printed = succeeding_as_user(document, tmp_path)
    assert "Total WQE" in printed["client.out"] and "rror" not in printed["client.out"]


def test_the_tests_of_rdma_core(tmp_path):
    need_providers()
    shipped = Path("/usr/share/doc/rdma-core/tests")
    if not shipped.is_dir():
        missing("python3-pyverbs is not installed")
    shutil.copytree(shipped, tmp_path / "tests")
    for packed in tmp_path.glob("tests/*.gz"):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    suite = "/usr/bin/python3", "-E", "tests/run_tests.py", "--dev", "rxe0", "--gid", "1", "-v"
    done = as_user("exec", "--", *suite, cwd=tmp_path, timeout=400)
    assert done.returncode == 0, done.stderr[-6000:]
    reports = re.split(
        r"^test_\w+ \((tests\.[\w.]+)\)", done.stderr.split("\nRan ")[0], flags=re.MULTILINE
    )
    passed = {
        name
        for name, text in zip(reports[1::2], reports[2::2], strict=True)
        if re.search(r"(^| )ok$", text, re.MULTILINE)
    }
    on_rxe = Path(__file__).with_name("pyverbs_on_rxe.txt").read_text().splitlines()[1:]
    assert len(on_rxe) == 87 and set(on_rxe) - passed == set()
    assert len([name for name in passed if ".test_rdmacm." in name]) == 10
