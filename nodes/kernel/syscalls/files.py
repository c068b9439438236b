"""System calls that name a file. Those for a host's own files are answered from its tree."""

import errno
import os
import re
import stat
import struct
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import partial

from nodes.kernel.call import Call
from nodes.kernel.descriptors import Descriptors
from nodes.kernel.hosts.tree import SHARED_MEMORY, Tree
from nodes.kernel.linux.syscalls import architecture, signed, syscall
from nodes.verbs.memory import MemoryFault

AT_FDCWD, _AT_STATX_SYNC = -100, 0x6000
_STAT_SIZES, _STATX_SIZE = {"x86_64": 144, "aarch64": 128}, 256
_STATFS_SIZE = 120
_CHARACTER_DEVICE = os.fsencode(os.devnull)  # lends our device files its type and numbers

CHANGES = {
    **dict.fromkeys(("unlink", "mkdir", "rmdir", "truncate", "chmod", "mknod"), (0,)),
    **dict.fromkeys(("unlinkat", "mkdirat", "fchmodat", "mknodat"), (1,)),
    **dict.fromkeys(("rename", "link"), (0, 1)),
    **dict.fromkeys(("renameat", "renameat2", "linkat"), (1, 3)),
}
"""The calls that change a folder or a file by its name, and which arguments are paths."""

_VERBS = re.compile(
    rb"^/sys/class/(?P<get_device_list>infiniband_verbs)$"
    rb"|/ports/\d+/(?:(?P<query_gid>gids)|(?P<query_pkey>pkeys))/\d+$"
)

Opener = Callable[[Call, int], int]
"""Takes the flags of an open, and gives the descriptor's number."""


