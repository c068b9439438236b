"""A Linux UDP socket, with batches where the kernel has UDP_SEGMENT and UDP_GRO."""

import errno
import os
import select
import socket
import sys
import time
from contextlib import suppress
from ipaddress import ip_address

from nodes.base.env import Env
from nodes.base.errors import InputError
from nodes.base.path import Path
from nodes.base.timers import NEVER, SECOND
from nodes.link.directory import Directory
from nodes.link.liveness import CALL
from nodes.link.media import Medium, ancillary, kernel_tables
from wire.codec.inet import PLAIN, TTL, VXLAN_PORT, Envelope
from wire.ib.mtu import largest_mtu

# From Linux's headers; Python's socket module lacks them.
_UDP_NO_CHECK6_RX, _IP_MTU, _IPV6_MTU = 102, 14, 24
_SO_MEMINFO, _MEMINFO_DROPS = 55, 8

_PACKET_COST = 8704  # what the kernel charges the receive buffer for a lone 4 KiB packet
_ROCE_HEADERS = 96  # IPv6, UDP, BTH, RETH, ImmDt and ICRC, rounded up
_VXLAN_HEADERS = 50  # IPv4, UDP, VXLAN and the inner Ethernet
_STREAM = 4  # batches in a row, after which one ACK may as well wait for more
_NAP = 0.5e-6  # seconds for each packet of the window: time for about a tenth of it to come
_LINGER = 200e-6
_PROBE_INTERVAL = SECOND  # the kernel repeats its ARP request as often
_DONTWAIT = int(getattr(socket, "MSG_DONTWAIT", 0))


def require_linux() -> None:
    if not sys.platform.startswith("linux"):
        raise InputError("real UDP needs Linux; use --virtual, which runs anywhere")


