"""Checks each arriving packet and hands it to its QP."""

import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Final, Protocol

from nodes.base.env import Env
from nodes.base.events import DropReason
from nodes.base.path import Path
from nodes.base.timers import Callback
from nodes.ib.cm.manager import IbConnectionManager
from nodes.ib.gsi import Gsi
from nodes.ib.headers import BTH_SIZE, Incoming, headers_for
from nodes.ib.rc.service import ReliableConnection
from nodes.ib.rc.settings import Recovery
from nodes.ib.service import Adapter, Service
from nodes.ib.uc import UnreliableConnection
from nodes.ib.ud import UnreliableDatagram
from nodes.link.port import Port
from nodes.verbs.cm_interface import Resolver
from nodes.verbs.device import Device
from nodes.verbs.qp import QueuePair
from nodes.verbs.types import QpState, QpType, check_gid, check_range
from wire.ib.multicast import MULTICAST_QPN
from wire.ib.opcodes import CNP, DEFAULT_PKEY, GSI_QPN, OPCODES, SERVICE_MASK, UD
from wire.layers.transport import HEADER_SIZES

_SERVICES: dict[QpType, Callable[[Adapter, QueuePair], Service]] = {
    QpType.RC: ReliableConnection,
    QpType.UC: UnreliableConnection,
    QpType.UD: UnreliableDatagram,
}
_RECEIVING = frozenset({QpState.RTR, QpState.RTS, QpState.SQD, QpState.SQE})
_split_bth: Final = struct.Struct(f">{BTH_SIZE - 3}sBH").unpack_from  # it ends in the PSN
_MOST_FRONTS = 8192
_FULL_MEMBER = 0x8000
_CNP_RESERVED = bytes(16)
_LOGGED_CNPS = 100  # on a timed network, where there may be one for every packet


class Addressing(Resolver, Protocol):
    """Where RoCE and native InfiniBand differ, above the link."""

    gid: bytes
    lid: int
    cm_lid: int  # as CM messages give it

    def start(self, gsi: Gsi, ready: Callback) -> None: ...

    def path(self, address: str) -> Path: ...

    def path_to(self, dgid: bytes, dlid: int, sl: int, is_global: bool) -> Path: ...

    def peer_gid(self, path: Path) -> bytes: ...

    def global_route(self, sender: Path, length: int) -> bytes | None: ...


def _same_partition(a: int, b: int) -> bool:
    return a | _FULL_MEMBER == b | _FULL_MEMBER != _FULL_MEMBER and bool((a | b) & _FULL_MEMBER)


@lru_cache(maxsize=1024)
def _header_reader(stride: int, count: int) -> Callable[[memoryview, int], tuple[bytes, ...]]:
    gap = f"{stride - BTH_SIZE}x"
    return struct.Struct(gap.join([f"{BTH_SIZE}s"] * count)).unpack_from


class _Front:
    """What a BTH says before its PSN. A QP's packets have only a few, so each is read once."""

    __slots__ = ("ackreq", "dqpn", "info", "middle", "opcode", "pad", "pkey", "solicited", "start")

    def __init__(
        self, opcode: int, solicited: int, pad: int, pkey: int, dqpn: int, ackreq: int
    ) -> None:
        self.opcode, self.solicited, self.pad = opcode, solicited, pad
        self.pkey, self.dqpn, self.ackreq = pkey, dqpn, ackreq
        self.info = info = OPCODES[opcode]
        self.start = HEADER_SIZES[opcode]
        self.middle = not (info.first or info.last or pad or ackreq)  # so it may begin a run


