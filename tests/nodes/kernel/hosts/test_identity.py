"""What a host shows to stock programs: its name, boot ID, /dev/shm and interfaces."""

import json
import secrets
import sys
from pathlib import Path

import pytest

from tests.support.commands import cluster, succeeding
from tests.support.tools import need

both_clocks = pytest.mark.parametrize(
    "clock", ["virtual", pytest.param("processes", marks=pytest.mark.slow)]
)


def printed(script, clock="virtual", **keys):
    return succeeding(cluster(script, **keys), clock).trace.output("node1")


@both_clocks
def test_each_host_has_its_own_name_and_ids(clock):
    ids = "/proc/sys/kernel/random/boot_id /etc/machine-id /etc/hostname"
    lines = printed(
        f"for h in $(cat $RDMALAB_HOSTFILE); do ssh $h 'uname -n; cat {ids}'; done", clock
    )
    first, second = lines.split()[:4], lines.split()[4:]
    assert (first[0], first[3], second[0], second[3]) == ("node1", "node1", "node2", "node2")
    assert not set(first) & set(second)
    assert Path("/proc/sys/kernel/random/boot_id").read_text().strip() not in first + second


@both_clocks
def test_shared_memory_and_the_temporary_folder_are_a_hosts_own(clock):
    name = f"/dev/shm/{secrets.token_hex(8)}"
    script = f"""
        ssh node2 'mkdir {name} && echo kept > {name}/a && ln {name}/a {name}/b &&
                   mv {name}/b {name}/c && rm {name}/a && touch $TMPDIR/mark'
        ls -A /dev/shm $TMPDIR | grep -v :$
        ssh node2 'cat {name}/*; ls {name} $TMPDIR | grep -v :$ | sort'"""
    assert printed(script, clock).split() == ["kept", "c", "mark"]
    assert not Path(name).exists()


@both_clocks
def test_names_resolve_without_dns(clock):
    need("getent")
    done = succeeding(cluster("getent ahostsv4 node2; grep hosts: /etc/nsswitch.conf"), clock)
    lines = done.trace.output("node1").splitlines()
    assert lines[0].split()[0] == done.result.nodes["node2"].address
    assert lines[-1] == "hosts: files"


ASKS = """
import fcntl, json, os, socket, struct
probe = socket.socket()
def address(name):
    return socket.inet_ntoa(fcntl.ioctl(probe, 0x8915, struct.pack('40s', name.encode()))[20:24])
names = [name for _, name in socket.if_nameindex()]
listener = socket.create_server(('', 0))
print(json.dumps([names, list(map(address, names)), os.listdir('/sys/class/net'),
                  listener.getsockname()[0], socket.if_nametoindex('eth1')]))
"""


@both_clocks
def test_its_interfaces_are_loopback_and_one_for_each_adapter(clock):
    script = f'{need("ip")} -j address; {sys.executable} -IS -c "{ASKS}"; tail -n +3 /proc/net/dev'
    done = succeeding(cluster(script, adapters=2), clock)
    by_netlink, by_others, *traffic = done.trace.output("node1").splitlines()
    names = ["lo", "eth0", "eth1"]
    addresses = ["127.0.0.1", *(done.result.nodes[name].address for name in ("node1", "node1/2"))]
    shown = {one["ifname"]: one["addr_info"][0]["local"] for one in json.loads(by_netlink)}
    assert shown == dict(zip(names, addresses, strict=True))
    assert json.loads(by_others) == [names, addresses, names, addresses[1], 3]
    assert [line.split(":")[0].strip() for line in traffic] == names


def test_an_interface_loses_its_carrier_with_the_link():
    script = "cat /sys/class/net/eth?/operstate"
    assert printed(script, adapters=2, faults=["link-down node1/2 at=0"]).split() == ["up", "down"]


def test_hosts_that_move_no_rdma_packet_are_warned_of():
    (warning,) = succeeding(cluster("ssh node2 true")).result.warnings
    assert warning.startswith("2 hosts ran commands, but no RDMA packet moved")
    assert succeeding(cluster("true")).result.warnings == []
