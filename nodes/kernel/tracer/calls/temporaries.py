"""Names that a program makes of its process ID, in places that all runs share.

Every run has the same IDs. So on the machine such a name gets a tag of the run's, which keeps it
from the files of a run beside this one, and from those that an earlier run has left.
"""

import os
import re
import socket
from pathlib import Path

from nodes.kernel import sockaddr
from nodes.kernel.linux import stand_ins
from nodes.kernel.linux.syscalls import signed
from nodes.kernel.syscalls.files import AT_FDCWD, absolute
from nodes.kernel.tracer.calls.identity import Identities
from nodes.kernel.tracer.tracee import TracedCall
from nodes.verbs.memory import MemoryFault

PLACES = {name: places for name, (_, places) in stand_ins.CALLS.items()}
PLACES |= dict.fromkeys(("access", "execve", "statfs"), (0,))
PLACES |= dict.fromkeys(("faccessat", "faccessat2", "inotify_add_watch"), (1,))
"""The calls that name files, and which arguments are paths."""

_TMPDIR = os.fsencode(os.environ.get("TMPDIR") or "/tmp").rstrip(b"/") + b"/"
_SHARED = _TMPDIR, b"/tmp/", b"/var/tmp/", b"/dev/shm/", b"/run/"
_ID = re.compile(rb"(?<!\d)5\d{6}(?![\d~])")
_LONGEST_ADDRESS = 110  # of a Unix socket


class Temporaries:
    def __init__(self, ids: Identities, cwd: Path | None) -> None:
        own = os.fsencode(os.path.realpath(cwd or ".")) + b"/"
        self._ids = ids
        self._own = () if own == b"/" or own in _SHARED else (own,)

    def _tagged(self, name: bytes) -> bytes:
        def tag(found: re.Match[bytes]) -> bytes:
            is_id = self._ids.real(int(found[0])) != int(found[0])
            return found[0] + self._ids.tag if is_id else found[0]

        return _ID.sub(tag, name)

    def _real(self, tid: int, folder: int, path: bytes) -> bytes:
        """What the command writes in its working folder is the user's, and keeps its name."""
        whole = absolute(tid, folder, path)
        is_shared = whole.startswith(_SHARED) and not whole.startswith(self._own)
        return self._tagged(path) if is_shared and not os.path.lexists(whole) else path

    def in_paths(self, call: TracedCall) -> None:
        changed = {}
        for place in PLACES[call.name]:
            try:
                path = call.path(place)
            except MemoryFault:
                continue
            if _ID.search(path):
                has_folder = place and call.name.endswith(("at", "at2", "statx"))
                folder = signed(call.args[place - 1]) if has_folder else AT_FDCWD
                if (real := self._real(call.tid, folder, path)) != path:
                    changed[place] = real + b"\0"
        if changed:
            call.redirect(changed)
        call.proceed()

    def in_address(self, call: TracedCall) -> None:
        """For bind and connect."""
        given = call.read(call.args[1], min(call.args[2] & 0xFFFF, _LONGEST_ADDRESS))
        family, name, real = given[:2], given[2:], b""
        if sockaddr.family_of(given) == socket.AF_UNIX and name[:1] == b"\0":
            real = self._tagged(name)
        elif sockaddr.family_of(given) == socket.AF_UNIX:
            real = self._real(call.tid, AT_FDCWD, name := name.partition(b"\0")[0])
        if real and real != name and len(family + real) < _LONGEST_ADDRESS:
            call.change(2, len(family + real))
            call.redirect({1: family + real})
        call.proceed()
