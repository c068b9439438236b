"""System calls that name a file. Those for RDMA's files are answered from a node's own tree."""

import errno
import os
import struct
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from nodes.kernel.call import Call
from nodes.kernel.descriptors import Descriptors
from nodes.kernel.linux.syscalls import architecture, signed, syscall
from nodes.kernel.sysfs import SysfsDevice
from nodes.verbs.memory import MemoryFault

_OURS = (
    b"/dev/infiniband/",
    b"/sys/class/infiniband/",
    b"/sys/class/infiniband_verbs/",
    b"/sys/class/infiniband_mad/",
    b"/sys/class/misc/rdma_cm/",
)
_AT_FDCWD, _AT_STATX_SYNC = -100, 0x6000
_STAT_SIZES, _STATX_SIZE = {"x86_64": 144, "aarch64": 128}, 256
_STATFS_SIZE = 120
_CHARACTER_DEVICE = os.fsencode(os.devnull)  # lends our device files its type and numbers

Opener = Callable[[Call, int], int]
"""Takes the flags of an open, and gives the descriptor's number."""


class Files:
    def __init__(
        self,
        root: Path,
        adapter: SysfsDevice,
        descriptors: Descriptors,
        devices: Mapping[bytes, Opener],
        real_path: Callable[[bytes], bytes],
    ) -> None:
        self._real_path = real_path
        self._root = os.fsencode(root.resolve())
        self._refresh = partial(adapter.refresh_sysfs, root)
        self._descriptors = descriptors
        self._devices = devices
        self.handlers: dict[str, Callable[[Call], None]] = {
            "fstat": self._fstat,
            "getcwd": self._getcwd,
        }
        # Each call with the place of its path. In each row, the same arguments follow it.
        for action, places in (
            (self._open, {"open": 0, "openat": 1}),
            (self._stat, {"stat": 0, "lstat": 0, "newfstatat": 1}),
            (self._statx, {"statx": 1}),
            (self._access, {"access": 0, "faccessat": 1, "faccessat2": 1}),
            (self._readlink, {"readlink": 0, "readlinkat": 1}),
            (self._openat2, {"openat2": 1}),
            (self._chdir, {"chdir": 0}),
            (self._statfs, {"statfs": 0}),
            (self._getxattr, {"getxattr": 0, "lgetxattr": 0}),
            (self._listxattr, {"listxattr": 0, "llistxattr": 0}),
        ):
            for name, place in places.items():
                self.handlers[name] = partial(self._redirect, action, place)

    def _redirect(self, action: Callable[..., int | None], place: int, call: Call) -> None:
        address = call.args[place]
        try:
            given = call.copier.string(call.tid, address) if address else b""
        except MemoryFault:  # perhaps only for us, as with a process that is not dumpable
            call.proceed()
            return
        folder = signed(call.args[0]) if place else _AT_FDCWD
        if given.startswith(b"/proc/") and (real := self._real_path(given)) != given:
            call.substitute(place, real + b"\0")
            return
        if action == self._chdir and given.startswith(self._root):  # as we have made it
            path = None
        elif given:
            path = self._resolve(call.tid, folder, given)
        else:
            path = b"" if action in (self._stat, self._statx) and self._is_device(call) else None
        if path is None:
            call.proceed()
            return
        self._refresh()
        result = action(call, path, *call.args[place + 1 :])
        if result is not None:
            call.answer(result)

    def _resolve(self, tid: int, folder: int, path: bytes) -> bytes | None:
        """The absolute path, or None if Linux finds the right file without us."""
        if path[:1] != b"/":
            if not (start := _location(tid, folder)):
                return None
            path = start + b"/" + path
        if path.startswith(self._root + b"/"):
            path = path.removeprefix(self._root)
        elif not _passes_through_ours(path):
            return None
        path = _normal(path)
        # ".." may lead out again. There we open nothing that could block.
        return path if _is_ours(path) or path.startswith(b"/sys/") or os.path.isdir(path) else None

    def _is_device(self, call: Call) -> bool:
        descriptors = self._descriptors
        return bool(descriptors.devices and descriptors.device(call.tid, signed(call.args[0])))

    def _real(self, path: bytes) -> bytes:
        """A device file is a link to the character device, for as long as it exists."""
        return self._root + path if _is_ours(path) else path or _CHARACTER_DEVICE

    def _open(self, call: Call, path: bytes, flags: int, *_: int) -> int:
        if flags & os.O_PATH:  # Linux cannot pass such a descriptor on, so it is one for reading
            flags &= os.O_DIRECTORY | os.O_CLOEXEC
        elif (opener := self._devices.get(path)) and not flags & os.O_DIRECTORY:
            os.stat(self._real(path))
            return opener(call, flags)
        if flags & (os.O_ACCMODE | os.O_TRUNC | os.O_CREAT):
            raise OSError(errno.EACCES, "sysfs is read-only")
        descriptor = os.open(self._real(path), signed(flags) & ~os.O_NOFOLLOW)
        try:
            return call.give(descriptor, bool(flags & os.O_CLOEXEC))
        finally:
            os.close(descriptor)

    def _openat2(self, call: Call, path: bytes, how: int, *_: int) -> int:
        return self._open(call, path, *struct.unpack("Q", call.read(how, 8)))

    def _chdir(self, call: Call, path: bytes, *_: int) -> None:
        call.substitute(0, self._real(path) + b"\0")

    def _getcwd(self, call: Call) -> None:
        real = _location(call.tid, _AT_FDCWD)
        if not real.startswith(self._root + b"/"):
            call.proceed()
        elif len(path := real.removeprefix(self._root) + b"\0") > call.args[1]:
            call.fail(errno.ERANGE)
        else:
            call.write(call.args[0], path)
            call.answer(len(path))

    def _statfs(self, call: Call, path: bytes, result: int, *_: int) -> int:
        os.stat(self._real(path))
        buffer = bytearray(_STATFS_SIZE)
        syscall("statfs", b"/" + path.split(b"/")[1], buffer)  # of /sys or /dev
        call.write(result, buffer)
        return 0

    def _listxattr(self, call: Call, path: bytes, *_: int) -> int:
        os.stat(self._real(path))
        return 0

    def _getxattr(self, call: Call, path: bytes, *_: int) -> int:
        os.stat(self._real(path))
        raise OSError(errno.ENODATA, "the file has no attributes")

    def _fstat(self, call: Call) -> None:
        if self._is_device(call):
            call.answer(self._stat(call, b"", call.args[1]))
        else:
            call.proceed()

    def _stat(self, call: Call, path: bytes, result: int, *_: int) -> int:
        buffer = bytearray(_STAT_SIZES[architecture().name])
        syscall("newfstatat", _AT_FDCWD, self._real(path), buffer, 0)
        call.write(result, buffer)
        return 0

    def _statx(self, call: Call, path: bytes, flags: int, mask: int, result: int, *_: int) -> int:
        buffer = bytearray(_STATX_SIZE)
        syscall("statx", _AT_FDCWD, self._real(path), flags & _AT_STATX_SYNC, mask, buffer)
        call.write(result, buffer)
        return 0

    def _access(self, call: Call, path: bytes, mode: int, *_: int) -> int:
        return syscall("faccessat", _AT_FDCWD, self._real(path), mode)

    def _readlink(self, call: Call, path: bytes, result: int, size: int, *_: int) -> int:
        if path in self._devices:
            raise OSError(errno.EINVAL, "a device file is no link")
        target = os.readlink(self._real(path))[: max(signed(size), 0)]
        call.write(result, target)
        return len(target)


def _is_ours(path: bytes) -> bool:
    return (path + b"/").startswith(_OURS)


def _passes_through_ours(path: bytes) -> bool:
    if b"infiniband" not in path and b"rdma_cm" not in path:
        return False
    return _is_ours(_normal(path)) or _is_ours(_normal((path + b"/").partition(b"/../")[0]))


def _normal(path: bytes) -> bytes:
    return b"/" + os.path.normpath(path).lstrip(b"/")


def _location(tid: int, folder: int) -> bytes:
    """Of a thread's open folder or its working one. Empty if there is none."""
    with suppress(OSError):
        link = b"cwd" if folder == _AT_FDCWD else b"fd/%d" % folder
        return os.readlink(b"/proc/%d/%s" % (tid, link))
    return b""
