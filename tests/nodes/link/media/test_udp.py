"""Real sockets: what a capture claims against what crossed them, with and without batches."""

import socket
import subprocess

import pytest
from scapy.utils import RawPcapReader

from nodes.lab.network import loopback_block, plan_host
from nodes.lab.scenario.model import build_scenario
from nodes.lab.scenario.run import RunHooks, run_scenario
from nodes.link.directory import Directory
from nodes.link.media import udp
from tests.support.runs import passing, pings
from tests.support.tools import missing, need

LARGE = {"args": {"count": 2, "size": [64, 50_000]}}
UDP_SEGMENT, UDP_GRO = 103, 104


@pytest.fixture
def calls(monkeypatch):
    """Spies on the link's sockets. Options put in `refused` fail as on an older kernel."""

    class Spy(socket.socket):
        refused, batches_sent, sizes_received = set(), [], []

        def setsockopt(self, level, option, value):
            if level == socket.IPPROTO_UDP and option in self.refused:
                raise OSError(92, "Protocol not available")
            super().setsockopt(level, option, value)

        def sendmsg(self, buffers, *rest):
            self.batches_sent.append(len(buffers[0]))
            return super().sendmsg(buffers, *rest)

        def recvmsg_into(self, *arguments):
            received = super().recvmsg_into(*arguments)
            self.sizes_received.append(received[0])
            return received

    monkeypatch.setattr(udp.socket, "socket", Spy)
    return Spy


@pytest.mark.parametrize(
    ("refused", "sends_batches", "receives_batches"),
    [((), True, True), ((UDP_GRO,), True, False), ((UDP_SEGMENT, UDP_GRO), False, False)],
    ids=["both batch", "plain receiver", "no UDP_SEGMENT"],
)
def test_batches_are_optional_at_each_end(calls, refused, sends_batches, receives_batches):
    calls.refused.update(refused)
    result = passing(pings(client=LARGE), "udp").result
    assert bool(calls.batches_sent) == sends_batches
    assert (max(calls.sizes_received) > 5000) == receives_batches
    assert not any("drop_bad_icrc" in node.counters for node in result.nodes.values())


def without_udp_checksum(frame):
    """From the IP header on. On loopback the kernel leaves that checksum unfinished."""
    return frame[14:40] + frame[42:]


@pytest.mark.parametrize(("fabric", "tos"), [("roce", 0), ("roce", 104), ("iwarp", 104)])
def test_the_capture_equals_what_tcpdump_sees(tmp_path, fabric, tos):
    document = pings(client=LARGE, cm={"tos": tos}, batch=False, fabric=fabric, time_limit=60)
    scenario, dump = build_scenario("test", document, tmp_path), tmp_path / "dump.pcap"
    with loopback_block() as block, dump.open("wb") as file:
        command = [need("tcpdump"), "-i", "lo", "-U", "--immediate-mode", "-s", "5000"]
        command += ["-B", "16384", "-w", "-", f"udp and net {block}.0/24"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(["timeout", "60", *command], **pipes) as tcpdump:
            try:
                if b"listening on" not in (line := tcpdump.stderr.readline()):
                    missing(f"tcpdump cannot capture here: {line.decode()}")
                names = enumerate(scenario.nodes)
                hosts = [plan_host(name, index, scenario.fabric, block) for index, name in names]
                result, trace = run_scenario(scenario, None, RunHooks(directory=Directory(hosts)))
                ours = [packet.data for packet in trace.packets()]
                size = 24 + sum(16 + len(frame) for frame in ours)
                file.write(tcpdump.stdout.read(size))
            finally:
                tcpdump.terminate()
            file.write(tcpdump.stdout.read())
    with RawPcapReader(str(dump)) as reader:
        theirs = [frame for frame, _ in reader]
    assert result.ok and len(ours) > 50
    assert list(map(without_udp_checksum, ours)) == list(map(without_udp_checksum, theirs))
