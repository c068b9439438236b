"""rdmalab node on raw frames, and its expectations."""

import json
import socket
from contextlib import closing
from random import Random

import pytest

from nodes.base.env import Env
from nodes.base.errors import InputError
from nodes.cli.lone_node import Wishes, lone_directory, lone_scenario
from nodes.link.media.devices import parse_frames
from tests.support.commands import stock
from tests.support.runs import rdmalab, started
from tests.support.tools import tshark

SERVER, CLIENT = "192.0.2.1", "192.0.2.2"  # they exist only in frames between two Unix sockets


@pytest.mark.parametrize("fabric", ["roce", pytest.param("iwarp", marks=pytest.mark.slow)])
def test_two_nodes_ping_over_unix_sockets_and_get_a_verdict(tmp_path, fabric):
    first = "cm.req" if fabric == "roce" else "mpa.request"
    common = "node", "--fabric", fabric, "--set", "ethernet.vlan=7", "--set", "time_limit=60"
    serving = "--frames", "unix:a,b", "--address", SERVER, "--expect", f"{first} count=2"
    asking = (
        *("--frames", "unix:b,a", "--address", CLIENT, "--mac", "0A-00-00-00-00-02"),
        *("--expect", f"{first} from=node to={SERVER}", "--expect", "ESTABLISHED count=1"),
        *("--expect", "counter=drop_bad_icrc count=0", "--expect", "outcome=ok"),
        *("--json", "--out", "client", "rping", "--connect", SERVER, "--count", 2, "--size", "60k"),
    )
    with started(*common, *serving, "rping", "--listen", "--count=2", cwd=tmp_path) as server:
        server.stdout.readline()
        client = rdmalab(*common, *asking, cwd=tmp_path)
        out, _ = server.communicate(timeout=60)
    assert (server.returncode, client.returncode) == (1, 0), out + client.stdout + client.stderr
    assert f"expected {first} count=2, but found 1" in out
    assert [found["ok"] for found in json.loads(client.stdout)["expectations"]] == [True] * 4
    frames = tshark(tmp_path / "client/trace.pcapng", "eth.src", "vlan.id", "vxlan.vni")
    assert set(frames) == {("0a:00:00:00:00:02", "7", ""), ("02:00:c0:00:02:01", "7", "")}
    assert not (tmp_path / "a").exists() and not (tmp_path / "b").exists()


@pytest.mark.slow
@pytest.mark.parametrize("fabric", ["roce", "iwarp"])
def test_stock_rping_under_exec_reaches_a_node_over_unix_sockets(tmp_path, fabric):
    common = "--fabric", fabric, "--set", "time_limit=60"
    serving = "--frames", "unix:a,b", "--address", SERVER, "rping", "--listen", "--count=3"
    asking = "--frames", "unix:b,a", "--address", CLIENT, "--mac", "0a:00:00:00:00:02"
    rping = stock(f"rping -c -a {SERVER} -C 3 -V -v").split()
    with started("node", *common, *serving, cwd=tmp_path) as server:
        server.stdout.readline()
        client = rdmalab("exec", *common, *asking, "--out", "client", "--", *rping, cwd=tmp_path)
        assert client.returncode == 0, client.stderr
        out, _ = server.communicate(timeout=60)
    assert server.returncode == 0 and "served 3 pings" in out
    assert client.stdout.count("ping data") == 3
    frames = tshark(tmp_path / "client/trace.pcapng", "eth.src", "vxlan.vni")
    assert set(frames) == {("0a:00:00:00:00:02", ""), ("02:00:c0:00:02:01", "")}
    assert not (tmp_path / "b").exists()


