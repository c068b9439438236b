"""Cables that end in the kernel: a pair of Unix datagram sockets, or a TAP device."""

import errno
import os
import socket
import stat
import struct
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress

from nodes.base.env import Env
from nodes.base.errors import InputError, on_os_error
from nodes.base.timers import US, Callback
from nodes.link.media.cable import Plug, Receive
from nodes.link.media.udp import require_linux

_RETRY = 200 * US
_MOST_QUEUED = 4096
_LONGEST_PATH = 107
_TUNSETIFF, _IFF_TAP, _IFF_NO_PI = 0x400454CA, 0x0002, 0x1000


def parse_frames(text: str) -> Plug:
    """`unix:OUR_PATH,THEIR_PATH` or `tap:NAME`."""
    kind, _, rest = text.strip().partition(":")
    names = [os.path.expanduser(name.strip()) for name in rest.split(",")]
    if kind.lower() == "unix" and len(names) == 2 and all(names):
        ours, theirs = names
        if os.path.abspath(ours) == os.path.abspath(theirs):
            raise InputError("our socket and theirs need a path each")
        for name in names:
            if len(os.fsencode(name)) > _LONGEST_PATH:
                raise InputError(f"{name} is longer than a socket's {_LONGEST_PATH} bytes")
        return lambda env, mac: UnixCable(env, ours, theirs)
    if kind.lower() == "tap" and len(names) == 1 and names[0]:
        return lambda env, mac: TapCable(env, names[0])
    raise InputError(f"expected unix:OUR_PATH,THEIR_PATH or tap:NAME, not {text!r}")


class _Device(ABC):
    """A reader that is slow, as a simulator is, makes frames queue here rather than block us."""

    window = 64
    overflows = True

    def __init__(self, env: Env, far_end: str) -> None:
        self._env = env
        self._far_end = far_end
        self._view = memoryview(bytearray(1 << 16))
        self._queue: deque[bytes] = deque()
        self._retry = env.timer("a full cable", self._write_queued)

    @abstractmethod
    def fileno(self) -> int: ...

    @abstractmethod
    def _write(self, frame: bytes) -> None: ...

    def attach(self, receive: Receive, end_of_burst: Callback) -> None:
        self._receive = receive
        self._end_of_burst = end_of_burst

    def send(self, frame: bytes) -> None:
        if len(self._queue) == _MOST_QUEUED:
            self._env.drop("link", "send_error", f"nothing reads frames from {self._far_end}")
            return
        self._queue.append(frame)
        if not self._retry.armed:
            self._write_queued()

    def _write_queued(self) -> None:
        while self._queue:
            try:
                self._write(self._queue[0])
            except BlockingIOError:
                self._retry.start(_RETRY)
                return
            except OSError as error:
                why = f"sending to {self._far_end}: {error.strerror}"
                self._env.drop("link", "send_error", why)
            self._queue.popleft()

    def drain(self) -> None:
        # Acknowledge after a quarter of the window, so that the sender never runs dry.
        for _ in range(self.window // 4):
            try:
                size = os.readv(self.fileno(), [self._view])
            except BlockingIOError:
                break
            except OSError as error:
                raise InputError(f"cannot read from {self._far_end}: {error.strerror}") from None
            self._receive(self._view[:size])
        self._end_of_burst()


class UnixCable(_Device):
    """One frame in each datagram, as QEMU's `-netdev dgram` sends them."""

    def __init__(self, env: Env, ours: str, theirs: str) -> None:
        super().__init__(env, theirs)
        self._path = os.path.abspath(ours)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        try:
            if _is_abandoned(ours):
                os.unlink(ours)
            self._socket.bind(ours)
        except OSError as error:
            self._socket.close()
            why = error.strerror
            if error.errno == errno.EADDRINUSE:
                why = "a running program or another file has that path; ours comes before theirs"
            raise InputError(f"cannot bind a socket to {ours}: {why}") from None
        self._made = os.lstat(ours)

    def fileno(self) -> int:
        return self._socket.fileno()

    def _write(self, frame: bytes) -> None:
        self._socket.sendto(frame, self._far_end)

    def close(self) -> None:
        with suppress(OSError):
            if os.path.samestat(os.lstat(self._path), self._made):
                os.unlink(self._path)
        self._socket.close()


def _is_abandoned(path: str) -> bool:
    """Whether it is a socket that a killed process left behind. Connecting sends nothing."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe, suppress(OSError):
        is_socket = stat.S_ISSOCK(os.lstat(path).st_mode)
        return is_socket and probe.connect_ex(path) == errno.ECONNREFUSED
    return False


class TapCable(_Device):
    def __init__(self, env: Env, name: str) -> None:
        require_linux()
        import fcntl

        super().__init__(env, name)
        remedy = f"root makes one with: ip tuntap add {name} mode tap user USER"
        try:
            socket.if_nametoindex(name)  # or the ioctl would make a device, if it may
        except OSError:
            raise InputError(f"there is no network device {name}; {remedy}") from None
        with on_os_error("cannot open /dev/net/tun"):
            self._descriptor = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        try:
            request = struct.pack("16sH22x", os.fsencode(name), _IFF_TAP | _IFF_NO_PI)
            fcntl.ioctl(self._descriptor, _TUNSETIFF, request)
        except OSError as error:
            os.close(self._descriptor)
            why = {
                errno.EINVAL: "it is no TAP device with one queue",
                errno.EBUSY: "another program has it open",
                errno.EPERM: f"it is another user's; {remedy}",
            }.get(error.errno or 0, error.strerror)
            raise InputError(f"cannot attach to {name}: {why}") from None

    def fileno(self) -> int:
        return self._descriptor

    def _write(self, frame: bytes) -> None:
        os.write(self._descriptor, frame)

    def close(self) -> None:
        os.close(self._descriptor)
