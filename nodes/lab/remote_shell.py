"""Carries an ssh to the host that it names, which may be in another process."""

import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import trio

from nodes.base.errors import InputError
from nodes.kernel.command import Command
from nodes.link.directory import Directory

if TYPE_CHECKING:
    from nodes.kernel.hosts.ssh import Login

_LONGEST, _DESCRIPTORS, _PATIENCE = 1 << 20, 4, 5.0


class RemoteShells:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self.hosts: dict[str, Callable[[Login], None]] = {}
        """Those of this process that are up, each with what starts a command there."""
        self.folder: Path | None = None
        """Private to the run. It holds a socket for each host that is a process of its own."""

    def _socket_path(self, host: str) -> str:
        return f"{self.folder}/{self._directory.by_name[host].lid}"

    def log_in(self, host: str, login: "Login") -> None:
        down = InputError(f"connect to host {host}: it is down")
        if host in self.hosts:
            self.hosts[host](login)
            return
        if not self.folder:
            raise down
        command = login.command
        request = list(map(os.fsencode, command.argv)), command.env, command.cwd, login.detached
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(_PATIENCE)
            try:
                sender.connect(self._socket_path(host))
                socket.send_fds(
                    sender, [msgspec.msgpack.encode(request, enc_hook=str)], login.descriptors
                )
            except (ConnectionError, FileNotFoundError):
                raise down from None
            except OSError as error:
                raise InputError(f"connect to host {host}: {error}") from None
        login.close()

    def listen(self, host: str, folder: Path) -> socket.socket:
        self.folder = folder
        Path(path := self._socket_path(host)).unlink(missing_ok=True)  # from its last life
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        listener.bind(path)
        return listener

    async def serve(self, host: str, listener: socket.socket) -> None:
        while True:
            await trio.lowlevel.wait_readable(listener)
            from nodes.kernel.hosts.ssh import FAILED, Login  # slow to import

            data, descriptors, _, _ = socket.recv_fds(listener, _LONGEST, _DESCRIPTORS)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            argv, env, cwd, detached = msgspec.msgpack.decode(data)
            command = Command(tuple(map(os.fsdecode, argv)), env, Path(cwd) if cwd else None)
            login = Login(command, descriptors, detached)
            if host in self.hosts:
                self.hosts[host](login)
            else:
                login.answer(FAILED, f"ssh: connect to host {host}: it is down")
                login.close()
