"""How a node's device presents itself: its name, its tables, and its files in sysfs."""

import fcntl
import os
import re
import socket
import struct
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

from nodes.base.errors import InputError
from nodes.host.node import Node
from nodes.kernel.hosts.counters import hardware_counters, port_counters
from nodes.kernel.hosts.interfaces import interface_name
from nodes.kernel.hosts.tree import Entry, Link
from wire.ib.opcodes import DEFAULT_PKEY

PORT = 1
_DRIVER = "etc/libibverbs.d/rxe.driver"
_PREFIXES = Path("/"), Path("/usr/local")
_CA, _RNIC = "1: CA", "4: RNIC"
_CM_SUPPORTED, _IP_BASED_GIDS = 1 << 16, 1 << 26
_SIOCGIFADDR = 0x8915


class Speed(NamedTuple):
    gigabits: float
    name: str
    active_width: int
    active_speed: int


# A link shows as the first that is as fast, since the verbs know only InfiniBand's speeds.
_SPEEDS = (
    Speed(2.5, "1X SDR", 1, 1),
    Speed(10, "1X QDR", 1, 4),
    Speed(20, "4X DDR", 2, 2),
    Speed(25, "1X EDR", 1, 32),
    Speed(40, "4X QDR", 2, 4),
    Speed(50, "1X HDR", 1, 64),
    Speed(56, "4X FDR", 2, 16),
    Speed(100, "4X EDR", 2, 32),
    Speed(200, "4X HDR", 2, 64),
    Speed(400, "4X NDR", 2, 128),
    Speed(800, "8X NDR", 4, 128),
)


class SysfsDevice:
    def __init__(self, node: Node, index: int) -> None:
        self.node = node
        # The rxe provider claims any device whose name starts with "rxe".
        self.name, self.file = f"rxe{index}", f"uverbs{index}"
        self.guid = node.port.host.guid
        self.is_infiniband, self.is_iwarp = node.fabric == "ib", node.fabric == "iwarp"

    def require_provider(self, executable: str, environment: Mapping[str, str]) -> None:
        """Refuses to run only where the library has been installed without its providers."""
        if not self._has_provider(executable, environment):
            raise InputError(
                "libibverbs has no rxe provider here; install ibverbs-providers "
                "(Debian, Ubuntu) or libibverbs (Fedora), or name your own in RDMAV_DRIVERS"
            )

    def _has_provider(self, executable: str, environment: Mapping[str, str]) -> bool:
        def under(prefix: Path) -> bool:
            return (prefix / _DRIVER).exists()

        if {"RDMAV_DRIVERS", "IBV_DRIVERS"} & environment.keys() or any(map(under, _PREFIXES)):
            return True
        if not _links_libibverbs(executable):
            return True
        library = _find_libibverbs(executable, environment)  # perhaps conda's, or a build's own
        return library is None or any(map(under, library.parents))

    def _folder(self) -> Entry | None:
        if self.node.device.removed:
            return None
        guid = self.guid.to_bytes(8).hex(":", 2)
        return {
            "node_type": _RNIC if self.is_iwarp else _CA,
            "fw_ver": "0.0.0",
            "hca_type": "rdmalab",
            "hw_rev": 0,
            "node_guid": guid,
            "sys_image_guid": guid,
            "node_desc": f"rdmalab {self.node.name}",
            "device": {"numa_node": -1, "net": lambda: {self._interface(): {"dev_port": 0}}},
            "ports": {str(PORT): self._port},
        }

    @property
    def link(self) -> Speed:
        return next((one for one in _SPEEDS if one.gigabits * 1e9 >= self.node.rate), _SPEEDS[-1])

    @property
    def capabilities(self) -> int:
        return _CM_SUPPORTED | (_IP_BASED_GIDS if self.node.fabric == "roce" else 0)

    @property
    def sm_lid(self) -> int:
        manager = self.node.port.directory.by_name.get("sa") if self.is_infiniband else None
        return manager.lid if manager else 0

    def _port(self) -> Entry:
        node, active, link = self.node, self.node.device.port_active, self.link
        gids = {str(index): node.gids[index].hex(":", 2) for index in range(node.gids.size)}
        kind = "RoCE v2" if node.fabric == "roce" else "IB/RoCE v1"
        return {
            "state": "4: ACTIVE" if active else "1: DOWN",
            "phys_state": "5: LinkUp" if active else "2: Polling",
            "rate": f"{link.gigabits:g} Gb/sec ({link.name})",
            "link_layer": "InfiniBand" if self.is_infiniband else "Ethernet",
            "cap_mask": f"{self.capabilities:#010x}",
            "lid": hex(node.lid),
            "lid_mask_count": 0,
            "sm_lid": hex(self.sm_lid),
            "sm_sl": 0,
            "pkeys": {"0": hex(DEFAULT_PKEY)},
            "gids": gids,
            "gid_attrs": {
                "types": dict.fromkeys(gids, kind),
                "ndevs": {} if self.is_infiniband else dict.fromkeys(gids, self._interface),
            },
            "counters": partial(port_counters, node),
            "hw_counters": partial(hardware_counters, node),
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
