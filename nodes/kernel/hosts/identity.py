"""A host's name, boot ID and files. Without its own, MPI and UCX take all hosts for one."""

import os
import re
import uuid
from functools import partial
from pathlib import Path

from nodes.host.node import Node
from nodes.kernel.call import Call
from nodes.kernel.hosts import interfaces
from nodes.kernel.hosts.tree import SHARED_MEMORY, Entry, Link, Tree
from nodes.kernel.linux import procfs
from nodes.kernel.sysfs import SysfsDevice, rdma_files

HOSTFILE, SSH_DEVICE = "/run/rdmalab/hostfile", b"/run/rdmalab/ssh"
_NAME_SIZE = 65  # of each field of struct utsname


class Identity:
    """One for each node, which all its commands share."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.adapters = [SysfsDevice(one, index) for index, one in enumerate(node.adapters)]
        mounts = rdma_files(self.adapters)
        self.in_cluster = node.in_lab and bool(node.peers)
        """The only host of a lab keeps the machine's /dev/shm and DNS."""
        if node.in_lab:  # among real peers, it is the machine
            mounts |= self._own_files() | interfaces.files(node)
        if self.in_cluster:
            mounts |= {os.fsdecode(SHARED_MEMORY): {}, "/etc/nsswitch.conf": _without_dns}
        self.tree = Tree(node.name, mounts)
        self.tree.keep(node.cleanups)

    def _own_files(self) -> dict[str, Entry]:
        node = self._node
        boot = uuid.UUID(bytes=node.env.stream("boot").randbytes(16), version=4)
        return {
            "/etc/hosts": self._addresses,
            "/etc/hostname": node.name,
            "/etc/machine-id": uuid.uuid5(uuid.NAMESPACE_DNS, node.name).hex,
            "/proc/sys/kernel/hostname": node.name,
            "/proc/sys/kernel/random/boot_id": str(boot),
            "/run/rdmalab": {
                "hostfile": partial(_host_names, node),
                "ssh": Link(os.devnull),
            },
        }

    def _addresses(self) -> str:
        hosts = self._node.port.directory.hosts
        lines = [f"{host.address} {host.name}" for host in hosts if not host.adapter]
        lines.append("127.0.0.1 localhost")
        return "\n".join(lines if self.in_cluster else [*lines, _machines("/etc/hosts")])

    def uname(self, call: Call) -> None:
        system, _, *rest = os.uname()
        fields = map(os.fsencode, (system, self._node.name, *rest, "(none)"))
        call.write(call.args[0], b"".join(field.ljust(_NAME_SIZE, b"\0") for field in fields))
        call.answer()


def _host_names(node: Node) -> str:
    hosts = {node.name, *node.peers}
    return "\n".join(name for name in node.port.directory.by_name if name in hosts)


def _machines(path: str | Path) -> str:
    return os.fsdecode(procfs.read(str(path)))


def _without_dns() -> str:
    return "hosts: files\n" + re.sub(r"(?m)^\s*hosts:.*", "", _machines("/etc/nsswitch.conf"))
