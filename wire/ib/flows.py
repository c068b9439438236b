"""How Linux gives a RoCEv2 flow its UDP source port, which switches hash to choose a path."""

from wire.codec.inet import FLOW_LABEL_MASK

_FIRST_PORT, _PORT_BITS = 0xC000, 14
_GOLDEN_RATIO = 0x61C88647


def source_port(flow_label: int, qpn: int, peer_qpn: int | None) -> int:
    """As rdma_get_udp_sport. A QP with neither label nor peer hashes its own number, as in rxe."""
    if not flow_label:
        if peer_qpn is None:
            return _FIRST_PORT | (qpn * _GOLDEN_RATIO & 0xFFFFFFFF) >> 32 - _PORT_BITS
        product = qpn * peer_qpn
        product ^= product >> 20
        flow_label = (product ^ product >> 40) & FLOW_LABEL_MASK
    high, low = divmod(flow_label, 1 << _PORT_BITS)
    return _FIRST_PORT | low ^ high


def cm_flow_label(local_port: int, remote_port: int) -> int:
    """The label that rdma_cm gives a route."""
    return (local_port * 31 + remote_port) & FLOW_LABEL_MASK
