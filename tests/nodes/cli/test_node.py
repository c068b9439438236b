"""rdmalab node, against another of its kind on loopback."""

import json
import signal
import socket

import pytest

from nodes.lab.network import loopback_block
from tests.support.runs import rdmalab, started, write
from wire.analysis.packets.packet import read_packets


@pytest.fixture
def block():
    with loopback_block() as reserved:
        yield reserved


@pytest.mark.parametrize("fabric", ["roce", pytest.param("iwarp", marks=pytest.mark.slow)])
def test_two_nodes_ping_through_faults_and_a_hook(tmp_path, block, fabric):
    """Both start in one directory, and the client's rule hits a packet on its way in."""
    write(tmp_path / "spy.py", "def hook(packet, crossing):\n    print(crossing.kinds[0])\n")
    answer = "cm.rep" if fabric == "roce" else "mpa.reply"
    common = "node", "--fabric", fabric, "--set", "cm.response_timeout=16", "--address"
    options = "--json", "--hook", "spy.py", "--fault", f"drop {answer} nth=1"
    with started(*common, f"{block}.1", "rping", "--listen", "--count=2", cwd=tmp_path) as server:
        server.stdout.readline()
        pings = "rping", "--connect", f"{block}.1", "--count", 2, "--size", "20k"
        client = rdmalab(*common, f"{block}.2", *options, *pings, cwd=tmp_path)
        out, _ = server.communicate(timeout=60)
    assert (server.returncode, client.returncode) == (0, 0), out + client.stdout
    assert "served 2 pings" in out and answer in client.stderr.split()
    result = json.loads(client.stdout)
    assert (result["nodes"]["node"]["result"], result["faults"][0]["fired"]) == ({"pings": 2}, 1)
    assert result["directory"] == "rdmalab-out/rping-2"
    trace = list(read_packets(tmp_path / result["directory"] / "trace.pcapng"))
    assert [packet.fate for packet in trace if answer in packet.kinds][:2] == ["dropped", ""]


def test_ctrl_c_is_the_normal_end_of_a_server(tmp_path, block):
    program = """
        import trio

        async def main(node):
            node.serving()
            node.print("ready")
            await trio.sleep_forever()
    """
    words = "node", "--address", f"{block}.1", write(tmp_path / "serve.py", program)
    with started(*words, cwd=tmp_path) as server:
        next(line for line in server.stdout if "ready" in line)
        server.send_signal(signal.SIGINT)
        assert "PASSED" in server.stdout.read() and server.wait(20) == 0


def test_a_port_in_use_is_named(tmp_path, block):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as holder:
        holder.bind((f"{block}.1", 4791))
        done = rdmalab("node", "--address", f"{block}.1", "rping", "--listen", cwd=tmp_path)
    (message,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert f"cannot bind UDP port 4791 on {block}.1: Address already in use" in message
