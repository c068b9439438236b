"""How a node's device presents itself: its name, its tables, and its files in sysfs."""

import fcntl
import os
import re
import shutil
import socket
import struct
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from nodes.base.errors import InputError
from nodes.host.node import Node
from wire.ib.opcodes import DEFAULT_PKEY

PORT = 1
GID_TABLE_SIZE = 3  # the last is empty, as most of a real table is
UVERBS, RDMA_CM = b"/dev/infiniband/uverbs0", b"/dev/infiniband/rdma_cm"
_DRIVER = "etc/libibverbs.d/rxe.driver"
_PREFIXES = Path("/"), Path("/usr/local")
_CA, _RNIC = "1: CA", "4: RNIC"
_SIOCGIFADDR = 0x8915


class SysfsDevice:
    def __init__(self, node: Node) -> None:
        self.node = node
        # The rxe provider claims any device whose name starts with "rxe".
        self.name = "rxe0"
        self.guid = node.port.host.guid
        self.is_infiniband, self.is_iwarp = node.fabric == "ib", node.fabric == "iwarp"
        self.gids = node.adapters[0].gids
        self._shown_active = True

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

    def write_sysfs(self, root: Path) -> None:
        self._write_files(root)
        (root / "dev/infiniband").mkdir(parents=True)
        for device in (UVERBS, RDMA_CM):
            os.symlink(os.devnull, os.fsencode(root) + device)

    def refresh_sysfs(self, root: Path) -> None:
        """For each look at it, since the port may have changed state, or the device gone."""
        device, node_file = self.node.device, os.fsencode(root) + UVERBS
        if not device.removed:
            if device.port_active != self._shown_active:
                self._write_files(root)
        elif os.path.lexists(node_file):
            os.unlink(node_file)
            shutil.rmtree(root / "sys/class/infiniband" / self.name)
            shutil.rmtree(root / "sys/class/infiniband_verbs/uverbs0")

    def _write_files(self, root: Path) -> None:
        self._shown_active = self.node.device.port_active
        for name, text in self._files().items():
            path = f"{root}/sys/class/{name}"
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "w") as file:
                file.write(f"{text}\n")

    def _files(self) -> dict[str, object]:
        node, number = self.node, os.stat(os.devnull).st_rdev
        interface, guid = _interface(node.address), self.guid.to_bytes(8).hex(":", 2)
        port: dict[str, object] = {
            "state": "4: ACTIVE" if node.device.port_active else "1: DOWN",
            "phys_state": "5: LinkUp" if node.device.port_active else "2: Polling",
            "rate": "100 Gb/sec (4X EDR)",
            "link_layer": "InfiniBand" if self.is_infiniband else "Ethernet",
            "lid": hex(node.lid),
            "pkeys/0": hex(DEFAULT_PKEY),
        }
        for index in range(GID_TABLE_SIZE):
            gid = self.gids[index] if index < len(self.gids) else bytes(16)
            port[f"gids/{index}"] = gid.hex(":", 2)
            port[f"gid_attrs/types/{index}"] = "RoCE v2" if node.fabric == "roce" else "IB/RoCE v1"
            if not self.is_infiniband:
                port[f"gid_attrs/ndevs/{index}"] = interface
        device = {
            "node_type": _RNIC if self.is_iwarp else _CA,
            "node_guid": guid,
            "sys_image_guid": guid,
            "node_desc": f"rdmalab {node.name}",
            "device/numa_node": -1,
            f"device/net/{interface}/dev_port": 0,
            **{f"ports/{PORT}/{name}": text for name, text in port.items()},
        }
        return {
            "misc/rdma_cm/abi_version": 4,
            "infiniband_verbs/abi_version": 6,
            "infiniband_verbs/uverbs0/ibdev": self.name,
            "infiniband_verbs/uverbs0/dev": f"{os.major(number)}:{os.minor(number)}",
            "infiniband_verbs/uverbs0/abi_version": 2,
            **{f"infiniband/{self.name}/{name}": text for name, text in device.items()},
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
