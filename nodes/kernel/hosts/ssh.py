"""The caller's side of bin/ssh. Linux allows a process one seccomp listener, so the command is not
ssh's own child: the other host starts it, with ssh's standard descriptors.
"""

import getopt
import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from nodes.base.errors import InputError, unknown
from nodes.host.node import Node
from nodes.kernel.call import Call
from nodes.kernel.command import SSH, Command
from nodes.kernel.linux import procfs
from nodes.kernel.output import Output
from nodes.kernel.processes import ProcessTable
from nodes.verbs.memory import MemoryFault

FAILED = 255  # the status of ssh itself
_OPTIONS = "1246ab:c:e:fgi:kl:m:no:p:qstvxAB:CD:E:F:GI:J:KL:MNO:P:Q:R:S:TVw:W:XYy"  # OpenSSH's
_BEYOND_THE_RUN = "-D -G -J -L -N -O -Q -R -s -W -w"


class Login(NamedTuple):
    """Whoever takes one closes its descriptors."""

    command: Command
    descriptors: list[int]  # standard input, output and error, and a pipe for the exit status
    detached: bool = False  # nobody waits for that status
    output: Output | None = None  # that takes what the caller prints, if that is in this process

    def answer(self, status: int, message: str = "") -> None:
        with suppress(OSError):
            os.write(self.descriptors[-1], os.fsencode(f"{status} {message[:2000]}\n"))

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())


LogIn = Callable[[str, Login], None]
"""Starts a command on the host of that name. Raises InputError if that is down."""


def path_with_ssh(path: str) -> str:
    if not os.access(SSH, os.X_OK):  # the search would go on to the machine's own
        raise InputError(f"{SSH} is not executable; see chmod +x")
    return f"{SSH.parent}{os.pathsep}{path}"


def is_machines_ssh(path: str) -> bool:
    usual = "/usr/bin/ssh", "/bin/ssh", "/usr/local/bin/ssh"
    return path.endswith("/ssh") and path != str(SSH) and path in (*usual, shutil.which("ssh"))


class RemoteShell:
    """A command starts on the other host as `origin` did here: in its folder and environment."""

    def __init__(
        self,
        node: Node,
        origin: Command,
        processes: ProcessTable,
        output: Output | None,
        log_in: LogIn,
    ) -> None:
        self._node, self._origin, self._processes = node, origin, processes
        self._output, self._log_in = output, log_in

    def open(self, call: Call, flags: int) -> int:
        theirs, ours = os.pipe()
        login = Login(self._origin, [ours], output=self._output)
        with ExitStack() as stack:
            stack.callback(os.close, theirs)
            stack.callback(login.close)
            number = call.give(theirs, bool(flags & os.O_CLOEXEC))
            try:
                self._start(call.tid, login)
            except (InputError, getopt.GetoptError) as error:
                login.answer(FAILED, f"ssh: {error}")
            return number

    def _start(self, tid: int, login: Login) -> None:
        line = Path(f"/proc/{tid}/cmdline").read_bytes()
        options, rest = getopt.getopt(os.fsdecode(line).split("\0")[2:-1], _OPTIONS)
        more, words = getopt.getopt(rest[1:], _OPTIONS)
        given = {name for name, _ in options + more}
        if "-V" in given:
            login.answer(0, "rdmalab's ssh, which reaches the hosts of this run")
            return
        if refused := given.intersection(_BEYOND_THE_RUN.split()):
            raise InputError(f"rdmalab's ssh only runs commands, and has no {min(refused)}")
        if not rest:
            raise InputError("usage: ssh HOST COMMAND...")
        host, origin = self._host(rest[0].rpartition("@")[2]), self._origin
        argv = ("/bin/sh", "-c", " ".join(words)) if words else ("/bin/sh",)
        standard = [
            os.open(os.devnull, os.O_RDONLY) if given & {"-n", "-f"} else self._borrow(tid, 0),
            self._borrow(tid, 1),
            self._borrow(tid, 2),
            os.dup(login.descriptors[0]),
        ]
        remote = Login(Command(argv, origin.env, origin.cwd), standard, "-f" in given, self._output)
        try:
            self._log_in(host, remote)
        except InputError:
            remote.close()
            raise
        if remote.detached:
            login.answer(0)

    def _host(self, name: str) -> str:
        node = self._node
        names = {host.lower(): host for host in (node.name, *node.peers)}
        if name in ("localhost", "127.0.0.1"):
            return node.name
        if found := node.port.directory.by_address.get(name):
            name = found.host
        if name.lower() not in names:
            why = unknown("host", name, list(names.values()))
            raise InputError(f"{why}. rdmalab's ssh reaches only the hosts of this run")
        return names[name.lower()]

    def _borrow(self, tid: int, number: int) -> int:
        with suppress(OSError):
            return self._processes.borrow(tid, number)
        with suppress(OSError):  # where borrowing is forbidden, as in Docker
            mode = procfs.descriptor_flags(tid, number) & os.O_ACCMODE
            flags = mode | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK
            os.set_blocking(opened := os.open(f"/proc/{tid}/fd/{number}", flags), True)
            return opened
        return os.open(os.devnull, os.O_RDWR)  # it has closed that one

    def execve(self, call: Call) -> None:
        """A launcher may put /usr/bin at the front of PATH, or name /usr/bin/ssh."""
        with suppress(MemoryFault):
            path = call.path(0)
            if is_machines_ssh(os.fsdecode(path)):
                call.substitute(0, os.fsencode(SSH) + b"\0")
                return
        call.proceed()
