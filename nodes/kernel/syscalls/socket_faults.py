"""Delays and resets of the programs' own TCP."""

import errno
import os
import socket
import weakref
from collections import deque
from contextlib import suppress

from nodes.base.timers import SECOND, US, Callback
from nodes.host.node import Node
from nodes.host.races import Races, Wrote
from nodes.kernel.call import Call
from nodes.kernel.linux.syscalls import signed, syscall
from nodes.kernel.scheduler import Scheduler
from nodes.kernel.syscalls.sockets import Sockets, pieces

_FIRST_RETRY = 100 * US  # if the receiver has no room
_LARGEST_WRITE = 1 << 26


class _Late:
    """What a socket has yet to send, in order. Our copy holds back its close too."""

    def __init__(self, scheduler: Scheduler, descriptor: int, delay: int, done: Callback) -> None:
        self._socket, self._done = socket.socket(fileno=descriptor), done
        self.drop = weakref.finalize(self, self._socket.close)
        self._scheduler, self._retry = scheduler, _FIRST_RETRY
        self.queue: deque[bytes | int] = deque()  # a number is the argument of a shutdown
        self.timer = scheduler.env.later(delay, "a late write to a socket", self._send)

    def _send(self) -> None:
        try:
            while self.queue:
                if isinstance(data := self.queue[0], int):
                    self._socket.shutdown(data)
                elif rest := data[self._socket.send(data, socket.MSG_DONTWAIT) :]:
                    self.queue[0] = rest
                    continue
                self.queue.popleft()
        except BlockingIOError:
            self.timer.start(self._retry)
            self._retry = min(2 * self._retry, SECOND)
        except OSError:
            self.queue.clear()
        if not self.queue:
            self.drop()
            self._done()
        self._scheduler.notify_runnable()


class SocketFaults:
    def __init__(self, node: Node, scheduler: Scheduler, sockets: Sockets) -> None:
        self._node, self._scheduler, self._sockets = node, scheduler, sockets
        self._races = node.part(Races)
        self._late: dict[int, _Late] = {}  # by inode

    def write(self, call: Call) -> None:
        if not (self._races.on_write or self._late):
            call.proceed()
            return
        with self._sockets.borrowed(call) as borrowed:
            taken = borrowed is not None and self._harm(call, borrowed)
        if not self._scheduler.processes.can_borrow:
            self._scheduler.obstacles.no_borrowing(call.tid)
        if not taken:
            call.proceed()

    def _peer(self, borrowed: socket.socket) -> str | None:
        """Programs in virtual time see another block than the kernel, but the same last part."""
        own, peer = (
            end[0].rpartition(".") for end in (borrowed.getsockname(), borrowed.getpeername())
        )
        if peer[0] != own[0] or peer[2] == own[2]:
            return self._node.name
        host = self._node.port.directory.by_address.get(
            f"{self._node.address.rpartition('.')[0]}.{peer[2]}"
        )
        return host.host if host else None

    def _harm(self, call: Call, borrowed: socket.socket) -> bool:
        """Returns whether it has answered the call."""
        inode, env = os.fstat(borrowed.fileno()).st_ino, self._node.env
        late, harm = self._late.get(inode), None
        if borrowed.type == socket.SOCK_STREAM and call.name != "shutdown":
            with suppress(OSError):  # it is not connected
                writer = self._scheduler.processes.thread(call.tid).process
                harm = self._races.wrote(Wrote(self._peer(borrowed), writer.is_launcher))
        if harm and harm.delay is None:
            env.log("fault", "reset-socket", why=harm.why)
            syscall("connect", borrowed.fileno(), bytes(16), 16)  # AF_UNSPEC, which sends an RST
            return False
        if harm and harm.delay is not None:
            env.log("fault", "delay-socket", by_ns=harm.delay, why=harm.why)
            if late:
                late.timer.start(max(harm.delay, late.timer.deadline - env.now()))
            else:
                copy = os.dup(borrowed.fileno())
                late = _Late(self._scheduler, copy, harm.delay, lambda: self._late.pop(inode))
                self._late[inode] = late
        if not late:
            return False
        if call.name == "shutdown":
            late.queue.append(signed(call.args[1]))
            call.answer()
            return True
        if any(isinstance(how, int) and how != socket.SHUT_RD for how in late.queue):
            raise OSError(errno.EPIPE, "the socket has been shut down")
        parts = (call.read(start, min(length, _LARGEST_WRITE)) for start, length in pieces(call))
        late.queue.append(data := b"".join(parts))
        call.answer(len(data))
        return True

    def close(self) -> None:
        """Linux still sends what a program wrote before its end, unless the host is down."""
        if not self._node.port.powered:
            for late in self._late.values():
                late.drop()