class UdpMedium(Medium):
    overflows = True

    def __init__(
        self, env: Env, directory: Directory, address: str, port: int, batch: bool, buffer: int
    ) -> None:
        require_linux()
        self._env = env
        self._address = address
        self._port = port
        self._ipv6 = ":" in address
        self._socket = ancillary.open_socket(self._ipv6)
        try:
            self._socket.bind((address, port))
        except OSError as error:
            self._socket.close()
            hint = {
                errno.EADDRINUSE: "; another node, or the kernel's own RDMA or VXLAN, has it",
                errno.EADDRNOTAVAIL: "; no interface of this machine has that address",
            }.get(error.errno or 0, "")
            message = f"cannot bind UDP port {port} on {address}: {error.strerror}{hint}"
            raise InputError(message) from None
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
        granted = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
        self.window = max(granted * 3 // 4 // _PACKET_COST, 1)
        # A sniffer shows a batch as one giant datagram, so only our own nodes are sent them.
        self._batch_peers = (
            directory.own if batch and self._can(ancillary.UDP_SEGMENT, 0) else set()
        )
        if batch and directory.closed:
            self._can(ancillary.UDP_GRO, 1)
        if self._ipv6:
            self._can(_UDP_NO_CHECK6_RX, 1)  # RoCEv2 leaves the UDP checksum out
        self._senders = {None: self._socket, port: self._socket}  # by source port
        self._taken: set[int] = set()  # source ports that other programs have
        self._most_descriptors = os.sysconf("SC_OPEN_MAX") // 2  # the rest are the program's
        self._view = memoryview(bytearray(1 << 16))
        self._probed: dict[str, int] = {}
        self._streak = 0  # batches since the socket last stayed empty
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        self._poll = poller.poll

    def _can(self, option: int, value: int) -> bool:
        with suppress(OSError):
            self._socket.setsockopt(socket.IPPROTO_UDP, option, value)
            return True
        return False

    def batches_to(self, address: str) -> bool:
        return address in self._batch_peers

    def _route_mtu(self, address: str) -> int | None:
        """Asks the routing table. Connecting a UDP socket sends nothing."""
        option = (socket.IPPROTO_IPV6, _IPV6_MTU) if self._ipv6 else (socket.IPPROTO_IP, _IP_MTU)
        with ancillary.open_socket(self._ipv6) as probe, suppress(OSError):
            probe.bind((self._address, 0))
            probe.connect((address, self._port))
            return probe.getsockopt(*option)
        return None

    def reaches(self, address: str) -> bool:
        return address in self._batch_peers or self._route_mtu(address) is not None

    def has_node(self, address: str) -> bool:
        return kernel_tables.is_bound(address, self._port)

    def finds_neighbour(self, address: str) -> bool:
        """True also for a peer that needs no entry of its own: on loopback, or beyond a router."""
        if self._ipv6 or ip_address(address).is_loopback:
            return True
        entries = kernel_tables.arp_entries(address)
        if any(entries):
            return True
        if not entries or self._env.now() - self._probed.get(address, -NEVER) >= _PROBE_INTERVAL:
            self._probe(address)
            entries = kernel_tables.arp_entries(address)
        return not entries or any(entries)

    def _probe(self, address: str) -> None:
        """Only a packet makes the kernel ask. This one passes no router."""
        self._probed[address] = self._env.now()
        with suppress(OSError):
            self._socket.sendto(CALL, socket.MSG_DONTROUTE, (address, self._port))

    def show_envelopes(self) -> None:
        ancillary.show_envelopes(self._socket)  # which costs each receive a microsecond

    def stamp(self, path: Path, header: bytes) -> Path:
        """Only RoCE chooses a source port. If this machine has none to give, ours must do."""
        sport = path.envelope.sport
        if sport in self._senders or self._bind(sport):
            return path
        return path.with_envelope(sport=self._port)

    def _bind(self, sport: int | None) -> socket.socket | None:
        """A socket has one source port, so each flow needs its own."""
        if not sport or sport in self._taken:
            return None
        try:
            sender = ancillary.open_socket(self._ipv6)
        except OSError:
            return None  # out of descriptors, which may pass
        try:
            sender.bind((self._address, sport))
        except OSError:
            sender.close()
            self._taken.add(sport)
            return None
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 0)  # nothing reads it
        if sender.fileno() > self._most_descriptors:
            flows = (port for port, other in self._senders.items() if other is not self._socket)
            if oldest := next(flows, None):
                self._senders.pop(oldest).close()
        self._senders[sport] = sender
        return sender

    def transmit(self, address: str, batch: bytes, stride: int, envelope: Envelope) -> None:
        hop_limit, traffic_class, label, sport = envelope
        # A delayed packet may have lost its socket since it was stamped.
        sender = self._senders.get(sport) or self._bind(sport) or self._socket
        # InfiniBand's envelope is in its GRH, and must not end the datagram's way.
        shows_label = label and self._ipv6
        plain = sport is None or (hop_limit == TTL and not (traffic_class or shows_label))
        stride = stride if len(batch) > stride else 0
        try:
            if plain and not stride:
                sender.sendto(batch, (address, self._port))
            else:
                messages = ancillary.write(self._ipv6, PLAIN if plain else envelope, stride)
                sender.sendmsg((batch,), messages, 0, (address, self._port))
        except OSError as error:
            if error.errno == errno.EMSGSIZE:
                raise self._too_long(address, stride or len(batch)) from None
            self._env.drop("link", "send_error", f"sending to {address}: {error.strerror}")

    def _too_long(self, address: str, size: int) -> InputError:
        link = self._route_mtu(address) or 0
        if self._port == VXLAN_PORT:
            fits = f"iwarp.mtu={link - _VXLAN_HEADERS - (20 if self._ipv6 else 0)}"
        else:
            fits = f"mtu={largest_mtu(link - _ROCE_HEADERS)}"
        return InputError(
            f"a {size}-byte datagram does not fit the link to {address}, whose MTU is {link}; "
            f"the setting {fits} does"
        )

    def fileno(self) -> int:
        return self._socket.fileno()

    def drain(self) -> None:
        view, deliver, read = self._view, self._deliver, ancillary.read
        # Acknowledge after a quarter of the window, so that the sender never runs dry.
        budget = self.window // 4 + 1
        while budget > 0:
            try:
                size, messages, _, source = self._socket.recvmsg_into(
                    (view,), ancillary.ROOM, _DONTWAIT
                )
            except BlockingIOError:
                if self._streak >= _STREAM and self._nap():
                    continue
                break
            envelope, stride = read(source[1], *messages)
            if stride:
                self._streak += 1
                deliver(source[0], envelope, view[:size], stride)
                budget -= size // stride
                continue
            deliver(source[0], envelope, view[:size], size)
            budget -= 1
            if self._streak < _STREAM and not self._poll(0):  # cheaper than a receive that fails
                break
        self._end_of_burst()

    def _nap(self) -> bool:
        """Lets a stream pile up. The sender need not wake us, and spinning would slow it too."""
        time.sleep(self.window * _NAP)
        if not self._poll(0):
            self._streak = 0
        return self._streak > 0

    def linger(self) -> bool:
        deadline = time.monotonic() + _LINGER
        while not self._poll(0):
            if time.monotonic() > deadline:
                return False
            os.sched_yield()
        return True

    def kernel_drops(self) -> int:
        """Datagrams lost to a full receive buffer. A batch counts as one."""
        with suppress(OSError, IndexError):
            info = self._socket.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, 64)
            return memoryview(info).cast("I")[_MEMINFO_DROPS]
        return 0

    def close(self) -> None:
        for sender in self._senders.values():
            sender.close()
