"""How a node's device presents itself: its name, its tables, and its files in sysfs."""

import fcntl
import os
import re
import socket
import struct
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from nodes.base.errors import InputError
from nodes.host.node import Node
from nodes.kernel.hosts.interfaces import interface_name
from nodes.kernel.hosts.tree import Entry, Link
from wire.ib.opcodes import DEFAULT_PKEY

PORT = 1
GID_TABLE_SIZE = 3  # the last is empty, as most of a real table is
_DRIVER = "etc/libibverbs.d/rxe.driver"
_PREFIXES = Path("/"), Path("/usr/local")
_CA, _RNIC = "1: CA", "4: RNIC"
_SIOCGIFADDR = 0x8915


class SysfsDevice:
    def __init__(self, node: Node, index: int) -> None:
        self.node = node
        # The rxe provider claims any device whose name starts with "rxe".
        self.name, self.file = f"rxe{index}", f"uverbs{index}"
        self.guid = node.port.host.guid
        self.is_infiniband, self.is_iwarp = node.fabric == "ib", node.fabric == "iwarp"
        self.gids = node.gids

    def require_provider(self, executable: str, environment: Mapping[str, str]) -> None:
        """Refuses to run only where the library has been installed without its providers."""
        if _links_libibverbs(executable) and not self._has_provider(executable, environment):
            raise InputError(
                "libibverbs has no rxe provider here; install ibverbs-providers "
                "(Debian, Ubuntu) or libibverbs (Fedora), or name your own in RDMAV_DRIVERS"
            )

    def _has_provider(self, executable: str, environment: Mapping[str, str]) -> bool:
        def under(prefix: Path) -> bool:
            return (prefix / _DRIVER).exists()

        if {"RDMAV_DRIVERS", "IBV_DRIVERS"} & environment.keys() or any(map(under, _PREFIXES)):
            return True
        library = _find_libibverbs(executable, environment)  # perhaps conda's, or a build's own
        return library is None or any(map(under, library.parents))

    def _folder(self) -> Entry | None:
        if self.node.device.removed:
            return None
        guid = self.guid.to_bytes(8).hex(":", 2)
        return {
            "node_type": _RNIC if self.is_iwarp else _CA,
            "node_guid": guid,
            "sys_image_guid": guid,
            "node_desc": f"rdmalab {self.node.name}",
            "device": {"numa_node": -1, "net": lambda: {self._interface(): {"dev_port": 0}}},
            "ports": {str(PORT): self._port},
        }

    def _port(self) -> Entry:
        node, active = self.node, self.node.device.port_active
        places = list(map(str, range(GID_TABLE_SIZE)))
        gids = [*self.gids, *[bytes(16)] * GID_TABLE_SIZE]
        kind = "RoCE v2" if node.fabric == "roce" else "IB/RoCE v1"
        return {
            "state": "4: ACTIVE" if active else "1: DOWN",
            "phys_state": "5: LinkUp" if active else "2: Polling",
            "rate": "100 Gb/sec (4X EDR)",
            "link_layer": "InfiniBand" if self.is_infiniband else "Ethernet",
            "lid": hex(node.lid),
            "pkeys": {"0": hex(DEFAULT_PKEY)},
            "gids": {place: gid.hex(":", 2) for place, gid in zip(places, gids, strict=False)},
            "gid_attrs": {
                "types": dict.fromkeys(places, kind),
                "ndevs": {} if self.is_infiniband else dict.fromkeys(places, self._interface),
            },
        }

    def _verbs_folder(self) -> Entry | None:
        number = os.stat(os.devnull).st_rdev
        files = {"ibdev": self.name, "dev": f"{os.major(number)}:{os.minor(number)}"}
        return None if self.node.device.removed else {**files, "abi_version": 2}

    def _device_file(self) -> Entry | None:
        """/dev/null lends it a type and numbers."""
        return None if self.node.device.removed else Link(os.devnull)

    def _interface(self) -> str:
        return interface_name(self.node) if self.node.in_lab else _interface(self.node.address)


def rdma_files(devices: Sequence[SysfsDevice]) -> dict[str, Entry]:
    files: dict[str, Entry] = {one.file: one._device_file for one in devices}
    folders: dict[str, Entry] = {one.file: one._verbs_folder for one in devices}
    return {
        "/dev/infiniband": files | {"rdma_cm": Link(os.devnull)},
        "/sys/class/infiniband": {one.name: one._folder for one in devices},
        "/sys/class/infiniband_verbs": folders | {"abi_version": 6},
        "/sys/class/infiniband_mad": lambda: None,
        "/sys/class/misc/rdma_cm": {"abi_version": 4},
    }


def _links_libibverbs(executable: str) -> bool:
    """The names of a program's libraries stand near the start of its file."""
    with suppress(OSError), open(executable, "rb") as file:
        start = file.read(1 << 20)
        return start[:4] == b"\x7fELF" and (b"libibverbs.so" in start or b"librdmacm.so" in start)
    return False


def _find_libibverbs(executable: str, environment: Mapping[str, str]) -> Path | None:
    """None if that cannot be told, or if the loader will have a complaint of its own."""
    with suppress(OSError):
        listed = subprocess.run(["ldd", executable], env=environment, capture_output=True).stdout
        if found := re.search(rb"libibverbs\.so\S* => (/.*) \(", listed):
            return Path(os.fsdecode(found[1])).resolve()
    return None


def _interface(address: str) -> str:
    """The machine's interface that has this address, or else loopback."""
    wanted = ip_address(address)
    if not wanted.is_loopback:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            for _, name in socket.if_nameindex():
                with suppress(OSError):
                    request = struct.pack("40s", name.encode())
                    if fcntl.ioctl(probe, _SIOCGIFADDR, request)[20:24] == wanted.packed:
                        return name
    return "lo"
