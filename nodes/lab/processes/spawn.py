"""Starts node processes, each in a session of its own, so that Ctrl-C reaches only the launcher.

The one whose command has the `terminal` stays in ours.
"""

import os
import signal
import socket
import subprocess
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

import nodes
from nodes.base.descendants import Descendants
from nodes.lab.processes import child
from nodes.lab.processes.stack_dump import StackDump

# -P keeps a nodes.py in the user's directory from hiding this package.
_BOOTSTRAP = (
    "import sys; sys.path.append(sys.argv[2]); "
    "from nodes.lab.processes.child import main; main(int(sys.argv[1]), int(sys.argv[3]))"
)


class Forked:
    """As much of Popen as the launcher uses."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        return self.wait(os.WNOHANG)

    def kill(self) -> None:
        if self.returncode is None:  # so the number is still this process's
            os.kill(self.pid, signal.SIGKILL)

    def wait(self, options: int = 0) -> int | None:
        if self.returncode is None:
            ended, status = os.waitpid(self.pid, options)
            self.returncode = os.waitstatus_to_exitcode(status) if ended else None
        return self.returncode


class Started(NamedTuple):
    """A process that waits to be told which node it is."""

    process: "subprocess.Popen[bytes] | Forked"
    connection: socket.socket
    stack_dump: StackDump
    descendants: Descendants


def _started(
    process: "subprocess.Popen[bytes] | Forked", connection: socket.socket, stack_dump: StackDump
) -> Started:
    descendants = Descendants()
    descendants.add(process.pid)
    return Started(process, connection, stack_dump, descendants)


def spawn(terminal: bool = False) -> Started:
    """A new interpreter, which is safe from anywhere but has to import everything again."""
    ours, theirs = socket.socketpair()
    stack_dump = StackDump()
    stack = stack_dump.descriptor
    with theirs:
        root = str(Path(nodes.__path__[0]).parent)
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP, str(theirs.fileno()), root, str(stack)],
            pass_fds=[theirs.fileno(), stack],
            stdin=None if terminal else subprocess.DEVNULL,
            start_new_session=not terminal,
        )
    return _started(process, ours, stack_dump)


def fork(terminals: list[bool]) -> list[Started]:
    """Copies of this process, which must have one thread and must not be running trio."""
    child.flush_output()
    forked: list[Started] = []
    for terminal in terminals:
        ours, theirs = socket.socketpair()
        stack_dump = StackDump()
        if (pid := os.fork()) == 0:
            launchers = [ours, *(other.connection for other in forked)]
            _become_node(theirs, stack_dump.descriptor, launchers, terminal)
        theirs.close()
        forked.append(_started(Forked(pid), ours, stack_dump))
    return forked


def _become_node(
    connection: socket.socket, stack: int, launchers: list[socket.socket], terminal: bool
) -> None:
    try:
        if not terminal:
            os.setsid()
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for end in launchers:
            end.close()
        child.main(connection.detach(), stack)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # never back into the launcher's code


def describe_exit(status: int | None) -> str:
    if status is None:
        return "closed its channel to the launcher"
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
