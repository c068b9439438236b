"""Linux on the far end of raw frames. QEMU and the node share two Unix sockets and nothing else."""

import os
import re
import select
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.interop.conftest import NOBODY, PORTS, UNPRIVILEGED, Rig, StartedNode, until
from tests.support.tools import missing, need, tshark
from wire.analysis import explain

IMAGE = Path(os.environ.get("LINUX_PEER_CACHE", "/var/tmp/linux-peer"))
AS_A_USER = UNPRIVILEGED if os.geteuid() == 0 else []
OURS, THEIRS, OUR_MAC = "192.168.1.1", "192.168.1.2", "0a:00:00:00:00:01"
SET_UP = f"""
/bin/busybox --install -s /bin; export PATH=/opt/bin:/bin; ip=/opt/bin/ip
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
for module in /modules/*.ko; do insmod $module; done
$ip link set lo up && $ip link set eth0 up && $ip address add {THEIRS}/24 dev eth0
$ip address add fd00::2/64 dev eth0 nodad
"""


class Guest:
    """The rig's kernel and files, with a shell on the serial console in place of its init."""

    def __init__(self, folder):
        self.folder, self._output, self._device = folder, b"", None
        ends = f"local.type=unix,local.path={folder}/vm,remote.type=unix,remote.path={folder}/node"
        command = [
            *(*AS_A_USER, need("qemu-system-x86_64"), "-accel", "tcg", "-cpu", "max", "-m", "768"),
            *("-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot"),
            *("-kernel", IMAGE / "vmlinuz", "-initrd", IMAGE / "initrd"),
            *("-append", "console=ttyS0 quiet mitigations=off panic=-1 rdinit=/bin/busybox -- sh"),
            *("-netdev", f"dgram,id=net,{ends}", "-device", "virtio-net-pci,netdev=net,romfile="),
        ]
        self.qemu = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )

    def read_until(self, pattern, seconds=180):
        deadline = time.monotonic() + seconds
        while not (found := re.search(pattern, self._output)):
            left = max(deadline - time.monotonic(), 0)
            ready = select.select([self.qemu.stdout], [], [], left)[0]
            more = ready and self.qemu.stdout.read(4096)
            assert more, self._output
            self._output += more
        before, self._output = self._output[: found.start()], self._output[found.end() :]
        return found, before.decode(errors="replace")

    def run(self, command, check=True):
        self.qemu.stdin.write(f"{command}; echo status=$?.\n".encode())
        found, output = self.read_until(rb"status=(\d+)\.")
        assert found[1] == b"0" or not check, output
        return found[1] == b"0"

    def use(self, driver):
        """One device at a time, so that rdma_cm has no choice."""
        if driver != self._device:
            if self._device:
                self.run(f"rdma link delete {self._device}0")
            self.run(f"rdma link add {driver}0 type {driver} netdev eth0")
            self._device = driver

    def close(self):
        self.qemu.kill()
        self.qemu.communicate()


@pytest.fixture(scope="module")
def guest():
    if not (IMAGE / "initrd").exists():
        missing("there is no guest image; run scripts/linux-peer build")
    with tempfile.TemporaryDirectory() as folder:  # pytest's are too long for a socket's path
        if AS_A_USER:
            os.chown(folder, NOBODY, NOBODY)
        with closing(Guest(Path(folder))) as guest:
            guest.read_until(rb"# ")
            for line in SET_UP.strip().splitlines():
                guest.run(line)
            yield guest


@pytest.fixture
def node(guest):
    def start(*arguments):
        out = guest.folder / f"out{next(PORTS)}"
        frames = f"unix:{guest.folder}/node,{guest.folder}/vm"
        words = "--json", "--out", out, "--frames", frames, "--mac", OUR_MAC, *arguments
        command = [*AS_A_USER, sys.executable, "-m", "nodes.cli.main", "node", *map(str, words)]
        rig.started.append(StartedNode(command, out))
        return rig.started[-1]

    with closing(Rig(guest.folder)) as rig:
        yield start


@pytest.mark.parametrize("role", ["client", "server"])
@pytest.mark.parametrize(
    ("driver", "fabric", "ours", "theirs"),
    [
        ("rxe", "roce", OURS, THEIRS),
        ("rxe", "roce", "fd00::1", "fd00::2"),
        ("siw", "iwarp", OURS, THEIRS),
    ],
    ids=["rxe", "rxe-ipv6", "siw"],
)
def test_rping(guest, node, driver, fabric, ours, theirs, role):
    guest.use(driver)
    guest.run("$ip neighbour flush all")
    port = next(PORTS)
    options = [
        *("--fabric", fabric, "--address", ours, "--set", "mtu=1024", "--set", "time_limit=100"),
        *("--expect", "ESTABLISHED count=1", "--expect", "counter=drop_bad_icrc count=0"),
        *("rping", "--port", port, "--count", 3, "--size", 20000),
    ]
    rping = f"timeout 100 rping -p {port} -C 3 -S 20000 -V"
    if role == "client":
        guest.run(f"{rping} -s -a {theirs} & server=$!")
        listing = "netstat -ltn" if driver == "siw" else "rdma resource show cm_id"
        until(lambda: guest.run(f"{listing} | grep LISTEN | grep -w {port}", False), "listener")
        started = node(*options, "--connect", theirs)
        result = started.result()
        guest.run("wait $server")
    else:
        started = node(*options, "--listen").wait_for("started")
        guest.run(f"{rping} -c -a {ours}")
        result = started.result()
    assert result["problems"] == []
    assert result["nodes"]["node"]["result"] == {"pings": 3}
    trace = started.out / "trace.pcapng"
    assert not explain(trace).errors
    assert tshark(trace, "eth.src", where="arp || icmpv6")
    assert tshark(trace, "frame.number", where="vxlan || _ws.malformed || frame.len > 1514") == []
    kind = "infiniband" if driver == "rxe" else "iwarp_ddp_rdmap"
    assert len(tshark(trace, "frame.number", where=f"{kind} && eth.src == {OUR_MAC}")) > 5


@pytest.fixture
def namespace(root):
    """With a TAP device that belongs to an ordinary user, and no way out."""
    name = f"rdmalab-tap-{os.getpid()}"
    subprocess.run(["ip", "netns", "add", name], check=True)
    try:
        for words in (
            "link set lo up",
            f"tuntap add tap0 mode tap user {NOBODY}",
            f"address add {THEIRS}/24 dev tap0",
            "link set tap0 up",
        ):
            subprocess.run(["ip", "-n", name, *words.split()], check=True)
        yield name
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)


def test_a_tap_joins_a_node_on_frames_to_one_on_the_kernels_udp(rig, namespace):
    """The kernel makes the server's headers and answers ARP, and the client checks its ICRCs."""
    common = "--set", "mtu=1024", "--set", "time_limit=100", "rping", "--count", 3, "--size", 20000
    server = rig.node("--address", THEIRS, *common, "--listen", namespace=namespace)
    server.wait_for("started")
    on_tap = "--frames", "tap:tap0", "--address", OURS, *common, "--connect", THEIRS
    # Without udev, /dev/net/tun is root's alone. The user still lacks CAP_NET_ADMIN.
    user = [word.replace("dac_read_search", "dac_override") for word in UNPRIVILEGED]
    client = rig.node(*on_tap, namespace=namespace, user=user)
    assert (client.result()["problems"], server.result()["problems"]) == ([], [])
    for wrong in ("tap9", "lo"):
        refused = rig.node("--frames", f"tap:{wrong}", *on_tap[2:], namespace=namespace, user=user)
        assert refused.finish()[0] == 2