class IbStack:
    names_peers = True

    def __init__(
        self, env: Env, port: Port, device: Device, addressing: Addressing, recovery: Recovery
    ) -> None:
        self._env = env
        self._qps = device.qps
        self._groups = device.groups.qps
        self._addressing = addressing
        self._headers = headers_for(env.codec)
        self._adapter = Adapter(env, port, self._headers, addressing.global_route, recovery)
        self._due = self._adapter.due
        self._fronts: dict[bytes, _Front] = {}
        port.scheduler.send_cnp = self._send_cnp
        self.gid, self.lid = addressing.gid, addressing.lid
        self.gsi = Gsi(self._adapter)
        self.cm = IbConnectionManager(
            env, self.gsi, port.host, addressing, addressing.gid, addressing.cm_lid, device.mtu
        )

    def start(self, ready: Callback) -> None:
        self._addressing.start(self.gsi, ready)

    def busy(self) -> bool:
        return False  # an RC request completes only once it is acknowledged

    def transport(self, qp: QueuePair) -> Service:
        return _SERVICES[qp.qp_type](self._adapter, qp)

    def path(self, address: str) -> Path:
        return self._addressing.path(address)

    def path_to(self, dgid: bytes, dlid: int = 0, sl: int = 0, is_global: bool = True) -> Path:
        check_gid(dgid)
        check_range("dlid", dlid, 0, 0xFFFF)
        check_range("sl", sl, 0, 15)
        return self._addressing.path_to(dgid, dlid, sl, is_global)

    def peer_gid(self, path: Path) -> bytes:
        return self._addressing.peer_gid(path)

    def check_manual_setup(self) -> None:
        """InfiniBand needs no connection manager."""

    def end_of_burst(self) -> None:
        if due := self._due:
            for acknowledge in due:
                acknowledge()
            due.clear()

    def receive(self, path: Path, data: memoryview, size: int, stride: int) -> None:
        offset, total = 0, len(data)
        if total <= size:
            self._receive_one(path, data, data, 0, stride)
            return
        while offset < total:
            body = data[offset : offset + size]
            offset += self._receive_one(path, body, data, offset, stride) * stride

    def _receive_one(
        self, path: Path, body: memoryview, data: memoryview, offset: int, stride: int
    ) -> int:
        """Returns how many packets it has dealt with: a run of Middles goes as one."""
        length = len(body)
        if length < BTH_SIZE:
            return self._drop("truncated", f"{length} bytes cannot hold a BTH")
        parts: tuple[bytes, int, int] = _split_bth(body)
        key, high, low = parts
        if (front := self._fronts.get(key)) is None:
            opcode, solicited, pad, pkey, dqpn, ackreq, version = self._headers.read_bth(body)
            if version:
                return self._drop("bad_version", f"transport version {version}")
            if opcode not in HEADER_SIZES:
                return self._drop("unknown_opcode", f"opcode {opcode:#x}")
            if len(self._fronts) >= _MOST_FRONTS:
                self._fronts.clear()
            front = self._fronts[key] = _Front(opcode, solicited, pad, pkey, dqpn, ackreq)
        info, start, psn = front.info, front.start, high << 16 | low
        if length < start + front.pad:
            return self._drop("truncated", f"{length} bytes cannot hold {info.name}")
        if length % 4:
            return self._drop("bad_length", f"{length} bytes are not whole words")
        payload = body[start : length - front.pad]
        packet = Incoming(path, info, psn, front.ackreq, front.solicited, body, start, payload)
        qp = self._qps.get(front.dqpn)
        if qp is None or front.opcode == CNP:
            return self._receive_other(packet, front.opcode, front.pkey, front.dqpn)
        service: Service = qp.transport  # type: ignore[assignment]
        if not self._admit(qp, service.bits, path, front.opcode, front.pkey):
            return 1
        if front.middle and body is not data and len(data) > offset + stride:
            count = self._run_length(data, offset, length, stride)
            starts = range(offset + start, offset + count * stride, stride)
            if count > 1 and service.on_middles(info.operation, psn, data, starts, length - start):
                qp.counters["rx_packets"] += count
                return count
        qp.counters["rx_packets"] += 1
        service.on_packet(packet)
        return 1

    def _drop(self, reason: DropReason, why: str) -> int:
        self._env.drop("transport", reason, why)
        return 1

    def _send_cnp(self, qpn: int) -> None:
        qp = self._qps.get(qpn)
        if qp and qp.qp_type != QpType.UD and qp.state in _RECEIVING and (path := qp.attr.ah):
            self._env.counters["tx_cnps"] += 1
            header = self._headers.cnp(CNP, qp.attr.pkey, 1, qp.attr.dest_qp_num)
            port = self._adapter.port
            port.send(port.flow(path, qpn, qp.attr.dest_qp_num), [header], [_CNP_RESERVED])

    def _receive_other(self, packet: Incoming, opcode: int, pkey: int, dqpn: int) -> int:
        if opcode == CNP:
            self._env.counters["rx_cnps"] += 1
            if qp := self._qps.get(dqpn):
                qp.counters["rx_cnps"] += 1
                self._adapter.port.scheduler.congested(dqpn)
            timed = self._adapter.port.scheduler.rate is not None
            limit = self._env.log_limit("cnp", _LOGGED_CNPS)
            if not timed or self._env.counters["rx_cnps"] <= limit:
                self._env.log("transport", "cnp", qp=dqpn, why="the peer reports congestion")
        elif dqpn == MULTICAST_QPN and packet.path.group:
            self._receive_multicast(packet, opcode, pkey)
        elif dqpn != GSI_QPN or opcode & SERVICE_MASK != UD:
            self._drop("unknown_qp", f"{packet.info.name} for QP {dqpn:#x}, which does not exist")
        elif not _same_partition(pkey, DEFAULT_PKEY):
            self._drop("bad_pkey", f"P_Key {pkey:#x} is not of the default partition")
        else:
            self.gsi.on_packet(packet)
        return 1

    def _receive_multicast(self, packet: Incoming, opcode: int, pkey: int) -> None:
        members = list(self._groups.get(packet.path.group, ()))
        if not members:
            self._env.counters["rx_not_for_us"] += 1
        for qp in members:
            service: Service = qp.transport  # type: ignore[assignment]
            if self._admit(qp, service.bits, packet.path, opcode, pkey):
                qp.counters["rx_packets"] += 1
                service.on_packet(packet)

    def _admit(self, qp: QueuePair, bits: int, path: Path, opcode: int, pkey: int) -> bool:
        attr = qp.attr
        if opcode & SERVICE_MASK != bits:
            qp.drop("wrong_service", f"{OPCODES[opcode].name} for a {qp.qp_type.name} QP")
        elif qp.state not in _RECEIVING:
            qp.drop("wrong_state", f"{OPCODES[opcode].name} for a QP in {qp.state.name}")
        elif not (pkey == attr.pkey == DEFAULT_PKEY or _same_partition(pkey, attr.pkey)):
            qp.drop("bad_pkey", f"P_Key {pkey:#x} does not match the QP's {attr.pkey:#x}")
        elif (ah := attr.ah) and path.address != ah.address and bits != UD:
            qp.drop("wrong_source", f"it came from {path.address}, not from {ah.address}")
        else:
            return True
        return False

    def _run_length(self, data: memoryview, offset: int, size: int, stride: int) -> int:
        """How many whole packets from `offset` on differ in nothing but a rising PSN."""
        count = (len(data) - offset - size) // stride + 1
        if count < 2:
            return 1
        found = list(_header_reader(stride, count)(data, offset))
        expected = self._headers.count_up(found[0], count)
        if found[-1] != expected[-1]:  # commonly the message's Last
            del found[-1], expected[-1]
        return len(found) if found == expected else 1
