"""Native InfiniBand's addressing: the administrator turns an IP address into a GID, then a path."""

import errno
from functools import partial
from ipaddress import ip_address
from typing import Any

from msgspec.structs import replace

from nodes.base.path import Path
from nodes.base.timers import Callback
from nodes.ib.gsi import Gsi
from nodes.ib.sa.administrator import SubnetAdministrator
from nodes.ib.sa.client import SaClient
from nodes.ib.sa.memberships import Memberships
from nodes.ib.sa.settings import IbSettings
from nodes.link.framing.infiniband import global_route_header
from nodes.link.port import Port
from nodes.verbs.cm_interface import Joined, Resolved, Route
from nodes.verbs.types import address_of, invalid
from wire.codec.inet import packed
from wire.ib.mtu import MTUS, mtu_code, mtu_within
from wire.ib.multicast import MULTICAST_LIDS, mgid_of
from wire.layers.cm import PortSpace
from wire.layers.mad import CLASS_SA, MAD, METHOD_RESPONSE
from wire.layers.sa import (
    ATS_NAME,
    ATS_SERVICE_ID,
    SA_CLASS_VERSION,
    Method,
    Notice,
    PathComponent,
    PathRecord,
    Selector,
    ServiceComponent,
    ServiceRecord,
    Status,
    port_gid,
    response_to,
    sa_mad,
)

SA_NODE = "sa"

_REGISTRATION_TRIES = 4
_NOWHERE = "192.0.2.0"  # reserved for documentation, so no node has it
_LOOKUP = ServiceComponent.ID | ServiceComponent.NAME | ServiceComponent.DATA8
_REGISTRATION = _LOOKUP | ServiceComponent.GID | ServiceComponent.PKEY | ServiceComponent.LEASE
_PATH = (
    PathComponent.DGID
    | PathComponent.SGID
    | PathComponent.REVERSIBLE
    | PathComponent.NUMB_PATH
    | PathComponent.PKEY
)


def _ats_record(address: str, gid: bytes = bytes(16)) -> ServiceRecord:
    data = packed(address).rjust(16, b"\0")
    return ServiceRecord(service_id=ATS_SERVICE_ID, gid=gid, service_name=ATS_NAME, data8=data)


