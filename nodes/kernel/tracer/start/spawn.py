"""Starts a program under the tracer.

To fork Python would cost more than a small program's whole run. So we spawn `sleep`, take it over
at once, and have it make the calls that set it up, and at last exec.
"""

import mmap
import os
import shutil
import signal
import socket
import struct
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

from nodes.base.errors import InputError
from nodes.kernel.linux import cycle_counter, launch, ptrace, seccomp
from nodes.kernel.linux.copier import Copier
from nodes.kernel.linux.launch import Child, Launch
from nodes.kernel.linux.memory import overwrite_code
from nodes.kernel.tracer.start.puppet import Puppet, kill

_NO_RANDOM_ADDRESSES = 0x40000
_SYSCALL = b"\x0f\x05"


@cache
def _sleep() -> str:
    path = os.defpath + os.pathsep + os.environ.get("PATH", "")
    if not (found := shutil.which("sleep", path=path)):
        raise InputError("commands in virtual time need the program sleep; install coreutils")
    return found


def _take_over(pid: int) -> Puppet:
    try:
        ptrace.request(ptrace.SEIZE, pid, ptrace.CONTROL)
    except PermissionError:
        raise InputError(
            "virtual time needs ptrace, which is forbidden here; run in real time, or allow "
            "ptrace in the container's seccomp profile, and do not run rdmalab itself under "
            "strace -f"
        ) from None
    ptrace.request(ptrace.INTERRUPT, pid)
    while os.waitpid(pid, ptrace.ALL_CHILDREN)[1] >> 16 == ptrace.EXEC:  # not quite over
        ptrace.request(ptrace.INTERRUPT, pid)
        ptrace.request(ptrace.CONT, pid)
    regs = ptrace.registers(pid)
    overwrite_code(pid, regs.rip, _SYSCALL)
    return Puppet(pid, regs)


class _Room:
    """Memory of the puppet's, for the arguments of its calls."""

    def __init__(self, puppet: Puppet, copier: Copier, size: int) -> None:
        self._pid, self._copier = puppet.pid, copier
        private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self._free = puppet.call("mmap", 0, size, mmap.PROT_READ | mmap.PROT_WRITE, private, -1, 0)

    def put(self, data: bytes) -> int:
        address, self._free = self._free, self._free + len(data) + 8 & -8
        self._copier.write(self._pid, address, data)
        return address

    def put_strings(self, strings: Iterable[str]) -> int:
        encoded = os.fsencode("".join([f"{text}\0" for text in strings]))
        address, pointers = self.put(encoded), []
        for text in encoded.split(b"\0")[:-1]:
            pointers.append(address)
            address += len(text) + 1
        return self.put(struct.pack(f"{len(pointers) + 1}Q", *pointers, 0))


def spawn(how: Launch, copier: Copier) -> Child:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        number, group = theirs.fileno(), {"setpgroup": 0} if how.streams else {}
        group = {"setsid": True} if how.needs_session else group
        copies = [*zip(how.streams or (), range(3), strict=False), (number, number)]
        pid = os.posix_spawn(
            _sleep(),
            ["sleep", "60"],
            {},
            file_actions=[(os.POSIX_SPAWN_DUP2, *pair) for pair in copies],
            setsigmask=(),
            setsigdef=[getattr(signal, name) for name in launch.RESET_SIGNALS],
            **group,  # type: ignore[arg-type]
        )
    try:
        return Child(pid, _become(how, pid, copier, ours, number))
    except BaseException:
        kill(pid)
        raise
    finally:
        ours.close()


def _become(how: Launch, pid: int, copier: Copier, ours: socket.socket, theirs: int) -> int:
    """Gives the seccomp listener."""
    environment = [f"{name}={value}" for name, value in how.environment.items()]
    size = sum(4 * len(text) + 16 for text in (*how.argv, *environment)) + (1 << 17)
    room = _Room(puppet := _take_over(pid), copier, size)
    with suppress(OSError):
        puppet.call("personality", _NO_RANDOM_ADDRESSES)
    try:
        puppet.call("prctl", cycle_counter.PR_SET_TSC, cycle_counter.TRAPS)
        code = room.put(how.seccomp_filter)
        made = seccomp.install(puppet.call, room.put(seccomp.header(how.seccomp_filter, code)))
    except OSError as error:
        raise launch.refusal(launch.FILTER, error.errno or 0, how.executable) from None
    rights = struct.pack("Qiii4x", socket.CMSG_LEN(4), socket.SOL_SOCKET, socket.SCM_RIGHTS, made)
    piece = room.put(struct.pack("QQ", code, 1))
    message = struct.pack("16xQQQQ8x", piece, 1, room.put(rights), len(rights))
    puppet.call("sendmsg", theirs, room.put(message))
    (listener,) = socket.recv_fds(ours, 1, 1)[1]
    os.set_inheritable(listener, False)
    try:
        puppet.call("close", theirs)
        if how.streams:
            puppet.call("close_range", *launch.OTHER_DESCRIPTORS)
        if how.cwd:
            puppet.call("chdir", room.put(os.fsencode(how.cwd) + b"\0"))
        path = room.put(os.fsencode(how.executable) + b"\0")
        puppet.call("execve", path, room.put_strings(how.argv), room.put_strings(environment))
    except OSError as error:
        os.close(listener)
        raise launch.refusal(launch.EXEC, error.errno or 0, how.executable) from None
    return listener