class Files:
    def __init__(
        self,
        tree: Tree,
        descriptors: Descriptors,
        devices: Mapping[bytes, Opener],
        real_path: Callable[[bytes], bytes],
        begin: Callable[[str], None],
    ) -> None:
        """`begin` is told of a verb that only reads sysfs, and may fail it."""
        self._begin = begin
        self._real_path = real_path
        self._tree = tree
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
        given = _path_at(call, place)
        if given is None:
            call.proceed()
            return
        folder = signed(call.args[0]) if place else AT_FDCWD
        if given.startswith(b"/proc/") and (real := self._real_path(given)) != given:
            call.substitute(place, real + b"\0")
            return
        if action == self._chdir and self._is_under_root(given):  # as we have made it
            path = None
        elif given:
            path = self._resolve(call.tid, folder, given)
        else:
            path = b"" if action in (self._stat, self._statx) and self._is_device(call) else None
        if path is None:
            call.proceed()
            return
        result = action(call, path, *call.args[place + 1 :])
        if result is not None:
            call.answer(result)

    def change(self, call: Call) -> None:
        """For each of CHANGES. We make the call ourselves, if it touches the host's /dev/shm."""
        arguments: list[int | bytes] = list(call.args)
        paths = {}
        for place in CHANGES[call.name]:
            has_folder = call.name.endswith(("at", "at2"))
            folder = signed(call.args[place - 1]) if has_folder else AT_FDCWD
            if given := _path_at(call, place):
                paths[place] = (
                    absolute(call.tid, folder, given),
                    self._resolve(call.tid, folder, given),
                )
        if len(paths) < len(CHANGES[call.name]) or not any(
            ours and _is_shared_memory(ours) for _, ours in paths.values()
        ):
            call.proceed()
            return
        for place, (path, ours) in paths.items():
            arguments[place] = self._real(ours) if ours else path
        call.answer(syscall(call.name, *arguments))

    def _resolve(self, tid: int, folder: int, path: bytes) -> bytes | None:
        """The absolute path, or None if Linux finds the right file without us."""
        path = absolute(tid, folder, path)
        if self._is_under_root(path):
            path = path.removeprefix(self._tree.root)
        elif not self._passes_through_ours(path):
            return None
        path = _normal(path)
        # ".." may lead out again. There we open nothing that could block.
        if self.is_ours(path) or path.startswith(b"/sys/") or os.path.isdir(path):
            return path
        return None

    def shown(self, tid: int, folder: int, path: bytes) -> bytes:
        """The absolute path, as the program would write it."""
        return self._resolve(tid, folder, path) or absolute(tid, folder, path)

    def is_device(self, path: bytes) -> bool:
        return path in self._devices or _normal(path).startswith(b"/dev/")

    def stamp(self, path: bytes, opened: bool) -> Hashable:
        """It changes with what a program finds there. Only a folder that is opened is listed."""
        try:
            if self.is_ours(path):
                return self._tree.describe(path)
            file = os.stat(path)
        except OSError as error:
            return error.errno
        if path.startswith((b"/proc/", b"/sys/")):  # whose times and numbers say nothing
            return file.st_mode
        if stat.S_ISDIR(file.st_mode):
            return file.st_mode, file.st_ino, file.st_mtime_ns if opened else 0
        return file.st_mode, file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns

    def _is_under_root(self, path: bytes) -> bool:
        return bool(root := self._tree.root) and path.startswith(root + b"/")

    def is_ours(self, path: bytes) -> bool:
        """A folder in the machine's /dev/shm may be where the user works, so all hosts see it."""
        if not (path + b"/").startswith(self._tree.prefixes):
            return False
        top = b"/".join(path.split(b"/", 4)[:4])
        return top == SHARED_MEMORY or not (_is_shared_memory(path) and os.path.isdir(top))

    def _passes_through_ours(self, path: bytes) -> bool:
        if b"/." not in path and b"//" not in path:
            return self.is_ours(path.rstrip(b"/"))
        first = (path + b"/").partition(b"/../")[0]
        return self.is_ours(_normal(path)) or self.is_ours(_normal(first))

    def _is_device(self, call: Call) -> bool:
        descriptors = self._descriptors
        return bool(descriptors.devices and descriptors.device(call.tid, signed(call.args[0])))

    def _real(self, path: bytes, listed: bool = False) -> bytes:
        """A device file is a link to the character device, for as long as it exists."""
        return self._tree.real(path, listed) if self.is_ours(path) else path or _CHARACTER_DEVICE

    def _open(self, call: Call, path: bytes, flags: int, mode: int = 0, *_: int) -> int:
        flags, listed = signed(flags), not flags & os.O_PATH
        if (verb := _VERBS.search(path)) and verb.lastgroup:
            self._begin(verb.lastgroup)
        if not listed:  # Linux cannot pass such a descriptor on, so it is one for reading
            flags &= os.O_DIRECTORY | os.O_CLOEXEC
        elif (opener := self._devices.get(path)) and not flags & os.O_DIRECTORY:
            self._real(path)
            return opener(call, flags)
        if flags & (os.O_ACCMODE | os.O_TRUNC | os.O_CREAT) and not _is_shared_memory(path):
            raise OSError(errno.EACCES, "the file is read-only")
        real = self._real(path, listed)
        descriptor = os.open(real, flags & ~os.O_NOFOLLOW | os.O_NONBLOCK, mode & 0o7777)
        os.set_blocking(descriptor, not flags & os.O_NONBLOCK)
        try:
            return call.give(descriptor, bool(flags & os.O_CLOEXEC))
        finally:
            os.close(descriptor)

    def _openat2(self, call: Call, path: bytes, how: int, *_: int) -> int:
        return self._open(call, path, *struct.unpack("QQ", call.read(how, 16)))

    def _chdir(self, call: Call, path: bytes, *_: int) -> None:
        call.substitute(0, self._real(path) + b"\0")

    def _getcwd(self, call: Call) -> None:
        real = _location(call.tid, AT_FDCWD)
        if not self._is_under_root(real):
            call.proceed()
        elif len(path := real.removeprefix(self._tree.root) + b"\0") > call.args[1]:
            call.fail(errno.ERANGE)
        else:
            call.write(call.args[0], path)
            call.answer(len(path))

    def _statfs(self, call: Call, path: bytes, result: int, *_: int) -> int:
        os.stat(self._real(path))
        buffer, top = bytearray(_STATFS_SIZE), b"/" + path.split(b"/")[1]
        syscall("statfs", SHARED_MEMORY if _is_shared_memory(path) else top, buffer)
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
        syscall("newfstatat", AT_FDCWD, self._real(path), buffer, 0)
        call.write(result, buffer)
        return 0

    def _statx(self, call: Call, path: bytes, flags: int, mask: int, result: int, *_: int) -> int:
        buffer = bytearray(_STATX_SIZE)
        syscall("statx", AT_FDCWD, self._real(path), flags & _AT_STATX_SYNC, mask, buffer)
        call.write(result, buffer)
        return 0

    def _access(self, call: Call, path: bytes, mode: int, *_: int) -> int:
        return syscall("faccessat", AT_FDCWD, self._real(path), mode)

    def _readlink(self, call: Call, path: bytes, result: int, size: int, *_: int) -> int:
        if path in self._devices:
            raise OSError(errno.EINVAL, "a device file is no link")
        target = os.readlink(self._real(path))[: max(signed(size), 0)]
        call.write(result, target)
        return len(target)


def _path_at(call: Call, place: int) -> bytes | None:
    """None if it is out of reach, perhaps only for us, as in a process that is not dumpable."""
    try:
        return call.path(place)
    except MemoryFault:
        return None


def absolute(tid: int, folder: int, path: bytes) -> bytes:
    """Empty if the folder is none."""
    if path.startswith(b"/"):
        return path
    return (start := _location(tid, folder)) and start + b"/" + path


def _is_shared_memory(path: bytes) -> bool:
    return (path + b"/").startswith(SHARED_MEMORY + b"/")


def _normal(path: bytes) -> bytes:
    return b"/" + os.path.normpath(path).lstrip(b"/")


def _location(tid: int, folder: int) -> bytes:
    """Of a thread's open folder or its working one. Empty if there is none."""
    with suppress(OSError):
        link = b"cwd" if folder == AT_FDCWD else b"fd/%d" % folder
        return os.readlink(b"/proc/%d/%s" % (tid, link))
    return b""