def scenario(*expects, fabric="roce"):
    return lone_scenario(["rping", "--listen"], Wishes(None, [], [], {"fabric": fabric}, expects))


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        (" CM.REQ  Count=2 ", "cm.req count=2"),
        ("packet=rc.nak at-most=3 after=1s", "rc.nak at_most=3 after=1s"),
        ("rejected status=INVALID_SERVICE_ID", "REJECTED status=8"),
        ("status=RETRY_EXC_ERR", "completion status=RETRY_EXC_ERR"),
        ("drop reason=bad_icrc count=0", "drop count=0 reason=bad_icrc"),
        ("output text='two words'", "output text=two words"),
        ("rc.ack from=FD00:0::1", "rc.ack from=fd00::1"),
    ],
)
def test_an_expectation_on_one_line(line, shown):
    assert str(scenario(line).expectations[0]) == shown


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("", "expected a line"),
        ("cm.rqe", "did you mean"),
        ("ESTABLISHD", "did you mean 'ESTABLISHED'"),
        ("cm.req 2", "KEY=VALUE"),
        ("cm.req count=1 count=2", "twice"),
        ("cm.req cuont=1", "did you mean 'count'"),
        ("cm.req from=fpga", "not an IP address"),
        ("output text='open", "quotation"),
    ],
)
def test_a_wrong_expectation_is_named(line, text):
    with pytest.raises(InputError, match=text):
        scenario(line)


def test_any_line_gives_an_expectation_or_a_clear_error():
    rng, parsed = Random(1), 0
    keys = ["count", "status", "event", "packet", "where", "where.x", "node", "to", "after", ""]
    values = ["1", "-1", "cm.req", "drop", "[1]", "{a=1}", "node", "*", "1e999", "'", "true", ""]
    for _ in range(300):
        words = [f"{rng.choice(keys)}={rng.choice(values)}" for _ in range(rng.randrange(3))]
        try:
            parsed += len(scenario(" ".join([rng.choice(values), *words])).expectations)
        except InputError as error:
            assert "expect" in str(error)
    assert parsed > 10


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"frames": "unix:a"}, "--frames: expected unix:OUR_PATH,THEIR_PATH"),
        ({"frames": "udp:1"}, "--frames: expected"),
        ({"frames": "unix:a,./a"}, "a path each"),
        ({"frames": f"unix:{'a' * 108},b"}, "longer than"),
        ({"mac": "02:00:00:00:00:01"}, "--mac goes with --frames"),
        ({"frames": "unix:a,b", "mac": "ff:ff:ff:ff:ff:ff"}, "--mac: .* multicast"),
        ({"frames": "unix:a,b", "peers": [f"{CLIENT}=10.0.0.1"]}, "not a MAC address"),
        ({"frames": "unix:a,b", "underlay": CLIENT}, "VXLAN"),
    ],
)
def test_wrong_flags_are_named(options, text):
    with pytest.raises(InputError, match=text):
        lone_directory(scenario(), SERVER, **{"underlay": None, "peers": []} | options)


class Wired:
    def __init__(self):
        self.now, self.events = 0, []
        self.env = Env("node", lambda: self.now, sink=self.events.append)

    def cable(self):
        return closing(parse_frames("unix:ours,theirs")(self.env, b""))


@pytest.fixture
def wired(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Wired()


def bound(path):
    made = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    made.bind(path)
    return made


def test_only_an_abandoned_socket_is_replaced(wired, tmp_path):
    with bound("ours"), pytest.raises(InputError, match="has that path"):
        wired.cable()
    with wired.cable():
        pass
    (tmp_path / "ours").write_text("notes")
    with pytest.raises(InputError, match="has that path"):
        wired.cable()
    assert (tmp_path / "ours").read_text() == "notes"


def test_a_slow_reader_gets_every_frame_in_order_and_an_absent_one_is_logged(wired):
    frames = [number.to_bytes(2) * 700 for number in range(1000)]
    with wired.cable() as cable:
        cable.send(frames[0])
        assert [event["reason"] for event in wired.events] == ["send_error"]
        with bound("theirs") as theirs:
            theirs.settimeout(5)
            for frame in frames:
                cable.send(frame)
            assert wired.env.timers.armed()
            for frame in frames:
                assert theirs.recv(2000) == frame
                wired.now += 1_000_000
                wired.env.timers.heap.fire_next(wired.now)
