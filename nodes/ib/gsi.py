"""QP 1, which carries management datagrams."""

from collections.abc import Callable
from functools import lru_cache

from nodes.base.path import Path, way_back
from nodes.ib.headers import BTH_SIZE, Incoming
from nodes.ib.service import Adapter
from wire.ib.opcodes import DEFAULT_PKEY, GSI_QKEY, GSI_QPN, PSN_MASK, UD, Op
from wire.layers.mad import CLASS_CM, MAD, MAD_SIZE

Agent = Callable[[Path, MAD], None]


def _parse(data: bytes) -> MAD:
    """The CM only reads its messages."""
    return MAD.parsed(data) if data[1] == CLASS_CM else MAD(data)


@lru_cache(maxsize=256)
def _unlabelled(path: Path) -> Path:
    return path.with_envelope(flow_label=0)


class Gsi:
    def __init__(self, adapter: Adapter) -> None:
        self.agents: dict[tuple[int, int], Agent] = {}
        """By management class and class version."""
        self._adapter = adapter
        self._psn = 0

    def send(self, path: Path, mad: bytes) -> None:
        headers = self._adapter.headers
        # rxe sets AckReq here, though nothing answers it.
        bth = headers.bth(UD | Op.SEND_ONLY, 0, 0, DEFAULT_PKEY, GSI_QPN, 1, self._psn)
        self._psn = (self._psn + 1) & PSN_MASK
        header = bth + headers.deth(GSI_QKEY, GSI_QPN)
        # As in rxe, all management datagrams share QP 1's source port, whatever their flow label.
        port = self._adapter.port
        port.send(port.flow(_unlabelled(path), GSI_QPN), [header], [mad.ljust(MAD_SIZE, b"\0")])

    def on_packet(self, packet: Incoming) -> None:
        drop = self._adapter.env.drop
        qkey, _ = self._adapter.headers.read_deth(packet.data, BTH_SIZE)
        if qkey != GSI_QKEY:
            drop("mad", "bad_qkey", f"Q_Key {qkey:#x} is not QP 1's")
        elif len(packet.payload) != MAD_SIZE:
            drop("mad", "bad_length", f"a MAD has {MAD_SIZE} bytes, not {len(packet.payload)}")
        elif (mad := _parse(bytes(packet.payload))).base_version != 1:
            drop("mad", "bad_version", f"MAD base version {mad.base_version}")
        elif agent := self.agents.get((mad.mgmt_class, mad.class_version)):
            agent(way_back(packet.path), mad)
        else:
            why = f"nothing here serves class {mad.mgmt_class:#x}, version {mad.class_version}"
            drop("mad", "unknown_class", why)
