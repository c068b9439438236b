"""Nothing that an added process starts is left, however it hides and however its owner ends."""

import os
import select
import subprocess
import sys

from nodes.base.descendants import Descendants
from nodes.kernel.linux.syscalls import syscall
from tests.support.tools import ROOT

# An orphan, in a session of its own, with no environment.
DAEMON = ["sh", "-c", "setsid env -i sh -c 'echo $$; exec sleep 60' &"]
OWNER = f"""
import os, subprocess, sys, time
from nodes.base.descendants import Descendants
sys.stdin.readline()
subprocess.run({DAEMON!r}, preexec_fn=Descendants().add)
if os.fork() == 0:
    sys.stdin.read()
else:
    time.sleep(60)
"""


def watch(process):
    return os.fdopen(syscall("pidfd_open", int(process.stdout.readline()), 0))


def ends_within(seconds, watched):
    return bool(select.select([watched], [], [], seconds)[0])


def test_closing_ends_a_daemon_and_spares_everything_else():
    def daemon(descendants):
        with subprocess.Popen(DAEMON, stdout=subprocess.PIPE, preexec_fn=descendants.add) as shell:
            return watch(shell)

    with Descendants() as one, Descendants() as other, daemon(one) as a, daemon(other) as b:
        assert not ends_within(0, a)
        one.close()
        assert ends_within(0, a) and not ends_within(0, b)


def test_an_owner_that_is_killed_takes_its_descendants_along():
    """It is killed first by itself, while a fork of it lives, and then as another's descendant."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    for nested in (False, True):
        command = [sys.executable, "-c", OWNER]
        with subprocess.Popen(command, cwd=ROOT, **pipes) as owner, Descendants() as outer:
            outer.add(owner.pid)
            owner.stdin.write(b"\n")
            with watch(owner) as daemon:
                assert not ends_within(0, daemon)
                outer.close() if nested else owner.kill()
                assert ends_within(20, daemon)