class IbAddressing:
    def __init__(self, port: Port, mtu: int, settings: IbSettings) -> None:
        self.gid, self.lid = port_gid(port.host.guid), port.host.lid
        self.cm_lid = self.lid
        self._port, self._env = port, port.env
        self._host = port.host
        self._directory = port.directory
        self._mtu = mtu
        self._settings = settings
        self._sa = self._directory.by_name[SA_NODE]
        self._administrator: SubnetAdministrator | None = None
        self._registering = False

    def start(self, gsi: Gsi, ready: Callback) -> None:
        """Is ready once registered, or once it has given up: the administrator can still ask."""
        self._gsi = gsi
        send = partial(gsi.send, Path(self._sa.underlay, self._sa.lid))
        self.client = SaClient(self._env, send, self._settings.sa_timeout)
        self._memberships = Memberships(self._env, self.client, self.gid, self._settings.sl)
        gsi.agents[CLASS_SA, SA_CLASS_VERSION] = self._on_mad
        if self._host != self._sa:
            self._register(ready)
            return
        lifetime = self._settings.packet_lifetime
        self._administrator = SubnetAdministrator(self._port, gsi.send, self._mtu, lifetime)
        self._administrator.set_service(_ats_record(self._host.address, self.gid), _REGISTRATION)
        ready()

    def _register(self, then: Callback = lambda: None) -> None:
        def answered(mad: MAD | None) -> None:
            self._registering = False
            if mad and mad.status == Status.OK:
                self._env.log("sa", "sa_registered", address=self._host.address, lid=self.lid)
            then()

        self._registering = True
        record = _ats_record(self._host.address, self.gid)
        timeout = _REGISTRATION_TRIES * self._settings.sa_timeout
        self.client.request(Method.SET, record, _REGISTRATION, timeout, answered)

    def _on_mad(self, path: Path, mad: MAD) -> None:
        from_sa = path.address == self._sa.underlay
        if mad.method == response_to(Method.REPORT) and self._administrator:
            return  # the administrator never repeats a report, so it needs no answer
        if mad.method & METHOD_RESPONSE and from_sa:
            self.client.on_response(mad)
        elif not mad.method & METHOD_RESPONSE and self._administrator:
            self._administrator.on_request(path, mad)
        elif (mad.method, mad.attr_id) == (Method.REPORT, Notice.attr_id) and from_sa:
            notice = mad[Notice]
            reply = sa_mad(response_to(mad.method), mad.tid, mad.attr_id, notice.self_build())
            self._gsi.send(path, reply)
            if notice.gid == self.gid and not self._registering:
                self._register()
        else:
            self._env.drop("sa", "stray_sa", "an SA MAD that is not from or for the administrator")

    def _path(self, address: str, lid: int, gid: bytes, sl: int) -> Path:
        return Path(address, lid, gid if self._settings.grh else b"", sl)

    def path(self, address: str) -> Path:
        """For an address handle made by hand, as if the LID had been passed out of band."""
        if host := self._directory.by_address.get(address):
            return self._path(host.underlay, host.lid, port_gid(host.guid), self._settings.sl)
        return Path(address)

    def path_to(self, dgid: bytes, dlid: int, sl: int, is_global: bool) -> Path:
        if is_global and dlid in MULTICAST_LIDS and dgid[0] == 0xFF:
            return Path(str(address_of(dgid)), dlid, dgid, sl)
        host = self._directory.by_lid.get(dlid)
        return Path(host.underlay if host else _NOWHERE, dlid, dgid if is_global else b"", sl)

    def peer_gid(self, path: Path) -> bytes:
        return path.gid

    def global_route(self, sender: Path, length: int) -> bytes | None:
        dgid = packed(sender.group) if sender.group else self.gid
        return (
            global_route_header(sender.gid, dgid, length, sender.envelope) if sender.gid else None
        )

    def resolve_addr(self, address: str, timeout_ns: int, done: Resolved) -> None:
        def answered(mad: MAD | None) -> None:
            if mad is None or mad.status:
                done(-errno.ENETUNREACH if mad else -errno.ETIMEDOUT, None)
            else:
                done(0, Route(address=address, gid=mad[ServiceRecord].gid))

        if (group := ip_address(address)).is_multicast:
            self._env.soon(partial(done, 0, Route(address=address, gid=mgid_of(group))))
        else:
            self.client.request(Method.GET, _ats_record(address), _LOOKUP, timeout_ns, answered)

    def join(self, group: str, port_space: PortSpace, send_only: bool, done: Joined) -> Callback:
        address = ip_address(group)
        if not (address.is_multicast or address.is_unspecified):
            raise invalid(f"{group} is not a multicast address, nor 0.0.0.0 for a new group")
        return self._memberships.join(
            mgid_of(address, port_space != PortSpace.UDP), send_only, done
        )

    def resolve_route(self, route: Route, timeout_ns: int, done: Resolved) -> None:
        def answered(mad: MAD | None) -> None:
            if mad is None or mad.status:
                done(-errno.EINVAL if mad else -errno.ETIMEDOUT, None)
                return
            record = mad[PathRecord]
            host, mtu = self._directory.by_lid.get(record.dlid), mtu_within(record.mtu, self._mtu)
            if host is None or mtu is None:
                done(-errno.EINVAL, None)
                return
            path = self._path(host.underlay, record.dlid, record.dgid, record.sl)
            path = path.with_envelope(traffic_class=record.tclass, flow_label=record.flow_label)
            lifetime = min(record.packet_lifetime, 31)
            done(
                0,
                replace(
                    route, path=path, mtu=mtu, packet_lifetime=lifetime, traffic_class=record.tclass
                ),
            )

        comp_mask = _PATH
        fields: dict[str, Any] = {"dgid": route.gid, "sgid": self.gid}
        if self._settings.sl:
            comp_mask |= PathComponent.SL
            fields.update(sl=self._settings.sl)
        if route.traffic_class:
            comp_mask |= PathComponent.QOS_CLASS
            fields.update(qos_class=route.traffic_class)
        if self._mtu < max(MTUS):
            comp_mask |= PathComponent.MTU_SELECTOR | PathComponent.MTU
            fields.update(mtu_selector=Selector.LESS_THAN, mtu=mtu_code(self._mtu) + 1)
        query = PathRecord(**fields, reversible=1, numb_path=1)
        self.client.request(Method.GET, query, comp_mask, timeout_ns, answered)
